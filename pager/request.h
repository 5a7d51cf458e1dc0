/* request.h - keep the books on requests that move pages between tiers. */
#ifndef KVP_PAGER_REQUEST_H
#define KVP_PAGER_REQUEST_H

#include "pager/pager.h"

/* The most pages of one size that a request moves. */
static inline uint32_t kvp_cluster_pages(const struct kvp_pager *pager, uint32_t frame_bytes)
{
	return kvp_clamp(pager->plan.cluster_bytes / frame_bytes, 1, KVP_CLUSTER_PAGES);
}

/* Whether another write to the disk may be started. */
bool kvp_disk_takes_writes(const struct kvp_pager *pager);

void kvp_request_begin(struct kvp_pager *pager, bool write);
void kvp_request_end(struct kvp_pager *pager, bool write, int err);

/*
 * Called without the lock, by a completion. Takes it, after logging a failure of
 * the disk. @cluster is what went to or from the disk, or NULL if nothing did.
 */
void kvp_request_enter(struct kvp_pager *pager, const struct kvp_cluster *cluster, int err,
		       uint64_t damaged);

/* Called without the lock. Logs and keeps @err, and returns KVP_HOST_FAILED. */
int kvp_request_device_failed(struct kvp_pager *pager, int err);

#endif
