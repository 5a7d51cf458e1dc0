/* settings_file.c - what the sections and keys of the INI file mean. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "blockstore/store/store.h"
#include "cli/folders.h"
#include "cli/text.h"
#include "cli/text_file.h"
#include "daemon/ini.h"
#include "daemon/settings.h"
#include "daemon/tenant.h"

struct keys {
	struct kvp_option options[KVP_MAX_SETTINGS];
	int lines[KVP_MAX_SETTINGS]; /* where each was set */
	size_t count;
};

struct file {
	struct kvp_settings *settings;
	const char *path;
	struct kvp_tenant_settings *tenant; /* whose section this is, or NULL */
	struct keys daemon_keys, tenant_keys;
	const char *users;
};

static void list_daemon_keys(struct file *file)
{
	struct kvp_settings *settings = file->settings;
	struct keys *keys = &file->daemon_keys;

	/* These two are no flags, since every user can see a command line. */
	keys->count = kvp_settings_options(settings, keys->options);
	keys->options[keys->count++] =
		(struct kvp_option){ "password", "TEXT", .string = &settings->password };
	keys->options[keys->count++] = (struct kvp_option){ "metrics-password", "TEXT",
							    .string = &settings->metrics_password };
}

static void list_tenant_keys(struct file *file, struct kvp_tenant_settings *tenant)
{
	const struct kvp_option rows[] = {
		{ "users", "LIST", .string = &file->users },
		{ "password", "TEXT", .string = &tenant->password },
		{ "password-file", "FILE", .string = &tenant->password_file },
		{ "ram", "SIZE", .size = &tenant->ram_bytes, .min = 1 },
		{ "disk-size", "SIZE", .size = &tenant->disk_bytes, .min = 1 },
		{ "max-connections", "N", .count = &tenant->max_connections, .min = 1,
		  .max = 1 << 20 },
	};

	file->tenant_keys = (struct keys){ .count = ARRAY_SIZE(rows) };
	memcpy(file->tenant_keys.options, rows, sizeof(rows));
}

static const struct kvp_option *find_key(const struct keys *keys, const char *name)
{
	for (size_t i = 0; i < keys->count; i++)
		if (keys->options[i].name && !strcmp(keys->options[i].name, name))
			return &keys->options[i];
	return NULL;
}

static int check_tenant_name(const struct kvp_settings *settings, const char *name)
{
	if (!*name)
		return kvp_fail(-EINVAL, "a tenant needs a name: [tenant NAME]");
	if (strlen(name) > KVP_MAX_TENANT_NAME_BYTES)
		return kvp_fail(-EINVAL, "a tenant's name has at most %d bytes",
				KVP_MAX_TENANT_NAME_BYTES);
	if (!kvp_text_is_utf8(name))
		return kvp_fail(-EINVAL, "the name \"%s\" is not UTF-8; save the file as that",
				name);
	if (settings->nr_tenants == KVP_MAX_TENANTS)
		return kvp_fail(-EINVAL, "there may be at most %d tenants", KVP_MAX_TENANTS);
	/* Some file systems would give both one folder. */
	for (uint32_t i = 0; i < settings->nr_tenants; i++)
		if (!strcasecmp(settings->tenants[i].name, name))
			return kvp_fail(-EINVAL, "tenant \"%s\" already has a section, on line %d",
					settings->tenants[i].name, settings->tenants[i].line);
	return 0;
}

static int begin_tenant(struct file *file, char *name, int line)
{
	struct kvp_settings *settings = file->settings;
	size_t len = strlen(name);
	int err;

	if (len >= 2 && strchr("\"'", *name) && name[len - 1] == *name) {
		name[len - 1] = '\0';
		name++;
	}
	err = check_tenant_name(settings, name);
	if (err)
		return err;
	name = kvp_settings_keep(settings, "%s", name);
	if (!name)
		return -ENOMEM;
	file->tenant = &settings->tenants[settings->nr_tenants++];
	file->tenant->name = name;
	file->tenant->line = line;
	list_tenant_keys(file, file->tenant);
	return 0;
}

static int begin_section(struct file *file, char *heading, int line)
{
	const size_t len = strlen("tenant");

	if (!strncasecmp(heading, "tenant", len) && strchr(" \t:.", heading[len]))
		return begin_tenant(file, kvp_ini_trim(heading + len + !!heading[len]), line);
	file->tenant = NULL;
	if (!strcasecmp(heading, "kvpagerd") || !strcasecmp(heading, "daemon"))
		return 0;
	return kvp_fail(-EINVAL, "unknown section [%.100s]; expected [kvpagerd] or [tenant NAME]",
			heading);
}

static int refuse_key(const struct file *file, const struct keys *keys, const char *key)
{
	const char *near = kvp_option_nearest(keys->options, keys->count, key);

	if (file->tenant && find_key(&file->daemon_keys, key))
		return kvp_fail(-EINVAL,
				"%s is not a tenant's setting; move it above the first "
				"[tenant] section",
				key);
	if (!file->tenant && (!strcmp(key, "users") || !strcmp(key, "user")))
		return kvp_fail(-EINVAL, "%s belongs in a [tenant NAME] section", key);
	if (near)
		return kvp_fail(-EINVAL, "unknown key \"%.60s\"; did you mean %s?", key, near);
	return kvp_fail(-EINVAL, "unknown key \"%.60s\"; kvpagerd(8) lists the keys", key);
}

static int add_user(struct file *file, const char *user)
{
	struct kvp_access *access = &file->tenant->access;
	uid_t uid;
	int err = kvp_settings_parse_user(user, &uid);

	for (struct kvp_tenant_settings *at = file->settings->tenants; !err && at < file->tenant;
	     at++)
		for (uint32_t i = 0; i < at->access.nr_uids; i++)
			if (at->access.uids[i] == uid)
				err = kvp_fail(-EINVAL, "%.100s is already a user of tenant \"%s\"",
					       user, at->name);
	if (!err && access->nr_uids == KVP_MAX_TENANT_USERS)
		err = kvp_fail(-EINVAL, "a tenant has at most %d users", KVP_MAX_TENANT_USERS);
	if (!err)
		access->uids[access->nr_uids++] = uid;
	return err;
}

static int add_users(struct file *file, char *list)
{
	int err = 0;

	for (char *user; !err && (user = strtok_r(list, ", \t\"'", &list));)
		err = add_user(file, kvp_ini_trim(user));
	return err;
}

/* A password alone chooses the tenant, so no two may have the same. */
static int set_tenant_password(struct file *file)
{
	struct kvp_tenant_settings *tenant = file->tenant;
	int err = kvp_settings_load_secret(file->settings, tenant->password, tenant->password_file,
					   &tenant->access.password);

	for (struct kvp_tenant_settings *at = file->settings->tenants; !err && at < tenant; at++)
		if (kvp_secret_matches(&at->access.password, &tenant->access.password))
			err = kvp_fail(-EINVAL, "tenant \"%s\" has the same password", at->name);
	return err;
}

static bool is_path(const struct kvp_option *option, const char *value)
{
	if (!strcmp(option->placeholder, "ADDRESS"))
		return kvp_address_is_path(value);
	return !strcmp(option->placeholder, "PATH") || !strcmp(option->placeholder, "DIR") ||
	       !strcmp(option->placeholder, "FILE");
}

/* A relative path starts at the file's folder, so that it means the same from anywhere. */
static int keep_value(struct file *file, const struct kvp_option *option, const char **value)
{
	const char *slash = strrchr(file->path, '/');
	bool path = is_path(option, *value);
	int len = path && slash && **value != '/' ? (int)(slash + 1 - file->path) : 0;

	if (path && **value == '~')
		return kvp_settings_expand_home(file->settings, value);
	*value = kvp_settings_keep(file->settings, "%.*s%s", len, file->path, *value);
	return *value ? 0 : -ENOMEM;
}

/* Of what the whole settings' check would find too, but without a line. */
static int check_value(struct file *file, const struct kvp_option *option, const char *value)
{
	const char *key = option->name;
	struct kvp_address address;

	if (option->size) {
		uint64_t least =
			strcmp(key, "ram") ? KVP_STORE_MIN_BYTES : KVP_TENANT_MIN_RAM_BYTES;

		if (*option->size < least)
			return kvp_fail(-EINVAL, "the least is %s", kvp_size_format(least).text);
	}
	if (!strcmp(key, "socket"))
		return kvp_address_of_path(value, &address);
	if (!strcmp(option->placeholder, "ADDRESS"))
		return kvp_address_parse(value, &address);
	if (!strcmp(key, "socket-mode"))
		return kvp_settings_parse_mode(value, &(mode_t){ 0 });
	if (!strcmp(key, "socket-group"))
		return kvp_settings_parse_group(value, &(gid_t){ 0 });
	if (!strcmp(key, "remote"))
		return kvp_remote_check_url(value);
	return file->tenant && strstr(key, "password") ? set_tenant_password(file) : 0;
}

static int set_value(struct file *file, const struct kvp_option *option, const char *text)
{
	bool is_secret =
		!strcmp(option->placeholder, "TEXT") || !strcmp(option->placeholder, "URL");
	const char *value = text;
	int err = keep_value(file, option, &value);

	if (!err)
		err = kvp_option_set(option, value);
	if (!err)
		err = check_value(file, option, value);
	if (!err)
		return 0;
	return kvp_fail(err, "%s%s%.60s: %s", option->name, is_secret ? "" : " = ",
			is_secret ? "" : text, kvp_error_message());
}

/* The line that has set @option already, or its twin: a password and its file. 0: none. */
static int rival_line(const struct keys *keys, const struct kvp_option *option)
{
	const char *stem = strstr(option->name, "password");
	size_t len = stem ? stem - option->name + strlen("password") : strlen(option->name) + 1;

	for (size_t i = 0; i < keys->count; i++)
		if (keys->lines[i] && !strncmp(keys->options[i].name, option->name, len))
			return keys->lines[i];
	return 0;
}

static const char *usual_spelling(const struct file *file, const struct kvp_ini_entry *entry)
{
	uint64_t bytes;

	if (file->tenant && !strcmp(entry->key, "user"))
		return "users";
	if (file->tenant && !strcmp(entry->key, "disk") && !kvp_size_parse(entry->value, &bytes))
		return "disk-size";
	return entry->key + strspn(entry->key, "-");
}

static int set_key(struct file *file, struct kvp_ini_entry *entry)
{
	struct keys *keys = file->tenant ? &file->tenant_keys : &file->daemon_keys;
	const char *key = usual_spelling(file, entry);
	const struct kvp_option *option = find_key(keys, key);

	if (!option)
		return refuse_key(file, keys, key);
	if (entry->may_be_cut && !strcmp(option->placeholder, "TEXT"))
		return kvp_fail(-EINVAL, "is what follows the ; or # a comment, or part of the "
					 "password? Put the password in quotes");
	if (!*entry->value)
		return kvp_fail(-EINVAL, "%s has no value; give one, or remove the line", key);
	if (file->tenant && option->string == &file->users)
		return add_users(file, entry->value);
	if (rival_line(keys, option))
		return kvp_fail(-EINVAL, "%s was already set on line %d",
				strstr(key, "password") ? "the password" : key,
				rival_line(keys, option));
	keys->lines[option - keys->options] = entry->line;
	return set_value(file, option, entry->value);
}

static int visit(void *file, struct kvp_ini_entry *entry)
{
	return entry->key ? set_key(file, entry) : begin_section(file, entry->value, entry->line);
}

static int check_tenants(const struct kvp_settings *settings, int *line)
{
	for (uint32_t i = 0; i < settings->nr_tenants; i++) {
		const struct kvp_tenant_settings *tenant = &settings->tenants[i];

		*line = tenant->line;
		if (!tenant->access.nr_uids && !tenant->access.password.is_set)
			return kvp_fail(-EINVAL,
					"nobody could use tenant \"%s\"; give it users or a "
					"password",
					tenant->name);
	}
	return 0;
}

int kvp_settings_read_file(struct kvp_settings *settings, const char *path)
{
	struct file file = { .settings = settings, .path = path };
	char *text;
	int line, err = kvp_text_file_read(path, &text);

	if (err)
		return err;
	list_daemon_keys(&file);
	err = kvp_ini_parse(text, visit, &file, &line);
	explicit_bzero(text, strlen(text));
	free(text);
	if (!err)
		err = check_tenants(settings, &line);
	if (!err)
		return 0;
	return kvp_fail(err, "%.200s, line %d: %s", path, line, kvp_error_message());
}
