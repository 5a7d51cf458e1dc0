/* finch.c - a small model of GoldFinch's shape, with seeded random weights. */
#include "tests/latent/finch.h"

#include <math.h>

#include "tests/latent/expander.h"
#include "tests/policy/stage.h"
#include "tests/support/engine.h"
#include "tests/support/reference.h"

#define WIDTH FINCH_WIDTH
#define NR_HEADS (WIDTH / DIM)
#define NR_RECURRENT 2
#define ADAPTER_RANK 4
#define EPSILON 1e-5

struct adapter {
	float mix[WIDTH]; /* how much of the preceding token goes in */
	float down[WIDTH][ADAPTER_RANK];
	float up[ADAPTER_RANK][WIDTH];
};

struct weights {
	float embedding[FINCH_VOCABULARY][WIDTH];
	struct {
		float in[WIDTH][WIDTH];
		float decay[WIDTH];
	} recurrent[NR_RECURRENT];
	float compress[WIDTH][FINCH_LATENT_DIM]; /* W_a */
	float expand[WIDTH + FINCH_LATENT_DIM][WIDTH]; /* W_b */
	struct {
		float query[WIDTH][WIDTH];
		struct adapter adapters[2]; /* of keys, and of values */
	} attention[RIG_MAX_LAYERS];
	float head[WIDTH][FINCH_VOCABULARY];
};

/* What all layers share of a token: the key and the embedding. Zeros, before position 0. */
struct source {
	float sides[2][WIDTH];
};

struct finch {
	const struct rig_model *model;
	struct kvp_seq *seq;
	struct weights weights;
	uint32_t nr_tokens;
	float states[NR_RECURRENT][WIDTH];
	/* Without a sequence. */
	struct source latest;
	float (*cache)[2][NR_HEADS][FINCH_MAX_TOKENS][DIM]; /* [nr_layers] */
};

struct rig_model finch_model(uint32_t nr_layers)
{
	struct rig_model model = { .dtype = KVP_F32, .page_tokens = 16, .nr_layers = nr_layers };

	for (uint32_t layer = 0; layer < nr_layers; layer++)
		model.layers[layer] = (struct kvp_layer_desc)KVP_INIT(
			kvp_layer_desc, .nr_q_heads = NR_HEADS, .nr_kv_heads = NR_HEADS,
			.key_dim = DIM, .value_dim = DIM, .shares_back = layer,
			.latent_dim = FINCH_LATENT_DIM);
	stage_add_rope(&model, DIM / 2, false);
	return model;
}

struct finch *finch_create(const struct rig_model *model, struct kvp_seq *seq)
{
	struct finch *finch = calloc(1, sizeof(*finch));

	require(finch);
	finch->model = model;
	finch->seq = seq;
	finch->cache = seq ? NULL : test_alloc(model->nr_layers, sizeof(*finch->cache));
	reference_fill((float *)&finch->weights, sizeof(finch->weights) / sizeof(float), 1, 0.4f,
		       KVP_FORMAT_F32);
	return finch;
}

void finch_free(struct finch *finch)
{
	free(finch->cache);
	free(finch);
}

/* LayerNorm if it @centers, and otherwise RMSNorm. */
static void normalize(float row[WIDTH], bool centers)
{
	double mean = 0, power = 0, scale;

	for (int i = 0; centers && i < WIDTH; i++)
		mean += row[i] / WIDTH;
	for (int i = 0; i < WIDTH; i++)
		power += (row[i] - mean) * (row[i] - mean);
	scale = 1 / sqrt(power / WIDTH + EPSILON);
	for (int i = 0; i < WIDTH; i++)
		row[i] = (float)((row[i] - mean) * scale);
}

static void rotate(const struct finch *finch, float row[WIDTH], uint32_t position)
{
	for (size_t head = 0; head < NR_HEADS; head++)
		script_rotate(finch->model->layers, row + head * DIM, position);
}

static void recur(struct finch *finch, int32_t id, float hidden[WIDTH])
{
	memcpy(hidden, finch->weights.embedding[id], sizeof(float[WIDTH]));
	for (int layer = 0; layer < NR_RECURRENT; layer++) {
		float *state = finch->states[layer], input[WIDTH];

		reference_multiply(input, hidden, *finch->weights.recurrent[layer].in, WIDTH,
				   WIDTH);
		for (int i = 0; i < WIDTH; i++) {
			state[i] = (0.5f + finch->weights.recurrent[layer].decay[i]) * state[i] +
				   input[i];
			hidden[i] += tanhf(state[i]);
		}
		normalize(hidden, false);
	}
}

static struct source source_of(const struct finch *finch, int32_t id, const float *latent)
{
	struct source source = { 0 };
	float joined[WIDTH + FINCH_LATENT_DIM];

	if (id != KVP_TOKEN_UNKNOWN)
		memcpy(source.sides[1], finch->weights.embedding[id], sizeof(float[WIDTH]));
	memcpy(joined, source.sides[1], sizeof(float[WIDTH]));
	memcpy(joined + WIDTH, latent, sizeof(float[FINCH_LATENT_DIM]));
	reference_multiply(source.sides[0], joined, *finch->weights.expand, ARRAY_SIZE(joined),
			   WIDTH);
	normalize(source.sides[0], false);
	return source;
}

/* The key or value of the token at @position, whose source follows that of the one before. */
static void adapt(const struct finch *finch, uint32_t layer, int side,
		  const struct source sources[2], uint32_t position, float row[WIDTH])
{
	const struct adapter *adapter = &finch->weights.attention[layer].adapters[side];
	const float *before = sources[0].sides[side], *own = sources[1].sides[side];
	float narrow[ADAPTER_RANK], change[WIDTH];

	for (int i = 0; i < WIDTH; i++)
		row[i] = own[i] + (0.5f + adapter->mix[i]) * (before[i] - own[i]);
	reference_multiply(narrow, row, *adapter->down, WIDTH, ADAPTER_RANK);
	for (int i = 0; i < ADAPTER_RANK; i++)
		narrow[i] = tanhf(narrow[i]);
	reference_multiply(change, narrow, *adapter->up, ADAPTER_RANK, WIDTH);
	for (int i = 0; i < WIDTH; i++)
		row[i] += change[i];
	normalize(row, true);
	if (!side)
		rotate(finch, row, position);
}

static int expand(void *context, const struct kvp_expansion *expansion)
{
	const struct finch *finch = context;
	float *latents = expansion_fetch(finch->model, expansion);
	float(*keys)[WIDTH] = test_alloc(expansion->nr_tokens, sizeof(*keys));
	float(*values)[WIDTH] = test_alloc(expansion->nr_tokens, sizeof(*values));
	struct source sources[2];

	sources[1] = source_of(finch, expansion->token_ids[0], latents);
	for (size_t t = 0; t < expansion->nr_tokens; t++) {
		sources[0] = sources[1];
		sources[1] = source_of(finch, expansion->token_ids[t + 1],
				       latents + (t + 1) * FINCH_LATENT_DIM);
		adapt(finch, expansion->layer, 0, sources, expansion->position + t, keys[t]);
		adapt(finch, expansion->layer, 1, sources, expansion->position + t, values[t]);
	}
	expansion_answer(finch->model, expansion, *keys, *values);
	free(latents);
	free(keys);
	free(values);
	return 0;
}

static void cache_densely(struct finch *finch, int32_t id, const float *latent, uint32_t position)
{
	const struct source sources[2] = { finch->latest, source_of(finch, id, latent) };
	float row[WIDTH];

	for (uint32_t i = 0; i < 2 * finch->model->nr_layers; i++) {
		adapt(finch, i / 2, i % 2, sources, position, row);
		for (size_t head = 0; head < NR_HEADS; head++)
			memcpy(finch->cache[i / 2][i % 2][head][position], row + head * DIM,
			       sizeof(float[DIM]));
	}
	finch->latest = sources[1];
}

static void attend_densely(const struct finch *finch, uint32_t layer, const float *query,
			   float *output)
{
	for (size_t head = 0; head < NR_HEADS; head++) {
		struct reference_row row = { query + head * DIM,
					     *finch->cache[layer][0][head],
					     *finch->cache[layer][1][head],
					     DIM,
					     DIM,
					     .end = finch->nr_tokens,
					     .scale = 1 / sqrt(DIM) };
		double solved[DIM], mass[FINCH_MAX_TOKENS] = { 0 };

		reference_solve(&row, solved, mass);
		for (size_t i = 0; i < DIM; i++)
			output[head * DIM + i] = (float)solved[i];
	}
}

static void attend(struct finch *finch, uint32_t layer, float hidden[WIDTH])
{
	float query[WIDTH], output[WIDTH] = { 0 };
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer, .expand = expand,
					       .expand_context = finch);
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = 1, .seq = finch->seq,
			 .queries = { .data = query }, .output = { .data = output });

	reference_multiply(query, hidden, *finch->weights.attention[layer].query, WIDTH, WIDTH);
	rotate(finch, query, finch->nr_tokens - 1);
	if (finch->seq)
		require_ok(engine_attend(finch->model, &call, &item, 1));
	else
		attend_densely(finch, layer, query, output);
	for (int i = 0; i < WIDTH; i++)
		hidden[i] += output[i];
	normalize(hidden, false);
}

void finch_forward(struct finch *finch, const int32_t *ids, uint32_t nr_tokens,
		   float logits[FINCH_VOCABULARY])
{
	float hidden[WIDTH], latents[FINCH_MAX_TOKENS][FINCH_LATENT_DIM];
	struct kvp_append_item item = KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens,
					       .seq = finch->seq, .keys = { .data = latents });

	require(nr_tokens && finch->nr_tokens + nr_tokens <= FINCH_MAX_TOKENS);
	for (uint32_t t = 0; t < nr_tokens; t++, finch->nr_tokens++) {
		recur(finch, ids[t], hidden);
		reference_multiply(latents[t], hidden, *finch->weights.compress, WIDTH,
				   FINCH_LATENT_DIM);
		if (!finch->seq)
			cache_densely(finch, ids[t], latents[t], finch->nr_tokens);
	}
	if (finch->seq) {
		require_ok(kvp_step_begin(finch->seq, nr_tokens, ids));
		require_ok(engine_append(finch->model, 0, &item, 1));
	}
	for (uint32_t layer = 0; layer < finch->model->nr_layers; layer++)
		attend(finch, layer, hidden);
	if (finch->seq)
		require_ok(kvp_step_commit(finch->seq));
	reference_multiply(logits, hidden, *finch->weights.head, WIDTH, FINCH_VOCABULARY);
}
