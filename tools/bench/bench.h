/* bench.h - speed as a ratio to a peer, measured side by side. */
#ifndef KVP_TOOLS_BENCH_BENCH_H
#define KVP_TOOLS_BENCH_BENCH_H

#include <stdbool.h>
#include <stdint.h>

#include "pager/kvpager.h"
#include "tools/accel.h"

#define KVP_BURST_BYTES (UINT64_C(128) << 20)

struct kvp_bench_config {
	const char *kernel;
	const char *device; /* NULL: the CPU's rows */
	const char *disk_dir; /* NULL: no rows about the disk */
	const char *ggml_dir; /* NULL: no rows against ggml */
	const char *only; /* a part of the names of the rows to run; NULL: all */
	uint64_t working_set_bytes;
	uint32_t nr_rounds;
	bool may_stop_early; /* a slow row that has had enough rounds for its median */
};

struct kvp_bench_row {
	char name[64];
	const char *baseline;
	double target; /* 0: none */
	bool by_totals; /* for costs that come seldom, which a median would hide */
	uint64_t call_bytes; /* optional: to give the time of one call */
	double flops_per_byte; /* optional: to give TFLOP/s */
	char note[40]; /* optional: settings that were chosen by trial */
	const char *skipped; /* why it has no figures; NULL if it has */
	double ratio; /* above 1 is in our favour */
	double ours_gb_s;
	double baseline_gb_s;
};

#define KVP_BENCH_MAX_ROWS 160

struct kvp_bench {
	struct kvp_bench_config config;
	struct kvp_accel *gpu; /* with a device */
	struct kvp_bench_row rows[KVP_BENCH_MAX_ROWS];
	uint32_t nr_rows;
};

struct kvp_contender {
	/* One short burst. Says how many bytes it got through, and in what time. */
	int (*burst)(void *context, uint64_t *bytes, uint64_t *elapsed_ns);
	void *context;
};

/* The CPU time of all the process's threads, which other processes disturb less than the clock. */
uint64_t kvp_bench_cpu_ns(void);

/* For a pager whose RAM is never short of the working set. */
struct kvp_config kvp_bench_ample_config(const struct kvp_bench *bench, uint32_t nr_threads);

/* -EINTR after SIGINT or SIGTERM, once they are caught. */
int kvp_bench_check_interrupt(void);

bool kvp_bench_wants(const struct kvp_bench *bench, const struct kvp_bench_row *row);

/* Adds @row as skipped for @reason, unless that is NULL. Returns whether it did. */
bool kvp_bench_skip(struct kvp_bench *bench, struct kvp_bench_row row, const char *reason);

/* Whether to measure a row that needs the disk. Without one, a wanted row is skipped. */
bool kvp_bench_wants_disk(struct kvp_bench *bench, const struct kvp_bench_row *row);

#define KVP_BENCH_MAX_SETTINGS 16

/* The ways in which a contender can be set up. */
struct kvp_settings {
	void (*apply)(void *context, uint32_t index);
	void *context;
	uint32_t count;
};

/* Leaves @contender with the fastest of @settings. All have a trial, and the better ones more. */
int kvp_bench_choose(const struct kvp_bench *bench, struct kvp_contender contender,
		     struct kvp_settings settings);

/*
 * Alternates bursts of the two and adds @row with the median of the rounds'
 * ratios, which holds still while the machine's speed drifts, or with the
 * ratio of their total times.
 */
int kvp_bench_compare(struct kvp_bench *bench, struct kvp_bench_row row, struct kvp_contender ours,
		      struct kvp_contender baseline);

/* The groups of rows. Errors are left in kvp_last_error(). */
int kvp_bench_decode(struct kvp_bench *bench);
int kvp_bench_quantized(struct kvp_bench *bench);
int kvp_bench_blocks(struct kvp_bench *bench);
int kvp_bench_daemon(struct kvp_bench *bench);
int kvp_bench_scoring(struct kvp_bench *bench);
int kvp_bench_swap_transfers(struct kvp_bench *bench);
int kvp_bench_swap_latency(struct kvp_bench *bench);
int kvp_bench_recall(struct kvp_bench *bench);
int kvp_bench_store_transfers(struct kvp_bench *bench);
int kvp_bench_store_reopen(struct kvp_bench *bench);
int kvp_bench_scale(struct kvp_bench *bench);
int kvp_bench_device_attention(struct kvp_bench *bench);
int kvp_bench_device_transfers(struct kvp_bench *bench);

#endif
