/* trace_report.c - the results of a trace's run, for people and for programs. */
#include <inttypes.h>

#include "base/util.h"
#include "cli/text.h"
#include "tools/load/report.h"
#include "tools/load/trace_run.h"

#define SIZE(bytes) kvp_size_format(bytes).text

const char *kvp_trace_run_failure(const struct kvp_trace_run *run)
{
	if (run->mismatches)
		return "the pager gave wrong results";
	if (run->failure.err)
		return run->failure.message;
	if (run->stats.resident_peak_bytes > run->stats.budget_bytes)
		return "the pager exceeded its RAM budget";
	if (run->stats.store_file_bytes > run->stats.store_size_bytes)
		return "the store exceeded its size";
	if (!run->verified && run->declined_blocks && run->config->daemon)
		return "nothing was verified, since the daemon took no block";
	if (!run->verified && run->declined_blocks)
		return "nothing was verified, since no tier had room for a block; raise --ram or "
		       "--disk-size, or lower --block-bytes";
	return run->verified ? NULL : "nothing was verified, since no block was cached";
}

/* Writing behind is part of the work, so rates count the flush. */
static double per_second(const struct kvp_trace_run *run, uint64_t count)
{
	return kvp_report_ratio(count, run->serving_ns + run->flush_ns) * 1e9;
}

static double bytes_per_second(const struct kvp_trace_run *run)
{
	return per_second(run, run->hit_blocks + run->put_blocks - run->declined_blocks) *
	       (double)run->config->block_bytes;
}

static double write_amplification(const struct kvp_stats *stats)
{
	return kvp_report_ratio(stats->store_written_bytes, stats->store_put_bytes);
}

static void print_hits(const struct kvp_trace_run *run, FILE *out)
{
	fprintf(out,
		"hits         %.2f%%: %" PRIu64 " blocks, %" PRIu64 " from RAM and %" PRIu64
		" from the store\n",
		100 * kvp_report_ratio(run->hit_blocks, run->blocks), run->hit_blocks,
		run->stats.blocks_hit_memory, run->stats.blocks_hit_store);
	fprintf(out, "replay       %.2f%% with the %" PRIu64 " blocks that the tiers can hold%s\n",
		100 * kvp_replay_hit_ratio(&run->usable.counts), run->usable.capacity_blocks,
		run->config->warm ? ", from cold" : "");
	fprintf(out, "             %.2f%% with %" PRIu64 ", if they had no overhead\n",
		100 * kvp_replay_hit_ratio(&run->nominal.counts), run->nominal.capacity_blocks);
}

static void print_daemon(const struct kvp_trace_run *run, FILE *out)
{
	fputs("daemon       ", out);
	kvp_text_print(out, run->config->daemon);
	fprintf(out, ", holding %" PRIu64 " of the blocks; %" PRIu64 " connection failures\n",
		run->cached_blocks, run->stats.daemon_failures);
}

static void print_tiers(const struct kvp_trace_run *run, FILE *out)
{
	const struct kvp_stats *stats = &run->stats;

	fprintf(out, "RAM          peak %s of %s, room for %" PRIu64 " blocks\n",
		SIZE(stats->resident_peak_bytes), SIZE(stats->budget_bytes), run->ram_blocks);
	if (!run->config->disk_dir)
		return;
	fprintf(out, "store        %s of %s, holding %" PRIu64 " of %" PRIu64 " blocks, %s in ",
		SIZE(stats->store_file_bytes), SIZE(stats->store_size_bytes), stats->store_blocks,
		run->store_blocks, run->config->warm ? "kept" : "temporary,");
	kvp_text_print(out, run->config->disk_dir);
	fprintf(out, "\nwritten      %s for %s of new blocks: write amplification %.2f\n",
		SIZE(stats->store_written_bytes), SIZE(stats->store_put_bytes),
		write_amplification(stats));
	fprintf(out, "read         %s, by %s\n", SIZE(stats->store_read_bytes), stats->io_engine);
}

void kvp_trace_report_print(const struct kvp_trace_run *run, FILE *out)
{
	const struct kvp_trace_config *config = run->config;

	fputs("trace        ", out);
	kvp_text_print(out, config->path);
	fprintf(out,
		"%s\ntraffic      %" PRIu64 " of %" PRIu64 " requests, %" PRIu64
		" blocks of %s, replacement %s\n\n",
		run->trace->lengths_only ? " (lengths only, so nothing is shared)" : "",
		run->requests, run->trace->nr_requests, run->blocks, SIZE(config->block_bytes),
		config->daemon ? "by the daemon" : config->replacement);
	if (config->daemon)
		fprintf(out, "hits         %.2f%%: %" PRIu64 " blocks\n",
			100 * kvp_report_ratio(run->hit_blocks, run->blocks), run->hit_blocks);
	else
		print_hits(run, out);
	fprintf(out, "puts         %" PRIu64 " blocks, %" PRIu64 " declined\n\n", run->put_blocks,
		run->declined_blocks);
	fprintf(out, "speed        %.0f requests/s, %s/s, over %.2f s\n",
		per_second(run, run->requests), SIZE((uint64_t)bytes_per_second(run)),
		(double)(run->serving_ns + run->flush_ns) / 1e9);
	kvp_report_print_latency("fetch", &run->fetch_ns, out);
	kvp_report_print_latency("put", &run->put_ns, out);
	fputc('\n', out);
	(config->daemon ? print_daemon : print_tiers)(run, out);
	fprintf(out, "\nverified     %" PRIu64 " blocks, %" PRIu64 " mismatches\n", run->verified,
		run->mismatches);
	fprintf(out, "result       %s%s\n", kvp_trace_run_failure(run) ? "FAILED" : "ok",
		run->interrupted ? " (interrupted)" : "");
}

/* Returns whether all went in. */
static bool add_counts(json_t *object, const struct kvp_trace_run *run)
{
	const struct kvp_stats *stats = &run->stats;
	const struct {
		const char *key;
		uint64_t value;
	} counts[] = {
		{ "verified", run->verified },
		{ "mismatches", run->mismatches },
		{ "block_bytes", run->config->block_bytes },
		{ "block_tokens", run->trace->block_tokens },
		{ "threads", run->config->nr_threads },
		{ "trace_requests", run->trace->nr_requests },
		{ "requests", run->requests },
		{ "blocks", run->blocks },
		{ "hit_blocks", run->hit_blocks },
		{ "blocks_hit_memory", stats->blocks_hit_memory },
		{ "blocks_hit_store", stats->blocks_hit_store },
		{ "put_blocks", run->put_blocks },
		{ "declined_blocks", run->declined_blocks },
		{ "cached_blocks", run->cached_blocks },
		{ "capacity_blocks", run->usable.capacity_blocks },
		{ "ram_capacity_blocks", run->ram_blocks },
		{ "store_capacity_blocks", run->store_blocks },
		{ "unwritten_blocks", run->unwritten_blocks },
		{ "nominal_capacity_blocks", run->nominal.capacity_blocks },
		{ "replay_hit_blocks", run->usable.counts.hit_blocks },
		{ "budget_bytes", stats->budget_bytes },
		{ "resident_peak_bytes", stats->resident_peak_bytes },
		{ "peak_rss_bytes", kvp_report_peak_rss_bytes() },
		{ "blocks_evicted", stats->blocks_evicted },
		{ "store_size_bytes", stats->store_size_bytes },
		{ "store_file_bytes", stats->store_file_bytes },
		{ "store_blocks", stats->store_blocks },
		{ "store_put_bytes", stats->store_put_bytes },
		{ "store_written_bytes", stats->store_written_bytes },
		{ "store_read_bytes", stats->store_read_bytes },
		{ "store_evictions", stats->store_evictions },
		{ "store_checksum_errors", stats->store_checksum_errors },
		{ "store_io_errors", stats->store_io_errors },
		{ "store_timeouts", stats->store_timeouts },
		{ "daemon_failures", stats->daemon_failures },
	};

	for (size_t i = 0; i < ARRAY_SIZE(counts); i++)
		if (json_object_set_new(
			    object, counts[i].key,
			    json_integer((json_int_t)kvp_min(counts[i].value, INT64_MAX))))
			return false;
	return true;
}

static json_t *outcome(const struct kvp_trace_run *run)
{
	const struct kvp_trace_config *config = run->config;
	const char *failure = kvp_trace_run_failure(run);

	return json_pack("{sb so sb so sb ss? so so sb so}", "ok", !failure, "error",
			 kvp_text_json(failure), "interrupted", run->interrupted, "trace",
			 kvp_text_json(config->path), "lengths_only", run->trace->lengths_only,
			 "replacement", config->replacement, "daemon",
			 kvp_text_json(config->daemon), "disk", kvp_text_json(config->disk_dir),
			 "warm", config->warm, "io_engine", kvp_text_json(run->stats.io_engine));
}

static json_t *replay_json(const struct kvp_trace_run *run,
			   const struct kvp_trace_yardstick *yardstick)
{
	return run->config->daemon ? json_null() :
				     json_real(kvp_replay_hit_ratio(&yardstick->counts));
}

static json_t *ratios(const struct kvp_trace_run *run)
{
	return json_pack("{sf so so so}", "hit_ratio",
			 kvp_report_ratio(run->hit_blocks, run->blocks), "replay_hit_ratio",
			 replay_json(run, &run->usable), "nominal_replay_hit_ratio",
			 replay_json(run, &run->nominal), "write_amplification",
			 run->stats.store_put_bytes ? json_real(write_amplification(&run->stats)) :
						      json_null());
}

static json_t *speeds(const struct kvp_trace_run *run)
{
	return json_pack("{sf sf sf sf sf so so}", "trace_seconds", run->trace->duration_s,
			 "serving_seconds", (double)run->serving_ns / 1e9, "flush_seconds",
			 (double)run->flush_ns / 1e9, "requests_per_second",
			 per_second(run, run->requests), "bytes_per_second", bytes_per_second(run),
			 "fetch_ms", kvp_report_latency_json(&run->fetch_ns), "put_ms",
			 kvp_report_latency_json(&run->put_ns));
}

int kvp_trace_report_print_json(const struct kvp_trace_run *run, FILE *out)
{
	json_t *object = outcome(run);
	bool printed = !json_object_update_new(object, ratios(run)) && add_counts(object, run) &&
		       !json_object_update_new(object, speeds(run)) &&
		       !json_dumpf(object, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) &&
		       fputc('\n', out) != EOF;

	json_decref(object);
	return printed ? 0 : -1;
}
