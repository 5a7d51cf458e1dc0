/* value_bytes.c - move a value's bytes to and from callers and the store. */
#include <stdlib.h>

#include "pager/values/segments.h"
#include "pager/values/value.h"

static char *short_bytes(struct kvp_value *value)
{
	return (char *)value + KVP_VALUE_HEADER_BYTES;
}

static void copy(struct kvp_value *value, const struct kvp_segment *segments, bool inward)
{
	struct kvp_segment_cursor at = { segments, 0 };
	uint64_t left_bytes = value->len_bytes;

	if (kvp_value_is_short(left_bytes)) {
		kvp_segments_copy(&at, short_bytes(value), left_bytes, inward);
		return;
	}
	kvp_list_for_each_item(extent, &value->extents, struct kvp_extent, link) {
		uint64_t len_bytes = kvp_min(left_bytes, kvp_extent_bytes(extent));

		kvp_segments_copy(&at, kvp_extent_data(extent), len_bytes, inward);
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
