/*
 * link.c - one end of a native connection.
 *
 * Waking a thread on another CPU takes longer than copying 64 KiB, so a wait begins with a
 * short spin on the board. A spin in vain doubles the number of waits that then go without,
 * which leaves next to none on a machine that is busy. Nor does one follow two long waits in a row,
 * or a daemon's threads would spin for hundreds of quiet clients. One is only a pause between
 * bursts. Next comes a nap on a futex, which costs half as much as a nudge. Only then does it sleep
 * on the socket, which alone can tell that the other end has gone.
 */
#include "pager/client/link.h"

#include <assert.h>
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

/* Longer than a wake-up, or two ends that both sleep would never find back to spinning. */
#define SPIN_NS 100000
#define MAX_SPIN_PENALTY 127
#define LONG_WAIT_NS (4 * SPIN_NS)
#define QUIET_WAITS 2
#define SPINS_PER_CLOCK 16
/* No shorter than a tick, or each nap would have to set the hardware's timer. */
#define NAP_NS 10000000

static_assert(KVP_WIRE_LETTER_BYTES <= KVP_LINK_INBOX_BYTES, "a letter is taken whole");

union fd_message {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

void kvp_link_init(struct kvp_link *link, int fd)
{
	memset(link, 0, offsetof(struct kvp_link, inbox));
	link->fd = fd;
	link->passed_fd = -1;
}

static int lost(int err)
{
	if (!err || err == -EPIPE || err == -ECONNRESET)
		return kvp_fail(-EPIPE, "it closed the connection");
	return kvp_fail(-EPIPE, "the connection failed: %s", kvp_strerror(err));
}

/*
 * The caller has stored its news, and the peer stores is_asleep before its last look. So one of
 * the two sees the other.
 */
static void rouse(struct kvp_link *link, uint64_t if_sleep)
{
	uint64_t sleep = kvp_wire_load(&link->peer->is_asleep) & if_sleep;

	if (sleep)
		sleep = le64toh(atomic_exchange(&link->peer->is_asleep, 0));
	if (sleep & KVP_SLEEP_ON_FUTEX)
		syscall(SYS_futex, &link->peer->is_asleep, FUTEX_WAKE, 1, NULL, NULL, 0);
	else if (sleep)
		kvp_link_signal(link->fd, KVP_WIRE_NUDGE);
}

static void attach_fd(struct msghdr *message, union fd_message *control, int fd)
{
	memset(control, 0, sizeof(*control));
	control->header.cmsg_len = CMSG_LEN(sizeof(fd));
	control->header.cmsg_level = SOL_SOCKET;
	control->header.cmsg_type = SCM_RIGHTS;
	memcpy(control->bytes + CMSG_LEN(0), &fd, sizeof(fd));
	message->msg_control = control;
	message->msg_controllen = sizeof(*control);
}

ssize_t kvp_link_send(struct kvp_link *link, struct iovec *parts, int nr_parts, int fd)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = nr_parts };
	union fd_message control;
	ssize_t sent_bytes;

	if (fd >= 0)
		attach_fd(&message, &control, fd);
	sent_bytes = sendmsg(link->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
	if (sent_bytes < 0)
		return errno == EAGAIN || errno == EINTR ? 0 : lost(-errno);
	if (link->own) {
		atomic_store(&link->own->mail, htole64(++link->nr_mailed));
		rouse(link, KVP_SLEEP_ON_FUTEX);
	}
	for (size_t left_bytes = sent_bytes; left_bytes; parts++) {
		size_t len_bytes = kvp_min(left_bytes, parts->iov_len);

		if (len_bytes)
			parts->iov_base = (char *)parts->iov_base + len_bytes;
		parts->iov_len -= len_bytes;
		left_bytes -= len_bytes;
	}
	return sent_bytes;
}

/* A unix socket takes so few bytes whole or not at all, and a full one wakes its reader anyway. */
void kvp_link_signal(int fd, enum kvp_wire_type type)
{
	struct kvp_wire_header header = kvp_wire_header(type, 0);

	(void)send(fd, &header, sizeof(header), MSG_NOSIGNAL | MSG_DONTWAIT);
}

bool kvp_link_leave_letter(struct kvp_link *link, struct kvp_wire_board *board,
			   const struct iovec *parts, int nr_parts)
{
	size_t len_bytes = 0;

	if (!kvp_wire_load(&link->peer->cpu))
		return false;
	for (const struct iovec *part = parts; part < parts + nr_parts; part++) {
		if (part->iov_len > sizeof(board->letter) - len_bytes)
			return false;
		memcpy(board->letter + len_bytes, part->iov_base, part->iov_len);
		len_bytes += part->iov_len;
	}
	kvp_wire_store(&link->own->letter_bytes, len_bytes);
	atomic_store(&link->own->letters, htole64(++link->nr_letters));
	rouse(link, KVP_SLEEP_ON_FUTEX | KVP_SLEEP_ON_SOCKET);
	return true;
}

/* The buffer's padding has room for a second descriptor. */
static int accept_fds(struct kvp_link *link, const struct msghdr *message)
{
	const union fd_message *control = message->msg_control;
	bool is_excess = message->msg_flags & MSG_CTRUNC;
	int fd;

	if (message->msg_controllen && control->header.cmsg_type == SCM_RIGHTS) {
		for (size_t at = CMSG_LEN(0); at + sizeof(fd) <= control->header.cmsg_len;
		     at += sizeof(fd)) {
			memcpy(&fd, control->bytes + at, sizeof(fd));
			is_excess |= link->passed_fd >= 0;
			if (link->passed_fd >= 0)
				close(fd);
			else
				link->passed_fd = fd;
		}
	}
	if (is_excess)
		return kvp_fail(-EPROTO, "it sent more descriptors than this process could take");
	return 0;
}

int kvp_link_receive(struct kvp_link *link)
{
	uint32_t unread_bytes = kvp_link_unread_bytes(link);
	struct iovec room = { link->inbox + unread_bytes, sizeof(link->inbox) - unread_bytes };
	union fd_message control;
	struct msghdr message = { .msg_iov = &room,
				  .msg_iovlen = 1,
				  .msg_control = link->expects_fd ? &control : NULL,
				  .msg_controllen = link->expects_fd ? sizeof(control) : 0 };
	ssize_t len_bytes;

	if (!room.iov_len)
		return 0;
	memmove(link->inbox, link->inbox + link->start, unread_bytes);
	link->start = 0;
	link->end = unread_bytes;
	len_bytes = recvmsg(link->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
	if (len_bytes < 0 && (errno == EAGAIN || errno == EINTR))
		return 0;
	if (len_bytes <= 0)
		return lost(len_bytes ? -errno : 0);
	link->end += len_bytes;
	/* The socket may have more, so the next look must go there. */
	link->seen_mail -= (size_t)len_bytes == room.iov_len;
	if (link->expects_fd && accept_fds(link, &message))
		return -EPROTO;
	return (int)len_bytes;
}

int kvp_link_peek(const struct kvp_link *link, struct kvp_wire_header *header)
{
	if (kvp_link_unread_bytes(link) < sizeof(*header))
		return 0;
	memcpy(header, link->inbox + link->start, sizeof(*header));
	return kvp_wire_decode_header(header) ? -EPROTO : 1;
}

size_t kvp_link_take(struct kvp_link *link, void *data, size_t len_bytes)
{
	len_bytes = kvp_min(len_bytes, kvp_link_unread_bytes(link));
	if (data)
		memcpy(data, link->inbox + link->start, len_bytes);
	link->start += len_bytes;
	return len_bytes;
}

/* ---- Waking ---- */

void kvp_link_wake(struct kvp_link *link)
{
	if (!link->owes_nudge)
		return;
	link->owes_nudge = false;
	atomic_store(&link->own->steps, htole64(link->nr_steps));
	rouse(link, KVP_SLEEP_FOR_STEPS);
}

static bool shares_cpu(struct kvp_link *link)
{
	uint64_t cpu = (uint64_t)sched_getcpu() + 1;

	if (kvp_wire_load(&link->own->cpu) != cpu)
		kvp_wire_store(&link->own->cpu, cpu);
	return cpu && kvp_wire_load(&link->peer->cpu) == cpu;
}

void kvp_link_offer(struct kvp_link *link)
{
	if (kvp_wire_load(&link->peer->is_asleep) & KVP_SLEEP_FOR_STEPS && !shares_cpu(link))
		kvp_link_wake(link);
}

/* ---- Waiting ---- */

static bool has_changed(const _Atomic uint64_t *word, uint64_t *seen)
{
	uint64_t former = *seen;

	*seen = kvp_wire_load(word);
	return *seen != former;
}

/* It is checked in the inbox, where the client cannot change it. */
static bool take_letter(struct kvp_link *link)
{
	if (!link->letter || kvp_link_unread_bytes(link) ||
	    !has_changed(&link->peer->letters, &link->nr_letters))
		return false;
	link->start = 0;
	link->end = kvp_min(kvp_wire_load(&link->peer->letter_bytes), KVP_WIRE_LETTER_BYTES);
	memcpy(link->inbox, link->letter, link->end);
	kvp_wire_store(&link->own->letters, link->nr_letters);
	return true;
}

/* Returns whether there is news. */
static bool look_at_board(struct kvp_link *link, bool for_steps)
{
	return (for_steps && has_changed(&link->peer->steps, &link->seen_steps)) ||
	       take_letter(link);
}

/* Returns 1 if there is news. */
static int look(struct kvp_link *link, bool for_steps)
{
	if (look_at_board(link, for_steps))
		return 1;
	return has_changed(&link->peer->mail, &link->seen_mail) ? kvp_link_receive(link) : 0;
}

static void relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

static int spin(struct kvp_link *link, bool for_steps)
{
	uint64_t end_ns;
	int news = 0;

	if (shares_cpu(link) || link->nr_long_waits >= QUIET_WAITS)
		return 0;
	if (link->nr_spins_to_skip) {
		link->nr_spins_to_skip--;
		return 0;
	}
	end_ns = kvp_now_ns() + SPIN_NS;
	for (uint32_t i = 1; !news && (i % SPINS_PER_CLOCK || kvp_now_ns() < end_ns); i++) {
		relax();
		news = look(link, for_steps);
	}
	if (news) {
		link->spin_penalty /= 2;
		link->nr_long_waits = 0;
	} else {
		link->nr_spins_to_skip = link->spin_penalty =
			kvp_min(2 * link->spin_penalty + 1, MAX_SPIN_PENALTY);
	}
	return news;
}

/* A peer that says where it runs has promised to end naps. */
static int nap(struct kvp_link *link, bool for_steps, uint64_t limit_ns)
{
	const struct timespec left = { 0,
				       (long)kvp_min(kvp_excess(limit_ns, kvp_now_ns()), NAP_NS) };
	uint32_t sleep = KVP_SLEEP_ON_FUTEX | (for_steps ? KVP_SLEEP_FOR_STEPS : 0);
	int news;

	if (!kvp_wire_load(&link->peer->cpu))
		return 0;
	atomic_store(&link->own->is_asleep, htole64(sleep));
	news = look(link, for_steps);
	if (!news)
		syscall(SYS_futex, &link->own->is_asleep, FUTEX_WAIT, htole32(sleep), &left, NULL,
			0);
	kvp_wire_store(&link->own->is_asleep, 0);
	shares_cpu(link);
	return news ? news : look(link, for_steps);
}

/* An interrupted wait counts as news. */
static int poll_until(int fd, short events, uint64_t limit_ns)
{
	const struct timespec left = kvp_timespec(kvp_excess(limit_ns, kvp_now_ns()));
	struct pollfd wanted = { .fd = fd, .events = events };

	return ppoll(&wanted, 1, limit_ns == KVP_LINK_FOREVER ? NULL : &left, NULL) ? 0 :
										      -ETIMEDOUT;
}

static int sleep_until(struct kvp_link *link, bool for_steps, uint64_t limit_ns)
{
	int err;

	if (link->peer) {
		atomic_store(&link->own->is_asleep,
			     htole64(KVP_SLEEP_ON_SOCKET | (for_steps ? KVP_SLEEP_FOR_STEPS : 0)));
		if (look_at_board(link, for_steps)) {
			kvp_wire_store(&link->own->is_asleep, 0);
			return 0;
		}
	}
	err = poll_until(link->fd, POLLIN, limit_ns);
	if (link->peer) {
		kvp_wire_store(&link->own->is_asleep, 0);
		link->seen_mail = kvp_wire_load(&link->peer->mail);
		shares_cpu(link);
	}
	return err ? err : kvp_link_receive(link);
}

int kvp_link_wait(struct kvp_link *link, bool for_steps, uint64_t limit_ns)
{
	uint64_t began_ns;
	int news = 0;

	if (link->peer) {
		kvp_link_wake(link);
		news = look(link, for_steps);
		if (!news)
			news = spin(link, for_steps);
	}
	if (news)
		return news < 0 ? news : 0;
	began_ns = kvp_now_ns();
	if (link->peer)
		news = nap(link, for_steps, limit_ns);
	if (!news)
		news = sleep_until(link, for_steps, limit_ns);
	link->nr_long_waits = kvp_now_ns() - began_ns > LONG_WAIT_NS ? link->nr_long_waits + 1 : 0;
	return news < 0 ? news : 0;
}

int kvp_link_wait_to_send(struct kvp_link *link, uint64_t limit_ns)
{
	return poll_until(link->fd, POLLOUT, limit_ns);
}
