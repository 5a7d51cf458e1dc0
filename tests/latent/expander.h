/* expander.h - a callback that checks the latents it is given, and answers with a shadow's rows. */
#ifndef KVP_TESTS_LATENT_EXPANDER_H
#define KVP_TESTS_LATENT_EXPANDER_H

#include "tests/support/shadow.h"

struct expander {
	struct shadow *const *shadows; /* of the batch */
	uint32_t nr_shadows;
	uint32_t layer;
	uint32_t nr_calls;
	uint32_t lowest_position; /* of those calls */
};

/* How far a latent may be from what was appended, and the furthest that one has been. */
extern float expander_tolerance;
extern _Atomic bool expander_saw_loss;

/* Its context is a struct expander. */
kvp_expand_fn expander_expand;

/* Reads all of a layer's latents back. */
void expander_check_read(const struct shadow *shadow, uint32_t layer);

/* For any callback. The first returns the latents, for the caller to free. */
float *expansion_fetch(const struct rig_model *model, const struct kvp_expansion *expansion);
void expansion_answer(const struct rig_model *model, const struct kvp_expansion *expansion,
		      const float *keys, const float *values);

#endif
