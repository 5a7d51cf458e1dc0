/* fio.c - start fio without a shell, and read its report. */
#include "tools/bench/fio.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "blockstore/io.h"

#define MAX_WORDS 32
#define WORD_BYTES 48
#define REPORT_BYTES (64 * KIB)
#define WATCH_INTERVAL_US 5000
#define TUNABLES "GLIBC_TUNABLES="

struct words {
	char text[MAX_WORDS][WORD_BYTES];
	char *argv[MAX_WORDS + 1];
	size_t count;
};

struct process {
	pid_t pid;
	int out_fd, err_fd;
};

__attribute__((format(printf, 2, 3))) static void add(struct words *words, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(words->text[words->count], WORD_BYTES, format, args);
	va_end(args);
	words->argv[words->count] = words->text[words->count];
	words->argv[++words->count] = NULL;
}

static void describe(const struct kvp_fio_job *job, struct words *words)
{
	static const char *const common[] = {
		"fio",
		"--output-format=json",
		"--name=peer",
		"--thread",
		"--ioengine=io_uring",
		"--direct=1",
		"--filename=/proc/self/fd/0",
		"--allow_file_create=0",
		/* Pads the allocation, so that the buffers' ends are inside huge pages too. */
		"--iomem_align=2m",
		/* No work for each request that it can do without. */
		"--gtod_reduce=1",
		"--scramble_buffers=0",
		"--invalidate=0",
		"--randrepeat=0",
		"--iodepth_batch_submit=4",
	};

	for (size_t i = 0; i < ARRAY_SIZE(common); i++)
		add(words, "%s", common[i]);
	/* Only a job that may write touches its buffers before its clock starts. */
	add(words, "--rw=%s%s", job->shuffled ? "rand" : "", job->write ? "write" : "rw");
	if (!job->write)
		add(words, "--rwmixread=100");
	add(words, "--end_fsync=%d", job->sync);
	add(words, "--offset=%" PRIu64, job->offset_bytes);
	add(words, "--size=%" PRIu64, job->span_bytes);
	add(words, "--io_size=%" PRIu64, job->total_bytes);
	add(words, "--bs=%" PRIu32, job->block_bytes);
	add(words, "--iodepth=%" PRIu32, job->depth);
	add(words, "--iodepth_batch_complete_max=%" PRIu32, job->depth);
}

/* fio's own way to huge pages needs some reserved by root. glibc's asks for transparent ones. */
static char **environment(void)
{
	size_t count = 0;
	char **list;

	while (environ[count])
		count++;
	list = calloc(count + 2, sizeof(*list));
	if (!list)
		return NULL;
	count = 0;
	for (char **at = environ; *at; at++)
		if (strncmp(*at, TUNABLES, strlen(TUNABLES)) != 0)
			list[count++] = *at;
	list[count] = TUNABLES "glibc.malloc.hugetlb=1";
	return list;
}

static void close_outputs(const struct process *process)
{
	if (process->out_fd >= 0)
		close(process->out_fd);
	if (process->err_fd >= 0)
		close(process->err_fd);
}

static int spawn(struct process *process, char **argv, char **envp, int input_fd)
{
	posix_spawn_file_actions_t actions;
	int err = posix_spawn_file_actions_init(&actions);

	if (err)
		return -err;
	if (input_fd >= 0)
		err = posix_spawn_file_actions_adddup2(&actions, input_fd, STDIN_FILENO);
	if (!err)
		err = posix_spawn_file_actions_adddup2(&actions, process->out_fd, STDOUT_FILENO);
	if (!err)
		err = posix_spawn_file_actions_adddup2(&actions, process->err_fd, STDERR_FILENO);
	if (!err)
		err = posix_spawnp(&process->pid, argv[0], &actions, NULL, argv, envp);
	posix_spawn_file_actions_destroy(&actions);
	return -err;
}

static int start(struct process *process, char **argv, int input_fd)
{
	char **envp = environment();
	int err = -ENOMEM;

	process->out_fd = memfd_create("stdout", MFD_CLOEXEC);
	process->err_fd = memfd_create("stderr", MFD_CLOEXEC);
	if (envp && process->out_fd >= 0 && process->err_fd >= 0)
		err = spawn(process, argv, envp, input_fd);
	free(envp);
	if (!err)
		return 0;
	close_outputs(process);
	return kvp_fail(err, "cannot run fio: %s", kvp_strerror(err));
}

static void read_text(int fd, char *text, size_t size_bytes)
{
	ssize_t len = pread(fd, text, size_bytes - 1, 0);

	text[len > 0 ? len : 0] = '\0';
}

/* Waits, and gives what it printed. */
static int finish(const struct process *process, char report[REPORT_BYTES])
{
	char complaint[256];
	int status = -1;

	while (waitpid(process->pid, &status, 0) < 0 && errno == EINTR)
		;
	read_text(process->out_fd, report, REPORT_BYTES);
	read_text(process->err_fd, complaint, sizeof(complaint));
	close_outputs(process);
	if (!status)
		return 0;
	if (*complaint)
		return kvp_fail(-EIO, "fio failed: %.*s", (int)strcspn(complaint, "\n"), complaint);
	return kvp_fail(-EIO, "fio failed: %.*s", (int)kvp_min(strcspn(report, "\n"), 256), report);
}

const char *kvp_fio_obstacle(void)
{
	char *argv[] = { "fio", "--version", NULL }, report[REPORT_BYTES];
	struct process process = { 0 };
	struct kvp_io *io;

	if (start(&process, argv, -1) || finish(&process, report))
		return "fio is not on the PATH";
	if (kvp_io_open_uring(&io))
		return "io_uring is not allowed here";
	kvp_io_close(io);
	return NULL;
}

static int parse(const char *report, bool write, uint64_t *bytes, uint64_t *elapsed_ns)
{
	/* Warnings come first. */
	const char *object = strchr(report, '{');
	json_t *root = json_loads(object ? object : "", JSON_DISABLE_EOF_CHECK, NULL);
	json_int_t moved = 0, ms = 0;
	int failed =
		!root || json_unpack(root, "{s:[{s:{s:I, s:I}}]}", "jobs", write ? "write" : "read",
				     "io_bytes", &moved, "runtime", &ms);

	json_decref(root);
	if (failed || moved <= 0 || ms < 0)
		return kvp_fail(-EIO, "fio's report has no bytes and time: %.200s", report);
	*bytes = moved;
	*elapsed_ns = kvp_max(ms, 1) * 1000000;
	return 0;
}

int kvp_fio_run(const struct kvp_fio_job *job, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct words words = { .count = 0 };
	char report[REPORT_BYTES];
	struct process process = { 0 };
	int err;

	describe(job, &words);
	err = start(&process, words.argv, job->fd);
	if (!err)
		err = finish(&process, report);
	return err ? err : parse(report, job->write, bytes, elapsed_ns);
}

static uint64_t huge_bytes(pid_t pid)
{
	static const char label[] = "AnonHugePages:";
	char text[4096];
	const char *at;
	int fd;

	snprintf(text, sizeof(text), "/proc/%d/smaps_rollup", pid);
	fd = open(text, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return 0;
	read_text(fd, text, sizeof(text));
	close(fd);
	at = strstr(text, label);
	return at ? strtoull(at + strlen(label), NULL, 10) * KIB : 0;
}

static bool is_running(pid_t pid)
{
	siginfo_t ended = { 0 };

	return !waitid(P_PID, pid, &ended, WEXITED | WNOHANG | WNOWAIT) && !ended.si_pid;
}

int kvp_fio_gets_huge_pages(const struct kvp_fio_job *job, bool *out)
{
	struct words words = { .count = 0 };
	char report[REPORT_BYTES];
	struct process process = { 0 };
	int err;

	describe(job, &words);
	add(&words, "--time_based");
	add(&words, "--runtime=100ms");
	err = start(&process, words.argv, job->fd);
	if (err)
		return err;
	for (*out = false; !*out && is_running(process.pid); usleep(WATCH_INTERVAL_US))
		*out = huge_bytes(process.pid) >= (uint64_t)job->depth * job->block_bytes;
	return finish(&process, report);
}
