/* merge.h - the arithmetic of a struct kvp_merger, for one row. */
#ifndef KVP_KERNELS_MERGE_H
#define KVP_KERNELS_MERGE_H

#include <math.h>

#include "kernels/algebra.h"

struct kvp_shares {
	float weights[2]; /* exactly 0 for a part that saw nothing, unless the other's is NaN */
	float log_sum_exp;
};

KVP_ANYWHERE struct kvp_shares kvp_merger_shares(const struct kvp_merger *merger, size_t row)
{
	float a = merger->parts[0].log_sum_exp[row], b = merger->parts[1].log_sum_exp[row];
	struct kvp_shares shares = { { 0, 0 }, -INFINITY };
	float lesser;

	if (a == -INFINITY && b == -INFINITY)
		return shares;
	lesser = expf(-fabsf(a - b));
	shares.weights[0] = (a > b ? 1 : lesser) / (1 + lesser);
	shares.weights[1] = (a > b ? lesser : 1) / (1 + lesser);
	shares.log_sum_exp = (a > b ? a : b) + log1pf(lesser);
	return shares;
}

/* Element @index of the dense output. A part without weight may hold anything. */
KVP_ANYWHERE float kvp_merger_element(const struct kvp_merger *merger, struct kvp_shares shares,
				      size_t index)
{
	float sum = 0;

	for (size_t i = 0; i < 2; i++)
		if (shares.weights[i] != 0)
			sum += shares.weights[i] * merger->parts[i].output[index];
	return sum;
}

#endif
