/* common.c - arguments, complaints and output of the commands that work on a store. */
#include "tools/store/common.h"

#include <errno.h>

#include "base/error.h"
#include "cli/text.h"

struct kvp_option kvp_store_path_option(struct kvp_store_args *args)
{
	return (struct kvp_option){ "disk", "DIR",
				    "the store's folder, or its file; --disk may be left out",
				    .string = &args->path, .operand = true };
}

struct kvp_option kvp_store_json_option(struct kvp_store_args *args)
{
	return (struct kvp_option){ "json", NULL, "print one JSON object", .flag = &args->json };
}

bool kvp_store_args_parse(const struct kvp_command *command, const struct kvp_store_args *args,
			  int argc, char **argv, int *exit_status)
{
	if (!kvp_options_parse(command, argc, argv, exit_status))
		return false;
	if (!args->path)
		*exit_status = kvp_usage_error(command->name, "name the store's folder or file");
	return args->path;
}

int kvp_store_complain(const char *command, int err)
{
	static const int bad_input[] = { ENOENT, EEXIST, ENOTSUP,      EACCES, EPERM,
					 EROFS,	 ELOOP,	 ENAMETOOLONG, EINVAL };

	kvp_complain(command, kvp_error_message());
	for (size_t i = 0; i < ARRAY_SIZE(bad_input); i++)
		if (err == -bad_input[i])
			return KVP_EXIT_USAGE;
	return KVP_EXIT_FAILURE;
}

static struct kvp_hex_text hex(const void *data, size_t len_bytes)
{
	struct kvp_hex_text out = { "" };

	for (size_t i = 0; i < len_bytes; i++)
		snprintf(out.text + 2 * i, 3, "%02x", ((const uint8_t *)data)[i]);
	return out;
}

struct kvp_hex_text kvp_space_text(const struct kvp_space_id *id)
{
	return hex(id, sizeof(*id));
}

struct kvp_hex_text kvp_key_text(const struct kvp_key *key)
{
	return hex(key, sizeof(*key));
}

const char *kvp_plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

void kvp_print_store_name(const struct kvp_image *image)
{
	kvp_text_print(stdout, image->path);
	fputs(": ", stdout);
}

int kvp_print_store_report(const char *command, json_t *report)
{
	bool failed = !report || json_dumpf(report, stdout, JSON_INDENT(2)) || putchar('\n') == EOF;

	if (!report)
		kvp_complain(command, "out of memory for the report");
	json_decref(report);
	return failed ? KVP_EXIT_FAILURE : KVP_EXIT_OK;
}
