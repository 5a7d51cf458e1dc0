/* bench.c - the bench command. */
#include "tools/bench/bench.h"

#include <errno.h>
#include <jansson.h>

#include "base/util.h"
#include "cli/options.h"
#include "cli/text.h"
#include "pager/kvpager.h"
#include "tools/commands.h"

#define DEFAULT_ROUNDS 25
#define CPU_WORKING_SET_BYTES (512 * MIB)
/* Twenty times an H100's L2 cache. */
#define GPU_WORKING_SET_BYTES GIB
#define EMULATED_WORKING_SET_BYTES MIB
#define EMULATED_WARNING "the device is emulated, so these figures mean nothing"

struct kvp_config kvp_bench_ample_config(const struct kvp_bench *bench, uint32_t nr_threads)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .nr_threads = nr_threads, .kernel = bench->config.kernel,
			 .ram_bytes = 2 * bench->config.working_set_bytes + GIB);

	return config;
}

static double call_us(const struct kvp_bench_row *row)
{
	return (double)row->call_bytes / row->ours_gb_s / 1e3;
}

static double tflop_s(const struct kvp_bench_row *row)
{
	return row->flops_per_byte * row->ours_gb_s / 1e3;
}

static void print_table(const struct kvp_bench *bench)
{
	if (bench->gpu)
		printf("device: %s%s\n", kvp_accel_name(bench->gpu),
		       kvp_accel_is_emulated(bench->gpu) ? "; " EMULATED_WARNING : "");
	printf("%-28s %6s  %-22s %6s %6s %6s\n", "work", "GB/s", "baseline", "GB/s", "ratio",
	       "target");
	for (const struct kvp_bench_row *row = bench->rows; row < bench->rows + bench->nr_rows;
	     row++) {
		if (row->skipped) {
			printf("%-28s skipped: %s\n", row->name, row->skipped);
			continue;
		}
		printf("%-28s %6.2f  %-22s %6.2f %6.2f", row->name, row->ours_gb_s, row->baseline,
		       row->baseline_gb_s, row->ratio);
		if (row->target)
			printf(" %6.2f%s", row->target, row->ratio < row->target ? "  short" : "");
		if (row->call_bytes)
			printf("%*s  %.1f us a call", row->target ? 0 : 7, "", call_us(row));
		if (row->flops_per_byte != 0)
			printf(", %.1f TFLOP/s", tflop_s(row));
		if (*row->note)
			printf("%*s  %s", row->target || row->call_bytes ? 0 : 7, "", row->note);
		putchar('\n');
	}
}

/* Null for 0. */
static json_t *optional(double value)
{
	return value != 0 ? json_real(value) : json_null();
}

static json_t *row_json(const struct kvp_bench_row *row)
{
	return json_pack("{s:s, s:s, s:o, s:o, s:o, s:o, s:o, s:o, s:s?, s:s?}", "name", row->name,
			 "baseline", row->baseline, "ratio", optional(row->ratio), "target",
			 optional(row->target), "gb_per_s", optional(row->ours_gb_s),
			 "baseline_gb_per_s", optional(row->baseline_gb_s), "us_per_call",
			 optional(row->call_bytes ? call_us(row) : 0), "tflop_per_s",
			 optional(tflop_s(row)), "note", *row->note ? row->note : NULL, "skipped",
			 row->skipped);
}

static bool print_json(const struct kvp_bench *bench)
{
	json_t *rows = json_array();
	json_t *report =
		json_pack("{s:o, s:b, s:o}", "device",
			  kvp_text_json(bench->gpu ? kvp_accel_name(bench->gpu) : NULL), "emulated",
			  bench->gpu && kvp_accel_is_emulated(bench->gpu), "rows", rows);
	int failed = !report;

	for (uint32_t i = 0; !failed && i < bench->nr_rows; i++)
		failed = json_array_append_new(rows, row_json(&bench->rows[i]));
	if (!failed)
		failed = json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(4));
	json_decref(report);
	return !failed && putchar('\n') != EOF;
}

static int run_on_cpu(struct kvp_bench *bench)
{
	static int (*const groups[])(struct kvp_bench *) = {
		kvp_bench_decode,	kvp_bench_blocks,	  kvp_bench_quantized,
		kvp_bench_scoring,	kvp_bench_swap_transfers, kvp_bench_swap_latency,
		kvp_bench_recall,	kvp_bench_daemon,	  kvp_bench_store_transfers,
		kvp_bench_store_reopen, kvp_bench_scale,
	};
	int err = 0;

	if (!bench->config.working_set_bytes)
		bench->config.working_set_bytes = CPU_WORKING_SET_BYTES;
	for (size_t i = 0; !err && i < ARRAY_SIZE(groups); i++)
		err = groups[i](bench);
	return err;
}

static int run_on_device(struct kvp_bench *bench)
{
	int err = kvp_accel_open(bench->config.device, &bench->gpu);
	bool emulated = !err && kvp_accel_is_emulated(bench->gpu);

	if (emulated)
		kvp_complain("bench", EMULATED_WARNING);
	if (!bench->config.working_set_bytes)
		bench->config.working_set_bytes =
			emulated ? EMULATED_WORKING_SET_BYTES : GPU_WORKING_SET_BYTES;
	if (!err)
		err = kvp_bench_device_attention(bench);
	return err ? err : kvp_bench_device_transfers(bench);
}

static int conclude(const struct kvp_bench *bench, int err, bool json)
{
	if (err == -EINVAL)
		return kvp_usage_error("bench", "%s", kvp_last_error());
	if (err) {
		kvp_complain("bench", kvp_last_error());
		return KVP_EXIT_FAILURE;
	}
	if (!bench->nr_rows && bench->gpu)
		return kvp_usage_error("bench", "no row matches --only; names begin with decode, "
						"quantized, host, prefill, steps or transfer");
	if (!bench->nr_rows)
		return kvp_usage_error(
			"bench", "no row matches --only; names begin with decode, prefill, "
				 "RAM, quantized, steps, swap, recall, daemon, store or scale");
	if (json)
		return print_json(bench) ? KVP_EXIT_OK : KVP_EXIT_FAILURE;
	print_table(bench);
	return KVP_EXIT_OK;
}

int kvp_bench_main(int argc, char **argv)
{
	struct kvp_bench bench = { .nr_rows = 0 };
	struct kvp_bench_config *config = &bench.config;
	bool json = false;
	const struct kvp_option options[] = {
		{ "only", "TEXT", "run the rows whose name has this at the start of a word",
		  .string = &config->only },
		{ "device", "NAME", "measure a GPU instead of the CPU: cuda or cuda:N",
		  .string = &config->device },
		{ "disk", "DIR",
		  "also measure swap, recall and a temporary store, on this folder's disk",
		  .string = &config->disk_dir },
		{ "ggml", "DIR", "also race the libggml-cpu.so in this folder",
		  .string = &config->ggml_dir },
		{ "kernel", "NAME", "attention kernel: auto, scalar or avx2",
		  .string = &config->kernel },
		{ "rounds", "N", "bursts of each contender (default 25; from 11 for a slow row)",
		  .count = &config->nr_rounds, .min = 1, .max = 10000 },
		{ "working-set", "SIZE",
		  "KV to rotate through, far above any cache (default 512M; 1G on a GPU)",
		  .size = &config->working_set_bytes, .min = MIB, .max = 1024 * GIB },
		{ "json", NULL, "print one JSON object", .flag = &json },
	};
	const struct kvp_command command = { "bench", "Measure speed side by side with a baseline.",
					     options, ARRAY_SIZE(options), NULL };
	int status;

	if (!kvp_options_parse(&command, argc, argv, &status))
		return status;
	config->may_stop_early = !config->nr_rounds;
	if (!config->nr_rounds)
		config->nr_rounds = DEFAULT_ROUNDS;
	if (config->device && (config->kernel || config->disk_dir || config->ggml_dir))
		return kvp_usage_error(
			"bench",
			"--kernel, --disk and --ggml are for the CPU's rows, not for --device");
	status =
		conclude(&bench, config->device ? run_on_device(&bench) : run_on_cpu(&bench), json);
	kvp_accel_close(bench.gpu);
	return status;
}
