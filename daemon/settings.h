/* settings.h - what the flags and the INI file say, checked, with the defaults filled in. */
#ifndef KVP_DAEMON_SETTINGS_H
#define KVP_DAEMON_SETTINGS_H

#include "cli/options.h"
#include "daemon/endpoint.h"
#include "daemon/secret.h"

#define KVP_MAX_TENANTS 256
#define KVP_MAX_TENANT_USERS 64
#define KVP_DEFAULT_TENANT "default"

enum kvp_resource {
	KVP_RESOURCE_RAM,
	KVP_RESOURCE_DISK,
	KVP_RESOURCE_CONNECTIONS,
	KVP_NR_RESOURCES
};

/* Who may use a tenant. */
struct kvp_access {
	struct kvp_secret password;
	bool admits_all; /* whoever can connect */
	uint32_t nr_uids;
	uid_t uids[KVP_MAX_TENANT_USERS];
};

struct kvp_tenant_settings {
	const char *name;
	int line; /* of its section; 0 if it has none */
	const char *password, *password_file;
	uint64_t ram_bytes, disk_bytes; /* 0: a share of the rest, as for the next */
	uint32_t max_connections;
	struct kvp_access access;
};

struct kvp_settings {
	const char *config_file;
	bool only_checks, prints_version, is_reload;

	/* As given: NULL or 0 where there is no default, or it depends on the others. */
	const char *socket, *resp, *metrics, *socket_mode, *socket_group;
	const char *password, *password_file, *metrics_password, *metrics_password_file;
	const char *disk_dir, *replacement, *io_engine, *remote_url;
	uint64_t ram_bytes, disk_bytes;
	uint32_t max_connections;
	double login_seconds, stall_seconds, remote_seconds;

	uint32_t nr_tenants; /* at least one, once they are checked */
	struct kvp_tenant_settings tenants[KVP_MAX_TENANTS];

	/* What checking makes of them. */
	struct kvp_address socket_address, resp_address, metrics_address;
	struct kvp_socket_access socket_access;
	struct kvp_secret metrics_secret;

	struct kvp_kept_text *texts;
};

#define KVP_MAX_SETTINGS 32

/* Writes the rows that both a flag and a key can set, and returns how many. */
size_t kvp_settings_options(struct kvp_settings *settings, struct kvp_option *options);

/*
 * Reads the flags, and the file that they name. *@out is NULL if they only ask for the help or
 * the version, or are wrong: that has been printed, and *@exit_status says which.
 */
int kvp_settings_load(int argc, char **argv, struct kvp_settings **out, int *exit_status);
/* The same in a running daemon, which reads only regular files. */
int kvp_settings_reload(int argc, char **argv, struct kvp_settings **out);
void kvp_settings_free(struct kvp_settings *settings);

/* A text that lives as long as @settings. NULL, with a message, for want of memory. */
__attribute__((format(printf, 2, 3))) char *kvp_settings_keep(struct kvp_settings *settings,
							      const char *format, ...);

/* Replaces a leading ~ or ~USER in *@path. */
int kvp_settings_expand_home(struct kvp_settings *settings, const char **path);

/* As kvp_secret_load(), but a reload refuses a @file that is not regular. */
int kvp_settings_load_secret(const struct kvp_settings *settings, const char *password,
			     const char *file, struct kvp_secret *out);

/* NULL if there is none. */
struct kvp_tenant_settings *kvp_settings_tenant(struct kvp_settings *settings, const char *name);

/* Parts of loading, in settings_file.c and settings_check.c. */
int kvp_settings_read_file(struct kvp_settings *settings, const char *path);
int kvp_settings_check(struct kvp_settings *settings);
int kvp_settings_check_exposure(const struct kvp_settings *settings);
int kvp_settings_parse_mode(const char *text, mode_t *mode);
int kvp_settings_parse_group(const char *text, gid_t *group);
int kvp_settings_parse_user(const char *text, uid_t *uid);

#endif
