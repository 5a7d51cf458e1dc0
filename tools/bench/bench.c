/* bench.c - the bench command. */
#include "tools/bench/bench.h"

#include <errno.h>
#include <jansson.h>

#include "base/util.h"
#include "pager/kvpager.h"
#include "tools/commands.h"
#include "tools/options.h"
#include "tools/text.h"

struct kvp_config kvp_bench_ample_config(const struct kvp_bench *bench, uint32_t nr_threads)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .nr_threads = nr_threads, .kernel = bench->config.kernel,
			 .ram_bytes = 2 * bench->config.working_set_bytes + GIB);

	return config;
}

static void print_table(const struct kvp_bench *bench)
{
	printf("%-28s %6s  %-22s %6s %6s %6s\n", "work", "GB/s", "baseline", "GB/s", "ratio",
	       "target");
	for (const struct kvp_bench_row *row = bench->rows; row < bench->rows + bench->nr_rows;
	     row++) {
		printf("%-28s %6.1f  %-22s %6.1f %6.2f", row->name, row->ours_gb_s, row->baseline,
		       row->baseline_gb_s, row->ratio);
		if (row->target)
			printf(" %6.2f%s", row->target, row->ratio < row->target ? "  short" : "");
		putchar('\n');
	}
}

static bool print_json(const struct kvp_bench *bench)
{
	json_t *rows = json_array(), *report = json_pack("{s:o}", "rows", rows);
	int failed = !report;

	for (uint32_t i = 0; !failed && i < bench->nr_rows; i++) {
		const struct kvp_bench_row *row = &bench->rows[i];

		failed = json_array_append_new(
			rows, json_pack("{s:s, s:s, s:f, s:o?, s:f, s:f}", "name", row->name,
					"baseline", row->baseline, "ratio", row->ratio, "target",
					row->target ? json_real(row->target) : NULL, "gb_per_s",
					row->ours_gb_s, "baseline_gb_per_s", row->baseline_gb_s));
	}
	if (!failed)
		failed = json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(4));
	json_decref(report);
	return !failed && putchar('\n') != EOF;
}

int kvp_bench_main(int argc, char **argv)
{
	struct kvp_bench bench = { .config = { .working_set_bytes = 512 * MIB, .nr_rounds = 25 } };
	struct kvp_bench_config *config = &bench.config;
	bool json = false;
	const struct kvp_option options[] = {
		{ "only", "TEXT", "run the rows whose name contains this",
		  .string = &config->only },
		{ "disk", "DIR", "also measure streaming from this folder's disk",
		  .string = &config->disk_dir },
		{ "ggml", "DIR", "also race the libggml-cpu.so in this folder",
		  .string = &config->ggml_dir },
		{ "kernel", "NAME", "attention kernel: auto, scalar or avx2",
		  .string = &config->kernel },
		{ "rounds", "N", "bursts of each contender", .count = &config->nr_rounds, .min = 1,
		  .max = 10000 },
		{ "working-set", "SIZE", "KV to rotate through; keep it far above the CPU's caches",
		  .size = &config->working_set_bytes, .min = MIB, .max = 1024 * GIB },
		{ "json", NULL, "print one JSON object", .flag = &json },
	};
	const struct kvp_command command = { "bench", "Measure speed side by side with a baseline.",
					     options, ARRAY_SIZE(options), NULL };
	int status, err;

	if (!kvp_options_parse(&command, argc, argv, &status))
		return status;
	err = kvp_bench_decode(&bench);
	if (!err)
		err = kvp_bench_quantized(&bench);
	if (!err)
		err = kvp_bench_scoring(&bench);
	if (!err)
		err = kvp_bench_streaming(&bench);
	if (err == -EINVAL)
		return kvp_usage_error("bench", "%s", kvp_last_error());
	if (err) {
		kvp_complain("bench", kvp_last_error());
		return KVP_EXIT_FAILURE;
	}
	if (!bench.nr_rows)
		return kvp_usage_error("bench",
				       "no row matches --only; names look like \"decode f16 "
				       "4k, 1 thread\" or \"steps exact\"; \"quantized int4 4k / "
				       "ggml\" needs --ggml, and \"exact streaming\" needs --disk");
	if (json)
		return print_json(&bench) ? KVP_EXIT_OK : KVP_EXIT_FAILURE;
	print_table(&bench);
	return KVP_EXIT_OK;
}
