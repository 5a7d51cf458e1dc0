/*
 * ledger.h - what a table knows of each slot once a lossy policy may edit it.
 *
 * Evicting a token only marks its slot as a hole. That costs no I/O and leaves
 * shared pages alone; repack.h closes the gaps later. A slot's number is its
 * entry's index times page_tokens, plus its place in the page.
 *
 * Invariants:
 *  L1. A position is in at most one slot that is no hole.
 *  L2. Positions rise within a page. Slots past its count are KVP_NO_TOKEN.
 *  L3. Tokens are appended to the last page, if it has the table's own format.
 *
 * Only the holder of the sequence's turn touches a ledger, so these functions
 * need the lock only where they say so.
 */
#ifndef KVP_PAGER_LEDGER_H
#define KVP_PAGER_LEDGER_H

#include "pager/seq.h"

#define KVP_NO_TOKEN UINT32_MAX

/* In an extra's owner_bits: a coarser format was tried and had too large an error. */
#define KVP_PAGE_REFUSED 1
/* For one compression: it is shared, so changing it would free nothing. */
#define KVP_PAGE_FROZEN 2
/* It is being built, and its slots are holes until then: see build.h. */
#define KVP_PAGE_SHADOW 4

/* Variances summed over channels, by the stream's rotated scales. */
struct kvp_spread {
	float keys;
	float logits; /* what noise as large as the keys would add to a logit; 0 if unknown */
	float values;
};

struct kvp_ledger {
	/* These share the table's block. */
	struct kvp_page_extra *extras; /* [capacity] */
	uint32_t *positions; /* [capacity][page_tokens] */
	uint32_t *shifts; /* the same; NULL unless has_shifts */
	void *state; /* [capacity][page_tokens][nr_words], the scorer's; starts as zeros */

	const struct kvp_layer *layer; /* that appends to it */
	struct kvp_scales *scales; /* rotated ones, for the tokens to come; or NULL */
	float *query_power; /* [key_dim] mean squares of scaled queries; or NULL */
	void *head_state; /* the scorer's; it follows query_power, and is copied with it */
	uint32_t head_bytes; /* of both */
	struct kvp_spread spread;
	uint32_t nr_words;
	uint32_t nr_tokens; /* that it keeps */
	uint32_t scales_bytes; /* of all that it refers to */
	uint32_t fitted_at; /* the length at which scales were fitted */
	uint32_t nr_power_samples;
	uint32_t nr_observed; /* queries that the scorer has seen */
	uint32_t observed_end; /* the position after the latest, which may be in the mail, */
	uint16_t observed_layer; /* and its layer */
	uint8_t rule; /* fastgen's verdict on this head */
	bool settled; /* see kvp_influence_settle() */
	uint8_t nr_sweeps; /* over the shifts, in the compression under way */
	bool has_shifts;
	bool awaits_sample; /* one for new scales is in the mail */
};

static inline uint32_t kvp_page_tokens(const struct kvp_table *table)
{
	return table->seq->model->page_tokens;
}

/* All slots of the pages in use, as kernels and scorers see them. */
static inline uint32_t kvp_ledger_slots(const struct kvp_table *table)
{
	return kvp_table_used_pages(table) * kvp_page_tokens(table);
}

/* These two are for any table. */
static inline uint32_t kvp_slot_position(const struct kvp_table *table, uint32_t slot)
{
	return table->ledger ? table->ledger->positions[slot] : slot;
}

static inline uint32_t kvp_table_kept_tokens(const struct kvp_table *table)
{
	return table->ledger ? table->ledger->nr_tokens :
			       table->nr_tokens - table->first_page * kvp_page_tokens(table);
}

static inline uint32_t kvp_ledger_live(const struct kvp_table *table, uint32_t index)
{
	return table->refs[index].nr_tokens - table->ledger->extras[index].nr_holes;
}

/* Whether the page is as it was appended, and nothing has been tried on it. */
static inline bool kvp_ledger_is_fresh(const struct kvp_table *table, uint32_t index)
{
	return table->refs[index].format == table->format &&
	       !(table->ledger->extras[index].owner_bits & KVP_PAGE_REFUSED);
}

static inline void *kvp_ledger_state(const struct kvp_ledger *ledger, uint32_t slot)
{
	return (uint32_t *)ledger->state + (size_t)slot * ledger->nr_words;
}

/* For T5: the positions or shifts of the entries [@first, @end) have changed. */
static inline void kvp_ledger_touch(const struct kvp_table *table, uint32_t first, uint32_t end)
{
	if (table->mirror)
		kvp_spans_add(&table->mirror->slots, first, end);
}

static inline void kvp_ledger_punch(struct kvp_table *table, uint32_t slot)
{
	uint32_t index = slot / kvp_page_tokens(table);

	kvp_ledger_touch(table, index, index + 1);
	table->ledger->positions[slot] |= KVP_HOLE;
	table->ledger->extras[index].nr_holes++;
	table->ledger->nr_tokens--;
}

/* The slot that holds @position, or KVP_NO_TOKEN. Tries every @stride-th, from @hint down. */
uint32_t kvp_ledger_find(const struct kvp_table *table, uint32_t position, uint32_t hint,
			 uint32_t stride);

/* Enters the @nr_tokens that are about to be appended. */
void kvp_ledger_append(struct kvp_table *table, uint32_t nr_tokens);

/* These need the lock. A block of scales is admitted, and starts with one reference. */
struct kvp_scales *kvp_scales_create(struct kvp_pager *pager, uint32_t len_bytes);
void kvp_scales_put(struct kvp_pager *pager, struct kvp_scales *scales);

static inline struct kvp_scales *kvp_scales_get(struct kvp_scales *scales)
{
	if (scales)
		scales->refs++;
	return scales;
}

/* Needs the lock. Brings scales_bytes up to date. */
void kvp_ledger_count_scales(struct kvp_table *table);

/* Makes an entry's slots empty. */
void kvp_ledger_clear(struct kvp_table *table, uint32_t index);

/* Needs the lock. @table has its parent's entries already. */
void kvp_ledger_share(struct kvp_table *table, const struct kvp_table *parent);

/* Needs the lock. Drops the tokens from position @nr_tokens on. */
void kvp_ledger_truncate(struct kvp_table *table, uint32_t nr_tokens);

/* Needs the lock. Drops the pages that hold no token, closes up the entries, and restores L3. */
void kvp_ledger_tidy(struct kvp_table *table);

#endif
