/* common.c - arguments, complaints and output of the commands that work on a store. */
#include "tools/store/common.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/store/store.h"
#include "cli/folders.h"
#include "cli/text.h"

struct kvp_option kvp_store_path_option(struct kvp_store_args *args)
{
	return (struct kvp_option){
		"disk", "DIR",
		"the store's folder or file, or a daemon's folder; --disk may be left out",
		.string = &args->path, .operand = true
	};
}

struct kvp_option kvp_store_json_option(struct kvp_store_args *args)
{
	return (struct kvp_option){ "json", NULL, "print one JSON object", .flag = &args->json };
}

struct kvp_option kvp_store_tenant_option(struct kvp_store_args *args)
{
	return (struct kvp_option){ "tenant", "NAME", "only this one of a daemon's tenants",
				    .string = &args->tenant };
}

int kvp_store_report(const char *command, struct kvp_store_args *args, json_t *report)
{
	if (!args->gathered || !report)
		return kvp_print_store_report(command, report);
	json_object_set_new(report, "tenant", kvp_text_json(args->tenant));
	return json_array_append_new(args->gathered, report) ? KVP_EXIT_FAILURE : KVP_EXIT_OK;
}

static bool has_own_store(const char *dir)
{
	char path[PATH_MAX + sizeof("/" KVP_STORE_FILE)];

	snprintf(path, sizeof(path), "%s/" KVP_STORE_FILE, dir);
	return !access(path, F_OK);
}

bool kvp_store_has_several(const char *path)
{
	struct kvp_folder *folders;
	size_t nr_folders;
	int err = kvp_folders_list(path, &folders, &nr_folders);

	free(folders);
	return !err && nr_folders + has_own_store(path) > 1;
}

static json_int_t total_of(const json_t *reports, const char *key)
{
	json_int_t total = 0;

	for (size_t i = 0; i < json_array_size(reports); i++)
		total += json_integer_value(json_object_get(json_array_get(reports, i), key));
	return total;
}

static int print_gathered(const char *command, const struct kvp_store_args *args)
{
	return kvp_print_store_report(
		command, json_pack("{s:o, s:I, s:I, s:o}", "path", kvp_text_json(args->path),
				   "blocks", total_of(args->gathered, "blocks"), "bytes",
				   total_of(args->gathered, "bytes"), "stores", args->gathered));
}

int kvp_store_for_each(const char *command, struct kvp_store_args *args, kvp_store_fn *work,
		       void *context)
{
	struct kvp_folder *folders, one;
	uint64_t status = KVP_EXIT_OK;
	size_t nr_folders;

	if (args->tenant) {
		int err = kvp_folder_of(args->path, args->tenant, &one);

		return err ? kvp_store_complain(command, err) : work(args, one.path, context);
	}
	if (kvp_folders_list(args->path, &folders, &nr_folders) || !nr_folders) {
		free(folders);
		return work(args, args->path, context);
	}
	args->gathered = args->json ? json_array() : NULL;
	if (has_own_store(args->path))
		status = work(args, args->path, context);
	for (size_t i = 0; i < nr_folders; i++) {
		args->tenant = folders[i].tenant;
		status = kvp_max(status, work(args, folders[i].path, context));
	}
	args->tenant = NULL;
	free(folders);
	return (int)kvp_max(status, args->gathered ? print_gathered(command, args) : 0);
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
