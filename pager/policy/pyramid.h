/* pyramid.h - PyramidInfer's rules, which judge tokens for a whole layer, by position. */
#ifndef KVP_PAGER_POLICY_PYRAMID_H
#define KVP_PAGER_POLICY_PYRAMID_H

#include "pager/policy/parts.h"

/* The tokens at the positions [first, end). */
struct kvp_ballot {
	uint32_t first;
	uint32_t end;
	float *scores; /* one for each; negative for a token that is out */
	uint64_t *keys; /* as many, to work in */
};

/* The end of the open span's unprotected tokens if it counts as a prompt, or else its start. */
uint32_t kvp_pyramid_prompt_end(const struct kvp_seq *seq);

/* Leaves in the ballot those tokens of a prompt that go on from @layer to the next. */
void kvp_pyramid_pass_on(const struct kvp_seq *seq, uint32_t layer,
			 const struct kvp_ballot *ballot);

/* A step is about to be committed. Its layers up to @selected_layer were given only survivors. */
void kvp_pyramid_commit(struct kvp_seq *seq, uint32_t selected_layer);

#endif
