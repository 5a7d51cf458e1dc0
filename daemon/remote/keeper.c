/* keeper.c - look after the tier in the background. */
#include "daemon/remote/keeper.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "daemon/remote/markers.h"
#include "daemon/remote/tier.h"

/* Passes come quickly after an alert, and ever more slowly after that. */
#define MIN_PAUSE_NS (KVP_SECOND_NS / 64)
#define MAX_PAUSE_NS KVP_SECOND_NS
/* A map that works is read only so often: redirections tell of most changes. */
#define MAP_NS (10 * KVP_SECOND_NS)
#define WATCH_SAMPLES 4
#define WATCH_SPACES (KVP_COURIER_CALLS / WATCH_SAMPLES)

_Static_assert(KVP_MAX_NODES <= KVP_COURIER_CALLS, "all nodes are pinged at once");

struct kvp_keeper {
	struct kvp_remote *remote;
	pthread_t thread;

	/* The thread's. */
	struct kvp_courier *courier;
	uint64_t map_ns; /* when it was read */
	uint32_t nr_passes;
	int source; /* of the map */

	pthread_mutex_t lock; /* takes no other */
	pthread_cond_t changed;
	bool is_alerted, has_looked, is_stopping;
};

/* An answer that shows a node to be unusable has failed the call. Any other will do. */
static void ping_nodes(struct kvp_keeper *keeper)
{
	struct kvp_nodes *nodes = keeper->remote->nodes;
	struct kvp_courier *courier = keeper->courier;
	struct kvp_target target;
	uint32_t nr_calls;

	for (int node = 0; node < KVP_MAX_NODES; node++)
		if (kvp_nodes_target(nodes, node, &target))
			kvp_call_ping(kvp_courier_add(courier), node);
	nr_calls = courier->nr_calls;
	kvp_courier_run(courier);
	for (const struct kvp_call *call = courier->calls; call < courier->calls + nr_calls;
	     call++) {
		if (!call->reply)
			continue;
		kvp_nodes_mark_up(nodes, call->node, courier->lines[call->node].serial);
		freeReplyObject(call->reply);
	}
}

static bool ask_for_map(struct kvp_keeper *keeper, int node)
{
	struct kvp_nodes *nodes = keeper->remote->nodes;
	struct kvp_target target;
	struct kvp_call *call;

	if (!kvp_nodes_target(nodes, node, &target) || !target.is_up)
		return false;
	call = kvp_courier_add(keeper->courier);
	kvp_call_slots(call, node);
	kvp_courier_run(keeper->courier);
	if (!call->reply)
		return false;
	kvp_nodes_set_map(nodes, node, call->reply);
	freeReplyObject(call->reply);
	keeper->source = node;
	keeper->map_ns = kvp_now_ns();
	return true;
}

/* A cluster's nodes take turns, as one may be cut off. Of single servers, the first is used. */
static void read_map(struct kvp_keeper *keeper, bool is_cluster)
{
	int first = is_cluster ? keeper->source + 1 : 0;

	for (int i = 0; i < KVP_MAX_NODES && !ask_for_map(keeper, (first + i) % KVP_MAX_NODES); i++)
		continue;
}

/* Returns whether the tier's state is known, good or bad. */
static bool check_nodes(struct kvp_keeper *keeper, bool is_alerted)
{
	struct kvp_nodes *nodes = keeper->remote->nodes;
	bool awaits_name = kvp_nodes_resolve(nodes);
	struct kvp_census census;

	ping_nodes(keeper);
	census = kvp_nodes_census(nodes);
	if (is_alerted || !census.is_complete || kvp_now_ns() > keeper->map_ns + MAP_NS) {
		read_map(keeper, census.is_cluster);
		awaits_name = kvp_nodes_resolve(nodes) || awaits_name;
		census = kvp_nodes_census(nodes);
	}
	return census.is_complete || !(awaits_name || census.has_untried);
}

static void watch_epochs(struct kvp_keeper *keeper)
{
	struct kvp_shared_space *spaces[KVP_MAX_SPACES];
	uint32_t nr_spaces = kvp_spaces_get_all(keeper->remote->spaces, spaces);

	for (uint32_t first = 0; first < nr_spaces; first += WATCH_SPACES) {
		uint32_t count = kvp_min(nr_spaces - first, WATCH_SPACES);
		uint64_t numbers[WATCH_SPACES];

		/* An odd stride reaches every stripe, and a long one soon reaches every node. */
		kvp_markers_survey(keeper->courier, spaces + first, count, keeper->nr_passes * 97,
				   WATCH_SAMPLES, numbers);
		for (uint32_t i = 0; i < count; i++) {
			kvp_space_adopt(spaces[first + i], numbers[i]);
			kvp_markers_settle(keeper->courier, spaces[first + i]);
			kvp_space_put(spaces[first + i]);
		}
	}
}

/* No stream of alerts makes it shorter than the least. */
static void pause_locked(struct kvp_keeper *keeper, uint64_t pause_ns)
{
	uint64_t began_ns = kvp_now_ns();

	while (!keeper->is_stopping &&
	       kvp_wait_until(&keeper->changed, &keeper->lock,
			      began_ns + (keeper->is_alerted ? MIN_PAUSE_NS : pause_ns)))
		continue;
}

static void *run(void *arg)
{
	struct kvp_keeper *keeper = arg;
	uint64_t pause_ns = MIN_PAUSE_NS;

	pthread_mutex_lock(&keeper->lock);
	while (!keeper->is_stopping) {
		bool is_alerted = keeper->is_alerted, is_known;

		keeper->is_alerted = false;
		pthread_mutex_unlock(&keeper->lock);
		is_known = check_nodes(keeper, is_alerted);
		watch_epochs(keeper);
		kvp_pool_trim(keeper->remote, false);
		keeper->nr_passes++;
		pause_ns = is_alerted ? MIN_PAUSE_NS : kvp_min(2 * pause_ns, MAX_PAUSE_NS);
		pthread_mutex_lock(&keeper->lock);
		keeper->has_looked |= is_known;
		pthread_cond_broadcast(&keeper->changed);
		pause_locked(keeper, pause_ns);
	}
	pthread_mutex_unlock(&keeper->lock);
	return NULL;
}

static void destroy(struct kvp_keeper *keeper)
{
	kvp_courier_free(keeper->courier);
	pthread_cond_destroy(&keeper->changed);
	pthread_mutex_destroy(&keeper->lock);
	free(keeper);
}

int kvp_keeper_start(struct kvp_remote *remote)
{
	uint64_t deadline_ns = kvp_now_ns() + 2 * remote->timeout_ns;
	struct kvp_keeper *keeper = calloc(1, sizeof(*keeper));
	int err;

	if (!keeper || !(keeper->courier = kvp_courier_create(remote))) {
		free(keeper);
		return kvp_fail(-ENOMEM, "the system refused memory for the remote tier");
	}
	keeper->remote = remote;
	pthread_mutex_init(&keeper->lock, NULL);
	pthread_cond_init(&keeper->changed, NULL);
	remote->keeper = keeper;
	err = kvp_thread_start(&keeper->thread, "kvp-keeper", run, keeper);
	if (err) {
		remote->keeper = NULL;
		destroy(keeper);
		return err;
	}
	pthread_mutex_lock(&keeper->lock);
	while (!keeper->has_looked && kvp_wait_until(&keeper->changed, &keeper->lock, deadline_ns))
		continue;
	pthread_mutex_unlock(&keeper->lock);
	return 0;
}

static void raise_flag(struct kvp_keeper *keeper, bool *flag)
{
	pthread_mutex_lock(&keeper->lock);
	if (!*flag)
		pthread_cond_broadcast(&keeper->changed);
	*flag = true;
	pthread_mutex_unlock(&keeper->lock);
}

void kvp_keeper_stop(struct kvp_keeper *keeper)
{
	if (!keeper)
		return;
	raise_flag(keeper, &keeper->is_stopping);
	pthread_join(keeper->thread, NULL);
	destroy(keeper);
}

void kvp_keeper_alert(struct kvp_keeper *keeper)
{
	raise_flag(keeper, &keeper->is_alerted);
}
