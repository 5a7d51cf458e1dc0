/* index.c - a chained hash table over cryptographic keys. */
#include "blockstore/index.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/pages.h"
#include "base/random.h"
#include "base/util.h"

#define MIN_BUCKETS 16
/* From here on the buckets get huge pages, or each look-up would miss the TLB as well. */
#define MAPPED_BYTES (2 * MIB)

static struct kvp_index_node **bucket_of(const struct kvp_index *index, const struct kvp_key *key)
{
	return &index->buckets[kvp_key_hash(key) * index->multiplier >>
			       (64 - __builtin_ctzll(index->nr_buckets))];
}

uint64_t kvp_index_ideal_buckets(const struct kvp_index *index, uint64_t nr_entries)
{
	uint64_t nr_buckets = MIN_BUCKETS;

	if (nr_entries <= index->nr_buckets && nr_entries >= index->nr_buckets / 8)
		return index->nr_buckets;
	while (nr_buckets < nr_entries)
		nr_buckets *= 2;
	return nr_buckets;
}

static struct kvp_index_node **allocate_buckets(uint64_t nr_buckets)
{
	uint64_t len_bytes = kvp_index_bytes(nr_buckets);

	return len_bytes < MAPPED_BYTES ? calloc(1, len_bytes) : kvp_pages_map(len_bytes);
}

static void free_buckets(struct kvp_index *index)
{
	if (kvp_index_bytes(index->nr_buckets) < MAPPED_BYTES)
		free(index->buckets);
	else
		munmap(index->buckets, kvp_index_bytes(index->nr_buckets));
}

int kvp_index_resize(struct kvp_index *index, uint64_t nr_buckets)
{
	struct kvp_index resized = { .nr_buckets = nr_buckets };

	if (nr_buckets == index->nr_buckets)
		return 0;
	if (nr_buckets) {
		resized.buckets = allocate_buckets(nr_buckets);
		if (!resized.buckets)
			return kvp_fail(-ENOMEM, "the system refused memory for an index");
		resized.multiplier = kvp_mix64(kvp_now_ns() ^ (uintptr_t)resized.buckets) | 1;
	}
	for (uint64_t i = 0; nr_buckets && i < index->nr_buckets; i++) {
		for (struct kvp_index_node *node = index->buckets[i], *next; node; node = next) {
			next = node->next;
			kvp_index_add(&resized, node);
		}
	}
	free_buckets(index);
	*index = resized;
	return 0;
}

struct kvp_index_node *kvp_index_find(const struct kvp_index *index, const struct kvp_key *key)
{
	struct kvp_index_node *node = index->nr_entries ? *bucket_of(index, key) : NULL;

	while (node && !kvp_key_equal(&node->key, key))
		node = node->next;
	return node;
}

void kvp_index_prefetch_bucket(const struct kvp_index *index, const struct kvp_key *key)
{
	if (index->nr_entries)
		__builtin_prefetch(bucket_of(index, key));
}

void kvp_index_prefetch_node(const struct kvp_index *index, const struct kvp_key *key)
{
	const struct kvp_index_node *node = index->nr_entries ? *bucket_of(index, key) : NULL;

	if (node)
		__builtin_prefetch(node);
}

void kvp_index_add(struct kvp_index *index, struct kvp_index_node *node)
{
	struct kvp_index_node **bucket = bucket_of(index, &node->key);

	node->next = *bucket;
	*bucket = node;
	index->nr_entries++;
}

void kvp_index_remove(struct kvp_index *index, struct kvp_index_node *node)
{
	struct kvp_index_node **link = bucket_of(index, &node->key);

	while (*link != node)
		link = &(*link)->next;
	*link = node->next;
	index->nr_entries--;
}
