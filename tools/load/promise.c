/*
 * promise.c - what a policy string commits the pager to.
 *
 * The bounds are read here and not asked of the pager, which is the one under test.
 */
#include "tools/load/promise.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

#define DEFAULT_BUDGET 1024
#define DEFAULT_PAGE_TOKENS 32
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

/* The number after @key in a valid @policy, or 0. */
static double parameter(const char *policy, const char *key)
{
	for (const char *at = strchr(policy, ':'); at; at = strchr(at + 1, ','))
		if (!strncmp(at + 1, key, strlen(key)))
			return strtod(at + 1 + strlen(key), NULL);
	return 0;
}

int kvp_promise_read(struct kvp_promise *promise, const char *policy)
{
	uint32_t traits;
	int err = kvp_policy_traits(policy, &traits);

	if (err)
		return err;
	*promise = (struct kvp_promise){
		.lossy = traits & KVP_POLICY_LOSSY,
		.evicts = traits & KVP_POLICY_EVICTS,
		.budget = (uint32_t)parameter(policy, "budget="),
		.ratio = parameter(policy, "ratio="),
		.nr_protected =
			(uint64_t)(parameter(policy, "sinks=") + parameter(policy, "recent=") +
				   parameter(policy, "window=") + parameter(policy, "residual=")),
	};
	if ((traits & KVP_POLICY_TAKES_BUDGET) && !promise->budget && promise->ratio == 0)
		promise->budget = DEFAULT_BUDGET;
	return 0;
}

uint64_t kvp_promise_max_tokens(const struct kvp_promise *promise,
				const struct kvp_seq_stats *stats)
{
	return promise->budget ? promise->budget * stats->nr_streams : UINT64_MAX;
}

uint64_t kvp_promise_max_footprint(const struct kvp_promise *promise,
				   const struct kvp_geometry *geometry,
				   const struct kvp_seq_stats *stats)
{
	uint64_t page_tokens = geometry->page_tokens ? geometry->page_tokens : DEFAULT_PAGE_TOKENS;
	uint64_t nr_slots = FLOOR_TOKENS + promise->nr_protected + FLOOR_PAGES * page_tokens;
	uint64_t slot_bytes = 2 * (geometry->key_dim + geometry->value_dim) + SLOT_BYTES;

	if (promise->ratio == 0)
		return UINT64_MAX;
	return kvp_max((uint64_t)((double)stats->dense_16bit_bytes / promise->ratio),
		       stats->nr_streams * nr_slots * slot_bytes +
			       (uint64_t)stats->nr_tokens * TOKEN_ID_BYTES + SEQUENCE_BYTES);
}
