/* notify.c - the datagrams of sd_notify(3). */
#include "daemon/notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "daemon/address.h"
#include "daemon/log.h"

static int send_state(const char *name, const char *state)
{
	struct kvp_address to;
	int fd, err = kvp_address_of_path(name, &to);

	if (err)
		return err;
	/* An abstract name has no end but its length. */
	if (*name == '@') {
		to.local.sun_path[0] = '\0';
		to.len_bytes = offsetof(struct sockaddr_un, sun_path) + strlen(name);
	}
	fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	err = sendto(fd, state, strlen(state), MSG_NOSIGNAL, &to.any, to.len_bytes) < 0 ? -errno :
											  0;
	close(fd);
	return err;
}

void kvp_notify(const char *state)
{
	const char *name = getenv("NOTIFY_SOCKET");
	int err = name && *name ? send_state(name, state) : 0;

	if (err)
		kvp_log("warning: cannot notify %s: %s", name, kvp_strerror(err));
}
