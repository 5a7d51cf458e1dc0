/* cursor.h - walk a request's segments. Callers never go past their end. */
#ifndef KVP_BLOCKSTORE_STORE_CURSOR_H
#define KVP_BLOCKSTORE_STORE_CURSOR_H

#include "blockstore/store/store.h"

/* Passes the next contiguous bytes: at least one, at most @len_bytes. */
static inline struct iovec kvp_cursor_take(struct kvp_store_cursor *cursor, size_t len_bytes)
{
	struct iovec run;

	while (cursor->offset_bytes == cursor->segment->iov_len)
		*cursor = (struct kvp_store_cursor){ cursor->segment + 1, 0 };
	run.iov_base = (char *)cursor->segment->iov_base + cursor->offset_bytes;
	run.iov_len = kvp_min(len_bytes, cursor->segment->iov_len - cursor->offset_bytes);
	cursor->offset_bytes += run.iov_len;
	return run;
}

/* Likewise, but only whole pages that the disk can take as they lie. There may be none. */
static inline struct iovec kvp_cursor_take_pages(struct kvp_store_cursor *cursor, size_t len_bytes)
{
	struct iovec run = kvp_cursor_take(cursor, len_bytes);
	size_t left_bytes = (uintptr_t)run.iov_base % KVP_STORE_ALIGN_BYTES ?
				    run.iov_len :
				    run.iov_len % KVP_STORE_ALIGN_BYTES;

	cursor->offset_bytes -= left_bytes;
	run.iov_len -= left_bytes;
	return run;
}

static inline void kvp_cursor_skip(struct kvp_store_cursor *cursor, size_t len_bytes)
{
	while (len_bytes)
		len_bytes -= kvp_cursor_take(cursor, len_bytes).iov_len;
}

static inline void kvp_cursor_read(struct kvp_store_cursor *cursor, char *to, size_t len_bytes)
{
	for (size_t at = 0; at < len_bytes;) {
		struct iovec run = kvp_cursor_take(cursor, len_bytes - at);

		memcpy(to + at, run.iov_base, run.iov_len);
		at += run.iov_len;
	}
}

static inline void kvp_cursor_write(struct kvp_store_cursor *cursor, const char *from,
				    size_t len_bytes)
{
	for (size_t at = 0; at < len_bytes;) {
		struct iovec run = kvp_cursor_take(cursor, len_bytes - at);

		memcpy(run.iov_base, from + at, run.iov_len);
		at += run.iov_len;
	}
}

#endif
