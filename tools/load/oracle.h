/* oracle.h - exact attention over a haystack, from its seed, for many queries in one pass. */
#ifndef KVP_TOOLS_LOAD_ORACLE_H
#define KVP_TOOLS_LOAD_ORACLE_H

#include "tools/load/haystack.h"

#define KVP_NO_POSITION UINT32_MAX

struct kvp_inquiry {
	struct kvp_row query;
	uint32_t position; /* the last that it sees */
	uint32_t left_out; /* a position that it does not see, or KVP_NO_POSITION */

	/* Results. */
	struct kvp_row output;
	double log_sum_exp;

	/* The oracle's own. */
	float top_logit;
	double weight_sum;
	double weighted_values[KVP_MAX_HEAD_DIM];
};

/* Answers @count inquiries to one KV head. Its memory does not depend on the context. */
void kvp_oracle_attend(const struct kvp_haystack *haystack, uint32_t layer, uint32_t kv_head,
		       struct kvp_inquiry *inquiries, uint32_t count);

static inline float kvp_oracle_logit(const struct kvp_row *query, const struct kvp_row *key,
				     uint32_t dim)
{
	return kvp_row_dot(query, key, dim) / sqrtf((float)dim);
}

#endif
