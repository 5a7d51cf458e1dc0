/* daemon.h - a real kvpagerd for a test, which dies with the test's process. */
#ifndef KVP_TESTS_SUPPORT_DAEMON_H
#define KVP_TESTS_SUPPORT_DAEMON_H

#include <stdint.h>
#include <sys/types.h>

struct test_daemon {
	pid_t pid; /* 0 while it is not running */
	char dir[256]; /* a new folder, which has all of these */
	char socket[108], resp[108];
	char disk[300], log[300], config[300];
};

/* Makes its folder. @config, unless NULL, is the text of its INI file. */
void daemon_prepare(struct test_daemon *daemon, const char *config);

/*
 * Starts it, or starts it again, with its socket, its RESP socket, its INI file if it has one,
 * and @flags, which are split at spaces. The word DISK stands for daemon->disk. Returns once
 * it is ready.
 */
void daemon_start(struct test_daemon *daemon, const char *flags);

/* Sends @signal and waits for its end. After SIGTERM it must exit with 0, so sanitizers count. */
void daemon_stop(struct test_daemon *daemon, int signal);

/* Stops it with SIGTERM if it is running, and removes its folder. */
void daemon_finish(struct test_daemon *daemon);

/* Its log so far. The caller frees it. */
char *daemon_log(const struct test_daemon *daemon);

/* From /proc. */
uint32_t daemon_nr_descriptors(const struct test_daemon *daemon);
uint64_t daemon_resident_bytes(const struct test_daemon *daemon);

#endif
