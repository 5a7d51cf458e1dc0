/*
 * gather.h - collect tokens of a table that has a ledger, from any tier, into other pages or rows.
 *
 * A pick names a token: its position in the upper half, so that picks sort by
 * age, and its slot in the lower. These are called with the sequence's turn
 * and without the lock, unless they say otherwise.
 */
#ifndef KVP_PAGER_GATHER_H
#define KVP_PAGER_GATHER_H

#include "pager/ledger.h"
#include "pager/scratch.h"

static inline uint64_t kvp_pick(uint32_t position, uint32_t slot)
{
	return (uint64_t)position << 32 | slot;
}

static inline uint32_t kvp_pick_position(uint64_t pick)
{
	return pick >> 32;
}

static inline uint32_t kvp_pick_slot(uint64_t pick)
{
	return (uint32_t)pick;
}

/* Enough to know a channel's mean to a tenth of its spread. */
#define KVP_SAMPLE_TOKENS 128

/* In the host's memory. */
struct kvp_staging {
	void *page; /* of any format */
	float *keys; /* [2 + nr_rows][key_dim] */
	float *values;
	uint32_t nr_rows; /* whole pages; with the 2, at least KVP_SAMPLE_TOKENS */
};

/* The least that will do. It is a multiple of 64, as is the address given. */
uint64_t kvp_staging_bytes(const struct kvp_layout *layout);
struct kvp_staging kvp_staging_at(void *memory, uint64_t len_bytes,
				  const struct kvp_layout *layout);

/* Room for pages that the backend can write: the staging page, or a device's scratch. */
struct kvp_bay {
	char *pages;
	uint64_t page_bytes;
	uint32_t nr_pages; /* at least 1 */
	struct kvp_scratch scratch;
};

/* For the work that goes by @order between the two. It has up to @nr_pages. */
int kvp_bay_open(struct kvp_bay *bay, const struct kvp_table *table,
		 const struct kvp_staging *staging, uint32_t nr_pages, struct kvp_order *order);
void kvp_bay_close(const struct kvp_bay *bay, struct kvp_pager *pager, struct kvp_order *order);

/* Lists the table's tokens, in slot order. Returns how many. */
uint32_t kvp_pick_all(const struct kvp_table *table, uint64_t *picks);

static inline uint32_t kvp_pick_entry(const struct kvp_table *table, uint64_t pick)
{
	return kvp_pick_slot(pick) / kvp_page_tokens(table);
}

/* Needs the lock. Whether their pages can be read without a fault. */
bool kvp_picks_are_mapped(const struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks);

/* Up to page_tokens picks, and the page that they make in their order. */
struct kvp_gathering {
	const uint64_t *picks;
	uint32_t nr_picks;
	struct kvp_coded_page to;
	struct kvp_coding_error *errors; /* optional */
};

#define KVP_MAX_GATHERINGS 64

/*
 * Needs the lock, and may sleep. A device reads the sources of the first few pages in together,
 * and keeps them while reclaim lets it. Any that fails is left for its own fault to report.
 */
void kvp_gather_read_ahead(struct kvp_table *table, const struct kvp_gathering *pages,
			   uint32_t nr_pages);

/* Queues the work by @order. One free frame is enough, however the picks are scattered. */
int kvp_gather(struct kvp_table *table, const struct kvp_gathering *pages, uint32_t nr_pages,
	       struct kvp_order *order);

/*
 * The same for picks that are mapped, and with the lock, which it drops only once the table
 * is claimed. The pages may thus be the table's own.
 */
int kvp_gather_mapped(struct kvp_table *table, const struct kvp_gathering *pages, uint32_t nr_pages,
		      struct kvp_order *order);

/* Queues the decoding of any number of picks. Either rows may have no data. */
int kvp_gather_through(struct kvp_table *table, const struct kvp_bay *bay, const uint64_t *picks,
		       uint32_t nr_picks, struct kvp_rows keys, struct kvp_rows values,
		       struct kvp_order *order);

/* The same through a bay of its own. Waits if any rows are the host's. */
int kvp_gather_rows(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks,
		    const struct kvp_staging *staging, struct kvp_rows keys,
		    struct kvp_rows values);

/* [tokens][@dim] in the host's memory; @rows may be NULL. */
static inline struct kvp_rows kvp_float_rows(float *rows, uint32_t dim)
{
	return (struct kvp_rows){ rows, dim, 0, KVP_FORMAT_F32, false };
}

/* Rows that were not asked for stay absent. */
static inline struct kvp_rows kvp_optional_rows_at(struct kvp_rows rows, int64_t token,
						   int64_t head)
{
	return rows.data ? kvp_rows_at(rows, token, head) : rows;
}

#endif
