/* report.c - the results of a replay, for people and for programs. */
#include "tools/replay/report.h"

#include <inttypes.h>

#include "base/util.h"
#include "cli/text.h"

const char *const kvp_replay_rules[KVP_REPLAY_NR_RULES] = {
	[KVP_REPLACE_LEARNED] = "learned",
	[KVP_REPLACE_LRU] = "lru",
	[KVP_REPLAY_OPTIMUM] = "optimum",
};

static const int columns[] = { KVP_REPLACE_LRU, KVP_REPLACE_LEARNED, KVP_REPLAY_OPTIMUM };

/* Of a cache that never evicts: only each block's first use misses. */
static double unbounded_hit_ratio(const struct kvp_trace *trace)
{
	return trace->nr_blocks ? 1 - (double)trace->nr_distinct / (double)trace->nr_blocks : 0;
}

static uint64_t size_of(const struct kvp_replay *replay, uint64_t nr_blocks)
{
	return nr_blocks * replay->block_bytes;
}

static void print_blocks(const struct kvp_replay *replay, uint64_t nr_blocks, FILE *out)
{
	fprintf(out, "%" PRIu64 " blocks", nr_blocks);
	if (replay->block_bytes)
		fprintf(out, " (%s)", kvp_size_format(size_of(replay, nr_blocks)).text);
}

static void print_trace(const struct kvp_replay *replay, FILE *out)
{
	const struct kvp_trace *trace = &replay->trace;

	fputs("trace      ", out);
	kvp_text_print(out, replay->path);
	fprintf(out, "\nrequests   %" PRIu64 ", for %" PRIu64 " blocks of %u tokens\n",
		trace->nr_requests, trace->nr_blocks, trace->block_tokens);
	fputs("unbounded  ", out);
	print_blocks(replay, trace->nr_distinct, out);
	fprintf(out, " would hit %.2f%%\n", 100 * unbounded_hit_ratio(trace));
}

static void print_one(const struct kvp_replay *replay, FILE *out)
{
	const struct kvp_replay_counts *counts = &replay->rows[0].counts[replay->replacement];

	fputs("cache      ", out);
	print_blocks(replay, replay->rows[0].capacity_blocks, out);
	fprintf(out, ", %s; %" PRIu64 " evictions\n", kvp_replay_rules[replay->replacement],
		counts->evictions);
	fprintf(out, "hits       %" PRIu64 " blocks, %.2f%%\n", counts->hit_blocks,
		100 * kvp_replay_hit_ratio(counts));
}

static void print_table(const struct kvp_replay *replay, FILE *out)
{
	fprintf(out, "\n%10s%s", "blocks", replay->block_bytes ? "        size" : "");
	for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
		fprintf(out, "%10s", kvp_replay_rules[columns[i]]);
	for (const struct kvp_replay_row *row = replay->rows; row < replay->rows + replay->nr_rows;
	     row++) {
		fprintf(out, "\n%10" PRIu64, row->capacity_blocks);
		if (replay->block_bytes)
			fprintf(out, "%12s",
				kvp_size_format(size_of(replay, row->capacity_blocks)).text);
		for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
			fprintf(out, "%9.2f%%",
				100 * kvp_replay_hit_ratio(&row->counts[columns[i]]));
	}
	fputc('\n', out);
}

void kvp_replay_print(const struct kvp_replay *replay, FILE *out)
{
	print_trace(replay, out);
	if (replay->compares)
		print_table(replay, out);
	else
		print_one(replay, out);
	if (replay->trace.lengths_only)
		fputs("\nThis trace gives only the lengths of prompts, not which share a prefix, "
		      "so "
		      "nothing can hit.\nTo size a cache, use a trace with hash_ids.\n",
		      out);
}

/* Adds the members of @more, which it consumes. NULL, for a failure, spreads. */
static json_t *merge(json_t *object, json_t *more)
{
	if (!json_object_update_new(object, more))
		return object;
	json_decref(object);
	return NULL;
}

static json_t *counts_json(const struct kvp_replay_counts *counts)
{
	return json_pack("{sI sf sI}", "hit_blocks", (json_int_t)counts->hit_blocks, "hit_ratio",
			 kvp_replay_hit_ratio(counts), "evictions", (json_int_t)counts->evictions);
}

static json_t *row_json(const struct kvp_replay *replay, const struct kvp_replay_row *row)
{
	json_t *object = json_pack("{sI}", "capacity_blocks", (json_int_t)row->capacity_blocks);

	if (replay->block_bytes)
		object =
			merge(object, json_pack("{sI}", "capacity_bytes",
						(json_int_t)size_of(replay, row->capacity_blocks)));
	object = merge(object, counts_json(&row->counts[replay->replacement]));
	object = merge(object,
		       json_pack("{sI}", "learner_bytes",
				 (json_int_t)row->counts[replay->replacement].learner_bytes));
	for (size_t i = 0; replay->compares && i < ARRAY_SIZE(columns); i++)
		object = merge(object, json_pack("{so}", kvp_replay_rules[columns[i]],
						 counts_json(&row->counts[columns[i]])));
	return object;
}

static json_t *rows_json(const struct kvp_replay *replay)
{
	json_t *rows = json_array();

	for (uint32_t i = 0; i < replay->nr_rows; i++) {
		if (json_array_append_new(rows, row_json(replay, &replay->rows[i]))) {
			json_decref(rows);
			return NULL;
		}
	}
	return json_pack("{so}", "rows", rows);
}

bool kvp_replay_print_json(const struct kvp_replay *replay, FILE *out)
{
	const struct kvp_trace *trace = &replay->trace;
	json_t *report = json_pack(
		"{so sI sI sI sI sb sf ss}", "trace", kvp_text_json(replay->path), "requests",
		(json_int_t)trace->nr_requests, "blocks", (json_int_t)trace->nr_blocks,
		"distinct_blocks", (json_int_t)trace->nr_distinct, "block_tokens",
		(json_int_t)trace->block_tokens, "lengths_only", trace->lengths_only,
		"unbounded_hit_ratio", unbounded_hit_ratio(trace), "replacement",
		kvp_replay_rules[replay->replacement]);
	bool written;

	report = merge(report,
		       replay->compares ? rows_json(replay) : row_json(replay, replay->rows));
	written = report && !json_dumpf(report, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) &&
		  fputc('\n', out) != EOF;
	json_decref(report);
	return written;
}
