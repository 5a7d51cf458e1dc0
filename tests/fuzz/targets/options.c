/* options.c - a command line, a word on each line, sets values within their bounds or is refused.
 */
#include "cli/options.h"

#include <math.h>

#include "cli/exit.h"
#include "tests/fuzz/harness/fuzz.h"

#define MAX_WORDS 32

static void run(struct input input)
{
	static const char *const engines[] = { "auto", "threads", NULL };
	const char *path = NULL, *engine = engines[0];
	uint64_t size = 4096, seed = 1;
	double ratio = 1, seconds = 1;
	uint32_t count = 1;
	bool flag = false, wants_help = false, runs;
	int choice = 0, argc = 1, status;
	const struct kvp_option options[] = {
		{ .help = "All kinds" },
		{ "path", "PATH", "an operand", .string = &path, .operand = true },
		{ "flag", NULL, "a flag", .flag = &flag },
		{ "size", "SIZE", "a size", .size = &size, .min = 512 },
		{ "count", "N", "a count", .count = &count, .min = 1 },
		{ "seed", "N", "a number", .number = &seed },
		{ "ratio", "X", "a real", .real = &ratio, .min = 0.5, .max = 8 },
		{ "seconds", "TIME", "a time", .seconds = &seconds },
		{ "engine", "NAME", "a word", .string = &engine, .choices = engines },
		{ "choice", "NAME", "an index", .choice = &choice, .choices = engines },
	};
	const struct kvp_command command = { "fuzz", "Parse.", options, ARRAY_SIZE(options), NULL };
	char *text = take_text(&input), *rest = text, *argv[MAX_WORDS] = { "fuzz" };

	for (; rest && argc < MAX_WORDS; argc++) {
		const char *word = argv[argc] = strsep(&rest, "\n");
		const char *nearest = kvp_option_nearest(options, ARRAY_SIZE(options), word);

		require(strcmp(word, "sise") != 0 || !strcmp(nearest, "size"));
		wants_help |= !strcmp(word, "-h") || !strcmp(word, "--help");
	}
	runs = kvp_options_parse(&command, argc, argv, &status);
	require(!(runs && wants_help));
	require(status == (runs || wants_help ? KVP_EXIT_OK : KVP_EXIT_USAGE));
	require(size >= 512 && count >= 1 && ratio >= 0.5 && ratio <= 8 && (!path || *path));
	require(seconds >= 0 && seconds * 1e9 < ldexp(1, 63));
	require((engine == engines[0] || engine == engines[1]) && (choice == 0 || choice == 1));
	free(text);
}

const struct target options_target = {
	.name = "options",
	.quick_runs = 3000,
	.max_bytes = 512,
	.seeds =
		TEXTS("file\n--flag\n--size\n1.5G\n--count=4k\n--seed\n18446744073709551615",
		      "--path=a\n--ratio\n2.5e0\n--seconds=200ms\n--engine\nTHREADS\n--choice=auto",
		      "sise\n--help"),
	.words = TEXTS("\n--", "nan", "inf", "0x10", "1e308"),
	.run = run,
};
