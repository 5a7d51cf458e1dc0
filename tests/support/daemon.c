/* daemon.c - run a real kvpagerd for a test. */
#include "tests/support/daemon.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/test.h"

#define READY "kvpagerd: ready\n"
#define MAX_WORDS 64
#define SHOWN_LOG_BYTES 3000

void daemon_write_file(const char *path, const void *data, size_t len_bytes)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	require_msg(fd >= 0, "%s: %s", path, strerror(errno));
	require(write(fd, data, len_bytes) == (ssize_t)len_bytes);
	close(fd);
}

char *daemon_read_file(const char *path)
{
	FILE *file = fopen(path, "re");
	char *text = NULL;
	size_t size = 0;

	require_msg(file, "%s: %s", path, strerror(errno));
	if (getdelim(&text, &size, '\0', file) < 0) {
		free(text);
		text = test_alloc(1, 1);
	}
	fclose(file);
	return text;
}

/* The scratch folder may be too deep for a socket, and closed to other users. */
static void name_folder(struct test_daemon *daemon)
{
	char real[PATH_MAX], link[sizeof(daemon->dir) + 8];

	snprintf(daemon->dir, sizeof(daemon->dir), "/tmp/kvp-test-XXXXXX");
	require(mkdtemp(daemon->dir) && !chmod(daemon->dir, 0755));
	require(realpath(test_dir(), real));
	require(snprintf(daemon->scratch, sizeof(daemon->scratch), "%s/daemon-XXXXXX", real) <
		(int)sizeof(daemon->scratch));
	require(mkdtemp(daemon->scratch));
	snprintf(link, sizeof(link), "%s/scratch", daemon->dir);
	require(!symlink(daemon->scratch, link));
}

void daemon_prepare(struct test_daemon *daemon, const char *config)
{
	*daemon = (struct test_daemon){ 0 };
	name_folder(daemon);
	snprintf(daemon->socket, sizeof(daemon->socket), "%.64s/native.sock", daemon->dir);
	snprintf(daemon->resp, sizeof(daemon->resp), "%.64s/resp.sock", daemon->dir);
	snprintf(daemon->disk, sizeof(daemon->disk), "%.64s/scratch/disk", daemon->dir);
	snprintf(daemon->log, sizeof(daemon->log), "%.64s/log", daemon->dir);
	snprintf(daemon->config, sizeof(daemon->config), "%.64s/kvpagerd.ini", daemon->dir);
	if (config)
		daemon_write_file(daemon->config, config, strlen(config));
}

/* By its descriptor, since another user may not be able to reach the program. */
static void become_daemon(const struct test_daemon *daemon, char **argv, int log_fd)
{
	int program_fd = open(argv[0], O_RDONLY | O_CLOEXEC);

	if (dup2(log_fd, STDOUT_FILENO) < 0 || dup2(log_fd, STDERR_FILENO) < 0)
		_exit(127);
	if (daemon->before_exec)
		daemon->before_exec(daemon);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	fexecve(program_fd, argv, environ);
	_exit(127);
}

void daemon_spawn(struct test_daemon *daemon, const char *flags)
{
	char *argv[MAX_WORDS] = { getenv("KVP_TEST_DAEMON") }, words[2048], *rest = words;
	size_t argc = 1;
	int log_fd = open(daemon->log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

	require_msg(argv[0], "KVP_TEST_DAEMON is not set; use make test");
	require(log_fd >= 0 && !daemon->pid);
	daemon->log_start_bytes = lseek(log_fd, 0, SEEK_END);
	require(snprintf(words, sizeof(words), "%s%s%s%s%s%s %s",
			 *daemon->socket ? "--socket " : "", daemon->socket,
			 *daemon->resp ? " --resp " : "", daemon->resp,
			 access(daemon->config, F_OK) ? "" : " --config ",
			 access(daemon->config, F_OK) ? "" : daemon->config,
			 flags ? flags : "") < (int)sizeof(words));
	for (char *word; (word = strtok_r(rest, " ", &rest)); argc++) {
		require(argc + 1 < MAX_WORDS);
		argv[argc] = strcmp(word, "DISK") ? word : daemon->disk;
	}
	daemon->is_frozen = false;
	daemon->pid = fork();
	require(daemon->pid >= 0);
	if (!daemon->pid)
		become_daemon(daemon, argv, log_fd);
	close(log_fd);
}

char *daemon_log(const struct test_daemon *daemon)
{
	return daemon_read_file(daemon->log);
}

bool daemon_has_logged(const struct test_daemon *daemon, const char *text)
{
	char *log = daemon_log(daemon);
	bool found = strstr(log + kvp_min(daemon->log_start_bytes, strlen(log)), text);

	free(log);
	return found;
}

void daemon_fail(const struct test_daemon *daemon, const char *what, const char *detail)
{
	char *log = daemon_log(daemon), *report = strstr(log, "Sanitizer");

	ck_abort_msg("kvpagerd %s %.300s; its log:\n%.*s", what, detail, SHOWN_LOG_BYTES,
		     report ? report : log + kvp_excess(strlen(log), SHOWN_LOG_BYTES));
	abort();
}

bool daemon_has_ended(const struct test_daemon *daemon)
{
	siginfo_t ended = { 0 };

	require(!waitid(P_PID, daemon->pid, &ended, WEXITED | WNOHANG | WNOWAIT));
	return ended.si_pid;
}

void daemon_await_log(const struct test_daemon *daemon, const char *text)
{
	for (;;) {
		bool has_ended = daemon_has_ended(daemon);

		if (daemon_has_logged(daemon, text))
			return;
		if (has_ended)
			daemon_fail(daemon, "ended without logging", text);
		usleep(2000);
	}
}

void daemon_start(struct test_daemon *daemon, const char *flags)
{
	daemon_spawn(daemon, flags);
	daemon_await_log(daemon, READY);
}

int daemon_wait(struct test_daemon *daemon)
{
	int status;

	require(daemon->pid > 0 && waitpid(daemon->pid, &status, 0) == daemon->pid);
	daemon->pid = 0;
	if (daemon_has_logged(daemon, "Sanitizer") || daemon_has_logged(daemon, "runtime error"))
		daemon_fail(daemon, "was faulted by", "a sanitizer");
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void freeze_child(pid_t pid)
{
	int status;

	require(pid > 0 && !kill(pid, SIGSTOP));
	require(waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status));
}

void daemon_freeze(struct test_daemon *daemon)
{
	freeze_child(daemon->pid);
	daemon->is_frozen = true;
}

/*
 * Only a frozen daemon may get SIGCONT. In one that is exiting, it can cancel the stop with which
 * LeakSanitizer attaches to it, and the leak check then waits for ever.
 */
void daemon_thaw(struct test_daemon *daemon)
{
	require(daemon->is_frozen && !kill(daemon->pid, SIGCONT));
	daemon->is_frozen = false;
}

void daemon_stop(struct test_daemon *daemon, int signal)
{
	int status;

	require(daemon->pid > 0 && !kill(daemon->pid, signal));
	if (daemon->is_frozen)
		daemon_thaw(daemon);
	status = daemon_wait(daemon);
	if (status != (signal == SIGTERM || signal == SIGINT ? 0 : 128 + signal))
		daemon_fail(daemon, "ended badly after the signal", strsignal(signal));
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

void daemon_finish(struct test_daemon *daemon)
{
	if (daemon->pid)
		daemon_stop(daemon, SIGTERM);
	require(!nftw(daemon->scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS));
	require(!nftw(daemon->dir, remove_entry, 16, FTW_DEPTH | FTW_PHYS));
}

uint32_t daemon_nr_descriptors(const struct test_daemon *daemon)
{
	char path[64];
	uint32_t count = 0;
	DIR *dir;

	snprintf(path, sizeof(path), "/proc/%d/fd", daemon->pid);
	dir = opendir(path);
	require(dir);
	for (const struct dirent *entry; (entry = readdir(dir));)
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}

uint64_t daemon_resident_bytes(const struct test_daemon *daemon)
{
	char path[64], *text, *resident;
	uint64_t nr_pages;

	snprintf(path, sizeof(path), "/proc/%d/statm", daemon->pid);
	text = daemon_read_file(path);
	resident = strchr(text, ' ');
	require(resident);
	nr_pages = strtoull(resident, NULL, 10);
	free(text);
	return nr_pages * sysconf(_SC_PAGESIZE);
}
