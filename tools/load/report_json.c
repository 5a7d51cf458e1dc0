/* report_json.c - the results of a run, for programs. */
#include "tools/load/report_json.h"

#include <inttypes.h>

#include "cli/text.h"
#include "tools/load/report.h"

void kvp_json_put(struct kvp_json *json, const char *key, json_t *value)
{
	json->failed |= json_object_set_new(json->object, key, value) != 0;
}

void kvp_json_put_count(struct kvp_json *json, const char *key, uint64_t value)
{
	kvp_json_put(json, key, json_integer((json_int_t)kvp_min(value, INT64_MAX)));
}

static void put_seconds(struct kvp_json *json, const char *key, uint64_t duration_ns)
{
	kvp_json_put(json, key, json_real((double)duration_ns / 1e9));
}

void kvp_json_put_setup(struct kvp_json *json, const struct kvp_load_config *config,
			const struct kvp_stats *final, const char *device_name)
{
	const struct kvp_geometry *geometry = &config->geometry;
	char seed[24];

	kvp_json_put(json, "model", json_string(geometry->name));
	kvp_json_put(json, "geometry",
		     json_pack("{ss si si si si si si si sf}", "dtype",
			       kvp_geometry_dtypes[geometry->dtype - KVP_F32], "layers",
			       geometry->nr_layers, "q_heads", geometry->nr_q_heads, "kv_heads",
			       geometry->nr_kv_heads, "head_dim", geometry->key_dim, "value_dim",
			       geometry->value_dim, "window", geometry->window, "full_every",
			       geometry->full_every, "softcap", geometry->softcap));
	kvp_json_put(json, "policy", kvp_text_json(config->policy));
	kvp_json_put(json, "recalls", json_boolean(config->promise.recalls));
	kvp_json_put(json, "device", kvp_text_json(*device_name ? device_name : NULL));
	kvp_json_put(json, "disk", kvp_text_json(config->disk_dir));
	kvp_json_put(json, "io_engine", kvp_text_json(final->io_engine));
	kvp_json_put(json, "direct_io", json_boolean(final->direct_io));
	kvp_json_put(json, "kernel", kvp_text_json(final->kernel));
	kvp_json_put_count(json, "threads", config->nr_threads);
	kvp_json_put_count(json, "workers", config->nr_workers);
	kvp_json_put_count(json, "batch", config->batch);
	kvp_json_put_count(json, "sequences", config->nr_sequences);
	kvp_json_put_count(json, "context", config->context);
	/* As text, because many readers would round a 64-bit number. */
	snprintf(seed, sizeof(seed), "%" PRIu64, config->seed);
	kvp_json_put(json, "seed", json_string(seed));
}

void kvp_json_put_verdicts(struct kvp_json *json, const struct kvp_verdicts *verdicts,
			   const char *failure, bool interrupted)
{
	kvp_json_put(json, "ok", json_boolean(!failure));
	kvp_json_put(json, "error", kvp_text_json(failure));
	kvp_json_put(json, "interrupted", json_boolean(interrupted));
	kvp_json_put_count(json, "verified", kvp_verdicts_made(verdicts));
	kvp_json_put_count(json, "mismatches", kvp_verdicts_failed(verdicts));
	kvp_json_put_count(json, "verified_steps", verdicts->made[KVP_CHECK_STEP]);
	kvp_json_put_count(json, "verified_probes", verdicts->made[KVP_CHECK_PROBE]);
	kvp_json_put_count(json, "verified_reads",
			   verdicts->made[KVP_CHECK_READ] + verdicts->made[KVP_CHECK_TOKENS]);
	kvp_json_put_count(json, "verified_policy", verdicts->made[KVP_CHECK_POLICY]);
	kvp_json_put(json, "worst_error", json_real(verdicts->worst_error));
}

static void put_traffic(struct kvp_json *json, const struct kvp_load_counts *counts)
{
	kvp_json_put_count(json, "sequences_audited", counts->sequences_audited);
	kvp_json_put_count(json, "layers_audited", counts->layers_audited);
	kvp_json_put_count(json, "sequences_started", counts->sequences_started);
	kvp_json_put_count(json, "sequences_finished", counts->sequences_finished);
	kvp_json_put_count(json, "turns", counts->turns);
	kvp_json_put_count(json, "forks", counts->forks);
	kvp_json_put_count(json, "truncations", counts->truncations);
	kvp_json_put_count(json, "truncations_refused", counts->truncations_refused);
	kvp_json_put_count(json, "drafts", counts->drafts);
	kvp_json_put_count(json, "tokens_prefilled", counts->tokens_prefilled);
	kvp_json_put_count(json, "tokens_decoded", counts->tokens_decoded);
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

static void put_speed(struct kvp_json *json, const struct kvp_load_run *run)
{
	kvp_json_put(json, "tokens_per_second", json_real(kvp_report_tokens_per_second(run)));
	kvp_json_put(json, "fill_bytes_per_second",
		     json_real(kvp_report_fill_bytes_per_second(run)));
	kvp_json_put(json, "step_ms", kvp_report_latency_json(&run->step_ns));
	kvp_json_put(json, "first_token_ms", kvp_report_latency_json(&run->first_token_ns));
	put_seconds(json, "fill_seconds", run->phase_ns[KVP_PHASE_FILL]);
	put_seconds(json, "decode_seconds", run->phase_ns[KVP_PHASE_DECODE]);
	put_seconds(json, "serving_seconds", run->serving_ns);
	put_seconds(json, "audit_seconds", run->phase_ns[KVP_PHASE_AUDIT]);
	kvp_json_put_count(json, "serving_pages_faulted", run->serving_pages_faulted);
	kvp_json_put_count(json, "serving_read_bytes", run->serving_read_bytes);
}

/* The pager's counters keep the names that they have in kvpager.h. */
#define PUT_STAT(json, stats, field) kvp_json_put_count(json, #field, (stats)->field)

static void put_memory(struct kvp_json *json, const struct kvp_stats *loaded,
		       const struct kvp_stats *final)
{
	kvp_json_put_count(json, "peak_rss_bytes", kvp_report_peak_rss_bytes());
	PUT_STAT(json, final, budget_bytes);
	PUT_STAT(json, loaded, logical_bytes);
	PUT_STAT(json, final, logical_peak_bytes);
	PUT_STAT(json, loaded, resident_bytes);
	PUT_STAT(json, final, resident_peak_bytes);
	PUT_STAT(json, loaded, frame_bytes);
	PUT_STAT(json, loaded, metadata_bytes);
	PUT_STAT(json, loaded, swap_bytes);
	PUT_STAT(json, final, swap_peak_bytes);
	PUT_STAT(json, loaded, swap_file_bytes);
}

static void put_counters(struct kvp_json *json, const struct kvp_stats *final)
{
	PUT_STAT(json, final, pages_spilled);
	PUT_STAT(json, final, pages_faulted);
	PUT_STAT(json, final, pages_read_ahead);
	PUT_STAT(json, final, pages_dropped);
	PUT_STAT(json, final, pages_copied);
	PUT_STAT(json, final, pages_migrated);
	PUT_STAT(json, final, pages_quantized);
	PUT_STAT(json, final, tokens_evicted);
	PUT_STAT(json, final, disk_reads);
	PUT_STAT(json, final, disk_read_bytes);
	PUT_STAT(json, final, disk_writes);
	PUT_STAT(json, final, disk_written_bytes);
	PUT_STAT(json, final, background_reclaims);
	PUT_STAT(json, final, direct_reclaims);
	PUT_STAT(json, final, steps_refused);
	PUT_STAT(json, final, checksum_errors);
	PUT_STAT(json, final, io_errors);
	PUT_STAT(json, final, io_fallbacks);
	PUT_STAT(json, final, pages_repacked);
	PUT_STAT(json, final, pages_promoted);
	PUT_STAT(json, final, compressions_failed);
	PUT_STAT(json, final, compress_ns);
}

static void put_device(struct kvp_json *json, const struct kvp_stats *loaded,
		       const struct kvp_stats *final)
{
	PUT_STAT(json, final, device_budget_bytes);
	PUT_STAT(json, loaded, device_bytes);
	PUT_STAT(json, final, device_peak_bytes);
	PUT_STAT(json, loaded, host_tier_bytes);
	PUT_STAT(json, final, pages_offloaded);
	PUT_STAT(json, final, pages_onloaded);
	PUT_STAT(json, final, host_syncs);
	PUT_STAT(json, final, table_upload_bytes);
}

void kvp_json_put_recall(struct kvp_json *json, const struct kvp_stats *stats)
{
	struct kvp_recall_rates rates = kvp_report_recall_rates(stats);

	PUT_STAT(json, stats, tokens_archived);
	PUT_STAT(json, stats, recall_tokens);
	PUT_STAT(json, stats, pages_recalled);
	PUT_STAT(json, stats, pages_refaulted);
	PUT_STAT(json, stats, refault_bytes);
	PUT_STAT(json, stats, recall_rows);
	PUT_STAT(json, stats, recall_skipped_ppm);
	kvp_json_put(json, "skipped_mass", json_real(rates.skipped_mass));
	kvp_json_put(json, "refaults_per_token", json_real(rates.refaults_per_token));
	kvp_json_put(json, "refault_bytes_per_token", json_real(rates.refault_bytes_per_token));
}

void kvp_json_put_pager(struct kvp_json *json, const struct kvp_stats *loaded,
			const struct kvp_stats *final)
{
	put_memory(json, loaded, final);
	put_counters(json, final);
	put_device(json, loaded, final);
}

int kvp_json_print(struct kvp_json *json, FILE *out)
{
	bool printed = !json->failed &&
		       !json_dumpf(json->object, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) &&
		       fputc('\n', out) != EOF;

	json_decref(json->object);
	return printed ? 0 : -1;
}

int kvp_report_print_json(const struct kvp_load_run *run, FILE *out)
{
	struct kvp_json json = { .object = json_object() };

	kvp_json_put_verdicts(&json, &run->verdicts, kvp_report_failure(run), run->interrupted);
	kvp_json_put_setup(&json, run->config, &run->final, run->device_name);
	put_traffic(&json, &run->counts);
	put_speed(&json, run);
	kvp_json_put(&json, "compression", json_real(kvp_report_compression(run)));
	kvp_json_put_pager(&json, &run->loaded, &run->final);
	kvp_json_put_recall(&json, &run->final);
	return kvp_json_print(&json, out);
}
