/* seeker.h - an engine that stores a haystack as one sequence, and decodes its questions. */
#ifndef KVP_TOOLS_LOAD_SEEKER_H
#define KVP_TOOLS_LOAD_SEEKER_H

#include "tools/load/needles.h"
#include "tools/load/progress.h"
#include "tools/load/tensors.h"

/* Errors are left in kvp_last_error(). After one, it can only be closed. */
struct kvp_seeker {
	const struct kvp_load_config *config;
	const struct kvp_needles *needles;
	struct kvp_pager *pager;
	struct kvp_seq *seq;
	struct kvp_tensors tensors;
	int32_t *token_ids; /* [chunk] */
	uint32_t chunk;
	uint32_t nr_tokens; /* committed */

	/* Of the latest decode step, without the making of its keys, values and queries. */
	uint64_t step_ns;
	uint64_t attend_ns;
};

/* The pager's warnings go to @progress, if that is not NULL. Close it even after an error. */
int kvp_seeker_open(struct kvp_seeker *seeker, const struct kvp_load_config *config,
		    const struct kvp_needles *needles, struct kvp_progress *progress);
void kvp_seeker_close(struct kvp_seeker *seeker);

/* Stores the next chunk of the prompt. */
int kvp_seeker_prefill(struct kvp_seeker *seeker);

/* A decode step, which stays open between the two. */
int kvp_seeker_decode(struct kvp_seeker *seeker);
int kvp_seeker_commit(struct kvp_seeker *seeker);

/* What the latest decode step gave one query head. Returns its log-sum-exp. */
float kvp_seeker_answer(const struct kvp_seeker *seeker, uint32_t layer, uint32_t q_head,
			struct kvp_row *output);

/* The token that --wrong-token spoils. */
struct kvp_place kvp_seeker_wrong_place(const struct kvp_haystack *haystack);

#endif
