/* common.h - what the commands that work on a store share. */
#ifndef KVP_TOOLS_STORE_COMMON_H
#define KVP_TOOLS_STORE_COMMON_H

#include <jansson.h>

#include "blockstore/inspect/survey.h"
#include "cli/options.h"
#include "tools/commands.h"

struct kvp_store_args {
	const char *path, *tenant;
	bool json;
	json_t *gathered; /* takes the reports on a daemon's stores, which are printed as one */
};

/* The first and the last row of such a command's options. */
struct kvp_option kvp_store_path_option(struct kvp_store_args *args);
struct kvp_option kvp_store_json_option(struct kvp_store_args *args);

struct kvp_option kvp_store_tenant_option(struct kvp_store_args *args);

/* Works on the store at @path, and returns an exit status. */
typedef int kvp_store_fn(struct kvp_store_args *args, const char *path, void *context);

/* Runs @work on the store, or on each in a daemon's folder. Returns the worst exit status. */
int kvp_store_for_each(const char *command, struct kvp_store_args *args, kvp_store_fn *work,
		       void *context);

/* Whether that would be more than one store, without --tenant. */
bool kvp_store_has_several(const char *path);

/* kvp_print_store_report() for one store of those. */
int kvp_store_report(const char *command, struct kvp_store_args *args, json_t *report);

/* As kvp_options_parse(), and requires the store's name. */
bool kvp_store_args_parse(const struct kvp_command *command, const struct kvp_store_args *args,
			  int argc, char **argv, int *exit_status);

/* Prints this thread's error message, and returns the exit status for @err. */
int kvp_store_complain(const char *command, int err);

struct kvp_hex_text {
	char text[2 * sizeof(struct kvp_key) + 1];
};

/* As kvp_namespace_id() spells it. */
struct kvp_hex_text kvp_space_text(const struct kvp_space_id *id);
struct kvp_hex_text kvp_key_text(const struct kvp_key *key);

/* "s" or "". */
const char *kvp_plural(uint64_t count);

/* Prints "PATH: " on stdout. */
void kvp_print_store_name(const struct kvp_image *image);

/* Prints and releases @report, which may be NULL after a failure. Returns an exit status. */
int kvp_print_store_report(const char *command, json_t *report);

#endif
