/* report.c - the results of kvpager load --daemon, for people and for programs. */
#include "tools/load/report.h"

#include <inttypes.h>

#include "cli/text.h"
#include "tools/crowd/crowd.h"

#define SIZE(bytes) kvp_size_format(bytes).text

static const char *const count_keys[KVP_NR_COUNTS] = {
	[KVP_COUNT_REQUESTS] = "requests",
	[KVP_COUNT_TOKENS_REQUESTED] = "tokens_requested",
	[KVP_COUNT_TOKENS_MATCHED] = "tokens_reused",
	[KVP_COUNT_DAEMON_PAGES] = "prefix_blocks_from_daemon",
	[KVP_COUNT_BLOCKS] = "blocks",
	[KVP_COUNT_HIT_BLOCKS] = "hit_blocks",
	[KVP_COUNT_PUT_BLOCKS] = "put_blocks",
	[KVP_COUNT_DECLINED_BLOCKS] = "declined_blocks",
	[KVP_COUNT_UNANSWERED_BLOCKS] = "unanswered_blocks",
	[KVP_COUNT_MUTABLE_HITS] = "mutable_hits",
	[KVP_COUNT_WRONG_BLOCKS] = "wrong_blocks",
	[KVP_COUNT_FLUSHES_FAILED] = "flushes_failed",
	[KVP_COUNT_SENT_BYTES] = "daemon_sent_bytes",
	[KVP_COUNT_RECEIVED_BYTES] = "daemon_received_bytes",
	[KVP_COUNT_CONNECTION_FAILURES] = "daemon_failures",
	[KVP_COUNT_RECONNECTS] = "reconnects",
	[KVP_COUNT_PAGERS_AUDITED] = "pagers_audited",
	[KVP_COUNT_ROGUE_CONNECTIONS] = "rogue_connections",
};

static const char *const fault_keys[KVP_NR_FAULTS] = {
	[KVP_FAULT_KILL_CLIENT] = "client_kills",
	[KVP_FAULT_STOP_CLIENT] = "client_stops",
	[KVP_FAULT_KILL_DAEMON] = "daemon_kills",
	[KVP_FAULT_STOP_DAEMON] = "daemon_stops",
};

const char *kvp_crowd_failure(const struct kvp_crowd *crowd)
{
	const struct kvp_board *board = crowd->board;

	if (kvp_board_mismatches(board))
		return "the daemon's clients got wrong results";
	if (crowd->failure.err)
		return crowd->failure.message;
	if (!kvp_board_verified(board))
		return "nothing was verified";
	if (!board->counts[KVP_COUNT_DAEMON_PAGES])
		return "no prefix was matched through the daemon";
	return board->counts[KVP_COUNT_HIT_BLOCKS] ? NULL : "no shared value came from the daemon";
}

static double token_hit_ratio(const _Atomic uint64_t *counts)
{
	return kvp_report_ratio(counts[KVP_COUNT_TOKENS_MATCHED],
				counts[KVP_COUNT_TOKENS_REQUESTED]);
}

static double block_hit_ratio(const _Atomic uint64_t *counts)
{
	return kvp_report_ratio(counts[KVP_COUNT_HIT_BLOCKS], counts[KVP_COUNT_BLOCKS]);
}

static double per_second(const struct kvp_crowd *crowd, enum kvp_count count)
{
	return kvp_report_ratio(crowd->board->counts[count], crowd->serving_ns) * 1e9;
}

static enum kvp_call longest_call(const struct kvp_board *board)
{
	enum kvp_call longest = 0;

	for (int call = 0; call < KVP_NR_TIMED_CALLS; call++)
		if (board->latency_ns[call].max > board->latency_ns[longest].max)
			longest = call;
	return longest;
}

static double longest_call_ms(const struct kvp_board *board)
{
	return (double)board->latency_ns[longest_call(board)].max / 1e6;
}

static void print_traffic(const struct kvp_crowd *crowd, FILE *out)
{
	const _Atomic uint64_t *counts = crowd->board->counts;

	fprintf(out,
		"prefixes     %.1f%% of %" PRIu64 " tokens matched, with %" PRIu64
		" blocks from the daemon\n",
		100 * token_hit_ratio(counts), counts[KVP_COUNT_TOKENS_REQUESTED],
		counts[KVP_COUNT_DAEMON_PAGES]);
	fprintf(out,
		"values       %.1f%% of %" PRIu64 " shared ones hit, and %" PRIu64
		" mutable ones\n",
		100 * block_hit_ratio(counts), counts[KVP_COUNT_BLOCKS],
		counts[KVP_COUNT_MUTABLE_HITS]);
	fprintf(out,
		"writes       %" PRIu64 " puts, %" PRIu64 " declined; %" PRIu64
		" puts and deletes unanswered\n",
		counts[KVP_COUNT_PUT_BLOCKS], counts[KVP_COUNT_DECLINED_BLOCKS],
		counts[KVP_COUNT_UNANSWERED_BLOCKS]);
	fprintf(out,
		"speed        %.0f requests/s, %s/s from the daemon and %s/s to it, over %.1f "
		"s\n\n",
		per_second(crowd, KVP_COUNT_REQUESTS),
		SIZE((uint64_t)per_second(crowd, KVP_COUNT_RECEIVED_BYTES)),
		SIZE((uint64_t)per_second(crowd, KVP_COUNT_SENT_BYTES)),
		(double)crowd->serving_ns / 1e9);
	for (int call = 0; call < KVP_NR_TIMED_CALLS; call++)
		kvp_report_print_latency(kvp_call_names[call], &crowd->board->latency_ns[call],
					 out);
	fprintf(out, "longest call %.2f ms (%s); the deadline is %g s, and a hang %g s\n\n",
		longest_call_ms(crowd->board), kvp_call_names[longest_call(crowd->board)],
		crowd->config->deadline_seconds, crowd->config->hang_seconds);
}

static void print_faults(const struct kvp_crowd *crowd, FILE *out)
{
	const _Atomic uint64_t *counts = crowd->board->counts;
	const uint64_t *faults = crowd->nr_faults;

	fprintf(out, "killed       %" PRIu64 " clients, %" PRIu64 " daemons\n",
		faults[KVP_FAULT_KILL_CLIENT], faults[KVP_FAULT_KILL_DAEMON]);
	fprintf(out, "stopped      %" PRIu64 " clients, %" PRIu64 " daemons\n",
		faults[KVP_FAULT_STOP_CLIENT], faults[KVP_FAULT_STOP_DAEMON]);
	fprintf(out,
		"connections  %" PRIu64 " failures, %" PRIu64 " reconnects; %" PRIu64
		" by rogues\n",
		counts[KVP_COUNT_CONNECTION_FAILURES], counts[KVP_COUNT_RECONNECTS],
		counts[KVP_COUNT_ROGUE_CONNECTIONS]);
}

static void print_holdings(const char *label, const struct kvp_holdings *holdings, FILE *out)
{
	const struct kvp_census *census = &holdings->census;

	if (!holdings->budget_bytes)
		return;
	fprintf(out, "%-13s", label);
	if (holdings->known)
		fprintf(out,
			"%" PRIu64 " descriptors, %" PRIu64 " threads, %" PRIu64
			" mappings, %s resident, ",
			census->descriptors, census->threads, census->mappings,
			SIZE(census->resident_bytes));
	fprintf(out, "%s of buffers, a budget of %s\n", SIZE(holdings->buffer_bytes),
		SIZE(holdings->budget_bytes));
}

void kvp_crowd_print(const struct kvp_crowd *crowd, FILE *out)
{
	const struct kvp_crowd_config *config = crowd->config;
	const struct kvp_board *board = crowd->board;

	fprintf(out, "model        %s: %s\n", config->geometry.name,
		kvp_geometry_describe(&config->geometry).text);
	fprintf(out, "clients      %u, threads %u, %s each, seed %" PRIu64 ", at ",
		config->nr_clients, config->nr_threads, SIZE(config->ram_bytes), config->seed);
	kvp_text_print(out, config->socket);
	fputs("\n\n", out);
	print_traffic(crowd, out);
	print_faults(crowd, out);
	print_holdings("daemon first", &crowd->target.before, out);
	print_holdings("daemon last", &crowd->target.after, out);
	if (crowd->target.unjudged)
		fprintf(out, "             not checked for leaks: %s\n", crowd->target.unjudged);
	fprintf(out,
		"pagers       %" PRIu64 " closed and checked for leaks; a client's peak was %s\n\n",
		board->counts[KVP_COUNT_PAGERS_AUDITED], SIZE(board->peak_rss_bytes));
	fprintf(out, "verified     %" PRIu64 " comparisons, %" PRIu64 " mismatches\n",
		kvp_board_verified(board), kvp_board_mismatches(board));
	fprintf(out, "result       %s%s\n", kvp_crowd_failure(crowd) ? "FAILED" : "ok",
		crowd->interrupted ? " (interrupted)" : "");
}

static json_t *count_json(uint64_t value)
{
	return json_integer((json_int_t)kvp_min(value, INT64_MAX));
}

static json_t *census_json(const struct kvp_holdings *holdings, uint64_t value)
{
	return holdings->known ? count_json(value) : json_null();
}

static json_t *holdings_json(const struct kvp_holdings *holdings)
{
	const struct kvp_census *census = &holdings->census;

	if (!holdings->budget_bytes)
		return json_null();
	return json_pack("{so so so so so so so so so}", "connections",
			 count_json(holdings->connections), "buffer_bytes",
			 count_json(holdings->buffer_bytes), "budget_bytes",
			 count_json(holdings->budget_bytes), "descriptors",
			 census_json(holdings, census->descriptors), "threads",
			 census_json(holdings, census->threads), "mappings",
			 census_json(holdings, census->mappings), "shared_mappings",
			 census_json(holdings, census->shared_mappings), "rss_bytes",
			 census_json(holdings, census->resident_bytes), "peak_rss_bytes",
			 census_json(holdings, census->peak_resident_bytes));
}

static json_t *outcome(const struct kvp_crowd *crowd)
{
	const struct kvp_board *board = crowd->board;
	const char *failure = kvp_crowd_failure(crowd);

	return json_pack("{sb so sb so so so so so ss?}", "ok", !failure, "error",
			 kvp_text_json(failure), "interrupted", crowd->interrupted, "verified",
			 count_json(kvp_board_verified(board)), "mismatches",
			 count_json(kvp_board_mismatches(board)), "verified_probes",
			 count_json(board->verdicts.made[KVP_CHECK_PROBE]), "daemon_before",
			 holdings_json(&crowd->target.before), "daemon_after",
			 holdings_json(&crowd->target.after), "leaks_unchecked",
			 crowd->target.unjudged);
}

static json_t *setup(const struct kvp_crowd_config *config)
{
	char seed[24];

	snprintf(seed, sizeof(seed), "%" PRIu64, config->seed);
	return json_pack("{so ss si si si si ss so}", "daemon", kvp_text_json(config->socket),
			 "model", config->geometry.name, "clients", config->nr_clients, "threads",
			 config->nr_threads, "sequences", config->nr_sequences, "context",
			 config->context, "seed", seed, "budget_bytes",
			 count_json(config->ram_bytes));
}

static json_t *rates(const struct kvp_crowd *crowd)
{
	const struct kvp_board *board = crowd->board;

	return json_pack("{sf sf sf sf sf sf ss so}", "hit_ratio", token_hit_ratio(board->counts),
			 "block_hit_ratio", block_hit_ratio(board->counts), "serving_seconds",
			 (double)crowd->serving_ns / 1e9, "requests_per_second",
			 per_second(crowd, KVP_COUNT_REQUESTS), "bytes_per_second",
			 per_second(crowd, KVP_COUNT_SENT_BYTES) +
				 per_second(crowd, KVP_COUNT_RECEIVED_BYTES),
			 "longest_call_ms", longest_call_ms(board), "longest_call",
			 kvp_call_names[longest_call(board)], "peak_rss_bytes",
			 count_json(board->peak_rss_bytes));
}

/* Returns whether all went in. */
static bool add_tables(json_t *object, const struct kvp_crowd *crowd)
{
	const struct kvp_board *board = crowd->board;
	int failed = 0;

	for (int i = 0; i < KVP_NR_COUNTS; i++)
		failed |= json_object_set_new(object, count_keys[i], count_json(board->counts[i]));
	for (int i = 0; i < KVP_NR_FAULTS; i++)
		failed |=
			json_object_set_new(object, fault_keys[i], count_json(crowd->nr_faults[i]));
	for (int call = 0; call < KVP_NR_TIMED_CALLS; call++) {
		char key[32];

		snprintf(key, sizeof(key), "%s_ms", kvp_call_names[call]);
		failed |= json_object_set_new(object, key,
					      kvp_report_latency_json(&board->latency_ns[call]));
	}
	return !failed;
}

int kvp_crowd_print_json(const struct kvp_crowd *crowd, FILE *out)
{
	json_t *object = outcome(crowd);
	bool printed = !json_object_update_new(object, setup(crowd->config)) &&
		       !json_object_update_new(object, rates(crowd)) && add_tables(object, crowd) &&
		       !json_dumpf(object, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) &&
		       fputc('\n', out) != EOF;

	json_decref(object);
	return printed ? 0 : -1;
}
