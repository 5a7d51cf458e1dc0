/*
 * endpoint.c - start and stop listening at an address.
 *
 * Between bind() and listen() a socket looks stale, and between the probe and unlink() a stale
 * one may be replaced. So a daemon does all four under PATH.lock, which is there only meanwhile.
 */
#include "daemon/endpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/file.h"
#include "daemon/log.h"

#define SOCKET_FLAGS (SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC)

static int fail(const struct kvp_endpoint *endpoint, int err, const char *action)
{
	return kvp_fail(err, "cannot %s %s: %s", action,
			kvp_address_format(&endpoint->address).text, kvp_strerror(err));
}

static int listen_on_port(struct kvp_endpoint *endpoint)
{
	struct kvp_address *address = &endpoint->address;
	const int on = 1;

	if (setsockopt(endpoint->fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(endpoint->fd, &address->any, address->len_bytes) ||
	    listen(endpoint->fd, SOMAXCONN) ||
	    getsockname(endpoint->fd, &address->any, &address->len_bytes))
		return fail(endpoint, -errno, "listen on");
	return 0;
}

static int make_folder(const struct kvp_endpoint *endpoint, const struct kvp_socket_access *access)
{
	struct kvp_address_text path = kvp_address_format(&endpoint->address);
	mode_t former = umask(access->mode & 0077 ? 0022 : 0077);
	int err = kvp_file_make_folder(dirname(path.text));

	umask(former);
	return err ? fail(endpoint, err, "create the folder of") : 0;
}

static int take_lock(const struct kvp_endpoint *endpoint, const char *path, int *out)
{
	for (;;) {
		int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
		struct stat held = { 0 }, named;
		int err;

		if (fd < 0)
			return fail(endpoint, -errno, "create a lock file beside");
		err = flock(fd, LOCK_EX | LOCK_NB) || fstat(fd, &held) ? -errno : 0;
		/* Its last holder may have removed the file that this one opened. */
		if (!err && !lstat(path, &named) && named.st_ino == held.st_ino) {
			*out = fd;
			return 0;
		}
		close(fd);
		if (err == -EWOULDBLOCK)
			return kvp_fail(-EADDRINUSE, "another daemon is starting to listen on %s",
					endpoint->address.local.sun_path);
		if (err)
			return fail(endpoint, err, "lock");
	}
}

/* Such a file with anything in it is somebody else's. */
static void drop_lock(const char *path, int fd)
{
	struct stat info;

	if (!fstat(fd, &info) && S_ISREG(info.st_mode) && !info.st_size)
		unlink(path);
	close(fd);
}

static int probe(const struct kvp_address *address)
{
	int fd = socket(AF_UNIX, SOCKET_FLAGS, 0), err;

	if (fd < 0)
		return -errno;
	err = connect(fd, &address->any, address->len_bytes) ? -errno : 0;
	close(fd);
	return err;
}

static int clear_stale(const struct kvp_endpoint *endpoint)
{
	const char *path = endpoint->address.local.sun_path;
	struct stat info;
	int err;

	if (lstat(path, &info))
		return errno == ENOENT ? 0 : fail(endpoint, -errno, "look at");
	if (!S_ISSOCK(info.st_mode))
		return kvp_fail(-EEXIST, "%s is not a socket, and is left as it is", path);
	err = probe(&endpoint->address);
	if (!err || err == -EAGAIN || err == -EPROTOTYPE)
		return kvp_fail(-EADDRINUSE, "%s is in use: a daemon is already listening there",
				path);
	if (err == -ENOENT)
		return 0;
	if (err != -ECONNREFUSED)
		return fail(endpoint, err, "tell whether anything listens on");
	if (unlink(path))
		return fail(endpoint, -errno, "remove the stale socket");
	kvp_log("removed the stale socket %s", path);
	return 0;
}

/* The file has its mode from the start: chmod() would follow a link that took its place. */
static int bind_path(struct kvp_endpoint *endpoint, const struct kvp_socket_access *access)
{
	const char *path = endpoint->address.local.sun_path;
	mode_t former = umask(~access->mode & 0777);
	int err = bind(endpoint->fd, &endpoint->address.any, endpoint->address.len_bytes);
	struct stat info;

	umask(former);
	if (err)
		return fail(endpoint, -errno, "listen on");
	if (access->group != KVP_NO_GROUP && lchown(path, (uid_t)-1, access->group))
		err = fail(endpoint, -errno, "set the group of");
	else if (lstat(path, &info) || listen(endpoint->fd, SOMAXCONN))
		err = fail(endpoint, -errno, "listen on");
	else {
		endpoint->device = info.st_dev;
		endpoint->inode = info.st_ino;
		return 0;
	}
	unlink(path);
	return err;
}

static int listen_on_path(struct kvp_endpoint *endpoint, const struct kvp_socket_access *access)
{
	char lock_path[sizeof(struct sockaddr_un) + sizeof(".lock")];
	int lock_fd = -1, err = make_folder(endpoint, access);

	snprintf(lock_path, sizeof(lock_path), "%s.lock", endpoint->address.local.sun_path);
	if (!err)
		err = take_lock(endpoint, lock_path, &lock_fd);
	if (err)
		return err;
	err = clear_stale(endpoint);
	if (!err)
		err = bind_path(endpoint, access);
	drop_lock(lock_path, lock_fd);
	return err;
}

int kvp_endpoint_open(const struct kvp_address *address, const struct kvp_socket_access *access,
		      struct kvp_endpoint *out)
{
	struct kvp_endpoint endpoint = { true, socket(address->any.sa_family, SOCKET_FLAGS, 0),
					 .address = *address };
	int err;

	if (endpoint.fd < 0)
		return fail(&endpoint, -errno, "listen on");
	err = kvp_address_is_unix(address) ? listen_on_path(&endpoint, access) :
					     listen_on_port(&endpoint);
	if (err)
		close(endpoint.fd);
	else
		*out = endpoint;
	return err;
}

void kvp_endpoint_close(struct kvp_endpoint *endpoint)
{
	const char *path = endpoint->address.local.sun_path;
	struct stat info;

	if (!endpoint->is_open)
		return;
	/* First: while it listens, no other daemon puts its own there. */
	if (kvp_address_is_unix(&endpoint->address) && !lstat(path, &info) &&
	    info.st_dev == endpoint->device && info.st_ino == endpoint->inode)
		unlink(path);
	close(endpoint->fd);
	endpoint->is_open = false;
}
