/* pool.c - give each request a connection, and decide when the daemon is worth waiting for. */
#include <stdio.h>
#include <time.h>

#include "pager/client/state.h"

#define MAX_CONNECTIONS 32
/* After a daemon has refused a connection or broken the protocol. */
#define RETRY_NS 250000000

bool kvp_client_sleep(struct kvp_client *client, uint64_t limit_ns)
{
	return kvp_wait_until(&client->changed, &client->lock, limit_ns);
}

/* ---- With the lock ---- */

static void discard(struct kvp_client *client, struct kvp_connection *connection)
{
	kvp_connection_close(connection);
	client->nr_connections--;
	pthread_cond_broadcast(&client->changed);
}

static void close_idle(struct kvp_client *client)
{
	kvp_list_for_each_safe(at, &client->idle)
		discard(client, container_of(at, struct kvp_connection, pool_link));
	kvp_list_init(&client->idle);
}

static void release(struct kvp_client *client, struct kvp_connection *connection)
{
	if (connection->epoch != client->epoch) {
		discard(client, connection);
		return;
	}
	kvp_list_add(&client->idle, &connection->pool_link);
	pthread_cond_broadcast(&client->changed);
}

/* For a connection that is counted, and has just been welcomed. */
static void admit(struct kvp_client *client, struct kvp_connection *connection)
{
	if (connection->epoch == client->epoch) {
		if (connection->welcome.instance != client->instance) {
			client->has_lost_writes |= client->nr_flushed < client->nr_writes;
			client->nr_flushed = client->nr_writes;
			client->instance = connection->welcome.instance;
			client->nr_failed_flushes = connection->welcome.nr_failed_flushes;
		}
		client->is_connected = true;
		client->is_trouble_logged = false;
	}
	client->counters.connects++;
	release(client, connection);
}

static void note_trouble(struct kvp_client *client)
{
	snprintf(client->trouble, sizeof(client->trouble), "the daemon at \"%.200s\": %.280s",
		 client->address.path, kvp_error_message());
	client->counters.failures++;
}

/* Unless its backlog is full, a daemon that the scout cannot reach is absent, not silent. */
static void send_scout(struct kvp_client *client)
{
	int err;

	client->scouted_inode = kvp_address_inode(&client->address);
	err = kvp_connection_dial(&client->address, KVP_WIRE_ROLE_CACHE, client->epoch, false,
				  &client->scout);
	client->is_silent = !err || err == -ETIMEDOUT;
}

static void consult_scout(struct kvp_client *client)
{
	struct kvp_connection *scout = client->scout;
	int err;

	if (!scout) {
		send_scout(client);
		return;
	}
	err = kvp_connection_greet(scout, false);
	/* A daemon that is stuck in the kernel cannot be killed, but another can take its path. */
	if (err == -EAGAIN && client->scouted_inode == kvp_address_inode(&client->address))
		return;
	client->scout = NULL;
	client->is_silent = false;
	client->nr_connections++;
	if (err)
		discard(client, scout);
	else
		admit(client, scout);
}

/* N1 */
static void end_epoch(struct kvp_client *client, int err)
{
	note_trouble(client);
	client->epoch++;
	client->is_connected = false;
	close_idle(client);
	if (err == -ETIMEDOUT)
		send_scout(client);
	else if (err == -EPROTO)
		client->retry_ns = kvp_now_ns() + RETRY_NS;
	pthread_cond_broadcast(&client->changed);
}

/* Drops the lock. The connections that there are may still work when no more can be made. */
static int add_connection(struct kvp_client *client)
{
	struct kvp_connection *connection = NULL;
	uint64_t epoch = client->epoch;
	int err;

	client->nr_connections++;
	pthread_mutex_unlock(&client->lock);
	err = kvp_connection_dial(&client->address, KVP_WIRE_ROLE_CACHE, epoch, true, &connection);
	if (!err)
		err = kvp_connection_greet(connection, true);
	if (err && connection)
		kvp_connection_close(connection);
	pthread_mutex_lock(&client->lock);
	if (!err) {
		admit(client, connection);
		return 0;
	}
	client->nr_connections--;
	pthread_cond_broadcast(&client->changed);
	if (epoch != client->epoch)
		return err;
	if (err == -ETIMEDOUT) {
		end_epoch(client, err);
		return err;
	}
	note_trouble(client);
	if (client->is_connected || (connection && err != -EPIPE))
		client->retry_ns = kvp_now_ns() + RETRY_NS;
	return err;
}

/* Returns NULL if client->trouble is in the way. May sleep. */
static struct kvp_connection *acquire(struct kvp_client *client, uint64_t patience_ns)
{
	bool has_failed = false;
	uint64_t limit_ns = 0;

	while (kvp_list_empty(&client->idle)) {
		uint64_t now_ns = kvp_now_ns();

		if (!limit_ns)
			limit_ns = now_ns + client->address.deadline_ns + patience_ns;
		if (client->is_silent) {
			consult_scout(client);
			if (client->is_silent)
				return NULL;
		} else if (!has_failed && client->nr_connections < MAX_CONNECTIONS &&
			   now_ns >= client->retry_ns) {
			has_failed = add_connection(client);
		} else if (!client->nr_connections ||
			   (!client->is_connected && client->nr_connections < MAX_CONNECTIONS)) {
			return NULL;
		} else if (!kvp_client_sleep(client, limit_ns)) {
			kvp_error_set("all connections to it stayed busy");
			note_trouble(client);
			return NULL;
		}
	}
	return kvp_list_first(&client->idle, struct kvp_connection, pool_link);
}

/* Drops the lock for good. An outage is logged once. */
static int report_trouble(struct kvp_client *client)
{
	bool is_news = !client->is_trouble_logged;
	char message[KVP_MESSAGE_BYTES];

	memcpy(message, client->trouble, sizeof(message));
	client->is_trouble_logged = true;
	pthread_mutex_unlock(&client->lock);
	if (is_news)
		kvp_pager_log(client->pager, KVP_LOG_WARNING,
			      "%.450s; blocks miss until it answers", message);
	return kvp_fail(-ENOTCONN, "%s", message);
}

/* ---- Without it ---- */

int kvp_client_call(struct kvp_client *client, uint64_t patience_ns,
		    int (*request)(struct kvp_connection *connection, void *arg), void *arg)
{
	pthread_mutex_lock(&client->lock);
	for (bool may_retry = true;; may_retry = false) {
		struct kvp_connection *connection = acquire(client, patience_ns);
		int err;

		if (!connection)
			break;
		kvp_list_remove(&connection->pool_link);
		pthread_mutex_unlock(&client->lock);
		kvp_connection_begin(connection, patience_ns);
		err = request(connection, arg);
		pthread_mutex_lock(&client->lock);
		if (!err) {
			release(client, connection);
			pthread_mutex_unlock(&client->lock);
			return 0;
		}
		may_retry &= err == -EPIPE && !connection->is_sent;
		if (connection->epoch == client->epoch)
			end_epoch(client, err);
		discard(client, connection);
		if (!may_retry)
			break;
	}
	return report_trouble(client);
}

int kvp_client_first_contact(struct kvp_client *client)
{
	int err;

	pthread_mutex_lock(&client->lock);
	err = add_connection(client);
	if (err == -EACCES || err == -EPROTONOSUPPORT || err == -EPROTO) {
		client->is_trouble_logged = true;
		return report_trouble(client);
	}
	if (err)
		report_trouble(client);
	else
		pthread_mutex_unlock(&client->lock);
	return 0;
}

void kvp_client_disconnect(struct kvp_client *client)
{
	close_idle(client);
	if (client->scout)
		kvp_connection_close(client->scout);
}
