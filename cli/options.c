/*
 * options.c - parse a subcommand's command line from a table.
 *
 * getopt_long() would take a prefix for a name and the next option for a value, and the values'
 * types, which are most of this file, also serve the daemon's INI file.
 */
#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "cli/exit.h"
#include "cli/text.h"
#include "pager/kvpager.h"

#define HELP_INDENT 26
#define HELP_WIDTH 80
#define MESSAGE_BYTES 1024
#define MAX_NAME_BYTES 64

/* Keeps any duration within 64 bits of nanoseconds, with room to add some. */
#define MAX_SECONDS 1e8

struct unit {
	const char *suffix;
	double factor;
};

static const struct unit no_units[] = { { "", 1 }, { NULL, 0 } };
static const struct unit count_units[] = {
	{ "", 1 }, { "k", KIB }, { "K", KIB }, { "M", MIB }, { NULL, 0 },
};
static const struct unit time_units[] = {
	{ "", 1 }, { "ms", 1e-3 }, { "s", 1 }, { "m", 60 }, { "h", 3600 }, { NULL, 0 },
};

int kvp_usage_error(const char *command, const char *format, ...)
{
	char message[MESSAGE_BYTES];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	kvp_complain(command, message);
	fprintf(stderr, "Try '%s%s --help'.\n", kvp_command_prefix(command), command);
	return KVP_EXIT_USAGE;
}

__attribute__((format(printf, 2, 3))) static void append(char text[MESSAGE_BYTES],
							 const char *format, ...)
{
	size_t len = strlen(text);
	va_list args;

	va_start(args, format);
	vsnprintf(text + len, MESSAGE_BYTES - len, format, args);
	va_end(args);
}

static void append_choices(char text[MESSAGE_BYTES], const char *const *choices)
{
	for (size_t i = 0; choices[i]; i++)
		append(text, "%s%s", i ? ", " : "", choices[i]);
}

static void append_default(char text[MESSAGE_BYTES], const struct kvp_option *option)
{
	if (option->size && *option->size)
		append(text, " (default %s)", kvp_size_format(*option->size).text);
	else if (option->count && *option->count)
		append(text, " (default %" PRIu32 ")", *option->count);
	else if (option->number && *option->number)
		append(text, " (default %" PRIu64 ")", *option->number);
	else if (option->real && *option->real != 0)
		append(text, " (default %g)", *option->real);
	else if (option->seconds && *option->seconds != 0)
		append(text, " (default %g s)", *option->seconds);
	else if (option->string && *option->string)
		append(text, " (default %s)", *option->string);
	else if (option->choice && option->choices)
		append(text, " (default %s)", option->choices[*option->choice]);
}

/* Continues a line that is @column wide, in the help's right-hand column. */
static void print_wrapped(const char *text, int column)
{
	while (*text) {
		int len = (int)strcspn(text, " ");

		if (column > HELP_INDENT && column + 1 + len > HELP_WIDTH) {
			putchar('\n');
			column = 0;
		}
		column += printf("%*s%.*s", column < HELP_INDENT ? HELP_INDENT - column : 1, "",
				 len, text);
		text += len;
		text += strspn(text, " ");
	}
	putchar('\n');
}

static const struct kvp_option *find_operand(const struct kvp_command *command)
{
	for (size_t i = 0; i < command->nr_options; i++)
		if (command->options[i].operand)
			return &command->options[i];
	return NULL;
}

static void print_help(const struct kvp_command *command)
{
	const struct kvp_option *operand = find_operand(command);

	printf("Usage: %s%s%s%s [OPTION]...\n%s\n", kvp_command_prefix(command->name),
	       command->name, operand ? " " : "", operand ? operand->placeholder : "",
	       command->summary);
	for (size_t i = 0; i < command->nr_options; i++) {
		const struct kvp_option *option = &command->options[i];
		char text[MESSAGE_BYTES] = "";

		if (!option->name) {
			printf("\n%s:\n", option->help);
			continue;
		}
		if (!i)
			putchar('\n');
		append(text, "%s", option->help);
		if (option->choices) {
			append(text, ": ");
			append_choices(text, option->choices);
		}
		append_default(text, option);
		print_wrapped(text, printf("  --%s %s", option->name,
					   option->placeholder ? option->placeholder : ""));
	}
	print_wrapped("show this text", printf("  --help"));
	if (command->print_notes)
		command->print_notes(stdout);
}

/* Plain decimals only: strtod() alone would also take "nan", "inf" and hexadecimal. */
static bool parse_decimal(const char *text, const struct unit *units, double *value)
{
	char *end;

	*value = strtod(text, &end);
	if (end == text || (size_t)(end - text) > strspn(text, "0123456789.eE+-"))
		return false;
	for (; units->suffix; units++) {
		if (!strcmp(end, units->suffix)) {
			*value *= units->factor;
			return isfinite(*value);
		}
	}
	return false;
}

static bool in_range(const struct kvp_option *option, double value, double type_max, char *why)
{
	double max = option->max != 0 ? option->max : type_max;

	if (value < option->min)
		append(why, "the least is %.15g", option->min);
	else if (value > max)
		append(why, "the most is %.15g", max);
	return !*why;
}

static void set_size(const struct kvp_option *option, const char *text, char *why)
{
	uint64_t bytes;

	if (kvp_size_parse(text, &bytes))
		append(why, "expected a size such as 4096, 64M or 1.5GiB");
	else if (in_range(option, (double)bytes, INFINITY, why))
		*option->size = bytes;
}

static void set_count(const struct kvp_option *option, const char *text, char *why)
{
	double value;

	if (!parse_decimal(text, count_units, &value) || value != floor(value))
		append(why, "expected a whole number");
	else if (in_range(option, value, UINT32_MAX, why))
		*option->count = (uint32_t)value;
}

static void set_number(const struct kvp_option *option, const char *text, char *why)
{
	uint64_t value;
	char *end;

	errno = 0;
	value = strtoull(text, &end, 10);
	if (!isdigit((unsigned char)*text) || *end || errno)
		append(why, "expected a whole number from 0 to %" PRIu64, UINT64_MAX);
	else if (in_range(option, (double)value, INFINITY, why))
		*option->number = value;
}

static void set_real(const struct kvp_option *option, const char *text, char *why)
{
	double value;

	if (!parse_decimal(text, no_units, &value))
		append(why, "expected a number");
	else if (in_range(option, value, INFINITY, why))
		*option->real = value;
}

static void set_seconds(const struct kvp_option *option, const char *text, char *why)
{
	double value;

	if (!parse_decimal(text, time_units, &value))
		append(why, "expected seconds, or a time such as 200ms, 5m or 2h");
	else if (in_range(option, value, MAX_SECONDS, why))
		*option->seconds = value;
}

static void set_word(const struct kvp_option *option, const char *text, char *why)
{
	if (!option->choices) {
		*option->string = text;
		return;
	}
	for (int i = 0; option->choices[i]; i++) {
		if (strcasecmp(text, option->choices[i]) != 0)
			continue;
		if (option->choice)
			*option->choice = i;
		else
			*option->string = option->choices[i];
		return;
	}
	append(why, "choose from ");
	append_choices(why, option->choices);
}

int kvp_option_set(const struct kvp_option *option, const char *text)
{
	char why[MESSAGE_BYTES] = "";

	if (option->size)
		set_size(option, text, why);
	else if (option->count)
		set_count(option, text, why);
	else if (option->number)
		set_number(option, text, why);
	else if (option->real)
		set_real(option, text, why);
	else if (option->seconds)
		set_seconds(option, text, why);
	else
		set_word(option, text, why);
	return *why ? kvp_fail(-EINVAL, "%s", why) : 0;
}

static int set_value(const struct kvp_command *command, const struct kvp_option *option,
		     const char *text)
{
	if (kvp_option_set(option, text))
		return kvp_usage_error(command->name, "--%s '%.200s': %s", option->name, text,
				       kvp_error_message());
	return 0;
}

static const struct kvp_option *find_option(const struct kvp_command *command, const char *name,
					    size_t len)
{
	for (size_t i = 0; i < command->nr_options; i++) {
		const struct kvp_option *option = &command->options[i];

		if (option->name && strlen(option->name) == len && !memcmp(option->name, name, len))
			return option;
	}
	return NULL;
}

/* Levenshtein's, between texts of less than MAX_NAME_BYTES. */
static size_t distance(const char *a, const char *b)
{
	size_t row[MAX_NAME_BYTES], len = strlen(b);

	for (size_t j = 0; j <= len; j++)
		row[j] = j;
	for (; *a; a++) {
		size_t diagonal = row[0]++;

		for (size_t j = 1; j <= len; j++) {
			size_t replacing = diagonal + (*a != b[j - 1]);

			diagonal = row[j];
			row[j] = kvp_min(replacing, kvp_min(row[j], row[j - 1]) + 1);
		}
	}
	return row[len];
}

const char *kvp_option_nearest(const struct kvp_option *options, size_t nr_options,
			       const char *word)
{
	const char *nearest = NULL;
	size_t least = SIZE_MAX;

	for (size_t i = 0; strlen(word) < MAX_NAME_BYTES && i < nr_options; i++) {
		const char *name = options[i].name;
		size_t edits = name ? distance(name, word) : SIZE_MAX;

		if (edits < least && (edits <= kvp_max(strlen(word) / 3, 2) || strstr(word, name) ||
				      strstr(name, word))) {
			nearest = name;
			least = edits;
		}
	}
	return nearest;
}

static int refuse_unknown(const struct kvp_command *command, const char *word, size_t len)
{
	char names[MESSAGE_BYTES] = "";

	for (size_t i = 0; i < command->nr_options; i++)
		if (command->options[i].name)
			append(names, " --%s", command->options[i].name);
	return kvp_usage_error(command->name, "unknown option '%.*s'; choose from%s",
			       (int)kvp_min(len, 200), word, names);
}

static bool is_option(const char *word)
{
	return word[0] == '-' && word[1] == '-';
}

/* Which of two was meant is not ours to guess. */
static int set_operand(const struct kvp_command *command, const char *word)
{
	const struct kvp_option *operand = find_operand(command);

	if (!operand || *operand->string)
		return kvp_usage_error(command->name, "unexpected argument '%s'", word);
	if (!*word)
		return kvp_usage_error(command->name, "%s is empty", operand->placeholder);
	return set_value(command, operand, word);
}

/* Parses the option at argv[*@at], and moves *@at past it and its value. */
static int parse_option(const struct kvp_command *command, int argc, char **argv, int *at)
{
	const char *word = argv[(*at)++];
	size_t len = strcspn(word, "=");
	const char *value = word[len] ? word + len + 1 : NULL;
	const struct kvp_option *option;

	if (word[0] != '-' || !word[1])
		return set_operand(command, word);
	option = is_option(word) ? find_option(command, word + 2, len - 2) : NULL;
	if (!option)
		return refuse_unknown(command, word, len);
	if (option->flag) {
		if (value)
			return kvp_usage_error(command->name, "--%s takes no value", option->name);
		*option->flag = true;
		return 0;
	}
	/* "--disk --json" has lost its value; it does not name a folder "--json". */
	if (!value && *at < argc && !is_option(argv[*at]))
		value = argv[(*at)++];
	if (!value || !*value)
		return kvp_usage_error(command->name, "--%s needs a value: --%s %s", option->name,
				       option->name, option->placeholder);
	return option->operand ? set_operand(command, value) : set_value(command, option, value);
}

bool kvp_options_parse(const struct kvp_command *command, int argc, char **argv, int *exit_status)
{
	*exit_status = KVP_EXIT_OK;
	/* First, while the variables still hold their defaults. */
	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) {
			print_help(command);
			return false;
		}
	}
	for (int at = 1; at < argc && !*exit_status;)
		*exit_status = parse_option(command, argc, argv, &at);
	return !*exit_status;
}
