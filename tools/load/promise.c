/*
 * promise.c - what a policy string commits the pager to.
 *
 * The bounds are read here and not asked of the pager, which is the one under test.
 */
#include "tools/load/promise.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

#define BLANKS " \t\r\n"
#define DEFAULT_BUDGET 1024
#define DEFAULT_DENSE_LAYERS 2
/*
 * ratio= has a floor. A head holds its protected tokens, of which no preset has more
 * than 64 unless asked, and up to three pages that are filling or have holes. A slot
 * also has metadata, and a sequence its token ids and a little of its own.
 */
#define FLOOR_TOKENS 64
#define FLOOR_PAGES 3
#define SLOT_BYTES 48
#define TOKEN_ID_BYTES 8
#define SEQUENCE_BYTES 4096
/*
 * Recall raises it. Each page of the archive has a summary and its place in tables, which
 * grow in leaps. Each head has that archive's last page, and reads go through staging.
 */
#define ARCHIVED_PAGE_BYTES 96
#define STAGING_SHARE 48
#define MIN_STAGING_PAGES 4

/* What follows @word at the start of @text, or NULL. As in the pager, case and blanks are free. */
static const char *after(const char *text, const char *word)
{
	text += strspn(text, BLANKS);
	return strncasecmp(text, word, strlen(word)) ? NULL : text + strlen(word);
}

/* The number that a valid @policy gives @key, or else @fallback. */
static double parameter_or(const char *policy, const char *key, double fallback)
{
	for (const char *at = strchr(policy, ':'); at; at = strchr(at + 1, ',')) {
		const char *rest = after(at + 1, key), *value = rest ? after(rest, "=") : NULL;

		if (value)
			return strtod(value, NULL);
	}
	return fallback;
}

static double parameter(const char *policy, const char *key)
{
	return parameter_or(policy, key, 0);
}

static void add_recall(struct kvp_promise *promise, const char *policy, bool is_quest)
{
	promise->recalls = true;
	promise->evicts = false;
	promise->is_exact = parameter_or(policy, "tolerance", 1) == 0;
	promise->narrows = strcasestr(policy, "f16") || (promise->ratio != 0 && !promise->is_exact);
	if (!is_quest)
		return;
	promise->has_bounds = true;
	promise->read_budget = promise->budget ? promise->budget : DEFAULT_BUDGET;
	promise->nr_dense_layers = (uint32_t)parameter_or(policy, "dense", DEFAULT_DENSE_LAYERS);
	promise->budget = 0;
}

int kvp_promise_read(struct kvp_promise *promise, const char *policy, bool has_lower_tier)
{
	bool is_quest = after(policy, "quest");
	uint32_t traits;
	int err = kvp_policy_traits(policy, &traits);

	if (err)
		return err;
	*promise = (struct kvp_promise){
		.lossy = traits & KVP_POLICY_LOSSY,
		.evicts = traits & KVP_POLICY_EVICTS,
		.projects = traits & KVP_POLICY_PROJECTS,
		.budget = (uint32_t)parameter(policy, "budget"),
		.ratio = parameter(policy, "ratio"),
		.nr_protected =
			(uint64_t)(parameter(policy, "sinks") + parameter(policy, "recent") +
				   parameter(policy, "window") + parameter(policy, "residual")),
	};
	if ((traits & KVP_POLICY_TAKES_BUDGET) && !promise->budget && promise->ratio == 0)
		promise->budget = DEFAULT_BUDGET;
	if ((traits & KVP_POLICY_RECALLS) && (has_lower_tier || is_quest))
		add_recall(promise, policy, is_quest);
	return 0;
}

uint64_t kvp_promise_max_tokens(const struct kvp_promise *promise,
				const struct kvp_seq_stats *stats)
{
	return promise->budget ? promise->budget * stats->nr_streams : UINT64_MAX;
}

static uint64_t recall_floor_bytes(const struct kvp_promise *promise,
				   const struct kvp_geometry *geometry,
				   const struct kvp_seq_stats *stats, uint64_t ratio_bytes)
{
	uint64_t page_tokens = kvp_geometry_page_tokens(geometry);
	uint64_t element_bytes = promise->narrows ? 2 : kvp_geometry_element_bytes(geometry);
	uint64_t page_bytes =
		page_tokens * element_bytes * (geometry->key_dim + geometry->value_dim);
	uint64_t sketch_bytes = page_tokens * (kvp_round_up(geometry->key_dim, 16) / 8 + 1);
	uint64_t summary_bytes = promise->has_bounds ? 4 * geometry->key_dim : sketch_bytes;
	uint64_t head_bytes =
		kvp_div_up(stats->nr_tokens, page_tokens) * (summary_bytes + ARCHIVED_PAGE_BYTES);

	return stats->nr_streams * (head_bytes + page_bytes) +
	       kvp_max(ratio_bytes / STAGING_SHARE, MIN_STAGING_PAGES * page_bytes);
}

uint64_t kvp_promise_max_footprint(const struct kvp_promise *promise,
				   const struct kvp_geometry *geometry,
				   const struct kvp_seq_stats *stats)
{
	uint64_t page_tokens = kvp_geometry_page_tokens(geometry);
	uint64_t nr_slots = FLOOR_TOKENS + promise->nr_protected + FLOOR_PAGES * page_tokens;
	uint64_t slot_bytes = 2 * (geometry->key_dim + geometry->value_dim) + SLOT_BYTES;
	uint64_t floor_bytes = stats->nr_streams * nr_slots * slot_bytes +
			       (uint64_t)stats->nr_tokens * TOKEN_ID_BYTES + SEQUENCE_BYTES;
	uint64_t ratio_bytes;

	if (promise->ratio == 0)
		return UINT64_MAX;
	ratio_bytes = (uint64_t)((double)stats->dense_16bit_bytes / promise->ratio);
	if (promise->recalls)
		floor_bytes += recall_floor_bytes(promise, geometry, stats, ratio_bytes);
	return kvp_max(ratio_bytes, floor_bytes);
}
