/* figures.c - gather and name a tenant's figures. */
#include "daemon/figures.h"

#include <string.h>

#define AT(member) offsetof(struct kvp_snapshot, member)
#define LABEL(name, value) "," name "=\"" value "\""
#define RAM KVP_CACHE_RAM
#define DISK KVP_CACHE_DISK
#define REMOTE KVP_CACHE_REMOTE

const struct kvp_figure kvp_figures[] = {
	{ "ram_limit_bytes", AT(pager.budget_bytes), RAM, LABEL("tier", "ram"), "limit_bytes",
	  "The quota." },
	{ "disk_limit_bytes", AT(pager.store_size_bytes), DISK, LABEL("tier", "disk"), NULL, NULL },
	{ "ram_used_bytes", AT(pager.resident_bytes), RAM, LABEL("tier", "ram"), "used_bytes",
	  "What counts against the quota." },
	{ "disk_used_bytes", AT(pager.store_file_bytes), DISK, LABEL("tier", "disk"), NULL, NULL },
	{ "ram_cached_bytes", AT(pager.cache_bytes), RAM, LABEL("tier", "ram"), "cached_bytes",
	  "The part of that which is blocks." },
	{ "disk_cached_bytes", AT(pager.store_block_bytes), DISK, LABEL("tier", "disk"), NULL,
	  NULL },
	{ "ram_blocks", AT(pager.cache_blocks), RAM, LABEL("tier", "ram"), "cached_blocks",
	  "Blocks held." },
	{ "disk_blocks", AT(pager.store_blocks), DISK, LABEL("tier", "disk"), NULL, NULL },
	{ "ram_hits", AT(pager.blocks_hit_memory), RAM, LABEL("tier", "ram"), "hits_total",
	  "Blocks that gets found." },
	{ "disk_hits", AT(pager.blocks_hit_store), DISK, LABEL("tier", "disk"), NULL, NULL },
	{ "remote_hits", AT(remote.hits), REMOTE, LABEL("tier", "remote"), NULL, NULL },
	{ "ram_evictions", AT(pager.blocks_evicted), RAM, LABEL("tier", "ram"), "evictions_total",
	  "Blocks evicted." },
	{ "disk_evictions", AT(pager.store_evictions), DISK, LABEL("tier", "disk"), NULL, NULL },
	{ "disk_read_bytes", AT(pager.store_read_bytes), DISK, LABEL("tier", "disk"),
	  "read_bytes_total", "Bytes read." },
	{ "remote_read_bytes", AT(remote.read_bytes), REMOTE, LABEL("tier", "remote"), NULL, NULL },
	{ "disk_written_bytes", AT(pager.store_written_bytes), DISK, LABEL("tier", "disk"),
	  "written_bytes_total", "Bytes written." },
	{ "remote_written_bytes", AT(remote.written_bytes), REMOTE, LABEL("tier", "remote"), NULL,
	  NULL },
	{ "disk_errors", AT(pager.store_io_errors), DISK, LABEL("tier", "disk"), "errors_total",
	  "Failed reads and writes." },
	{ "remote_errors", AT(remote.errors), REMOTE, LABEL("tier", "remote"), NULL, NULL },
	{ "disk_checksum_errors", AT(pager.store_checksum_errors), DISK, LABEL("tier", "disk"),
	  "checksum_errors_total", "Damaged blocks, which were misses." },
	{ "remote_checksum_errors", AT(remote.checksum_errors), REMOTE, LABEL("tier", "remote"),
	  NULL, NULL },
	{ "disk_timeouts", AT(pager.store_timeouts), DISK, LABEL("tier", "disk"), "timeouts_total",
	  "Requests that took too long." },
	{ "remote_timeouts", AT(remote.timeouts), REMOTE, LABEL("tier", "remote"), NULL, NULL },
	{ "declined_blocks", AT(pager.blocks_declined), RAM, NULL, "declined_blocks_total",
	  "Blocks that RAM or the disk did not take." },
	{ "io_fallbacks", AT(pager.io_fallbacks), DISK, NULL, "io_fallbacks_total",
	  "Times that a slower kind of I/O was chosen." },
	{ "probe_blocks", AT(blocks[0]), RAM, LABEL("op", "probe"), "blocks_total",
	  "Blocks that clients asked about." },
	{ "get_blocks", AT(blocks[1]), RAM, LABEL("op", "get"), NULL, NULL },
	{ "put_blocks", AT(blocks[2]), RAM, LABEL("op", "put"), NULL, NULL },
	{ "delete_blocks", AT(blocks[3]), RAM, LABEL("op", "delete"), NULL, NULL },
	{ "probe_failed", AT(failed_blocks[0]), RAM, LABEL("op", "probe"), "failed_blocks_total",
	  "Those that missed or were declined." },
	{ "get_failed", AT(failed_blocks[1]), RAM, LABEL("op", "get"), NULL, NULL },
	{ "put_failed", AT(failed_blocks[2]), RAM, LABEL("op", "put"), NULL, NULL },
	{ "delete_failed", AT(failed_blocks[3]), RAM, LABEL("op", "delete"), NULL, NULL },
	{ "get_bytes", AT(value_bytes[1]), RAM, LABEL("op", "get"), "value_bytes_total",
	  "Bytes of values that clients moved." },
	{ "put_bytes", AT(value_bytes[2]), RAM, LABEL("op", "put"), NULL, NULL },
	{ "buffer_bytes", AT(buffer_bytes), RAM, NULL, "buffer_bytes",
	  "RAM in the buffers of connections." },
	{ "buffer_limit_bytes", AT(buffer_limit_bytes), RAM, NULL, "buffer_limit_bytes",
	  "The most that those may take." },
	{ "buffers_refused", AT(buffers_refused), RAM, NULL, "buffers_refused_total",
	  "Requests for a buffer that found no room." },
	{ "value_limit_bytes", AT(value_limit_bytes), RAM, NULL, "value_limit_bytes",
	  "The largest value." },
	{ "native_connections", AT(attendance.connections[0]), RAM, LABEL("protocol", "native"),
	  "connections", "Connections that are logged in." },
	{ "resp_connections", AT(attendance.connections[1]), RAM, LABEL("protocol", "resp"), NULL,
	  NULL },
	{ "connection_limit", AT(attendance.limit), RAM, NULL, "connection_limit",
	  "The most that may be." },
	{ "native_logins", AT(attendance.arrivals[0]), RAM, LABEL("protocol", "native"),
	  "logins_total", "Connections that logged in." },
	{ "resp_logins", AT(attendance.arrivals[1]), RAM, LABEL("protocol", "resp"), NULL, NULL },
	{ "malformed_offences", AT(attendance.offences[0]), RAM, LABEL("kind", "malformed"),
	  "offences_total", "Requests that were malformed, too large or left unfinished." },
	{ "limit_offences", AT(attendance.offences[1]), RAM, LABEL("kind", "limit"), NULL, NULL },
	{ "stalled_offences", AT(attendance.offences[2]), RAM, LABEL("kind", "stalled"), NULL,
	  NULL },
	{ "remote_nodes", AT(remote.nr_nodes), REMOTE, NULL, "remote_nodes",
	  "Servers of the remote tier." },
	{ "remote_nodes_up", AT(remote.nr_nodes_up), REMOTE, NULL, "remote_nodes_up",
	  "Those that answer." },
	{ "remote_pending_blocks", AT(remote.pending_blocks), REMOTE, NULL, "remote_pending_blocks",
	  "Blocks yet to be written there." },
	{ "remote_misses", AT(remote.misses), REMOTE, NULL, "remote_misses_total",
	  "Blocks that gets did not find there." },
	{ "remote_written_blocks", AT(remote.blocks_written), REMOTE, NULL,
	  "remote_written_blocks_total", "Blocks written there." },
	{ "remote_declined_blocks", AT(remote.blocks_declined), REMOTE, NULL,
	  "remote_declined_blocks_total", "Blocks that were not." },
	{ 0 },
};

static void add_gets(const struct kvp_latency *latency, struct kvp_snapshot *out)
{
	for (int bucket = 0; bucket < KVP_LATENCY_BUCKETS; bucket++)
		out->get_batches += latency->counts[bucket];
	out->get_ns += latency->sum_ns;
}

int kvp_snapshot_take(struct kvp_daemon *daemon, uint32_t tenant, struct kvp_snapshot *out)
{
	const struct kvp_tenant *own = daemon->tenants[tenant];
	const struct kvp_tenant_counters *counters = &own->counters;

	*out = (struct kvp_snapshot){
		own,
		.pager = KVP_INIT(kvp_stats),
		.buffer_bytes = counters->buffer_bytes,
		.buffer_limit_bytes = kvp_tenant_buffer_limit(own),
		.buffers_refused = counters->buffers_refused,
		.value_limit_bytes = kvp_tenant_value_limit(own),
	};
	for (int op = 0; op < KVP_NR_BLOCK_OPS; op++) {
		out->failed_blocks[op] = counters->failed_blocks[op];
		out->blocks[op] = counters->blocks[op];
		out->value_bytes[op] = counters->value_bytes[op];
	}
	for (int tier = 0; tier < KVP_NR_CACHE_TIERS; tier++)
		add_gets(&counters->latency[KVP_BLOCK_GET - 1][tier], out);
	kvp_roster_attendance(daemon->roster, tenant, &out->attendance);
	if (own->remote)
		kvp_remote_stats(own->remote, &out->remote);
	return kvp_pager_stats(own->pager, &out->pager);
}

bool kvp_snapshot_has_tier(const struct kvp_snapshot *snapshot, enum kvp_cache_tier tier)
{
	if (tier == DISK)
		return snapshot->pager.store_size_bytes;
	return tier == RAM || snapshot->tenant->remote;
}

uint64_t kvp_snapshot_value(const struct kvp_snapshot *snapshot, const struct kvp_figure *figure)
{
	uint64_t value;

	memcpy(&value, (const char *)snapshot + figure->offset, sizeof(value));
	return value;
}
