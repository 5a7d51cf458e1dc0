/* figures.h - a tenant's figures, under the names that the metrics and the control give them. */
#ifndef KVP_DAEMON_FIGURES_H
#define KVP_DAEMON_FIGURES_H

#include "daemon/daemon.h"

struct kvp_snapshot {
	const struct kvp_tenant *tenant;
	struct kvp_stats pager;
	struct kvp_remote_stats remote;
	struct kvp_attendance attendance;
	uint64_t blocks[KVP_NR_BLOCK_OPS], failed_blocks[KVP_NR_BLOCK_OPS];
	uint64_t value_bytes[KVP_NR_BLOCK_OPS];
	uint64_t buffer_bytes, buffer_limit_bytes, buffers_refused, value_limit_bytes;
	uint64_t get_batches, get_ns;
};

struct kvp_figure {
	const char *key; /* in JSON */
	size_t offset; /* in a snapshot */
	enum kvp_cache_tier tier; /* that the tenant must have */
	const char *labels; /* beside the tenant's, each after a comma; or NULL */
	/* NULL: those of the row before. A name that ends in _total is a counter's. */
	const char *metric, *help;
};

/* Ends with a row without a key. */
extern const struct kvp_figure kvp_figures[];

/* It takes the tenant's locks for a moment. */
int kvp_snapshot_take(struct kvp_daemon *daemon, uint32_t tenant, struct kvp_snapshot *out);

bool kvp_snapshot_has_tier(const struct kvp_snapshot *snapshot, enum kvp_cache_tier tier);
uint64_t kvp_snapshot_value(const struct kvp_snapshot *snapshot, const struct kvp_figure *figure);

#endif
