/* multiply.c - rows times a matrix in plain C, for every CPU. */
#include "kernels/patch.h"

void kvp_multiply_scalar(const struct kvp_patch *patch)
{
	for (size_t row = 0; row < patch->nr_rows; row++) {
		float *restrict out = patch->out[row];

		memcpy(out, patch->bias, patch->nr_columns * sizeof(*out));
		for (size_t k = 0; k < patch->depth; k++)
			for (size_t c = 0; c < patch->nr_columns; c++)
				out[c] += patch->in[row][k] * patch->matrix[k * patch->pitch + c];
	}
}
