/*
 * feed.h - read consecutive positions of a layer's tables, tile after tile, as f32 rows.
 *
 * Called with the sequence's turn and without the lock.
 */
#ifndef KVP_PAGER_LATENT_FEED_H
#define KVP_PAGER_LATENT_FEED_H

#include "pager/carving.h"
#include "pager/gather.h"

/* A tile is whole pages, within both of these. */
#define KVP_MAX_TILE_PAGES KVP_MAX_GATHERINGS
#define KVP_MAX_TILE_TOKENS 2048

/* A device needs long tiles to be kept busy. The host's should stay in its cache. */
static inline uint32_t kvp_most_tile_pages(const struct kvp_model *model)
{
	uint32_t nr_tokens = model->pager->backend->host_memory ? 256 : KVP_MAX_TILE_TOKENS;

	return kvp_min(nr_tokens / model->page_tokens, KVP_MAX_TILE_PAGES);
}

struct kvp_feed {
	struct kvp_table *tables;
	const struct kvp_layer *layer;
	uint32_t end; /* of all that will be read */
	uint32_t fetched_end; /* what lies before it has been asked for */
	struct kvp_bay bay; /* for tables with a ledger */
};

/* Dense [nr_tokens][@nr_heads][@dim]. */
static inline struct kvp_rows kvp_carve_rows(struct kvp_carving *carving, uint64_t nr_tokens,
					     uint32_t nr_heads, uint32_t dim, bool on_device)
{
	return (struct kvp_rows){ kvp_carve(carving, nr_tokens * nr_heads * dim * sizeof(float)),
				  (int64_t)nr_heads * dim, dim, KVP_FORMAT_F32, on_device };
}

static inline struct kvp_feed kvp_feed_of(struct kvp_seq *seq, uint32_t layer, uint32_t end)
{
	return (struct kvp_feed){ .tables = &seq->tables[seq->model->layers[layer].first_stream],
				  .layer = &seq->model->layers[layer],
				  .end = end };
}

/* Gives it the room to read tiles of @nr_pages. */
void kvp_feed_carve(struct kvp_feed *feed, struct kvp_carving *carving, uint32_t nr_pages);

/* The rows are [nr_tokens][tables][dim]. Waits only if they are the host's. -ERANGE if trimmed. */
int kvp_feed_read(struct kvp_feed *feed, uint32_t position, uint32_t nr_tokens,
		  struct kvp_rows keys, struct kvp_rows values, struct kvp_order *order);

/* Needs the lock. Lets go of what was read ahead in vain. */
void kvp_feed_close(const struct kvp_feed *feed);

/*
 * The slot of @position, or KVP_NO_TOKEN, in a table that holds a run of the newest positions
 * and little else. It is fastest if that is @guess, which may be anything.
 */
uint32_t kvp_feed_slot(const struct kvp_table *table, uint32_t position, uint32_t guess);

#endif
