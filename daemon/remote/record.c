/* record.c - keep a namespace's epoch in a file. */
#include "daemon/remote/record.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "blockstore/checksum.h"

struct stored_record {
	char magic[8];
	struct kvp_key scope;
	struct kvp_epoch epoch;
	uint64_t checksum;
};

static struct stored_record encode(const struct kvp_key *scope, const struct kvp_epoch *epoch)
{
	struct stored_record record = { .magic = "kvpepoc1", .scope = *scope, .epoch = *epoch };

	record.epoch.number = htole64(epoch->number);
	record.checksum = htole64(kvp_checksum(&record, offsetof(struct stored_record, checksum)));
	return record;
}

static int name(char path[PATH_MAX], const char *dir, const struct kvp_key *scope,
		const char *suffix)
{
	char hex[2 * sizeof(*scope) + 1];

	sodium_bin2hex(hex, sizeof(hex), scope->bytes, sizeof(*scope));
	return snprintf(path, PATH_MAX, "%s/%s%s", dir, hex, suffix) < PATH_MAX ? 0 : -ENAMETOOLONG;
}

int kvp_epoch_load(const char *dir, const struct kvp_key *scope, struct kvp_epoch *out)
{
	struct stored_record record = { 0 }, expected;
	struct kvp_epoch epoch;
	char path[PATH_MAX];
	int err = name(path, dir, scope, ""), fd = err ? -1 : open(path, O_RDONLY | O_CLOEXEC);

	*out = (struct kvp_epoch){ 0 };
	if (!err && (fd < 0 || read(fd, &record, sizeof(record)) < 0))
		err = -errno;
	if (fd >= 0)
		close(fd);
	if (err)
		return err == -ENOENT ?
			       0 :
			       kvp_fail(err, "cannot read %s: %s", path, kvp_strerror(err));
	epoch = record.epoch;
	epoch.number = le64toh(epoch.number);
	expected = encode(scope, &epoch);
	if (memcmp(&record, &expected, sizeof(record)) != 0)
		return kvp_fail(-EIO, "%s is damaged", path);
	*out = epoch;
	return 0;
}

/* Writes @record unless it is NULL. */
static int sync_path(const char *path, int flags, const struct stored_record *record)
{
	int fd = open(path, flags | O_CLOEXEC, 0600), err = 0;

	if (fd < 0)
		return -errno;
	errno = ENOSPC; /* for a short write */
	if ((record && write(fd, record, sizeof(*record)) != sizeof(*record)) || fsync(fd))
		err = -errno;
	close(fd);
	return err;
}

static int make_dir(const char *dir)
{
	char parent[PATH_MAX];

	if (mkdir(dir, 0700))
		return errno == EEXIST ? 0 : -errno;
	snprintf(parent, sizeof(parent), "%s/..", dir);
	return sync_path(parent, O_DIRECTORY, NULL);
}

int kvp_epoch_save(const char *dir, const struct kvp_key *scope, const struct kvp_epoch *epoch)
{
	const struct stored_record record = encode(scope, epoch);
	char path[PATH_MAX], draft[PATH_MAX];
	int err = name(draft, dir, scope, ".new");

	name(path, dir, scope, "");
	if (!err)
		err = make_dir(dir);
	if (!err)
		err = sync_path(draft, O_WRONLY | O_CREAT | O_TRUNC, &record);
	if (!err)
		err = rename(draft, path) ? -errno : sync_path(dir, O_DIRECTORY, NULL);
	return err ? kvp_fail(err, "cannot write %s: %s", path, kvp_strerror(err)) : 0;
}
