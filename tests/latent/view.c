/* view.c - a layer as attention sees it, held to what its projections make of the shadow. */
#include "tests/latent/view.h"

#include <math.h>

#include "tests/policy/script.h"
#include "tests/support/engine.h"
#include "tests/support/reference.h"

/* Relative, of products in single precision and of RoPE's angles. */
#define FLOAT_ERROR 2e-5
/* On quantized pages the kernels round queries and weights to integers. */
#define QUANTIZED_SLACK 4e-3
/* CUDA rounds expanded keys, besides queries and weights. */
#define ROUNDINGS 4

static const struct kvp_layer_desc *desc_of(const struct view *view)
{
	return &view->shadow->model->layers[view->layer];
}

static size_t dim_of(const struct view *view, int side)
{
	return side ? desc_of(view)->value_dim : desc_of(view)->key_dim;
}

static float *row_of(const struct view *view, int side, size_t head, uint32_t position)
{
	return view->rows[side] + (head * view->end + position) * dim_of(view, side);
}

static uint8_t bits_of(const struct view *view, int side, uint32_t position)
{
	return side ? view->tokens[position].value_bits : view->tokens[position].key_bits;
}

static void note_token(struct view *view, uint32_t at)
{
	require_msg(view->tokens[at].position == at, "layer %u lacks position %u", view->layer, at);
	for (int side = 0; side < 2; side++)
		view->fewest_bits[side] = kvp_min(view->fewest_bits[side], bits_of(view, side, at));
	if (!(view->tokens[at].flags & KVP_KEPT_LATENT))
		return;
	require_msg(!view->latent_end || view->latent_end == at,
		    "layer %u: position %u is latent, and %u is not", view->layer, at, at - 1);
	view->latent_first = view->latent_end ? view->latent_first : at;
	view->latent_end = at + 1;
}

struct view view_read(const struct shadow *shadow, uint32_t layer)
{
	struct view view = { shadow, layer, .end = shadow->layer_tokens[layer],
			     .fewest_bits = { 32, 32 } };
	const size_t nr_heads = desc_of(&view)->nr_kv_heads;
	uint32_t count, listed;

	require_ok(kvp_seq_read_head(shadow->seq, layer, 0, 0, NULL, NULL, NULL, &count));
	require_msg(count == view.end || (count < view.end && desc_of(&view)->window),
		    "layer %u lists %u of %u tokens", layer, count, view.end);
	view.first = view.end - count;
	view.tokens = test_alloc(view.end, sizeof(*view.tokens));
	for (int side = 0; side < 2; side++)
		view.rows[side] =
			test_alloc(nr_heads * view.end * dim_of(&view, side), sizeof(float));
	for (uint32_t head = 0; head < nr_heads; head++) {
		require_ok(kvp_seq_read_head(shadow->seq, layer, head, count,
					     view.tokens + view.first,
					     row_of(&view, 0, head, view.first),
					     row_of(&view, 1, head, view.first), &listed));
		require(listed == count);
	}
	/* Sinks outlast a trimmed window. */
	while (view.first < view.end && view.tokens[view.first].position < view.first)
		view.first++;
	for (uint32_t at = view.first; at < view.end; at++)
		note_token(&view, at);
	return view;
}

void view_free(struct view *view)
{
	free(view->tokens);
	free(view->rows[0]);
	free(view->rows[1]);
}

/* Relative to a row's norm. Codes span about six standard deviations. */
static double allowed_error(const struct view *view, uint8_t bits)
{
	const uint32_t dtype = view->shadow->model->dtype;

	if (bits < 16)
		return 4.0 / ((1 << bits) - 1);
	return bits == 32 ?
		       0 :
		       reference_half_step(dtype == KVP_F16 ? KVP_FORMAT_F16 : KVP_FORMAT_BF16);
}

/* Returns the latent's norm. */
static double project(const struct view *view, const struct projections *projections, int side,
		      uint32_t position, float *row)
{
	const uint32_t source = shadow_source_layer(view->shadow->model, view->layer);
	const struct kvp_layer_desc *desc = &view->shadow->model->layers[source];
	double norm;

	for (size_t head = 0; !side && head < desc->nr_kv_heads; head++)
		script_rotate(desc, row + head * desc->key_dim, -(int64_t)position);
	norm = projection_apply(&projections->of[source][side], row);
	for (size_t head = 0; !side && head < desc->nr_kv_heads; head++)
		script_rotate(desc, row + head * desc->key_dim, position);
	return norm;
}

/* @expected starts as what was appended, with all heads side by side. */
static void check_token(const struct view *view, const struct projections *projections, int side,
			uint32_t position, float *expected)
{
	const size_t dim = dim_of(view, side), width = desc_of(view)->nr_kv_heads * dim;
	const bool is_latent = view->tokens[position].flags & KVP_KEPT_LATENT;
	const uint8_t bits = bits_of(view, side, position);
	const double norm = SHADOW_AMPLITUDE * sqrt((double)width / 3);
	double allowed = allowed_error(view, bits) * norm, power = 0;

	/* An f32 model's token may have been rounded to bf16 before it was projected, too. */
	if (is_latent)
		allowed = FLOAT_ERROR * norm +
			  (view->shadow->model->dtype == KVP_F32 && bits == 16 ? allowed : 0) +
			  1.5 * allowed_error(view, bits) *
				  fmax(project(view, projections, side, position, expected),
				       bits < 16 ? norm / 2 : 0);
	else if (bits == 8 * kvp_format_bytes(view->shadow->model->dtype))
		allowed = 0;
	for (size_t head = 0; head * dim < width; head++) {
		const float *got = row_of(view, side, head, position), *row = expected + head * dim;

		for (size_t c = 0; c < dim; c++)
			power += ((double)got[c] - row[c]) * ((double)got[c] - row[c]);
	}
	require_msg(sqrt(power) <= allowed,
		    "layer %u, position %u of %u: the %s %s of %u bits is off by %g, not %g",
		    view->layer, position, view->end, is_latent ? "latent" : "plain",
		    side ? "value" : "key", bits, sqrt(power), allowed);
}

void view_check_tokens(const struct view *view, const struct projections *projections)
{
	for (int side = 0; side < 2; side++) {
		const size_t width = desc_of(view)->nr_kv_heads * dim_of(view, side);
		float *appended = shadow_tokens(view->shadow, view->layer, side, 0, view->end);

		for (uint32_t position = view->first; position < view->end; position++)
			check_token(view, projections, side, position, appended + position * width);
		free(appended);
	}
}

void view_check_read(const struct view *view, uint32_t first)
{
	const struct shadow *shadow = view->shadow;
	const size_t nr_heads = desc_of(view)->nr_kv_heads, count = view->end - first;
	struct kvp_tensor got[2];

	for (int side = 0; side < 2; side++)
		got[side] = (struct kvp_tensor){ test_alloc(count * nr_heads * dim_of(view, side),
							    sizeof(float)),
						 .dtype = KVP_F32 };
	require_ok(shadow->uses_host_tensors ?
			   kvp_seq_read(shadow->seq, view->layer, first, count, got, got + 1) :
			   engine_read(shadow->model, shadow->seq, view->layer, first, count, got));
	for (int side = 0; side < 2; side++) {
		const size_t dim = dim_of(view, side);
		const float *row = got[side].data;

		for (size_t i = 0; i < count * nr_heads; i++, row += dim) {
			const float *listed =
				row_of(view, side, i % nr_heads, first + i / nr_heads);

			for (size_t c = 0; c < dim; c++)
				require_msg(fabsf(row[c] - listed[c]) <= FLOAT_ERROR,
					    "layer %u: position %zu reads %g, and is listed as %g",
					    view->layer, first + i / nr_heads, row[c], listed[c]);
		}
		free(got[side].data);
	}
}

void view_check_attention(const struct view *view, const struct kvp_attend_call *call,
			  const struct kvp_attend_item *item)
{
	const struct kvp_layer_desc *desc = desc_of(view);
	const uint8_t bits = kvp_min(view->fewest_bits[0], view->fewest_bits[1]);
	struct rig_model model = *view->shadow->model;
	double slack = bits < 16 ? QUANTIZED_SLACK : FLOAT_ERROR;

	if (model.dtype == KVP_F32 && bits < 32)
		model.dtype = KVP_BF16;
	slack += ROUNDINGS *
		 rig_rounding(&model, item->nr_queries * desc->nr_q_heads / desc->nr_kv_heads);
	for (uint32_t head = 0; head < desc->nr_kv_heads; head++)
		probe_check_head(view->shadow, call, item, head, row_of(view, 0, head, 0),
				 row_of(view, 1, head, 0), slack);
}
