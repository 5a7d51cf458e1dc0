/* fixture.h - the scene of one latent test, and checked steps on it. */
#ifndef KVP_TESTS_LATENT_FIXTURE_H
#define KVP_TESTS_LATENT_FIXTURE_H

#include "tests/latent/view.h"
#include "tests/recall/scene.h"

/* A test's loop index, or that modulo NR_SETUPS. A CUDA twin has the last two. */
enum setup {
	SETUP_CPU,
	SETUP_SCALAR, /* and threads for I/O */
	SETUP_DEVICE,
	SETUP_HOST_TENSORS, /* on a device */
	NR_SETUPS,
};

/* The scene's, which every sequence that projects must have the same tensors as. */
extern struct projections *projections;

/* Of the rig's default shape, with RoPE. */
struct rig_model fixture_model(uint32_t nr_layers, uint32_t dtype);

/* Opens the scene. @disk_bytes is as for rig_open(). */
void fixture_open(int index, struct rig_model model, uint64_t ram_bytes, uint64_t disk_bytes);
void fixture_project(uint32_t key_rank, uint32_t value_rank);
void fixture_close(void);

struct policy_name {
	char text[PATH_MAX + 128];
};

/* @parameters is "", or starts with a comma. */
struct policy_name fixture_policy(const struct projections *of, const char *parameters);

/* A sequence that has the setup's kind of tensors. The caller frees it. */
struct shadow *fixture_create(const char *policy, uint32_t flags);

/* One that is the scene's, and is grown to @nr_tokens. */
struct shadow *fixture_grown(uint32_t nr_tokens, const char *policy);
struct shadow *fixture_projected(uint32_t nr_tokens, const char *parameters);

/* Checks every token of every layer. Returns the end of the latent ones in the first. */
uint32_t fixture_check(const struct shadow *shadow);

manner_check_fn fixture_check_item;

/* As listing_attend(), listing_forward() and listing_step(). @manner may be NULL. */
int fixture_attend(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		   uint32_t nr_queries, const struct manner *manner);
int fixture_forward(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		    const struct manner *manner);
void fixture_step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens,
		  const struct manner *manner);

/* A digest of the bits that the first shadow's last @nr_queries get in each layer of a batch. */
uint64_t fixture_digest(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_queries);

#endif
