/* learner.c - stamps, hints and sizes of the learner, seen through a ranking. */
#include <sys/resource.h>

#include "blockstore/reuse/survival.h"
#include "tests/reuse/cases.h"

#define MAX_BLOCKS 256
#define SYSTEM_BLOCKS 4

/* Its blocks are a system prompt's, if it has one, and then its own. */
struct prompt {
	uint32_t nr_blocks;
	uint64_t hashes[MAX_BLOCKS];
	struct kvp_stamp stamps[MAX_BLOCKS];
};

static struct prompt prompt_of(uint64_t name, uint32_t nr_shared, uint32_t nr_own)
{
	struct prompt prompt = { .nr_blocks = nr_shared + nr_own };

	for (uint32_t i = 0; i < MAX_BLOCKS; i++)
		prompt.hashes[i] = i < nr_shared ? i : (name + 1) << 16 | i;
	return prompt;
}

static void request(struct kvp_learner *learner, struct prompt *prompt, enum kvp_hint hint)
{
	kvp_learner_request(learner, prompt->hashes, prompt->nr_blocks, hint, prompt->stamps);
}

static void admit(struct kvp_learner *learner, struct prompt *prompt, uint32_t first, uint32_t end,
		  enum kvp_hint hint)
{
	kvp_learner_admit(learner, first ? &prompt->hashes[first - 1] : NULL,
			  prompt->hashes + first, end - first, hint, prompt->stamps + first);
}

static void pass_time(struct kvp_learner *learner, uint64_t first_name, uint32_t nr_requests)
{
	for (uint32_t i = 0; i < nr_requests; i++) {
		struct prompt other = prompt_of(first_name + i, 0, 4);

		request(learner, &other, KVP_HINT_NONE);
	}
}

/* Whether a ranking of just these two would evict the first. */
static bool goes_before(const struct kvp_learner *learner, struct kvp_stamp first,
			struct kvp_stamp second)
{
	struct kvp_rank ranks[] = { { .stamp = first }, { .stamp = second } };
	struct kvp_ranking *ranking = reuse_ranking(learner);
	bool goes;

	kvp_ranking_add(ranking, &ranks[0]);
	kvp_ranking_add(ranking, &ranks[1]);
	goes = kvp_ranking_victim(ranking) == &ranks[0];
	kvp_ranking_destroy(ranking);
	return goes;
}

START_TEST(test_chunks_and_the_reply_join_their_request)
{
	struct kvp_learner *learner = reuse_learner(_i, 1000);
	struct prompt prompt = prompt_of(0, 0, 20), stored = prompt;

	request(learner, &prompt, KVP_HINT_NONE);
	for (uint32_t first = 0; first < 35; first += 7) {
		pass_time(learner, 1000 * (first + UINT64_C(1)), 50);
		admit(learner, &stored, first, first + 7, KVP_HINT_NONE);
	}
	for (uint32_t i = 0; i < 35; i++) {
		require(stored.stamps[i].time == prompt.stamps[0].time &&
			stored.stamps[i].depth == i);
		require(stored.stamps[i].class == prompt.stamps[0].class);
		require(!i || goes_before(learner, stored.stamps[i], stored.stamps[i - 1]));
	}
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_blocks_stored_unannounced_are_a_new_request)
{
	struct kvp_learner *learner = reuse_learner(_i, 1000);
	struct prompt first = prompt_of(1, SYSTEM_BLOCKS, 8),
		      second = prompt_of(2, SYSTEM_BLOCKS, 8);

	admit(learner, &first, 0, 12, KVP_HINT_NONE);
	pass_time(learner, 100, 10);
	admit(learner, &second, 0, 12, KVP_HINT_NONE);
	ck_assert_uint_eq(second.stamps[11].time, first.stamps[11].time + 11);
	ck_assert_uint_eq(second.stamps[0].time, second.stamps[11].time);
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_turns_and_shared_prefixes_are_told_apart)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 1000);
	struct prompt chat = prompt_of(0, SYSTEM_BLOCKS, 4);
	static const unsigned turn_groups[] = { 0, 1, 2, 2, 3 };

	for (size_t turn = 0; turn < ARRAY_SIZE(turn_groups); turn++) {
		struct prompt other = prompt_of(turn + 1, SYSTEM_BLOCKS, 4);

		request(learner, &other, KVP_HINT_NONE);
		ck_assert(kvp_class_is_first(other.stamps[SYSTEM_BLOCKS].class));
		request(learner, &chat, KVP_HINT_NONE);
		ck_assert(kvp_class_is_shared(chat.stamps[SYSTEM_BLOCKS - 1].class));
		for (uint32_t i = SYSTEM_BLOCKS; i < chat.nr_blocks; i++)
			require(chat.stamps[i].class / KVP_NR_GROWTHS == turn_groups[turn]);
		admit(learner, &chat, chat.nr_blocks, chat.nr_blocks + 3, KVP_HINT_NONE);
		chat.nr_blocks += 5;
	}
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_block_lost_by_the_history_is_classed_with_those_after_it)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 1000);
	struct prompt prompt;

	for (uint64_t name = 0; name < 6; name++) {
		prompt = prompt_of(name, 8, 4);
		if (name == 5)
			prompt.hashes[3] = UINT64_MAX;
		request(learner, &prompt, KVP_HINT_NONE);
	}
	ck_assert_uint_gt(prompt.stamps[4].class, KVP_CLASS_SHARED);
	ck_assert_uint_eq(prompt.stamps[3].class, prompt.stamps[4].class);
	kvp_learner_destroy(learner);
}
END_TEST

/* Bit 0: the hint comes with the request, or afterwards. Bit 1: the learner has its least size. */
static struct kvp_learner *learner_for(int variant)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 1000);

	if (variant & 2)
		require_ok(kvp_learner_resize(learner, 0));
	return learner;
}

static void serve_hinted(struct kvp_learner *learner, struct prompt *prompt, enum kvp_hint hint,
			 int variant)
{
	request(learner, prompt, variant & 1 ? hint : KVP_HINT_NONE);
	admit(learner, prompt, 0, prompt->nr_blocks, variant & 1 ? KVP_HINT_NONE : hint);
}

START_TEST(test_never_demotes_a_conversation_but_not_what_it_shares)
{
	struct kvp_learner *learner = learner_for(_i);
	/* With one block of its own, the first looks like an earlier turn of the second. */
	struct prompt old = prompt_of(0, 0, 5), first = prompt_of(1, SYSTEM_BLOCKS, _i & 4 ? 1 : 6);
	struct prompt ended = prompt_of(2, SYSTEM_BLOCKS, 6);

	request(learner, &old, KVP_HINT_NONE);
	request(learner, &first, KVP_HINT_NONE);
	serve_hinted(learner, &ended, KVP_HINT_NEVER, _i);
	for (uint32_t i = 0; i < ended.nr_blocks; i++)
		require(goes_before(learner, ended.stamps[i], old.stamps[4]) ==
			(i >= SYSTEM_BLOCKS));
	/* The first conversation was alone with the system prompt, but no longer is. */
	admit(learner, &first, 0, first.nr_blocks, KVP_HINT_NEVER);
	for (uint32_t i = 0; i < first.nr_blocks; i++)
		require(goes_before(learner, first.stamps[i], old.stamps[4]) ==
			(i >= SYSTEM_BLOCKS));
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_likely_outlasts_later_blocks_but_not_for_ever)
{
	struct kvp_learner *learner = learner_for(_i);
	struct prompt likely = prompt_of(0, 0, 5), later = prompt_of(1, 0, 5);

	serve_hinted(learner, &likely, KVP_HINT_LIKELY, _i);
	pass_time(learner, 100, 20);
	request(learner, &later, KVP_HINT_NONE);
	pass_time(learner, 200, 20);
	ck_assert(goes_before(learner, later.stamps[0], likely.stamps[4]));
	pass_time(learner, 1000, 20000);
	request(learner, &later, KVP_HINT_NONE);
	ck_assert(goes_before(learner, likely.stamps[4], later.stamps[4]));
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_lru_takes_no_hints)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LRU, 1000);
	struct prompt likely = prompt_of(0, 0, 5), ended = prompt_of(1, 0, 5);

	request(learner, &likely, KVP_HINT_LIKELY);
	request(learner, &ended, KVP_HINT_NEVER);
	ck_assert(goes_before(learner, likely.stamps[0], ended.stamps[4]));
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_size_follows_the_tiers_within_the_limit)
{
	struct kvp_learner *learner;
	uint64_t first_bytes, random = test_seed(_i);

	require_ok(kvp_learner_create(_i, &learner));
	first_bytes = kvp_learner_bytes(learner);
	for (int round = 0; round < 200; round++) {
		uint64_t nr_blocks = kvp_random(&random) >> (40 + kvp_random_below(&random, 24));
		uint64_t limit_bytes = kvp_random(&random) >> (40 + kvp_random_below(&random, 16));
		uint64_t len_bytes = kvp_learner_ideal_bytes(learner, nr_blocks, limit_bytes);

		require(len_bytes <= kvp_max(limit_bytes, first_bytes));
		require(len_bytes <= MIB + 700 * nr_blocks);
		require_ok(kvp_learner_resize(learner, len_bytes));
		pass_time(learner, (uint64_t)round * 100, 100);
		require(kvp_learner_bytes(learner) == len_bytes);
		require(kvp_learner_ideal_bytes(learner, nr_blocks, limit_bytes) == len_bytes);
	}
	ck_assert_uint_lt(kvp_learner_ideal_bytes(learner, UINT64_MAX, UINT64_MAX), 81 * MIB);
	kvp_learner_destroy(learner);
}
END_TEST

/* Of single keys that were requested in order, at the start: those that still have their stamps. */
static uint32_t count_remembered(struct kvp_learner *learner, uint32_t nr_keys)
{
	uint32_t nr_remembered = 0;

	for (uint64_t key = 0; key < nr_keys; key++) {
		struct kvp_stamp stamp;

		kvp_learner_admit(learner, NULL, &key, 1, KVP_HINT_NONE, &stamp);
		nr_remembered += stamp.time == key + 1;
	}
	return nr_remembered;
}

static void request_keys(struct kvp_learner *learner, uint32_t nr_keys)
{
	for (uint64_t key = 0; key < nr_keys; key++) {
		struct kvp_stamp stamp;

		kvp_learner_request(learner, &key, 1, KVP_HINT_NONE, &stamp);
	}
}

START_TEST(test_history_survives_growing_and_shrinking)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 0);

	request_keys(learner, 1000);
	require_ok(kvp_learner_resize(learner, 4 * MIB));
	for (int round = 0; round < 10; round++) {
		pass_time(learner, (uint64_t)round * 1000, 1000);
		ck_assert_uint_ge(count_remembered(learner, 1000), 995);
	}
	require_ok(kvp_learner_resize(learner, 2 * MIB));
	ck_assert_uint_ge(count_remembered(learner, 1000), 980);
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_deep_cut_starts_the_history_afresh)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 1 << 17);
	uint64_t len_bytes;

	pass_time(learner, 0, 40000); /* a set is split for each new block */
	len_bytes = kvp_learner_ideal_bytes(learner, 1 << 17, 2 * MIB);
	require_ok(kvp_learner_resize(learner, len_bytes));
	ck_assert_uint_eq(kvp_learner_bytes(learner), len_bytes);
	for (uint64_t name = 39900; name < 40000; name++) {
		struct prompt prompt = prompt_of(name, 0, 4);

		request(learner, &prompt, KVP_HINT_NONE);
		require(kvp_class_is_first(prompt.stamps[0].class));
		request(learner, &prompt, KVP_HINT_NONE);
		require(!kvp_class_is_first(prompt.stamps[0].class));
	}
	kvp_learner_destroy(learner);
}
END_TEST

#ifndef __SANITIZE_ADDRESS__
START_TEST(test_refused_resize_changes_nothing)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, 0);
	uint64_t len_bytes = kvp_learner_bytes(learner);
	struct rlimit before, tight;

	request_keys(learner, 500);
	require(!getrlimit(RLIMIT_AS, &before));
	tight = (struct rlimit){ MIB, before.rlim_max };
	require(!setrlimit(RLIMIT_AS, &tight));
	require_error(kvp_learner_resize(learner, 64 * MIB), -ENOMEM, "history");
	require(!setrlimit(RLIMIT_AS, &before));
	ck_assert_uint_eq(kvp_learner_bytes(learner), len_bytes);
	ck_assert_uint_eq(count_remembered(learner, 500), 500);
	kvp_learner_destroy(learner);
}
END_TEST
#endif

/* A use that left from another band than it waits in would leave weight behind. */
START_TEST(test_life_table_moves_uses_as_their_bands_say)
{
	enum {
		NR_USES = 500
	};
	struct kvp_survival *table = test_alloc(1, sizeof(*table));
	struct kvp_use uses[NR_USES];
	uint32_t now = UINT32_MAX - 20000;
	uint64_t random = test_seed(0);

	for (uint32_t step = 0; step < 40000; step++) {
		uint32_t i = step < NR_USES ? step : kvp_random_below(&random, NR_USES) >> step % 8;

		kvp_survival_tick(table, ++now);
		if (step >= NR_USES)
			kvp_survival_leave(table, &uses[i], step & 1, now);
		uses[i] = (struct kvp_use){ .time = now - kvp_random_below(&random, 3) * step,
					    .class = step % 3,
					    .lightness = step % 4 };
		kvp_survival_enter(table, &uses[i], now);
	}
	for (int i = 0; i < NR_USES; i++)
		kvp_survival_leave(table, &uses[i], false, now);
	for (unsigned band = 0; band < KVP_NR_BANDS; band++)
		for (unsigned class = 0; class < KVP_NR_CLASSES; ++class)
			require(!table->waiting[band][class]);
	free(table);
}
END_TEST

START_TEST(test_unknown_replacement_is_named)
{
	enum kvp_replacement replacement;

	require_error(kvp_replacement_parse("arc", &replacement), -EINVAL, "\"arc\"");
	require_ok(kvp_replacement_parse("lru", &replacement));
	ck_assert_int_eq(replacement, KVP_REPLACE_LRU);
	require_ok(kvp_replacement_parse(NULL, &replacement));
	ck_assert_int_eq(replacement, KVP_REPLACE_LEARNED);
}
END_TEST

void add_learner_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "learner");

	tcase_add_loop_test(tcase, test_chunks_and_the_reply_join_their_request, 0, 2);
	tcase_add_loop_test(tcase, test_blocks_stored_unannounced_are_a_new_request, 0, 2);
	tcase_add_test(tcase, test_turns_and_shared_prefixes_are_told_apart);
	tcase_add_test(tcase, test_block_lost_by_the_history_is_classed_with_those_after_it);
	tcase_add_loop_test(tcase, test_never_demotes_a_conversation_but_not_what_it_shares, 0, 8);
	tcase_add_loop_test(tcase, test_likely_outlasts_later_blocks_but_not_for_ever, 0, 4);
	tcase_add_test(tcase, test_lru_takes_no_hints);
	tcase_add_loop_test(tcase, test_size_follows_the_tiers_within_the_limit, 0, 2);
	tcase_add_test(tcase, test_history_survives_growing_and_shrinking);
	tcase_add_test(tcase, test_deep_cut_starts_the_history_afresh);
#ifndef __SANITIZE_ADDRESS__
	tcase_add_test(tcase, test_refused_resize_changes_nothing);
#endif
	tcase_add_test(tcase, test_life_table_moves_uses_as_their_bands_say);
	tcase_add_test(tcase, test_unknown_replacement_is_named);
}
