/* observe.h - show a policy what is appended, and what attention pays to it. */
#ifndef KVP_PAGER_POLICY_OBSERVE_H
#define KVP_PAGER_POLICY_OBSERVE_H

#include "pager/ledger.h"

/* The position from which the policy wants the weights of @layer's queries, or KVP_NO_TOKEN. */
uint32_t kvp_observe_first(const struct kvp_table *table, uint32_t layer);

/* Learns from a finished unit. Called without the lock, and may overwrite its weights. */
void kvp_observe(struct kvp_table *table, uint32_t layer, const struct kvp_attn *attn,
		 const struct kvp_attn_unit *unit);

/* These rows were just appended to @layer. Drops the lock meanwhile. */
void kvp_observe_arrivals(struct kvp_seq *seq, uint32_t layer, uint32_t nr_tokens,
			  struct kvp_rows keys, struct kvp_rows values);

#endif
