/*
 * projections.h - the matrices that take a layer's keys and values to latents and back.
 *
 * With x a token's keys (without RoPE) or its values, all heads side by side:
 *
 *	latent = x * down + down_bias		x = latent * up + up_bias
 *
 * A page's sides are at most KVP_LAYOUT_MAX_DIM wide, so a longer latent is cut into
 * equal slices. Each is a stream of an inner model, and zeros pad the last.
 */
#ifndef KVP_PAGER_LATENT_PROJECTIONS_H
#define KVP_PAGER_LATENT_PROJECTIONS_H

#include "pager/latent/safetensors.h"
#include "pager/policy/spec.h"

enum kvp_half {
	KVP_KEYS,
	KVP_VALUES,
	KVP_NR_HALVES,
};

/* The four follow one another in the block, from @start on. */
struct kvp_projection {
	uint32_t width;
	uint32_t rank; /* of all slices */
	uint64_t start; /* in floats */
};

struct kvp_matrices {
	float *down; /* [width][rank] */
	float *up; /* [rank][width] */
	float *down_bias;
	float *up_bias;
};

struct kvp_layer_projection {
	uint32_t nr_slices;
	struct kvp_projection halves[KVP_NR_HALVES];
};

/* Constant once loaded, but for its models. It lives as long as the model that it is for. */
struct kvp_projections {
	struct kvp_projections *next; /* of that model */
	char *path;
	const struct kvp_preset *method;
	float *block; /* in the backend's memory */
	uint64_t len_bytes;
	struct kvp_model *models[KVP_FORMAT_BF16 + 1]; /* by type; NULL until it is needed */
	/* A layer that shares KV has a copy of its source's. */
	struct kvp_layer_projection layers[];
};

static inline uint64_t kvp_projection_floats(const struct kvp_projection *projection)
{
	const uint64_t width = projection->width, rank = projection->rank;

	/* Whole cache lines, so that each projection starts at one. */
	return kvp_round_up(2 * width * rank + width + rank, 16);
}

static inline struct kvp_matrices kvp_matrices_in(float *block,
						  const struct kvp_projection *projection)
{
	const size_t nr_floats = (size_t)projection->width * projection->rank;
	float *down = block + projection->start;

	return (struct kvp_matrices){ down, down + nr_floats, down + 2 * nr_floats,
				      down + 2 * nr_floats + projection->rank };
}

/* Needs the lock, and may sleep. Gives a bound @spec its projections, and their inner model. */
int kvp_projections_get(struct kvp_model *model, struct kvp_spec *spec);
/* Needs the lock. Frees all of a model's. */
void kvp_projections_drop(struct kvp_model *model);

/* ---- The file, which docs/calibrate.md describes. These need no lock. ---- */

/* Checks that it suits @model and the method, and sets the layers and the length. */
int kvp_projection_file_survey(const struct kvp_safetensors *file, const struct kvp_model *model,
			       struct kvp_projections *projections);
/* Fills @block, which is in the host's memory and starts as zeros. */
int kvp_projection_file_read(const struct kvp_safetensors *file, const struct kvp_model *model,
			     const struct kvp_projections *projections, float *block);

#endif
