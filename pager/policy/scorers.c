/* scorers.c - scores that are sums or counts of attention. */
#include "pager/policy/parts.h"

/* Keeps a score that only decays away from the denormals, which are slow. */
#define LEAST_SCORE 1e-30f

KVP_WIDE_LOOPS static void add_later_rows(const struct kvp_sight *sight)
{
	size_t nr_slots = sight->nr_slots, nr_left = sight->nr_rows - 1;
	const float *restrict rows = sight->weights + nr_slots;
	float *restrict sum = sight->weights;

	for (; nr_left >= 3; nr_left -= 3, rows += 3 * nr_slots)
		for (size_t slot = 0; slot < nr_slots; slot++)
			sum[slot] += rows[slot] + rows[nr_slots + slot] + rows[2 * nr_slots + slot];
	for (; nr_left; nr_left--, rows += nr_slots)
		for (size_t slot = 0; slot < nr_slots; slot++)
			sum[slot] += rows[slot];
}

const float *kvp_sight_mean(const struct kvp_sight *sight)
{
	float *mean = sight->weights, share = 1 / (float)sight->nr_rows;

	add_later_rows(sight);
	for (size_t slot = 0; slot < sight->nr_slots; slot++)
		mean[slot] = kvp_weight(share * mean[slot]);
	return mean;
}

/* score = score * @keep + mean weight * @gain */
KVP_WIDE_LOOPS static void blend(const struct kvp_sight *sight, float keep, float gain)
{
	float *restrict scores = sight->table->ledger->state;
	const float *restrict sum = sight->weights;
	float share = 1 / (float)sight->nr_rows, least = keep > 0 && keep < 1 ? LEAST_SCORE : 0;

	add_later_rows(sight);
	for (size_t slot = 0; slot < sight->nr_slots; slot++)
		scores[slot] = scores[slot] * keep + least + gain * kvp_weight(share * sum[slot]);
}

static void observe_sum(const struct kvp_sight *sight)
{
	blend(sight, 1, 1);
}

const struct kvp_scorer_ops kvp_scorer_sum = { .observe = observe_sum };

static uint32_t last_query(const struct kvp_seq *seq)
{
	return kvp_step_end(seq) - 1;
}

static void observe_last(const struct kvp_sight *sight)
{
	blend(sight, 0, 1);
}

const struct kvp_scorer_ops kvp_scorer_last = { .observe = observe_last,
						.first_observed = last_query };

static uint32_t last_window(const struct kvp_seq *seq)
{
	return kvp_excess(kvp_step_end(seq), seq->policy->spec.window);
}

/* A prompt's last queries give their exact mean. Other queries go into a running one. */
static void observe_window(const struct kvp_sight *sight)
{
	uint32_t window = sight->spec->window, end = sight->history->span_end;
	float gain = 1 / (float)window;

	if (end - sight->history->span_start < window || sight->position < end - window)
		blend(sight, 1 - gain, gain);
	else
		blend(sight, sight->position == end - window ? 0 : 1, gain);
}

const struct kvp_scorer_ops kvp_scorer_window = { .observe = observe_window,
						  .first_observed = last_window };

/* A ring of bits for each token: which of the window's queries gave it more than an even share. */
static uint32_t ring_words(const struct kvp_spec *spec, uint32_t group)
{
	(void)group;
	return kvp_div_up(spec->window, 32);
}

static void observe_hits(const struct kvp_sight *sight)
{
	const struct kvp_ledger *ledger = sight->table->ledger;
	uint32_t place = sight->position % sight->spec->window, bit = 1u << place % 32;
	uint32_t *word = (uint32_t *)ledger->state + place / 32;
	const float *mean = kvp_sight_mean(sight);
	float even_share = 1 / (float)(sight->position + 1);
	size_t pitch = ledger->nr_words, nr_slots = sight->nr_slots;

	for (size_t slot = 0; slot < nr_slots; slot++, word += pitch)
		*word = (*word & ~bit) | (mean[slot] > even_share ? bit : 0);
}

static float count_hits(const struct kvp_table *table, uint32_t slot)
{
	const uint32_t *ring = kvp_ledger_state(table->ledger, slot);
	int nr_hits = 0;

	for (uint32_t i = 0; i < table->ledger->nr_words; i++)
		nr_hits += __builtin_popcount(ring[i]);
	return (float)nr_hits;
}

const struct kvp_scorer_ops kvp_scorer_hits = {
	.observe = observe_hits,
	.nr_words = ring_words,
	.first_observed = last_window,
	.score = count_hits,
};
