/*
 * learner.c - record each block's use in the history, and keep the forecast up to date.
 *
 * Invariant: with a life table, a use waits in it exactly while it is in the history.
 */
#include "blockstore/reuse/learner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "blockstore/reuse/classify.h"
#include "blockstore/reuse/survival.h"

#define MAX_STAMP_DEPTH ((1u << 24) - 1)
#define PREFETCH_BLOCKS 8

/* The uses to remember for each cached block, at least. LRU needs them only to join chunks. */
#define LEARNED_USES_PER_BLOCK 8
#define LRU_USES_PER_BLOCK 1
#define FIRST_SETS 32
#define LEAST_SETS_TO_LEARN 256
/* It is taken at once, so that the history is ahead of tiers that are still filling. */
#define USEFUL_SETS 1024
#define MAX_SETS (UINT64_C(1) << 20) /* 80 MiB */
/* Merging these takes some milliseconds under the owner's lock. To shed more, it starts afresh. */
#define MAX_MERGED_SETS (UINT64_C(1) << 16)
/* A history is kept until it is this many times too large, since the tiers' sizes swing. */
#define SLACK 8

/* A refit waits for an eighth more requests, within these bounds, and for blocks to pay for it. */
#define MIN_REFIT_REQUESTS 8
#define MAX_REFIT_REQUESTS 32
#define MAX_REFIT_BLOCKS 512

struct kvp_learner {
	struct kvp_forecast forecast;
	struct kvp_history history;
	struct kvp_survival *table; /* NULL under LRU, or when memory is short */
	struct kvp_habits habits;
	uint64_t nr_requests;
	uint64_t nr_blocks; /* in those */
	uint64_t refit_requests, refit_blocks; /* when both counts are there */
};

/* What a learner of some size has. */
struct plan {
	uint64_t max_sets;
	bool has_table;
};

int kvp_replacement_parse(const char *name, enum kvp_replacement *out)
{
	if (!name || !strcmp(name, "learned"))
		*out = KVP_REPLACE_LEARNED;
	else if (!strcmp(name, "lru"))
		*out = KVP_REPLACE_LRU;
	else
		return kvp_fail(-EINVAL,
				"replacement must be \"learned\" or \"lru\", not \"%.64s\"", name);
	return 0;
}

static uint32_t now_of(const struct kvp_learner *learner)
{
	return (uint32_t)learner->nr_requests;
}

static bool learns(const struct kvp_learner *learner)
{
	return !learner->forecast.by_age_alone;
}

static void forget(struct kvp_history *history, const struct kvp_use *use)
{
	struct kvp_learner *learner = container_of(history, struct kvp_learner, history);

	if (learner->table)
		kvp_survival_leave(learner->table, use, false, now_of(learner));
}

int kvp_learner_create(enum kvp_replacement replacement, struct kvp_learner **out)
{
	struct kvp_learner *learner = calloc(1, sizeof(*learner));
	int err;

	if (!learner)
		return kvp_fail(-ENOMEM, "the system refused memory for the cache's learner");
	learner->history.forget = forget;
	err = kvp_history_resize(&learner->history, FIRST_SETS, 0);
	if (err) {
		free(learner);
		return err;
	}
	learner->forecast.by_age_alone = replacement == KVP_REPLACE_LRU;
	kvp_forecast_fit(&learner->forecast, NULL);
	*out = learner;
	return 0;
}

void kvp_learner_destroy(struct kvp_learner *learner)
{
	if (!learner)
		return;
	(void)kvp_history_resize(&learner->history, 0, 0);
	free(learner->table);
	free(learner);
}

const struct kvp_forecast *kvp_learner_forecast(const struct kvp_learner *learner)
{
	return &learner->forecast;
}

static struct plan plan_for(const struct kvp_learner *learner, uint64_t max_sets)
{
	return (struct plan){ max_sets, learns(learner) && max_sets >= LEAST_SETS_TO_LEARN };
}

static uint64_t bytes_of(struct plan plan)
{
	return sizeof(struct kvp_learner) + kvp_history_bytes(plan.max_sets) +
	       (plan.has_table ? sizeof(struct kvp_survival) : 0);
}

static struct plan plan_within(const struct kvp_learner *learner, uint64_t max_sets,
			       uint64_t limit_bytes)
{
	while (max_sets > FIRST_SETS && bytes_of(plan_for(learner, max_sets)) > limit_bytes)
		max_sets /= 2;
	return plan_for(learner, max_sets);
}

uint64_t kvp_learner_bytes(const struct kvp_learner *learner)
{
	return bytes_of(plan_for(learner, learner->history.max_sets));
}

uint64_t kvp_learner_ideal_bytes(const struct kvp_learner *learner, uint64_t nr_blocks,
				 uint64_t limit_bytes)
{
	uint64_t nr_uses = kvp_min(nr_blocks, UINT32_MAX) *
			   (learns(learner) ? LEARNED_USES_PER_BLOCK : LRU_USES_PER_BLOCK);
	uint64_t wanted = kvp_clamp(nr_uses / KVP_HISTORY_WAYS, USEFUL_SETS, MAX_SETS);
	uint64_t max_sets = learner->history.max_sets;

	while (max_sets < wanted)
		max_sets *= 2;
	while (max_sets > wanted * SLACK)
		max_sets /= 2;
	return bytes_of(plan_within(learner, max_sets, limit_bytes));
}

static void enter_history(struct kvp_learner *learner)
{
	for (uint64_t set = 0; set < learner->history.nr_sets; set++) {
		const struct kvp_use *uses = learner->history.sets[set].uses;

		for (int way = 0; way < KVP_HISTORY_WAYS; way++)
			if (uses[way].tag)
				kvp_survival_enter(learner->table, &uses[way], now_of(learner));
	}
}

int kvp_learner_resize(struct kvp_learner *learner, uint64_t len_bytes)
{
	struct plan plan = plan_within(learner, MAX_SETS, len_bytes);
	struct kvp_survival *table = NULL;
	int err;

	if (plan.has_table && !learner->table) {
		table = calloc(1, sizeof(*table));
		if (!table)
			return kvp_fail(-ENOMEM,
					"the system refused memory for the cache's learner");
	}
	if (learner->history.nr_sets > plan.max_sets + MAX_MERGED_SETS) {
		kvp_history_clear(&learner->history, plan.max_sets);
		if (learner->table)
			kvp_survival_leave_all(learner->table, now_of(learner));
	}
	err = kvp_history_resize(&learner->history, plan.max_sets, now_of(learner));
	if (err) {
		free(table);
		return err;
	}
	if (table) {
		learner->table = table;
		enter_history(learner);
	} else if (!plan.has_table && learner->table) {
		free(learner->table);
		learner->table = NULL;
		kvp_forecast_fit(&learner->forecast, NULL);
	}
	return 0;
}

static void refit(struct kvp_learner *learner)
{
	kvp_survival_fade(learner->table, now_of(learner));
	kvp_forecast_fit(&learner->forecast, learner->table);
	learner->refit_requests =
		learner->nr_requests +
		kvp_clamp(learner->nr_requests / 8, MIN_REFIT_REQUESTS, MAX_REFIT_REQUESTS);
	learner->refit_blocks =
		learner->nr_blocks + kvp_min(learner->nr_blocks / 8, MAX_REFIT_BLOCKS);
}

static void tick(struct kvp_learner *learner, uint32_t nr_blocks)
{
	if (learner->table && learner->nr_requests >= learner->refit_requests &&
	    learner->nr_blocks >= learner->refit_blocks)
		refit(learner);
	learner->nr_requests++;
	learner->nr_blocks += nr_blocks;
	atomic_store_explicit(&learner->forecast.now, now_of(learner), memory_order_relaxed);
	if (learner->table)
		kvp_survival_tick(learner->table, now_of(learner));
}

/* Replaces @old, which is what the history has on @block. */
static void record(struct kvp_learner *learner, uint64_t block, struct kvp_use *old, bool reused,
		   struct kvp_use use, uint64_t depth)
{
	use.depth = kvp_min(depth, KVP_USE_MAX_DEPTH);
	if (learner->table) {
		if (old)
			kvp_survival_leave(learner->table, old, reused, now_of(learner));
		kvp_survival_enter(learner->table, &use, now_of(learner));
	}
	kvp_history_put(&learner->history, block, old, use, now_of(learner));
}

static struct kvp_stamp stamp_of(const struct kvp_learner *learner, const struct kvp_use *use,
				 uint64_t depth)
{
	return (struct kvp_stamp){
		.time = use->time,
		.depth = kvp_min(depth, MAX_STAMP_DEPTH),
		.class = learns(learner) ? use->class : 0,
	};
}

/* Tells the table how long the runs of each class are. */
static void note_runs(struct kvp_learner *learner, const struct kvp_stamp *stamps,
		      uint32_t nr_blocks)
{
	for (uint32_t start = 0, end = 1; learner->table && end <= nr_blocks; end++) {
		if (end < nr_blocks && stamps[end].class == stamps[start].class)
			continue;
		kvp_survival_note_run(learner->table, stamps[start].class, end - start);
		start = end;
	}
}

static struct kvp_use next_use(const struct kvp_shape *shape, uint32_t i, const struct kvp_use *old,
			       enum kvp_hint hint, uint32_t now)
{
	bool shared = i < shape->nr_shared;
	struct kvp_use use = {
		.time = now,
		.count = kvp_clamp(old ? old->count + 1 : 1, shared ? 1 : shape->turn,
				   KVP_USE_MAX_COUNT),
		.from_end = kvp_min(shape->nr_blocks - 1 - i, KVP_USE_FAR_FROM_END),
		.exclusive = !shared && (!old || (old->exclusive && shape->extends)),
	};

	use.class =
		kvp_classify_hinted(kvp_classify_block(shape, i, use.count), use.exclusive, hint);
	if (use.class != KVP_CLASS_TAIL)
		use.lightness = kvp_survival_lightness(
			shared ? shape->nr_shared : shape->nr_blocks - shape->nr_shared);
	return use;
}

/*
 * A block that the history has lost was wanted at least as often as those after it.
 * If it passed for new, it would be evicted before them, and make them useless.
 */
static const struct kvp_use *stand_in(const struct kvp_learner *learner, const uint64_t *blocks,
				      uint32_t lost, uint32_t nr_known)
{
	const struct kvp_use *use = NULL;

	for (uint32_t i = lost + 1; !use && i < nr_known; i++)
		use = kvp_history_find(&learner->history, blocks[i]);
	return use;
}

static void request_from(struct kvp_learner *learner, uint64_t depth, const uint64_t *blocks,
			 uint32_t nr_blocks, enum kvp_hint hint, struct kvp_stamp *stamps)
{
	struct kvp_shape shape =
		kvp_classify_request(&learner->habits, &learner->history, blocks, nr_blocks);

	tick(learner, nr_blocks);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		struct kvp_use *old = kvp_history_find(&learner->history, blocks[i]);
		bool reused = old && i < shape.nr_known;
		const struct kvp_use *last =
			reused ? old : stand_in(learner, blocks, i, shape.nr_known);
		struct kvp_use use = next_use(&shape, i, last, hint, now_of(learner));

		if (nr_blocks - i > PREFETCH_BLOCKS)
			kvp_history_prefetch(&learner->history, blocks[i + PREFETCH_BLOCKS]);
		record(learner, blocks[i], old, reused, use, depth + i);
		stamps[i] = stamp_of(learner, &use, depth + i);
	}
	note_runs(learner, stamps, nr_blocks);
}

void kvp_learner_prefetch(const struct kvp_learner *learner, uint64_t block)
{
	kvp_history_prefetch(&learner->history, block);
}

void kvp_learner_request(struct kvp_learner *learner, const uint64_t *blocks, uint32_t nr_blocks,
			 enum kvp_hint hint, struct kvp_stamp *stamps)
{
	if (nr_blocks)
		request_from(learner, 0, blocks, nr_blocks, hint, stamps);
}

static bool ends_request(const struct kvp_use *use)
{
	return use->from_end < KVP_USE_FAR_FROM_END;
}

/*
 * Whether the blocks are part of a request that has been seen, or follow one. Those that
 * branch off a shared prefix unannounced must not pass for more of that prefix's last request.
 */
static bool were_foreseen(const struct kvp_learner *learner, const struct kvp_use *parent,
			  const uint64_t *blocks, uint32_t nr_blocks)
{
	for (uint32_t i = nr_blocks; i--;) {
		const struct kvp_use *use = kvp_history_find(&learner->history, blocks[i]);

		if (use)
			return i == nr_blocks - 1 || ends_request(use);
	}
	return parent && ends_request(parent);
}

static struct kvp_use reply_after(struct kvp_use before)
{
	struct kvp_use use = before;

	use.class = kvp_classify_reply(before.class);
	use.count = use.class == before.class ? before.count : 1;
	use.from_end = 0;
	use.exclusive = true;
	return use;
}

void kvp_learner_admit(struct kvp_learner *learner, const uint64_t *parent, const uint64_t *blocks,
		       uint32_t nr_blocks, enum kvp_hint hint, struct kvp_stamp *stamps)
{
	const struct kvp_use *found = parent ? kvp_history_find(&learner->history, *parent) : NULL;
	struct kvp_use use = found ? *found : (struct kvp_use){ .time = now_of(learner) };
	uint64_t depth = found ? found->depth + 1 : 0;

	if (!nr_blocks)
		return;
	if (!were_foreseen(learner, found, blocks, nr_blocks)) {
		request_from(learner, depth, blocks, nr_blocks, hint, stamps);
		return;
	}
	for (uint32_t i = 0; i < nr_blocks; i++, depth++) {
		struct kvp_use *old = kvp_history_find(&learner->history, blocks[i]);

		use = old ? *old : reply_after(use);
		use.class = kvp_classify_hinted(use.class, use.exclusive, hint);
		if (old && old->depth < KVP_USE_MAX_DEPTH)
			depth = old->depth;
		else if (old)
			depth = kvp_max(depth, old->depth);
		if (!old || old->class != use.class)
			record(learner, blocks[i], old, false, use, depth);
		stamps[i] = stamp_of(learner, &use, depth);
	}
	if (hint != KVP_HINT_NONE)
		note_runs(learner, stamps, nr_blocks);
}
