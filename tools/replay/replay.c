/* replay.c - kvpager replay: a trace's hit ratio at one capacity, or at many. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "cli/options.h"
#include "cli/text.h"
#include "tools/commands.h"
#include "tools/replay/report.h"

#define COMMAND "replay"
#define SWEEP_ROWS 10
/* So that no capacity's size passes 2^63 bytes. */
#define MAX_BLOCK_BYTES (2 * GIB)

struct options {
	const char *capacities;
	uint32_t block_tokens;
	bool sweep, json;
};

/* In the order of enum kvp_replacement. */
static const char *const replacements[] = { "learned", "lru", NULL };

static void print_notes(FILE *out)
{
	fputs("\nA request hits the longest cached prefix of its blocks. Then all of them are "
	      "cached, and the\ncache is trimmed. Several capacities, or --sweep, show lru, "
	      "learned "
	      "and the offline optimum.\n"
	      "\nExample:\n  kvpager replay trace.jsonl --sweep --block-bytes 64M\n",
	      out);
}

/* Returns the end of the number, or NULL if there is none in range. */
static const char *parse_capacity(const char *text, uint64_t *nr_blocks)
{
	char *end;

	text += strspn(text, " ");
	if (!isdigit((unsigned char)*text))
		return NULL;
	*nr_blocks = kvp_min(strtoull(text, &end, 10), UINT64_C(1) << 32);
	if (*end && strchr("kKM", *end))
		*nr_blocks *= *end++ == 'M' ? MIB : KIB;
	return *nr_blocks && *nr_blocks <= UINT32_MAX ? end + strspn(end, " ") : NULL;
}

/* "10,000" is refused, for its 000, rather than run as two capacities. */
static int parse_capacities(struct kvp_replay *replay, const char *list)
{
	for (const char *at = list;; at++) {
		if (replay->nr_rows == KVP_REPLAY_MAX_ROWS)
			return kvp_usage_error(COMMAND,
					       "--capacity-blocks: more than %d capacities",
					       KVP_REPLAY_MAX_ROWS);
		at = parse_capacity(at, &replay->rows[replay->nr_rows++].capacity_blocks);
		if (!at || (*at && *at != ','))
			return kvp_usage_error(
				COMMAND,
				"--capacity-blocks '%.200s': expected whole numbers from 1 "
				"to %u, such as 5000 or 4k,16k,64k",
				list, UINT32_MAX);
		if (!*at)
			return 0;
	}
}

static int check_options(struct kvp_replay *replay, const struct options *options)
{
	if (!replay->path)
		return kvp_usage_error(COMMAND, "name a TRACE file, or - for standard input");
	if (options->sweep && options->capacities)
		return kvp_usage_error(COMMAND, "--sweep chooses its own --capacity-blocks");
	if (!options->sweep && !options->capacities)
		return kvp_usage_error(COMMAND, "give --capacity-blocks N, or --sweep");
	return options->sweep ? 0 : parse_capacities(replay, options->capacities);
}

static bool parse(struct kvp_replay *replay, struct options *options, int argc, char **argv,
		  int *exit_status)
{
	const struct kvp_option table[] = {
		{ "trace", "TRACE", "Mooncake JSON or Azure CSV; - for standard input",
		  .string = &replay->path, .operand = true },
		{ "capacity-blocks", "N[,N]...", "blocks that the cache holds",
		  .string = &options->capacities },
		{ "sweep", NULL, "try capacities up to one that holds every block",
		  .flag = &options->sweep },
		{ "replacement", "NAME", "what is evicted first", .choice = &replay->replacement,
		  .choices = replacements },
		{ "block-bytes", "SIZE", "KV of one block, to show capacities as sizes",
		  .size = &replay->block_bytes, .min = 1, .max = MAX_BLOCK_BYTES },
		{ "block-tokens", "N", "tokens in a block (default 512, or what fits the trace)",
		  .count = &options->block_tokens, .min = 1 },
		{ "json", NULL, "print the report as one JSON object", .flag = &options->json },
	};
	const struct kvp_command command = {
		.name = COMMAND,
		.summary = "Run a trace through the prefix cache's replacement, without payloads.",
		.options = table,
		.nr_options = ARRAY_SIZE(table),
		.print_notes = print_notes,
	};

	if (!kvp_options_parse(&command, argc, argv, exit_status))
		return false;
	*exit_status = check_options(replay, options);
	return !*exit_status;
}

/* Powers of two, up to the first that holds every block. */
static void choose_capacities(struct kvp_replay *replay)
{
	uint64_t largest = 1;

	while (largest < replay->trace.nr_distinct)
		largest *= 2;
	for (uint64_t nr_blocks = kvp_max(largest >> (SWEEP_ROWS - 1), 1); nr_blocks <= largest;
	     nr_blocks *= 2)
		replay->rows[replay->nr_rows++].capacity_blocks = nr_blocks;
}

static int run_row(const struct kvp_replay *replay, struct kvp_replay_row *row)
{
	int err = 0;

	for (int rule = 0; !err && rule < KVP_REPLAY_OPTIMUM; rule++)
		if (replay->compares || rule == replay->replacement)
			err = kvp_replay_trace(&replay->trace, row->capacity_blocks, rule,
					       &row->counts[rule]);
	if (err || !replay->compares)
		return err;
	return kvp_replay_optimum(&replay->trace, row->capacity_blocks,
				  &row->counts[KVP_REPLAY_OPTIMUM]);
}

static int run(struct kvp_replay *replay, const struct options *options)
{
	int err = 0;

	if (options->sweep)
		choose_capacities(replay);
	replay->compares = options->sweep || replay->nr_rows > 1;
	for (uint32_t i = 0; !err && i < replay->nr_rows; i++)
		err = run_row(replay, &replay->rows[i]);
	if (err)
		return err;
	if (!options->json)
		kvp_replay_print(replay, stdout);
	else if (!kvp_replay_print_json(replay, stdout))
		return kvp_fail(-EIO, "cannot write the report");
	return 0;
}

int kvp_replay_main(int argc, char **argv)
{
	struct kvp_replay replay = { .replacement = KVP_REPLACE_LEARNED };
	struct options options = { 0 };
	int err, status;

	if (!parse(&replay, &options, argc, argv, &status))
		return status;
	err = kvp_trace_read(replay.path, options.block_tokens, &replay.trace);
	if (err) {
		kvp_complain(COMMAND, kvp_error_message());
		return err == -ENOMEM ? KVP_EXIT_FAILURE : KVP_EXIT_USAGE;
	}
	kvp_trace_print_notes(&replay.trace, COMMAND);
	err = run(&replay, &options);
	if (err)
		kvp_complain(COMMAND, kvp_error_message());
	kvp_trace_free(&replay.trace);
	return err ? KVP_EXIT_FAILURE : KVP_EXIT_OK;
}
