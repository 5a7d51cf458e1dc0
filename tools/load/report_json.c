/* report_json.c - the results of a run, for programs. */
#include <inttypes.h>

#include "cli/text.h"
#include "tools/load/report.h"

/* Remembers a failed allocation, so that no key goes missing unnoticed. */
struct builder {
	json_t *object;
	bool failed;
};

static void put(struct builder *builder, const char *key, json_t *value)
{
	builder->failed |= json_object_set_new(builder->object, key, value) != 0;
}

static void put_count(struct builder *builder, const char *key, uint64_t value)
{
	put(builder, key, json_integer((json_int_t)kvp_min(value, INT64_MAX)));
}

static void put_seconds(struct builder *builder, const char *key, uint64_t duration_ns)
{
	put(builder, key, json_real((double)duration_ns / 1e9));
}

static void put_setup(struct builder *builder, const struct kvp_load_run *run)
{
	const struct kvp_load_config *config = run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	char seed[24];

	put(builder, "model", json_string(geometry->name));
	put(builder, "geometry",
	    json_pack("{ss si si si si si si si sf}", "dtype",
		      kvp_geometry_dtypes[geometry->dtype - KVP_F32], "layers", geometry->nr_layers,
		      "q_heads", geometry->nr_q_heads, "kv_heads", geometry->nr_kv_heads,
		      "head_dim", geometry->key_dim, "value_dim", geometry->value_dim, "window",
		      geometry->window, "full_every", geometry->full_every, "softcap",
		      geometry->softcap));
	put(builder, "policy", kvp_text_json(config->policy));
	put(builder, "recalls", json_boolean(config->promise.recalls));
	put(builder, "device", kvp_text_json(*run->device_name ? run->device_name : NULL));
	put(builder, "disk", kvp_text_json(config->disk_dir));
	put(builder, "io_engine", kvp_text_json(run->final.io_engine));
	put(builder, "direct_io", json_boolean(run->final.direct_io));
	put(builder, "kernel", kvp_text_json(run->final.kernel));
	put_count(builder, "threads", config->nr_threads);
	put_count(builder, "workers", config->nr_workers);
	put_count(builder, "batch", config->batch);
	put_count(builder, "sequences", config->nr_sequences);
	put_count(builder, "context", config->context);
	/* As text, because many readers would round a 64-bit number. */
	snprintf(seed, sizeof(seed), "%" PRIu64, config->seed);
	put(builder, "seed", json_string(seed));
}

static void put_verdict(struct builder *builder, const struct kvp_load_run *run)
{
	const struct kvp_verdicts *verdicts = &run->verdicts;

	put(builder, "ok", json_boolean(!kvp_report_failure(run)));
	put(builder, "error", kvp_text_json(kvp_report_failure(run)));
	put(builder, "interrupted", json_boolean(run->interrupted));
	put_count(builder, "verified", kvp_verdicts_made(verdicts));
	put_count(builder, "mismatches", kvp_verdicts_failed(verdicts));
	put_count(builder, "verified_steps", verdicts->made[KVP_CHECK_STEP]);
	put_count(builder, "verified_probes", verdicts->made[KVP_CHECK_PROBE]);
	put_count(builder, "verified_reads",
		  verdicts->made[KVP_CHECK_READ] + verdicts->made[KVP_CHECK_TOKENS]);
	put_count(builder, "verified_policy", verdicts->made[KVP_CHECK_POLICY]);
	put(builder, "worst_error", json_real(verdicts->worst_error));
	put_count(builder, "sequences_audited", run->counts.sequences_audited);
	put_count(builder, "layers_audited", run->counts.layers_audited);
}

static void put_traffic(struct builder *builder, const struct kvp_load_counts *counts)
{
	put_count(builder, "sequences_started", counts->sequences_started);
	put_count(builder, "sequences_finished", counts->sequences_finished);
	put_count(builder, "turns", counts->turns);
	put_count(builder, "forks", counts->forks);
	put_count(builder, "truncations", counts->truncations);
	put_count(builder, "truncations_refused", counts->truncations_refused);
	put_count(builder, "drafts", counts->drafts);
	put_count(builder, "tokens_prefilled", counts->tokens_prefilled);
	put_count(builder, "tokens_decoded", counts->tokens_decoded);
}

static double percentile_ms(const struct kvp_histogram *histogram, double percent)
{
	return (double)kvp_histogram_percentile(histogram, percent) / 1e6;
}

json_t *kvp_report_latency_json(const struct kvp_histogram *histogram)
{
	if (!histogram->count)
		return json_null();
	return json_pack("{sI sf sf sf sf}", "count", (json_int_t)histogram->count, "p50",
			 percentile_ms(histogram, 50), "p90", percentile_ms(histogram, 90), "p99",
			 percentile_ms(histogram, 99), "max", percentile_ms(histogram, 100));
}

static void put_speed(struct builder *builder, const struct kvp_load_run *run)
{
	put(builder, "tokens_per_second", json_real(kvp_report_tokens_per_second(run)));
	put(builder, "fill_bytes_per_second", json_real(kvp_report_fill_bytes_per_second(run)));
	put(builder, "step_ms", kvp_report_latency_json(&run->step_ns));
	put(builder, "first_token_ms", kvp_report_latency_json(&run->first_token_ns));
	put_seconds(builder, "fill_seconds", run->phase_ns[KVP_PHASE_FILL]);
	put_seconds(builder, "decode_seconds", run->phase_ns[KVP_PHASE_DECODE]);
	put_seconds(builder, "serving_seconds", run->serving_ns);
	put_seconds(builder, "audit_seconds", run->phase_ns[KVP_PHASE_AUDIT]);
	put_count(builder, "serving_pages_faulted", run->serving_pages_faulted);
	put_count(builder, "serving_read_bytes", run->serving_read_bytes);
}

/* The pager's counters keep the names that they have in kvpager.h. */
#define PUT_STAT(builder, stats, field) put_count(builder, #field, (stats).field)

static void put_memory(struct builder *builder, const struct kvp_load_run *run)
{
	put_count(builder, "peak_rss_bytes", kvp_report_peak_rss_bytes());
	put(builder, "compression", json_real(kvp_report_compression(run)));
	PUT_STAT(builder, run->final, budget_bytes);
	PUT_STAT(builder, run->loaded, logical_bytes);
	PUT_STAT(builder, run->final, logical_peak_bytes);
	PUT_STAT(builder, run->loaded, resident_bytes);
	PUT_STAT(builder, run->final, resident_peak_bytes);
	PUT_STAT(builder, run->loaded, frame_bytes);
	PUT_STAT(builder, run->loaded, metadata_bytes);
	PUT_STAT(builder, run->loaded, swap_bytes);
	PUT_STAT(builder, run->final, swap_peak_bytes);
	PUT_STAT(builder, run->loaded, swap_file_bytes);
}

static void put_counters(struct builder *builder, const struct kvp_load_run *run)
{
	PUT_STAT(builder, run->final, pages_spilled);
	PUT_STAT(builder, run->final, pages_faulted);
	PUT_STAT(builder, run->final, pages_read_ahead);
	PUT_STAT(builder, run->final, pages_dropped);
	PUT_STAT(builder, run->final, pages_copied);
	PUT_STAT(builder, run->final, pages_migrated);
	PUT_STAT(builder, run->final, pages_quantized);
	PUT_STAT(builder, run->final, tokens_evicted);
	PUT_STAT(builder, run->final, disk_reads);
	PUT_STAT(builder, run->final, disk_read_bytes);
	PUT_STAT(builder, run->final, disk_writes);
	PUT_STAT(builder, run->final, disk_written_bytes);
	PUT_STAT(builder, run->final, background_reclaims);
	PUT_STAT(builder, run->final, direct_reclaims);
	PUT_STAT(builder, run->final, steps_refused);
	PUT_STAT(builder, run->final, checksum_errors);
	PUT_STAT(builder, run->final, io_errors);
	PUT_STAT(builder, run->final, io_fallbacks);
	PUT_STAT(builder, run->final, pages_repacked);
	PUT_STAT(builder, run->final, pages_promoted);
	PUT_STAT(builder, run->final, compressions_failed);
	PUT_STAT(builder, run->final, compress_ns);
}

static void put_device(struct builder *builder, const struct kvp_load_run *run)
{
	PUT_STAT(builder, run->final, device_budget_bytes);
	PUT_STAT(builder, run->loaded, device_bytes);
	PUT_STAT(builder, run->final, device_peak_bytes);
	PUT_STAT(builder, run->loaded, host_tier_bytes);
	PUT_STAT(builder, run->final, pages_offloaded);
	PUT_STAT(builder, run->final, pages_onloaded);
	PUT_STAT(builder, run->final, host_syncs);
	PUT_STAT(builder, run->final, table_upload_bytes);
}

static void put_recall(struct builder *builder, const struct kvp_stats *stats)
{
	struct kvp_recall_rates rates = kvp_report_recall_rates(stats);

	PUT_STAT(builder, *stats, tokens_archived);
	PUT_STAT(builder, *stats, recall_tokens);
	PUT_STAT(builder, *stats, pages_recalled);
	PUT_STAT(builder, *stats, pages_refaulted);
	PUT_STAT(builder, *stats, refault_bytes);
	PUT_STAT(builder, *stats, recall_rows);
	PUT_STAT(builder, *stats, recall_skipped_ppm);
	put(builder, "skipped_mass", json_real(rates.skipped_mass));
	put(builder, "refaults_per_token", json_real(rates.refaults_per_token));
	put(builder, "refault_bytes_per_token", json_real(rates.refault_bytes_per_token));
}

int kvp_report_print_json(const struct kvp_load_run *run, FILE *out)
{
	struct builder builder = { .object = json_object() };
	bool printed;

	put_verdict(&builder, run);
	put_setup(&builder, run);
	put_traffic(&builder, &run->counts);
	put_speed(&builder, run);
	put_memory(&builder, run);
	put_counters(&builder, run);
	put_device(&builder, run);
	put_recall(&builder, &run->final);
	printed = !builder.failed &&
		  !json_dumpf(builder.object, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) &&
		  fputc('\n', out) != EOF;
	json_decref(builder.object);
	return printed ? 0 : -1;
}
