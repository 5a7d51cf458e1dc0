/* settings_check.c - resolve the settings, and refuse those that do not go together. */
#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/remote/remote.h"
#include "daemon/settings.h"
#include "daemon/shares.h"
#include "pager/client/client.h"

/* Puts @subject before this thread's message. */
static int about(const char *subject, int err)
{
	return err ? kvp_fail(err, "%s: %s", subject, kvp_error_message()) : 0;
}

static bool parse_digits(const char *text, const char *digits, uint64_t max, uint32_t *out)
{
	uint64_t value = strtoull(text, NULL, (int)strlen(digits));

	*out = (uint32_t)value;
	return *text && !text[strspn(text, digits)] && value <= max;
}

int kvp_settings_parse_mode(const char *text, mode_t *mode)
{
	if (!parse_digits(text, "01234567", 0777, mode) || (*mode & 0600) != 0600)
		return kvp_fail(-EINVAL, "expected an octal mode such as 600, 660 or 666");
	return 0;
}

int kvp_settings_parse_group(const char *text, gid_t *group)
{
	const struct group *entry;

	if (parse_digits(text, "0123456789", UINT32_MAX - 1, group))
		return 0;
	entry = getgrnam(text);
	if (!entry)
		return kvp_fail(-EINVAL, "there is no group \"%.100s\"", text);
	*group = entry->gr_gid;
	return 0;
}

int kvp_settings_parse_user(const char *text, uid_t *uid)
{
	const struct passwd *entry;

	if (parse_digits(text, "0123456789", UINT32_MAX - 1, uid))
		return 0;
	entry = getpwnam(text);
	if (!entry)
		return kvp_fail(-EINVAL, "there is no user \"%.100s\"", text);
	*uid = entry->pw_uid;
	return 0;
}

static int expand_homes(struct kvp_settings *settings)
{
	const char **paths[] = { &settings->socket,	   &settings->resp,
				 &settings->metrics,	   &settings->disk_dir,
				 &settings->password_file, &settings->metrics_password_file };
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(paths); i++)
		err = kvp_settings_expand_home(settings, paths[i]);
	return err;
}

static bool is_same_path(const struct kvp_address *a, const struct kvp_address *b)
{
	return kvp_address_is_unix(a) && kvp_address_is_unix(b) &&
	       !strcmp(a->local.sun_path, b->local.sun_path);
}

static int resolve_addresses(struct kvp_settings *settings)
{
	char path[PATH_MAX];
	int err = settings->socket ? 0 : kvp_default_socket(path);

	if (!err)
		err = about("socket",
			    kvp_address_of_path(settings->socket ? settings->socket : path,
						&settings->socket_address));
	if (!err && settings->resp)
		err = about("resp", kvp_address_parse(settings->resp, &settings->resp_address));
	if (!err && settings->metrics)
		err = about("metrics",
			    kvp_address_parse(settings->metrics, &settings->metrics_address));
	if (!err && (is_same_path(&settings->socket_address, &settings->resp_address) ||
		     is_same_path(&settings->socket_address, &settings->metrics_address) ||
		     is_same_path(&settings->resp_address, &settings->metrics_address)))
		err = kvp_fail(-EINVAL, "socket, resp and metrics each need a path of their own");
	return err;
}

static int resolve_socket_access(struct kvp_settings *settings)
{
	struct kvp_socket_access *access = &settings->socket_access;
	int err = 0;

	*access = (struct kvp_socket_access){ settings->socket_group ? 0660 : 0600, KVP_NO_GROUP };
	if (settings->socket_mode)
		err = about("socket-mode",
			    kvp_settings_parse_mode(settings->socket_mode, &access->mode));
	if (!err && settings->socket_group)
		err = about("socket-group",
			    kvp_settings_parse_group(settings->socket_group, &access->group));
	return err;
}

static int add_default_tenant(struct kvp_settings *settings)
{
	struct kvp_tenant_settings *tenant = &settings->tenants[settings->nr_tenants++];

	tenant->name = KVP_DEFAULT_TENANT;
	tenant->access = (struct kvp_access){
		.admits_all = !settings->password && !settings->password_file,
		.nr_uids = 2,
		.uids = { geteuid(), 0 },
	};
	return kvp_settings_load_secret(settings, settings->password, settings->password_file,
					&tenant->access.password);
}

static int resolve_tenants(struct kvp_settings *settings)
{
	if (!settings->nr_tenants)
		return add_default_tenant(settings);
	if (settings->password || settings->password_file)
		return kvp_fail(
			-EINVAL,
			"%.200s, line %d: with tenant sections there is no password for the whole "
			"daemon; move it to [tenant " KVP_DEFAULT_TENANT "]",
			settings->config_file, settings->tenants[0].line);
	return 0;
}

int kvp_settings_check_exposure(const struct kvp_settings *settings)
{
	bool has_password = false;

	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		has_password |= settings->tenants[i].access.password.is_set;
	if (kvp_address_is_public(&settings->resp_address) && !has_password)
		return kvp_fail(-EINVAL,
				"resp: %s is not a loopback address, so it needs a password; give "
				"--password-file, or tenants with passwords",
				kvp_address_format(&settings->resp_address).text);
	if (kvp_address_is_public(&settings->metrics_address) && !settings->metrics_secret.is_set)
		return kvp_fail(-EINVAL,
				"metrics: %s is not a loopback address, so it needs a password; "
				"give --metrics-password-file",
				kvp_address_format(&settings->metrics_address).text);
	return 0;
}

static int check_quotas(const struct kvp_settings *settings)
{
	uint64_t shares[KVP_MAX_TENANTS];
	int err = 0;

	for (int resource = 0; !err && resource < KVP_NR_RESOURCES; resource++)
		err = kvp_shares_plan(settings, resource, shares);
	return err;
}

int kvp_settings_check(struct kvp_settings *settings)
{
	int err = expand_homes(settings);

	if (!err)
		err = resolve_addresses(settings);
	if (!err)
		err = resolve_socket_access(settings);
	if (!err)
		err = resolve_tenants(settings);
	if (!err)
		err = kvp_settings_load_secret(settings, settings->metrics_password,
					       settings->metrics_password_file,
					       &settings->metrics_secret);
	if (!err)
		err = kvp_settings_check_exposure(settings);
	if (!err && settings->remote_url)
		err = about("remote", kvp_remote_check_url(settings->remote_url));
	return err ? err : check_quotas(settings);
}
