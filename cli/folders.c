/* folders.c - name and find the tenants' folders. */
#include "cli/folders.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "blockstore/store/store.h"

#define PREFIX "tenant-"

int kvp_folder_of(const char *disk_dir, const char *tenant, struct kvp_folder *out)
{
	char name[3 * KVP_MAX_TENANT_NAME_BYTES + 1] = "";
	size_t len = 0, dir_len = strlen(disk_dir);

	if (strlen(tenant) > KVP_MAX_TENANT_NAME_BYTES)
		return kvp_fail(-ENAMETOOLONG, "a tenant's name has at most %d bytes",
				KVP_MAX_TENANT_NAME_BYTES);
	for (const unsigned char *at = (const unsigned char *)tenant; *at; at++) {
		if (*at < 0x80 && (isalnum(*at) || strchr("-_.", *at)))
			name[len++] = (char)*at;
		else
			len += snprintf(name + len, sizeof(name) - len, "%%%02X", *at);
	}
	snprintf(out->tenant, sizeof(out->tenant), "%s", tenant);
	if (snprintf(out->path, sizeof(out->path), "%s%s" PREFIX "%s", disk_dir,
		     dir_len && disk_dir[dir_len - 1] == '/' ? "" : "/", name) >= PATH_MAX)
		return kvp_fail(-ENAMETOOLONG, "the path \"%.200s...\" is too long", disk_dir);
	return 0;
}

bool kvp_folder_parse(const char *disk_dir, const char *name, struct kvp_folder *out)
{
	char tenant[NAME_MAX + 1] = "";
	size_t len = 0;

	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 || strlen(name) > NAME_MAX)
		return false;
	for (const char *at = name + strlen(PREFIX); *at; at++) {
		if (*at == '%' && at[1] && at[2]) {
			tenant[len++] = (char)strtoul((char[]){ at[1], at[2], '\0' }, NULL, 16);
			at += 2;
		} else {
			tenant[len++] = *at;
		}
	}
	return *tenant && !kvp_folder_of(disk_dir, tenant, out) &&
	       !strcmp(strrchr(out->path, '/') + 1, name);
}

/* One that may not be looked into counts, so that whoever opens it hears why. */
static bool has_store(const struct kvp_folder *folder)
{
	char path[PATH_MAX + sizeof("/" KVP_STORE_FILE)];
	struct stat info;

	snprintf(path, sizeof(path), "%s/" KVP_STORE_FILE, folder->path);
	return !lstat(path, &info) || errno == EACCES;
}

static int is_candidate(const struct dirent *entry)
{
	return !strncmp(entry->d_name, PREFIX, strlen(PREFIX));
}

int kvp_folders_list(const char *disk_dir, struct kvp_folder **out, size_t *nr_folders)
{
	struct dirent **entries = NULL;
	int nr_entries = scandir(disk_dir, &entries, is_candidate, alphasort), err = -errno;
	struct kvp_folder *folders;

	*out = NULL;
	*nr_folders = 0;
	if (nr_entries < 0 && (err == -ENOENT || err == -ENOTDIR))
		return 0;
	if (nr_entries < 0)
		return kvp_fail(err, "cannot list \"%.300s\": %s", disk_dir, kvp_strerror(err));
	folders = calloc(nr_entries + 1, sizeof(*folders));
	for (int i = 0; i < nr_entries; i++) {
		if (folders &&
		    kvp_folder_parse(disk_dir, entries[i]->d_name, &folders[*nr_folders]))
			*nr_folders += has_store(&folders[*nr_folders]);
		free(entries[i]);
	}
	free(entries);
	*out = folders;
	return folders ? 0 : kvp_fail(-ENOMEM, "the system refused memory for a list of folders");
}
