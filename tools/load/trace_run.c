/* trace_run.c - set up the tiers for a trace, run its clients, and compare with replay. */
#include "tools/load/trace_run.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/random.h"
#include "base/util.h"
#include "blockstore/file.h"
#include "blockstore/store/store.h"
#include "tools/load/config.h"
#include "tools/load/interrupt.h"
#include "tools/load/trace_client.h"
#include "tools/process.h"

/* Often enough to see the fullest that RAM gets, and seldom enough to cost nothing. */
#define SAMPLE_REQUESTS 8

/* Ids mean nothing outside their trace, so the namespace covers it, and all else in a payload. */
static int open_namespace(struct kvp_trace_run *run)
{
	static const char name[] = "kvpager load --trace";
	const struct kvp_trace_config *config = run->config;
	const uint64_t layout[] = { config->block_bytes, config->seed, config->wrong_byte };
	const struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { name, sizeof(name) },
			 .layout = { layout, sizeof(layout) },
			 .salt = { run->trace->blocks,
				   run->trace->nr_blocks * sizeof(*run->trace->blocks) });

	return kvp_namespace_open(run->pager, &desc, &run->space);
}

static int open_tiers(struct kvp_trace_run *run, const char *dir)
{
	const struct kvp_trace_config *config = run->config;
	const struct kvp_config pager_config = KVP_INIT(
		kvp_config, .nr_threads = 1, .ram_bytes = config->ram_bytes, .disk_dir = dir,
		.disk_bytes = config->disk_bytes, .store_bytes = config->disk_bytes,
		.io_engine = config->io_engine, .replacement = config->replacement,
		.daemon = config->daemon,
		.daemon_password = config->daemon ? getenv(KVP_LOAD_PASSWORD_VARIABLE) : NULL,
		.log = kvp_progress_log, .log_context = &run->progress);
	pid_t listener;
	/* A pager would go on without it, and only miss. */
	int err = config->daemon ? kvp_socket_listener(config->daemon, &listener) : 0;

	if (!err)
		err = kvp_pager_open(&pager_config, &run->pager);
	return err ? err : open_namespace(run);
}

/*
 * A cold run has a store of its own, so that it neither hits nor evicts what is in the
 * folder's. That store loses its name as soon as it is open, and so goes with the process.
 */
static int open_cold_tiers(struct kvp_trace_run *run, const char *parent)
{
	char dir[PATH_MAX], file[PATH_MAX + sizeof(KVP_STORE_FILE)];
	/* Creates the folder, or says what is wrong with it, as the pager would. */
	int fd, err = kvp_file_open_private(parent, &fd);

	if (err)
		return err;
	close(fd);
	snprintf(dir, sizeof(dir), "%s/load-XXXXXX", parent);
	if (!mkdtemp(dir)) {
		err = -errno;
		return kvp_fail(err, "cannot make a folder in %s: %s", parent, kvp_strerror(err));
	}
	err = open_tiers(run, dir);
	snprintf(file, sizeof(file), "%s/" KVP_STORE_FILE, dir);
	unlink(file);
	rmdir(dir);
	return err;
}

static int sample(struct kvp_trace_run *run)
{
	char status[160];
	int err;

	run->stats.size = sizeof(run->stats);
	err = kvp_pager_stats(run->pager, &run->stats);
	run->ram_blocks = kvp_max(run->ram_blocks, run->stats.cache_blocks);
	run->store_blocks = kvp_max(run->store_blocks, run->stats.store_blocks);
	run->nr_samples++;
	run->sampled_blocks += run->stats.cache_blocks;
	run->sampled_idle_bytes += run->stats.cache_bytes;
	snprintf(status, sizeof(status),
		 "%" PRIu64 " of %" PRIu64 " requests, %.1f%% hit, %" PRIu64 " blocks verified",
		 run->requests, run->trace->nr_requests,
		 100.0 * (double)run->hit_blocks / (double)kvp_max(run->blocks, 1), run->verified);
	kvp_progress_show(&run->progress, status, false);
	return err;
}

/* Every request that is taken is served, so those that ran are the trace's first. */
static const struct kvp_trace_request *take_request(struct kvp_trace_run *run)
{
	const struct kvp_trace_config *config = run->config;
	uint64_t index;

	if (run->stopping || kvp_interrupts_seen() ||
	    (config->seconds && run->requests &&
	     (double)(kvp_now_ns() - run->started_ns) > config->seconds * 1e9))
		return NULL;
	index = run->next_request++;
	if (index >= run->trace->nr_requests ||
	    (config->max_requests && index >= config->max_requests))
		return NULL;
	return &run->trace->requests[index];
}

static void serve_all(struct kvp_trace_client *client, bool samples)
{
	const struct kvp_trace_request *request;
	struct kvp_trace_run *run = client->run;
	int err = 0;

	for (uint64_t i = 0; !err && (request = take_request(run)); i++) {
		err = kvp_trace_client_serve(client, request);
		if (!err && samples && i % SAMPLE_REQUESTS == 0)
			err = sample(run);
	}
	kvp_first_error_note(&client->failure, err);
	run->stopping = true;
}

static void *client_main(void *client)
{
	serve_all(client, false);
	return NULL;
}

/* This thread is the first client. */
static int run_clients(struct kvp_trace_run *run, struct kvp_trace_client *clients)
{
	uint32_t nr_running = 1;
	int err = 0;

	run->started = true;
	run->started_ns = run->progress.shown_ns = kvp_now_ns();
	while (!err && nr_running < run->config->nr_threads) {
		struct kvp_trace_client *client = &clients[nr_running];

		err = kvp_thread_start(&client->thread, "kvp-client", client_main, client);
		nr_running += !err;
	}
	if (err)
		run->stopping = true;
	serve_all(clients, true);
	for (uint32_t i = 0; i < nr_running; i++) {
		if (i)
			pthread_join(clients[i].thread, NULL);
		if (!err)
			err = kvp_first_error_raise(&clients[i].failure);
	}
	run->serving_ns = kvp_now_ns() - run->started_ns;
	run->interrupted = kvp_interrupts_seen();
	return err;
}

static int flush(struct kvp_trace_run *run)
{
	uint64_t started_ns = kvp_now_ns();
	int err = run->config->disk_dir || run->config->daemon ? kvp_pager_flush(run->pager) : 0;

	run->flush_ns = kvp_now_ns() - started_ns;
	return err;
}

static void find_capacities(struct kvp_trace_run *run)
{
	const struct kvp_stats *stats = &run->stats;
	uint64_t block_bytes = run->config->block_bytes;
	/* After the flush, all that is in RAM is idle. */
	uint64_t entry_bytes =
		kvp_max(stats->cache_bytes / kvp_max(stats->cache_blocks, 1), block_bytes);

	if (!stats->blocks_evicted && !run->declined_blocks)
		run->ram_blocks +=
			kvp_excess(stats->budget_bytes, stats->resident_bytes) / entry_bytes;
	/* Padding, or too little RAM for its index, may fill a store sooner than its size does. */
	if (!stats->store_evictions || run->config->warm)
		run->store_blocks = stats->store_capacity_bytes / block_bytes;
	if (run->config->disk_dir)
		run->unwritten_blocks =
			kvp_excess(run->sampled_blocks, run->sampled_idle_bytes / entry_bytes) /
			run->nr_samples;
	/* The store has a copy of the rest of RAM, so the two do not add up. */
	run->usable.capacity_blocks =
		kvp_max(run->ram_blocks, run->store_blocks + run->unwritten_blocks);
	run->nominal.capacity_blocks =
		kvp_max(stats->budget_bytes, stats->store_size_bytes) / block_bytes;
}

static int replay(const struct kvp_trace_run *run, struct kvp_trace_yardstick *yardstick)
{
	struct kvp_trace served = *run->trace;
	enum kvp_replacement replacement;
	int err = kvp_replacement_parse(run->config->replacement, &replacement);

	served.nr_requests = run->requests;
	return err ? err :
		     kvp_replay_trace(&served, yardstick->capacity_blocks, replacement,
				      &yardstick->counts);
}

/* What the pager accepted is checked even after a failure. */
static void load(struct kvp_trace_run *run, struct kvp_trace_client *clients)
{
	struct kvp_first_error *failure = &run->failure;

	kvp_first_error_note(failure, run_clients(run, clients));
	kvp_first_error_note(failure, flush(run));
	kvp_first_error_note(failure, sample(run));
	if (kvp_interrupts_seen() < 2)
		kvp_first_error_note(failure, kvp_trace_client_audit(clients));
	if (run->config->daemon)
		return;
	find_capacities(run);
	kvp_first_error_note(failure, replay(run, &run->usable));
	kvp_first_error_note(failure, replay(run, &run->nominal));
}

void kvp_trace_run(struct kvp_trace_run *run)
{
	const struct kvp_trace_config *config = run->config;
	struct kvp_trace_client *clients = calloc(config->nr_threads, sizeof(*clients));
	int err = clients ? 0 : kvp_fail(-ENOMEM, "no memory for the load's clients");

	kvp_progress_init(&run->progress, config->quiet);
	run->payload_seed = kvp_mix64(config->seed);
	for (uint32_t i = 0; !err && i < config->nr_threads; i++)
		err = kvp_trace_client_init(&clients[i], run);
	if (!err && config->disk_dir && !config->warm)
		err = open_cold_tiers(run, config->disk_dir);
	else if (!err)
		err = open_tiers(run, config->disk_dir);
	kvp_first_error_note(&run->failure, err);
	if (!err)
		load(run, clients);
	for (uint32_t i = 0; clients && i < config->nr_threads; i++)
		kvp_trace_client_destroy(&clients[i]);
	free(clients);
	kvp_namespace_close(run->space);
	kvp_pager_close(run->pager);
	kvp_progress_destroy(&run->progress);
}
