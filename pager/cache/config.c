/* config.c - the cache's settings and figures. */
#include "pager/cache/config.h"

#include <stdlib.h>

#include "pager/cache/cache.h"
#include "pager/client/client.h"

#define DEFAULT_DEADLINE_NS UINT64_C(5000000000)

static uint64_t deadline_ns(const struct kvp_config *config)
{
	if (config->daemon)
		return config->daemon_deadline_ns ? config->daemon_deadline_ns :
						    KVP_DEFAULT_DAEMON_DEADLINE_NS;
	return config->store_deadline_ns ? config->store_deadline_ns : DEFAULT_DEADLINE_NS;
}

static int check_store_size(const struct kvp_config *config)
{
	if (config->daemon)
		return kvp_fail(-EINVAL,
				"a store size was given with a daemon, which has the store");
	if (!config->disk_dir)
		return kvp_fail(-EINVAL, "a store size was given without a disk folder");
	if (config->store_bytes < KVP_STORE_MIN_BYTES)
		return kvp_fail(-EINVAL, "a store of %s is below the least size, %s",
				kvp_size_format(config->store_bytes).text,
				kvp_size_format(KVP_STORE_MIN_BYTES).text);
	if (config->disk_bytes && config->store_bytes > config->disk_bytes)
		return kvp_fail(-EINVAL, "a store of %s does not fit a disk size of %s",
				kvp_size_format(config->store_bytes).text,
				kvp_size_format(config->disk_bytes).text);
	return 0;
}

int kvp_cache_configure(struct kvp_pager *pager, const struct kvp_config *config)
{
	struct kvp_cache_config *own = &pager->cache_config;
	int err = kvp_replacement_parse(config->replacement, &own->replacement);

	if (!err && config->store_bytes)
		err = check_store_size(config);
	own->deadline_ns = deadline_ns(config);
	if (err || !pager->swap)
		return err;
	own->manual_store = config->flags & KVP_MANUAL_STORE || config->daemon;
	own->has_disk_size = config->disk_bytes;
	own->disk_limit_bytes = pager->swap->limit_bytes;
	own->store_bytes = config->store_bytes ? config->store_bytes : config->disk_bytes / 2;
	own->dir = realpath(config->disk_dir, NULL);
	if (own->dir)
		return 0;
	err = -errno;
	return kvp_fail(err, "cannot resolve the folder \"%.300s\": %s", config->disk_dir,
			kvp_strerror(err));
}

void kvp_cache_add_stats(struct kvp_pager *pager, struct kvp_stats *stats)
{
	struct kvp_store_stats store;

	if (!pager->cache)
		return;
	stats->cache_blocks = pager->cache->index.nr_entries;
	stats->cache_bytes = pager->cache->idle_bytes;
	if (!pager->cache->store)
		return;
	kvp_store_stats(pager->cache->store, &store);
	stats->store_size_bytes = store.size_bytes;
	stats->store_file_bytes = store.file_bytes;
	stats->store_capacity_bytes = store.capacity_bytes;
	stats->store_block_bytes = store.value_bytes;
	stats->store_blocks = store.nr_values;
	stats->store_put_bytes = store.put_bytes;
	stats->store_written_bytes = store.written_bytes;
	stats->store_read_bytes = store.read_bytes;
	stats->store_evictions = store.evictions;
	stats->store_checksum_errors = store.checksum_errors;
	stats->store_io_errors = store.io_errors;
	stats->store_timeouts = store.timeouts;
}
