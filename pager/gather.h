/*
 * gather.h - collect tokens of a table that has a ledger, from any tier, into host memory.
 *
 * A pick names a token: its position in the upper half, so that picks sort by
 * age, and its slot in the lower. These are called with the sequence's turn
 * and without the lock.
 */
#ifndef KVP_PAGER_GATHER_H
#define KVP_PAGER_GATHER_H

#include "pager/ledger.h"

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

struct kvp_staging {
	void *page; /* of any format */
	float *keys; /* [max(KVP_SAMPLE_TOKENS, page_tokens + 2)][key_dim] */
	float *values;
};

/* A multiple of 64, as is the address given. */
uint64_t kvp_staging_bytes(const struct kvp_layout *layout);
struct kvp_staging kvp_staging_at(void *memory, const struct kvp_layout *layout);

/* Lists the table's tokens, in slot order. Returns how many. */
uint32_t kvp_pick_all(const struct kvp_table *table, uint64_t *picks);

/* Makes @to a page of up to page_tokens picks, in their order. @errors may be NULL. */
int kvp_gather(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks,
	       const struct kvp_coded_page *to, struct kvp_coding_error *errors);

/* Decodes any number of picks into [nr_picks][dim] arrays, by way of @page. Either may be NULL. */
int kvp_gather_rows(struct kvp_table *table, const uint64_t *picks, uint32_t nr_picks, void *page,
		    float *keys, float *values);

#endif
