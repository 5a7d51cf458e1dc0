/* attend.h - attention for items whose keys and values must be made from latents. */
#ifndef KVP_PAGER_LATENT_ATTEND_H
#define KVP_PAGER_LATENT_ATTEND_H

#include "pager/attend.h"

struct kvp_layer_projection;

/* These need the lock, and may sleep. Each runs the only item of @batch, which has been checked. */
int kvp_attend_projected(const struct kvp_batch *batch);
int kvp_attend_by_callback(const struct kvp_batch *batch);

/* The scratch in which each can always make progress. No lock. */
uint64_t kvp_latent_least_scratch(const struct kvp_layer *layer,
				  const struct kvp_layer_projection *projection);
uint64_t kvp_callback_least_scratch(const struct kvp_layer *layer);

#endif
