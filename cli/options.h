/*
 * options.h - parse a subcommand's command line from a table.
 *
 * Options are spelled "--name value" or "--name=value"; the last one given wins.
 * A variable holds its default beforehand, and --help shows it unless it is zero.
 */
#ifndef KVP_CLI_OPTIONS_H
#define KVP_CLI_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/*
 * Exactly one of the variable pointers is set, and selects the type. A row with
 * no name is a heading in the help.
 *
 *	{ "ram", "SIZE", "RAM budget", .size = &ram_bytes, .min = 1 },
 */
struct kvp_option {
	const char *name; /* without the dashes */
	const char *placeholder; /* NULL for a flag */
	const char *help;

	bool *flag;
	uint64_t *size; /* "64M", "1.5GiB" */
	uint32_t *count; /* "4096", or "4k" for the same */
	uint64_t *number; /* any 64-bit decimal, as for a seed */
	double *real;
	double *seconds; /* "1.5", "200ms", "10s", "5m", "2h" */
	const char **string; /* points into argv; never empty */
	int *choice; /* an index into @choices */

	double min, max; /* inclusive bounds of a numeric value; max 0: the type's own */
	const char *const *choices; /* ends with NULL; optional for a string */
	bool operand; /* one string may also be given without its name, and then only once */
};

struct kvp_command {
	const char *name; /* "load", or "kvpagerd" */
	const char *summary;
	const struct kvp_option *options;
	size_t nr_options;
	void (*print_notes)(FILE *out); /* optional: ends the help */
};

/*
 * Parses argv[1] onward. Returns true if the command should run. Otherwise it has
 * printed the help or a complaint, and *@exit_status says which.
 */
bool kvp_options_parse(const struct kvp_command *command, int argc, char **argv, int *exit_status);

/* Sets an option that is no flag. The message says only what is wrong with @text. */
int kvp_option_set(const struct kvp_option *option, const char *text);

/* The name that @word may be a slip for, or NULL. */
const char *kvp_option_nearest(const struct kvp_option *options, size_t nr_options,
			       const char *word);

/* Prints "kvpager COMMAND: ..." on stderr, points to --help, and returns KVP_EXIT_USAGE. */
__attribute__((format(printf, 2, 3))) int kvp_usage_error(const char *command, const char *format,
							  ...);

#endif
