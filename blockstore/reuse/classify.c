/* classify.c - infer conversations and shared prefixes from block hashes alone. */
#include "blockstore/reuse/classify.h"

#include <math.h>

/* The history may have lost a block or two of a run. After more, the rest is new. */
#define MAX_GAP 3
#define PREFETCH_BLOCKS 8
/* Requests that a habit is the mean of. */
#define HABIT_MEMORY 1024
#define TAIL_MEMORY 16
/* A request adds few or many blocks if it is this many octaves from the usual. */
#define UNUSUAL_GROWTH 1.0f

/* The part of a request that the history has. */
struct trail {
	uint32_t nr_blocks;
	uint32_t last_run; /* where the blocks begin that were last used with the deepest */
	struct kvp_use deepest;
};

static struct trail follow(const struct kvp_history *history, const uint64_t *blocks,
			   uint32_t nr_blocks)
{
	struct trail trail = { 0 };

	for (uint32_t i = 0; i < nr_blocks && i <= trail.nr_blocks + MAX_GAP; i++) {
		const struct kvp_use *use = kvp_history_find(history, blocks[i]);

		if (nr_blocks - i > PREFETCH_BLOCKS)
			kvp_history_prefetch(history, blocks[i + PREFETCH_BLOCKS]);
		if (!use)
			continue;
		if (use->time != trail.deepest.time)
			trail.last_run = trail.nr_blocks;
		trail.nr_blocks = i + 1;
		trail.deepest = *use;
	}
	return trail;
}

static unsigned popularity_of(unsigned count)
{
	return (count > 1) + (count > 2) + (count > 4) + (count > 8) + (count == KVP_USE_MAX_COUNT);
}

/* Beside the usual, so that the size of blocks does not matter. */
static unsigned judge_growth(struct kvp_habits *habits, uint32_t nr_added)
{
	float log_growth = log2f((float)nr_added + 1), excess;

	habits->nr_growths += habits->nr_growths < HABIT_MEMORY;
	habits->log_growth += (log_growth - habits->log_growth) / (float)habits->nr_growths;
	excess = log_growth - habits->log_growth;
	return (excess > -UNUSUAL_GROWTH) + (excess > UNUSUAL_GROWTH);
}

/* Some engines name a prompt's last, partial block, which the next turn fills and so renames. */
static bool tails_are_dropped(const struct kvp_habits *habits)
{
	return habits->tails_dropped > 0.75f;
}

/* Whether the request is the next turn of the one that last used its deepest known block. */
static bool continues(struct kvp_habits *habits, const struct trail *trail)
{
	const struct kvp_use *use = &trail->deepest;

	if (!trail->nr_blocks || use->from_end >= KVP_USE_FAR_FROM_END ||
	    kvp_class_is_shared(use->class))
		return false;
	habits->tails_dropped += ((float)use->from_end - habits->tails_dropped) / TAIL_MEMORY;
	return true;
}

struct kvp_shape kvp_classify_request(struct kvp_habits *habits, const struct kvp_history *history,
				      const uint64_t *blocks, uint32_t nr_blocks)
{
	struct trail trail = follow(history, blocks, nr_blocks);
	struct kvp_shape shape = {
		.nr_blocks = nr_blocks,
		.nr_known = trail.nr_blocks,
		.nr_shared = trail.nr_blocks,
		.turn = 1,
	};

	/* A value of its own, unless longer prompts start with it. */
	if (nr_blocks == 1) {
		shape.extends =
			!kvp_class_is_shared(trail.deepest.class) && !trail.deepest.from_end;
		shape.nr_shared = !shape.extends;
		return shape;
	}
	if (continues(habits, &trail)) {
		shape.nr_shared = trail.last_run;
		shape.extends = trail.deepest.from_end == 0;
		shape.turn = kvp_min(trail.deepest.count + 1, KVP_USE_MAX_COUNT);
	}
	shape.drops_tail = tails_are_dropped(habits) && shape.nr_known < nr_blocks;
	shape.class = KVP_CLASS_TURN +
		      kvp_min(popularity_of(shape.turn), KVP_NR_TURNS - 1) * KVP_NR_GROWTHS +
		      judge_growth(habits, nr_blocks - shape.nr_known);
	return shape;
}

unsigned kvp_classify_block(const struct kvp_shape *shape, uint32_t depth, unsigned count)
{
	if (depth < shape->nr_shared)
		return KVP_CLASS_SHARED + popularity_of(count);
	if (shape->nr_blocks == 1)
		return KVP_CLASS_SINGLE + popularity_of(count);
	if (shape->drops_tail && depth == shape->nr_blocks - 1)
		return KVP_CLASS_TAIL;
	return shape->class;
}

unsigned kvp_classify_hinted(unsigned class, bool exclusive, enum kvp_hint hint)
{
	if (hint == KVP_HINT_NEVER && exclusive)
		return KVP_CLASS_NEVER;
	if (hint != KVP_HINT_LIKELY || class == KVP_CLASS_TAIL)
		return class;
	return kvp_class_is_first(class) ? KVP_CLASS_LIKELY : KVP_CLASS_LIKELY_AGAIN;
}

unsigned kvp_classify_reply(unsigned class)
{
	return kvp_class_is_shared(class) || kvp_class_is_single(class) ? KVP_CLASS_TURN : class;
}
