/* dense.c - attention weights straight from a script, for references that owe the pager nothing. */
#include "tests/policy/dense.h"

#include <math.h>

static void softmax(const struct script_token *tokens, uint32_t q_head, uint32_t position,
		    const struct kept *kept, double *weights)
{
	const float *query = tokens[position].queries[q_head];
	double sum = 0;

	for (uint32_t at = 0; at <= position; at++) {
		const float *key = tokens[at].keys[q_head / GROUP];
		double logit = 0;

		weights[at] = 0;
		if (!kept->has[at])
			continue;
		for (uint32_t i = 0; i < DIM; i++)
			logit += (double)query[i] * key[i];
		weights[at] = exp(logit / sqrt(DIM));
		sum += weights[at];
	}
	for (uint32_t at = 0; at <= position; at++)
		weights[at] /= sum;
}

const struct dense_row *dense_attend(const struct script *script, uint32_t layer, uint32_t head,
				     uint32_t position, const struct kept *kept)
{
	static struct dense_row row;

	memset(row.mean, 0, sizeof(row.mean));
	for (uint32_t i = 0; i < GROUP; i++) {
		softmax(script->layers[layer], head * GROUP + i, position, kept, row.weights[i]);
		for (uint32_t at = 0; at <= position; at++)
			row.mean[at] += row.weights[i][at] * KV_HEADS / Q_HEADS;
	}
	return &row;
}

void dense_add_columns(const struct script *script, uint32_t layer, uint32_t head, uint32_t first,
		       uint32_t end, double *sums)
{
	struct kept all = kept_all(end);

	for (uint32_t position = first; position < end; position++) {
		const struct dense_row *row = dense_attend(script, layer, head, position, &all);

		for (uint32_t at = 0; at <= position; at++)
			sums[at] += row->mean[at];
	}
}

static int higher_first(const void *a, const void *b)
{
	return (*(const double *)a < *(const double *)b) -
	       (*(const double *)a > *(const double *)b);
}

double dense_threshold(const double *scores, uint32_t count, uint32_t rank)
{
	double *sorted = test_alloc(count, sizeof(*sorted)), threshold;

	memcpy(sorted, scores, count * sizeof(*sorted));
	qsort(sorted, count, sizeof(*sorted), higher_first);
	threshold = sorted[rank - 1];
	free(sorted);
	return threshold;
}
