/* client.c - open, flush and close a pager's client. */
#include <stdlib.h>

#include "pager/client/state.h"

/* A get may wait this long for the daemon's disk, as it would for a pager's own. */
#define DEFAULT_READ_PATIENCE_NS UINT64_C(5000000000)

static void destroy(struct kvp_client *client)
{
	kvp_client_disconnect(client);
	kvp_address_destroy(&client->address);
	pthread_cond_destroy(&client->changed);
	pthread_mutex_destroy(&client->lock);
	free(client);
}

int kvp_client_open(struct kvp_pager *pager, const struct kvp_config *config)
{
	struct kvp_client *client;
	int err;

	if (!config->daemon && (config->daemon_password || config->daemon_deadline_ns))
		return kvp_fail(-EINVAL, "a daemon's password or deadline was given without one");
	if (!config->daemon)
		return 0;
	client = calloc(1, sizeof(*client));
	if (!client)
		return kvp_fail(-ENOMEM, "the system refused memory for a client");
	err = kvp_address_init(&client->address, config->daemon, config->daemon_password,
			       config->daemon_deadline_ns);
	if (err) {
		free(client);
		return err;
	}
	client->pager = pager;
	client->read_patience_ns = config->store_deadline_ns ? kvp_min(config->store_deadline_ns,
								       KVP_ENDLESS_PATIENCE) :
							       DEFAULT_READ_PATIENCE_NS;
	pthread_mutex_init(&client->lock, NULL);
	pthread_cond_init(&client->changed, NULL);
	kvp_list_init(&client->idle);
	kvp_list_init(&client->debts);
	err = kvp_client_first_contact(client);
	if (err)
		destroy(client);
	else
		pager->client = client;
	return err;
}

void kvp_client_close(struct kvp_client *client)
{
	if (!client)
		return;
	if (kvp_standing_settle(client, NULL, client->read_patience_ns))
		kvp_standing_forget_debts(client);
	destroy(client);
}

void kvp_client_add_stats(struct kvp_client *client, struct kvp_stats *stats)
{
	const struct kvp_client_counters *counters = &client->counters;

	stats->daemon_connected = client->is_connected;
	stats->daemon_connects = counters->connects;
	stats->daemon_failures = counters->failures;
	stats->daemon_sent_bytes = counters->sent_bytes;
	stats->daemon_received_bytes = counters->received_bytes;
	stats->blocks_hit_store += counters->hits;
	stats->blocks_missed += counters->misses;
	stats->blocks_published += counters->published;
	stats->blocks_declined += counters->declined;
}

/* ---- Flushing ---- */

void kvp_client_note_write(struct kvp_client *client, uint64_t instance)
{
	pthread_mutex_lock(&client->lock);
	client->nr_writes++;
	client->has_lost_writes |= instance != client->instance;
	pthread_mutex_unlock(&client->lock);
}

struct flush {
	uint64_t nr_writes; /* that it covers */
	uint64_t instance;
	struct kvp_wire_reply reply;
};

static int send_flush(struct kvp_connection *connection, void *arg)
{
	struct flush *flush = arg;

	flush->instance = connection->welcome.instance;
	return kvp_connection_ask(connection, KVP_WIRE_FLUSH, &(struct kvp_bytes){ 0 },
				  &flush->reply, NULL);
}

/* With the lock. A tenant reports a failed write once, perhaps to another of its clients. */
static int conclude(struct kvp_client *client, const struct flush *flush)
{
	bool has_lost_writes = client->has_lost_writes, has_missed_failure = false;

	if (flush->instance == client->instance) {
		has_missed_failure = flush->reply.count > client->nr_failed_flushes &&
				     client->nr_flushed < client->nr_writes;
		client->nr_failed_flushes = kvp_max(client->nr_failed_flushes, flush->reply.count);
		client->nr_flushed = kvp_max(client->nr_flushed, flush->nr_writes);
	}
	client->has_lost_writes = false;
	if (flush->reply.status)
		return kvp_fail(flush->reply.status, "the daemon could not flush: %s",
				kvp_error_message());
	if (has_lost_writes)
		return kvp_fail(-EIO,
				"the daemon has restarted, and may have lost puts and deletes "
				"that it had acknowledged since the last flush");
	if (has_missed_failure)
		return kvp_fail(-EIO, "the daemon has failed to write blocks since the last flush");
	return 0;
}

int kvp_client_flush(struct kvp_client *client)
{
	struct flush flush;
	int err = kvp_standing_settle(client, NULL, KVP_ENDLESS_PATIENCE);

	if (err)
		return err;
	pthread_mutex_lock(&client->lock);
	flush.nr_writes = client->nr_writes;
	pthread_mutex_unlock(&client->lock);
	err = kvp_client_call(client, KVP_ENDLESS_PATIENCE, send_flush, &flush);
	if (err)
		return err;
	pthread_mutex_lock(&client->lock);
	err = conclude(client, &flush);
	pthread_mutex_unlock(&client->lock);
	return err;
}
