/* synth.h - keys, values and queries as pure functions of their coordinates. */
#ifndef KVP_TOOLS_LOAD_SYNTH_H
#define KVP_TOOLS_LOAD_SYNTH_H

#include "tools/load/geometry.h"
#include "tools/load/history.h"

#define KVP_SYNTH_SINKS 4
#define KVP_SYNTH_HEAVY_ONE_IN 50
#define KVP_SYNTH_MIN_KEY_DIM 8

/* Part of one layer of one sequence. */
struct kvp_span {
	const struct kvp_history *history;
	uint32_t layer;
	uint32_t first, nr_tokens;
	uint32_t first_head, nr_heads; /* KV heads */
};

/* Room for a piece of a span, in the model's type: [token][head][dim], dense. */
struct kvp_piece {
	struct kvp_tensor keys, values;
	uint32_t max_tokens; /* when it holds all heads */
};

/* As many as stay in the CPU's cache between generating and appending. */
uint32_t kvp_piece_tokens(const struct kvp_geometry *geometry);

/* For that many. Returns -ENOMEM or 0. */
int kvp_piece_init(struct kvp_piece *piece, const struct kvp_geometry *geometry);
void kvp_piece_destroy(struct kvp_piece *piece);

/* Moves as many tokens as fit @piece from the front of @rest to @part. False if none is left. */
bool kvp_span_next(struct kvp_span *rest, const struct kvp_piece *piece, struct kvp_span *part);

/* Writes the keys and values of @span, which must fit. */
void kvp_synth_fill(const struct kvp_geometry *geometry, const struct kvp_span *span,
		    const struct kvp_piece *piece);

/* The same as floats, for a @span of one token and one head. */
void kvp_synth_token(const struct kvp_geometry *geometry, const struct kvp_span *span, float *key,
		     float *value);

/*
 * Writes [nr_q_heads][key_dim] for the token at @position. With @skew 1 the sinks
 * draw about a third of the attention and the heavy hitters about half. With 0,
 * every token weighs about the same.
 */
void kvp_synth_queries(const struct kvp_geometry *geometry, const struct kvp_history *history,
		       uint32_t layer, uint32_t position, double skew, float *queries);

/* A scorer that knows the sinks and heavy hitters by their keys. */
float kvp_synth_score_marks(void *context, const struct kvp_arrival *arrival);

/* The sinks are special tokens. */
int32_t kvp_synth_token_id(const struct kvp_history *history, uint32_t position);

#endif
