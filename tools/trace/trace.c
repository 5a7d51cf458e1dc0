/* trace.c - read a trace of any format, and work out what only the whole of it shows. */
#include "tools/trace/trace.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "cli/text.h"
#include "tools/trace/formats.h"
#include "tools/trace/source.h"

#define MAX_TITLE_LINES 100
#define MAX_GUESSED_BLOCK_TOKENS 65536

/* Some traces name the last, partial block, and some leave it out. */
static bool fits(const struct kvp_trace_request *request, uint32_t block_tokens)
{
	return request->nr_blocks == kvp_div_up(request->input_tokens, block_tokens) ||
	       request->nr_blocks == request->input_tokens / block_tokens;
}

static uint64_t count_misfits(const struct kvp_trace *trace, uint32_t block_tokens)
{
	uint64_t nr_misfits = 0;

	for (uint64_t i = 0; i < trace->nr_requests; i++)
		nr_misfits += !fits(&trace->requests[i], block_tokens);
	return nr_misfits;
}

static uint32_t guess_block_tokens(struct kvp_reader *reader)
{
	const struct kvp_trace *trace = reader->trace;

	if (!count_misfits(trace, KVP_TRACE_BLOCK_TOKENS))
		return KVP_TRACE_BLOCK_TOKENS;
	for (uint32_t tokens = MAX_GUESSED_BLOCK_TOKENS; tokens; tokens /= 2) {
		if (!count_misfits(trace, tokens)) {
			kvp_reader_note(reader, "its lengths and ids fit blocks of %u tokens",
					tokens);
			return tokens;
		}
	}
	return KVP_TRACE_BLOCK_TOKENS;
}

static void find_partial_blocks(struct kvp_reader *reader)
{
	struct kvp_trace *trace = reader->trace;
	uint32_t tokens = trace->block_tokens;
	bool noted = false;

	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		struct kvp_trace_request *request = &trace->requests[i];

		if (fits(request, tokens)) {
			request->ends_partial = request->nr_blocks > request->input_tokens / tokens;
		} else if (!noted) {
			noted = true;
			reader->line = reader->lines[i];
			kvp_reader_note(reader,
					"%u ids do not fit %u tokens in blocks of %u; in %" PRIu64
					" such requests each id counts as a whole block (see "
					"--block-tokens)",
					request->nr_blocks, request->input_tokens, tokens,
					count_misfits(trace, tokens));
		}
	}
}

static void start_times_at_zero(struct kvp_reader *reader)
{
	struct kvp_trace *trace = reader->trace;
	double earliest_s = trace->requests[0].time_s;
	bool noted = false;

	for (uint64_t i = 1; i < trace->nr_requests; i++) {
		earliest_s = fmin(earliest_s, trace->requests[i].time_s);
		if (!noted && trace->requests[i].time_s < trace->requests[i - 1].time_s) {
			noted = true;
			reader->line = reader->lines[i];
			kvp_reader_note(reader, "time goes back; requests run in the file's order");
		}
	}
	for (uint64_t i = 0; i < trace->nr_requests; i++) {
		trace->requests[i].time_s -= earliest_s;
		trace->duration_s = fmax(trace->duration_s, trace->requests[i].time_s);
	}
}

static int refuse_format(struct kvp_reader *reader, const char *text)
{
	reader->line = 1;
	for (; isspace((unsigned char)*text); text++)
		reader->line += *text == '\n';
	return kvp_reader_fail(
		reader,
		"'%.*s' begins no trace; expected JSON objects with input_length and "
		"hash_ids, or a header like TIMESTAMP,ContextTokens,GeneratedTokens",
		(int)kvp_min(strcspn(text, "\n"), 60), text);
}

/* Moves *@start to the line where a format begins. */
static int skip_title(struct kvp_reader *reader, char **start)
{
	char *text = *start;
	bool noted = false;

	for (reader->line = 1; *text && reader->line <= MAX_TITLE_LINES; reader->line++) {
		size_t len = strcspn(text, "\n");

		if (kvp_trace_starts_json(text) || kvp_trace_starts_table(text)) {
			*start = text;
			return 0;
		}
		/* A request that has lost its start must not pass for a title. */
		if (!kvp_reader_is_remark(text) && memchr(text, '}', len))
			return kvp_reader_fail(
				reader, "the line ends a request but does not start with '{'");
		if (!noted && strspn(text, " \t") < len && !kvp_reader_is_remark(text)) {
			noted = true;
			kvp_reader_note(reader, "skipped as a title: '%.*s'", (int)kvp_min(len, 60),
					text);
		}
		text += len + (text[len] == '\n');
	}
	return refuse_format(reader, *start);
}

static int read_requests(struct kvp_reader *reader, char *text)
{
	struct kvp_times times = { 0 };
	int err = skip_title(reader, &text);

	if (!err && kvp_trace_starts_json(text))
		err = kvp_trace_parse_json(reader, &times, text);
	else if (!err)
		err = kvp_trace_parse_table(reader, &times, text);
	if (!err)
		err = kvp_times_finish(reader, &times);
	kvp_times_free(&times);
	return err;
}

static int parse(struct kvp_reader *reader, char *text)
{
	struct kvp_trace *trace = reader->trace;
	bool guess = !trace->block_tokens;
	int err;

	if (!text[strspn(text, " \t\n")])
		return kvp_reader_fail(reader, "it is empty");
	if (guess)
		trace->block_tokens = KVP_TRACE_BLOCK_TOKENS;
	err = read_requests(reader, text);
	if (err)
		return err;
	reader->line = 0;
	if (!trace->nr_requests)
		return kvp_reader_fail(reader, "it has no requests");
	if (guess)
		trace->block_tokens = guess_block_tokens(reader);
	find_partial_blocks(reader);
	start_times_at_zero(reader);
	return 0;
}

int kvp_trace_read(const char *path, uint32_t block_tokens, struct kvp_trace *trace)
{
	struct kvp_reader reader = {
		.name = strcmp(path, "-") ? path : "standard input",
		.trace = trace,
	};
	char *text = NULL;
	int err;

	*trace = (struct kvp_trace){ .block_tokens = block_tokens };
	err = kvp_source_read(&reader, path, &text);
	if (!err)
		err = parse(&reader, text);
	free(text);
	kvp_reader_free(&reader);
	if (err)
		kvp_trace_free(trace);
	return err;
}

void kvp_trace_free(struct kvp_trace *trace)
{
	free(trace->requests);
	free(trace->blocks);
	*trace = (struct kvp_trace){ 0 };
}

void kvp_trace_print_notes(const struct kvp_trace *trace, const char *command)
{
	for (uint32_t i = 0; i < trace->nr_notes; i++)
		kvp_complain(command, trace->notes[i]);
}
