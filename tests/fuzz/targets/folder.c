/* folder.c - tenants and the names of their folders map one to one. No folder is looked at. */
#include "cli/folders.h"
#include "tests/fuzz/harness/fuzz.h"

#define DISK "disk/"

static void check_as_tenant(const char *tenant)
{
	struct kvp_folder folder, again;
	const char *name = folder.path + strlen(DISK);
	int err = kvp_folder_of(DISK, tenant, &folder);

	require_cause(err);
	require(!err == (strlen(tenant) <= KVP_MAX_TENANT_NAME_BYTES));
	if (err || !*tenant)
		return;
	require(strlen(name) <= NAME_MAX && !strchr(name, '/'));
	require(kvp_folder_parse(DISK, name, &again) && !strcmp(again.tenant, tenant));
}

static void check_as_name(const char *name)
{
	struct kvp_folder folder, again;

	if (!kvp_folder_parse(DISK, name, &folder))
		return;
	require(*folder.tenant && !strcmp(folder.path + strlen(DISK), name));
	require_ok(kvp_folder_of(DISK, folder.tenant, &again));
	require(!strcmp(again.path, folder.path));
}

static void run(struct input input)
{
	char *text = take_text(&input);

	check_as_tenant(text);
	check_as_name(text);
	free(text);
}

const struct target folder_target = {
	.name = "folder",
	.quick_runs = 5000,
	.max_bytes = 2 * NAME_MAX,
	.seeds = TEXTS("tenant-a_b.c", "tenant-%C3%A9%2F%25", "tenant-%61%2f%", "../\xc3\xa9 %"),
	.words = TEXTS("tenant-", "%00", "%2F", "%+1", "%FF%FF%FF%FF%FF%FF%FF%FF"),
	.run = run,
};
