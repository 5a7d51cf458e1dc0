/* set.c - the set command: change a running daemon's RAM budgets. */
#include "tools/store/live.h"

int kvp_set_main(int argc, char **argv)
{
	struct kvp_live_args args = { 0 };
	uint64_t ram_bytes = 0;
	const struct kvp_option options[] = {
		{ "daemon", "SOCKET", "its socket (default: where one listens by default)",
		  .string = &args.socket },
		{ "ram", "SIZE", "the new total, or quota", .size = &ram_bytes, .min = 1 },
		{ "tenant", "NAME", "set this tenant's quota", .string = &args.tenant },
		{ "json", NULL, "print one JSON object", .flag = &args.json },
	};
	const struct kvp_command command = {
		"set", "Change a daemon's RAM, until it restarts or reads its settings again.",
		options, ARRAY_SIZE(options), NULL
	};
	int status;

	if (!kvp_options_parse(&command, argc, argv, &status))
		return status;
	if (!ram_bytes)
		return kvp_usage_error("set", "say what to set: --ram SIZE");
	return kvp_live_show("set", &args, ram_bytes);
}
