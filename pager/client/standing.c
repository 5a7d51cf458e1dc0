/* standing.c - tell the daemon of invalidations, and learn of those of other clients. */
#include "pager/client/state.h"

uint64_t kvp_client_invalidations(const struct kvp_namespace *space)
{
	return space->standing.nr_noticed;
}

uint64_t kvp_client_evident_invalidations(const struct kvp_namespace *space)
{
	return space->standing.nr_evident;
}

/* With the lock. Replies on different connections may arrive in any order. */
static void observe(const struct kvp_client *client, struct kvp_client_standing *standing,
		    uint64_t birth, uint64_t generation)
{
	if (!birth || (birth == standing->birth && generation <= standing->generation))
		return;
	standing->nr_noticed += standing->birth != 0;
	standing->nr_evident +=
		standing->birth && (generation || standing->instance == client->instance);
	standing->instance = client->instance;
	standing->birth = birth;
	standing->generation = generation;
}

void kvp_standing_observe(struct kvp_client *client, struct kvp_namespace *space, uint64_t birth,
			  uint64_t generation)
{
	pthread_mutex_lock(&client->lock);
	observe(client, &space->standing, birth, generation);
	pthread_mutex_unlock(&client->lock);
}

bool kvp_standing_begin_put(struct kvp_client *client, struct kvp_namespace *space, uint64_t nr_own)
{
	bool is_current;

	pthread_mutex_lock(&client->lock);
	is_current = space->standing.nr_own == nr_own;
	space->standing.nr_putting += is_current;
	pthread_mutex_unlock(&client->lock);
	return is_current;
}

void kvp_standing_end_put(struct kvp_client *client, struct kvp_namespace *space)
{
	pthread_mutex_lock(&client->lock);
	if (!--space->standing.nr_putting)
		pthread_cond_broadcast(&client->changed);
	pthread_mutex_unlock(&client->lock);
}

/* ---- Debts ---- */

static void let_go(struct kvp_namespace *space)
{
	struct kvp_pager *pager = space->pager;

	pthread_mutex_lock(&pager->lock);
	kvp_namespace_put(space);
	pthread_mutex_unlock(&pager->lock);
}

struct telling {
	struct kvp_wire_space space;
	struct kvp_wire_reply reply;
};

static int send_invalidation(struct kvp_connection *connection, void *arg)
{
	struct telling *telling = arg;
	const struct kvp_bytes body = { &telling->space, sizeof(telling->space) };
	int err = kvp_connection_ask(connection, KVP_WIRE_INVALIDATE, &body, &telling->reply, NULL);

	if (!err && !telling->reply.status && !telling->reply.birth)
		return kvp_fail(-EPROTO, "it neither invalidated the namespace nor said why");
	return err;
}

/*
 * With the lock, which it drops. The puts that are under way end first. No other can begin:
 * an earlier one is outdated, and a later one waits for this (N3).
 */
static int tell(struct kvp_client *client, struct kvp_namespace *space, uint64_t patience_ns)
{
	uint64_t limit_ns = kvp_now_ns() + client->address.deadline_ns + patience_ns;
	struct telling telling = { .space = { space->node.key, space->id } };
	struct kvp_client_standing *standing = &space->standing;
	uint64_t nr_own = standing->nr_own;
	int err = 0;

	standing->is_telling = true;
	while (!err && standing->nr_putting)
		if (!kvp_client_sleep(client, limit_ns))
			err = kvp_fail(-ENOTCONN, "the daemon has not finished an earlier put");
	pthread_mutex_unlock(&client->lock);
	if (!err)
		err = kvp_client_call(client, patience_ns, send_invalidation, &telling);
	pthread_mutex_lock(&client->lock);
	standing->is_telling = false;
	pthread_cond_broadcast(&client->changed);
	if (err || !telling.reply.birth)
		return err ? err : telling.reply.status;

	/* The last step of the generation is our own. */
	observe(client, standing, telling.reply.birth, kvp_excess(telling.reply.count, 1));
	standing->generation = kvp_max(standing->generation, telling.reply.count);
	standing->nr_told = nr_own;
	if (standing->nr_own == nr_own) {
		kvp_list_remove(&standing->debt_link);
		pthread_mutex_unlock(&client->lock);
		let_go(space);
		pthread_mutex_lock(&client->lock);
	}
	return telling.reply.status;
}

static struct kvp_namespace *first_untold(struct kvp_client *client)
{
	kvp_list_for_each(at, &client->debts) {
		struct kvp_namespace *space =
			container_of(at, struct kvp_namespace, standing.debt_link);

		if (!space->standing.is_telling)
			return space;
	}
	return NULL;
}

static bool owes(const struct kvp_client *client, const struct kvp_namespace *space)
{
	return space ? space->standing.nr_told != space->standing.nr_own :
		       !kvp_list_empty(&client->debts);
}

/* With the lock. @space, or any if it is NULL, is owed. */
static int pay(struct kvp_client *client, struct kvp_namespace *space, uint64_t patience_ns)
{
	uint64_t limit_ns = kvp_now_ns() + client->address.deadline_ns + patience_ns;
	int err = 0;

	while (!err && owes(client, space)) {
		struct kvp_namespace *next = space ? space : first_untold(client);

		if (next && !next->standing.is_telling)
			err = tell(client, next, patience_ns);
		else if (!kvp_client_sleep(client, limit_ns))
			err = kvp_fail(-ENOTCONN, "the daemon has not finished an invalidation");
	}
	return err;
}

int kvp_standing_settle(struct kvp_client *client, struct kvp_namespace *space,
			uint64_t patience_ns)
{
	struct kvp_namespace *other;
	int err = 0;

	pthread_mutex_lock(&client->lock);
	if (owes(client, space))
		err = pay(client, space, patience_ns);
	/* The daemon's other clients should not have to wait until we use that one again. */
	else if (client->is_connected && (other = first_untold(client)))
		(void)tell(client, other, patience_ns);
	pthread_mutex_unlock(&client->lock);
	return err;
}

int kvp_client_invalidate(struct kvp_client *client, struct kvp_namespace *space)
{
	struct kvp_client_standing *standing = &space->standing;
	bool was_owed;
	int err;

	pthread_mutex_lock(&client->pager->lock);
	kvp_namespace_get(space);
	pthread_mutex_unlock(&client->pager->lock);

	pthread_mutex_lock(&client->lock);
	was_owed = owes(client, space);
	if (!was_owed)
		kvp_list_add_tail(&client->debts, &standing->debt_link);
	standing->nr_own++;
	err = pay(client, space, KVP_ENDLESS_PATIENCE);
	pthread_mutex_unlock(&client->lock);
	if (was_owed)
		let_go(space);
	return err;
}

void kvp_standing_forget_debts(struct kvp_client *client)
{
	kvp_list_for_each_safe(at, &client->debts) {
		struct kvp_namespace *space =
			container_of(at, struct kvp_namespace, standing.debt_link);

		kvp_pager_log(client->pager, KVP_LOG_ERROR,
			      "the daemon was never told that namespace %s is invalid",
			      space->id_text);
		let_go(space);
	}
}
