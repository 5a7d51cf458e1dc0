/* child.c - run the built command as a user would. */
#include "tests/tools/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"

static char *from_environment(const char *name)
{
	char *value = getenv(name);

	ck_assert_msg(value, "%s is not set; use make test", name);
	return value;
}

static void become_command(const struct kvp_child *child, char **argv)
{
	struct rlimit limit = { child->max_file_bytes, child->max_file_bytes };
	int err_fd = child->err_fd;

	if (child->stderr_path)
		err_fd = open(child->stderr_path, O_WRONLY | O_NOCTTY);
	/* A failed assertion must not leave a load running. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (dup2(child->out_fd, STDOUT_FILENO) >= 0 && dup2(err_fd, STDERR_FILENO) >= 0 &&
	    (!child->max_file_bytes || !setrlimit(RLIMIT_FSIZE, &limit)))
		execv(argv[0], argv);
	_exit(127);
}

void kvp_child_start(struct kvp_child *child, const char *line)
{
	char *argv[96] = { from_environment("KVP_TEST_COMMAND") };
	char words[1024], *rest = words;
	size_t argc = 1;

	snprintf(child->disk, sizeof(child->disk), "%s/load-%d%s", from_environment("KVP_TEST_DIR"),
		 getpid(), child->disk_suffix ? child->disk_suffix : "");
	ck_assert_int_lt(snprintf(words, sizeof(words), "%s", line), sizeof(words));
	for (char *word; (word = strtok_r(rest, " ", &rest)); argc++) {
		ck_assert_uint_lt(argc + 1, ARRAY_SIZE(argv));
		argv[argc] = strcmp(word, "DIR") ? word : child->disk;
	}
	child->out_fd = memfd_create("stdout", MFD_CLOEXEC);
	child->err_fd = memfd_create("stderr", MFD_CLOEXEC);
	ck_assert(child->out_fd >= 0 && child->err_fd >= 0);
	child->pid = fork();
	ck_assert_int_ge(child->pid, 0);
	if (!child->pid)
		become_command(child, argv);
}

static void read_text(int fd, char *text, size_t size)
{
	ssize_t len = pread(fd, text, size - 1, 0);

	ck_assert_int_ge(len, 0);
	text[len] = '\0';
}

void kvp_child_await(struct kvp_child *child, const char *text)
{
	for (;;) {
		siginfo_t ended = { 0 };

		ck_assert(!waitid(P_PID, child->pid, &ended, WEXITED | WNOHANG | WNOWAIT));
		read_text(child->err_fd, child->err, sizeof(child->err));
		if (strstr(child->err, text))
			return;
		ck_assert_msg(!ended.si_pid, "ended without \"%s\": %.1500s", text, child->err);
		usleep(10000);
	}
}

void kvp_child_finish(struct kvp_child *child, int status)
{
	struct rusage usage;
	int raw;

	ck_assert_int_eq(wait4(child->pid, &raw, 0, &usage), child->pid);
	child->status = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
	child->peak_rss_bytes = usage.ru_maxrss * KIB;
	read_text(child->out_fd, child->out, sizeof(child->out));
	read_text(child->err_fd, child->err, sizeof(child->err));
	close(child->out_fd);
	close(child->err_fd);
	ck_assert_msg(child->status == status, "exit status %d, not %d: %.1500s", child->status,
		      status, child->err);
	/* Sanitizers exit with 1, like a failure that a test expects. */
	ck_assert_msg(!strstr(child->err, "Sanitizer") && !strstr(child->err, "runtime error"),
		      "%.1500s", child->err);
	ck_assert_msg(!rmdir(child->disk) || errno == ENOENT, "files left in %s", child->disk);
}

void kvp_child_run(struct kvp_child *child, int status, const char *line)
{
	kvp_child_start(child, line);
	kvp_child_finish(child, status);
}

json_t *kvp_child_json(const struct kvp_child *child)
{
	json_error_t error;
	json_t *object = json_loads(child->out, JSON_REJECT_DUPLICATES, &error);

	ck_assert_msg(json_is_object(object), "%s in: %.1500s", error.text, child->out);
	return object;
}

double kvp_json_number(const json_t *object, const char *key)
{
	const json_t *value = json_object_get(object, key);

	ck_assert_msg(json_is_number(value), "%s is not a number", key);
	return json_number_value(value);
}

const char *kvp_json_text(const json_t *object, const char *key)
{
	const json_t *value = json_object_get(object, key);

	ck_assert_msg(json_is_string(value), "%s is not a string", key);
	return json_string_value(value);
}
