/*
 * roster.c - admit peers, and give them tenants.
 *
 * A guest's descriptor is closed only after it has left the roster, so under the lock it is
 * safe to shut down.
 */
#include "daemon/roster.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "daemon/log.h"

/* Turned out, and not yet closed by their protocols. */
#define MAX_LEAVING 16

struct table {
	struct kvp_tenant *tenant;
	struct kvp_access access;
	struct kvp_attendance attendance;
};

/* A user, an IPv4 address or an IPv6 network. */
struct origin_id {
	uint64_t family, number;
};

/* One that has guests in the lobby. */
struct origin {
	struct kvp_list link;
	struct origin_id id;
	struct kvp_list guests; /* oldest first */
	uint32_t nr_guests;
};

struct guest {
	struct kvp_peer peer;
	struct kvp_roster *roster;
	enum kvp_protocol protocol;
	struct origin_id origin_id;

	/* Under the lock. At most one of the first three is set. */
	struct table *table;
	struct origin *origin;
	bool is_leaving;
	struct kvp_list link; /* in its origin */
	uint64_t deadline_ns;
	bool is_excused;
};

struct kvp_roster {
	struct kvp_daemon *daemon;
	uint64_t login_ns;

	pthread_mutex_t lock;
	struct kvp_list origins;
	uint32_t nr_waiting, nr_leaving;
	struct kvp_roster_stats stats;
	uint32_t nr_tables;
	struct table tables[KVP_MAX_TENANTS];
};

static struct guest *guest_of(struct kvp_peer *peer)
{
	return container_of(peer, struct guest, peer);
}

int kvp_roster_open(struct kvp_daemon *daemon, uint32_t lobby_size, uint64_t login_ns,
		    struct kvp_roster **out)
{
	struct kvp_roster *roster = calloc(1, sizeof(*roster));

	if (!roster)
		return kvp_fail(-ENOMEM, "the system refused memory for the roster");
	roster->daemon = daemon;
	roster->login_ns = login_ns;
	roster->stats.lobby.limit = lobby_size;
	pthread_mutex_init(&roster->lock, NULL);
	kvp_list_init(&roster->origins);
	*out = roster;
	return 0;
}

void kvp_roster_close(struct kvp_roster *roster)
{
	if (roster)
		pthread_mutex_destroy(&roster->lock);
	free(roster);
}

void kvp_roster_add(struct kvp_roster *roster, struct kvp_tenant *tenant, uint32_t nr_seats)
{
	roster->tables[roster->nr_tables++] =
		(struct table){ tenant, .attendance.limit = nr_seats };
}

void kvp_roster_set_access(struct kvp_roster *roster, const struct kvp_tenant_settings *tenants)
{
	pthread_mutex_lock(&roster->lock);
	for (uint32_t i = 0; i < roster->nr_tables; i++)
		roster->tables[i].access = tenants[i].access;
	pthread_mutex_unlock(&roster->lock);
}

static struct kvp_attendance *attendance_of(struct guest *guest)
{
	return guest->table ? &guest->table->attendance : &guest->roster->stats.lobby;
}

static void count_in(struct guest *guest)
{
	attendance_of(guest)->connections[guest->protocol]++;
	attendance_of(guest)->arrivals[guest->protocol]++;
}

static void leave_lobby(struct guest *guest)
{
	struct origin *origin = guest->origin;

	if (!origin)
		return;
	kvp_list_remove(&guest->link);
	guest->origin = NULL;
	guest->roster->nr_waiting--;
	if (--origin->nr_guests)
		return;
	kvp_list_remove(&origin->link);
	free(origin);
}

static void turn_out(struct guest *guest, enum kvp_refusal refusal)
{
	leave_lobby(guest);
	guest->is_leaving = true;
	guest->roster->nr_leaving++;
	guest->roster->stats.refusals[refusal]++;
	shutdown(guest->peer.fd, SHUT_RDWR);
}

static struct guest *oldest_of(struct origin *origin)
{
	return kvp_list_first(&origin->guests, struct guest, link);
}

static void thin_lobby(struct kvp_roster *roster)
{
	struct origin *most = kvp_list_first(&roster->origins, struct origin, link);

	kvp_list_for_each_item(origin, &roster->origins, struct origin, link)
		most = origin->nr_guests > most->nr_guests ? origin : most;
	turn_out(oldest_of(most), KVP_REFUSAL_LOBBY_FULL);
}

static struct origin *get_origin(struct kvp_roster *roster, const struct origin_id *id)
{
	struct origin *added;

	kvp_list_for_each_item(origin, &roster->origins, struct origin, link) {
		if (origin->id.family == id->family && origin->id.number == id->number)
			return origin;
	}
	added = calloc(1, sizeof(*added));
	if (!added)
		return NULL;
	added->id = *id;
	kvp_list_init(&added->guests);
	kvp_list_add_tail(&roster->origins, &added->link);
	return added;
}

static bool enter_lobby(struct kvp_roster *roster, struct guest *guest)
{
	guest->origin = get_origin(roster, &guest->origin_id);
	if (!guest->origin)
		return false;
	guest->deadline_ns = kvp_now_ns() + roster->login_ns;
	kvp_list_add_tail(&guest->origin->guests, &guest->link);
	guest->origin->nr_guests++;
	count_in(guest);
	if (++roster->nr_waiting > roster->stats.lobby.limit)
		thin_lobby(roster);
	return true;
}

static int identify(struct guest *guest, const struct kvp_address *from)
{
	const struct in6_addr *v6 = &from->v6.sin6_addr;
	struct kvp_peer *peer = &guest->peer;
	struct origin_id *id = &guest->origin_id;
	struct ucred who;

	id->family = from->any.sa_family;
	if (id->family != AF_UNIX) {
		if (id->family == AF_INET)
			id->number = from->v4.sin_addr.s_addr;
		else
			memcpy(&id->number, v6->s6_addr + (IN6_IS_ADDR_V4MAPPED(v6) ? 8 : 0), 8);
		snprintf(peer->label, sizeof(peer->label), "%.63s", kvp_address_format(from).text);
		return 0;
	}
	if (getsockopt(peer->fd, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){ sizeof(who) }))
		return kvp_fail(-EACCES, "the daemon cannot tell whose this connection is");
	id->number = who.uid;
	peer->is_admin = !who.uid || who.uid == geteuid();
	snprintf(peer->label, sizeof(peer->label), "pid %d, uid %u", who.pid, who.uid);
	return 0;
}

int kvp_roster_admit(struct kvp_roster *roster, int fd, const struct kvp_address *from,
		     enum kvp_protocol protocol, struct kvp_peer **out)
{
	struct guest *guest = malloc(sizeof(*guest));
	int err;

	if (!guest)
		return kvp_fail(-ENOMEM, "the daemon has no memory for a connection");
	*guest = (struct guest){ .peer.fd = fd, .roster = roster, .protocol = protocol };
	err = identify(guest, from);
	pthread_mutex_lock(&roster->lock);
	if (!err && !enter_lobby(roster, guest))
		err = kvp_fail(-ENOMEM, "the daemon has no memory for a connection");
	pthread_mutex_unlock(&roster->lock);
	if (err)
		free(guest);
	else
		*out = &guest->peer;
	return err;
}

bool kvp_roster_has_room(struct kvp_roster *roster)
{
	bool has_room;

	pthread_mutex_lock(&roster->lock);
	has_room =
		roster->nr_waiting + roster->nr_leaving < roster->stats.lobby.limit + MAX_LEAVING;
	pthread_mutex_unlock(&roster->lock);
	return has_room;
}

/* Returns the earliest deadline that is left. It frees @origin with its last guest. */
static uint64_t expire_origin(struct origin *origin, uint64_t now_ns)
{
	struct kvp_list *at = origin->guests.next;

	for (uint32_t left = origin->nr_guests; left; left--) {
		struct guest *guest = container_of(at, struct guest, link);

		at = at->next;
		if (guest->is_excused)
			continue;
		if (guest->deadline_ns > now_ns)
			return guest->deadline_ns;
		turn_out(guest, KVP_REFUSAL_LOGIN_TIMEOUT);
	}
	return UINT64_MAX;
}

uint64_t kvp_roster_expire(struct kvp_roster *roster)
{
	uint64_t now_ns = kvp_now_ns(), next_ns = now_ns + roster->login_ns;

	pthread_mutex_lock(&roster->lock);
	kvp_list_for_each_safe(at, &roster->origins)
		next_ns = kvp_min(next_ns,
				  expire_origin(container_of(at, struct origin, link), now_ns));
	pthread_mutex_unlock(&roster->lock);
	return next_ns - now_ns;
}

static bool admits(const struct kvp_access *access, const struct origin_id *id)
{
	for (uint32_t i = 0; id->family == AF_UNIX && i < access->nr_uids; i++)
		if (access->uids[i] == id->number)
			return true;
	return access->admits_all;
}

static bool is_named(const struct kvp_bytes *user, const char *name)
{
	return user->len_bytes == strlen(name) && !memcmp(user->data, name, user->len_bytes);
}

/* It looks at every tenant, so its time does not tell which there are. */
static struct table *find_table(struct guest *guest, const struct kvp_bytes *user,
				const struct kvp_secret *password)
{
	struct table *found = NULL;

	for (uint32_t i = 0; i < guest->roster->nr_tables; i++) {
		struct table *table = &guest->roster->tables[i];

		if (password->is_set ? kvp_secret_matches(&table->access.password, password) :
				       admits(&table->access, &guest->origin_id))
			found = table;
	}
	/* Redis clients say "default" where they were given no name. */
	if (found && user && !is_named(user, found->tenant->name) && !is_named(user, "default"))
		return NULL;
	return found;
}

static int take_seat(struct guest *guest, struct table *table)
{
	uint64_t nr_taken = 0;

	if (guest->table == table)
		return 0;
	for (int i = 0; i < KVP_NR_PROTOCOLS; i++)
		nr_taken += table->attendance.connections[i];
	if (nr_taken >= table->attendance.limit) {
		guest->roster->stats.refusals[KVP_REFUSAL_TENANT_FULL]++;
		return kvp_fail(-EUSERS,
				"the tenant has all the %" PRIu64 " connections that it may",
				table->attendance.limit);
	}
	attendance_of(guest)->connections[guest->protocol]--;
	leave_lobby(guest);
	guest->table = table;
	guest->peer.tenant = table->tenant;
	count_in(guest);
	return 0;
}

static int refuse_stranger(struct guest *guest, bool gave_password)
{
	guest->roster->stats.refusals[KVP_REFUSAL_PASSWORD] += gave_password;
	if (gave_password)
		return kvp_fail(-EACCES, "no tenant has that password");
	if (guest->origin_id.family != AF_UNIX)
		return kvp_fail(-EACCES, "a password is required");
	return kvp_fail(-EACCES,
			"no tenant has uid %" PRIu64 " among its users, so a password is "
			"required",
			guest->origin_id.number);
}

int kvp_peer_login(struct kvp_peer *peer, const struct kvp_bytes *user,
		   const struct kvp_bytes *password)
{
	struct guest *guest = guest_of(peer);
	struct kvp_secret secret = { 0 };
	struct table *table;
	int err;

	/* One byte too many is as wrong as any more. */
	if (password)
		secret = kvp_secret_of(password->data,
				       kvp_min(password->len_bytes, KVP_MAX_SECRET_BYTES + 1));
	pthread_mutex_lock(&guest->roster->lock);
	table = find_table(guest, user, &secret);
	if (guest->is_leaving)
		err = kvp_fail(-EACCES, "the connection took too long to log in");
	else
		err = table ? take_seat(guest, table) : refuse_stranger(guest, password);
	pthread_mutex_unlock(&guest->roster->lock);
	if (err == -EUSERS)
		kvp_log_sparingly("%s: tenant \"%s\" is at its max-connections", peer->label,
				  table->tenant->name);
	else if (err && password)
		kvp_log_sparingly("%s: %s", peer->label, kvp_error_message());
	return err;
}

void kvp_peer_blame(struct kvp_peer *peer, enum kvp_offence offence)
{
	struct guest *guest = guest_of(peer);

	pthread_mutex_lock(&guest->roster->lock);
	attendance_of(guest)->offences[offence]++;
	pthread_mutex_unlock(&guest->roster->lock);
	if (peer->tenant)
		kvp_log_sparingly("%s, of tenant \"%s\": %s", peer->label, peer->tenant->name,
				  kvp_error_message());
	else
		kvp_log_sparingly("%s: %s", peer->label, kvp_error_message());
}

void kvp_peer_excuse(struct kvp_peer *peer, bool is_excused)
{
	struct guest *guest = guest_of(peer);

	pthread_mutex_lock(&guest->roster->lock);
	guest->is_excused = is_excused;
	if (guest->origin) {
		guest->deadline_ns = kvp_now_ns() + guest->roster->login_ns;
		kvp_list_remove(&guest->link);
		kvp_list_add_tail(&guest->origin->guests, &guest->link);
	}
	pthread_mutex_unlock(&guest->roster->lock);
}

void kvp_peer_end(struct kvp_peer *peer)
{
	struct guest *guest = guest_of(peer);

	pthread_mutex_lock(&guest->roster->lock);
	attendance_of(guest)->connections[guest->protocol]--;
	guest->roster->nr_leaving -= guest->is_leaving;
	leave_lobby(guest);
	pthread_mutex_unlock(&guest->roster->lock);
	close(peer->fd);
	free(guest);
}

struct kvp_daemon *kvp_peer_daemon(struct kvp_peer *peer)
{
	return guest_of(peer)->roster->daemon;
}

void kvp_roster_count_refusal(struct kvp_roster *roster, enum kvp_refusal refusal)
{
	pthread_mutex_lock(&roster->lock);
	roster->stats.refusals[refusal]++;
	pthread_mutex_unlock(&roster->lock);
}

void kvp_roster_stats(struct kvp_roster *roster, struct kvp_roster_stats *out)
{
	pthread_mutex_lock(&roster->lock);
	*out = roster->stats;
	pthread_mutex_unlock(&roster->lock);
}

void kvp_roster_attendance(struct kvp_roster *roster, uint32_t tenant, struct kvp_attendance *out)
{
	pthread_mutex_lock(&roster->lock);
	*out = roster->tables[tenant].attendance;
	pthread_mutex_unlock(&roster->lock);
}
