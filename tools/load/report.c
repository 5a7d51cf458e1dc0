/* report.c - the results of a run, for people. */
#include "tools/load/report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/exit.h"
#include "cli/text.h"

#define SIZE(bytes) kvp_size_format(bytes).text

const char *kvp_report_judge(const struct kvp_verdicts *verdicts, const char *error,
			     const struct kvp_stats *final)
{
	if (kvp_verdicts_failed(verdicts))
		return "the pager gave wrong results";
	if (error)
		return error;
	if (final->resident_peak_bytes > final->budget_bytes)
		return "the pager exceeded its RAM budget";
	if (final->device_peak_bytes > final->device_budget_bytes)
		return "the pager exceeded its device budget";
	if (!kvp_verdicts_made(verdicts))
		return "nothing was verified";
	return NULL;
}

const char *kvp_report_failure(const struct kvp_load_run *run)
{
	return kvp_report_judge(&run->verdicts, run->failure.err ? run->failure.message : NULL,
				&run->final);
}

int kvp_report_conclude(const char *failure, const char *error)
{
	/* The cause goes last, where a terminal shows it. */
	fflush(stdout);
	if (!failure)
		return KVP_EXIT_OK;
	if (error && error != failure)
		kvp_complain("load", error);
	kvp_complain("load", failure);
	return KVP_EXIT_FAILURE;
}

void kvp_report_print_hint(const struct kvp_load_config *config, int err)
{
	const struct kvp_geometry *geometry = &config->geometry;
	double prompt_bytes = (double)kvp_geometry_token_bytes(geometry) * geometry->nr_layers *
			      config->context * config->nr_sequences;
	const char *remedy;

	if (err == -ENOSPC)
		remedy = "raise --disk-size or --ram, free space on the disk";
	else if (err == -ENOMEM && config->device && config->disk_dir)
		remedy = "raise --device-mem or --ram, which also hold the tables of pages on disk";
	else if (err == -ENOMEM && config->device)
		remedy = "add --disk DIR, choose a --policy that keeps less, raise --device-mem or "
			 "--ram";
	else if (err == -ENOMEM && config->disk_dir)
		remedy = "raise --ram, which also holds the tables of pages on disk";
	else if (err == -ENOMEM)
		remedy = "add --disk DIR, choose a --policy that keeps less, raise --ram";
	else
		return;
	fprintf(stderr, "kvpager load: hint: the prompts alone take %s; %s, or lower %s--context\n",
		kvp_size_format((uint64_t)fmin(prompt_bytes, 0x1p63)).text, remedy,
		config->nr_sequences > 1 ? "--sequences or " : "");
}

bool kvp_report_is_bad_input(int err)
{
	static const int causes[] = { EINVAL, ENOENT, ENOTDIR, EEXIST,	    EACCES,
				      EPERM,  EROFS,  ELOOP,   ENAMETOOLONG };

	for (size_t i = 0; i < ARRAY_SIZE(causes); i++)
		if (err == -causes[i])
			return true;
	return false;
}

double kvp_report_tokens_per_second(const struct kvp_load_run *run)
{
	return kvp_report_ratio(run->counts.tokens_decoded, run->serving_ns) * 1e9;
}

double kvp_report_fill_bytes_per_second(const struct kvp_load_run *run)
{
	const struct kvp_geometry *geometry = &run->config->geometry;
	uint64_t token_bytes = kvp_geometry_token_bytes(geometry) * geometry->nr_layers;

	return kvp_report_ratio(run->tokens_filled * token_bytes, run->phase_ns[KVP_PHASE_FILL]) *
	       1e9;
}

double kvp_report_compression(const struct kvp_load_run *run)
{
	return kvp_report_ratio(run->counts.dense_16bit_bytes, run->counts.footprint_bytes);
}

struct kvp_recall_rates kvp_report_recall_rates(const struct kvp_stats *stats)
{
	return (struct kvp_recall_rates){
		.skipped_mass =
			kvp_report_ratio(stats->recall_skipped_ppm, stats->recall_rows) / 1e6,
		.refaults_per_token =
			kvp_report_ratio(stats->pages_refaulted, stats->recall_tokens),
		.refault_bytes_per_token =
			kvp_report_ratio(stats->refault_bytes, stats->recall_tokens),
	};
}

uint64_t kvp_report_peak_rss_bytes(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	struct rusage usage;
	uint64_t kib = 0;
	char line[256];

	while (status && fgets(line, sizeof(line), status))
		if (!strncmp(line, "VmHWM:", strlen("VmHWM:")))
			kib = strtoull(line + strlen("VmHWM:"), NULL, 10);
	if (status)
		fclose(status);
	/* Second choice, since it survives exec() and so may be the parent's. */
	if (!kib && !getrusage(RUSAGE_SELF, &usage))
		kib = usage.ru_maxrss;
	return kib * KIB;
}

void kvp_report_print_pager(const struct kvp_load_config *config, const struct kvp_stats *final,
			    FILE *out)
{
	fprintf(out, "model        %s: %s\n", config->geometry.name,
		kvp_geometry_describe(&config->geometry).text);
	fputs("pager        policy ", out);
	kvp_text_print(out, config->policy);
	fprintf(out, ", kernel %s, I/O engine %s%s\n", final->kernel, final->io_engine,
		final->direct_io ? " (direct)" : "");
}

static void print_setup(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_load_config *config = run->config;

	kvp_report_print_pager(config, &run->final, out);
	fprintf(out, "engine       threads %u, workers %u, batch %u, seed %" PRIu64 "\n",
		config->nr_threads, config->nr_workers, config->batch, config->seed);
	fprintf(out,
		"traffic      sequences %" PRIu64 " (%" PRIu64 " finished), turns %" PRIu64
		", forks %" PRIu64 ", truncations %" PRIu64 "\n\n",
		run->counts.sequences_started, run->counts.sequences_finished, run->counts.turns,
		run->counts.forks, run->counts.truncations);
}

void kvp_report_print_latency(const char *label, const struct kvp_histogram *histogram, FILE *out)
{
	static const double percents[] = { 50, 90, 99 };

	if (!histogram->count)
		return;
	fprintf(out, "%-13s", label);
	for (size_t i = 0; i < ARRAY_SIZE(percents); i++)
		fprintf(out, "p%g %.2f ms, ", percents[i],
			(double)kvp_histogram_percentile(histogram, percents[i]) / 1e6);
	fprintf(out, "max %.2f ms\n", (double)histogram->max / 1e6);
}

static void print_speed(const struct kvp_load_run *run, FILE *out)
{
	fprintf(out, "fill         %" PRIu64 " tokens in %.2f s, %s/s\n", run->tokens_filled,
		(double)run->phase_ns[KVP_PHASE_FILL] / 1e9,
		SIZE((uint64_t)kvp_report_fill_bytes_per_second(run)));
	fprintf(out, "decode       %" PRIu64 " tokens in %.2f s of serving, %.1f tokens/s\n",
		run->counts.tokens_decoded, (double)run->serving_ns / 1e9,
		kvp_report_tokens_per_second(run));
	kvp_report_print_latency("step", &run->step_ns, out);
	kvp_report_print_latency("first token", &run->first_token_ns, out);
	fputc('\n', out);
}

static void print_disk(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_stats *final = &run->final;

	fprintf(out, "disk         %s, peak %s, in ", SIZE(run->loaded.swap_bytes),
		SIZE(final->swap_peak_bytes));
	kvp_text_print(out, run->config->disk_dir);
	fprintf(out, "\nspilled      %" PRIu64 " pages, %s in %" PRIu64 " writes\n",
		final->pages_spilled, SIZE(final->disk_written_bytes), final->disk_writes);
	fprintf(out, "faulted      %" PRIu64 " pages, %s in %" PRIu64 " reads",
		final->pages_faulted, SIZE(final->disk_read_bytes), final->disk_reads);
	if (!run->config->device)
		fprintf(out, ", %.0f%% read ahead",
			100 * kvp_report_ratio(final->pages_read_ahead, final->pages_faulted));
	fputc('\n', out);
	fprintf(out, "             %" PRIu64 " of them while serving, %s per token\n",
		run->serving_pages_faulted,
		SIZE((uint64_t)kvp_report_ratio(run->serving_read_bytes,
						run->counts.tokens_decoded)));
	fprintf(out, "reclaim      %" PRIu64 " in the background, %" PRIu64 " direct\n",
		final->background_reclaims, final->direct_reclaims);
}

static void print_device(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_stats *final = &run->final;

	fprintf(out, "device       %s, peak %s of %s, on %s\n", SIZE(run->loaded.device_bytes),
		SIZE(final->device_peak_bytes), SIZE(final->device_budget_bytes), run->device_name);
	fprintf(out,
		"host tier    %s; %" PRIu64 " pages offloaded, %" PRIu64
		" onloaded, %.0f%% ahead\n",
		SIZE(run->loaded.host_tier_bytes), final->pages_offloaded, final->pages_onloaded,
		100 * kvp_report_ratio(final->pages_read_ahead, final->pages_onloaded));
	fprintf(out,
		"host syncs   %" PRIu64 ", those of verification included; %s of tables uploaded\n",
		final->host_syncs, SIZE(final->table_upload_bytes));
}

void kvp_report_print_recall(const struct kvp_stats *stats, FILE *out)
{
	struct kvp_recall_rates rates = kvp_report_recall_rates(stats);

	fprintf(out, "archived     %" PRIu64 " tokens from single heads\n", stats->tokens_archived);
	fprintf(out, "recalled     %" PRIu64 " pages; %" PRIu64 " refaults read %s\n",
		stats->pages_recalled, stats->pages_refaulted, SIZE(stats->refault_bytes));
	fprintf(out, "             %.2f refaults and %s per token\n", rates.refaults_per_token,
		SIZE((uint64_t)rates.refault_bytes_per_token));
	if (stats->recall_rows)
		fprintf(out, "skipped      %.2f%% of attention's mass, by the pager's estimate\n",
			100 * rates.skipped_mass);
}

static void print_losses(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_stats *final = &run->final;

	fprintf(out, "compression  %.2f times against a dense 16-bit cache, in %.2f s\n",
		kvp_report_compression(run), (double) final->compress_ns / 1e9);
	fprintf(out, "quantized    %" PRIu64 " pages, %" PRIu64 " left more precise\n",
		final->pages_quantized, final->pages_promoted);
	fprintf(out,
		"evicted      %" PRIu64 " tokens from single heads, %" PRIu64 " pages repacked\n",
		final->tokens_evicted, final->pages_repacked);
	if (run->config->promise.recalls)
		kvp_report_print_recall(final, out);
	if (run->counts.truncations_refused)
		fprintf(out,
			"refused      %" PRIu64 " truncations; %" PRIu64
			" speculative steps instead\n",
			run->counts.truncations_refused, run->counts.drafts);
	if (final->compressions_failed)
		fprintf(out, "put off      %" PRIu64 " compressions\n", final->compressions_failed);
}

static void print_memory(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_stats *loaded = &run->loaded, *final = &run->final;

	fprintf(out, "KV cache     %s, peak %s: %.1f times the %s it took\n",
		SIZE(loaded->logical_bytes), SIZE(final->logical_peak_bytes),
		kvp_report_ratio(final->logical_peak_bytes,
				 final->resident_peak_bytes + final->device_peak_bytes),
		run->config->device ? "memory" : "RAM");
	if (run->config->device)
		print_device(run, out);
	fprintf(out, "RAM          %s (%s metadata), peak %s of %s\n", SIZE(loaded->resident_bytes),
		SIZE(loaded->metadata_bytes), SIZE(final->resident_peak_bytes),
		SIZE(final->budget_bytes));
	fprintf(out, "process      peak RSS %s\n", SIZE(kvp_report_peak_rss_bytes()));
	if (run->config->promise.lossy)
		print_losses(run, out);
	if (run->config->disk_dir)
		print_disk(run, out);
	fputc('\n', out);
}

static void print_verdict(const struct kvp_load_run *run, FILE *out)
{
	const struct kvp_verdicts *verdicts = &run->verdicts;

	fprintf(out, "audited      %" PRIu64 " of %" PRIu64 " sequences, in every layer\n",
		run->counts.sequences_audited, run->counts.sequences_started);
	fprintf(out,
		"verified     %" PRIu64 " comparisons: %" PRIu64 " steps, %" PRIu64
		" probes, %" PRIu64 " read-backs",
		kvp_verdicts_made(verdicts), verdicts->made[KVP_CHECK_STEP],
		verdicts->made[KVP_CHECK_PROBE],
		verdicts->made[KVP_CHECK_READ] + verdicts->made[KVP_CHECK_TOKENS]);
	if (run->config->promise.lossy)
		fprintf(out, ", %" PRIu64 " of the policy", verdicts->made[KVP_CHECK_POLICY]);
	fprintf(out, "\nmismatches   %" PRIu64 "\n", kvp_verdicts_failed(verdicts));
	fprintf(out, "result       %s%s\n", kvp_report_failure(run) ? "FAILED" : "ok",
		run->interrupted ? " (interrupted)" : "");
}

void kvp_report_print(const struct kvp_load_run *run, FILE *out)
{
	print_setup(run, out);
	print_speed(run, out);
	print_memory(run, out);
	print_verdict(run, out);
}
