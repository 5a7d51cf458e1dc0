/* segments.h - copy to and from the segments in which a caller has a value. Needs no lock. */
#ifndef KVP_PAGER_VALUES_SEGMENTS_H
#define KVP_PAGER_VALUES_SEGMENTS_H

#include <stdbool.h>
#include <string.h>

#include "base/util.h"
#include "pager/kvpager.h"

/* The length of a put's value, or the room for a get's. Other operations ignore the segments. */
static inline uint64_t kvp_segments_bytes(const struct kvp_block_item *item, uint32_t op)
{
	uint64_t len_bytes = 0;

	if (op == KVP_BLOCK_GET || op == KVP_BLOCK_PUT)
		for (uint32_t i = 0; i < item->nr_segments; i++)
			len_bytes += item->segments[i].len_bytes;
	return len_bytes;
}

struct kvp_segment_cursor {
	const struct kvp_segment *segment;
	uint64_t offset_bytes;
};

/* To @ours if @inward, and else from it. The segments have @len_bytes left. */
static inline void kvp_segments_copy(struct kvp_segment_cursor *at, char *ours, uint64_t len_bytes,
				     bool inward)
{
	while (len_bytes) {
		uint64_t part_bytes = kvp_min(len_bytes, at->segment->len_bytes - at->offset_bytes);
		char *theirs;

		if (!part_bytes) {
			*at = (struct kvp_segment_cursor){ at->segment + 1, 0 };
			continue;
		}
		theirs = (char *)at->segment->data + at->offset_bytes;
		memcpy(inward ? ours : theirs, inward ? theirs : ours, part_bytes);
		at->offset_bytes += part_bytes;
		ours += part_bytes;
		len_bytes -= part_bytes;
	}
}

#endif
