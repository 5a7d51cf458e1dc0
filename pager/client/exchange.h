/* exchange.h - one request about blocks, from its sending to its last note. */
#ifndef KVP_PAGER_CLIENT_EXCHANGE_H
#define KVP_PAGER_CLIENT_EXCHANGE_H

#include "pager/client/connection.h"
#include "pager/values/job.h"

/* It is of the job's items from job->next on, and settles them in order. */
struct kvp_exchange {
	struct kvp_job *job;
	uint32_t max_items;

	/* Outputs. */
	bool lacked_memory; /* the daemon did nothing, and would take a shorter probe */
	uint64_t moved_bytes;
	uint64_t instance; /* of the daemon that took the request */
	uint64_t birth, generation;
};

/* A request for kvp_client_call(), whose argument is a struct kvp_exchange. */
int kvp_exchange_run(struct kvp_connection *connection, void *arg);

#endif
