/* remote.c - the remote tier, as a tenant calls it. */
#include "daemon/remote/remote.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/remote/markers.h"
#include "daemon/remote/tier.h"

#define DEFAULT_TIMEOUT_NS (KVP_SECOND_NS / 2)
#define MAX_TIMEOUT_NS (3600 * KVP_SECOND_NS)
#define CLOSING_NS (5 * KVP_SECOND_NS)
#define SURVEY_SAMPLES 64

static int refused_memory(void)
{
	return kvp_fail(-ENOMEM, "the system refused memory for the remote tier");
}

int kvp_remote_check_url(const char *url)
{
	struct kvp_url parsed;

	return kvp_url_parse(url, &parsed);
}

static int start(struct kvp_remote *remote, const struct kvp_remote_config *config)
{
	struct kvp_url url;
	int err;

	remote->closing_fd = eventfd(0, EFD_CLOEXEC);
	if (remote->closing_fd < 0) {
		err = -errno;
		return kvp_fail(err, "cannot start the remote tier: %s", kvp_strerror(err));
	}
	err = kvp_url_parse(config->url, &url);
	if (!err)
		err = kvp_greeting_init(&remote->greeting, &url);
	if (err)
		return err;
	kvp_stripes_init(&remote->stripes);
	remote->nodes = kvp_nodes_create(&url, remote->tenant->name);
	remote->spaces = kvp_spaces_create(remote->tenant, config->disk_dir);
	if (!remote->nodes || !remote->spaces)
		return refused_memory();
	err = kvp_keeper_start(remote);
	return err ? err : kvp_outbox_start(remote, &remote->outbox);
}

static void destroy(struct kvp_remote *remote)
{
	if (remote->closing_fd >= 0)
		eventfd_write(remote->closing_fd, 1);
	kvp_outbox_stop(remote->outbox);
	kvp_keeper_stop(remote->keeper);
	kvp_pool_trim(remote, true);
	kvp_spaces_free(remote->spaces);
	kvp_nodes_free(remote->nodes);
	if (remote->closing_fd >= 0)
		close(remote->closing_fd);
	pthread_cond_destroy(&remote->courier_returned);
	pthread_mutex_destroy(&remote->pool_lock);
	free(remote);
}

int kvp_remote_open(const struct kvp_remote_config *config, struct kvp_tenant *tenant,
		    struct kvp_remote **out)
{
	struct kvp_remote *remote = calloc(1, sizeof(*remote));
	struct kvp_first_error failure = { 0 };

	if (!remote)
		return refused_memory();
	remote->tenant = tenant;
	remote->timeout_ns = config->timeout_ns ? kvp_min(config->timeout_ns, MAX_TIMEOUT_NS) :
						  DEFAULT_TIMEOUT_NS;
	pthread_mutex_init(&remote->pool_lock, NULL);
	pthread_cond_init(&remote->courier_returned, NULL);
	kvp_first_error_note(&failure, start(remote, config));
	if (failure.err)
		destroy(remote);
	else
		*out = remote;
	return kvp_first_error_raise(&failure);
}

void kvp_remote_close(struct kvp_remote *remote)
{
	if (!remote)
		return;
	kvp_outbox_flush(remote->outbox, kvp_now_ns() + CLOSING_NS);
	destroy(remote);
}

void kvp_remote_flush(struct kvp_remote *remote)
{
	kvp_outbox_flush(remote->outbox, INT64_MAX);
}

/* ---- Batches ---- */

static uint32_t count_status(const struct kvp_block_batch *batch, int status)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < batch->nr_items; i++)
		count += batch->items[i].status == status;
	return count;
}

static bool follow_read(struct kvp_remote *remote, struct kvp_shared_space *space,
			struct kvp_block_batch *batch)
{
	struct kvp_courier *courier = kvp_pool_take(remote);
	bool waited = !courier || kvp_read_through(courier, space, batch);

	kvp_pool_give(remote, courier);
	if (batch->op == KVP_BLOCK_GET)
		kvp_count(&remote->counters.misses, count_status(batch, -ENOENT));
	return waited;
}

static bool delete_some(struct kvp_courier *courier, const struct kvp_key *scope,
			struct kvp_block_item *items, uint32_t count)
{
	bool waited;

	for (uint32_t i = 0; i < count; i++) {
		struct kvp_key block = kvp_scope_block(scope, &items[i].key);
		struct kvp_server_key key = kvp_block_key(&courier->remote->stripes, &block);

		kvp_call_on_key(kvp_courier_add(courier), "DEL", &key);
	}
	waited = kvp_courier_run(courier);
	for (uint32_t i = 0; i < count; i++)
		if (courier->calls[i].outcome != KVP_CALL_DONE)
			items[i].status = -ENOTCONN;
	return waited;
}

static bool follow_delete(struct kvp_remote *remote, struct kvp_shared_space *space,
			  struct kvp_block_batch *batch)
{
	struct kvp_courier *courier;
	bool waited = false;

	/* Later rounds no longer find these in the pager. */
	kvp_outbox_await_round(remote->outbox, space);
	courier = kvp_pool_take(remote);
	for (uint32_t first = 0; courier && first < batch->nr_items; first += KVP_COURIER_CALLS)
		waited |= delete_some(courier, &space->scope, batch->items + first,
				      kvp_min(batch->nr_items - first, KVP_COURIER_CALLS));
	for (uint32_t i = 0; !courier && i < batch->nr_items; i++)
		batch->items[i].status = -ENOTCONN;
	kvp_pool_give(remote, courier);
	return waited || !courier;
}

static bool has_work(const struct kvp_block_batch *batch)
{
	if (batch->op == KVP_BLOCK_PUT)
		return batch->hint != KVP_REUSE_NEVER;
	return batch->op == KVP_BLOCK_DELETE || count_status(batch, -ENOENT);
}

bool kvp_remote_follow(struct kvp_remote *remote, struct kvp_block_batch *batch)
{
	struct kvp_shared_space *space;
	bool waited = false;

	if (!has_work(batch) || !(space = kvp_spaces_get(remote->spaces, batch->space)))
		return false;
	if (batch->op == KVP_BLOCK_PUT)
		kvp_outbox_add(remote->outbox, space, batch);
	else if (batch->op == KVP_BLOCK_DELETE)
		waited = follow_delete(remote, space, batch);
	else
		waited = follow_read(remote, space, batch);
	kvp_space_put(space);
	batch->nr_leading = 0;
	while (batch->nr_leading < batch->nr_items && !batch->items[batch->nr_leading].status)
		batch->nr_leading++;
	return waited;
}

/* ---- Namespaces ---- */

static uint64_t survey(struct kvp_courier *courier, struct kvp_shared_space *space)
{
	uint64_t number = 0;

	if (courier)
		kvp_markers_survey(courier, &space, 1, 0, SURVEY_SAMPLES, &number);
	return number;
}

void kvp_remote_meet(struct kvp_remote *remote, struct kvp_namespace *local)
{
	struct kvp_shared_space *space = kvp_spaces_get(remote->spaces, local);

	if (!space)
		return;
	if (!space->is_met) {
		struct kvp_courier *courier = kvp_pool_take(remote);

		kvp_space_adopt(space, survey(courier, space));
		kvp_pool_give(remote, courier);
		space->is_met = true;
	}
	kvp_space_put(space);
}

static int fail_to_tell(uint32_t nr_stripes)
{
	return kvp_fail(
		-EHOSTUNREACH,
		"the daemon has invalidated the namespace, but %u of its %d stripes are on "
		"remote nodes that are down or full, and could not be told; it keeps trying",
		nr_stripes, KVP_NR_STRIPES);
}

int kvp_remote_invalidate(struct kvp_remote *remote, struct kvp_namespace *local)
{
	struct kvp_shared_space *space = kvp_spaces_get(remote->spaces, local);
	struct kvp_first_error failure = { 0 };
	struct kvp_courier *courier;
	uint32_t nr_owed;

	if (!space)
		return refused_memory();
	courier = kvp_pool_take(remote);
	kvp_first_error_note(&failure, kvp_space_invalidate(space, survey(courier, space)));
	nr_owed = courier ? kvp_markers_settle(courier, space) : KVP_NR_STRIPES;
	kvp_pool_give(remote, courier);
	kvp_space_put(space);
	if (nr_owed)
		kvp_first_error_note(&failure, fail_to_tell(nr_owed));
	return kvp_first_error_raise(&failure);
}

void kvp_remote_stats(struct kvp_remote *remote, struct kvp_remote_stats *out)
{
	const struct kvp_remote_counters *counters = &remote->counters;
	struct kvp_census census = kvp_nodes_census(remote->nodes);

	*out = (struct kvp_remote_stats){
		.nr_nodes = census.nr_nodes,
		.nr_nodes_up = census.nr_up,
		.pending_blocks = kvp_outbox_nr_pending(remote->outbox),
		.hits = counters->hits,
		.misses = counters->misses,
		.read_bytes = counters->read_bytes,
		.blocks_written = counters->blocks_written,
		.written_bytes = counters->written_bytes,
		.blocks_declined = counters->blocks_declined,
		.checksum_errors = counters->checksum_errors,
		.timeouts = counters->timeouts,
		.errors = counters->errors,
	};
}
