/* descent.h - the ladder of "auto", and how one table's tokens go down it at a given price. */
#ifndef KVP_PAGER_POLICY_DESCENT_H
#define KVP_PAGER_POLICY_DESCENT_H

#include "pager/policy/parts.h"

/* These and the sinks stay on the first quantized rung or above. Together they fill a page. */
#define KVP_NR_RECENT 28

/* One table's ladder. Step n leads from rung n to the next; that from the last is eviction. */
struct kvp_steps_down {
	uint32_t nr_rungs; /* in use */
	uint32_t nr_steps;
	float token_bytes[KVP_MAX_RUNGS + 1];
	float prices[KVP_MAX_RUNGS]; /* for an influence of 1; they never fall */
};

struct kvp_steps_down kvp_steps_down(const struct kvp_pass *pass, const struct kvp_table *table);

/* The lowest for protected tokens. */
static inline uint32_t kvp_safe_rung(const struct kvp_spec *spec)
{
	return spec->ladder.nr_rungs > 1;
}

/* What a token may do. */
struct kvp_footing {
	uint8_t rung;
	bool is_protected;
	bool is_stuck; /* its page is frozen, or was refused a coarser format */
	bool is_frozen;
};

static inline struct kvp_footing kvp_footing_of(const struct kvp_pass *pass,
						const struct kvp_table *table, uint64_t pick)
{
	uint32_t index = kvp_pick_slot(pick) / kvp_page_tokens(table),
		 position = kvp_pick_position(pick);
	struct kvp_footing token = {
		.is_protected =
			position < KVP_NR_SINKS || position + KVP_NR_RECENT >= table->nr_tokens,
		.is_stuck = table->ledger->extras[index].owner_bits,
		.is_frozen = table->ledger->extras[index].owner_bits & KVP_PAGE_FROZEN,
	};

	while (pass->spec->ladder.formats[token.rung] != table->refs[index].format)
		token.rung++;
	return token;
}

static inline bool kvp_may_go(const struct kvp_pass *pass, struct kvp_footing token)
{
	return pass->may_evict && !token.is_protected && !token.is_frozen;
}

/* Makes the wishes and evictions for every step that costs less than pass->price. */
void kvp_descend(struct kvp_pass *pass, struct kvp_table *table);

#endif
