/* coding.c - the inner loops of coding in plain C, for every CPU. */
#include "kernels/coding.h"

#include "kernels/hadamard.h"

static void rotate(float *values, uint32_t dim)
{
	kvp_hadamard(values, dim, 1);
}

static void round_to(struct kvp_grid grid, const float *values, uint16_t *codes, size_t count)
{
	float inverse = kvp_grid_inverse(grid);

	for (size_t i = 0; i < count; i++)
		codes[i] = kvp_grid_code(grid, inverse, values[i]);
}

static struct kvp_match match(struct kvp_grid grid, const float *values, size_t count)
{
	uint16_t codes[KVP_LAYOUT_MAX_DIM];
	float levels[KVP_LAYOUT_MAX_DIM];

	if (!count)
		return (struct kvp_match){ 0 };
	round_to(grid, values, codes, count);
	for (size_t i = 0; i < count; i++)
		levels[i] = (float)codes[i] - grid.top / 2;
	return (struct kvp_match){ kvp_floats_dot(values, levels, count),
				   kvp_floats_dot(levels, levels, count) };
}

const struct kvp_coding_ops kvp_coding_scalar = {
	.convert = kvp_convert,
	.rotate = rotate,
	.peak = kvp_floats_peak,
	.round = round_to,
	.match = match,
};
