/* listing.c - check attention against the tokens that a head lists as read. */
#include "tests/recall/listing.h"

#include <math.h>

#include "tests/support/reference.h"

/* For each nat of a typical logit. On quantized pages the kernels round queries to integers. */
#define FLOAT_SLACK 1e-5
#define QUANTIZED_SLACK 2e-3
#define ROUNDINGS 4
/* As in tests/policy/kept.c. Another token's row is about 1.2 away. */
#define CODING_STEPS 2
#define RECODING_ERROR 0.015

static bool is_near(const float *row, const float *appended, size_t dim, uint8_t bits)
{
	double allowed = CODING_STEPS * 2 * SHADOW_AMPLITUDE / ((1 << bits) - 1) + RECODING_ERROR;
	double power = 0;

	for (size_t c = 0; c < dim; c++)
		power += ((double)row[c] - appended[c]) * ((double)row[c] - appended[c]);
	return power <= allowed * allowed * (double)dim;
}

static void require_as_appended(const struct shadow *shadow, uint32_t layer, uint32_t head,
				const struct listing *listing, bool of_values)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];
	const size_t dim = of_values ? desc->value_dim : desc->key_dim;
	const float *rows = of_values ? listing->values : listing->keys;
	float *appended =
		shadow_rows(shadow, layer, head, of_values, 0, shadow->layer_tokens[layer]);

	for (uint32_t i = 0; i < listing->nr_tokens; i++) {
		const struct kvp_kept_token *token = &listing->tokens[i];
		const uint8_t bits = of_values ? token->value_bits : token->key_bits;
		const float *row = rows + i * dim, *expected = appended + token->position * dim;

		require(token->position < shadow->layer_tokens[layer]);
		require(!i || token->position > token[-1].position);
		if (of_values && (token->flags & KVP_KEPT_MEAN))
			continue;
		require_msg(bits < 16 && !token->flags ? is_near(row, expected, dim, bits) :
							 !memcmp(row, expected, dim * sizeof(*row)),
			    "layer %u, head %u: position %u reads back wrong, at %u bits", layer,
			    head, token->position, bits);
	}
	free(appended);
}

struct listing listing_read(const struct shadow *shadow, uint32_t layer, uint32_t head)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];
	const size_t capacity = shadow->layer_tokens[layer];
	struct listing out = { .tokens = test_alloc(capacity, sizeof(*out.tokens)),
			       .keys = test_alloc(capacity * desc->key_dim, sizeof(float)),
			       .values = test_alloc(capacity * desc->value_dim, sizeof(float)) };

	require_ok(kvp_seq_read_head(shadow->seq, layer, head, capacity, out.tokens, out.keys,
				     out.values, &out.nr_tokens));
	require_as_appended(shadow, layer, head, &out, false);
	require_as_appended(shadow, layer, head, &out, true);
	return out;
}

void listing_free(struct listing *listing)
{
	free(listing->tokens);
	free(listing->keys);
	free(listing->values);
}

static const float *find_stand_in(const struct listing *listing, size_t dim, float *room)
{
	for (uint32_t i = 0; i < listing->nr_tokens; i++)
		if (listing->tokens[i].flags & KVP_KEPT_MEAN)
			return memcpy(room, listing->values + i * dim, dim * sizeof(*room));
	return NULL;
}

/* Returns whether one of those that stay is quantized. */
static bool drop_skipped(struct listing *listing, const struct kvp_layer_desc *desc,
			 struct tally *tally)
{
	const size_t key_dim = desc->key_dim, value_dim = desc->value_dim;
	bool has_quantized = false;
	uint32_t nr_read = 0;

	for (uint32_t i = 0; i < listing->nr_tokens; i++) {
		struct kvp_kept_token token = listing->tokens[i];

		require(token.flags != KVP_KEPT_SKIPPED);
		tally->nr_recalled += token.flags == KVP_KEPT_ARCHIVED;
		tally->nr_skipped += !!(token.flags & KVP_KEPT_SKIPPED);
		if (token.flags & KVP_KEPT_SKIPPED)
			continue;
		has_quantized |= token.key_bits < 16 || token.value_bits < 16;
		memmove(listing->keys + nr_read * key_dim, listing->keys + i * key_dim,
			key_dim * sizeof(float));
		memmove(listing->values + nr_read * value_dim, listing->values + i * value_dim,
			value_dim * sizeof(float));
		listing->tokens[nr_read++] = token;
	}
	listing->nr_tokens = nr_read;
	return has_quantized;
}

static uint32_t count_below(const struct listing *listing, uint32_t position)
{
	uint32_t count = 0;

	while (count < listing->nr_tokens && listing->tokens[count].position < position)
		count++;
	return count;
}

/* Keys have about unit variance. */
static double typical_logit(const struct reference_row *row)
{
	double power = 0;

	for (uint32_t c = 0; c < row->key_dim; c++)
		power += (double)row->query[c] * row->query[c];
	return fmax(1, row->scale * sqrt(power));
}

static void check_head(const struct shadow *shadow, const struct kvp_attend_call *call,
		       const struct kvp_attend_item *item, uint32_t kv_head, uint32_t first_query,
		       struct tally *tally)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[call->layer];
	const uint32_t group = desc->nr_q_heads / desc->nr_kv_heads;
	struct listing listing = listing_read(shadow, call->layer, kv_head);
	double *mass = test_alloc(listing.nr_tokens, sizeof(*mass));
	float mean[KVP_MAX_HEAD_DIM];
	const float *stand_in = find_stand_in(&listing, desc->value_dim, mean);
	double slack = (drop_skipped(&listing, desc, tally) ? QUANTIZED_SLACK : FLOAT_SLACK) +
		       ROUNDINGS * rig_rounding(shadow->model, item->nr_queries * group);
	struct reference_row row = {
		.keys = listing.keys,
		.values = listing.values,
		.key_dim = desc->key_dim,
		.value_dim = desc->value_dim,
		.scale = call->scale ? call->scale : 1 / sqrt(desc->key_dim),
		.softcap = call->softcap,
		.stand_in = stand_in,
	};

	for (uint32_t i = first_query * group; i < item->nr_queries * group; i++) {
		uint32_t query = i / group, head = kv_head * group + i % group;
		uint32_t end = shadow->layer_tokens[call->layer] - item->nr_queries + query + 1;
		size_t index = (size_t)query * desc->nr_q_heads + head;

		row.query = (float *)item->queries.data + index * desc->key_dim;
		row.sink_logit = call->sink_logits ? &call->sink_logits[head] : NULL;
		row.slack = slack * typical_logit(&row);
		row.end = count_below(&listing, end);
		row.first = count_below(
			&listing, kvp_max(desc->window ? kvp_excess(end, desc->window) : 0,
					  item->first_visible ? item->first_visible[query] : 0));
		reference_check_row(&row, (float *)item->output.data + index * desc->value_dim,
				    KVP_FORMAT_F32, item->log_sum_exp[index], mass);
	}
	free(mass);
	listing_free(&listing);
}

void listing_check(const struct shadow *shadow, const struct kvp_attend_call *call,
		   const struct kvp_attend_item *item, bool together, struct tally *tally)
{
	struct tally unwanted = { 0 };

	for (uint32_t head = 0; head < shadow->model->layers[call->layer].nr_kv_heads; head++)
		check_head(shadow, call, item, head, together ? 0 : item->nr_queries - 1,
			   tally ? tally : &unwanted);
}

static void check_in_manner(const struct shadow *shadow, const struct kvp_attend_call *call,
			    const struct kvp_attend_item *item, struct manner *manner)
{
	listing_check(shadow, call, item, manner->together, &manner->tally);
}

int listing_attend(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		   uint32_t nr_queries, struct manner *manner)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);

	return manner_attend(shadows, nr_shadows, call, nr_queries, manner, check_in_manner);
}

static int attend_in_manner(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			    uint32_t nr_queries, void *manner)
{
	return listing_attend(shadows, nr_shadows, layer, nr_queries, manner);
}

int listing_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		    struct manner *manner)
{
	return probe_forward(shadows, nr_shadows, nr_tokens, attend_in_manner, manner);
}

void listing_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  struct manner *manner)
{
	require_ok(listing_forward(shadows, nr_shadows, nr_tokens, manner));
	probe_commit(shadows, nr_shadows);
}
