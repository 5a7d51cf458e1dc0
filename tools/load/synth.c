/*
 * synth.c - keys, values and queries as pure functions of their coordinates.
 *
 * Elements are hash bits masked straight into the stored type, so nothing is
 * rounded and one hash yields eight bytes. They have either sign, and magnitudes
 * from 1/8 to 2.
 *
 * Two key channels carry the skew, like the outlier channels of real keys: one is
 * non-zero only in sinks, the other only in heavy hitters. A query decides how far
 * to follow them, so the same cache can be attended sharply or flatly.
 */
#include "tools/load/synth.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/random.h"
#include "base/util.h"
#include "kernels/page.h"

#define PIECE_BYTES (192 * KIB)
#define PIECE_ALIGN_TOKENS 32

#define SINK_CHANNEL 0
#define HEAVY_CHANNEL 1

/* A marked key holds 1 to 2 times this. */
#define MARK 2.0f
/* At skew 1 heavy hitters lead by 1 to 2 times this many nats. */
#define HEAVY_NATS 3.0
/* And a sink weighs as much as this share of the context would in ordinary tokens. */
#define SINK_WEIGHT 0.45

enum role {
	ROLE_TOKEN_ID,
	ROLE_KV,
	ROLE_QUERY,
};

/* Random bits to keep and bits to set, across one 64-bit word of elements. */
static const struct {
	uint64_t keep, set;
} masks[] = {
	[KVP_F32] = { 0x81ffffff81ffffff, 0x3e0000003e000000 },
	[KVP_F16] = { 0x8fff8fff8fff8fff, 0x3000300030003000 },
	[KVP_BF16] = { 0x81ff81ff81ff81ff, 0x3e003e003e003e00 },
};

uint32_t kvp_piece_tokens(const struct kvp_geometry *geometry)
{
	size_t nr_tokens = kvp_max(PIECE_BYTES / kvp_geometry_token_bytes(geometry), 1);

	return nr_tokens - (nr_tokens > PIECE_ALIGN_TOKENS ? nr_tokens % PIECE_ALIGN_TOKENS : 0);
}

int kvp_piece_init(struct kvp_piece *piece, const struct kvp_geometry *geometry)
{
	size_t nr_tokens = kvp_piece_tokens(geometry);
	size_t column_bytes =
		nr_tokens * geometry->nr_kv_heads * kvp_geometry_element_bytes(geometry);

	*piece = (struct kvp_piece){
		.keys.data = malloc(column_bytes * geometry->key_dim),
		.values.data = malloc(column_bytes * geometry->value_dim),
		.max_tokens = nr_tokens,
	};
	if (piece->keys.data && piece->values.data)
		return 0;
	kvp_piece_destroy(piece);
	return -ENOMEM;
}

void kvp_piece_destroy(struct kvp_piece *piece)
{
	free(piece->keys.data);
	free(piece->values.data);
	*piece = (struct kvp_piece){ 0 };
}

bool kvp_span_next(struct kvp_span *rest, const struct kvp_piece *piece, struct kvp_span *part)
{
	*part = *rest;
	part->nr_tokens = kvp_min(rest->nr_tokens, piece->max_tokens);
	rest->first += part->nr_tokens;
	rest->nr_tokens -= part->nr_tokens;
	return part->nr_tokens;
}

static uint64_t token_key(const struct kvp_history *history, uint32_t position)
{
	return kvp_mix64((uint64_t)kvp_history_branch_at(history, position) << 32 | position);
}

static uint64_t row_key(uint64_t token, enum role role, uint32_t layer, uint32_t head)
{
	return kvp_mix64(token ^ ((uint64_t)role << 48 | (uint64_t)layer << 24 | head));
}

/* Returns the generator's state afterwards. */
static uint64_t fill_noise(uint64_t rng, enum kvp_dtype dtype, char *out, size_t len_bytes)
{
	uint64_t keep = masks[dtype].keep, set = masks[dtype].set, word;

	for (; len_bytes >= sizeof(word); out += sizeof(word), len_bytes -= sizeof(word)) {
		word = (kvp_random(&rng) & keep) | set;
		memcpy(out, &word, sizeof(word));
	}
	if (len_bytes) {
		word = (kvp_random(&rng) & keep) | set;
		memcpy(out, &word, len_bytes);
	}
	return rng;
}

static void store(enum kvp_dtype dtype, void *row, size_t channel, float value)
{
	if (dtype == KVP_F32)
		((float *)row)[channel] = value;
	else if (dtype == KVP_F16)
		((uint16_t *)row)[channel] = kvp_float_to_f16(value);
	else
		((uint16_t *)row)[channel] = kvp_float_to_bf16(value);
}

static void mark_key(uint64_t rng, enum kvp_dtype dtype, uint32_t position, void *key)
{
	store(dtype, key, SINK_CHANNEL, 0);
	store(dtype, key, HEAVY_CHANNEL, 0);
	if (position < KVP_SYNTH_SINKS)
		store(dtype, key, SINK_CHANNEL, MARK);
	else if (!kvp_random_below(&rng, KVP_SYNTH_HEAVY_ONE_IN))
		store(dtype, key, HEAVY_CHANNEL, MARK * (float)(1 + kvp_random_unit(&rng)));
}

void kvp_synth_fill(const struct kvp_geometry *geometry, const struct kvp_span *span,
		    const struct kvp_piece *piece)
{
	size_t key_bytes = geometry->key_dim * kvp_geometry_element_bytes(geometry);
	size_t value_bytes = geometry->value_dim * kvp_geometry_element_bytes(geometry);
	char *key = piece->keys.data, *value = piece->values.data;

	for (uint32_t at = span->first; at < span->first + span->nr_tokens; at++) {
		uint64_t token = token_key(span->history, at);

		for (uint32_t i = 0; i < span->nr_heads; i++) {
			uint64_t rng = row_key(token, ROLE_KV, span->layer, span->first_head + i);

			rng = fill_noise(rng, geometry->dtype, key, key_bytes);
			rng = fill_noise(rng, geometry->dtype, value, value_bytes);
			mark_key(rng, geometry->dtype, at, key);
			key += key_bytes;
			value += value_bytes;
		}
	}
}

void kvp_synth_token(const struct kvp_geometry *geometry, const struct kvp_span *span, float *key,
		     float *value)
{
	float stored_key[KVP_MAX_HEAD_DIM], stored_value[KVP_MAX_HEAD_DIM];
	struct kvp_piece piece = { .keys.data = stored_key, .values.data = stored_value };
	enum kvp_format type = (enum kvp_format)geometry->dtype;

	kvp_synth_fill(geometry, span, &piece);
	kvp_convert(key, KVP_FORMAT_F32, stored_key, type, geometry->key_dim);
	kvp_convert(value, KVP_FORMAT_F32, stored_value, type, geometry->value_dim);
}

void kvp_synth_queries(const struct kvp_geometry *geometry, const struct kvp_history *history,
		       uint32_t layer, uint32_t position, double skew, float *queries)
{
	size_t nr_elements = (size_t)geometry->nr_q_heads * geometry->key_dim;
	double per_nat = skew * sqrt(geometry->key_dim) / MARK;
	float to_sinks = (float)(per_nat * log1p(SINK_WEIGHT * position));
	float to_heavy = (float)(per_nat * HEAVY_NATS);

	fill_noise(row_key(token_key(history, position), ROLE_QUERY, layer, 0), KVP_F32,
		   (char *)queries, nr_elements * sizeof(*queries));
	for (size_t i = 0; i < nr_elements; i += geometry->key_dim) {
		queries[i + SINK_CHANNEL] = to_sinks;
		queries[i + HEAVY_CHANNEL] = to_heavy;
	}
	for (size_t i = 0; geometry->on_device && i < nr_elements; i++) {
		enum kvp_format type = (enum kvp_format)geometry->dtype;
		float stored;

		kvp_convert(&stored, type, &queries[i], KVP_FORMAT_F32, 1);
		kvp_convert(&queries[i], KVP_FORMAT_F32, &stored, type, 1);
	}
}

float kvp_synth_score_marks(void *context, const struct kvp_arrival *arrival)
{
	(void)context;
	return arrival->key[SINK_CHANNEL] + arrival->key[HEAVY_CHANNEL];
}

int32_t kvp_synth_token_id(const struct kvp_history *history, uint32_t position)
{
	uint64_t hash = row_key(token_key(history, position), ROLE_TOKEN_ID, 0, 0);

	return (int32_t)(hash % (position < KVP_SYNTH_SINKS ? KVP_SPECIAL_TOKENS : KVP_VOCABULARY));
}
