/* needle_report.c - the results of a search for needles, for people and for programs. */
#include <inttypes.h>

#include "cli/text.h"
#include "tools/load/needle_run.h"
#include "tools/load/report.h"
#include "tools/load/report_json.h"
#include "tools/load/tally.h"

#define SIZE(bytes) kvp_size_format((uint64_t)(bytes)).text

static double per_step(const struct kvp_needle_run *run, uint64_t total)
{
	return kvp_report_ratio(total, run->step_ns.count);
}

/* Of pages that the sequence does not keep in the top tier. */
static uint64_t spilled_bytes(const struct kvp_needle_run *run)
{
	return run->sequence.page_bytes - run->sequence.resident_bytes;
}

static double share_of_spilled(const struct kvp_needle_run *run, uint64_t total_bytes)
{
	return kvp_report_ratio(total_bytes, run->step_ns.count * spilled_bytes(run));
}

static double compression(const struct kvp_needle_run *run)
{
	return kvp_report_ratio(run->sequence.dense_16bit_bytes,
				kvp_promise_charged_bytes(&run->sequence));
}

static double seconds(const struct kvp_needle_run *run, enum kvp_needle_phase phase)
{
	return (double)run->phase_ns[phase] / 1e9;
}

static void print_spread(const char *label, const struct kvp_spread *spread, FILE *out)
{
	if (spread->count)
		fprintf(out, "%-13sp10 %.3g, p50 %.3g, p90 %.3g; mean %.3g of %u\n", label,
			spread->p10, spread->p50, spread->p90, spread->mean, spread->count);
}

static void print_findings(const struct kvp_needle_run *run, FILE *out)
{
	struct kvp_tally tally;
	const struct kvp_score *all = &tally.overall;

	if (kvp_tally_samples(&tally, run->samples, run->nr_samples, run->config->nr_needles) ||
	    !all->nr_questions)
		return;
	print_spread("weight", &tally.weight, out);
	print_spread("margin, nats", &tally.margin_nats, out);
	print_spread("cosine", &tally.cosine, out);
	fprintf(out, "\nrecall       %.1f%%: %u of %u questions; exact attention finds %u\n",
		100 * kvp_report_ratio(all->nr_found, all->nr_questions), all->nr_found,
		all->nr_questions, all->nr_found_by_exact);
	fputs("by depth    ", out);
	for (int i = 0; i < KVP_DEPTH_BINS; i++)
		fprintf(out, " %u/%u", tally.by_depth[i].nr_found, tally.by_depth[i].nr_questions);
	fputs("\nordinary queries, against exact attention:\n", out);
	print_spread("  error", &tally.error, out);
	print_spread("  missed", &tally.missed_mass, out);
}

static void print_speed(const struct kvp_needle_run *run, FILE *out)
{
	const struct kvp_stats *decoding = &run->decoding;

	fprintf(out, "\nfill         %u tokens in %.2f s\n", run->tokens_filled,
		seconds(run, KVP_NEEDLES_FILL));
	fprintf(out, "decode       %" PRIu64 " steps\n", run->step_ns.count);
	kvp_report_print_latency("step", &run->step_ns, out);
	kvp_report_print_latency("attention", &run->attend_ns, out);
	if (run->config->load.disk_dir) {
		fprintf(out, "disk reads   %s a step in %.1f reads: %.2f%% of the %s spilled\n",
			SIZE(per_step(run, decoding->disk_read_bytes)),
			per_step(run, decoding->disk_reads),
			100 * share_of_spilled(run, decoding->disk_read_bytes),
			SIZE(spilled_bytes(run)));
		if (run->has_process_reads)
			fprintf(out, "             %s a step by the kernel's count\n",
				SIZE(per_step(run, run->process_read_bytes)));
	}
	if (run->config->load.promise.recalls)
		kvp_report_print_recall(decoding, out);
}

static void print_memory(const struct kvp_needle_run *run, FILE *out)
{
	const struct kvp_stats *final = &run->final;

	fprintf(out, "\nKV cache     %s, with a footprint of %s\n", SIZE(final->logical_bytes),
		SIZE(run->sequence.footprint_bytes));
	if (run->config->load.promise.lossy)
		fprintf(out, "compression  %.2f times against a dense 16-bit cache\n",
			compression(run));
	if (run->config->load.device)
		fprintf(out, "device       peak %s of %s, on %s\n", SIZE(final->device_peak_bytes),
			SIZE(final->device_budget_bytes), run->device_name);
	fprintf(out, "RAM          peak %s of %s\n", SIZE(final->resident_peak_bytes),
		SIZE(final->budget_bytes));
	fprintf(out, "process      peak RSS %s; %s with the audit\n\n",
		SIZE(run->serving_peak_rss_bytes), SIZE(kvp_report_peak_rss_bytes()));
}

void kvp_needle_report_print(const struct kvp_needle_run *run, FILE *out)
{
	const struct kvp_needle_config *config = run->config;

	kvp_report_print_pager(&config->load, &run->final, out);
	fprintf(out, "needles      %u in %u tokens, by %s; threads %u, seed %" PRIu64 "\n",
		config->nr_needles, config->load.context, kvp_margin_names[config->margin],
		config->load.nr_threads, config->load.seed);
	print_findings(run, out);
	print_speed(run, out);
	print_memory(run, out);
	fprintf(out, "verified     %" PRIu64 " comparisons\nmismatches   %" PRIu64 "\n",
		kvp_verdicts_made(&run->verdicts), kvp_verdicts_failed(&run->verdicts));
	fprintf(out, "result       %s%s\n", kvp_needle_run_failure(run) ? "FAILED" : "ok",
		run->interrupted ? " (interrupted)" : "");
}

static json_t *share_json(uint32_t part, uint32_t whole)
{
	return whole ? json_real(kvp_report_ratio(part, whole)) : json_null();
}

static json_t *spread_json(const struct kvp_spread *spread)
{
	if (!spread->count)
		return json_null();
	return json_pack("{sI sf sf sf sf}", "count", (json_int_t)spread->count, "mean",
			 spread->mean, "p10", spread->p10, "p50", spread->p50, "p90", spread->p90);
}

static void put_findings(struct kvp_json *json, const struct kvp_needle_run *run)
{
	json_t *ours = json_array(), *exact = json_array();
	struct kvp_tally tally;
	const struct kvp_score *all = &tally.overall;

	json->failed |= kvp_tally_samples(&tally, run->samples, run->nr_samples,
					  run->config->nr_needles) != 0;
	for (const struct kvp_score *bin = tally.by_depth; bin < tally.by_depth + KVP_DEPTH_BINS;
	     bin++) {
		json->failed |=
			json_array_append_new(ours, share_json(bin->nr_found, bin->nr_questions)) ||
			json_array_append_new(
				exact, share_json(bin->nr_found_by_exact, bin->nr_questions));
	}
	kvp_json_put_count(json, "needles", run->config->nr_needles);
	kvp_json_put_count(json, "gap", run->config->gap);
	kvp_json_put(json, "margin", json_string(kvp_margin_names[run->config->margin]));
	kvp_json_put_count(json, "questions", all->nr_questions);
	kvp_json_put_count(json, "found", all->nr_found);
	kvp_json_put_count(json, "exact_found", all->nr_found_by_exact);
	kvp_json_put(json, "recall", share_json(all->nr_found, all->nr_questions));
	kvp_json_put(json, "exact_recall", share_json(all->nr_found_by_exact, all->nr_questions));
	kvp_json_put(json, "recall_by_depth", ours);
	kvp_json_put(json, "exact_recall_by_depth", exact);
	kvp_json_put(json, "needle_weight", spread_json(&tally.weight));
	kvp_json_put(json, "needle_margin_nats", spread_json(&tally.margin_nats));
	kvp_json_put(json, "needle_cosine", spread_json(&tally.cosine));
	kvp_json_put(json, "ordinary_error", spread_json(&tally.error));
	kvp_json_put(json, "ordinary_missed_mass", spread_json(&tally.missed_mass));
}

static void put_speed(struct kvp_json *json, const struct kvp_needle_run *run)
{
	static const char *const keys[KVP_NR_NEEDLE_PHASES] = {
		NULL,
		"plant_seconds",
		"fill_seconds",
		"decode_seconds",
		"audit_seconds",
		"grade_seconds",
	};
	const struct kvp_stats *decoding = &run->decoding;

	kvp_json_put_count(json, "tokens_prefilled", run->tokens_filled);
	kvp_json_put_count(json, "tokens_decoded", run->step_ns.count);
	kvp_json_put(json, "step_ms", kvp_report_latency_json(&run->step_ns));
	kvp_json_put(json, "attention_ms", kvp_report_latency_json(&run->attend_ns));
	for (int phase = KVP_NEEDLES_PLANT; phase < KVP_NR_NEEDLE_PHASES; phase++)
		kvp_json_put(json, keys[phase], json_real(seconds(run, phase)));
	kvp_json_put(json, "reads_per_step", json_real(per_step(run, decoding->disk_reads)));
	kvp_json_put(json, "read_bytes_per_step",
		     json_real(per_step(run, decoding->disk_read_bytes)));
	kvp_json_put(json, "process_read_bytes_per_step",
		     run->has_process_reads ? json_real(per_step(run, run->process_read_bytes)) :
					      json_null());
	kvp_json_put_count(json, "spilled_bytes", spilled_bytes(run));
	kvp_json_put(json, "read_share",
		     json_real(share_of_spilled(run, decoding->disk_read_bytes)));
	kvp_json_put(json, "refault_share",
		     json_real(share_of_spilled(run, decoding->refault_bytes)));
}

int kvp_needle_report_print_json(const struct kvp_needle_run *run, FILE *out)
{
	struct kvp_json json = { .object = json_object() };

	kvp_json_put_verdicts(&json, &run->verdicts, kvp_needle_run_failure(run), run->interrupted);
	kvp_json_put_setup(&json, &run->config->load, &run->final, run->device_name);
	put_findings(&json, run);
	put_speed(&json, run);
	kvp_json_put_recall(&json, &run->decoding);
	kvp_json_put(&json, "compression", json_real(compression(run)));
	kvp_json_put_count(&json, "footprint_bytes", run->sequence.footprint_bytes);
	kvp_json_put_count(&json, "summary_bytes", run->sequence.summary_bytes);
	kvp_json_put_count(&json, "serving_peak_rss_bytes", run->serving_peak_rss_bytes);
	kvp_json_put_pager(&json, &run->loaded, &run->final);
	return kvp_json_print(&json, out);
}
