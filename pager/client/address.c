/* address.c - where the daemon listens. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "pager/client/client.h"
#include "pager/pager.h"

int kvp_default_socket(char path[PATH_MAX])
{
	const char *dir = secure_getenv("XDG_RUNTIME_DIR");

	if (!dir || dir[0] != '/')
		snprintf(path, PATH_MAX, "/tmp/kvpager-%u/kvpagerd.sock", geteuid());
	else if (snprintf(path, PATH_MAX, "%s/kvpager/kvpagerd.sock", dir) >= PATH_MAX)
		return kvp_fail(-ENAMETOOLONG, "XDG_RUNTIME_DIR is too long for a socket's path");
	return 0;
}
