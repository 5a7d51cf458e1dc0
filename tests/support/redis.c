/* redis.c - run real Redis or Valkey servers for a test. */
#include "tests/support/redis.h"

#include <ftw.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/daemon.h"
#include "tests/support/test.h"
#include "tools/process.h"

#define MAX_WORDS 64
#define NR_SLOTS 16384

static bool find_program(char path[PATH_MAX])
{
	return kvp_program_find("redis-server", false, path) ||
	       kvp_program_find("valkey-server", false, path);
}

bool redis_is_installed(void)
{
	char path[PATH_MAX];

	return find_program(path);
}

/* A socket that is bound, but does not listen, keeps the kernel from giving the port away. */
static int reserve_port(uint16_t *port)
{
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t len_bytes = sizeof(address);
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;

	require(fd >= 0 && !bind(fd, (struct sockaddr *)&address, len_bytes));
	require(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
	require(!getsockname(fd, (struct sockaddr *)&address, &len_bytes));
	*port = ntohs(address.sin_port);
	return fd;
}

void redis_prepare(struct test_redis *redis)
{
	*redis = (struct test_redis){ .dir = "/tmp/kvp-redis-XXXXXX" };
	require(mkdtemp(redis->dir));
	snprintf(redis->socket, sizeof(redis->socket), "%s/socket", redis->dir);
	redis->port_fd = reserve_port(&redis->port);
	redis->bus_port_fd = reserve_port(&redis->bus_port);
}

static bool answers(struct test_redis *redis)
{
	redisReply *reply;
	bool is_ready;

	redisFree(redis->admin);
	redis->admin = redisConnectUnix(redis->socket);
	require(redis->admin);
	reply = redis->admin->err ? NULL : redisCommand(redis->admin, "PING");
	is_ready = reply && strncmp(reply->str, "LOADING", 7) != 0;
	freeReplyObject(reply);
	return is_ready;
}

void redis_start(struct test_redis *redis, const char *flags)
{
	char program[PATH_MAX], words[1024], log[96], *rest = words;
	char *argv[MAX_WORDS] = { program, "--save", "" };

	require(find_program(program) && !redis->pid);
	snprintf(log, sizeof(log), "%s/log", redis->dir);
	snprintf(words, sizeof(words),
		 "--bind 127.0.0.1 --port %u --unixsocket %s --dir %s --logfile %s %s", redis->port,
		 redis->socket, redis->dir, log, flags);
	for (size_t argc = 3; (argv[argc] = strtok_r(rest, " ", &rest)); argc++)
		require(argc + 1 < MAX_WORDS);
	redis->pid = fork();
	require(redis->pid >= 0);
	if (!redis->pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		execv(program, argv);
		_exit(127);
	}
	while (!answers(redis)) {
		require_msg(!waitpid(redis->pid, NULL, WNOHANG), "the server ended: %.2000s",
			    daemon_read_file(log));
		usleep(2000);
	}
}

void redis_start_node(struct test_redis *redis)
{
	char flags[128];

	snprintf(flags, sizeof(flags),
		 "--cluster-enabled yes --cluster-port %u --cluster-require-full-coverage no",
		 redis->bus_port);
	redis_start(redis, flags);
}

void redis_kill(struct test_redis *redis)
{
	require(redis->pid > 0 && !kill(redis->pid, SIGKILL));
	require(waitpid(redis->pid, NULL, 0) == redis->pid);
	redis->pid = 0;
}

void redis_freeze(const struct test_redis *redis)
{
	freeze_child(redis->pid);
}

void redis_thaw(const struct test_redis *redis)
{
	require(redis->pid > 0 && !kill(redis->pid, SIGCONT));
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

void redis_finish(struct test_redis *redis)
{
	if (redis->pid)
		redis_kill(redis);
	redisFree(redis->admin);
	close(redis->port_fd);
	close(redis->bus_port_fd);
	require(!nftw(redis->dir, remove_entry, 16, FTW_DEPTH | FTW_PHYS));
	*redis = (struct test_redis){ 0 };
}

static redisReply *ask(struct test_redis *redis, const char *format, va_list args)
{
	redisReply *reply = redisvCommand(redis->admin, format, args);

	require_msg(reply && reply->type != REDIS_REPLY_ERROR, "%s: %s", format,
		    reply ? reply->str : redis->admin->errstr);
	return reply;
}

redisReply *redis_ask(struct test_redis *redis, const char *format, ...)
{
	redisReply *reply;
	va_list args;

	va_start(args, format);
	reply = ask(redis, format, args);
	va_end(args);
	return reply;
}

long long redis_do(struct test_redis *redis, const char *format, ...)
{
	redisReply *reply;
	long long result;
	va_list args;

	va_start(args, format);
	reply = ask(redis, format, args);
	va_end(args);
	result = reply->type == REDIS_REPLY_INTEGER ? reply->integer : 0;
	freeReplyObject(reply);
	return result;
}

bool redis_says(struct test_redis *redis, const char *command, const char *part)
{
	redisReply *reply = redis_ask(redis, command);
	bool found = strstr(reply->str, part);

	freeReplyObject(reply);
	return found;
}

void redis_await_cluster(struct test_redis *nodes, uint32_t nr_nodes)
{
	for (uint32_t i = 0; i < nr_nodes; i++)
		while (!redis_says(&nodes[i], "CLUSTER INFO", "cluster_slots_ok:16384") ||
		       !redis_says(&nodes[i], "CLUSTER INFO", "cluster_state:ok"))
			usleep(10000);
}

void redis_form_cluster(struct test_redis *nodes, uint32_t nr_nodes)
{
	for (uint32_t i = 0; i < nr_nodes; i++) {
		redis_prepare(&nodes[i]);
		redis_start_node(&nodes[i]);
		redis_do(&nodes[i], "CLUSTER SET-CONFIG-EPOCH %u", i + 1);
		redis_do(&nodes[i], "CLUSTER ADDSLOTSRANGE %u %u", NR_SLOTS * i / nr_nodes,
			 NR_SLOTS * (i + 1) / nr_nodes - 1);
		for (uint32_t peer = 0; peer < i; peer++)
			redis_do(&nodes[i], "CLUSTER MEET 127.0.0.1 %u %u", nodes[peer].port,
				 nodes[peer].bus_port);
	}
	redis_await_cluster(nodes, nr_nodes);
}
