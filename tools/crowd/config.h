/* config.h - what the user asked of kvpager load --daemon. */
#ifndef KVP_TOOLS_CROWD_CONFIG_H
#define KVP_TOOLS_CROWD_CONFIG_H

#include "tools/load/geometry.h"

#define KVP_CROWD_COMMAND "load --daemon"
#define KVP_CROWD_MAX_SEQUENCES 64

enum kvp_fault {
	KVP_FAULT_KILL_CLIENT,
	KVP_FAULT_STOP_CLIENT,
	KVP_FAULT_KILL_DAEMON,
	KVP_FAULT_STOP_DAEMON,
	KVP_NR_FAULTS,
};

struct kvp_crowd_config {
	const char *socket;
	const char *password; /* from the environment, or NULL */

	/* A daemon of the load's own; zero and NULL are that daemon's defaults. */
	const char *program; /* NULL: one is running */
	const char *daemon_config;
	uint64_t daemon_ram_bytes;
	const char *daemon_disk_dir;
	uint64_t daemon_disk_bytes;
	const char *daemon_log;

	/* Each client. */
	uint32_t nr_clients;
	uint32_t nr_threads;
	uint32_t nr_sequences; /* of each thread */
	uint64_t ram_bytes;
	const char *disk_dir;
	uint64_t disk_bytes;
	double deadline_seconds;

	/* The traffic. */
	struct kvp_geometry geometry;
	double seconds;
	uint64_t seed;
	uint32_t context;
	uint32_t nr_prompts;
	uint64_t block_bytes;
	double think_seconds;

	double fault_seconds[KVP_NR_FAULTS]; /* the mean time between two. 0: none */
	uint32_t nr_rogues;

	double hang_seconds;
	double verify_rate;
	bool wrong_token;
	bool wrong_byte;

	bool json;
	bool quiet;
};

/* Like kvp_options_parse(), and leaves no field that the load needs at "default". */
bool kvp_crowd_config_parse(struct kvp_crowd_config *config, int argc, char **argv,
			    int *exit_status);

static inline uint64_t kvp_seconds_ns(double seconds)
{
	return (uint64_t)(seconds * 1e9);
}

#endif
