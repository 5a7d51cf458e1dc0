/* config.c - the command line of kvpager load --daemon. */
#include "tools/crowd/config.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "cli/options.h"
#include "tools/load/config.h"

#define MAX_CLIENTS 1024
#define MAX_THREADS 64
#define MIN_CONTEXT 128
#define MAX_BLOCK_BYTES (64 * MIB)
#define MIN_INTERVAL_SECONDS 1e-3
#define HANG_DEADLINES 5
#define MIN_HANG_SECONDS 10
#define CHAOS_ROGUES 4
/* For a client's connections and tables, and a few prompts in its own cache. */
#define SPARE_RAM_BYTES (6 * MIB)

/* The daemon holds only what is exact. */
static const char *const policies[] = { "exact", NULL };

static const double chaos_seconds[KVP_NR_FAULTS] = {
	[KVP_FAULT_KILL_CLIENT] = 0.2,
	[KVP_FAULT_STOP_CLIENT] = 1,
	[KVP_FAULT_KILL_DAEMON] = 6,
	[KVP_FAULT_STOP_DAEMON] = 10,
};

static const struct kvp_crowd_config defaults = {
	.nr_clients = 8,
	.nr_threads = 1,
	.nr_sequences = 2,
	.deadline_seconds = 2,
	.seconds = 5,
	.seed = 1,
	.context = 1024,
	.nr_prompts = 32,
	.block_bytes = 256 * KIB,
	.verify_rate = 0.05,
};

/* Options that the config holds in another form. */
struct extras {
	const char *model;
	const char *policy;
	bool chaos;
};

static void print_notes(FILE *out)
{
	fputs("\n" KVP_LOAD_PASSWORD_VARIABLE " chooses the daemon's tenant by its password.\n"
	      "Only processes that the load has started are ever sent a signal.\n"
	      "\nExit status: 0 if all checks passed, 1 for a failure, 2 for bad usage.\n",
	      out);
}

static bool parse(struct kvp_crowd_config *config, struct extras *extras, int argc, char **argv,
		  int *exit_status)
{
	double *faults = config->fault_seconds;
	const struct kvp_option options[] = {
		{ .help = "Daemon" },
		{ "daemon", "SOCKET", "where kvpagerd listens", .string = &config->socket },
		{ "start", "PROGRAM", "start this kvpagerd there, and stop it at the end",
		  .string = &config->program },
		{ "daemon-config", "FILE", "its --config", .string = &config->daemon_config },
		{ "daemon-ram", "SIZE", "its --ram", .size = &config->daemon_ram_bytes, .min = 1 },
		{ "daemon-disk", "DIR", "its --disk, where its store stays",
		  .string = &config->daemon_disk_dir },
		{ "daemon-disk-size", "SIZE", "its --disk-size", .size = &config->daemon_disk_bytes,
		  .min = 1 },
		{ "daemon-log", "FILE", "append its output here (default shown only if it fails)",
		  .string = &config->daemon_log },

		{ .help = "Clients" },
		{ "clients", "N", "processes, each with a pager", .count = &config->nr_clients,
		  .min = 1, .max = MAX_CLIENTS },
		{ "threads", "N", "threads in each", .count = &config->nr_threads, .min = 1,
		  .max = MAX_THREADS },
		{ "sequences", "N", "sequences that each thread keeps alive",
		  .count = &config->nr_sequences, .min = 1, .max = KVP_CROWD_MAX_SEQUENCES },
		{ "ram", "SIZE", "each one's RAM budget (default a little more than it needs)",
		  .size = &config->ram_bytes, .min = 1 },
		{ "disk", "DIR", "folder for their swap (default none)",
		  .string = &config->disk_dir },
		{ "disk-size", "SIZE", "most that each one's swap may grow to",
		  .size = &config->disk_bytes, .min = 1 },
		{ "policy", "SPEC", "the daemon shares only what is lossless",
		  .string = &extras->policy, .choices = policies },
		{ "deadline", "SECONDS", "a daemon that is silent for longer gives misses",
		  .seconds = &config->deadline_seconds, .min = 1e-3 },

		{ .help = "Traffic" },
		{ "seconds", "N", "length of the run", .seconds = &config->seconds },
		{ "seed", "N", "seed of all content and draws", .number = &config->seed },
		{ "model", "NAME", "a preset from kvpager load --help", .string = &extras->model },
		{ "context", "TOKENS", "longest prompt", .count = &config->context,
		  .min = MIN_CONTEXT, .max = KVP_MAX_TOKENS },
		{ "prompts", "N", "system prompts, and chains of values, that all share",
		  .count = &config->nr_prompts, .min = 1, .max = 1 << 24 },
		{ "block-bytes", "SIZE", "longest value", .size = &config->block_bytes, .min = 16,
		  .max = MAX_BLOCK_BYTES },
		{ "think", "SECONDS", "mean pause between a thread's requests",
		  .seconds = &config->think_seconds, .max = 1 },

		{ .help = "Faults (SECONDS is the mean time between two)" },
		{ "kill-clients", "SECONDS", "SIGKILL a client, and start it again",
		  .seconds = &faults[KVP_FAULT_KILL_CLIENT], .min = MIN_INTERVAL_SECONDS },
		{ "stop-clients", "SECONDS", "SIGSTOP a client for a while",
		  .seconds = &faults[KVP_FAULT_STOP_CLIENT], .min = MIN_INTERVAL_SECONDS },
		{ "kill-daemon", "SECONDS", "SIGKILL the daemon, and start it again; needs --start",
		  .seconds = &faults[KVP_FAULT_KILL_DAEMON], .min = MIN_INTERVAL_SECONDS },
		{ "stop-daemon", "SECONDS", "SIGSTOP the daemon for a while; needs --start",
		  .seconds = &faults[KVP_FAULT_STOP_DAEMON], .min = MIN_INTERVAL_SECONDS },
		{ "rogues", "N", "further clients that are slow or malformed",
		  .count = &config->nr_rogues, .max = MAX_CLIENTS },
		{ "chaos", NULL, "all of these that apply, at default rates",
		  .flag = &extras->chaos },

		{ .help = "Verification" },
		{ "hang", "SECONDS",
		  "a call that takes longer has hung (default five deadlines, at least 10 s)",
		  .seconds = &config->hang_seconds, .min = 1e-3 },
		{ "verify-rate", "P", "share of matches whose attention is checked too",
		  .real = &config->verify_rate, .max = 1 },
		{ "wrong-token", NULL, "publish wrong keys, to see verification fail",
		  .flag = &config->wrong_token },
		{ "wrong-byte", NULL, "put wrong values, likewise", .flag = &config->wrong_byte },

		{ .help = "Output" },
		{ "json", NULL, "print the report as one JSON object", .flag = &config->json },
		{ "quiet", NULL, "show no progress", .flag = &config->quiet },
	};
	const struct kvp_command command = {
		.name = KVP_CROWD_COMMAND,
		.summary = "Share prefixes and values among processes through a daemon, and verify "
			   "them.",
		.options = options,
		.nr_options = ARRAY_SIZE(options),
		.print_notes = print_notes,
	};

	return kvp_options_parse(&command, argc, argv, exit_status);
}

static int check(const struct kvp_crowd_config *config)
{
	const struct {
		const char *name;
		bool given;
	} own[] = {
		{ "daemon-config", config->daemon_config },
		{ "daemon-ram", config->daemon_ram_bytes },
		{ "daemon-disk", config->daemon_disk_dir },
		{ "daemon-disk-size", config->daemon_disk_bytes },
		{ "daemon-log", config->daemon_log },
		{ "kill-daemon", config->fault_seconds[KVP_FAULT_KILL_DAEMON] != 0 },
		{ "stop-daemon", config->fault_seconds[KVP_FAULT_STOP_DAEMON] != 0 },
	};

	for (size_t i = 0; !config->program && i < ARRAY_SIZE(own); i++)
		if (own[i].given)
			return kvp_usage_error(KVP_CROWD_COMMAND,
					       "--%s needs --start PROGRAM: it is only for a "
					       "daemon that the load has started",
					       own[i].name);
	if (config->disk_bytes && !config->disk_dir)
		return kvp_usage_error(KVP_CROWD_COMMAND, "--disk-size needs --disk DIR");
	return 0;
}

static void resolve_defaults(struct kvp_crowd_config *config, bool chaos)
{
	struct kvp_geometry *geometry = &config->geometry;
	int nr_faults = config->program ? KVP_NR_FAULTS : KVP_FAULT_KILL_DAEMON;
	uint64_t prompt_bytes;

	if (!geometry->value_dim)
		geometry->value_dim = geometry->key_dim;
	prompt_bytes = kvp_geometry_token_bytes(geometry) * geometry->nr_layers * config->context;
	if (!config->ram_bytes)
		config->ram_bytes = SPARE_RAM_BYTES +
				    2 * prompt_bytes * config->nr_sequences * config->nr_threads;
	if (config->hang_seconds == 0)
		config->hang_seconds =
			fmax(HANG_DEADLINES * config->deadline_seconds, MIN_HANG_SECONDS);
	for (int fault = 0; chaos && fault < nr_faults; fault++)
		if (config->fault_seconds[fault] == 0)
			config->fault_seconds[fault] = chaos_seconds[fault];
	if (chaos && !config->nr_rogues)
		config->nr_rogues = CHAOS_ROGUES;
	config->password = getenv(KVP_LOAD_PASSWORD_VARIABLE);
}

bool kvp_crowd_config_parse(struct kvp_crowd_config *config, int argc, char **argv,
			    int *exit_status)
{
	struct extras extras = { .model = "tiny" };
	const struct kvp_geometry *preset;

	*config = defaults;
	if (!parse(config, &extras, argc, argv, exit_status))
		return false;
	preset = kvp_geometry_find(extras.model);
	*exit_status = preset ? check(config) : kvp_load_refuse_model(extras.model);
	if (!preset || *exit_status)
		return false;
	config->geometry = *preset;
	resolve_defaults(config, extras.chaos);
	return true;
}
