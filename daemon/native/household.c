/* household.c - what the sessions of one tenant share. */
#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "daemon/native/session.h"
#include "pager/cache/cache.h"

/* Beyond these, namespaces that no session is using are forgotten. */
#define MAX_LODGINGS 1024
#define FENCE_POLL_NS 1000000

struct kvp_household *kvp_household_create(struct kvp_tenant *tenant)
{
	struct kvp_household *household = calloc(1, sizeof(*household));

	if (!household)
		return NULL;
	household->tenant = tenant;
	pthread_mutex_init(&household->flush_lock, NULL);
	pthread_cond_init(&household->flush_ended, NULL);
	pthread_mutex_init(&household->lock, NULL);
	kvp_list_init(&household->sessions);
	kvp_list_init(&household->lodgings);
	kvp_list_init(&household->claimants);
	return household;
}

static void lodging_free(struct kvp_lodging *lodging)
{
	if (lodging)
		kvp_namespace_close(lodging->space);
	free(lodging);
}

void kvp_household_destroy(struct kvp_household *household)
{
	kvp_list_for_each_safe(at, &household->lodgings)
		lodging_free(container_of(at, struct kvp_lodging, link));
	pthread_mutex_destroy(&household->lock);
	pthread_cond_destroy(&household->flush_ended);
	pthread_mutex_destroy(&household->flush_lock);
	free(household);
}

/* ---- Sessions ---- */

/* Returns whether one of them is still changing the cache. */
static bool fence(struct kvp_household *household, const struct kvp_wire_hello *hello)
{
	bool is_writing = false;

	kvp_list_for_each(at, &household->sessions) {
		struct kvp_session *other = container_of(at, struct kvp_session, household_link);

		if (other->hello.epoch >= hello->epoch ||
		    memcmp(other->hello.client_id, hello->client_id, sizeof(hello->client_id)) != 0)
			continue;
		kvp_session_dismiss(other);
		is_writing |= other->is_writing;
	}
	return is_writing;
}

void kvp_household_join(struct kvp_household *household, struct kvp_session *session)
{
	session->household = household;
	pthread_mutex_lock(&household->lock);
	kvp_list_add_tail(&household->sessions, &session->household_link);
	household->nr_sessions++;
	while (fence(household, &session->hello) && !session->is_dismissed) {
		pthread_mutex_unlock(&household->lock);
		nanosleep(&(struct timespec){ .tv_nsec = FENCE_POLL_NS }, NULL);
		pthread_mutex_lock(&household->lock);
	}
	pthread_mutex_unlock(&household->lock);
}

/* With the lock. */
static void move_out(struct kvp_session *session)
{
	struct kvp_lodging *lodging = session->lodging;

	if (!lodging)
		return;
	lodging->nr_users--;
	kvp_list_remove(&lodging->link);
	kvp_list_add(&session->household->lodgings, &lodging->link);
	session->lodging = NULL;
}

void kvp_household_leave(struct kvp_session *session)
{
	struct kvp_household *household = session->household;

	pthread_mutex_lock(&household->lock);
	kvp_list_remove(&session->household_link);
	household->nr_sessions--;
	move_out(session);
	pthread_mutex_unlock(&household->lock);
}

/* ---- Flushes ---- */

/* Any that begins after this call does covers it. One that fails covers only its own caller. */
int kvp_household_flush(struct kvp_household *household, uint64_t *nr_failed)
{
	uint64_t nr_earlier;
	int err = 0;

	pthread_mutex_lock(&household->flush_lock);
	nr_earlier = household->nr_flushes;
	while (household->is_flushing && household->last_good_flush <= nr_earlier)
		pthread_cond_wait(&household->flush_ended, &household->flush_lock);
	if (household->last_good_flush <= nr_earlier) {
		household->is_flushing = true;
		household->nr_flushes++;
		pthread_mutex_unlock(&household->flush_lock);
		err = kvp_tenant_flush(household->tenant);
		pthread_mutex_lock(&household->flush_lock);
		household->is_flushing = false;
		if (err)
			household->nr_failed_flushes++;
		else
			household->last_good_flush = household->nr_flushes;
		pthread_cond_broadcast(&household->flush_ended);
	}
	*nr_failed = household->nr_failed_flushes;
	pthread_mutex_unlock(&household->flush_lock);
	return err;
}

/* ---- Namespaces ---- */

static bool has_name(const struct kvp_lodging *lodging, const struct kvp_wire_space *name)
{
	return !memcmp(&lodging->name, name, sizeof(*name));
}

/* With the lock. Returns false if there is none of that name. */
static bool move_in(struct kvp_session *session, const struct kvp_wire_space *name)
{
	struct kvp_list *lodgings = &session->household->lodgings;

	kvp_list_for_each(at, lodgings) {
		struct kvp_lodging *lodging = container_of(at, struct kvp_lodging, link);

		if (!has_name(lodging, name))
			continue;
		move_out(session);
		session->lodging = lodging;
		lodging->nr_users++;
		return true;
	}
	return false;
}

/* With the lock. */
static struct kvp_lodging *evict(struct kvp_household *household)
{
	for (struct kvp_list *at = household->lodgings.prev;
	     household->nr_lodgings > MAX_LODGINGS && at != &household->lodgings; at = at->prev) {
		struct kvp_lodging *lodging = container_of(at, struct kvp_lodging, link);

		if (!lodging->nr_users) {
			kvp_list_remove(at);
			household->nr_lodgings--;
			return lodging;
		}
	}
	return NULL;
}

static int lodge_anew(struct kvp_session *session, const struct kvp_wire_space *name)
{
	struct kvp_household *household = session->household;
	struct kvp_lodging *lodging = calloc(1, sizeof(*lodging));
	int err;

	if (!lodging)
		return kvp_fail(-ENOMEM, "the system refused memory for a namespace");
	err = kvp_tenant_namespace(household->tenant, &name->key, &name->id, &lodging->space);
	if (err) {
		free(lodging);
		return err;
	}
	lodging->name = *name;
	randombytes_buf(&lodging->birth, sizeof(lodging->birth));
	lodging->birth |= 1;
	pthread_mutex_lock(&household->lock);
	if (!move_in(session, name)) {
		kvp_list_add(&household->lodgings, &lodging->link);
		household->nr_lodgings++;
		move_in(session, name);
		lodging = evict(household);
	}
	pthread_mutex_unlock(&household->lock);
	lodging_free(lodging);
	return 0;
}

int kvp_household_lodge(struct kvp_session *session, const struct kvp_wire_space *name)
{
	bool is_known;

	if (session->lodging && has_name(session->lodging, name))
		return 0;
	pthread_mutex_lock(&session->household->lock);
	is_known = move_in(session, name);
	pthread_mutex_unlock(&session->household->lock);
	return is_known ? 0 : lodge_anew(session, name);
}

uint64_t kvp_lodging_generation(const struct kvp_lodging *lodging)
{
	return lodging->space->generation;
}
