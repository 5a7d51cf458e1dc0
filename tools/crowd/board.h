/*
 * board.h - the memory that the load shares with its clients.
 *
 * It has no locks, because a client may be killed or stopped at any instruction. Clients are
 * forked and not executed, so pointers mean the same to all.
 */
#ifndef KVP_TOOLS_CROWD_BOARD_H
#define KVP_TOOLS_CROWD_BOARD_H

#include "base/error.h"
#include "tools/crowd/config.h"
#include "tools/crowd/ledger.h"
#include "tools/load/histogram.h"
#include "tools/load/verify.h"

enum kvp_call {
	KVP_CALL_MATCH,
	KVP_CALL_PUBLISH,
	KVP_CALL_PROBE,
	KVP_CALL_GET,
	KVP_CALL_PUT,
	KVP_CALL_DELETE,
	KVP_CALL_FLUSH,
	KVP_CALL_INVALIDATE,
	KVP_CALL_OPEN,
	KVP_CALL_CLOSE,
	KVP_NR_TIMED_CALLS,
	/* Appends, reads and attention, which the daemon has no part in. */
	KVP_CALL_LOCAL = KVP_NR_TIMED_CALLS,
};

extern const char *const kvp_call_names[KVP_NR_TIMED_CALLS + 1];

enum kvp_count {
	KVP_COUNT_REQUESTS,
	KVP_COUNT_TOKENS_REQUESTED,
	KVP_COUNT_TOKENS_MATCHED,
	KVP_COUNT_DAEMON_PAGES, /* matched, which the client's own cache lacked */
	KVP_COUNT_BLOCKS, /* wanted */
	KVP_COUNT_HIT_BLOCKS,
	KVP_COUNT_PUT_BLOCKS,
	KVP_COUNT_DECLINED_BLOCKS,
	KVP_COUNT_UNANSWERED_BLOCKS,
	KVP_COUNT_MUTABLE_HITS,
	KVP_COUNT_WRONG_BLOCKS,
	KVP_COUNT_FLUSHES_FAILED,
	KVP_COUNT_SENT_BYTES,
	KVP_COUNT_RECEIVED_BYTES,
	KVP_COUNT_CONNECTION_FAILURES,
	KVP_COUNT_RECONNECTS,
	KVP_COUNT_PAGERS_AUDITED,
	KVP_COUNT_ROGUE_CONNECTIONS,
	KVP_NR_COUNTS,
};

/* The place of one thread of one client, which its successors take over. */
struct kvp_seat {
	_Atomic uint64_t call_began_ns; /* 0 between calls */
	_Atomic int call; /* enum kvp_call */
	_Atomic uint64_t resumed_ns; /* the load's; UINT64_MAX while it has the client stopped */
	_Atomic bool failed; /* set once @failure is written */
	char failure[KVP_MESSAGE_BYTES];
	struct kvp_ledger ledger;
};

struct kvp_board {
	/* Constant. */
	const struct kvp_crowd_config *config;
	uint64_t nonce; /* of this run, whose mutable keys no other may find */

	/* The load's. */
	_Atomic bool ending;
	_Atomic uint64_t era; /* of a daemon of its own; see ledger.h */

	/* Any client's. */
	_Atomic uint64_t counts[KVP_NR_COUNTS];
	_Atomic uint64_t peak_rss_bytes; /* of one client */
	_Atomic uint32_t nr_complaints, nr_warnings;
	struct kvp_verdicts verdicts;
	struct kvp_histogram latency_ns[KVP_NR_TIMED_CALLS];

	struct kvp_seat seats[]; /* [nr_clients][nr_threads] */
};

/* Returns NULL, with the error set, if there is no memory. */
struct kvp_board *kvp_board_create(const struct kvp_crowd_config *config);
void kvp_board_destroy(struct kvp_board *board);

struct kvp_seat *kvp_board_seats(struct kvp_board *board, uint32_t client);

/* Comparisons of sequences and of values together. */
uint64_t kvp_board_verified(const struct kvp_board *board);
uint64_t kvp_board_mismatches(const struct kvp_board *board);

/* Prints the first few mismatches. */
void kvp_board_complain(void *board, const char *message);

/* Around each call into a pager: the load watches it, and it is timed. */
void kvp_seat_begin(struct kvp_seat *seat, enum kvp_call call);
void kvp_seat_end(struct kvp_seat *seat, struct kvp_board *board);

/* How long the call under way has taken, without the time that the load had it stopped. */
uint64_t kvp_seat_waited_ns(const struct kvp_seat *seat);

/* Fails the run with this thread's error message. */
void kvp_seat_fail(struct kvp_seat *seat);

#endif
