/* compare.c - time two contenders in alternating bursts. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/load/interrupt.h"

#define MAX_TRIALS 3
#define ENOUGH_ROUNDS 11
#define SLOW_ROW_NS UINT64_C(5000000000)

uint64_t kvp_bench_cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
	return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int kvp_bench_check_interrupt(void)
{
	return kvp_interrupts_seen() ? kvp_fail(-EINTR, "interrupted") : 0;
}

/* Not from the middle of a word, or "store" would also pick "swap restore". */
bool kvp_bench_wants(const struct kvp_bench *bench, const struct kvp_bench_row *row)
{
	const char *only = bench->config.only ? bench->config.only : "";

	for (const char *at = row->name; (at = strstr(at, only)); at++)
		if (at == row->name || !isalpha((unsigned char)at[-1]) ||
		    !isalpha((unsigned char)*at))
			return true;
	return false;
}

bool kvp_bench_skip(struct kvp_bench *bench, struct kvp_bench_row row, const char *reason)
{
	row.skipped = reason;
	row.call_bytes = 0;
	if (reason)
		bench->rows[bench->nr_rows++] = row;
	return reason;
}

bool kvp_bench_wants_disk(struct kvp_bench *bench, const struct kvp_bench_row *row)
{
	return kvp_bench_wants(bench, row) &&
	       !kvp_bench_skip(bench, *row, bench->config.disk_dir ? NULL : "it needs --disk");
}

static int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

static double median(double *values, uint32_t count)
{
	qsort(values, count, sizeof(*values), by_value);
	return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* The speed over all the bursts, which are of one size. */
static double overall(double *speeds, uint32_t count)
{
	double time = 0;

	for (uint32_t i = 0; i < count; i++)
		time += 1 / speeds[i];
	return count / time;
}

static int measure(struct kvp_contender contender, double *gb_s)
{
	uint64_t bytes, elapsed_ns;
	int err = contender.burst(contender.context, &bytes, &elapsed_ns);

	if (!err)
		*gb_s = (double)bytes / (double)elapsed_ns;
	return err;
}

struct candidate {
	double summed_gb_s;
	uint32_t setting;
};

static int fastest_first(const void *a, const void *b)
{
	return by_value(&((const struct candidate *)b)->summed_gb_s,
			&((const struct candidate *)a)->summed_gb_s);
}

int kvp_bench_choose(const struct kvp_bench *bench, struct kvp_contender contender,
		     struct kvp_settings settings)
{
	struct candidate candidates[KVP_BENCH_MAX_SETTINGS] = { 0 };
	uint32_t nr_left = settings.count;

	for (uint32_t i = 0; i < nr_left; i++)
		candidates[i].setting = i;
	for (uint32_t trial = 0; trial < kvp_min(bench->config.nr_rounds, MAX_TRIALS); trial++) {
		for (uint32_t i = 0; i < nr_left; i++) {
			double gb_s;
			int err;

			settings.apply(settings.context, candidates[i].setting);
			err = measure(contender, &gb_s);
			if (err)
				return err;
			candidates[i].summed_gb_s += gb_s;
		}
		qsort(candidates, nr_left, sizeof(*candidates), fastest_first);
		nr_left = kvp_min(nr_left, nr_left / 2 + 1);
	}
	settings.apply(settings.context, candidates[0].setting);
	return 0;
}

/* A slow row has long bursts, each of which is a good average already. Totals need every round. */
static bool has_had_enough(const struct kvp_bench *bench, const struct kvp_bench_row *row,
			   uint32_t nr_rounds, uint64_t start_ns)
{
	return bench->config.may_stop_early && !row->by_totals && nr_rounds >= ENOUGH_ROUNDS &&
	       kvp_now_ns() - start_ns > SLOW_ROW_NS;
}

int kvp_bench_compare(struct kvp_bench *bench, struct kvp_bench_row row, struct kvp_contender ours,
		      struct kvp_contender baseline)
{
	const struct kvp_contender contenders[2] = { ours, baseline };
	uint32_t nr_rounds = bench->config.nr_rounds;
	double *samples = calloc(nr_rounds, 3 * sizeof(*samples));
	uint64_t start_ns = kvp_now_ns();
	double *speeds[2], *ratios;
	int err = 0;

	if (!samples)
		return kvp_fail(-ENOMEM, "out of memory for %u rounds", nr_rounds);
	speeds[0] = samples;
	speeds[1] = speeds[0] + nr_rounds;
	ratios = speeds[1] + nr_rounds;
	fprintf(stderr, "measuring %s\n", row.name);
	/* The first round is run twice, to warm up. Who goes first alternates. */
	for (uint32_t turn = 0; !err && turn < 2 * (nr_rounds + 1); turn++) {
		uint32_t round = turn < 2 ? 0 : turn / 2 - 1, who = (turn + round) % 2;

		err = measure(contenders[who], &speeds[who][round]);
		if (turn % 2 && has_had_enough(bench, &row, round + 1, start_ns))
			nr_rounds = round + 1;
	}
	if (!err) {
		for (uint32_t round = 0; round < nr_rounds; round++)
			ratios[round] = speeds[0][round] / speeds[1][round];
		row.ours_gb_s = (row.by_totals ? overall : median)(speeds[0], nr_rounds);
		row.baseline_gb_s = (row.by_totals ? overall : median)(speeds[1], nr_rounds);
		row.ratio = row.by_totals ? row.ours_gb_s / row.baseline_gb_s :
					    median(ratios, nr_rounds);
		bench->rows[bench->nr_rows++] = row;
	}
	free(samples);
	return err;
}
