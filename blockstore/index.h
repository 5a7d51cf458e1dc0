/* index.h - find entries by key. Their owner embeds the nodes, and does the locking. */
#ifndef KVP_BLOCKSTORE_INDEX_H
#define KVP_BLOCKSTORE_INDEX_H

#include "blockstore/key.h"

struct kvp_index_node {
	struct kvp_key key;
	struct kvp_index_node *next;
};

/* All zeros is an empty index, which needs buckets before its first entry. */
struct kvp_index {
	struct kvp_index_node **buckets;
	uint64_t nr_buckets; /* a power of two */
	uint64_t nr_entries;
	uint64_t multiplier; /* random, so that nobody can choose keys that share a bucket */
};

static inline uint64_t kvp_index_bytes(uint64_t nr_buckets)
{
	return nr_buckets * sizeof(void *);
}

/* The buckets that suit @nr_entries: the present ones, unless they are far off. */
uint64_t kvp_index_ideal_buckets(const struct kvp_index *index, uint64_t nr_entries);

/* The only call that allocates. 0 frees an empty index. After -ENOMEM it works as before. */
int kvp_index_resize(struct kvp_index *index, uint64_t nr_buckets);

struct kvp_index_node *kvp_index_find(const struct kvp_index *index, const struct kvp_key *key);

/* For a batch of keys: ask for all their buckets, then for what is in them, then look them up. */
void kvp_index_prefetch_bucket(const struct kvp_index *index, const struct kvp_key *key);
void kvp_index_prefetch_node(const struct kvp_index *index, const struct kvp_key *key);

/* Its key must not be there. */
void kvp_index_add(struct kvp_index *index, struct kvp_index_node *node);
void kvp_index_remove(struct kvp_index *index, struct kvp_index_node *node);

#endif
