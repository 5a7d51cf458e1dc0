/* pressure.h - compress sequences because RAM is running short. */
#ifndef KVP_PAGER_POLICY_PRESSURE_H
#define KVP_PAGER_POLICY_PRESSURE_H

#include "pager/budget.h"

/*
 * Before @demand is admitted: if RAM would be nearly full, compresses the
 * sequences that are between steps and allow it. @own is the one whose turn the
 * caller has, or NULL. Returns whether it did; it may then have slept.
 */
bool kvp_pressure_relieve(struct kvp_pager *pager, struct kvp_seq *own,
			  const struct kvp_demand *demand);

/*
 * If @demand does not fit, but would once other threads have finished their steps and made
 * room, sleeps until something changes, uses up that much patience, and returns true.
 */
bool kvp_pressure_await(struct kvp_seq *own, const struct kvp_demand *demand,
			uint64_t *patience_ns);

/* Sequences that were in a step make room for it when that ends, so that a retry succeeds. */
void kvp_pressure_note_refusal(struct kvp_seq *seq, const struct kvp_demand *demand);

/* It has begun a step, or is being freed. */
void kvp_pressure_forget(struct kvp_seq *seq);

#endif
