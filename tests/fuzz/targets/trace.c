/* trace.c - a trace is refused by name, or keeps the promises of trace.h and can be written back.
 */
#include "tools/trace/trace.h"

#include <math.h>

#include "tests/fuzz/harness/fuzz.h"

/* A short row of lengths can ask for millions of blocks, so a first reading takes large ones. */
#define LARGE_BLOCK_TOKENS (1u << 24)
#define MAX_TOKENS 1000000

static void check(const struct kvp_trace *trace)
{
	uint32_t *parents = allocate((trace->nr_distinct + 1) * sizeof(*parents)), nr_seen = 0;
	uint64_t nr_blocks = 0;

	require(trace->nr_requests && isfinite(trace->duration_s));
	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		const struct kvp_trace_request *request = &trace->requests[i];
		const uint32_t *ids = kvp_trace_blocks(trace, request);

		require(request->first_block == nr_blocks);
		require(request->nr_blocks <= trace->max_request_blocks);
		require(request->time_s >= 0 && request->time_s <= trace->duration_s);
		for (uint32_t j = 0; j < request->nr_blocks; j++) {
			uint32_t parent = j ? ids[j - 1] + 1 : 0;

			require(ids[j] <= nr_seen && ids[j] < trace->nr_distinct);
			if (ids[j] == nr_seen)
				parents[nr_seen++] = parent;
			require(parents[ids[j]] == parent);
		}
		nr_blocks += request->nr_blocks;
	}
	require(nr_blocks == trace->nr_blocks && nr_seen == trace->nr_distinct);
	free(parents);
}

static void write_back(FILE *out, const struct kvp_trace *trace, bool is_table)
{
	fputs(is_table ? "input_length;output_length;hash_ids\r\n" : "", out);
	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		const struct kvp_trace_request *request = &trace->requests[i];

		fprintf(out,
			is_table ? "%u;%u;[" :
				   "{\"input_length\":%u,\"output_length\":%u,\"hash_ids\":[",
			request->input_tokens, request->output_tokens);
		for (uint32_t j = 0; j < request->nr_blocks; j++)
			fprintf(out, "%s%u", j ? "," : "", kvp_trace_blocks(trace, request)[j]);
		fputs(is_table ? "]\r\n" : "]}\n", out);
	}
	fflush(out);
}

static void check_round_trip(const struct kvp_trace *trace, bool is_table)
{
	struct kvp_trace again;
	struct stream file;

	stream_open(&file);
	write_back(file.out, trace, is_table);
	require_ok(
		kvp_trace_read(as_file(file.bytes, file.len_bytes), trace->block_tokens, &again));
	stream_close(&file);
	require(again.nr_requests == trace->nr_requests && again.nr_blocks == trace->nr_blocks);
	require(!memcmp(again.blocks, trace->blocks, trace->nr_blocks * sizeof(*trace->blocks)));
	for (uint64_t i = 0; i < trace->nr_requests; i++)
		require(again.requests[i].input_tokens == trace->requests[i].input_tokens &&
			again.requests[i].output_tokens == trace->requests[i].output_tokens &&
			again.requests[i].ends_partial == trace->requests[i].ends_partial);
	kvp_trace_free(&again);
}

static void run(struct input input)
{
	const char *path = as_file(input.at, input.len_bytes);
	struct kvp_trace trace;
	uint64_t nr_tokens = 0;
	int err = kvp_trace_read(path, LARGE_BLOCK_TOKENS, &trace);

	if (err) {
		require(err == -EINVAL && !strncmp(kvp_error_message(), path, strlen(path)));
		return;
	}
	for (uint64_t i = 0; i < trace.nr_requests; i++)
		nr_tokens += trace.requests[i].input_tokens;
	if (!trace.lengths_only || nr_tokens <= MAX_TOKENS) {
		kvp_trace_free(&trace);
		require_ok(kvp_trace_read(path, 0, &trace));
	}
	check(&trace);
	check_round_trip(&trace, input.len_bytes % 2);
	kvp_trace_free(&trace);
}

static void start(void)
{
	struct stream utf16;

	stream_open(&utf16);
	fputs("\xff\xfe", utf16.out);
	for (const char *at = "ContextTokens\tGeneratedTokens\r\n7\t1\r\n"; *at; at++)
		fprintf(utf16.out, "%c%c", *at, 0);
	stream_add_as_seed(&utf16);
}

const struct target trace_target = {
	.name = "trace",
	.quick_runs = 4000,
	.max_bytes = 2048,
	.seeds = TEXTS(
		"{\"timestamp\": 0, \"input_length\": 1300, \"output_length\": 5, \"hash_ids\": "
		"[7, 8, 9]}\n"
		"{\"timestamp\": 1.5e3, \"input_length\": \"1,024\", \"output_length\": 6.0, "
		"\"hash_ids\": [7.0, \"x\", 18446744073709551616,], \"loss\": NaN}\n",
		"# note\n```json\n[{\"ContextTokens\": 32, \"hash_ids\": \"[1, 2]\"},\n"
		" {\"input_length\": 0, \"hash_ids\": []}]\n```\n",
		"Monday\n\nTIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,1300,5\n"
		"\"17 Nov 2023 6:15 PM\",\"1,300\",2\nTotal,2600,7\n",
		"Timestamp (UTC);Request tokens;Response tokens\r\n16.11.23 18:15;1.300;2\r\n"
		"01.12.23 00:00;1 300;2.000\r\n\x1a",
		"| arrived_at | input_length | hash_ids |\n|---|---|---|\n| 15:46.7 | 600 | [1, 2] "
		"|\n"
		"| 00:01.0 | 512 | [1] |\n",
		"timestamp num_prefill_tokens num_decode_tokens\n1700179198.25 9 1\n1700179199 8 "
		"2\n"),
	.words = TEXTS("timestamp", "input_length", "output_length", "hash_ids", "null", "Infinity",
		       "\\u0000", "\"\"", "\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\xaf", "2147483647",
		       "+01:00", "Thu ", "//", "\x1f\x8b", "PAR1"),
	.start = start,
	.run = run,
};
