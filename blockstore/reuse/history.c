/*
 * history.c - a table of tags that is resized without their hashes.
 *
 * A hash's low bits choose the set, by linear hashing, and the tag holds the next ones
 * under a leading 1. A split spends the tag's lowest bit, and a merge gives it back.
 * A block gets a whole tag again at its next use.
 */
#include "blockstore/reuse/history.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"

#define TAG_BITS 17
/* A tag with fewer would match too many strangers. */
#define MIN_TAG_BITS 7

_Static_assert(sizeof(struct kvp_use) == 10, "the docs give this size");

struct place {
	struct kvp_history_set *set;
	uint32_t tag;
};

static unsigned log2_floor(uint64_t value)
{
	return 63 - __builtin_clzll(value);
}

static struct place place_of(const struct kvp_history *history, uint64_t block)
{
	uint64_t hash = kvp_mix64(block);
	unsigned bits = log2_floor(history->nr_sets);
	uint64_t nr_whole = UINT64_C(1) << bits;

	bits += nr_whole + (hash & (nr_whole - 1)) < history->nr_sets; /* its set has been split */
	return (struct place){
		.set = &history->sets[hash & ((UINT64_C(1) << bits) - 1)],
		.tag = (hash >> bits & ((1u << TAG_BITS) - 1)) | 1u << TAG_BITS,
	};
}

void kvp_history_prefetch(const struct kvp_history *history, uint64_t block)
{
	const struct kvp_use *uses = place_of(history, block).set->uses;

	__builtin_prefetch(uses);
	__builtin_prefetch(&uses[KVP_HISTORY_WAYS - 1].depth + 1);
}

struct kvp_use *kvp_history_find(const struct kvp_history *history, uint64_t block)
{
	struct place place = place_of(history, block);

	for (int way = 0; way < KVP_HISTORY_WAYS; way++) {
		uint32_t tag = place.set->uses[way].tag;

		if (tag && !((tag ^ place.tag) & ((1u << log2_floor(tag)) - 1)))
			return &place.set->uses[way];
	}
	return NULL;
}

static uint64_t staleness_of(const struct kvp_use *use, uint32_t now)
{
	return use->tag ? (uint64_t)(uint32_t)(now - use->time) << 16 | use->depth : UINT64_MAX;
}

static struct kvp_use *stalest_in(struct kvp_history_set *set, uint32_t now)
{
	struct kvp_use *stalest = set->uses;
	uint64_t most = 0;

	for (int way = 0; way < KVP_HISTORY_WAYS; way++) {
		uint64_t staleness = staleness_of(&set->uses[way], now);

		stalest = staleness > most ? &set->uses[way] : stalest;
		most = kvp_max(most, staleness);
	}
	return stalest;
}

static void replace(struct kvp_history *history, struct kvp_use *entry, struct kvp_use use)
{
	if (entry->tag)
		history->forget(history, entry);
	*entry = use;
}

static uint64_t twin_of(uint64_t index)
{
	return index - (UINT64_C(1) << log2_floor(index));
}

static void split_set(struct kvp_history *history)
{
	struct kvp_use *low = history->sets[twin_of(history->nr_sets)].uses;
	struct kvp_use *high = history->sets[history->nr_sets++].uses;
	int nr_low = 0, nr_high = 0;

	memset(high, 0, sizeof(struct kvp_history_set));
	for (int way = 0; way < KVP_HISTORY_WAYS; way++) {
		struct kvp_use use = low[way];
		bool moves = use.tag & 1;

		low[way].tag = 0;
		if (use.tag >= 2u << MIN_TAG_BITS) {
			use.tag >>= 1;
			*(moves ? &high[nr_high++] : &low[nr_low++]) = use;
		} else if (use.tag) {
			history->forget(history, &use);
		}
	}
}

static uint32_t lengthen(uint32_t tag, unsigned low_bit)
{
	if (!tag)
		return 0;
	tag = tag << 1 | low_bit;
	return tag >> TAG_BITS ? (tag & ((1u << TAG_BITS) - 1)) | 1u << TAG_BITS : tag;
}

/* Sets fill from their first way, so two that are half empty lose nothing by these pairs. */
static void merge_set(struct kvp_history *history, uint32_t now)
{
	const struct kvp_use *high = history->sets[--history->nr_sets].uses;
	struct kvp_use *low = history->sets[twin_of(history->nr_sets)].uses;

	for (int way = 0; way < KVP_HISTORY_WAYS; way++) {
		struct kvp_use rival = high[KVP_HISTORY_WAYS - 1 - way];

		low[way].tag = lengthen(low[way].tag, 0);
		rival.tag = lengthen(rival.tag, 1);
		if (staleness_of(&rival, now) < staleness_of(&low[way], now))
			replace(history, &low[way], rival);
		else if (rival.tag)
			history->forget(history, &rival);
	}
}

void kvp_history_put(struct kvp_history *history, uint64_t block, struct kvp_use *old,
		     struct kvp_use use, uint32_t now)
{
	struct place place;

	if (!old && history->nr_sets < history->max_sets)
		split_set(history);
	place = place_of(history, block);
	use.tag = place.tag;
	if (old)
		*old = use;
	else
		replace(history, stalest_in(place.set, now), use);
}

uint64_t kvp_history_bytes(uint64_t max_sets)
{
	return kvp_round_up(max_sets * sizeof(struct kvp_history_set), getpagesize());
}

void kvp_history_clear(struct kvp_history *history, uint64_t nr_sets)
{
	history->nr_sets = kvp_min(history->nr_sets, nr_sets);
	/* It is refused for locked memory. */
	if (madvise(history->sets, kvp_history_bytes(history->nr_sets), MADV_DONTNEED))
		memset(history->sets, 0, history->nr_sets * sizeof(*history->sets));
}

int kvp_history_resize(struct kvp_history *history, uint64_t max_sets, uint32_t now)
{
	uint64_t old_bytes = kvp_history_bytes(history->max_sets);
	uint64_t new_bytes = kvp_history_bytes(max_sets);
	void *sets = history->sets;

	while (max_sets && history->nr_sets > max_sets)
		merge_set(history, now);
	if (new_bytes < old_bytes)
		munmap((char *)sets + new_bytes, old_bytes - new_bytes);
	else if (new_bytes > old_bytes && old_bytes)
		sets = mremap(sets, old_bytes, new_bytes, MREMAP_MAYMOVE);
	else if (new_bytes > old_bytes)
		sets = mmap(NULL, new_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			    -1, 0);
	if (sets == MAP_FAILED)
		return kvp_fail(-ENOMEM, "the system refused %s for the cache's history",
				kvp_size_format(new_bytes).text);
	if (new_bytes > old_bytes)
		madvise(sets, new_bytes, MADV_HUGEPAGE); /* each look-up would miss the TLB */
	if (!old_bytes || !max_sets)
		history->nr_sets = max_sets;
	history->sets = max_sets ? sets : NULL;
	history->max_sets = max_sets;
	return 0;
}
