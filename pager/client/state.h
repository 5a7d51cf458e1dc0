/*
 * state.h - the state of a client, and the calls between its files.
 *
 * Invariants:
 *
 *  N1. A request starts only on a connection of the current epoch. A failed request ends its
 *      epoch, and the daemon welcomes a connection only once the client's earlier epochs can
 *      change nothing more. So no request takes effect after a later one.
 *  N2. While the daemon counts as silent, no call waits for it. A scout, whose hello is
 *      unanswered, shows when it is back. The client has no thread for this.
 *  N3. No request names a namespace whose invalidation the daemon has yet to hear of.
 *
 * client->lock never spans a wait for the daemon, a log message or the pager's lock.
 */
#ifndef KVP_PAGER_CLIENT_STATE_H
#define KVP_PAGER_CLIENT_STATE_H

#include "pager/cache/cache.h"
#include "pager/client/client.h"
#include "pager/client/connection.h"

struct kvp_client_counters {
	_Atomic uint64_t connects, failures;
	_Atomic uint64_t sent_bytes, received_bytes;
	_Atomic uint64_t hits, misses, published, declined;
};

struct kvp_client {
	/* Constant. */
	struct kvp_pager *pager;
	struct kvp_address address;
	uint64_t read_patience_ns;

	struct kvp_client_counters counters;
	_Atomic bool is_connected;

	pthread_mutex_t lock; /* all that follows */
	pthread_cond_t changed;

	/* See pool.c. */
	struct kvp_list idle;
	uint32_t nr_connections; /* with those in use or being made, but without the scout */
	uint64_t epoch;
	struct kvp_connection *scout;
	uint64_t scouted_inode;
	uint64_t retry_ns; /* no connection is made before */
	char trouble[KVP_MESSAGE_BYTES]; /* the cause of the latest failure */
	bool is_trouble_logged;
	bool is_silent;

	/* What a flush answers for. */
	uint64_t instance;
	uint64_t nr_failed_flushes; /* of the tenant, as far as they have been reported */
	uint64_t nr_writes; /* requests that the daemon has acknowledged */
	uint64_t nr_flushed;
	bool has_lost_writes;

	struct kvp_list debts; /* namespaces: see standing.h */
};

/* All of these are called without the lock. */

/* ---- pool.c ---- */

/* Connects once. It fails only if trying again would be of no use. */
int kvp_client_first_contact(struct kvp_client *client);
void kvp_client_disconnect(struct kvp_client *client);

/*
 * Runs @request on a connection, whose error means that the connection is spoilt. It runs again
 * if the connection turns out to have died before it was sent. Fails with -ENOTCONN.
 */
int kvp_client_call(struct kvp_client *client, uint64_t patience_ns,
		    int (*request)(struct kvp_connection *connection, void *arg), void *arg);

/* With the lock. Waits for client->changed, and returns false once @limit_ns has passed. */
bool kvp_client_sleep(struct kvp_client *client, uint64_t limit_ns);

/* ---- standing.c ---- */

/* Tells the daemon of owed invalidations. Fails if it may lack @space's or, for NULL, any. */
int kvp_standing_settle(struct kvp_client *client, struct kvp_namespace *space,
			uint64_t patience_ns);
void kvp_standing_forget_debts(struct kvp_client *client);

/* Around a request that puts. False if @space has been invalidated since its count was @nr_own. */
bool kvp_standing_begin_put(struct kvp_client *client, struct kvp_namespace *space,
			    uint64_t nr_own);
void kvp_standing_end_put(struct kvp_client *client, struct kvp_namespace *space);

/* Takes in what a reply says of @space. */
void kvp_standing_observe(struct kvp_client *client, struct kvp_namespace *space, uint64_t birth,
			  uint64_t generation);

/* ---- client.c ---- */

/* That instance of the daemon has acknowledged a put or a delete. */
void kvp_client_note_write(struct kvp_client *client, uint64_t instance);

#endif
