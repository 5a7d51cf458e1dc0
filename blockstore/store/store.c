/* store.c - the store's calls, until it is built. */
#include "blockstore/store/store.h"

#include <errno.h>

#include "base/error.h"

int kvp_store_open(const struct kvp_store_config *config, struct kvp_store **out)
{
	(void)config, (void)out;
	return kvp_fail(-ENOSYS, "the store is not built yet");
}

int kvp_store_close(struct kvp_store *store)
{
	(void)store;
	return 0;
}

void kvp_store_submit(struct kvp_store *store, struct kvp_store_req *req)
{
	(void)store, (void)req;
}

uint64_t kvp_store_probe(struct kvp_store *store, const struct kvp_key *key,
			 const struct kvp_stamp *stamp)
{
	(void)store, (void)key, (void)stamp;
	return 0;
}

void kvp_store_limit_memory(struct kvp_store *store, uint64_t memory_bytes)
{
	(void)store, (void)memory_bytes;
}

uint64_t kvp_store_ideal_memory(struct kvp_store *store)
{
	(void)store;
	return 0;
}

void kvp_store_stats(struct kvp_store *store, struct kvp_store_stats *out)
{
	(void)store;
	*out = (struct kvp_store_stats){ 0 };
}
