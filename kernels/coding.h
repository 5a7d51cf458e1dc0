/* coding.h - the inner loops of coding a token, which each kernel has its own way to run. */
#ifndef KVP_KERNELS_CODING_H
#define KVP_KERNELS_CODING_H

#include "kernels/grid.h"

struct kvp_coding_ops {
	kvp_convert_fn *convert;
	/* kvp_hadamard() on one vector. */
	void (*rotate)(float *values, uint32_t dim);
	/* kvp_floats_peak(). */
	float (*peak)(const float *values, size_t count);
	/* To the nearest level. Any value is safe, and NaN gives code 0. */
	void (*round)(struct kvp_grid grid, const float *values, uint16_t *codes, size_t count);
	struct kvp_match (*match)(struct kvp_grid grid, const float *values, size_t count);
};

extern const struct kvp_coding_ops kvp_coding_scalar;
extern const struct kvp_coding_ops kvp_coding_avx2;

#endif
