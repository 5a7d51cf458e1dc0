/*
 * window.h - the memory that a session shares with its client.
 *
 * It is one sparse file that both map once: the board, and room for the largest value. Only the
 * first size_bytes of that room have pages, and are charged. Values take stretches of them in
 * the order of their notes, and start again at the front when they can, which is still in the
 * CPU's cache. No other client ever gets the file.
 *
 * The client can write all of it at any time. The daemon reads nothing there but the client's
 * counters and the values that it puts.
 */
#ifndef KVP_DAEMON_NATIVE_WINDOW_H
#define KVP_DAEMON_NATIVE_WINDOW_H

#include "base/util.h"
#include "daemon/tenant.h"
#include "pager/client/wire.h"

#define KVP_WINDOW_FILE_BYTES (KVP_WIRE_WINDOW_OFFSET + (uint64_t)KVP_MAX_VALUE_BYTES)
#define KVP_WINDOW_UNIT_BYTES (64 * KIB)
/* Enough for both ends to work at once, and little enough to stay in their caches. */
#define KVP_WINDOW_HOT_BYTES (512 * KIB)
/* For values that wait for the disk, whose queue is as deep as half of this. */
#define KVP_WINDOW_DEEP_BYTES (16 * MIB)

struct kvp_stretch {
	uint32_t offset;
	uint32_t len_bytes;
};

struct kvp_shared_window {
	/* Constant once it is open. */
	struct kvp_tenant *tenant;
	int fd;
	struct kvp_wire_board *board; /* NULL while it is not open */
	char *data;

	pthread_mutex_t lock; /* all that follows; its session holds it for a whole request */
	_Atomic uint64_t size_bytes; /* may be read without it */
	uint64_t wanted_bytes; /* at most, since trimmed_ns */
	uint64_t trimmed_ns;
	uint64_t claimed_ns; /* when it last grew by a need */
	uint64_t nr_posted;
	uint64_t nr_taken; /* as last seen */
	uint64_t filled_bytes;
	uint32_t head; /* the end of the latest stretch */
	struct kvp_stretch stretches[KVP_WIRE_NOTES];
};

/* Its lock is ready before, and stays so after. Closing frees the pages, whoever maps them. */
int kvp_window_open(struct kvp_shared_window *window, struct kvp_tenant *tenant);
void kvp_window_close(struct kvp_shared_window *window);

/* Takes over the charge for the difference, even if it fails. */
bool kvp_window_grow(struct kvp_shared_window *window, uint64_t size_bytes);
/* The client must be done with all notes. */
void kvp_window_shrink(struct kvp_shared_window *window, uint64_t size_bytes);

/* Gives back what has not been wanted for a while. Returns when to call it again. */
uint64_t kvp_window_trim(struct kvp_shared_window *window, uint64_t now_ns);

/* Updates nr_taken. A count that is impossible is ignored. Returns whether it has taken all. */
bool kvp_window_catch_up(struct kvp_shared_window *window);

static inline uint32_t kvp_window_free_notes(const struct kvp_shared_window *window)
{
	return KVP_WIRE_NOTES - (uint32_t)(window->nr_posted - window->nr_taken);
}

/* Longer values begin at a page, so that the disk can reach them without a copy. */
static inline uint64_t kvp_window_align(uint64_t offset, uint64_t len_bytes)
{
	return kvp_round_up(offset, len_bytes >= 4 * KIB ? 4 * KIB : 64);
}

/*
 * Finds a free stretch of at least @need_bytes within the first @span_bytes, while the notes
 * from number @oldest on still use theirs.
 */
bool kvp_window_find(const struct kvp_shared_window *window, uint64_t oldest, uint64_t need_bytes,
		     uint64_t span_bytes, struct kvp_stretch *out);

/* There must be a free note. With @has_stretch, its offset and length are in use until later. */
void kvp_window_post(struct kvp_shared_window *window, struct kvp_wire_note note, bool has_stretch);

/* Says that so many more bytes of the posted values are there. */
static inline void kvp_window_fill(struct kvp_shared_window *window, uint64_t len_bytes)
{
	window->filled_bytes += len_bytes;
	kvp_wire_store(&window->board->daemon.filled_bytes, window->filled_bytes);
}

#endif
