/*
 * roster.h - who is connected, and who may be.
 *
 * Each tenant has seats for its connections, which no other can take. A connection without one
 * waits in the lobby, for a limited time. A full lobby turns out the oldest connection of the
 * user or address that has the most there, so strangers crowd out only themselves.
 * Any thread may call anything, and no call waits.
 */
#ifndef KVP_DAEMON_ROSTER_H
#define KVP_DAEMON_ROSTER_H

#include "daemon/peer.h"
#include "daemon/settings.h"

struct kvp_daemon;
struct kvp_roster;

enum kvp_refusal {
	KVP_REFUSAL_PASSWORD,
	KVP_REFUSAL_TENANT_FULL,
	KVP_REFUSAL_LOGIN_TIMEOUT,
	KVP_REFUSAL_LOBBY_FULL,
	KVP_REFUSAL_RESOURCES, /* no descriptor or memory */
	KVP_NR_REFUSALS
};

/* Of one tenant's connections, or of those without a tenant. */
struct kvp_attendance {
	uint64_t limit;
	uint64_t connections[KVP_NR_PROTOCOLS];
	uint64_t arrivals[KVP_NR_PROTOCOLS];
	uint64_t offences[KVP_NR_OFFENCES];
};

struct kvp_roster_stats {
	struct kvp_attendance lobby;
	uint64_t refusals[KVP_NR_REFUSALS];
};

/* It keeps @daemon for its peers. All have ended before it is closed. NULL is ignored. */
int kvp_roster_open(struct kvp_daemon *daemon, uint32_t lobby_size, uint64_t login_ns,
		    struct kvp_roster **out);
void kvp_roster_close(struct kvp_roster *roster);

/* Before the first peer. Tenants are numbered in this order. */
void kvp_roster_add(struct kvp_roster *roster, struct kvp_tenant *tenant, uint32_t nr_seats);

/* For all tenants at once, [nr_tenants]. Whoever is logged in stays so. */
void kvp_roster_set_access(struct kvp_roster *roster, const struct kvp_tenant_settings *tenants);

/* False while too many that were turned out still have their descriptors. */
bool kvp_roster_has_room(struct kvp_roster *roster);

/* Makes a peer of @fd, in the lobby. The caller keeps @fd if that fails. */
int kvp_roster_admit(struct kvp_roster *roster, int fd, const struct kvp_address *from,
		     enum kvp_protocol protocol, struct kvp_peer **out);

/* Turns out those who are late, and returns how soon the next may be. */
uint64_t kvp_roster_expire(struct kvp_roster *roster);

void kvp_roster_count_refusal(struct kvp_roster *roster, enum kvp_refusal refusal);
void kvp_roster_stats(struct kvp_roster *roster, struct kvp_roster_stats *out);
void kvp_roster_attendance(struct kvp_roster *roster, uint32_t tenant, struct kvp_attendance *out);

struct kvp_daemon *kvp_peer_daemon(struct kvp_peer *peer);

/* An admin needs no tenant, so the lobby's clock stops for it, and then starts anew. */
void kvp_peer_excuse(struct kvp_peer *peer, bool is_excused);

#endif
