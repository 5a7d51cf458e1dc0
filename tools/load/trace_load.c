/* trace_load.c - the command line and exit status of kvpager load --trace. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "base/util.h"
#include "blockstore/store/store.h"
#include "cli/options.h"
#include "cli/text.h"
#include "tools/commands.h"
#include "tools/load/interrupt.h"
#include "tools/load/report.h"
#include "tools/load/trace_run.h"

#define COMMAND "load --trace"
#define MAX_CLIENTS 256

static const char *const replacements[] = { "learned", "lru", NULL };

static const struct kvp_trace_config defaults = {
	.block_bytes = 4 * KIB,
	.seed = 1,
	.nr_threads = 1,
};

static void print_notes(FILE *out)
{
	fputs("\nNo sequences run, so the synthetic load's options for models, policies and\n"
	      "traffic do not apply.\n"
	      "\nExit status: 0 if all comparisons agreed, 1 for a failure, 2 for bad usage or "
	      "input.\n",
	      out);
}

static int check(const struct kvp_trace_config *config)
{
	const struct {
		const char *name;
		bool given;
	} tiers[] = {
		{ "ram", config->ram_bytes },		{ "disk", config->disk_dir },
		{ "disk-size", config->disk_bytes },	{ "warm", config->warm },
		{ "replacement", config->replacement }, { "io-engine", config->io_engine },
	};

	for (size_t i = 0; config->daemon && i < ARRAY_SIZE(tiers); i++)
		if (tiers[i].given)
			return kvp_usage_error(COMMAND,
					       "--%s does not go with --daemon: the tiers are the "
					       "daemon's, as it was started",
					       tiers[i].name);
	if (!config->disk_dir && (config->disk_bytes || config->warm))
		return kvp_usage_error(COMMAND, "--%s needs --disk DIR",
				       config->warm ? "warm" : "disk-size");
	return 0;
}

static bool parse(struct kvp_trace_config *config, int argc, char **argv, int *exit_status)
{
	const struct kvp_option options[] = {
		{ .help = "Trace" },
		{ "trace", "FILE", "Mooncake JSON or Azure CSV; - for standard input",
		  .string = &config->path },
		{ "block-bytes", "SIZE", "payload of each block", .size = &config->block_bytes,
		  .min = 1, .max = KVP_MAX_VALUE_BYTES },
		{ "block-tokens", "N", "tokens in a block (default 512, or what fits the trace)",
		  .count = &config->block_tokens, .min = 1 },
		{ "requests", "N", "stop after so many (default all)",
		  .count = &config->max_requests, .min = 1 },
		{ "seconds", "N", "stop after so long (default no limit)",
		  .seconds = &config->seconds, .min = 1e-3 },
		{ "threads", "N", "requests served at once", .count = &config->nr_threads, .min = 1,
		  .max = MAX_CLIENTS },
		{ "seed", "N", "seed of the payloads", .number = &config->seed },
		{ "wrong-byte", NULL, "store wrong bytes, to see verification fail",
		  .flag = &config->wrong_byte },

		{ .help = "Pager" },
		{ "daemon", "SOCKET", "use the tiers of this kvpagerd, in place of those below",
		  .string = &config->daemon },
		{ "ram", "SIZE", "RAM budget (default half of the usable memory)",
		  .size = &config->ram_bytes, .min = 1 },
		{ "disk", "DIR", "folder for a temporary store (default no disk tier)",
		  .string = &config->disk_dir },
		{ "disk-size", "SIZE", "most that the store may grow to",
		  .size = &config->disk_bytes, .min = KVP_STORE_MIN_BYTES },
		{ "warm", NULL, "use and keep the folder's own store, evicting from it as needed",
		  .flag = &config->warm },
		{ "replacement", "NAME", "what is evicted first (default learned)",
		  .string = &config->replacement, .choices = replacements },
		{ "io-engine", "NAME", "auto, io_uring or threads", .string = &config->io_engine },

		{ .help = "Output" },
		{ "json", NULL, "print the report as one JSON object", .flag = &config->json },
		{ "quiet", NULL, "show no progress", .flag = &config->quiet },
	};
	const struct kvp_command command = {
		.name = COMMAND,
		.summary = "Replay a trace through the prefix cache with real payloads, and verify "
			   "them.",
		.options = options,
		.nr_options = ARRAY_SIZE(options),
		.print_notes = print_notes,
	};

	if (!kvp_options_parse(&command, argc, argv, exit_status))
		return false;
	*exit_status = check(config);
	if (!config->replacement && !config->daemon)
		config->replacement = replacements[0];
	return !*exit_status;
}

static void hint_at_index(const struct kvp_trace_run *run)
{
	/* The most that one can take, with its padding. */
	uint64_t block_bytes = kvp_round_up(run->config->block_bytes, KVP_STORE_ALIGN_BYTES);
	uint64_t nr_fitting = run->stats.store_capacity_bytes / block_bytes;

	if (run->store_blocks < nr_fitting * 9 / 10)
		fprintf(stderr,
			"kvpager load: hint: the store has room for %" PRIu64
			" blocks, but its share of RAM indexes only %" PRIu64 "; raise --ram\n",
			nr_fitting, run->store_blocks);
}

static int conclude(const struct kvp_trace_run *run)
{
	const char *failure = kvp_trace_run_failure(run);
	int status;

	if (!run->started && kvp_report_is_bad_input(run->failure.err))
		return kvp_usage_error(COMMAND, "%s", failure);
	if (run->config->json && kvp_trace_report_print_json(run, stdout) && !failure)
		failure = "cannot write the report";
	if (!run->config->json && run->started)
		kvp_trace_report_print(run, stdout);
	status = kvp_report_conclude(failure, run->failure.err ? run->failure.message : NULL);
	if (!failure)
		hint_at_index(run);
	return status;
}

int kvp_trace_load_main(int argc, char **argv)
{
	struct kvp_trace_config config = defaults;
	struct kvp_trace trace;
	struct kvp_trace_run run = { .config = &config, .trace = &trace };
	int status, err;

	if (!parse(&config, argc, argv, &status))
		return status;
	err = kvp_trace_read(config.path, config.block_tokens, &trace);
	if (err) {
		kvp_complain("load", kvp_error_message());
		return err == -ENOMEM ? KVP_EXIT_FAILURE : KVP_EXIT_USAGE;
	}
	kvp_trace_print_notes(&trace, "load");
	if (trace.lengths_only)
		kvp_complain("load",
			     "the trace has lengths only, so no prompt shares a block: this "
			     "run measures puts, and verifies what is cached at the end");
	kvp_interrupts_catch();
	kvp_trace_run(&run);
	status = conclude(&run);
	kvp_trace_free(&trace);
	return status;
}
