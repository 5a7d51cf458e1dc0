/* bench.h - speed as a ratio to a peer, measured side by side. */
#ifndef KVP_TOOLS_BENCH_BENCH_H
#define KVP_TOOLS_BENCH_BENCH_H

#include <stdbool.h>
#include <stdint.h>

struct kvp_bench_config {
	const char *kernel;
	const char *disk_dir; /* NULL: no rows about the disk */
	const char *only; /* a part of the names of the rows to run; NULL: all */
	uint64_t working_set_bytes;
	uint32_t nr_rounds;
};

struct kvp_bench_row {
	char name[64];
	const char *baseline;
	double target; /* 0: none */
	double ratio; /* above 1 is in our favour */
	double ours_gb_s;
	double baseline_gb_s;
};

#define KVP_BENCH_MAX_ROWS 32

struct kvp_bench {
	struct kvp_bench_config config;
	struct kvp_bench_row rows[KVP_BENCH_MAX_ROWS];
	uint32_t nr_rows;
};

struct kvp_contender {
	/* One short burst. Says how many bytes it got through, and in what time. */
	int (*burst)(void *context, uint64_t *bytes, uint64_t *elapsed_ns);
	void *context;
};

bool kvp_bench_wants(const struct kvp_bench *bench, const struct kvp_bench_row *row);

/*
 * Alternates bursts of the two and adds @row with the median of the rounds'
 * ratios, which holds still while the machine's speed drifts.
 */
int kvp_bench_compare(struct kvp_bench *bench, struct kvp_bench_row row, struct kvp_contender ours,
		      struct kvp_contender baseline);

/* The groups of rows. Errors are left in kvp_last_error(). */
int kvp_bench_decode(struct kvp_bench *bench);
int kvp_bench_streaming(struct kvp_bench *bench);

#endif
