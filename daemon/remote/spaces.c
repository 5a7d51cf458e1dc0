/* spaces.c - the namespaces that the tier knows. */
#include "daemon/remote/spaces.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"
#include "daemon/log.h"
#include "daemon/tenant.h"
#include "pager/hosting.h"

struct kvp_spaces {
	struct kvp_tenant *tenant;
	char *dir; /* of the records, or NULL */

	pthread_mutex_t lock;
	struct kvp_list list; /* the latest to be used first */
	uint32_t count;
};

struct kvp_spaces *kvp_spaces_create(struct kvp_tenant *tenant, const char *disk_dir)
{
	struct kvp_spaces *spaces = calloc(1, sizeof(*spaces));

	if (!spaces || (disk_dir && asprintf(&spaces->dir, "%s/epochs", disk_dir) < 0)) {
		free(spaces);
		return NULL;
	}
	spaces->tenant = tenant;
	pthread_mutex_init(&spaces->lock, NULL);
	kvp_list_init(&spaces->list);
	return spaces;
}

static void destroy(struct kvp_shared_space *space)
{
	if (!space)
		return;
	kvp_namespace_close(space->local);
	pthread_mutex_destroy(&space->settling);
	pthread_rwlock_destroy(&space->gate);
	free(space);
}

void kvp_spaces_free(struct kvp_spaces *spaces)
{
	if (!spaces)
		return;
	kvp_list_for_each_safe(at, &spaces->list)
		destroy(container_of(at, struct kvp_shared_space, link));
	pthread_mutex_destroy(&spaces->lock);
	free(spaces->dir);
	free(spaces);
}

static struct kvp_shared_space *create(struct kvp_spaces *spaces, struct kvp_namespace *local)
{
	struct kvp_shared_space *space = calloc(1, sizeof(*space));
	pthread_rwlockattr_t writers_first;

	if (!space)
		return NULL;
	space->table = spaces;
	space->local = kvp_namespace_hold(local);
	space->scope = kvp_scope_of(kvp_namespace_key(local), spaces->tenant->name);
	space->refs = 1;
	pthread_mutex_init(&space->settling, NULL);
	pthread_rwlockattr_init(&writers_first);
	pthread_rwlockattr_setkind_np(&writers_first, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&space->gate, &writers_first);
	pthread_rwlockattr_destroy(&writers_first);
	return space;
}

static struct kvp_shared_space *find_locked(struct kvp_spaces *spaces,
					    const struct kvp_namespace *local)
{
	kvp_list_for_each(at, &spaces->list) {
		struct kvp_shared_space *space = container_of(at, struct kvp_shared_space, link);

		if (space->local != local)
			continue;
		kvp_list_remove(at);
		kvp_list_add(&spaces->list, at);
		space->refs++;
		return space;
	}
	return NULL;
}

/* Returns the one that has to go for it, if any. */
static struct kvp_shared_space *add_locked(struct kvp_spaces *spaces, struct kvp_shared_space *new)
{
	kvp_list_add(&spaces->list, &new->link);
	spaces->count++;
	for (struct kvp_list *at = spaces->list.prev;
	     spaces->count > KVP_MAX_SPACES && at != &spaces->list; at = at->prev) {
		struct kvp_shared_space *space = container_of(at, struct kvp_shared_space, link);

		if (space->refs || space->is_pinned)
			continue;
		kvp_list_remove(at);
		spaces->count--;
		return space;
	}
	return NULL;
}

struct kvp_shared_space *kvp_spaces_get(struct kvp_spaces *spaces, struct kvp_namespace *local)
{
	struct kvp_shared_space *space, *new, *spare;

	pthread_mutex_lock(&spaces->lock);
	space = find_locked(spaces, local);
	pthread_mutex_unlock(&spaces->lock);
	if (space || !(new = create(spaces, local)))
		return space;
	pthread_mutex_lock(&spaces->lock);
	space = find_locked(spaces, local);
	spare = space ? new : add_locked(spaces, new);
	pthread_mutex_unlock(&spaces->lock);
	destroy(spare);
	return space ? space : new;
}

void kvp_space_hold(struct kvp_shared_space *space)
{
	pthread_mutex_lock(&space->table->lock);
	space->refs++;
	pthread_mutex_unlock(&space->table->lock);
}

void kvp_space_put(struct kvp_shared_space *space)
{
	struct kvp_spaces *spaces = space->table;

	pthread_mutex_lock(&spaces->lock);
	space->refs--;
	pthread_mutex_unlock(&spaces->lock);
}

uint32_t kvp_spaces_get_all(struct kvp_spaces *spaces, struct kvp_shared_space **out)
{
	uint32_t count = 0;

	pthread_mutex_lock(&spaces->lock);
	for (struct kvp_list *at = spaces->list.next; at != &spaces->list && count < KVP_MAX_SPACES;
	     at = at->next) {
		out[count] = container_of(at, struct kvp_shared_space, link);
		out[count++]->refs++;
	}
	pthread_mutex_unlock(&spaces->lock);
	return count;
}

/* ---- Epochs ---- */

static void log_failure(const struct kvp_shared_space *space, int err)
{
	if (err)
		kvp_log_sparingly("tenant \"%s\": namespace %s: %s", space->table->tenant->name,
				  kvp_namespace_id(space->local), kvp_error_message());
}

static int save_locked(struct kvp_shared_space *space)
{
	const char *dir = space->table->dir;
	int err = dir ? kvp_epoch_save(dir, &space->scope, &space->epoch) : 0;

	space->is_pinned = !dir || err || kvp_epoch_nr_owed(&space->epoch);
	return err;
}

/* E1. It goes on after a failure, as the pager's own invalidation does. */
static int begin_epoch_locked(struct kvp_shared_space *space, uint64_t number)
{
	struct kvp_first_error failure = { 0 };

	kvp_first_error_note(&failure, kvp_namespace_invalidate(space->local));
	space->epoch.number = number;
	kvp_first_error_note(&failure, save_locked(space));
	return kvp_first_error_raise(&failure);
}

/* The clock orders it after the invalidations that no server within reach has told of. */
static int invalidate_locked(struct kvp_shared_space *space, uint64_t seen_number)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	memset(space->epoch.owed, 0xff, sizeof(space->epoch.owed));
	return begin_epoch_locked(space,
				  kvp_max(kvp_max(seen_number, space->epoch.number) + 1,
					  now.tv_sec * UINT64_C(1000000) + now.tv_nsec / 1000));
}

/* A record that cannot be read may have been of an invalidation, so there is one now. */
static void lock_exclusive(struct kvp_shared_space *space)
{
	const char *dir = space->table->dir;
	int err;

	pthread_rwlock_wrlock(&space->gate);
	if (space->is_loaded)
		return;
	err = dir ? kvp_epoch_load(dir, &space->scope, &space->epoch) : 0;
	space->is_pinned = kvp_epoch_nr_owed(&space->epoch);
	log_failure(space, err);
	if (err)
		log_failure(space, invalidate_locked(space, 0));
	space->is_loaded = true;
}

struct kvp_epoch kvp_space_epoch(struct kvp_shared_space *space)
{
	struct kvp_epoch epoch;

	if (space->is_loaded)
		pthread_rwlock_rdlock(&space->gate);
	else
		lock_exclusive(space);
	epoch = space->epoch;
	pthread_rwlock_unlock(&space->gate);
	return epoch;
}

bool kvp_space_enter(struct kvp_shared_space *space, uint64_t number)
{
	pthread_rwlock_rdlock(&space->gate);
	if (space->epoch.number == number)
		return true;
	pthread_rwlock_unlock(&space->gate);
	return false;
}

void kvp_space_leave(struct kvp_shared_space *space)
{
	pthread_rwlock_unlock(&space->gate);
}

void kvp_space_adopt(struct kvp_shared_space *space, uint64_t number)
{
	if (number <= kvp_space_epoch(space).number)
		return;
	lock_exclusive(space);
	if (number > space->epoch.number)
		log_failure(space, begin_epoch_locked(space, number));
	pthread_rwlock_unlock(&space->gate);
}

int kvp_space_invalidate(struct kvp_shared_space *space, uint64_t seen_number)
{
	int err;

	lock_exclusive(space);
	err = invalidate_locked(space, seen_number);
	pthread_rwlock_unlock(&space->gate);
	return err;
}

void kvp_space_repay(struct kvp_shared_space *space, const struct kvp_epoch *left)
{
	lock_exclusive(space);
	if (space->epoch.number == left->number) {
		for (size_t i = 0; i < sizeof(left->owed); i++)
			space->epoch.owed[i] &= left->owed[i];
		log_failure(space, save_locked(space));
	}
	pthread_rwlock_unlock(&space->gate);
}
