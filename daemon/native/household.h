/* household.h - what the sessions of one tenant share. It lasts as long as the server. */
#ifndef KVP_DAEMON_NATIVE_HOUSEHOLD_H
#define KVP_DAEMON_NATIVE_HOUSEHOLD_H

#include "base/list.h"
#include "daemon/tenant.h"
#include "pager/client/wire.h"

struct kvp_session;

/*
 * A namespace that is kept open, so that its generation goes on counting. One that was
 * forgotten comes back with another birth, and its clients assume an invalidation.
 */
struct kvp_lodging {
	/* Constant. */
	struct kvp_wire_space name;
	struct kvp_namespace *space;
	uint64_t birth; /* never 0 */

	struct kvp_list link;
	uint32_t nr_users;
};

struct kvp_household {
	struct kvp_tenant *tenant;
	struct kvp_list server_link;

	/* One flush runs at a time, so that a failure is counted before the next ends. */
	pthread_mutex_t flush_lock; /* guards these, and does not span a flush */
	pthread_cond_t flush_ended;
	bool is_flushing;
	uint64_t nr_flushes; /* that have begun */
	uint64_t last_good_flush; /* its number, from 1 */
	_Atomic uint64_t nr_failed_flushes;

	pthread_mutex_t lock; /* all that follows; the counts may be read without it */
	struct kvp_list sessions;
	_Atomic uint32_t nr_sessions;
	struct kvp_list lodgings; /* the latest used first */
	uint32_t nr_lodgings;
	struct kvp_list claimants; /* see room.c */
	_Atomic uint32_t nr_claimants;
	uint64_t served_ns; /* when one of them last got its memory */
};

struct kvp_household *kvp_household_create(struct kvp_tenant *tenant);
void kvp_household_destroy(struct kvp_household *household);

/* Joining dismisses the client's earlier epochs, and waits until they can change nothing. */
void kvp_household_join(struct kvp_household *household, struct kvp_session *session);
void kvp_household_leave(struct kvp_session *session);

/* As kvp_tenant_flush(), but all that wait for their turn share one. Gives nr_failed_flushes. */
int kvp_household_flush(struct kvp_household *household, uint64_t *nr_failed);

/* Makes that namespace session->lodging. */
int kvp_household_lodge(struct kvp_session *session, const struct kvp_wire_space *name);

uint64_t kvp_lodging_generation(const struct kvp_lodging *lodging);

#endif
