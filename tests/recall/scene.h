/* scene.h - the pager, model and sequences of one test, which end with it. */
#ifndef KVP_TESTS_RECALL_SCENE_H
#define KVP_TESTS_RECALL_SCENE_H

#include "tests/recall/listing.h"

/* Only the first and the newest tokens stay hot, so nearly all of a sequence is to be recalled. */
#define COLD_AUTO "auto:ratio=4,hot=0"
/* No page of these tests weighs less, and yet each is estimated. */
#define TINY_TOLERANCE "tolerance=0.000000001"

extern struct scene {
	struct rig *rig;
	struct rig_model model;
	struct shadow *shadows[16];
	uint32_t nr_shadows;
} scene;

/* The rig's default shape, with heads of 64 channels. */
struct rig_model scene_model(uint32_t nr_layers);

/* Takes @rig over. */
void scene_open_on(struct rig *rig, struct rig_model model);

/* With a disk, and one layer. */
void scene_open(enum rig_kind kind, uint64_t ram_bytes);

/* Leaves its sequences to the pager's close. */
void scene_close(void);

struct shadow *scene_add(struct shadow *shadow);

/* A sequence whose tokens no query has seen. @policy is a format. */
__attribute__((format(printf, 2, 3))) struct shadow *scene_grown(uint32_t nr_tokens,
								 const char *policy, ...);

/* In steps of up to 256, without attention. Afterwards the policy has nothing left to do. */
void scene_grow(struct shadow *shadow, uint32_t length);

/* Once this returns, none of its pages is in the top tier. */
void scene_page_out(const struct shadow *shadow);

/* One query whose every head gives nearly all its weight to the token at @position. */
struct kvp_attend_item needle_item(const struct shadow *shadow, uint32_t layer, uint32_t position);
bool needle_is_in_output(const struct shadow *shadow, uint32_t layer, uint32_t position,
			 const struct kvp_attend_item *item);

/* Asks layer 0 between steps, and checks the output against the listing. */
bool finds_needle(const struct shadow *shadow, uint32_t position);

#endif
