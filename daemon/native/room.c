/*
 * room.c - share a tenant's buffer memory among its sessions.
 *
 * A window needs room for one value, and wishes for more. Wishes are met from a fair share.
 * A need that cannot be met makes its session a claimant: it gives up its own window, so that
 * claimants never wait for each other, and joins a queue whose first takes the windows of idle
 * sessions. Meanwhile busy sessions with large windows take turns.
 */
#include <time.h>

#include "daemon/native/session.h"

/* Claimants give up when none has been served for so long. */
#define PATIENCE_NS 1000000000
#define POLL_NS 1000000
#define TURN_NS 50000000

struct claimant {
	struct kvp_list link;
	pthread_cond_t is_first;
};

/* The test spares the tenant's count of refusals, which should mean misses. */
static bool charge_within(struct kvp_tenant *tenant, uint64_t len_bytes, uint64_t limit_bytes)
{
	return tenant->counters.buffer_bytes + len_bytes <= limit_bytes &&
	       !kvp_tenant_charge(tenant, len_bytes);
}

/* With the household's lock. Returns it locked. */
static struct kvp_shared_window *find_idle(struct kvp_household *household,
					   const struct kvp_session *self)
{
	kvp_list_for_each(at, &household->sessions) {
		struct kvp_session *other = container_of(at, struct kvp_session, household_link);
		struct kvp_shared_window *window = &other->window;

		if (other == self || pthread_mutex_trylock(&window->lock))
			continue;
		if (window->size_bytes && kvp_window_catch_up(window))
			return window;
		pthread_mutex_unlock(&window->lock);
	}
	return NULL;
}

/* With the household's lock, which it drops. */
static bool take_from_idle(struct kvp_session *session, uint64_t len_bytes)
{
	struct kvp_household *household = session->household;
	struct kvp_shared_window *idle = NULL;
	bool is_charged;

	do {
		pthread_mutex_unlock(&household->lock);
		if (idle) {
			kvp_window_shrink(idle, 0);
			pthread_mutex_unlock(&idle->lock);
		}
		is_charged = charge_within(household->tenant, len_bytes,
					   kvp_tenant_buffer_limit(household->tenant));
		pthread_mutex_lock(&household->lock);
	} while (!is_charged && (idle = find_idle(household, session)));
	return is_charged;
}

/* With the household's lock. */
static bool await_turn(struct kvp_session *session, struct claimant *claimant, uint64_t len_bytes)
{
	struct kvp_household *household = session->household;
	uint64_t began_ns = kvp_now_ns();

	while (!session->is_dismissed) {
		bool is_first = household->claimants.next == &claimant->link;
		uint64_t now_ns, limit_ns;

		if (is_first && take_from_idle(session, len_bytes)) {
			household->served_ns = kvp_now_ns();
			return true;
		}
		now_ns = kvp_now_ns();
		limit_ns = kvp_max(began_ns, household->served_ns) + PATIENCE_NS;
		if (now_ns >= limit_ns)
			break;
		if (is_first)
			limit_ns = now_ns + POLL_NS;
		kvp_wait_until(&claimant->is_first, &household->lock, limit_ns);
	}
	return false;
}

static bool queue_up(struct kvp_session *session, uint64_t len_bytes)
{
	struct kvp_household *household = session->household;
	struct claimant claimant;
	bool is_charged;

	pthread_cond_init(&claimant.is_first, NULL);
	pthread_mutex_lock(&household->lock);
	kvp_list_add_tail(&household->claimants, &claimant.link);
	household->nr_claimants++;
	is_charged = await_turn(session, &claimant, len_bytes);
	kvp_list_remove(&claimant.link);
	if (--household->nr_claimants)
		pthread_cond_signal(
			&kvp_list_first(&household->claimants, struct claimant, link)->is_first);
	pthread_mutex_unlock(&household->lock);
	pthread_cond_destroy(&claimant.is_first);
	return is_charged;
}

int kvp_session_claim(struct kvp_session *session, uint64_t len_bytes)
{
	struct kvp_household *household = session->household;
	struct kvp_tenant *tenant = household->tenant;
	uint64_t limit_bytes = kvp_tenant_buffer_limit(tenant);
	/* A session that has no window yet has not been charged either. */
	uint64_t fixed_bytes =
		(household->nr_sessions - !session->window.board) * KVP_SESSION_BYTES;

	if ((!household->nr_claimants && charge_within(tenant, len_bytes, limit_bytes)) ||
	    (fixed_bytes + len_bytes <= limit_bytes && queue_up(session, len_bytes)))
		return 0;
	return kvp_tenant_charge(tenant, len_bytes);
}

static uint64_t fair_share(const struct kvp_household *household)
{
	uint64_t share_bytes =
		kvp_tenant_buffer_limit(household->tenant) / 2 / household->nr_sessions;

	return share_bytes - share_bytes % KVP_WINDOW_UNIT_BYTES;
}

static bool grow_within(struct kvp_shared_window *window, uint64_t size_bytes, uint64_t limit_bytes)
{
	return charge_within(window->tenant, size_bytes - window->size_bytes, limit_bytes) &&
	       kvp_window_grow(window, size_bytes);
}

static bool has_had_its_turn(const struct kvp_session *session)
{
	return session->window.size_bytes > fair_share(session->household) &&
	       kvp_now_ns() >= session->window.claimed_ns + TURN_NS;
}

bool kvp_session_widen(struct kvp_session *session, uint64_t need_bytes, uint64_t wish_bytes)
{
	struct kvp_shared_window *window = &session->window;
	uint64_t limit_bytes = kvp_tenant_buffer_limit(window->tenant);

	need_bytes = kvp_round_up(need_bytes, KVP_WINDOW_UNIT_BYTES);
	wish_bytes = kvp_round_up(kvp_min(wish_bytes, KVP_MAX_VALUE_BYTES), KVP_WINDOW_UNIT_BYTES);
	wish_bytes = kvp_max(need_bytes, kvp_min(wish_bytes, fair_share(session->household)));
	window->wanted_bytes = kvp_max(window->wanted_bytes, wish_bytes);
	if (session->household->nr_claimants)
		return !need_bytes ||
		       (window->size_bytes >= need_bytes && !has_had_its_turn(session));
	if (window->size_bytes >= wish_bytes ||
	    grow_within(window, wish_bytes, limit_bytes - limit_bytes / 4))
		return true;
	return window->size_bytes >= need_bytes || grow_within(window, need_bytes, limit_bytes);
}

int kvp_session_provide(struct kvp_session *session, uint64_t need_bytes, uint64_t wish_bytes)
{
	struct kvp_shared_window *window = &session->window;
	int err;

	if (need_bytes > kvp_tenant_value_limit(window->tenant))
		return 0;
	if (kvp_session_widen(session, need_bytes, wish_bytes))
		return 1;
	err = kvp_session_await_notes(session, window->nr_posted);
	if (err)
		return err;
	kvp_window_shrink(window, 0);
	need_bytes = kvp_round_up(need_bytes, KVP_WINDOW_UNIT_BYTES);
	if (kvp_session_claim(session, need_bytes) || !kvp_window_grow(window, need_bytes))
		return 0;
	window->claimed_ns = kvp_now_ns();
	return 1;
}
