/* trace_client.h - one thread of an engine that keeps a trace's blocks in the pager. */
#ifndef KVP_TOOLS_LOAD_TRACE_CLIENT_H
#define KVP_TOOLS_LOAD_TRACE_CLIENT_H

#include "tools/load/trace_run.h"

struct kvp_trace_client {
	struct kvp_trace_run *run;
	pthread_t thread;
	struct kvp_first_error failure;

	struct kvp_block_item *items; /* [nr_items]: a whole prompt */
	uint32_t nr_items;
	struct kvp_segment *segments; /* [nr_segments]: the values of one batch */
	uint32_t nr_segments;
	void *buffer;
	uint64_t buffer_bytes;
};

int kvp_trace_client_init(struct kvp_trace_client *client, struct kvp_trace_run *run);

/* Also after init has failed. */
void kvp_trace_client_destroy(struct kvp_trace_client *client);

/* Probes the prompt, gets and checks its cached prefix, and puts the rest. */
int kvp_trace_client_serve(struct kvp_trace_client *client,
			   const struct kvp_trace_request *request);

/* Counts the blocks that are cached, and reads them back: all, or an even sample of a large cache.
 */
int kvp_trace_client_audit(struct kvp_trace_client *client);

#endif
