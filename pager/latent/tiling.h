/*
 * tiling.h - attend to keys and values that exist only a tile at a time.
 *
 * A maker computes a tile's rows from what a feed holds. They are stored in pages of
 * scratch, which the ordinary kernels fold into running softmaxes. As with any pieces,
 * the size of the tiles changes no bit of the result.
 */
#ifndef KVP_PAGER_LATENT_TILING_H
#define KVP_PAGER_LATENT_TILING_H

#include "pager/attend.h"
#include "pager/latent/feed.h"
#include "pager/scan.h"

struct kvp_tiling;

/* The hooks are called with the sequence's turn and without the lock, unless they say otherwise. */
struct kvp_maker_ops {
	/* Has the lock. Takes the room for tiles of @nr_tokens, and sets the tiling's rows. */
	void (*carve)(struct kvp_tiling *tiling, struct kvp_carving *carving, uint32_t nr_tokens);
	/* Fills those rows. Each tile follows the one before. */
	int (*make)(struct kvp_tiling *tiling, uint32_t position, uint32_t nr_tokens);
};

struct kvp_tiling {
	const struct kvp_batch *batch;
	const struct kvp_maker_ops *ops;
	struct kvp_attn attn; /* with the layout of a tile's pages */
	uint32_t nr_heads;
	/* If not 0, all heads have the same values, in so many slices. Outputs span them all. */
	uint32_t nr_slices;
	bool makes_on_host; /* so on a device it gets a carving of the host's memory */
	struct kvp_feed feed;
	struct kvp_rows keys; /* [tokens][nr_heads][key_dim] */
	struct kvp_rows values; /* [tokens][nr_slices or nr_heads][value_dim] */
	struct kvp_order order;
};

/* The scratch that a tile of one page and one query need, beside the maker's own. No lock. */
uint64_t kvp_tiling_least_scratch(const struct kvp_layout *layout, uint32_t nr_rows);

/*
 * Needs the lock. @whole is an item's unit for its first head. Sets its pages and lanes, and
 * returns how many of its queries can be attended together.
 */
uint32_t kvp_tiling_plan(const struct kvp_tiling *tiling, struct kvp_attn_unit *whole);

/* The @nr_queries of a unit from number @first on. */
struct kvp_attn_unit kvp_unit_part(const struct kvp_attn_unit *whole, uint32_t first,
				   uint32_t nr_queries);

/* Needs the lock, and may sleep. Queues all heads' work for a part of what was planned. */
int kvp_tiling_run(struct kvp_tiling *tiling, const struct kvp_attn_unit *part);

#endif
