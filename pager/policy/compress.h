/* compress.h - run policies on sequences. These need the lock and the turns, and may sleep. */
#ifndef KVP_PAGER_POLICY_COMPRESS_H
#define KVP_PAGER_POLICY_COMPRESS_H

#include "pager/policy/policy.h"

/* After a step of any sequence, unless its prompt goes on. */
int kvp_compress_if_due(struct kvp_seq *seq);

/* What scoring or compressing more tokens would need beyond the scratch allowance. No sleep. */
uint64_t kvp_compress_excess_scratch(const struct kvp_seq *seq, uint32_t nr_added);

/* Readies the sequence's pass, aimed at its ratio, and adds it to @passes. */
struct kvp_pass *kvp_compress_enlist(struct kvp_seq *seq, struct kvp_list *passes);

/*
 * Runs the passes side by side, a table at a time: a page that forks share comes
 * free only when all have left it. Returns the first error, and logs it.
 */
int kvp_compress(struct kvp_pager *pager, struct kvp_list *passes);

#endif
