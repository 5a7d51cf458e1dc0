/* estimate.c - the plain statement of what sketches say of attention. */
#include <math.h>

#include "kernels/floats.h"
#include "kernels/sketch.h"

/* @at is the token's byte in its tile's first column. */
static float weight_of(const struct kvp_estimate *estimate, const struct kvp_sketch_query *query,
		       const uint8_t *at)
{
	uint32_t nr_columns = kvp_sketch_columns(estimate->layout), sum = 0;
	float size, logit;

	for (uint32_t column = 0; column < nr_columns; column++, at += KVP_TILE_TOKENS)
		sum += query->entries[0][column][*at & 15] + query->entries[1][column][*at >> 4];
	size = kvp_sketch_size(*at);
	logit = query->base +
		size * (query->unit * (float)sum + query->bias + size * query->spread);
	if (estimate->softcap)
		logit = estimate->softcap * tanhf(logit / estimate->softcap);
	return exp2f(kvp_float_clamp(logit - query->reference, -KVP_ESTIMATE_OCTAVES,
				     KVP_ESTIMATE_OCTAVES));
}

void kvp_scalar_estimate(const struct kvp_estimate *estimate)
{
	const size_t page_tokens = estimate->layout->page_tokens;
	const size_t token_bytes = kvp_sketch_columns(estimate->layout) + 1;

	for (size_t row = 0; row < estimate->nr_rows; row++) {
		float *masses = estimate->masses + row * estimate->pitch;

		memset(masses, 0, estimate->nr_pages * sizeof(*masses));
		for (size_t token = 0; token < estimate->nr_pages * page_tokens; token++) {
			size_t slot = token % KVP_TILE_TOKENS;

			if (!(estimate->masks[token / KVP_TILE_TOKENS] >> slot & 1))
				masses[token / page_tokens] += weight_of(
					estimate, &estimate->queries[row],
					estimate->sketches + (token - slot) * token_bytes + slot);
		}
	}
}
