/* store_client.h - a store of the bench's own, used through the block interface. */
#ifndef KVP_TOOLS_BENCH_STORE_CLIENT_H
#define KVP_TOOLS_BENCH_STORE_CLIENT_H

#include <limits.h>

#include "tools/bench/bench.h"

#define KVP_STORE_CLIENT_MAX_DEPTH 1024

struct kvp_store_client {
	char dir[PATH_MAX]; /* new, so that a store in the given folder is left alone */
	struct kvp_pager *pager;
	struct kvp_namespace *space;
	struct kvp_block_queue *queue;
	uint32_t block_bytes;
	uint32_t depth; /* blocks under way. May be lowered from what it was opened with */
	uint64_t nr_put; /* blocks, whose numbers are their keys */
	char *buffers; /* [depth][block_bytes], in huge pages */
	struct kvp_store_client_requests *requests;
};

/* Close it even after an error. From here on SIGINT fails the calls below, so that it is. */
int kvp_store_client_open(struct kvp_store_client *client, const char *parent_dir,
			  uint64_t store_bytes, uint32_t block_bytes, uint32_t depth);

/* Removes the store and its folder. */
void kvp_store_client_close(struct kvp_store_client *client);

/* Puts new blocks, and flushes. */
int kvp_store_client_put(struct kvp_store_client *client, uint64_t nr_blocks);

/* Fails unless each is a hit that begins with its own key. */
int kvp_store_client_get(struct kvp_store_client *client, const uint32_t *numbers,
			 uint64_t nr_blocks);

#endif
