/*
 * traffic.h - what happens to a sequence between its steps.
 *
 * Draws come from the sequence's own generator, so its lengths and content do not
 * depend on which worker runs it. Functions that return an error have failed the run.
 */
#ifndef KVP_TOOLS_LOAD_TRAFFIC_H
#define KVP_TOOLS_LOAD_TRAFFIC_H

#include "tools/load/run.h"

/* Starts a sequence in a vacant place, afresh or as a fork. */
int kvp_traffic_arrive(struct kvp_load_run *run, struct kvp_load_seq *seq);

void kvp_traffic_after_prefill(struct kvp_load_run *run, struct kvp_load_seq *seq,
			       uint32_t nr_tokens);

/*
 * May take tokens back, as after an edit. Where eviction forbids that, it asks for
 * a speculative step instead, by @seq->nr_drafted.
 */
int kvp_traffic_before_decode(struct kvp_load_run *run, struct kvp_load_seq *seq);

void kvp_traffic_after_decode(struct kvp_load_run *run, struct kvp_load_seq *seq);

/* Whether the sequence has decoded the last token of its last turn. */
static inline bool kvp_traffic_is_over(const struct kvp_load_seq *seq)
{
	return !seq->output_left && !seq->turns_left;
}

/* For a sequence with no output left: lets it think, or frees it. */
int kvp_traffic_end_turn(struct kvp_load_run *run, struct kvp_load_seq *seq);

/* Ends the thinking, a little before the next prompt is due. */
int kvp_traffic_wake(struct kvp_load_run *run, struct kvp_load_seq *seq);

#endif
