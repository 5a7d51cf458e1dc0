/* endpoint.h - a listening socket, and the file that names it. */
#ifndef KVP_DAEMON_ENDPOINT_H
#define KVP_DAEMON_ENDPOINT_H

#include <sys/types.h>

#include "daemon/address.h"

#define KVP_NO_GROUP ((gid_t)-1)

/* Who may connect to a unix socket. */
struct kvp_socket_access {
	mode_t mode;
	gid_t group;
};

/* All zeros: closed. */
struct kvp_endpoint {
	bool is_open;
	int fd; /* non-blocking */
	struct kvp_address address; /* with the port that it got */
	dev_t device;
	ino_t inode;
};

/*
 * Creates a path's folder, and replaces a socket that nothing listens on. -EADDRINUSE if
 * something does, -EEXIST if it is no socket. It borrows the umask, so no thread may run yet.
 */
int kvp_endpoint_open(const struct kvp_address *address, const struct kvp_socket_access *access,
		      struct kvp_endpoint *out);

/* Removes its file too, unless another has taken its place. A closed one is ignored. */
void kvp_endpoint_close(struct kvp_endpoint *endpoint);

#endif
