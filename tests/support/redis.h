/* redis.h - real Redis or Valkey servers for a test, which die with the test's process. */
#ifndef KVP_TESTS_SUPPORT_REDIS_H
#define KVP_TESTS_SUPPORT_REDIS_H

#include <hiredis/hiredis.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct test_redis {
	pid_t pid; /* 0 while it is not running */
	char dir[64], socket[96];
	/* On loopback. They stay reserved while it is not running, so no stranger answers there. */
	uint16_t port, bus_port;
	int port_fd, bus_port_fd;
	redisContext *admin;
};

/* Whether the PATH has redis-server or valkey-server. */
bool redis_is_installed(void);

/* Makes its folder and picks its ports. */
void redis_prepare(struct test_redis *redis);

/* Starts it, or starts it again, and returns once it answers. @flags are split at spaces. */
void redis_start(struct test_redis *redis, const char *flags);
void redis_start_node(struct test_redis *redis);

void redis_kill(struct test_redis *redis);
/* Returns once it has stopped. */
void redis_freeze(const struct test_redis *redis);
void redis_thaw(const struct test_redis *redis);

/* Kills it if it is running, and removes its folder. */
void redis_finish(struct test_redis *redis);

/* These take hiredis's formats, and fail the test at an error. The caller frees a reply. */
redisReply *redis_ask(struct test_redis *redis, const char *format, ...);
/* Returns the reply if it is an integer, and otherwise 0. */
long long redis_do(struct test_redis *redis, const char *format, ...);

/* Whether the text that @command gives has @part. */
bool redis_says(struct test_redis *redis, const char *command, const char *part);

/* Prepares and starts them, deals out the slots evenly, and returns once they agree. */
void redis_form_cluster(struct test_redis *nodes, uint32_t nr_nodes);
void redis_await_cluster(struct test_redis *nodes, uint32_t nr_nodes);

#endif
