/* write_behind.h - write values from RAM to the store. */
#ifndef KVP_PAGER_VALUES_WRITE_BEHIND_H
#define KVP_PAGER_VALUES_WRITE_BEHIND_H

#include "pager/values/job.h"
#include "pager/values/value.h"

/* A request that no job waits for. It lives among the values, so a backlog is bounded by RAM. */
struct kvp_write_behind;

/* NULL if RAM has no room now. May sleep. */
struct kvp_write_behind *kvp_write_behind_create(struct kvp_pager *pager);

/* One that was not started. NULL is ignored. */
void kvp_write_behind_free(struct kvp_pager *pager, struct kvp_write_behind *write);

/* For a published value. If that is not worth writing, it only ends the store's earlier one. */
void kvp_write_behind_start(struct kvp_write_behind *write, struct kvp_job *job,
			    struct kvp_value *value);

#endif
