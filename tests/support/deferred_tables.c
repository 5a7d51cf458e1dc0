/* deferred_tables.c - check that the pager announces every change to a table. */
#include "tests/support/deferred_kernels.h"

/* Checksums of the entries that it was told of. */
struct table_copy {
	uint32_t nr_entries;
	uint64_t sums[];
};

static uint64_t entry_sum(const struct kvp_attn_piece *piece, size_t index, size_t page_tokens)
{
	const struct kvp_page_ref *ref = &piece->pages[index];
	uint64_t sum = kvp_mix64(kvp_mix64((uintptr_t)ref->data + ref->format) + ref->nr_tokens);

	if (!piece->extras)
		return sum + ref->position;
	sum = kvp_mix64(sum + (uintptr_t)piece->extras[index].scales) +
	      piece->extras[index].nr_holes;
	for (size_t slot = index * page_tokens; slot < index * page_tokens + ref->nr_tokens; slot++)
		sum = sum * 31 + piece->positions[slot] +
		      (piece->shifts ? (uint64_t)piece->shifts[slot] << 32 : 0);
	return sum;
}

static size_t entry_bytes(const struct kvp_attn_piece *piece, size_t page_tokens)
{
	size_t column_bytes = page_tokens * sizeof(uint32_t);

	return sizeof(*piece->pages) + (piece->extras ? sizeof(*piece->extras) + column_bytes : 0) +
	       (piece->shifts ? column_bytes : 0);
}

void deferred_refresh(struct deferred *deferred, const struct kvp_attn_piece *piece,
		      const struct kvp_refresh *refresh, size_t page_tokens)
{
	const struct kvp_span *span = refresh->stale, *end = span + refresh->nr_stale;
	struct table_copy *copy = *refresh->copy;
	uint32_t nr_entries = copy ? copy->nr_entries : 0;

	if (!copy || refresh->nr_entries > nr_entries) {
		copy = *refresh->copy =
			realloc(copy, sizeof(*copy) + refresh->nr_entries * sizeof(uint64_t));
		require(copy);
		while (nr_entries < refresh->nr_entries)
			copy->sums[nr_entries++] = 0;
		copy->nr_entries = nr_entries;
	}
	for (uint32_t i = piece->first_page; i < piece->first_page + piece->nr_pages; i++) {
		uint64_t sum = entry_sum(piece, i - piece->first_page, page_tokens);

		span += span < end && i >= span->end;
		if (span < end && i >= span->first) {
			copy->sums[i] = sum;
			deferred->counters.table_upload_bytes += entry_bytes(piece, page_tokens);
		}
		require_msg(copy->sums[i] == sum, "T5: entry %u of %u", i, refresh->nr_entries);
	}
}
