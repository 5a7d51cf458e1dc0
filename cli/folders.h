/* folders.h - the tenants' folders under a daemon's disk folder, as both programs know them. */
#ifndef KVP_CLI_FOLDERS_H
#define KVP_CLI_FOLDERS_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define KVP_MAX_TENANT_NAME_BYTES 64

struct kvp_folder {
	char tenant[KVP_MAX_TENANT_NAME_BYTES + 1];
	char path[PATH_MAX];
};

/* DISK/tenant-NAME, with %XX for each byte but letters, digits, '-', '_' and '.'. */
int kvp_folder_of(const char *disk_dir, const char *tenant, struct kvp_folder *out);

/* Its inverse. Only that spelling of a @name counts, so no two folders are one tenant's. */
bool kvp_folder_parse(const char *disk_dir, const char *name, struct kvp_folder *out);

/* Those that have a store, by name; none if @disk_dir is no folder. The caller frees *@out. */
int kvp_folders_list(const char *disk_dir, struct kvp_folder **out, size_t *nr_folders);

#endif
