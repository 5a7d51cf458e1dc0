/* projections.h - seeded projections for a model, their file, and what they make of a token. */
#ifndef KVP_TESTS_LATENT_PROJECTIONS_H
#define KVP_TESTS_LATENT_PROJECTIONS_H

#include <limits.h>

#include "tests/support/rig.h"

#define PROJECTIONS_WEIGHTS "weights-1"
#define FULL_RANK UINT32_MAX
#define MAX_WIDTH 640

/* At full rank, @up is the inverse of @down. Neither is the other's transpose. */
struct projection {
	uint32_t width; /* 0 in a layer that shares */
	uint32_t rank;
	float *down; /* [width][rank] */
	float *up; /* [rank][width] */
	float *offset; /* [width] */
};

struct projections {
	const char *method;
	bool has_rope;
	uint32_t nr_layers;
	struct projection of[RIG_MAX_LAYERS][2]; /* keys, then values */
	char path[PATH_MAX]; /* with a comma in it */
};

/* Writes the file too. Ranks are at most the width, and otherwise fall by 1 with each layer. */
struct projections *projections_create(const struct rig_model *model, const char *method,
				       uint32_t key_rank, uint32_t value_rank);
/* Removes the file. */
void projections_free(struct projections *projections);

/*
 * Writes the file anew, with the first @from in its header replaced by @to, unless that is
 * NULL. Returns its length.
 */
size_t projections_write(const struct projections *projections, const char *from, const char *to);

/* Replaces @row, which has no RoPE, by what its latent expands to. Returns the latent's norm. */
double projection_apply(const struct projection *projection, float *row);

#endif
