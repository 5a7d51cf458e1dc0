/* tenant.c - one tenant's cache. */
#include "daemon/tenant.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/log.h"
#include "pager/hosting.h"

/* Of the RAM quota. The store's index may take another half. */
#define BUFFER_SHARE 3
#define VALUE_SHARE 4

static void log_message(void *context, enum kvp_log_level level, const char *message)
{
	const struct kvp_tenant *tenant = context;

	kvp_log_sparingly("tenant \"%s\": %s: %s", tenant->name,
			  level == KVP_LOG_ERROR ? "error" : "warning", message);
}

static int check_ram(uint64_t ram_bytes)
{
	if (ram_bytes >= KVP_TENANT_MIN_RAM_BYTES)
		return 0;
	return kvp_fail(-EINVAL, "%s of RAM is below a tenant's least, %s",
			kvp_size_format(ram_bytes).text,
			kvp_size_format(KVP_TENANT_MIN_RAM_BYTES).text);
}

static int start(struct kvp_tenant *tenant, const struct kvp_tenant_config *config)
{
	/* It never attends, so it needs no threads for that. */
	const struct kvp_config own = KVP_INIT(
		kvp_config, .nr_threads = 1, .ram_bytes = config->ram_bytes,
		.disk_dir = config->disk_dir, .disk_bytes = config->disk_bytes,
		.store_bytes = config->disk_bytes, .io_engine = config->io_engine,
		.replacement = config->replacement, .log = log_message, .log_context = tenant);
	int err = check_ram(config->ram_bytes);

	if (!err)
		err = kvp_pager_open(&own, &tenant->pager);
	if (!err && config->disk_dir)
		err = kvp_pager_open_store(tenant->pager);
	if (!err && config->remote) {
		struct kvp_remote_config remote = *config->remote;

		remote.disk_dir = config->disk_dir;
		err = kvp_remote_open(&remote, tenant, &tenant->remote);
	}
	return err;
}

static void destroy(struct kvp_tenant *tenant)
{
	kvp_pager_close(tenant->pager);
	free(tenant->name);
	free(tenant);
}

int kvp_tenant_open(const struct kvp_tenant_config *config, struct kvp_tenant **out)
{
	struct kvp_tenant *tenant = calloc(1, sizeof(*tenant));
	struct kvp_first_error failure = { 0 };

	if (!tenant || !(tenant->name = strdup(config->name))) {
		free(tenant);
		return kvp_fail(-ENOMEM, "the system refused memory for a tenant");
	}
	tenant->ram_bytes = config->ram_bytes;
	kvp_first_error_note(&failure, start(tenant, config));
	if (failure.err)
		destroy(tenant);
	else
		*out = tenant;
	return kvp_first_error_raise(&failure);
}

int kvp_tenant_close(struct kvp_tenant *tenant)
{
	struct kvp_first_error failure = { 0 };

	/* The disk comes first: whoever stops the daemon may not wait for slow servers. */
	kvp_first_error_note(&failure, kvp_pager_flush(tenant->pager));
	kvp_remote_close(tenant->remote);
	kvp_first_error_note(&failure, kvp_pager_close_store(tenant->pager));
	destroy(tenant);
	return kvp_first_error_raise(&failure);
}

int kvp_tenant_set_ram(struct kvp_tenant *tenant, uint64_t ram_bytes)
{
	int err = check_ram(ram_bytes);

	if (!err)
		err = kvp_pager_set_budget(tenant->pager, ram_bytes);
	if (!err)
		tenant->ram_bytes = ram_bytes;
	return err;
}

int kvp_tenant_namespace(struct kvp_tenant *tenant, const struct kvp_key *key,
			 const struct kvp_space_id *id, struct kvp_namespace **out)
{
	int err;

	/* Or a client could have the others' blocks of that key stored under a false name. */
	if (memcmp(id->digest, key->bytes, sizeof(id->digest)) != 0)
		return kvp_fail(-EINVAL, "the namespace's id does not belong to its key");
	err = kvp_namespace_open_key(tenant->pager, key, id, out);
	if (!err && tenant->remote)
		kvp_remote_meet(tenant->remote, *out);
	return err;
}

static void add(_Atomic uint64_t *counter, uint64_t amount)
{
	if (amount)
		atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static uint64_t moved_bytes(const struct kvp_block_item *item, uint32_t op)
{
	uint64_t len_bytes = op == KVP_BLOCK_GET ? item->value_bytes : 0;

	for (uint32_t i = 0; op == KVP_BLOCK_PUT && i < item->nr_segments; i++)
		len_bytes += item->segments[i].len_bytes;
	return len_bytes;
}

void kvp_tenant_count(struct kvp_tenant *tenant, const struct kvp_block_batch *batch,
		      uint32_t nr_items, enum kvp_cache_tier tier, uint64_t began_ns)
{
	struct kvp_tenant_counters *counters = &tenant->counters;
	uint64_t nr_failed = 0, len_bytes = 0;
	uint32_t op = batch->op - 1;

	if (!nr_items)
		return;
	for (uint32_t i = 0; i < nr_items; i++) {
		nr_failed += batch->items[i].status != 0;
		len_bytes += batch->items[i].status ? 0 : moved_bytes(&batch->items[i], batch->op);
	}
	add(&counters->blocks[op], nr_items);
	add(&counters->failed_blocks[op], nr_failed);
	add(&counters->value_bytes[op], len_bytes);
	kvp_latency_add(&counters->latency[op][tier], kvp_now_ns() - began_ns);
}

static bool goes_remote(const struct kvp_tenant *tenant, const struct kvp_block_batch *batch)
{
	return tenant->remote && batch->flags & KVP_BLOCKS_CHAIN;
}

int kvp_tenant_run(struct kvp_tenant *tenant, struct kvp_block_batch *batch)
{
	uint64_t began_ns = kvp_now_ns();
	enum kvp_cache_tier tier;
	bool used_store;
	int err = kvp_blocks_run_traced(batch, &used_store);

	if (err)
		return err;
	tier = used_store ? KVP_CACHE_DISK : KVP_CACHE_RAM;
	if (goes_remote(tenant, batch) && kvp_remote_follow(tenant->remote, batch))
		tier = KVP_CACHE_REMOTE;
	kvp_tenant_count(tenant, batch, batch->nr_items, tier, began_ns);
	return 0;
}

uint32_t kvp_tenant_borrow(struct kvp_tenant *tenant, struct kvp_block_batch *batch,
			   uint64_t max_bytes, struct kvp_value **loans)
{
	uint64_t began_ns = kvp_now_ns();
	uint32_t count = kvp_loans_take(batch, max_bytes, goes_remote(tenant, batch), loans);

	kvp_tenant_count(tenant, batch, count, KVP_CACHE_RAM, began_ns);
	return count;
}

int kvp_tenant_flush(struct kvp_tenant *tenant)
{
	if (tenant->remote)
		kvp_remote_flush(tenant->remote);
	return kvp_pager_flush(tenant->pager);
}

int kvp_tenant_invalidate(struct kvp_tenant *tenant, struct kvp_namespace *space)
{
	return tenant->remote ? kvp_remote_invalidate(tenant->remote, space) :
				kvp_namespace_invalidate(space);
}

uint64_t kvp_tenant_buffer_limit(const struct kvp_tenant *tenant)
{
	return tenant->ram_bytes / BUFFER_SHARE;
}

uint64_t kvp_tenant_value_limit(const struct kvp_tenant *tenant)
{
	return kvp_min(tenant->ram_bytes / VALUE_SHARE, KVP_MAX_VALUE_BYTES);
}

int kvp_tenant_charge(struct kvp_tenant *tenant, uint64_t len_bytes)
{
	_Atomic uint64_t *total = &tenant->counters.buffer_bytes;
	uint64_t limit_bytes = kvp_tenant_buffer_limit(tenant), now_bytes = *total;
	int err = 0;

	do {
		if (len_bytes > kvp_excess(limit_bytes, now_bytes))
			err = kvp_fail(-ENOMEM,
				       "the tenant's connections have %s of buffers, and "
				       "%s more would pass their limit of %s",
				       kvp_size_format(now_bytes).text,
				       kvp_size_format(len_bytes).text,
				       kvp_size_format(limit_bytes).text);
	} while (!err && !atomic_compare_exchange_weak(total, &now_bytes, now_bytes + len_bytes));
	if (!err && (err = kvp_pager_charge(tenant->pager, len_bytes)))
		*total -= len_bytes;
	add(&tenant->counters.buffers_refused, err != 0);
	return err;
}

void kvp_tenant_uncharge(struct kvp_tenant *tenant, uint64_t len_bytes)
{
	kvp_pager_uncharge(tenant->pager, len_bytes);
	tenant->counters.buffer_bytes -= len_bytes;
}
