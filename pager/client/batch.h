/* batch.h - run batches of the block interface against the daemon. */
#ifndef KVP_PAGER_CLIENT_BATCH_H
#define KVP_PAGER_CLIENT_BATCH_H

#include "pager/values/job.h"

/* Gives a checked job its place among its namespace's invalidations. Needs no lock. */
void kvp_client_begin(struct kvp_job *job);

/* Settles all of its items. Called without the lock. */
void kvp_client_run(struct kvp_job *job);

/* Whether a request could have @job's items after those of @first. */
bool kvp_client_may_merge(const struct kvp_job *first, const struct kvp_job *job,
			  uint32_t nr_items);

/* As kvp_client_run() for each. All but the first passed kvp_client_may_merge(). */
void kvp_client_run_merged(struct kvp_job *const *jobs, uint32_t nr_jobs);

#endif
