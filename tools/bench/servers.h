/* servers.h - a kvpagerd and a Redis of the bench's own, on unix sockets in a private folder. */
#ifndef KVP_TOOLS_BENCH_SERVERS_H
#define KVP_TOOLS_BENCH_SERVERS_H

#include <stdint.h>

#include "tools/process.h"

struct kvp_bench_server {
	char program[PATH_MAX];
	char resp[108];
	pid_t pid;
};

struct kvp_bench_servers {
	struct kvp_bench_server daemon, redis;
	const char *redis_name; /* "Redis" or "Valkey"; static */
	char dir[80];
	char native[108];
};

/* Fills zeroed @servers with their programs. Returns which is missing, or NULL. */
const char *kvp_bench_servers_find(struct kvp_bench_servers *servers);

/*
 * Both start empty and write nothing to disk. Stop them even after an error. From here on
 * SIGINT fails kvp_bench_check_interrupt(), so that they are.
 */
int kvp_bench_servers_start(struct kvp_bench_servers *servers, uint64_t ram_bytes);
void kvp_bench_servers_stop(struct kvp_bench_servers *servers);

#endif
