/*
 * shadow.h - a sequence, and what it must hold.
 *
 * A token's keys and values are a function of its id, and no id is used twice.
 * So a page of another sequence, place or time can never pass for the right one.
 */
#ifndef KVP_TESTS_SUPPORT_SHADOW_H
#define KVP_TESTS_SUPPORT_SHADOW_H

#include "tests/support/rig.h"

/* Of keys and values. */
#define SHADOW_AMPLITUDE 1.5f

struct shadow {
	struct kvp_seq *seq;
	const struct rig_model *model;
	uint32_t nr_tokens; /* committed */
	uint32_t step_tokens;
	uint32_t layer_tokens[RIG_MAX_LAYERS];
	int32_t *ids;
	const int32_t *script; /* optional: the id for each position, in place of a new one */
	bool uses_host_tensors; /* even where the engine could have device tensors */
};

struct shadow *shadow_create(const struct rig_model *model, uint32_t flags);
/* Its reads and attention can be checked only for as long as the policy loses nothing. */
struct shadow *shadow_create_lossy(const struct rig_model *model, const char *policy);
struct shadow *shadow_create_with(const struct rig_model *model, uint32_t flags,
				  const char *policy);
void shadow_free(struct shadow *shadow);

/* These pass the pager's error on, and change the shadow only as they change the sequence. */
int shadow_fork(struct shadow *shadow, struct shadow **out);
int shadow_truncate(struct shadow *shadow, uint32_t nr_tokens);
int shadow_begin(struct shadow *shadow, uint32_t nr_tokens);
int shadow_match(struct shadow *shadow, uint32_t nr_tokens);
int shadow_append(struct shadow *shadow, uint32_t layer, uint32_t nr_tokens);
int shadow_append_batch(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
			uint32_t nr_tokens);
int shadow_commit(struct shadow *shadow);
void shadow_abort(struct shadow *shadow);

/* The layer whose streams @layer reads. */
uint32_t shadow_source_layer(const struct rig_model *model, uint32_t layer);

/* Follows a call that went to the sequence itself. */
void shadow_set_length(struct shadow *shadow, uint32_t nr_tokens);

/* A whole step, aborted on error, that appends and no more. */
int shadow_grow(struct shadow *shadow, uint32_t nr_tokens);

/* A new sequence, grown to @nr_tokens in steps of up to 256. */
struct shadow *shadow_of_length(const struct rig_model *model, uint32_t nr_tokens);

/* Dense [@nr_tokens][dim] keys or values of one head. The caller frees them. */
float *shadow_rows(const struct shadow *shadow, uint32_t layer, uint32_t head, bool of_values,
		   uint32_t first, uint32_t nr_tokens);

/* The same for all heads, [@nr_tokens][nr_kv_heads][dim]. */
float *shadow_tokens(const struct shadow *shadow, uint32_t layer, bool of_values, uint32_t first,
		     uint32_t nr_tokens);

/*
 * Dense [@nr_tokens][latent_dim], which a layer that has one is given in place of its
 * rows. Those then differ even between layers that share. The caller frees them.
 */
float *shadow_latents(const struct shadow *shadow, uint32_t layer, uint32_t first,
		      uint32_t nr_tokens);

/* Reads tokens back and fails the test if a bit differs. Passes the pager's error on. */
int shadow_check_read(const struct shadow *shadow, uint32_t layer, uint32_t first,
		      uint32_t nr_tokens);

struct kvp_seq_stats shadow_stats(const struct shadow *shadow);

#endif
