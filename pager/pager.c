/* pager.c - open and close a pager. */
#include "pager/pager.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/printable.h"
#include "kernels/kernel.h"
#include "pager/abi.h"
#include "pager/background.h"
#include "pager/budget.h"
#include "pager/cache/cache.h"
#include "pager/cache/share.h"
#include "pager/client/client.h"
#include "pager/host.h"
#include "pager/host_tier.h"
#include "pager/plugin.h"
#include "pager/policy/registry.h"
#include "pager/ram.h"
#include "pager/seq.h"
#include "pager/transfer.h"

const char *kvp_version(void)
{
	return KVP_VERSION;
}

const char *kvp_last_error(void)
{
	return kvp_error_message();
}

void kvp_pager_log(struct kvp_pager *pager, enum kvp_log_level level, const char *format, ...)
{
	char message[KVP_MESSAGE_BYTES];
	va_list args;

	if (!pager->log)
		return;
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	kvp_make_printable(message);
	pager->log(pager->log_context, level, message);
}

int kvp_pager_check_process(const struct kvp_pager *pager)
{
	if (pager->pid != getpid())
		return kvp_fail(-ECHILD,
				"a pager does not survive fork(); open one in this process");
	return 0;
}

int kvp_pager_enter(struct kvp_pager *pager)
{
	if (!pager)
		return kvp_fail(-EINVAL, "the pager is NULL");
	if (kvp_pager_check_process(pager))
		return -ECHILD;
	if (pthread_mutex_trylock(&pager->lock)) {
		pager->nr_entering++;
		pthread_mutex_lock(&pager->lock);
		pager->nr_entering--;
	}
	return 0;
}

void kvp_pager_leave(struct kvp_pager *pager)
{
	if (pager->cache)
		kvp_cache_make_way(pager, &(struct kvp_demand){ 0 });
	kvp_transfers_start(pager);
	kvp_background_poke(pager);
	pthread_cond_broadcast(&pager->progress);
	pthread_mutex_unlock(&pager->lock);
}

static struct kvp_pager *pager_alloc(struct kvp_backend *backend, const struct kvp_config *config)
{
	struct kvp_pager *pager = calloc(1, sizeof(*pager));
	pthread_mutexattr_t spin_first;

	if (!pager)
		return NULL;
	pager->backend = backend;
	pager->nr_threads =
		config->nr_threads ? config->nr_threads : kvp_min(kvp_host_cpus(), KVP_MAX_THREADS);
	pager->budget_bytes = config->ram_bytes ? config->ram_bytes : kvp_host_memory_bytes() / 2;

	pager->pid = getpid();
	pager->log = config->log;
	pager->log_context = config->log_context;
	pager->clock = 1;
	pager->metadata_bytes = sizeof(*pager);

	pthread_mutexattr_init(&spin_first);
#ifdef __GLIBC__
	pthread_mutexattr_settype(&spin_first, PTHREAD_MUTEX_ADAPTIVE_NP);
#endif
	pthread_mutex_init(&pager->lock, &spin_first);
	pthread_mutexattr_destroy(&spin_first);
	pthread_cond_init(&pager->progress, NULL);
	pthread_cond_init(&pager->reclaimer_wanted, NULL);
	kvp_list_init(&pager->models);
	kvp_list_init(&pager->sequences);
	kvp_list_init(&pager->scorers);
	kvp_list_init(&pager->lru);
	kvp_list_init(&pager->bulky);
	kvp_list_init(&pager->trailing);
	kvp_list_init(&pager->hidden);
	kvp_list_init(&pager->prefetching);
	kvp_list_init(&pager->claimed);
	kvp_list_init(&pager->laundry);
	kvp_list_init(&pager->read_queue);
	kvp_pool_init(&pager->pool, backend);
	kvp_dma_init(&pager->dma);
	return pager;
}

static void pager_destroy(struct kvp_pager *pager)
{
	kvp_client_close(pager->client);
	if (pager->swap)
		kvp_swap_close(pager->swap);
	if (pager->host)
		kvp_host_tier_close(pager);
	kvp_scorers_destroy(pager);
	kvp_slots_destroy(&pager->slots);
	kvp_dma_destroy(pager);
	kvp_pool_destroy(&pager->pool);
	pager->backend->ops->destroy(pager->backend);
	if (pager->workers)
		kvp_workers_destroy(pager->workers);
	pthread_cond_destroy(&pager->reclaimer_wanted);
	pthread_cond_destroy(&pager->progress);
	pthread_mutex_destroy(&pager->lock);
	free(pager->cache_config.dir);
	free(pager);
}

static int open_disk_tier(struct kvp_pager *pager, const struct kvp_config *config)
{
	enum kvp_engine_choice engine;
	int err = kvp_engine_parse(config->io_engine, &engine);

	if (!err && config->disk_bytes && !config->disk_dir)
		return kvp_fail(-EINVAL, "a disk size was given without a disk folder");
	if (err || !config->disk_dir)
		return err;
	err = kvp_swap_open(config->disk_dir, config->disk_bytes, engine, &pager->swap);
	if (!err && pager->swap->fallback[0]) {
		pager->stats.io_fallbacks++;
		kvp_pager_log(pager, KVP_LOG_WARNING, "%s", pager->swap->fallback);
	}
	return err;
}

/* The budget so far is RAM's, and becomes the device's. */
static int open_host_tier(struct kvp_pager *pager, const struct kvp_config *config)
{
	uint64_t ram_bytes = pager->budget_bytes;
	int err;

	pager->budget_bytes =
		config->device_bytes ? config->device_bytes : pager->backend->free_bytes / 2;
	err = kvp_budget_check("device", pager->budget_bytes);
	return err ? err :
		     kvp_host_tier_open(pager, ram_bytes, !(config->flags & KVP_NO_HOST_TIER));
}

static int pager_start(struct kvp_pager *pager, const struct kvp_config *config)
{
	int err = kvp_abi_check_threads(pager->nr_threads);

	if (!err)
		err = kvp_budget_check("RAM", pager->budget_bytes);
	if (!err && ((config->flags & ~(KVP_NO_HOST_TIER | KVP_MANUAL_STORE)) || config->reserved))
		err = kvp_fail(
			-EINVAL,
			"the pager flags %#x include unknown ones, or the reserved field is set",
			config->flags);
	if (!err)
		err = kvp_kernel_find(pager->backend->host_memory ? config->kernel : NULL,
				      &pager->host_kernel);
	if (!err && !pager->backend->host_memory)
		err = open_host_tier(pager, config);
	if (!err)
		err = open_disk_tier(pager, config);
	if (!err)
		err = kvp_cache_configure(pager, config);
	if (!err)
		err = kvp_workers_create(pager->nr_threads, &pager->workers);
	if (!err)
		err = kvp_client_open(pager, config);
	if (err)
		return err;
	pager->spills = pager->swap || (pager->host && pager->host->stores_pages);
	pager->pool.arena_bytes = kvp_budget_arena_bytes(pager->budget_bytes);
	kvp_budget_plan(pager);
	return pager->spills ? kvp_background_start(pager) : 0;
}

int kvp_pager_open_on(struct kvp_backend *backend, const struct kvp_config *config,
		      struct kvp_pager **out)
{
	struct kvp_pager *pager = pager_alloc(backend, config);
	int err;

	if (!pager) {
		backend->ops->destroy(backend);
		return kvp_fail(-ENOMEM, "the system refused memory for a pager");
	}
	err = pager_start(pager, config);
	if (err)
		pager_destroy(pager);
	else
		*out = pager;
	return err;
}

static int open_backend(const struct kvp_config *config, struct kvp_backend **out)
{
	const struct kvp_plugin *plugin;
	uint32_t device;
	int err;

	if (!config->device && !config->device_bytes)
		return kvp_backend_open_cpu(config->kernel, out);
	if (config->kernel && strcmp(config->kernel, "auto") != 0 &&
	    strcmp(config->kernel, "cuda") != 0)
		return kvp_fail(
			-EINVAL,
			"the kernel \"%.64s\" does not run on a device; choose auto or cuda",
			config->kernel);
	err = kvp_plugin_find(config->device ? config->device : "cuda", &plugin, &device);
	return err ? err : plugin->open(device, kvp_error_set, out);
}

int kvp_pager_open(const struct kvp_config *given, struct kvp_pager **out)
{
	struct kvp_config config = { 0 };
	struct kvp_backend *backend;
	int err = kvp_abi_require(out, "out");

	if (!err && given)
		err = kvp_abi_import(&config, sizeof(config), given, "kvp_config");
	if (!err)
		err = open_backend(&config, &backend);
	return err ? err : kvp_pager_open_on(backend, &config, out);
}

/* It holds namespaces, so it goes before the cache. May sleep. */
static void close_client(struct kvp_pager *pager)
{
	struct kvp_client *client = pager->client;

	if (!client)
		return;
	pthread_mutex_unlock(&pager->lock);
	kvp_client_close(client);
	pthread_mutex_lock(&pager->lock);
	pager->client = NULL;
}

void kvp_pager_close(struct kvp_pager *pager)
{
	if (!pager || kvp_pager_enter(pager))
		return;
	kvp_cache_stop(pager);
	pager->closing = true;
	/* An archive, inner sequence or inner model comes after its owner, and goes with it. */
	while (!kvp_list_empty(&pager->sequences))
		kvp_seq_destroy(kvp_list_first(&pager->sequences, struct kvp_seq, link));
	close_client(pager);
	kvp_cache_destroy(pager);
	while (!kvp_list_empty(&pager->models))
		kvp_model_put(kvp_list_first(&pager->models, struct kvp_model, link));
	while (kvp_transfers_pending(pager))
		kvp_pager_sleep(pager);
	pthread_cond_signal(&pager->reclaimer_wanted);
	pthread_mutex_unlock(&pager->lock);
	if (pager->spills)
		pthread_join(pager->reclaimer, NULL);
	pager_destroy(pager);
}

/* The top tier's figures are the device's. */
static void add_device_stats(struct kvp_pager *pager, struct kvp_stats *stats)
{
	struct kvp_backend_counters counters;

	stats->device_budget_bytes = stats->budget_bytes;
	stats->device_bytes = stats->resident_bytes;
	stats->budget_bytes = pager->host->budget_bytes;
	stats->resident_bytes = kvp_ram_resident(pager);
	stats->frame_bytes = pager->host->pool.bytes;
	stats->host_tier_bytes = pager->host->stored_bytes;
	pager->backend->ops->count(pager->backend, &counters);
	stats->host_syncs = counters.host_syncs;
	stats->table_upload_bytes = counters.table_upload_bytes;
}

int kvp_pager_stats(struct kvp_pager *pager, struct kvp_stats *out)
{
	struct kvp_stats stats;
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	kvp_budget_note_peak(pager);
	stats = pager->stats;
	stats.kernel = pager->backend->kernel_name;
	stats.io_engine = "none";
	if (pager->swap) {
		stats.io_engine = kvp_io_name(pager->swap->io);
		stats.direct_io = pager->swap->direct;
		stats.swap_bytes = kvp_swap_used_bytes(pager);
		stats.swap_file_bytes = kvp_swap_file_bytes(pager);
	}
	stats.budget_bytes = pager->budget_bytes;
	stats.resident_bytes = kvp_budget_resident(pager);
	stats.frame_bytes = pager->pool.bytes;
	if (pager->host)
		add_device_stats(pager, &stats);
	stats.metadata_bytes = stats.resident_bytes - stats.frame_bytes;
	stats.pinned_bytes = pager->pinned_bytes;
	kvp_cache_add_stats(pager, &stats);
	if (pager->client)
		kvp_client_add_stats(pager->client, &stats);
	pthread_mutex_unlock(&pager->lock);
	return kvp_abi_export(out, &stats, sizeof(stats), "kvp_stats");
}
