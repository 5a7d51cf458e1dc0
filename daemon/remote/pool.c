/* pool.c - the couriers that callers share. */
#include "daemon/remote/tier.h"

struct kvp_courier *kvp_pool_take(struct kvp_remote *remote)
{
	uint64_t deadline_ns = kvp_now_ns() + remote->timeout_ns;
	struct kvp_courier *courier = NULL;

	pthread_mutex_lock(&remote->pool_lock);
	while (remote->nr_busy_couriers == KVP_POOL_COURIERS &&
	       kvp_wait_until(&remote->courier_returned, &remote->pool_lock, deadline_ns))
		continue;
	if (remote->nr_idle_couriers)
		courier = remote->idle_couriers[--remote->nr_idle_couriers];
	else if (remote->nr_busy_couriers < KVP_POOL_COURIERS)
		courier = kvp_courier_create(remote);
	remote->nr_busy_couriers += courier != NULL;
	pthread_mutex_unlock(&remote->pool_lock);
	kvp_count(&remote->counters.timeouts, !courier);
	return courier;
}

void kvp_pool_give(struct kvp_remote *remote, struct kvp_courier *courier)
{
	if (!courier)
		return;
	kvp_courier_rest(courier);
	pthread_mutex_lock(&remote->pool_lock);
	remote->idle_couriers[remote->nr_idle_couriers++] = courier;
	remote->nr_busy_couriers--;
	pthread_cond_signal(&remote->courier_returned);
	pthread_mutex_unlock(&remote->pool_lock);
}

void kvp_pool_trim(struct kvp_remote *remote, bool all)
{
	struct kvp_courier *stale[KVP_POOL_COURIERS];
	uint32_t nr_stale = 0, nr_kept = 0;

	pthread_mutex_lock(&remote->pool_lock);
	for (uint32_t i = 0; i < remote->nr_idle_couriers; i++) {
		struct kvp_courier *courier = remote->idle_couriers[i];

		if (all || kvp_courier_is_stale(courier))
			stale[nr_stale++] = courier;
		else
			remote->idle_couriers[nr_kept++] = courier;
	}
	remote->nr_idle_couriers = nr_kept;
	pthread_mutex_unlock(&remote->pool_lock);
	while (nr_stale)
		kvp_courier_free(stale[--nr_stale]);
}
