/*
 * pruning.h - steps whose deeper layers are given only some of their tokens.
 *
 * A layer's tables skip as many positions as it lacks, so that its tokens end with the
 * step. Kernels take consecutive queries, so while it attends its tokens are numbered as
 * the step's last ones. That keeps their order, which is all that causality needs.
 *
 * These need the lock, and do nothing to a sequence that has pruned nothing.
 */
#ifndef KVP_PAGER_POLICY_PRUNING_H
#define KVP_PAGER_POLICY_PRUNING_H

#include "pager/ledger.h"

/* Gives the tokens that @layer has of the open step consecutive positions, or their own. */
void kvp_pruning_renumber(struct kvp_seq *seq, const struct kvp_layer *layer, bool consecutive);

/* Whether @item can be served in spite of the gaps in @layer. */
int kvp_pruning_check(const struct kvp_attend_item *item, const struct kvp_layer *layer);

/* For a policy that prunes: the step is about to be committed, or it is over either way. */
void kvp_pruning_commit(struct kvp_seq *seq);
void kvp_pruning_end(struct kvp_seq *seq);

#endif
