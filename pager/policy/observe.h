/* observe.h - show a policy what attention pays to its tokens. */
#ifndef KVP_PAGER_POLICY_OBSERVE_H
#define KVP_PAGER_POLICY_OBSERVE_H

#include "pager/ledger.h"

/* The position from which the policy wants the weights of @layer's queries, or KVP_NO_TOKEN. */
uint32_t kvp_observe_first(const struct kvp_table *table, uint32_t layer);

/* Announces a prompt to an empty sequence. Returns how many of its last queries are wanted. */
uint32_t kvp_observe_prompt(struct kvp_seq *seq, uint32_t nr_tokens);

/* What a policy can learn from one unit. It does not depend on the step being still open. */
struct kvp_lesson {
	struct kvp_table *table;
	uint32_t layer;
	uint32_t group;
	float scale;
	uint32_t position; /* of the first query */
	uint32_t end; /* the position after the last */
	uint32_t first_scored; /* or KVP_NO_TOKEN */
	uint32_t first_sampled; /* for the queries' power; @end if none is */
	uint32_t previous_end; /* of the last lesson that was scored */
	uint32_t nr_slots;
	float *weights; /* [queries][group][nr_slots], once they are known; if the unit keeps any */
	struct kvp_rows queries; /* from first_sampled on */
	struct kvp_rows output; /* no data if the scorer has no use for it */
};

struct kvp_lesson kvp_lesson_of(struct kvp_table *table, uint32_t layer,
				const struct kvp_attn *attn, const struct kvp_attn_unit *unit);

static inline bool kvp_lesson_is_empty(const struct kvp_lesson *lesson)
{
	return lesson->first_scored >= lesson->end && lesson->first_sampled == lesson->end;
}

static inline uint64_t kvp_lesson_weights(const struct kvp_lesson *lesson)
{
	return (uint64_t)(lesson->end - lesson->position) * lesson->group * lesson->nr_slots;
}

/* Marks its queries as observed, once that is done or on its way. */
void kvp_lesson_count(const struct kvp_lesson *lesson);

/* The host can read all of it. Called without the lock, and may overwrite the weights. */
void kvp_observe(const struct kvp_lesson *lesson);

#endif
