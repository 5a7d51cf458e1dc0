/* client.h - one client process of the load, and the requests that its threads make. */
#ifndef KVP_TOOLS_CROWD_CLIENT_H
#define KVP_TOOLS_CROWD_CLIENT_H

#include <pthread.h>

#include "tools/crowd/board.h"

#define KVP_CROWD_BATCH_ITEMS 8

/* From the opening of a pager to its close. */
struct kvp_session {
	struct kvp_board *board;
	uint64_t name; /* no other has the same */
	uint64_t ends_ns;
	struct kvp_pager *pager;
	struct kvp_model *model;
	struct kvp_namespace *shared;
	/* Gets that hit, or are under way. The pager's other hits are of pages. */
	_Atomic uint64_t nr_gets;
};

struct kvp_crowd_seq {
	struct kvp_seq *seq; /* or NULL */
	struct kvp_history history;
};

struct kvp_crowd_thread {
	struct kvp_session *session;
	struct kvp_board *board;
	struct kvp_seat *seat;
	pthread_t thread;
	bool leads; /* the process's first */
	uint64_t rng;

	/* For prompts. */
	struct kvp_verifier verifier;
	struct kvp_piece piece;
	int32_t *token_ids; /* [context] */
	struct kvp_crowd_seq *seqs; /* [nr_sequences] */

	/* For values. */
	struct kvp_namespace *own;
	struct kvp_block_queue *queue;
	uint64_t *buffers; /* [KVP_CROWD_BATCH_ITEMS][buffer_words] */
	uint64_t buffer_words;
};

/* The bodies of the child processes. They return once the board says that the run is ending. */
void kvp_crowd_client(struct kvp_board *board, uint32_t index, uint64_t seed);
void kvp_crowd_rogue(struct kvp_board *board, uint64_t seed);

/* Which of the shared prompts or chains a request is for. Low numbers are popular. */
uint32_t kvp_crowd_draw_prompt(struct kvp_crowd_thread *thread);

/*
 * One request each. They return errors that no fault of the daemon's excuses. A mismatch is
 * counted, and is no error.
 */

/* Matches a prompt, checks what it got, appends the rest, and publishes. */
int kvp_crowd_serve_prompt(struct kvp_crowd_thread *thread);

/* Probes a chain of values that all clients share, gets what is cached, and puts the rest. */
int kvp_crowd_serve_chain(struct kvp_crowd_thread *thread);

/* Puts, gets, deletes, flushes or invalidates the thread's own mutable keys. */
int kvp_crowd_serve_own(struct kvp_crowd_thread *thread);

/* Deletes one of those, to see whether the daemon answers. */
int kvp_crowd_ping(struct kvp_crowd_thread *thread, bool *answered);

#endif
