/* dense.h - attention weights straight from a script, for references that owe the pager nothing. */
#ifndef KVP_TESTS_POLICY_DENSE_H
#define KVP_TESTS_POLICY_DENSE_H

#include "tests/policy/kept.h"

/* What the query heads of one KV head pay to each position. */
struct dense_row {
	double weights[GROUP][MAX_TOKENS];
	double mean[MAX_TOKENS];
};

/* For the query at @position, which sees what @kept has up to there. Valid until the next call. */
const struct dense_row *dense_attend(const struct script *script, uint32_t layer, uint32_t head,
				     uint32_t position, const struct kept *kept);

/* Adds to @sums the mean weights of the queries [@first, @end), which see every token. */
void dense_add_columns(const struct script *script, uint32_t layer, uint32_t head, uint32_t first,
		       uint32_t end, double *sums);

/* The @rank-th highest of @count scores, from 1. */
double dense_threshold(const double *scores, uint32_t count, uint32_t rank);

#endif
