/* command.c - kvpager load --daemon: turn a run's outcome into a report and an exit status. */
#include "cli/exit.h"
#include "cli/options.h"
#include "cli/text.h"
#include "tools/crowd/crowd.h"
#include "tools/load/interrupt.h"
#include "tools/load/report.h"

static int conclude(const struct kvp_crowd *crowd)
{
	const char *failure = kvp_crowd_failure(crowd);

	if (!crowd->started && kvp_report_is_bad_input(crowd->failure.err))
		return kvp_usage_error(KVP_CROWD_COMMAND, "%s", failure);
	if (crowd->config->json && kvp_crowd_print_json(crowd, stdout) && !failure)
		failure = "cannot write the report";
	if (!crowd->config->json && crowd->started)
		kvp_crowd_print(crowd, stdout);
	return kvp_report_conclude(failure, crowd->failure.err ? crowd->failure.message : NULL);
}

int kvp_crowd_main(int argc, char **argv)
{
	struct kvp_crowd_config config;
	struct kvp_crowd crowd = { .config = &config };
	int status;

	if (!kvp_crowd_config_parse(&config, argc, argv, &status))
		return status;
	crowd.board = kvp_board_create(&config);
	if (!crowd.board) {
		kvp_complain("load", kvp_error_message());
		return KVP_EXIT_FAILURE;
	}
	kvp_interrupts_catch();
	kvp_crowd_run(&crowd);
	status = conclude(&crowd);
	kvp_board_destroy(crowd.board);
	return status;
}
