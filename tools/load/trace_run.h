/* trace_run.h - kvpager load --trace: a trace's requests, with payloads, through the tiers. */
#ifndef KVP_TOOLS_LOAD_TRACE_RUN_H
#define KVP_TOOLS_LOAD_TRACE_RUN_H

#include <stdio.h>

#include "pager/kvpager.h"
#include "tools/load/histogram.h"
#include "tools/load/progress.h"
#include "tools/replay/simulate.h"

struct kvp_trace_config {
	const char *path;
	uint32_t block_tokens; /* 0: what fits the trace */
	uint64_t block_bytes;
	uint32_t max_requests; /* 0: all */
	double seconds; /* 0: no limit */
	uint64_t seed;
	uint32_t nr_threads;
	bool wrong_byte;

	/* The pager; zero and NULL are its own defaults. */
	const char *daemon; /* has the tiers, so that none of the rest apply */
	uint64_t ram_bytes;
	const char *disk_dir;
	uint64_t disk_bytes;
	const char *io_engine;
	const char *replacement;
	bool warm;

	bool json;
	bool quiet;
};

/* A capacity, and what replay hits with it on the requests that ran. */
struct kvp_trace_yardstick {
	uint64_t capacity_blocks;
	struct kvp_replay_counts counts;
};

struct kvp_trace_run {
	const struct kvp_trace_config *config;
	const struct kvp_trace *trace;
	struct kvp_pager *pager;
	struct kvp_namespace *space;
	struct kvp_progress progress;
	uint64_t payload_seed;
	uint64_t started_ns;

	/* Any client may change these. */
	_Atomic uint64_t next_request;
	_Atomic bool stopping;
	_Atomic uint64_t requests, blocks, hit_blocks, put_blocks, declined_blocks;
	_Atomic uint64_t verified, mismatches;
	struct kvp_histogram fetch_ns; /* a request's probe and gets */
	struct kvp_histogram put_ns;

	/* Sums over the first client's samples of RAM. */
	uint64_t nr_samples, sampled_blocks, sampled_idle_bytes;

	/* The outcome. */
	struct kvp_first_error failure;
	bool started;
	bool interrupted;
	uint64_t serving_ns, flush_ns;
	uint64_t ram_blocks; /* the most that RAM held or, if it never filled, would hold */
	uint64_t store_blocks; /* the same for the store */
	uint64_t unwritten_blocks; /* the mean number in RAM that were waiting for the store */
	uint64_t cached_blocks; /* in any tier, at the end */
	struct kvp_stats stats; /* after the flush */
	struct kvp_trace_yardstick usable; /* what the tiers can hold */
	struct kvp_trace_yardstick nominal; /* the larger budget over the block size */
};

int kvp_trace_load_main(int argc, char **argv);

/* @run has its config and trace, and is otherwise zero. */
void kvp_trace_run(struct kvp_trace_run *run);

/* Why it failed, or NULL. */
const char *kvp_trace_run_failure(const struct kvp_trace_run *run);
void kvp_trace_report_print(const struct kvp_trace_run *run, FILE *out);
int kvp_trace_report_print_json(const struct kvp_trace_run *run, FILE *out);

#endif
