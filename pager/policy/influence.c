/* influence.c - learn each token's influence from attention, and forecast it. */
#include "pager/policy/influence.h"

#include <math.h>

/* Queries count for about this many steps. A prompt's last so many are observed. */
#define HORIZON 256
/* In decode, one query in so many is. */
#define INTERVAL 8
/* What a token gets while it is this young says little about later. */
#define YOUTH_SHIFT 5
#define YOUTH (1u << YOUTH_SHIFT)
/* Each is twice as wide as the one before. */
#define NR_AGES 16

/* The forecast's parts, tuned on one model and text; the optimum is broad. */
#define NEIGHBOUR_DECAY 0.7f
#define NEIGHBOUR_SHARE (0.5f * (1 - NEIGHBOUR_DECAY) / (1 + NEIGHBOUR_DECAY))
#define NEIGHBOUR_REACH 32
#define VALUE_NOISE_SHARE 3
#define PRIOR_SHARE 1.5f
#define PRIOR_LEAD 64

/* Decaying sums over one head's observed queries. */
struct head {
	float nr_queries;
	float output_energy;
	float influence_by_age[NR_AGES];
	float tokens_by_age[NR_AGES];
	float centre[]; /* [value_dim]: the mean output or, until there is one, the mean value */
};

/*
 * A slot's word is its decaying sum of a^2, as a float whose lowest byte holds
 * |v - o|^2 instead: four steps to an octave, from 2^-32 on.
 */
#define DISTANCE_MASK 0xffu
#define DISTANCE_SHIFT 21
#define DISTANCE_BIAS ((127u - 32) << 23)

static float attention_of(uint32_t word)
{
	return kvp_float_from_bits(word & ~DISTANCE_MASK);
}

static float distance_of(uint32_t word)
{
	return kvp_float_from_bits(((word & DISTANCE_MASK) << DISTANCE_SHIFT) + DISTANCE_BIAS);
}

static void store_distance(const struct kvp_table *table, uint32_t slot, float distance)
{
	uint32_t *word = kvp_ledger_state(table->ledger, slot);
	uint64_t code = kvp_excess(kvp_float_bits(distance) + (1u << (DISTANCE_SHIFT - 1)),
				   DISTANCE_BIAS) >>
			DISTANCE_SHIFT;

	*word = (*word & ~DISTANCE_MASK) | (isfinite(distance) ? kvp_min(code, DISTANCE_MASK) : 0);
}

static void set_distance(const struct kvp_table *table, uint32_t slot, const float *value)
{
	const struct head *head = table->ledger->head_state;
	uint32_t dim = table->ledger->layer->layout.value_dim;
	float distance = 0;

	for (uint32_t c = 0; c < dim; c++)
		distance += (value[c] - head->centre[c]) * (value[c] - head->centre[c]);
	store_distance(table, slot, distance);
}

/* That of an ordinary value. */
static void guess(struct kvp_table *table, uint32_t slot)
{
	store_distance(table, slot, table->ledger->scales ? table->ledger->spread.values : 1);
}

static uint32_t head_bytes(const struct kvp_layout *layout)
{
	return sizeof(struct head) + layout->value_dim * sizeof(float);
}

/* Returns the row's energy, or -1 without a change if that is not finite. */
static float move_centre(struct head *head, const float *row, uint32_t dim, float rate)
{
	float energy = 0;

	for (uint32_t c = 0; c < dim; c++)
		energy += row[c] * row[c];
	if (!(energy < 1e30f))
		return -1;
	for (uint32_t c = 0; c < dim; c++)
		head->centre[c] += rate * (row[c] - head->centre[c]);
	return energy;
}

static void arrive(struct kvp_table *table, uint32_t slot, const struct kvp_arrival *arrival)
{
	struct head *head = table->ledger->head_state;

	set_distance(table, slot, arrival->value);
	if (!head->nr_queries)
		move_centre(head, arrival->value, arrival->value_dim,
			    1 / (float)(arrival->position + 1));
}

static uint32_t first_observed(const struct kvp_seq *seq)
{
	return kvp_excess(kvp_step_end(seq), HORIZON);
}

static uint32_t age_class(uint32_t age)
{
	return kvp_min(31 - __builtin_clz(age >> YOUTH_SHIFT), NR_AGES - 1);
}

static void note_outputs(const struct kvp_sight *sight, float keep, float gain)
{
	struct head *head = sight->table->ledger->head_state;
	uint32_t dim = sight->table->ledger->layer->layout.value_dim;
	float share = gain / (float)sight->nr_rows, row[KVP_LAYOUT_MAX_DIM];

	head->nr_queries *= keep;
	head->output_energy *= keep;
	for (uint32_t r = 0; r < sight->nr_rows; r++) {
		float energy;

		kvp_convert(row, KVP_FORMAT_F32, kvp_rows_at(sight->output, 0, r).data,
			    sight->output.format, dim);
		energy = move_centre(head, row, dim, share / (head->nr_queries + share));
		head->nr_queries += energy < 0 ? 0 : share;
		head->output_energy += energy < 0 ? 0 : share * energy;
	}
}

/* Updates the slots' sums, and leaves this query's influence of each in the first row. */
KVP_WIDE_LOOPS static void note_weights(const struct kvp_sight *sight, float keep, float gain)
{
	const int32_t *restrict positions = (const int32_t *)sight->table->ledger->positions;
	int32_t grown_end = (int32_t)kvp_excess(sight->position + 1, YOUTH);
	uint32_t *restrict words = sight->table->ledger->state;
	float *restrict squares = sight->weights, share = gain / (float)sight->nr_rows;
	size_t nr_slots = sight->nr_slots;

	/* The offset keeps squares, and sums that only decay, away from the slow denormals. */
	for (size_t slot = 0; slot < nr_slots; slot++)
		squares[slot] = (squares[slot] + 1e-10f) * (squares[slot] + 1e-10f);
	for (size_t row = 1; row < sight->nr_rows; row++) {
		const float *restrict weights = sight->weights + row * nr_slots;

		for (size_t slot = 0; slot < nr_slots; slot++)
			squares[slot] += (weights[slot] + 1e-10f) * (weights[slot] + 1e-10f);
	}
	for (size_t slot = 0; slot < nr_slots; slot++) {
		uint32_t square_bits = kvp_float_bits(squares[slot] * share), word = words[slot];
		bool counts = (positions[slot] < grown_end) &
			      ((int32_t)(square_bits & INT32_MAX) < 0x7f800000);
		float square = kvp_float_from_bits(kvp_choose(counts, square_bits, 0));
		uint32_t sum =
			kvp_float_bits(attention_of(word) * keep + square) + DISTANCE_MASK / 2;

		words[slot] = (sum & ~DISTANCE_MASK) | (word & DISTANCE_MASK);
		squares[slot] = square * distance_of(word);
	}
}

/* Evicted tokens count as getting nothing, which is all that can be known of them. */
static void note_ages(const struct kvp_sight *sight, float keep, float gain)
{
	struct head *head = sight->table->ledger->head_state;
	const uint32_t *positions = sight->table->ledger->positions;
	uint32_t nr_ages = kvp_excess(sight->position + 1, KVP_NR_SINKS),
		 nr_grown = kvp_excess(nr_ages, YOUTH);
	/* Neighbours are mostly of one age; with four sums, none waits for the one before. */
	float sums[NR_AGES][4] = { 0 };

	for (uint32_t slot = 0; slot < sight->nr_slots; slot++)
		if (positions[slot] - KVP_NR_SINKS < nr_grown)
			sums[age_class(sight->position - positions[slot])][slot % 4] +=
				sight->weights[slot];
	for (uint32_t age = 0; age < NR_AGES && nr_ages > YOUTH << age; age++) {
		uint32_t first = YOUTH << age,
			 end = age == NR_AGES - 1 ? nr_ages : kvp_min(2 * first, nr_ages);

		head->influence_by_age[age] = head->influence_by_age[age] * keep + sums[age][0] +
					      sums[age][1] + sums[age][2] + sums[age][3] + 1e-30f;
		head->tokens_by_age[age] =
			head->tokens_by_age[age] * keep + gain * (float)(end - first);
	}
}

static void observe(const struct kvp_sight *sight)
{
	uint32_t nr_steps = kvp_max(kvp_excess(sight->position + 1, sight->previous_end), 1);
	float keep = expf(-(float)kvp_min(nr_steps, 8 * HORIZON) / HORIZON);
	float gain = (float)kvp_min(nr_steps, INTERVAL) / HORIZON;

	note_outputs(sight, keep, gain);
	note_weights(sight, keep, gain);
	note_ages(sight, keep, gain);
}

static float own_influence(const struct kvp_table *table, uint32_t slot)
{
	uint32_t word = *(const uint32_t *)kvp_ledger_state(table->ledger, slot);
	const struct head *head = table->ledger->head_state;

	return head->nr_queries ? attention_of(word) * distance_of(word) / head->nr_queries : 0;
}

const struct kvp_scorer_ops kvp_scorer_influence = {
	.observe = observe,
	.head_bytes = head_bytes,
	.first_observed = first_observed,
	.arrive = arrive,
	.guess = guess,
	.score = own_influence,
	.interval = INTERVAL,
	.reads_output = true,
};

static void sum_by_age(const struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks,
		       float *sums)
{
	for (uint32_t i = 0; i < nr_picks; i++) {
		uint32_t position = kvp_pick_position(picks[i]), age = table->nr_tokens - position;

		if (position >= KVP_NR_SINKS && age >= YOUTH)
			sums[age_class(age)] += own_influence(table, kvp_pick_slot(picks[i]));
	}
}

/* The first prompt's values were measured from their own mean, for want of any output. */
int kvp_influence_settle(const struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_layout *layout = &table->ledger->layer->layout;
	struct kvp_staging staging = kvp_pass_staging(pass, table);
	const uint64_t *picks = pass->workspace->picks;
	struct head *head = table->ledger->head_state;
	float before[NR_AGES] = { 0 }, after[NR_AGES] = { 0 };
	uint32_t nr_picks;

	if (table->ledger->settled)
		return 0;
	nr_picks = kvp_pick_all(table, pass->workspace->picks);
	sum_by_age(table, picks, nr_picks, before);
	for (uint32_t done = 0; done < nr_picks; done += staging.nr_rows) {
		uint32_t nr_rows = kvp_min(nr_picks - done, staging.nr_rows);
		int err = kvp_gather_rows(table, picks + done, nr_rows, &staging,
					  kvp_float_rows(NULL, layout->key_dim),
					  kvp_float_rows(staging.values, layout->value_dim));

		if (err)
			return err;
		for (uint32_t row = 0; row < nr_rows; row++)
			set_distance(table, kvp_pick_slot(picks[done + row]),
				     staging.values + (size_t)row * layout->value_dim);
	}
	sum_by_age(table, picks, nr_picks, after);
	for (uint32_t age = 0; age < NR_AGES; age++)
		head->influence_by_age[age] *= before[age] > 1e-30f ? after[age] / before[age] : 1;
	table->ledger->settled = true;
	return 0;
}

/* A float's bits are a close enough logarithm for interpolating between powers of two. */
struct prior {
	float logs[NR_AGES + 1];
};

static struct prior prior_of(const struct head *head)
{
	struct prior prior;
	float mean = 0;

	for (uint32_t age = 0; age <= NR_AGES; age++) {
		if (age < NR_AGES && head->tokens_by_age[age])
			mean = head->influence_by_age[age] / head->tokens_by_age[age];
		prior.logs[age] = (float)kvp_float_bits(fminf(mean, 1e30f) + 1e-30f);
	}
	return prior;
}

/* The mean influence in this head of a token of that age. */
static float prior_at(const struct prior *prior, uint32_t age)
{
	float octaves = (float)kvp_float_bits((float)age / YOUTH) * 0x1p-23f - 127.5f;
	uint32_t below = kvp_min((uint32_t)octaves, NR_AGES - 1);
	float part = below < NR_AGES - 1 ? octaves - (float)below : 0;

	return kvp_float_from_bits((uint32_t)(prior->logs[below] + part * (prior->logs[below + 1] -
									   prior->logs[below])));
}

static float layer_output_energy(const struct kvp_table *table)
{
	const struct kvp_layer *layer = table->ledger->layer;
	const struct kvp_table *tables = &table->seq->tables[layer->first_stream];
	float energy = 0;

	for (uint32_t i = 0; i < layer->nr_kv_heads; i++) {
		const struct head *head = tables[i].ledger->head_state;

		energy += head->nr_queries ? head->output_energy / head->nr_queries : 0;
	}
	return energy > 1e-20f ? energy / (float)layer->nr_kv_heads : 1;
}

/* Attention moves on from a token to those around it. Adds what they pass on from one side. */
static void add_neighbours(float *scores, const float *own, const uint64_t *picks,
			   uint32_t nr_picks, bool backwards)
{
	float decays[NEIGHBOUR_REACH + 1] = { 1 }, carried = 0;
	uint32_t previous = 0;

	for (uint32_t gap = 1; gap < NEIGHBOUR_REACH; gap++)
		decays[gap] = decays[gap - 1] * NEIGHBOUR_DECAY;
	for (uint32_t nth = 0; nth < nr_picks; nth++) {
		uint32_t i = backwards ? nr_picks - 1 - nth : nth,
			 position = kvp_pick_position(picks[i]);

		carried *= decays[kvp_min(backwards ? previous - position : position - previous,
					  NEIGHBOUR_REACH)];
		scores[i] += NEIGHBOUR_SHARE * carried;
		carried += (position < KVP_NR_SINKS ? 0 : own[i]) + 1e-30f;
		previous = position;
	}
}

uint32_t kvp_influence_forecast(const struct kvp_pass *pass, const struct kvp_table *table)
{
	const struct kvp_ledger *ledger = table->ledger;
	const struct head *head = ledger->head_state;
	const uint64_t *picks = pass->workspace->picks;
	uint32_t nr_picks = kvp_pass_list(pass, table, pass->workspace->picks);
	float *scores = pass->workspace->scores, *own = (void *)pass->workspace->keys;
	float per_query = head->nr_queries ? 1 / head->nr_queries : 0,
	      per_energy = 1 / layer_output_energy(table);
	float prior_share = PRIOR_SHARE / fmaxf(ledger->spread.values, 1e-12f);
	struct prior prior = prior_of(head);

	/*
	 * Noise in a value matters even where that is close to the output. The prior favours
	 * unusual values, which keeps a key or a name that nobody has asked for yet.
	 */
	for (uint32_t i = 0; i < nr_picks; i++) {
		uint32_t word = ((const uint32_t *)ledger->state)[kvp_pick_slot(picks[i])];
		float attention = attention_of(word) * per_query;

		own[i] = attention * distance_of(word);
		scores[i] =
			(1 + NEIGHBOUR_SHARE) * own[i] +
			VALUE_NOISE_SHARE * attention * ledger->spread.values +
			prior_share * distance_of(word) *
				prior_at(&prior, table->nr_tokens - kvp_pick_position(picks[i]) +
							 PRIOR_LEAD);
	}
	add_neighbours(scores, own, picks, nr_picks, false);
	add_neighbours(scores, own, picks, nr_picks, true);
	/* Equal scores would all fall at one price. A little noise, or else age, parts them. */
	for (uint32_t i = 0; i < nr_picks; i++) {
		uint32_t position = kvp_pick_position(picks[i]);
		float jitter = 1 + (float)(position * 0x9e3779b1u >> 24) / 2048;
		float score = scores[i] * per_energy * jitter +
			      1e-18f / (float)(table->nr_tokens - position);

		scores[i] = score < 1e20f ? score : 1e20f;
	}
	return nr_picks;
}
