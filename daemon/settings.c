/* settings.c - the daemon's flags. */
#include "daemon/settings.h"

#include <errno.h>
#include <pwd.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "cli/exit.h"
#include "pager/kvpager.h"

struct kvp_kept_text {
	struct kvp_kept_text *next;
	size_t len_bytes;
	char text[];
};

static const char *const replacements[] = { "learned", "lru", NULL };
static const char *const io_engines[] = { "auto", "io_uring", "threads", NULL };

size_t kvp_settings_options(struct kvp_settings *settings, struct kvp_option *options)
{
	const struct kvp_option rows[] = {
		{ .help = "Cache" },
		{ "ram", "SIZE", "RAM for all tenants together (default a quarter of the memory)",
		  .size = &settings->ram_bytes, .min = 1 },
		{ "disk", "DIR", "folder for the tenants' stores (default none)",
		  .string = &settings->disk_dir },
		{ "disk-size", "SIZE",
		  "most that the stores take together (default: each keeps its size, and new ones "
		  "share half of the free space, up to 64 GiB)",
		  .size = &settings->disk_bytes, .min = 1 },
		{ "replacement", "NAME", "what is evicted first", .string = &settings->replacement,
		  .choices = replacements },
		{ "io-engine", "NAME", "for the disk", .string = &settings->io_engine,
		  .choices = io_engines },
		{ "remote", "URL", "Valkey or Redis, single or Cluster, as a shared tier",
		  .string = &settings->remote_url },
		{ "remote-timeout", "TIME", "after which the remote tier gives a miss",
		  .seconds = &settings->remote_seconds, .min = 0.001 },
		{ .help = "Sockets" },
		{ "socket", "PATH", "for the native protocol (default: where clients look for it)",
		  .string = &settings->socket },
		{ "resp", "ADDRESS", "also serve Redis clients, at a PATH or HOST:PORT",
		  .string = &settings->resp },
		{ "metrics", "ADDRESS", "serve /metrics and /health, at HOST:PORT or a PATH",
		  .string = &settings->metrics },
		{ "socket-mode", "MODE", "of unix sockets (default 600, or 660 with a group)",
		  .string = &settings->socket_mode },
		{ "socket-group", "GROUP", "of unix sockets", .string = &settings->socket_group },
		{ "password-file", "FILE", "has the password, where there are no tenant sections",
		  .string = &settings->password_file },
		{ "metrics-password-file", "FILE", "has the password for /metrics",
		  .string = &settings->metrics_password_file },
		{ "max-connections", "N", "of all tenants together (default 1024)",
		  .count = &settings->max_connections, .min = 1, .max = 1 << 20 },
		{ "login-timeout", "TIME", "for a connection to get a tenant",
		  .seconds = &settings->login_seconds, .min = 0.01 },
		{ "stall-timeout", "TIME", "for a client that holds buffers and moves no byte",
		  .seconds = &settings->stall_seconds, .min = 0.01 },
	};

	_Static_assert(ARRAY_SIZE(rows) + 4 <= KVP_MAX_SETTINGS, "the callers add rows");
	memcpy(options, rows, sizeof(rows));
	return ARRAY_SIZE(rows);
}

static void print_notes(FILE *out)
{
	fputs("\nThe INI file takes the same names as keys, and [tenant NAME] sections. Flags "
	      "win.\n"
	      "SIGHUP reads it again. SIGTERM flushes the stores and exits. See kvpagerd(8).\n",
	      out);
}

static bool parse_flags(struct kvp_settings *settings, int argc, char **argv, int *exit_status)
{
	struct kvp_option options[KVP_MAX_SETTINGS];
	size_t count = kvp_settings_options(settings, options);
	struct kvp_command command = {
		"kvpagerd", "Serve one machine's KV cache to the engines that run on it.", options,
		0, print_notes
	};

	options[count++] = (struct kvp_option){ .help = "General" };
	options[count++] = (struct kvp_option){ "config", "FILE", "an INI file of settings",
						.string = &settings->config_file };
	options[count++] =
		(struct kvp_option){ "check", NULL, "print what the settings come to, and exit",
				     .flag = &settings->only_checks };
	options[count++] = (struct kvp_option){ "version", NULL, "print the version, and exit",
						.flag = &settings->prints_version };
	command.nr_options = count;
	return kvp_options_parse(&command, argc, argv, exit_status);
}

char *kvp_settings_keep(struct kvp_settings *settings, const char *format, ...)
{
	struct kvp_kept_text *kept;
	size_t len_bytes;
	va_list args;

	va_start(args, format);
	len_bytes = (size_t)vsnprintf(NULL, 0, format, args) + 1;
	va_end(args);
	kept = malloc(sizeof(*kept) + len_bytes);
	if (!kept)
		return kvp_fail(NULL, "the system refused memory for the settings");
	va_start(args, format);
	vsnprintf(kept->text, len_bytes, format, args);
	va_end(args);
	kept->len_bytes = len_bytes;
	kept->next = settings->texts;
	settings->texts = kept;
	return kept->text;
}

int kvp_settings_expand_home(struct kvp_settings *settings, const char **path)
{
	const char *text = *path, *home = getenv("HOME");
	const struct passwd *entry;
	char user[256];
	size_t len;

	if (!text || *text != '~')
		return 0;
	len = strcspn(text, "/");
	snprintf(user, sizeof(user), "%.*s", (int)len - 1, text + 1);
	if (*user || !home || !*home) {
		entry = *user ? getpwnam(user) : getpwuid(geteuid());
		if (!entry)
			return kvp_fail(-EINVAL, "there is no home folder for ~%s", user);
		home = entry->pw_dir;
	}
	*path = kvp_settings_keep(settings, "%s%s", home, text + len);
	return *path ? 0 : -ENOMEM;
}

struct kvp_tenant_settings *kvp_settings_tenant(struct kvp_settings *settings, const char *name)
{
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		if (!strcmp(settings->tenants[i].name, name))
			return &settings->tenants[i];
	return NULL;
}

/* A pipe would now be empty, which means no passwords, or would never end. */
static int check_rereading(const struct kvp_settings *settings, const char *path)
{
	struct stat info;

	if (!settings->is_reload || !path || stat(path, &info) || S_ISREG(info.st_mode))
		return 0;
	return kvp_fail(-EINVAL, "%.300s is no regular file, so it is read only once", path);
}

int kvp_settings_load_secret(const struct kvp_settings *settings, const char *password,
			     const char *file, struct kvp_secret *out)
{
	int err = check_rereading(settings, file);

	return err ? err : kvp_secret_load(password, file, out);
}

/* The flags name the file, and win over it. */
static int add_file(struct kvp_settings *settings, int argc, char **argv, int *exit_status)
{
	int err = kvp_settings_expand_home(settings, &settings->config_file);

	if (!err)
		err = check_rereading(settings, settings->config_file);
	if (!err)
		err = kvp_settings_read_file(settings, settings->config_file);
	if (!err)
		parse_flags(settings, argc, argv, exit_status);
	return err;
}

static int load(int argc, char **argv, bool is_reload, struct kvp_settings **out, int *exit_status)
{
	struct kvp_settings *settings = calloc(1, sizeof(*settings));
	bool runs;
	int err = 0;

	*out = NULL;
	if (!settings)
		return kvp_fail(-ENOMEM, "the system refused memory for the settings");
	settings->is_reload = is_reload;
	settings->replacement = replacements[0];
	settings->io_engine = io_engines[0];
	settings->login_seconds = 5;
	settings->stall_seconds = 10;
	runs = parse_flags(settings, argc, argv, exit_status);
	if (runs && settings->prints_version) {
		printf("kvpagerd %s\n", kvp_version());
		runs = false;
	}
	if (runs && settings->config_file)
		err = add_file(settings, argc, argv, exit_status);
	if (runs && !err)
		err = kvp_settings_check(settings);
	if (runs && !err)
		*out = settings;
	else
		kvp_settings_free(settings);
	return err;
}

int kvp_settings_load(int argc, char **argv, struct kvp_settings **out, int *exit_status)
{
	return load(argc, argv, false, out, exit_status);
}

int kvp_settings_reload(int argc, char **argv, struct kvp_settings **out)
{
	return load(argc, argv, true, out, &(int){ 0 });
}

void kvp_settings_free(struct kvp_settings *settings)
{
	while (settings->texts) {
		struct kvp_kept_text *kept = settings->texts;

		settings->texts = kept->next;
		sodium_memzero(kept->text, kept->len_bytes);
		free(kept);
	}
	free(settings);
}
