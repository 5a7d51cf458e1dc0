/* bounds.c - make Quest's summaries, and score pages by them. */
#include "kernels/bounds.h"

#include <math.h>

#include "base/util.h"
#include "kernels/floats.h"

void kvp_bounds_page(const struct kvp_layout *layout, const float *keys, uint16_t *out)
{
	const size_t dim = layout->key_dim;

	for (size_t c = 0; c < dim; c++) {
		float low = KVP_F16_MAX, high = -KVP_F16_MAX;

		for (size_t token = 0; token < layout->page_tokens; token++) {
			float key = keys[token * dim + c];

			low = key < low ? key : low;
			high = key > high ? key : high;
		}
		out[c] = kvp_f16_below(fmaxf(low, -KVP_F16_MAX));
		out[dim + c] = kvp_f16_above(fminf(high, KVP_F16_MAX));
	}
}

/* A channel's larger product is with its least value if the query is negative there. */
KVP_WIDE_LOOPS static void score_pages(kvp_convert_fn *convert, const struct kvp_layout *layout,
				       const uint16_t *bounds, uint32_t nr_pages,
				       const float *query, float *scores)
{
	const size_t dim = layout->key_dim;
	float split[2 * KVP_LAYOUT_MAX_DIM], corners[2 * KVP_LAYOUT_MAX_DIM];

	for (size_t c = 0; c < dim; c++) {
		split[c] = query[c] < 0 ? query[c] : 0;
		split[dim + c] = query[c] < 0 ? 0 : query[c];
	}
	for (size_t page = 0; page < nr_pages; page++) {
		float score;

		convert(corners, KVP_FORMAT_F32, bounds + page * 2 * dim, KVP_FORMAT_F16, 2 * dim);
		score = kvp_floats_dot(split, corners, 2 * dim);
		scores[page] = score > scores[page] ? score : scores[page];
	}
}

void kvp_bounds_score(kvp_convert_fn *convert, const struct kvp_layout *layout,
		      const uint16_t *bounds, uint32_t nr_pages, const float *query, float *scores)
{
	score_pages(convert, layout, bounds, nr_pages, query, scores);
}
