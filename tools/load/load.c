/* load.c - kvpager load: turn a run's outcome into a report and an exit status. */
#include <string.h>

#include "cli/options.h"
#include "tools/commands.h"
#include "tools/crowd/crowd.h"
#include "tools/load/interrupt.h"
#include "tools/load/needle_run.h"
#include "tools/load/report.h"
#include "tools/load/trace_run.h"

static int conclude(const struct kvp_load_run *run)
{
	const char *failure = kvp_report_failure(run);
	int status;

	if (run->failure.phase == KVP_PHASE_SETUP && kvp_report_is_bad_input(run->failure.err))
		return kvp_usage_error("load", "%s", run->failure.message);
	if (run->config->json && kvp_report_print_json(run, stdout) && !failure)
		failure = "cannot write the report";
	if (!run->config->json && run->phase != KVP_PHASE_SETUP)
		kvp_report_print(run, stdout);
	status = kvp_report_conclude(failure, run->failure.err ? run->failure.message : NULL);
	kvp_report_print_hint(run->config, run->failure.err);
	return status;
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
	if (has_option(argc, argv, "--needles"))
		return kvp_needle_load_main(argc, argv);
	if (!kvp_load_config_parse(&config, argc, argv, &status))
		return status;
	kvp_interrupts_catch();
	kvp_load_run(&run);
	return conclude(&run);
}
