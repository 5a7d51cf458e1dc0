/* load.c - kvpager load: turn a run's outcome into a report and an exit status. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "cli/options.h"
#include "cli/text.h"
#include "tools/commands.h"
#include "tools/crowd/crowd.h"
#include "tools/load/interrupt.h"
#include "tools/load/report.h"
#include "tools/load/trace_run.h"

static void print_hint(const struct kvp_load_config *config, int err)
{
	const struct kvp_geometry *geometry = &config->geometry;
	double prompt_bytes = (double)kvp_geometry_token_bytes(geometry) * geometry->nr_layers *
			      config->context * config->nr_sequences;
	const char *remedy;

	if (err == -ENOSPC)
		remedy = "raise --disk-size or --ram, free space on the disk";
	else if (err == -ENOMEM && config->device && config->disk_dir)
		remedy = "raise --device-mem or --ram, which also hold the tables of pages on disk";
	else if (err == -ENOMEM && config->device)
		remedy = "add --disk DIR, choose a --policy that keeps less, raise --device-mem or "
			 "--ram";
	else if (err == -ENOMEM && config->disk_dir)
		remedy = "raise --ram, which also holds the tables of pages on disk";
	else if (err == -ENOMEM)
		remedy = "add --disk DIR, choose a --policy that keeps less, raise --ram";
	else
		return;
	fprintf(stderr,
		"kvpager load: hint: the prompts alone take %s; %s, or lower --sequences or "
		"--context\n",
		kvp_size_format((uint64_t)fmin(prompt_bytes, 0x1p63)).text, remedy);
}

static int conclude(const struct kvp_load_run *run)
{
	const char *failure = kvp_report_failure(run);

	if (run->failure.phase == KVP_PHASE_SETUP && kvp_report_is_bad_input(run->failure.err))
		return kvp_usage_error("load", "%s", run->failure.message);
	if (run->config->json && kvp_report_print_json(run, stdout) && !failure)
		failure = "cannot write the report";
	if (!run->config->json && run->phase != KVP_PHASE_SETUP)
		kvp_report_print(run, stdout);
	/* The cause goes last, where a terminal shows it. */
	fflush(stdout);
	if (!failure)
		return KVP_EXIT_OK;
	if (run->failure.err && failure != run->failure.message)
		kvp_complain("load", run->failure.message);
	kvp_complain("load", failure);
	print_hint(run->config, run->failure.err);
	return KVP_EXIT_FAILURE;
}

static bool has_option(int argc, char **argv, const char *name)
{
	for (int i = 1; i < argc; i++)
		if (strcspn(argv[i], "=") == strlen(name) && !strncmp(argv[i], name, strlen(name)))
			return true;
	return false;
}

int kvp_load_main(int argc, char **argv)
{
	struct kvp_load_config config;
	struct kvp_load_run run = { .config = &config };
	int status;

	if (has_option(argc, argv, "--trace"))
		return kvp_trace_load_main(argc, argv);
	if (has_option(argc, argv, "--daemon"))
		return kvp_crowd_main(argc, argv);
	if (!kvp_load_config_parse(&config, argc, argv, &status))
		return status;
	kvp_interrupts_catch();
	kvp_load_run(&run);
	return conclude(&run);
}
