/* main.c - hand the command line to a subcommand. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "pager/kvpager.h"
#include "tools/commands.h"

static const struct {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
	{ "load", kvp_load_main, "run a synthetic serving load and verify its attention" },
	{ "replay", kvp_replay_main, "count a trace's prefix-cache hits, to size a cache" },
	{ "bench", kvp_bench_main, "measure speed beside this machine's limits" },
	{ "stat", kvp_stat_main, "show what a store holds, or what a daemon does" },
	{ "set", kvp_set_main, "change a running daemon's RAM budgets" },
	{ "fsck", kvp_fsck_main, "check a store for damage, or repair it" },
	{ "purge", kvp_purge_main, "empty a store, or one namespace in it" },
};

static void print_usage(FILE *out)
{
	fputs("Usage: kvpager COMMAND [OPTION]...\n"
	      "Virtual memory for the KV cache of language models.\n\nCommands:\n",
	      out);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
	fputs("\n'kvpager COMMAND --help' lists a command's options.\n"
	      "'kvpager --version' prints the version.\n",
	      out);
}

static int dispatch(int argc, char **argv)
{
	if (argc < 2) {
		print_usage(stderr);
		return KVP_EXIT_USAGE;
	}
	if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
		print_usage(stdout);
		return KVP_EXIT_OK;
	}
	if (!strcmp(argv[1], "--version")) {
		printf("kvpager %s\n", kvp_version());
		return KVP_EXIT_OK;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (!strcmp(argv[1], commands[i].name))
			return commands[i].run(argc - 1, argv + 1);
	fprintf(stderr, "kvpager: unknown command '%s'\n\n", argv[1]);
	print_usage(stderr);
	return KVP_EXIT_USAGE;
}

int main(int argc, char **argv)
{
	int status;

	/* Under `ulimit -f`, swap should see a failed write, not lose its process. */
	signal(SIGXFSZ, SIG_IGN);
	status = dispatch(argc, argv);
	if (fflush(stdout) || ferror(stdout)) {
		fputs("kvpager: cannot write to standard output\n", stderr);
		return status ? status : KVP_EXIT_FAILURE;
	}
	return status;
}
