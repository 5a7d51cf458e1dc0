/* oracle.c - exact attention over a haystack, from its seed, for many queries in one pass. */
#include "tools/load/oracle.h"

#include "base/util.h"

/* Tokens this far below the top add under 1e-4 of the sum, even a million of them. */
#define NEGLIGIBLE_NATS 23

static inline void raise_top(struct kvp_inquiry *inquiry, float logit, size_t value_dim)
{
	double scale = exp((double)inquiry->top_logit - logit);

	inquiry->top_logit = logit;
	inquiry->weight_sum *= scale;
	for (size_t i = 0; i < value_dim; i++)
		inquiry->weighted_values[i] *= scale;
}

static inline void add_value(struct kvp_inquiry *restrict inquiry, float logit,
			     const struct kvp_row *restrict value, size_t value_dim)
{
	double weight = expf(logit - inquiry->top_logit);

	inquiry->weight_sum += weight;
	for (size_t i = 0; i < value_dim; i += KVP_ROW_LANES)
		for (size_t j = 0; j < KVP_ROW_LANES; j++)
			inquiry->weighted_values[i + j] += weight * value->at[i + j];
}

KVP_WIDE_LOOPS static void attend_to_token(const struct kvp_haystack *haystack,
					   struct kvp_place place, struct kvp_inquiry *inquiries,
					   uint32_t count)
{
	const struct kvp_geometry *geometry = haystack->geometry;
	struct kvp_row key, value;
	bool has_value = false;

	kvp_haystack_key(haystack, place, &key);
	for (struct kvp_inquiry *inquiry = inquiries; inquiry < inquiries + count; inquiry++) {
		float logit = kvp_oracle_logit(&inquiry->query, &key, geometry->key_dim);

		if (place.position > inquiry->position || place.position == inquiry->left_out ||
		    logit < inquiry->top_logit - NEGLIGIBLE_NATS)
			continue;
		if (!has_value)
			kvp_haystack_value(haystack, place, &value);
		has_value = true;
		if (logit > inquiry->top_logit)
			raise_top(inquiry, logit, geometry->value_dim);
		add_value(inquiry, logit, &value, geometry->value_dim);
	}
}

void kvp_oracle_attend(const struct kvp_haystack *haystack, uint32_t layer, uint32_t kv_head,
		       struct kvp_inquiry *inquiries, uint32_t count)
{
	uint32_t end = 0;

	for (struct kvp_inquiry *inquiry = inquiries; inquiry < inquiries + count; inquiry++) {
		end = kvp_max(end, inquiry->position + 1);
		inquiry->top_logit = -INFINITY;
		inquiry->weight_sum = 0;
		memset(inquiry->weighted_values, 0, sizeof(inquiry->weighted_values));
	}
	for (uint32_t position = 0; position < end; position++)
		attend_to_token(haystack, (struct kvp_place){ layer, kv_head, position }, inquiries,
				count);
	for (struct kvp_inquiry *inquiry = inquiries; inquiry < inquiries + count; inquiry++) {
		inquiry->log_sum_exp = inquiry->top_logit + log(inquiry->weight_sum);
		for (size_t i = 0; i < KVP_MAX_HEAD_DIM; i++)
			inquiry->output.at[i] =
				(float)(inquiry->weighted_values[i] / inquiry->weight_sum);
	}
}
