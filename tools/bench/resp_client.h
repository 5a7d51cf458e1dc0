/* resp_client.h - a RESP client that costs next to nothing, so that the server is measured. */
#ifndef KVP_TOOLS_BENCH_RESP_CLIENT_H
#define KVP_TOOLS_BENCH_RESP_CLIENT_H

#include "tools/bench/servers.h"
#include "tools/bench/values.h"

#define KVP_BENCH_MAX_DEPTH 64

enum kvp_pipelining {
	KVP_PIPELINE_BATCH, /* sends all its commands, and awaits all their replies */
	KVP_PIPELINE_WINDOW, /* sends another as each is answered */
	KVP_PIPELINE_MGET, /* a batch of gets as one command */
	KVP_NR_PIPELININGS,
};

struct kvp_resp_client {
	/* The caller's. Only those after nr_lines may change while it is open. */
	struct kvp_bench_values *values; /* with a buffer for each request in flight */
	uint32_t nr_lines; /* connections */
	uint32_t depth; /* requests in flight on each */
	enum kvp_pipelining pipelining;
	bool puts;

	struct kvp_resp_line *lines;
};

/* Close it even after an error. */
int kvp_resp_client_open(struct kvp_resp_client *client, const struct kvp_bench_server *server);
void kvp_resp_client_close(struct kvp_resp_client *client);

/*
 * Gives the server's ends the largest send buffers that the system allows, as an operator can
 * by net.core.wmem_default: Redis has no setting for it. False if the kernel does not let us.
 */
bool kvp_resp_client_widen(struct kvp_resp_client *client, const struct kvp_bench_server *server);

/* Fails unless every SET is acknowledged, and every GET gives its value. */
int kvp_resp_client_run(struct kvp_resp_client *client, uint64_t nr_requests);

#endif
