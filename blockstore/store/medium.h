/* medium.h - what a store is kept on: a locked file, or a test's imitation of one. */
#ifndef KVP_BLOCKSTORE_STORE_MEDIUM_H
#define KVP_BLOCKSTORE_STORE_MEDIUM_H

#include "blockstore/io.h"

struct kvp_medium;

/* Failures set no message. Transfers are whole pages, at pages, in the file and in memory. */
struct kvp_medium_ops {
	/* As kvp_io_submit(), but done() may run inside the call. */
	void (*submit)(struct kvp_medium *medium, struct kvp_io_req *req);
	/* Makes the length and all completed writes durable. */
	int (*sync)(struct kvp_medium *medium);
	/* Sets len_bytes, or fails and leaves it. New space is reserved, and reads as zeros. */
	int (*resize)(struct kvp_medium *medium, uint64_t len_bytes);
	void (*close)(struct kvp_medium *medium);
};

struct kvp_medium {
	const struct kvp_medium_ops *ops;
	const char *name; /* for messages */
	uint64_t len_bytes;
	int direct_err; /* why it goes through the page cache, if it does */
};

/* Opens and locks the store's file in @dir, creating both if they are missing. */
int kvp_medium_open(const char *dir, struct kvp_io *io, struct kvp_medium **out);

#endif
