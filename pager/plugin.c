/* plugin.c - find and load a device's plug-in. */
#include "pager/plugin.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "pager/kvpager.h"

#define FILE_NAME "libkvpager-cuda.so"
#define PATH_VARIABLE "KVPAGER_CUDA_PLUGIN"
#define MAX_DEVICE_DIGITS 4

static int parse_name(const char *name, uint32_t *device)
{
	const char *number = strncmp(name, "cuda:", 5) == 0 ? name + 5 : "";
	size_t nr_digits = strspn(number, "0123456789");

	if (strcmp(name, "cuda") != 0 &&
	    (!nr_digits || nr_digits > MAX_DEVICE_DIGITS || number[nr_digits]))
		return kvp_fail(-EINVAL, "unknown device \"%.64s\"; choose cuda or cuda:N", name);
	*device = strtoul(number, NULL, 10);
	return 0;
}

/* Whether @path now names a file that is @relative to the folder of @neighbour. */
static bool is_beside(char *path, const char *neighbour, const char *relative)
{
	char folder[PATH_MAX];

	if (!neighbour || !realpath(neighbour, folder))
		return false;
	*strrchr(folder, '/') = 0;
	return snprintf(path, PATH_MAX, "%s/%s" FILE_NAME, folder, relative) < PATH_MAX &&
	       !access(path, F_OK);
}

/* Beside the shared library, in the lib folder of a program, or wherever the loader looks. */
static const char *locate(char *path)
{
	const char *given = secure_getenv(PATH_VARIABLE);
	Dl_info library;

	if (given && *given)
		return given;
	if (dladdr(FILE_NAME, &library) && strstr(library.dli_fname, "libkvpager") &&
	    is_beside(path, library.dli_fname, ""))
		return path;
	return is_beside(path, "/proc/self/exe", "../lib/") ? path : FILE_NAME;
}

int kvp_plugin_find(const char *name, const struct kvp_plugin **out, uint32_t *device)
{
	const struct kvp_plugin *plugin;
	char buffer[PATH_MAX];
	const char *path;
	void *handle;
	int err = parse_name(name, device);

	if (err)
		return err;
	path = locate(buffer);
	/* The CUDA runtime in it starts threads and sets exit handlers. */
	handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	if (!handle)
		return kvp_fail(-ENODEV,
				"the CUDA plug-in cannot be loaded: %.300s; build it with \"make "
				"cuda\", or give its path in " PATH_VARIABLE,
				dlerror());
	plugin = dlsym(handle, KVP_PLUGIN_SYMBOL);
	dlclose(handle);
	if (!plugin)
		return kvp_fail(-ENODEV, "%.300s is not a kvpager plug-in", path);
	if (plugin->abi != KVP_PLUGIN_ABI || strcmp(plugin->version, KVP_VERSION) != 0)
		return kvp_fail(-ENODEV,
				"%.300s was not built for kvpager " KVP_VERSION "; build it again",
				path);
	*out = plugin;
	return 0;
}
