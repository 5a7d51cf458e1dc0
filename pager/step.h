/* step.h - steps that the pager takes by itself, in a sequence's turn. */
#ifndef KVP_PAGER_STEP_H
#define KVP_PAGER_STEP_H

#include "pager/seq.h"

/* Begins a step that is no forward pass: none is compressed or made idle for it. May sleep. */
int kvp_step_reserve(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids);

/* Commits a complete step, and compresses nothing. */
void kvp_step_finish(struct kvp_seq *seq);

/* The metadata that ids for @length tokens add; and, once that is admitted, the new ids. */
uint64_t kvp_seq_token_growth(const struct kvp_seq *seq, uint32_t length, bool has_ids);
int kvp_seq_record_tokens(struct kvp_seq *seq, uint32_t length, const int32_t *token_ids);

#endif
