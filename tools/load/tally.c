/* tally.c - sum graded samples up into the figures of a report. */
#include "tools/load/tally.h"

#include <errno.h>
#include <stdlib.h>

enum figure {
	WEIGHT,
	MARGIN,
	COSINE,
	ERROR,
	MISSED_MASS
};

/* Not finite if the sample has no such figure. */
static double figure_of(const struct kvp_sample *sample, enum figure figure)
{
	const double figures[] = {
		[WEIGHT] = sample->weight,
		[MARGIN] = sample->margin_nats,
		[COSINE] = sample->cosine,
		[ERROR] = sample->error,
		[MISSED_MASS] = -expm1(-sample->missed_nats),
	};
	bool is_ordinary = sample->needle == KVP_NO_NEEDLE;

	return sample->is_graded && is_ordinary == (figure >= ERROR) ? figures[figure] : NAN;
}

static int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

static struct kvp_spread spread_of(const struct kvp_sample *samples, size_t nr_samples,
				   enum figure figure, double *values)
{
	size_t count = 0;
	double sum = 0;

	for (size_t i = 0; i < nr_samples; i++) {
		values[count] = figure_of(&samples[i], figure);
		if (isfinite(values[count]))
			sum += values[count++];
	}
	if (!count)
		return (struct kvp_spread){ 0 };
	qsort(values, count, sizeof(*values), by_value);
	return (struct kvp_spread){ count, sum / (double)count, values[count / 10],
				    values[count / 2], values[count * 9 / 10] };
}

static void score(struct kvp_score *total, const struct kvp_sample *sample)
{
	total->nr_questions++;
	total->nr_found += sample->is_found;
	total->nr_found_by_exact += sample->is_found_by_exact;
}

int kvp_tally_samples(struct kvp_tally *tally, const struct kvp_sample *samples, size_t count,
		      uint32_t nr_needles)
{
	double *values = calloc(count + 1, sizeof(*values));

	*tally = (struct kvp_tally){ 0 };
	if (!values)
		return -ENOMEM;
	for (const struct kvp_sample *sample = samples; count && sample < samples + count;
	     sample++) {
		if (!sample->is_graded || sample->needle == KVP_NO_NEEDLE)
			continue;
		score(&tally->overall, sample);
		score(&tally->by_depth[(2 * sample->needle + 1) * KVP_DEPTH_BINS /
				       (2 * nr_needles)],
		      sample);
	}
	tally->weight = spread_of(samples, count, WEIGHT, values);
	tally->margin_nats = spread_of(samples, count, MARGIN, values);
	tally->cosine = spread_of(samples, count, COSINE, values);
	tally->error = spread_of(samples, count, ERROR, values);
	tally->missed_mass = spread_of(samples, count, MISSED_MASS, values);
	free(values);
	return 0;
}
