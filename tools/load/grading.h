/* grading.h - hold the pager's answers against exact attention: did it find the needles? */
#ifndef KVP_TOOLS_LOAD_GRADING_H
#define KVP_TOOLS_LOAD_GRADING_H

#include "tools/load/needles.h"

/* What one query head was given in a decode step. */
struct kvp_sample {
	struct kvp_place place;
	uint32_t needle; /* KVP_NO_NEEDLE for an ordinary query */
	struct kvp_row output;
	float log_sum_exp;

	/* Once it is graded. */
	bool is_graded;
	double error; /* the output's distance from the exact one, over that one's norm */
	double missed_nats; /* the exact log-sum-exp less this one */
	bool is_found;
	bool is_found_by_exact;
	double weight; /* the needle's, under exact attention */
	double margin_nats; /* its logit above that of the head's mean key */
	double cosine; /* of the query and the needle's key less that mean */
};

/* Grades those of @count samples that asked one KV head. Returns -ENOMEM or 0. */
int kvp_grade_head(const struct kvp_needles *needles, uint32_t layer, uint32_t kv_head,
		   struct kvp_sample *samples, size_t count);

/*
 * Whether @output carries a needle's @value. Exact attention gives that @weight, and the rest
 * to the @background, which is its output without the needle.
 */
bool kvp_output_carries(const struct kvp_row *output, const struct kvp_row *value,
			const struct kvp_row *background, double weight, uint32_t dim);

#endif
