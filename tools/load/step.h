/* step.h - the pager's side of a forward pass, as an engine would drive it. */
#ifndef KVP_TOOLS_LOAD_STEP_H
#define KVP_TOOLS_LOAD_STEP_H

#include "tools/load/run.h"
#include "tools/load/tensors.h"

/* One thread's buffers. */
struct kvp_stepper {
	struct kvp_load_run *run;
	struct kvp_tensors tensors;
	int32_t *token_ids; /* [chunk] */
	struct kvp_append_item *appends; /* [batch] */
	struct kvp_attend_item *items; /* [batch] */
	float *query; /* of one token */
};

#define KVP_NO_LAYER UINT32_MAX

/* An error is in kvp_last_error(). */
int kvp_stepper_init(struct kvp_stepper *stepper, struct kvp_load_run *run);
void kvp_stepper_destroy(struct kvp_stepper *stepper);

/*
 * On an error these fail the run, and take back what they have not committed. On a device
 * a step's layers are only queued. The wait comes after its commit, as an engine's does.
 */

/*
 * Appends *@nr_tokens, at most a chunk, to every layer, and attends as far as the policy
 * needs. Under a lossy policy it lowers that number until the pager finds room.
 */
int kvp_stepper_prefill(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t *nr_tokens);

/* The same for @seq->nr_drafted tokens, of which it then rejects at least the last. */
int kvp_stepper_speculate(struct kvp_stepper *stepper, struct kvp_load_seq *seq);

/*
 * Appends a token to each sequence and attends, layer by layer. Where @answers[i].layer
 * is not KVP_NO_LAYER, fills in the rest of it, valid until the next step. The steps
 * stay open, for verification, but the histories already count their tokens.
 */
int kvp_stepper_decode(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
		       struct kvp_answer *answers);
int kvp_stepper_commit(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count);

#endif
