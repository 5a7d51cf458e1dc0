/*
 * history.h - the latest use of recent blocks, whether or not a tier still holds them.
 *
 * A set-associative table of tags, which forgets the oldest. It errs for about one unknown
 * block in ten thousand, which can only misplace that block in the order of eviction.
 */
#ifndef KVP_BLOCKSTORE_REUSE_HISTORY_H
#define KVP_BLOCKSTORE_REUSE_HISTORY_H

#include <stdbool.h>
#include <stdint.h>

#define KVP_HISTORY_WAYS 8
#define KVP_USE_MAX_DEPTH UINT16_MAX
#define KVP_USE_MAX_COUNT 15
#define KVP_USE_MAX_LIGHTNESS 3
#define KVP_USE_FAR_FROM_END 2

struct __attribute__((packed)) kvp_use {
	uint32_t time;
	uint16_t depth;
	uint32_t tag : 18; /* the history's; 0 in a free entry */
	uint32_t class : 5;
	uint32_t count : 4; /* of the requests for it, or for its conversation */
	uint32_t lightness : 2; /* the halvings of its weight in the statistics */
	uint32_t from_end : 2; /* of its request, up to KVP_USE_FAR_FROM_END */
	uint32_t exclusive : 1; /* each request for it has extended the one before */
};

struct kvp_history_set {
	struct kvp_use uses[KVP_HISTORY_WAYS];
};

struct kvp_history {
	struct kvp_history_set *sets; /* [max_sets] */
	uint64_t nr_sets; /* in use. It catches up with max_sets, one split at a time */
	uint64_t max_sets; /* a power of two */
	/* Hears of each use that is pushed out. */
	void (*forget)(struct kvp_history *history, const struct kvp_use *use);
};

uint64_t kvp_history_bytes(uint64_t max_sets);

/*
 * Growing takes constant time, and shrinking one pass. A zeroed history has no sets, and 0
 * frees them. After -ENOMEM it works as before.
 */
int kvp_history_resize(struct kvp_history *history, uint64_t max_sets, uint32_t now);

/* Empties it without a pass or a call to forget(), and leaves at most @nr_sets in use. */
void kvp_history_clear(struct kvp_history *history, uint64_t nr_sets);

void kvp_history_prefetch(const struct kvp_history *history, uint64_t block);

/* Valid until the next put or resize. NULL if it is unknown. */
struct kvp_use *kvp_history_find(const struct kvp_history *history, uint64_t block);

/* Records @use in @old, which is what finding @block just gave. */
void kvp_history_put(struct kvp_history *history, uint64_t block, struct kvp_use *old,
		     struct kvp_use use, uint32_t now);

#endif
