/* plan.c - fit the settings to this machine. */
#include "daemon/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/inspect/image.h"
#include "blockstore/store/store.h"
#include "cli/folders.h"
#include "cli/text.h"
#include "daemon/log.h"
#include "daemon/shares.h"

#define DEFAULT_MAX_DISK_BYTES (64 * GIB)
#define MIN_LOBBY_SIZE 16
/* For sockets, threads and scrapers; for a tenant's store and RESP loop; for its remote tier. */
#define BASE_DESCRIPTORS 128
#define TENANT_DESCRIPTORS 14
#define REMOTE_DESCRIPTORS 64
/* Its socket, its shared memory, and a place in the lobby. */
#define CONNECTION_DESCRIPTORS 3

struct footprint {
	uint64_t size_bytes, file_bytes;
};

/* Zeros if there is no store. One that cannot be read is for its pager to complain of. */
static struct footprint footprint_of(const char *folder)
{
	struct footprint footprint = { 0 };
	struct kvp_image image;

	if (kvp_image_open(folder, KVP_IMAGE_PEEK, &image))
		return footprint;
	footprint = (struct footprint){ image.root.size_bytes, image.file_bytes };
	kvp_image_close(&image);
	return footprint;
}

/* @disk_dir need not exist yet. */
static uint64_t default_disk_bytes(const char *disk_dir)
{
	char path[PATH_MAX], *at = path;
	struct statvfs space;

	snprintf(path, sizeof(path), "%s", disk_dir);
	while (statvfs(at, &space)) {
		if (!strcmp(at, ".") || !strcmp(at, "/"))
			return DEFAULT_MAX_DISK_BYTES;
		at = dirname(at);
	}
	if (!space.f_blocks)
		return DEFAULT_MAX_DISK_BYTES;
	return kvp_min((uint64_t)space.f_bavail * space.f_frsize / 2, DEFAULT_MAX_DISK_BYTES);
}

static int size_store(const struct kvp_settings *settings, const char *name, uint64_t *size_bytes)
{
	struct footprint now;
	struct kvp_folder folder;
	int err = kvp_folder_of(settings->disk_dir, name, &folder);

	if (err)
		return err;
	now = footprint_of(folder.path);
	if (!*size_bytes)
		*size_bytes = now.size_bytes;
	if (!*size_bytes)
		*size_bytes = kvp_max(default_disk_bytes(settings->disk_dir) / settings->nr_tenants,
				      KVP_STORE_MIN_BYTES);
	if (now.file_bytes > *size_bytes)
		kvp_log("warning: the store of tenant \"%s\" takes %s and shrinks to %s, which "
			"evicts what does not fit",
			name, kvp_size_format(now.file_bytes).text,
			kvp_size_format(*size_bytes).text);
	return 0;
}

static bool has_tenant(const struct kvp_settings *settings, const char *name)
{
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		if (!strcmp(settings->tenants[i].name, name))
			return true;
	return false;
}

static void report_unused_stores(const struct kvp_settings *settings)
{
	uint64_t embedded_bytes = footprint_of(settings->disk_dir).file_bytes;
	struct kvp_folder *folders;
	size_t nr_folders;

	if (embedded_bytes)
		kvp_log("warning: %s/" KVP_STORE_FILE
			" (%s) is no tenant's, and is neither used nor "
			"counted; move it into a tenant's folder to serve it",
			settings->disk_dir, kvp_size_format(embedded_bytes).text);
	if (kvp_folders_list(settings->disk_dir, &folders, &nr_folders))
		kvp_log("warning: %s", kvp_error_message());
	for (size_t i = 0; i < nr_folders; i++)
		if (!has_tenant(settings, folders[i].tenant))
			kvp_log("warning: %s (%s) is kept, but neither used nor counted; add "
				"[tenant %s] to serve it, or remove it",
				folders[i].path,
				kvp_size_format(footprint_of(folders[i].path).file_bytes).text,
				folders[i].tenant);
	free(folders);
}

static int plan_disk(const struct kvp_settings *settings, uint64_t *shares)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < settings->nr_tenants; i++)
		err = size_store(settings, settings->tenants[i].name, &shares[i]);
	if (!err)
		report_unused_stores(settings);
	return err;
}

static uint64_t raise_descriptor_limit(void)
{
	struct rlimit limit = { 1024, 1024 };

	if (!getrlimit(RLIMIT_NOFILE, &limit) &&
	    !setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max }))
		return limit.rlim_max;
	return limit.rlim_cur;
}

static int plan_connections(const struct kvp_settings *settings, struct kvp_plan *plan)
{
	uint64_t *seats = plan->shares[KVP_RESOURCE_CONNECTIONS], nr_wanted = 0;
	uint64_t each = TENANT_DESCRIPTORS + (settings->remote_url ? REMOTE_DESCRIPTORS : 0);
	uint64_t reserved = BASE_DESCRIPTORS + settings->nr_tenants * each;
	uint64_t limit = raise_descriptor_limit();
	uint64_t nr_fitting = kvp_excess(limit, reserved) / CONNECTION_DESCRIPTORS;

	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		nr_wanted += seats[i];
	plan->lobby_size = kvp_max(kvp_min(nr_wanted, nr_fitting), MIN_LOBBY_SIZE);
	if (nr_wanted <= nr_fitting)
		return 0;
	if (nr_fitting < settings->nr_tenants)
		return kvp_fail(-EMFILE,
				"the limit of %" PRIu64
				" open files leaves no room for connections; "
				"raise it to %" PRIu64 " (ulimit -n)",
				limit, reserved + nr_wanted * CONNECTION_DESCRIPTORS);
	kvp_log("warning: the limit of %" PRIu64 " open files allows %" PRIu64
		" connections, not %" PRIu64 "; raise it to %" PRIu64 " (ulimit -n)",
		limit, nr_fitting, nr_wanted, reserved + nr_wanted * CONNECTION_DESCRIPTORS);
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		seats[i] = kvp_max(seats[i] * nr_fitting / kvp_max(nr_wanted, 1), 1);
	return 0;
}

static void report_access(const struct kvp_settings *settings)
{
	bool has_password = settings->password || settings->metrics_password;
	struct stat info;

	for (uint32_t i = 0; i < settings->nr_tenants; i++) {
		const struct kvp_tenant_settings *tenant = &settings->tenants[i];
		bool has_others = false;

		has_password |= tenant->password != NULL;
		for (uint32_t j = 0; j < tenant->access.nr_uids; j++)
			has_others |= tenant->access.uids[j] && tenant->access.uids[j] != geteuid();
		if (has_others && !(settings->socket_access.mode & 0022))
			kvp_log("warning: tenant \"%s\" has users who cannot open the sockets; set "
				"socket-mode or socket-group",
				tenant->name);
	}
	if (has_password && !stat(settings->config_file, &info) && info.st_mode & S_IROTH)
		kvp_log("warning: %s has passwords, and every user may read it",
			settings->config_file);
}

int kvp_plan_make(const struct kvp_settings *settings, struct kvp_plan *plan)
{
	int err = 0;

	for (int resource = 0; !err && resource < KVP_NR_RESOURCES; resource++)
		err = kvp_shares_plan(settings, resource, plan->shares[resource]);
	if (!err)
		err = plan_connections(settings, plan);
	if (!err && settings->disk_dir)
		err = plan_disk(settings, plan->shares[KVP_RESOURCE_DISK]);
	if (!err)
		report_access(settings);
	return err;
}

static void print_text(FILE *out, const char *key, const char *text)
{
	if (!text || !*text)
		return;
	fprintf(out, "%s = ", key);
	kvp_text_print(out, text);
	fputc('\n', out);
}

static void print_tenant(const struct kvp_tenant_settings *tenant, const struct kvp_plan *plan,
			 uint32_t index, FILE *out)
{
	uint64_t disk_bytes = plan->shares[KVP_RESOURCE_DISK][index];
	const struct kvp_access *access = &tenant->access;

	fputs("\n[tenant ", out);
	kvp_text_print(out, tenant->name);
	fputs(access->admits_all ? "]\n; for whoever can connect\n" : "]\n", out);
	for (uint32_t i = 0; !access->admits_all && i < access->nr_uids; i++)
		fprintf(out, "%s%u%s", i ? "" : "users = ", access->uids[i],
			i + 1 < access->nr_uids ? ", " : "\n");
	if (access->password.is_set)
		fputs("; with a password\n", out);
	print_text(out, "ram", kvp_size_format(plan->shares[KVP_RESOURCE_RAM][index]).text);
	print_text(out, "disk-size", disk_bytes ? kvp_size_format(disk_bytes).text : NULL);
	fprintf(out, "max-connections = %" PRIu64 "\n",
		plan->shares[KVP_RESOURCE_CONNECTIONS][index]);
}

void kvp_plan_print(const struct kvp_settings *settings, const struct kvp_plan *plan, FILE *out)
{
	print_text(out, "socket", kvp_address_format(&settings->socket_address).text);
	print_text(out, "resp", kvp_address_format(&settings->resp_address).text);
	print_text(out, "metrics", kvp_address_format(&settings->metrics_address).text);
	fprintf(out, "socket-mode = %o\n", settings->socket_access.mode);
	print_text(out, "socket-group", settings->socket_group);
	print_text(out, "disk", settings->disk_dir);
	print_text(out, "replacement", settings->replacement);
	print_text(out, "io-engine", settings->io_engine);
	fprintf(out, "login-timeout = %gs\nstall-timeout = %gs\n", settings->login_seconds,
		settings->stall_seconds);
	if (settings->remote_seconds != 0)
		fprintf(out, "remote-timeout = %gs\n", settings->remote_seconds);
	if (settings->remote_url)
		fputs("; with a remote tier\n", out);
	if (settings->metrics_secret.is_set)
		fputs("; with a password for the metrics\n", out);
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		print_tenant(&settings->tenants[i], plan, i, out);
}
