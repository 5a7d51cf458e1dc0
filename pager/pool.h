/*
 * pool.h - frames, carved from arenas that can be given back.
 *
 * An arena holds frames of one size class. The pool knows nothing of budgets:
 * its callers decide when an arena may be added. They also hold the pager's lock.
 */
#ifndef KVP_PAGER_POOL_H
#define KVP_PAGER_POOL_H

#include "base/list.h"
#include "pager/backend.h"

/*
 *  FREE --append--> DIRTY --last unmap--> LAUNDRY --> WRITING --> CLEAN
 *    |                ^ ^-------map---------'            |         | |
 *    |                |'-----------write failed----------'         | |
 *    |                '------------append, or swap is tight--------' |
 *    '--fault--> READING --> CLEAN or FAILED --last unmap--> FREE <--'
 */
enum kvp_frame_state {
	KVP_FRAME_FREE,
	KVP_FRAME_TAKEN, /* allocated, and not yet given to a page */
	KVP_FRAME_DIRTY, /* the only copy */
	KVP_FRAME_LAUNDRY, /* the only copy, unmapped and queued for writing */
	KVP_FRAME_WRITING,
	KVP_FRAME_CLEAN, /* the page's slot has the same bytes */
	KVP_FRAME_READING, /* queued or in flight */
	KVP_FRAME_FAILED, /* holds garbage; the next use reads it again */
};

struct kvp_frame {
	struct kvp_list link; /* its arena's free list, the laundry or the read queue */
	struct kvp_arena *arena;
	struct kvp_page *page;
	uint32_t maps; /* table entries that point here */
	union {
		uint32_t keeps; /* those of them that are not in a window */
		uint32_t used_at; /* in the host tier, by the low bits of pager->clock */
	};
	enum kvp_frame_state state;
	int error; /* of its last read; 0 if FAILED by a wrong checksum */
};

struct kvp_arena {
	struct kvp_list link;
	struct kvp_list free_frames;
	struct kvp_class *class;
	char *base;
	uint64_t fence; /* covers all work on its frames, but for tables that still map them */
	uint32_t nr_frames;
	uint32_t nr_free;
	bool immovable; /* compaction's scratch */
	struct kvp_frame frames[];
};

enum kvp_arena_list {
	KVP_ARENAS_PARTIAL,
	KVP_ARENAS_EMPTY,
	KVP_ARENAS_FULL,
	KVP_NR_ARENA_LISTS,
};

struct kvp_class {
	struct kvp_list link;
	struct kvp_list arenas[KVP_NR_ARENA_LISTS];
	uint32_t frame_bytes;
	uint32_t nr_users; /* streams of live models, or layers of lossy sequences */
	/* Lossy pages come in many sizes and shrink in number, so their arenas start small. */
	bool fine;
	uint64_t nr_frames;
	uint64_t nr_free;
	uint64_t nr_breaks; /* between the frames of one read, since holes were last closed */
};

struct kvp_pool {
	struct kvp_backend *backend;
	bool dma; /* its arenas are in RAM, beside a device */
	struct kvp_list classes;
	uint64_t arena_bytes; /* the size that new arenas aim for */
	uint64_t fine_arena_bytes; /* the most that those of fine classes aim for */
	uint64_t bytes; /* all arenas, with their bookkeeping */
	uint64_t free_bytes; /* in free frames */
};

#define kvp_for_each_arena(at, class) \
	for (int list_ = 0; list_ < KVP_NR_ARENA_LISTS; list_++) \
		kvp_list_for_each(at, &(class)->arenas[list_])

#define KVP_ARENA_MIN_FRAMES 4
/* The most bookkeeping that one frame can account for. */
#define KVP_FRAME_OVERHEAD_BYTES \
	(sizeof(struct kvp_frame) + sizeof(struct kvp_arena) / KVP_ARENA_MIN_FRAMES)

static inline uint32_t kvp_frame_bytes(const struct kvp_frame *frame)
{
	return frame->arena->class->frame_bytes;
}

static inline bool kvp_frame_is_readable(const struct kvp_frame *frame)
{
	return frame->state != KVP_FRAME_READING && frame->state != KVP_FRAME_FAILED;
}

static inline void *kvp_frame_data(const struct kvp_frame *frame)
{
	return frame->arena->base + (size_t)(frame - frame->arena->frames) * kvp_frame_bytes(frame);
}

void kvp_pool_init(struct kvp_pool *pool, struct kvp_backend *backend);

/* Every frame must be free. */
void kvp_pool_destroy(struct kvp_pool *pool);

/* Finds or adds the class, which lasts as long as the pool. NULL if out of memory. */
struct kvp_class *kvp_pool_class(struct kvp_pool *pool, uint32_t frame_bytes, bool fine);

/* The frames in the next arena of @class. */
uint32_t kvp_arena_next_frames(const struct kvp_pool *pool, const struct kvp_class *class);

/* The most frames in a new arena of @class, and what that adds to pool->bytes. */
uint32_t kvp_arena_frames(const struct kvp_pool *pool, const struct kvp_class *class);
uint64_t kvp_arena_cost(const struct kvp_pool *pool, const struct kvp_class *class);

/* What first arenas would cost for the classes in use, but for @except, that have none. */
uint64_t kvp_pool_unplaced_bytes(const struct kvp_pool *pool, const struct kvp_class *except);

/* Whether it is left from the days of a larger budget; and one that is, or NULL. */
bool kvp_arena_is_oversized(const struct kvp_pool *pool, const struct kvp_arena *arena);
struct kvp_arena *kvp_pool_oversized(const struct kvp_pool *pool);

int kvp_arena_add(struct kvp_pool *pool, struct kvp_class *class);

/* Gives one empty arena back, if any class but @spared has one. */
bool kvp_pool_release_one(struct kvp_pool *pool, const struct kvp_class *spared);
void kvp_arena_release(struct kvp_pool *pool, struct kvp_arena *arena);

/* The class must have a free frame outside @avoided, which may be NULL. */
struct kvp_frame *kvp_frame_take(struct kvp_pool *pool, struct kvp_class *class,
				 const struct kvp_arena *avoided);

/* For a request that continues from @last, which may be NULL: a frame beside it, or with room after
 * it. */
struct kvp_frame *kvp_frame_take_after(struct kvp_pool *pool, struct kvp_class *class,
				       const struct kvp_frame *last);

void kvp_frame_free(struct kvp_pool *pool, struct kvp_frame *frame);

#endif
