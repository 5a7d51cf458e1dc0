/*
 * serving.c - the learner under an engine's pattern of calls.
 *
 * Requests overlap. Each announces its prompt, holds its blocks while it runs, and stores
 * them in chunks and then its reply, which is the trace's last block if that is new.
 */
#include <stdio.h>

#include "tests/reuse/cases.h"
#include "tests/reuse/traffic.h"

#define NR_RUNNING 8
#define CHUNK_BLOCKS 6
#define MAX_BLOCKS 256

enum hinting {
	NO_HINTS,
	TRUE_HINTS,
	RANDOM_HINTS,
	FALSE_HINTS
};

struct block {
	struct kvp_rank rank;
	uint32_t nr_users;
	bool cached;
	bool seen;
	uint64_t last_request;
};

struct engine {
	const struct kvp_trace *trace;
	struct kvp_learner *learner;
	struct kvp_ranking *ranking;
	struct block *blocks;
	uint64_t nr_idle, nr_hits;
};

static void restamp(struct engine *engine, struct block *block, struct kvp_stamp stamp)
{
	bool idle = block->cached && !block->nr_users;

	if (idle)
		kvp_ranking_remove(engine->ranking, &block->rank);
	block->rank.stamp = stamp;
	if (idle)
		kvp_ranking_add(engine->ranking, &block->rank);
}

static uint32_t hashes_of(const struct engine *engine, uint64_t index, uint64_t *hashes)
{
	const struct kvp_trace_request *request = &engine->trace->requests[index];

	require(request->nr_blocks && request->nr_blocks <= MAX_BLOCKS);
	for (uint32_t i = 0; i < request->nr_blocks; i++)
		hashes[i] = kvp_trace_blocks(engine->trace, request)[i];
	return request->nr_blocks;
}

static void start(struct engine *engine, uint64_t index)
{
	uint64_t hashes[MAX_BLOCKS];
	struct kvp_stamp stamps[MAX_BLOCKS];
	uint32_t nr_blocks = hashes_of(engine, index, hashes);
	uint32_t nr_prompt =
		nr_blocks - (nr_blocks > 2 && !engine->blocks[hashes[nr_blocks - 1]].seen);
	bool hitting = true;

	kvp_learner_request(engine->learner, hashes, nr_prompt, KVP_HINT_NONE, stamps);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		struct block *block = &engine->blocks[hashes[i]];

		hitting &= block->cached;
		engine->nr_hits += hitting;
		if (i < nr_prompt)
			restamp(engine, block, stamps[i]);
		if (!block->nr_users++ && block->cached) {
			kvp_ranking_remove(engine->ranking, &block->rank);
			engine->nr_idle--;
		}
		block->seen = true;
	}
}

static void finish(struct engine *engine, uint64_t index, enum hinting hinting)
{
	uint64_t hashes[MAX_BLOCKS];
	struct kvp_stamp stamps[MAX_BLOCKS];
	uint32_t nr_blocks = hashes_of(engine, index, hashes);
	bool returns = engine->blocks[hashes[nr_blocks - 1]].last_request > index;
	enum kvp_hint hint = KVP_HINT_NONE;

	if (hinting == RANDOM_HINTS)
		hint = kvp_mix64(index) % 3;
	else if (hinting != NO_HINTS)
		hint = returns == (hinting == TRUE_HINTS) ? KVP_HINT_LIKELY : KVP_HINT_NEVER;
	for (uint32_t first = 0; first < nr_blocks; first += CHUNK_BLOCKS)
		kvp_learner_admit(engine->learner, first ? &hashes[first - 1] : NULL,
				  hashes + first, kvp_min(nr_blocks - first, CHUNK_BLOCKS), hint,
				  stamps + first);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		struct block *block = &engine->blocks[hashes[i]];

		restamp(engine, block, stamps[i]);
		block->cached = true;
		if (!--block->nr_users) {
			kvp_ranking_add(engine->ranking, &block->rank);
			engine->nr_idle++;
		}
	}
}

struct setup {
	enum kvp_replacement replacement;
	enum hinting hinting;
	uint64_t limit_bytes;
};

/* The hit ratio in percent, with room for 600 blocks beside those in use. */
static double serve(const struct kvp_trace *trace, struct setup setup)
{
	struct engine engine = { trace,
				 .blocks = test_alloc(trace->nr_distinct, sizeof(struct block)) };

	require_ok(kvp_learner_create(setup.replacement, &engine.learner));
	engine.ranking = reuse_ranking(engine.learner);
	for (uint64_t i = 0; i < trace->nr_requests; i++)
		for (uint32_t j = 0; j < trace->requests[i].nr_blocks; j++)
			engine.blocks[kvp_trace_blocks(trace, &trace->requests[i])[j]]
				.last_request = i;
	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		require_ok(kvp_learner_resize(
			engine.learner, kvp_learner_ideal_bytes(engine.learner, engine.nr_idle,
								setup.limit_bytes)));
		start(&engine, i);
		if (i >= NR_RUNNING)
			finish(&engine, i - NR_RUNNING, setup.hinting);
		for (; engine.nr_idle > 600; engine.nr_idle--)
			container_of(reuse_evict(engine.ranking), struct block, rank)->cached =
				false;
	}
	kvp_ranking_destroy(engine.ranking);
	kvp_learner_destroy(engine.learner);
	free(engine.blocks);
	return 100 * (double)engine.nr_hits / (double)trace->nr_blocks;
}

static void make_chat(struct kvp_trace *trace)
{
	traffic_make(trace, (enum traffic_kind[]){ TRAFFIC_CHAT }, 1, 5000, test_seed(0));
}

START_TEST(test_hints_help_if_true_and_are_seen_through_if_not)
{
	double percents[FALSE_HINTS + 1], lru;
	struct kvp_trace trace;

	make_chat(&trace);
	lru = serve(&trace, (struct setup){ KVP_REPLACE_LRU, NO_HINTS, UINT64_MAX });
	for (enum hinting hinting = NO_HINTS; hinting <= FALSE_HINTS; hinting++)
		percents[hinting] =
			serve(&trace, (struct setup){ KVP_REPLACE_LEARNED, hinting, UINT64_MAX });
	if (getenv("KVP_TEST_GAINS"))
		dprintf(1,
			"chat: lru %.1f; learned %.1f, with hints true %.1f, random %.1f, false "
			"%.1f\n",
			lru, percents[0], percents[1], percents[2], percents[3]);
	ck_assert_double_ge(percents[NO_HINTS], lru + 2);
	ck_assert_double_ge(percents[TRUE_HINTS], percents[NO_HINTS] + 4);
	ck_assert_double_ge(percents[RANDOM_HINTS], lru - 0.5);
	ck_assert_double_ge(percents[FALSE_HINTS], lru - 0.5);
	traffic_free(&trace);
}
END_TEST

START_TEST(test_little_memory_is_no_worse_than_lru)
{
	struct kvp_trace trace;
	double lru;

	make_chat(&trace);
	lru = serve(&trace, (struct setup){ KVP_REPLACE_LRU, NO_HINTS, UINT64_MAX });
	for (uint64_t limit_bytes = 4 * KIB; limit_bytes <= 256 * KIB; limit_bytes *= 4)
		ck_assert_double_ge(
			serve(&trace, (struct setup){ KVP_REPLACE_LEARNED, NO_HINTS, limit_bytes }),
			lru - 0.5);
	traffic_free(&trace);
}
END_TEST

void add_serving_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "serving");

	tcase_add_test(tcase, test_hints_help_if_true_and_are_seen_through_if_not);
	tcase_add_test(tcase, test_little_memory_is_no_worse_than_lru);
}
