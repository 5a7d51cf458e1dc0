/* address.c - find the daemon, and make sure that it is one to trust. */
#include "pager/client/address.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "pager/client/client.h"
#include "pager/client/wire.h"

/* A century, so that sums of times cannot overflow. */
#define MAX_DEADLINE_NS UINT64_C(3155760000000000000)

int kvp_default_socket(char path[PATH_MAX])
{
	const char *dir = secure_getenv("XDG_RUNTIME_DIR");

	if (!dir || dir[0] != '/')
		snprintf(path, PATH_MAX, "/tmp/kvpager-%u/kvpagerd.sock", geteuid());
	else if (snprintf(path, PATH_MAX, "%s/kvpager/kvpagerd.sock", dir) >= PATH_MAX)
		return kvp_fail(-ENAMETOOLONG, "XDG_RUNTIME_DIR is too long for a socket's path");
	return 0;
}

/* The process may change its folder before it connects again. */
static int make_absolute(const char *socket, char path[PATH_MAX])
{
	size_t len_bytes = 0;

	if (socket[0] != '/') {
		if (!getcwd(path, PATH_MAX - 1))
			return kvp_fail(-ENOENT, "cannot resolve the socket \"%.300s\": %s", socket,
					kvp_strerror(-errno));
		len_bytes = strlen(path);
		path[len_bytes++] = '/';
	}
	if (strlen(socket) >= PATH_MAX - len_bytes)
		return kvp_fail(-EINVAL, "the path of the daemon's socket is too long");
	memcpy(path + len_bytes, socket, strlen(socket) + 1);
	return 0;
}

int kvp_address_init(struct kvp_address *address, const char *socket, const char *password,
		     uint64_t deadline_ns)
{
	char usual[PATH_MAX] = "", path[PATH_MAX];
	int err = kvp_default_socket(usual);

	*address = (struct kvp_address){ 0 };
	if (socket && socket[0])
		err = make_absolute(socket, path);
	else
		memcpy(path, usual, sizeof(path));
	if (err)
		return err;
	/* An empty one is more likely a mistake than a wish for the user's own tenant. */
	if (password && (!password[0] || strlen(password) > KVP_WIRE_MAX_PASSWORD_BYTES))
		return kvp_fail(-EINVAL, "the daemon's password must have 1 to %d bytes",
				KVP_WIRE_MAX_PASSWORD_BYTES);
	if (sodium_init() < 0)
		return kvp_fail(-EIO, "libsodium did not start");
	randombytes_buf(address->client_id, sizeof(address->client_id));
	address->is_default = !strcmp(path, usual);
	address->deadline_ns = deadline_ns ? deadline_ns : KVP_DEFAULT_DAEMON_DEADLINE_NS;
	if (address->deadline_ns > MAX_DEADLINE_NS)
		address->deadline_ns = MAX_DEADLINE_NS;
	address->path = strdup(path);
	address->password = password ? strdup(password) : NULL;
	if (address->path && (address->password || !password))
		return 0;
	kvp_address_destroy(address);
	return kvp_fail(-ENOMEM, "the system refused memory for the daemon's address");
}

void kvp_address_destroy(struct kvp_address *address)
{
	if (address->password)
		sodium_memzero(address->password, strlen(address->password));
	free(address->password);
	free(address->path);
}

/* A path that is too long for an address is reached through a descriptor. */
static int connect_to(int fd, const char *path)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int path_fd = -1, err;

	if (strlen(path) < sizeof(name.sun_path)) {
		memcpy(name.sun_path, path, strlen(path));
	} else {
		path_fd = open(path, O_PATH | O_CLOEXEC);
		if (path_fd < 0)
			return -errno;
		snprintf(name.sun_path, sizeof(name.sun_path), "/proc/self/fd/%d", path_fd);
	}
	err = connect(fd, (struct sockaddr *)&name, sizeof(name)) ? -errno : 0;
	if (path_fd >= 0)
		close(path_fd);
	return err;
}

/* Like /tmp, where any user may be the first to take a name. */
static bool is_in_public_folder(const char *path)
{
	char dir[PATH_MAX];
	struct stat status;

	snprintf(dir, sizeof(dir), "%.*s", (int)(strrchr(path, '/') - path + 1), path);
	return stat(dir, &status) || (status.st_mode & S_IWOTH && status.st_mode & S_ISVTX);
}

/* Whoever listens there gets the password, and decides what the cache holds. */
static int check_listener(const struct kvp_address *address, int fd)
{
	struct ucred peer;
	socklen_t len_bytes = sizeof(peer);

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len_bytes))
		return kvp_fail(-EACCES, "cannot tell whose it is: %s", kvp_strerror(-errno));
	if (!peer.uid || peer.uid == geteuid())
		return 0;
	if (address->is_default)
		return kvp_fail(-EACCES, "user %u listens on the default socket of user %u",
				peer.uid, geteuid());
	if (is_in_public_folder(address->path))
		return kvp_fail(-EACCES,
				"it belongs to user %u, in a folder where any user could have made "
				"it; give it a folder of its own",
				peer.uid);
	return 0;
}

int kvp_address_dial(const struct kvp_address *address, int *out)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int err = fd < 0 ? -errno : connect_to(fd, address->path);

	if (err)
		kvp_error_set("cannot connect: %s", kvp_strerror(err));
	else
		err = check_listener(address, fd);
	if (!err)
		*out = fd;
	else if (fd >= 0)
		close(fd);
	return err;
}

uint64_t kvp_address_inode(const struct kvp_address *address)
{
	struct stat status;

	return stat(address->path, &status) ? 0 : status.st_ino;
}
