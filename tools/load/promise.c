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
/* ratio= has a floor of four 16-bit pages for each head; the fifth is for their metadata. */
#define FLOOR_PAGES 5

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
	uint64_t page_bytes = page_tokens * (geometry->key_dim + geometry->value_dim) * 2;

	if (promise->ratio == 0)
		return UINT64_MAX;
	return kvp_max((uint64_t)((double)stats->dense_16bit_bytes / promise->ratio),
		       FLOOR_PAGES * page_bytes * stats->nr_streams);
}
