/* bounds.h - Quest's summary of a page: each key channel's least and greatest value, as f16. */
#ifndef KVP_KERNELS_BOUNDS_H
#define KVP_KERNELS_BOUNDS_H

#include "kernels/page.h"

static inline size_t kvp_bounds_bytes(const struct kvp_layout *layout)
{
	return 2 * sizeof(uint16_t) * layout->key_dim;
}

/* Of a page's @keys, [page_tokens][key_dim]. They are rounded outwards. */
void kvp_bounds_page(const struct kvp_layout *layout, const float *keys, uint16_t *out);

/* Raises each page's score to the most that one of its keys could give @query. */
void kvp_bounds_score(kvp_convert_fn *convert, const struct kvp_layout *layout,
		      const uint16_t *bounds, uint32_t nr_pages, const float *query, float *scores);

#endif
