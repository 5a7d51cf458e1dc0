/* needle_load.c - kvpager load --needles: from the command line to an exit status. */
#include <stdlib.h>

#include "cli/options.h"
#include "tools/load/interrupt.h"
#include "tools/load/needle_run.h"
#include "tools/load/report.h"

#define COMMAND "load --needles"
#define MAX_NEEDLES 4096
#define MAX_GAP 1024

const char *const kvp_margin_names[] = { "weight", "angle", NULL };

static const struct kvp_needle_config defaults = {
	.load = { .policy = "exact",
		  .nr_sequences = 1,
		  .seed = 1,
		  .context = 32768,
		  .nr_workers = 1,
		  .batch = 1 },
	.gap = 3,
};

static int check(const struct kvp_needle_config *config)
{
	const struct kvp_geometry *geometry = &config->load.geometry;

	if (geometry->window || geometry->softcap != 0 || config->load.trim_windows)
		return kvp_usage_error(COMMAND,
				       "a window hides needles and a soft cap flattens them: give "
				       "--window 0 and --softcap 0, and no --trim-windows");
	if (kvp_min(geometry->key_dim, geometry->value_dim) < KVP_HAYSTACK_MIN_DIM)
		return kvp_usage_error(COMMAND,
				       "--head-dim and --value-dim must be at least %u, to tell a "
				       "needle from chance",
				       KVP_HAYSTACK_MIN_DIM);
	if (!config->nr_needles)
		return kvp_usage_error(COMMAND, "--needles N is missing");
	if (config->nr_needles > config->load.context / KVP_TOKENS_PER_NEEDLE)
		return kvp_usage_error(COMMAND, "%u needles need a --context of at least %u",
				       config->nr_needles,
				       config->nr_needles * KVP_TOKENS_PER_NEEDLE);
	return 0;
}

static bool parse(struct kvp_needle_config *config, int argc, char **argv, int *exit_status)
{
	struct kvp_load_config *load = &config->load;
	const struct kvp_option options[] = {
		{ .help = "Needles" },
		{ "needles", "N", "planted at even depths, in every layer, and each asked for once",
		  .count = &config->nr_needles, .min = 1, .max = MAX_NEEDLES },
		{ "context", "TOKENS", "prompt length", .count = &load->context,
		  .min = KVP_HAYSTACK_MIN_CONTEXT, .max = KVP_MAX_TOKENS / 2.0 },
		{ "margin", "KIND", "what a needle keeps of a real one's, whatever the context",
		  .choice = &config->margin, .choices = kvp_margin_names },
		{ "gap", "N", "ordinary decode steps before each question", .count = &config->gap,
		  .max = MAX_GAP },
		{ "seed", "N", "seed of all content and draws", .number = &load->seed },

		{ .help = "Engine" },
		{ "threads", "N", "attention threads (default the usable CPUs)",
		  .count = &load->nr_threads, .min = 1, .max = KVP_MAX_THREADS },
		{ "chunk", "TOKENS", "most tokens in a prefill step (default 1/8 of what fits)",
		  .count = &load->chunk, .min = 1, .max = KVP_LOAD_MAX_CHUNK },
		{ "wrong-token", NULL, "store one wrong value, to see verification fail",
		  .flag = &load->wrong_token },

		{ .help = "Output" },
		{ "json", NULL, "print the report as one JSON object", .flag = &load->json },
		{ "quiet", NULL, "show no progress", .flag = &load->quiet },
	};
	const struct kvp_command command = {
		.name = COMMAND,
		.summary =
			"Plant needles in one long sequence, and see whether decoding finds them.",
		.options = options,
		.nr_options = ARRAY_SIZE(options),
	};

	if (!kvp_load_config_parse_mode(load, &command, argc, argv, exit_status))
		return false;
	*exit_status = check(config);
	return !*exit_status;
}

static int conclude(const struct kvp_needle_run *run)
{
	const struct kvp_load_config *config = &run->config->load;
	const char *failure = kvp_needle_run_failure(run);
	int status;

	if (run->phase == KVP_NEEDLES_SETUP && kvp_report_is_bad_input(run->err))
		return kvp_usage_error(COMMAND, "%s", run->error);
	if (config->json && kvp_needle_report_print_json(run, stdout) && !failure)
		failure = "cannot write the report";
	if (!config->json && run->phase != KVP_NEEDLES_SETUP)
		kvp_needle_report_print(run, stdout);
	status = kvp_report_conclude(failure, run->err ? run->error : NULL);
	kvp_report_print_hint(config, run->err);
	return status;
}

int kvp_needle_load_main(int argc, char **argv)
{
	struct kvp_needle_config config = defaults;
	struct kvp_needle_run run = { .config = &config };
	int status;

	if (!parse(&config, argc, argv, &status))
		return status;
	kvp_interrupts_catch();
	kvp_needle_run(&run);
	status = conclude(&run);
	free(run.samples);
	return status;
}
