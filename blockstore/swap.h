/*
 * swap.h - a private file of checksummed pages.
 *
 * The file has no name, so it vanishes with the process. It holds nothing but
 * pages: their owner keeps the checksums in memory, which exposes lost and
 * misdirected writes as well as damage.
 */
#ifndef KVP_BLOCKSTORE_SWAP_H
#define KVP_BLOCKSTORE_SWAP_H

#include "base/error.h"
#include "blockstore/io.h"

#define KVP_CLUSTER_PAGES 64

enum kvp_engine_choice {
	KVP_ENGINE_AUTO,
	KVP_ENGINE_URING,
	KVP_ENGINE_THREADS,
};

struct kvp_swap {
	struct kvp_io *io;
	int fd;
	bool direct;
	uint32_t unit_bytes; /* buffers, offsets and lengths are multiples of it */
	uint64_t limit_bytes;
	char fallback[KVP_MESSAGE_BYTES]; /* why the best way is not in use; else empty */
};

/* Pages of one size that are neighbours in the file, moved by one request. */
struct kvp_cluster {
	bool write;
	uint64_t first_unit;
	uint32_t nr_pages;
	uint32_t page_bytes;
	void *buffers[KVP_CLUSTER_PAGES];
	uint64_t checksums[KVP_CLUSTER_PAGES]; /* set by a write, checked by a read */

	/* Runs on the I/O thread. Bit i of @damaged: page i was read, but is not what was written.
	 */
	void (*done)(struct kvp_cluster *cluster, int err, uint64_t damaged);

	/* The swap's. */
	struct kvp_io_req req;
	struct iovec iov[KVP_CLUSTER_PAGES];
};

int kvp_engine_parse(const char *name, enum kvp_engine_choice *out);

/* The file starts empty. @limit_bytes 0: nine tenths of the free space. */
int kvp_swap_open(const char *dir, uint64_t limit_bytes, enum kvp_engine_choice engine,
		  struct kvp_swap **out);

/* Completes all clusters first. */
void kvp_swap_close(struct kvp_swap *swap);

/* Has the file system set [@from_bytes, @to_bytes) aside, so that a full disk shows early. */
int kvp_swap_extend(struct kvp_swap *swap, uint64_t from_bytes, uint64_t to_bytes);

/* Never blocks. The swap owns @cluster and its buffers until done(). */
void kvp_swap_submit(struct kvp_swap *swap, struct kvp_cluster *cluster);

#endif
