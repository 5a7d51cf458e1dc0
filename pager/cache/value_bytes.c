/* value_bytes.c - move a value's bytes to and from callers and the store. */
#include <stdlib.h>

#include "pager/values/value.h"

struct cursor {
	const struct kvp_segment *segment;
	uint64_t offset_bytes;
};

static void copy_stretch(char *ours, uint64_t len_bytes, struct cursor *at, bool inward)
{
	while (len_bytes) {
		uint64_t part_bytes = kvp_min(len_bytes, at->segment->len_bytes - at->offset_bytes);
		char *theirs;

		if (!part_bytes) {
			*at = (struct cursor){ at->segment + 1, 0 };
			continue;
		}
		theirs = (char *)at->segment->data + at->offset_bytes;
		memcpy(inward ? ours : theirs, inward ? theirs : ours, part_bytes);
		at->offset_bytes += part_bytes;
		ours += part_bytes;
		len_bytes -= part_bytes;
	}
}

static char *short_bytes(struct kvp_value *value)
{
	return (char *)value + KVP_VALUE_HEADER_BYTES;
}

static void copy(struct kvp_value *value, const struct kvp_segment *segments, bool inward)
{
	struct cursor at = { segments, 0 };
	uint64_t left_bytes = value->len_bytes;

	if (kvp_value_is_short(left_bytes)) {
		copy_stretch(short_bytes(value), left_bytes, &at, inward);
		return;
	}
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link) {
		uint64_t len_bytes = kvp_min(left_bytes, kvp_extent_bytes(extent));

		copy_stretch(kvp_extent_data(extent), len_bytes, &at, inward);
		left_bytes -= len_bytes;
	}
}

void kvp_value_copy_in(struct kvp_value *value, const struct kvp_segment *segments)
{
	copy(value, segments, true);
}

void kvp_value_copy_out(struct kvp_value *value, const struct kvp_segment *segments)
{
	copy(value, segments, false);
}

bool kvp_value_attach(struct kvp_value *value, struct kvp_store_req *req, struct iovec *single)
{
	uint64_t left_bytes = req->op == KVP_STORE_GET ? UINT64_MAX : value->len_bytes;
	struct iovec *vector = single;
	uint32_t nr_extents = 0;

	req->segments = single;
	req->nr_segments = 1;
	if (kvp_value_is_short(value->len_bytes)) {
		*single = (struct iovec){ short_bytes(value), value->len_bytes };
		return true;
	}
	kvp_list_for_each(at, &value->extents)
		nr_extents++;
	if (nr_extents > 1)
		vector = malloc(nr_extents * sizeof(*vector));
	if (!vector)
		return false;
	req->segments = vector;
	req->nr_segments = nr_extents;
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link) {
		*vector = (struct iovec){ kvp_extent_data(extent),
					  kvp_min(left_bytes, kvp_extent_bytes(extent)) };
		left_bytes -= vector++->iov_len;
	}
	return true;
}

void kvp_value_detach(struct kvp_store_req *req, const struct iovec *single)
{
	if (req->segments != single)
		free((void *)req->segments);
}
