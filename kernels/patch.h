/* patch.h - the share of a struct kvp_product that a kernel is given at once. */
#ifndef KVP_KERNELS_PATCH_H
#define KVP_KERNELS_PATCH_H

#include "kernels/algebra.h"

/* Patches of a multiple of so many rows leave no register idle. */
#define KVP_PATCH_ROW_UNIT 6
#define KVP_PATCH_ROWS (44 * KVP_PATCH_ROW_UNIT)
#define KVP_PATCH_COLUMNS 128

/*
 * A rectangle of a product's output. Each element starts as its bias and gains its
 * terms in order, so that it does not matter how the output is cut up.
 */
struct kvp_patch {
	const float *in[KVP_PATCH_ROWS]; /* each [depth] */
	float *out[KVP_PATCH_ROWS]; /* each [nr_columns] */
	const float *matrix; /* [depth][pitch] */
	const float *bias; /* [nr_columns] */
	size_t pitch;
	uint32_t depth;
	uint32_t nr_rows;
	uint32_t nr_columns;
};

void kvp_multiply_scalar(const struct kvp_patch *patch);
void kvp_multiply_avx2(const struct kvp_patch *patch);

#endif
