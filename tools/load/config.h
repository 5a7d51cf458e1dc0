/* config.h - what the user asked of a load. */
#ifndef KVP_TOOLS_LOAD_CONFIG_H
#define KVP_TOOLS_LOAD_CONFIG_H

#include <stdbool.h>

#include "cli/options.h"
#include "tools/load/promise.h"

#define KVP_LOAD_MAX_BATCH 256
#define KVP_LOAD_MAX_CHUNK 8192
/* Not an option, which any user could read from the list of processes. */
#define KVP_LOAD_PASSWORD_VARIABLE "KVPAGER_PASSWORD"

enum kvp_idle_advice {
	KVP_IDLE_COLD,
	KVP_IDLE_PAGEOUT,
	KVP_IDLE_NONE,
};

struct kvp_load_config {
	/* The pager; zero and NULL are its own defaults. */
	const char *device;
	uint64_t device_bytes;
	uint64_t ram_bytes;
	const char *disk_dir;
	uint64_t disk_bytes;
	const char *io_engine;
	const char *kernel;
	const char *policy;
	struct kvp_promise promise;
	bool trim_windows;

	struct kvp_geometry geometry;

	/* The traffic. Lengths are means, in tokens. */
	uint32_t nr_sequences;
	double seconds;
	uint64_t seed;
	double arrivals_per_second; /* 0: a new sequence as soon as one ends */
	uint32_t context;
	int context_dist; /* enum kvp_distribution */
	uint32_t output;
	int output_dist;
	uint32_t nr_turns;
	uint32_t follow_up;
	double think_seconds;
	int idle_advice; /* enum kvp_idle_advice */
	double fork_rate;
	double truncate_rate;
	double skew;

	/* The engine. */
	uint32_t nr_threads;
	uint32_t nr_workers;
	uint32_t batch;
	uint32_t chunk;

	double verify_rate;
	int audit_depth; /* enum kvp_audit_depth */
	bool wrong_token;

	bool json;
	bool quiet;
};

/* Like kvp_options_parse(), and leaves no field that the load needs at "default". */
bool kvp_load_config_parse(struct kvp_load_config *config, int argc, char **argv, int *exit_status);

/* The same for a @mode that has the pager's and the model's options, and its own defaults. */
bool kvp_load_config_parse_mode(struct kvp_load_config *config, const struct kvp_command *mode,
				int argc, char **argv, int *exit_status);

/* Without a log. */
struct kvp_config kvp_load_pager_config(const struct kvp_load_config *config);

/* Complains that there is no such preset, and returns the exit status. */
int kvp_load_refuse_model(const char *name);

#endif
