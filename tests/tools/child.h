/* child.h - run the built command as a user would. */
#ifndef KVP_TESTS_TOOLS_CHILD_H
#define KVP_TESTS_TOOLS_CHILD_H

#include <check.h>
#include <jansson.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

struct kvp_child {
	/* Optional, before it starts. */
	const char *disk_suffix; /* for the folder's name */
	uint64_t max_file_bytes; /* as by ulimit -f */
	const char *stderr_path; /* instead of capturing it */

	pid_t pid;
	int out_fd, err_fd;
	char disk[512];

	/* Once it has ended. */
	int status;
	uint64_t peak_rss_bytes;
	char out[16384], err[16384];
};

/* Splits @line at spaces. The word DIR stands for a new folder, child->disk. */
void kvp_child_start(struct kvp_child *child, const char *line);

/* Returns once the running child has written @text to stderr. */
void kvp_child_await(struct kvp_child *child, const char *text);

/* Waits, and checks that it exited with @status and left no file behind. */
void kvp_child_finish(struct kvp_child *child, int status);

/* Starts and finishes. */
void kvp_child_run(struct kvp_child *child, int status, const char *line);

/* Checks that stdout is exactly one JSON object, and returns it. */
json_t *kvp_child_json(const struct kvp_child *child);

/* Members that must exist. */
double kvp_json_number(const json_t *object, const char *key);
const char *kvp_json_text(const json_t *object, const char *key);

#define assert_contains(text, part) \
	ck_assert_msg(strstr(text, part), "no \"%s\" in: %.1500s", part, text)

#endif
