/* daemon.h - a real kvpagerd for a test, which dies with the test's process. */
#ifndef KVP_TESTS_SUPPORT_DAEMON_H
#define KVP_TESTS_SUPPORT_DAEMON_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct test_daemon {
	pid_t pid; /* 0 while it is not running */
	bool is_frozen;
	char dir[256]; /* a new folder with a short path, which has all of these */
	char socket[108], resp[108]; /* one that a test empties is not passed */
	char disk[300], log[300], config[300];
	char scratch[PATH_MAX]; /* where @disk really is */
	uint64_t log_start_bytes; /* of its latest run */
	/* Optional. It runs in the daemon's process, to change its user, limits or environment. */
	void (*before_exec)(const struct test_daemon *daemon);
};

/* Makes its folder. @config, unless NULL, is the text of its INI file. */
void daemon_prepare(struct test_daemon *daemon, const char *config);

/*
 * Starts it, or starts it again, with its socket, its RESP socket, its INI file if it has one,
 * and @flags, which are split at spaces. The word DISK stands for daemon->disk. Returns once
 * it is ready.
 */
void daemon_start(struct test_daemon *daemon, const char *flags);

/* The same without the wait. */
void daemon_spawn(struct test_daemon *daemon, const char *flags);

/* Waits for its end, and returns its exit status as a shell would. */
int daemon_wait(struct test_daemon *daemon);
bool daemon_has_ended(const struct test_daemon *daemon);

/* A freeze returns once all threads have stopped. The first is for other servers. */
void freeze_child(pid_t pid);
void daemon_freeze(struct test_daemon *daemon);
void daemon_thaw(struct test_daemon *daemon);

/* Sends @signal and waits for its end. After SIGTERM it must exit with 0, so sanitizers count. */
void daemon_stop(struct test_daemon *daemon, int signal);

/* Stops it with SIGTERM if it is running, and removes its folder. */
void daemon_finish(struct test_daemon *daemon);

/* Its log so far. The caller frees it. */
char *daemon_log(const struct test_daemon *daemon);

/* Both look from log_start_bytes on. */
bool daemon_has_logged(const struct test_daemon *daemon, const char *text);
void daemon_await_log(const struct test_daemon *daemon, const char *text);

/* Fails the test, and shows the log. */
_Noreturn void daemon_fail(const struct test_daemon *daemon, const char *what, const char *detail);

/* The caller frees what is read. What is written is private. */
char *daemon_read_file(const char *path);
void daemon_write_file(const char *path, const void *data, size_t len_bytes);

/* From /proc. */
uint32_t daemon_nr_descriptors(const struct test_daemon *daemon);
uint64_t daemon_resident_bytes(const struct test_daemon *daemon);

#endif
