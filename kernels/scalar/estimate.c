/* estimate.c - the plain statement of what sketches say of attention. */
#include <math.h>

#include "kernels/floats.h"
#include "kernels/sketch.h"

static float weight_of(const struct kvp_estimate *estimate, size_t row, float logit)
{
	if (estimate->softcap)
		logit = estimate->softcap * tanhf(logit / estimate->softcap);
	return exp2f(kvp_float_clamp(logit - estimate->queries[row].reference,
				     -KVP_ESTIMATE_OCTAVES, KVP_ESTIMATE_OCTAVES));
}

static void add_token(const struct kvp_estimate *estimate, size_t row, size_t token)
{
	const struct kvp_sketch_query *query = &estimate->queries[row];
	const size_t nr_columns = kvp_sketch_columns(estimate->layout);
	const size_t slot = token % KVP_TILE_TOKENS;
	const size_t place = row * estimate->pitch + token / estimate->layout->page_tokens;
	const uint8_t *at = estimate->sketches + (token - slot) * (nr_columns + 1) + slot;
	float size, logit, lift, high;
	uint32_t sum = 0;

	for (size_t column = 0; column < nr_columns; column++, at += KVP_TILE_TOKENS)
		sum += query->entries[0][column][*at & 15] + query->entries[1][column][*at >> 4];
	size = kvp_sketch_size(*at);
	logit = query->base + size * (query->unit * (float)sum + query->bias);
	lift = size * size * query->spread;
	high = weight_of(estimate, row, logit + 2 * lift);
	estimate->masses[place] += weight_of(estimate, row, logit + lift);
	estimate->energies[place] += high * high;
}

void kvp_scalar_estimate(const struct kvp_estimate *estimate)
{
	const size_t nr_tokens = (size_t)estimate->nr_pages * estimate->layout->page_tokens;

	for (size_t row = 0; row < estimate->nr_rows; row++) {
		memset(estimate->masses + row * estimate->pitch, 0,
		       estimate->nr_pages * sizeof(float));
		memset(estimate->energies + row * estimate->pitch, 0,
		       estimate->nr_pages * sizeof(float));
		for (size_t token = 0; token < nr_tokens; token++)
			if (!(estimate->masks[token / KVP_TILE_TOKENS] >> token % KVP_TILE_TOKENS &
			      1))
				add_token(estimate, row, token);
	}
}
