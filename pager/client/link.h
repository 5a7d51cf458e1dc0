/*
 * link.h - one end of a native connection: its socket, and waiting for the other end.
 *
 * The client and the daemon both use it, from one thread at a time. What the other end
 * writes to the board can only end a wait early, or put bytes in the inbox as the socket does.
 */
#ifndef KVP_PAGER_CLIENT_LINK_H
#define KVP_PAGER_CLIENT_LINK_H

#include <sys/types.h>
#include <sys/uio.h>

#include "pager/client/wire.h"

#define KVP_LINK_INBOX_BYTES 4096
#define KVP_LINK_FOREVER UINT64_MAX

struct kvp_link {
	int fd; /* non-blocking */
	int passed_fd; /* one that has arrived, or -1 */
	bool expects_fd; /* otherwise any that is sent is dropped */

	struct kvp_wire_side *own, *peer; /* NULL without a board */
	const uint8_t *letter; /* the daemon's: where the client leaves them */
	uint64_t nr_steps, nr_mailed, nr_letters; /* what the board has of ours */
	uint64_t seen_steps, seen_mail;
	bool owes_nudge; /* there were steps since the peer was last woken */
	uint32_t nr_long_waits; /* in a row */
	uint32_t spin_penalty, nr_spins_to_skip;

	uint32_t start, end;
	uint8_t inbox[KVP_LINK_INBOX_BYTES];
};

void kvp_link_init(struct kvp_link *link, int fd);

/* ---- These never wait. Their error is -EPIPE if the other end has gone. ---- */

/* Returns how many bytes the socket took, and moves @parts past them. @fd, unless -1, goes too. */
ssize_t kvp_link_send(struct kvp_link *link, struct iovec *parts, int nr_parts, int fd);

/* Sends a message without a body, if there is room. Any thread may call it. */
void kvp_link_signal(int fd, enum kvp_wire_type type);

/* The client's. Leaves a message on @board, unless it is too long or the daemon takes none. */
bool kvp_link_leave_letter(struct kvp_link *link, struct kvp_wire_board *board,
			   const struct iovec *parts, int nr_parts);

static inline bool kvp_link_is_letter_waiting(const struct kvp_link *link)
{
	return link->nr_letters && kvp_wire_load(&link->peer->letters) != link->nr_letters;
}

/* Moves what the socket has into the inbox. Returns how many bytes that was. */
int kvp_link_receive(struct kvp_link *link);

/* Returns 1 and the inbox's first header, which stays there, or 0 if it has none. */
int kvp_link_peek(const struct kvp_link *link, struct kvp_wire_header *header);

/* Takes up to @len_bytes from the inbox, and returns how many. @data may be NULL. */
size_t kvp_link_take(struct kvp_link *link, void *data, size_t len_bytes);

static inline uint32_t kvp_link_unread_bytes(const struct kvp_link *link)
{
	return link->end - link->start;
}

/* Shows a peer that spins that our side of the board has changed. */
static inline void kvp_link_step(struct kvp_link *link)
{
	kvp_wire_store(&link->own->steps, ++link->nr_steps);
	link->owes_nudge = true;
}

/* Shows that to one that sleeps, too. */
void kvp_link_wake(struct kvp_link *link);

/* The same while we have more to do, unless the peer would only take our CPU. */
void kvp_link_offer(struct kvp_link *link);

/* ---- These wait until @limit_ns, by kvp_now_ns(), and then give -ETIMEDOUT. ---- */

/*
 * Returns 0 once the inbox may have more or, with @for_steps, the peer may have taken a step
 * since the last call. It wakes the peer first.
 */
int kvp_link_wait(struct kvp_link *link, bool for_steps, uint64_t limit_ns);

/* For room in the socket. */
int kvp_link_wait_to_send(struct kvp_link *link, uint64_t limit_ns);

#endif
