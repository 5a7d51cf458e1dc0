/* servers.c - a kvpagerd and a Redis of the bench's own, on unix sockets in a private folder. */
#include "tools/bench/servers.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/load/interrupt.h"

#define FOLDER "/kvpager-bench-XXXXXX"
#define START_NS UINT64_C(60000000000)
#define POLL_US 2000

const char *kvp_bench_servers_find(struct kvp_bench_servers *servers)
{
	if (!kvp_program_find("kvpagerd", true, servers->daemon.program))
		return "kvpagerd is neither beside kvpager nor on the PATH";
	if (kvp_program_find("redis-server", false, servers->redis.program))
		servers->redis_name = "Redis";
	else if (kvp_program_find("valkey-server", false, servers->redis.program))
		servers->redis_name = "Valkey";
	else
		return "neither redis-server nor valkey-server is on the PATH";
	return NULL;
}

static int make_folder(struct kvp_bench_servers *servers)
{
	const char *parent = getenv("TMPDIR");
	int err;

	/* A socket's path is short, and Redis changes its working folder. */
	if (!parent || *parent != '/' || strlen(parent) + sizeof(FOLDER) > sizeof(servers->dir))
		parent = "/tmp";
	snprintf(servers->dir, sizeof(servers->dir), "%s" FOLDER, parent);
	if (!mkdtemp(servers->dir)) {
		err = -errno;
		servers->dir[0] = '\0';
		return kvp_fail(err, "cannot create a folder in \"%s\": %s", parent,
				kvp_strerror(err));
	}
	snprintf(servers->native, sizeof(servers->native), "%s/native", servers->dir);
	snprintf(servers->daemon.resp, sizeof(servers->daemon.resp), "%s/resp", servers->dir);
	snprintf(servers->redis.resp, sizeof(servers->redis.resp), "%s/redis", servers->dir);
	return 0;
}

static int await(struct kvp_bench_server *server, const char *path, int log_fd)
{
	uint64_t limit_ns = kvp_now_ns() + START_NS;
	int status, err = 0;
	pid_t listener;

	while (!err && kvp_socket_listener(path, &listener)) {
		if (kvp_process_ended(&server->pid, &status))
			return kvp_fail(-EIO, "%.100s %s: %s", server->program,
					kvp_process_describe_end(status).text,
					kvp_process_last_words(log_fd).text);
		if (kvp_now_ns() > limit_ns)
			return kvp_fail(-ETIMEDOUT, "%.300s did not start to listen",
					server->program);
		usleep(POLL_US);
		err = kvp_bench_check_interrupt();
	}
	return err;
}

static int start(struct kvp_bench_server *server, const char *const *argv, const char *also_path)
{
	int log_fd = memfd_create("log", MFD_CLOEXEC), err;

	if (log_fd < 0)
		return kvp_fail(-EMFILE, "no descriptor for a server's log");
	err = kvp_process_start(argv, log_fd, &server->pid);
	if (!err)
		err = await(server, server->resp, log_fd);
	if (!err && also_path)
		err = await(server, also_path, log_fd);
	close(log_fd);
	return err;
}

int kvp_bench_servers_start(struct kvp_bench_servers *servers, uint64_t ram_bytes)
{
	char ram[24];
	/* clang-format off */
	const char *const daemon[] = {
		servers->daemon.program,
		"--socket", servers->native,
		"--resp", servers->daemon.resp,
		"--ram", ram,
		NULL,
	};
	const char *const redis[] = {
		servers->redis.program,
		"--port", "0",
		"--unixsocket", servers->redis.resp,
		"--dir", servers->dir,
		"--save", "",
		"--appendonly", "no",
		/* It refuses huge pages for the sake of snapshots, and takes none here. */
		"--disable-thp", "no",
		NULL,
	};
	/* clang-format on */
	int err;

	kvp_interrupts_catch();
	snprintf(ram, sizeof(ram), "%" PRIu64, ram_bytes);
	err = make_folder(servers);
	if (!err)
		err = start(&servers->daemon, daemon, servers->native);
	return err ? err : start(&servers->redis, redis, NULL);
}

void kvp_bench_servers_stop(struct kvp_bench_servers *servers)
{
	DIR *dir;

	kvp_process_kill(&servers->daemon.pid);
	kvp_process_kill(&servers->redis.pid);
	dir = *servers->dir ? opendir(servers->dir) : NULL;
	if (!dir)
		return;
	for (const struct dirent *entry; (entry = readdir(dir));)
		unlinkat(dirfd(dir), entry->d_name, 0);
	closedir(dir);
	rmdir(servers->dir);
	servers->dir[0] = '\0';
}
