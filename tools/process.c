/* process.c - children that die with this process, and the sockets that they serve. */
#include "tools/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

static bool find_in(const char *dir, size_t dir_len, const char *name, char path[PATH_MAX])
{
	struct stat file;

	return dir_len && snprintf(path, PATH_MAX, "%.*s/%s", (int)dir_len, dir, name) < PATH_MAX &&
	       !stat(path, &file) && S_ISREG(file.st_mode) && !access(path, X_OK);
}

bool kvp_program_find(const char *name, bool beside, char path[PATH_MAX])
{
	char own[PATH_MAX];
	ssize_t len = beside ? readlink("/proc/self/exe", own, sizeof(own)) : 0;
	const char *slash = len > 0 ? memrchr(own, '/', len) : NULL;
	const char *dirs = getenv("PATH");

	if (slash && find_in(own, slash - own, name, path))
		return true;
	while (dirs && *dirs) {
		size_t dir_len = strcspn(dirs, ":");

		if (find_in(dirs, dir_len, name, path))
			return true;
		dirs += dir_len + (dirs[dir_len] == ':');
	}
	return false;
}

int kvp_process_fork(pid_t *pid)
{
	pid_t parent = getpid(), child;
	int err;

	/* Or a child that exits would write it again. */
	fflush(NULL);
	child = fork();
	if (child < 0) {
		err = -errno;
		return kvp_fail(err, "cannot start a process: %s", kvp_strerror(err));
	}
	if (!child && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent || setpgid(0, 0)))
		_exit(EXIT_FAILURE);
	*pid = child;
	return 0;
}

static _Noreturn void become(const char *const *argv, int log_fd, int report_fd)
{
	int err;

	if (dup2(log_fd, STDOUT_FILENO) >= 0 && dup2(log_fd, STDERR_FILENO) >= 0)
		execv(argv[0], (char *const *)argv);
	err = -errno;
	_exit(write(report_fd, &err, sizeof(err)) < 0 ? 126 : 127);
}

int kvp_process_start(const char *const *argv, int log_fd, pid_t *pid)
{
	int report[2], err = pipe2(report, O_CLOEXEC) ? -errno : 0;

	if (err)
		return kvp_fail(err, "cannot make a pipe: %s", kvp_strerror(err));
	err = kvp_process_fork(pid);
	if (!err && !*pid)
		become(argv, log_fd, report[1]);
	close(report[1]);
	if (!err && read(report[0], &err, sizeof(err)) > 0) {
		kvp_process_kill(pid);
		kvp_error_set("cannot run \"%.300s\": %s", argv[0], kvp_strerror(err));
	}
	close(report[0]);
	return err;
}

void kvp_process_signal(pid_t pid, int signal)
{
	if (pid > 0)
		kill(pid, signal);
}

bool kvp_process_ended(pid_t *pid, int *status)
{
	*status = 0;
	if (!*pid || !waitpid(*pid, status, WNOHANG))
		return false;
	*pid = 0;
	return true;
}

int kvp_process_kill(pid_t *pid)
{
	int status = 0;

	kvp_process_signal(*pid, SIGKILL);
	while (*pid && waitpid(*pid, &status, 0) < 0 && errno == EINTR)
		;
	*pid = 0;
	return status;
}

struct kvp_process_text kvp_process_describe_end(int status)
{
	struct kvp_process_text out;

	if (WIFSIGNALED(status))
		snprintf(out.text, sizeof(out.text), "died of signal %d (%s)", WTERMSIG(status),
			 strsignal(WTERMSIG(status)));
	else
		snprintf(out.text, sizeof(out.text), "exited with %d", WEXITSTATUS(status));
	return out;
}

struct kvp_process_text kvp_process_last_words(int log_fd)
{
	struct kvp_process_text out = { "it logged nothing" };
	char tail[sizeof(out.text)];
	struct stat file = { 0 };
	const char *newline;
	ssize_t len = fstat(log_fd, &file) ?
			      0 :
			      pread(log_fd, tail, sizeof(tail) - 1,
				    (off_t)kvp_excess(file.st_size, sizeof(tail) - 1));

	while (len > 0 && tail[len - 1] == '\n')
		len--;
	if (len <= 0)
		return out;
	tail[len] = '\0';
	newline = strrchr(tail, '\n');
	snprintf(out.text, sizeof(out.text), "%s", newline ? newline + 1 : tail);
	return out;
}

int kvp_socket_connect(const char *path, int *out)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd, err;

	if (strlen(path) >= sizeof(address.sun_path))
		return kvp_fail(-ENAMETOOLONG, "a socket's path may have %zu bytes: \"%.200s\"",
				sizeof(address.sun_path) - 1, path);
	memcpy(address.sun_path, path, strlen(path));
	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof(address)) &&
	    !fcntl(fd, F_SETFL, 0)) {
		*out = fd;
		return 0;
	}
	err = errno ? -errno : -EIO;
	if (fd >= 0)
		close(fd);
	return kvp_fail(err, "cannot connect to \"%s\": %s", path, kvp_strerror(err));
}

int kvp_socket_listener(const char *path, pid_t *pid)
{
	struct ucred peer;
	socklen_t len = sizeof(peer);
	int fd = -1, err = kvp_socket_connect(path, &fd);

	if (err)
		return err;
	*pid = getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) ? 0 : peer.pid;
	close(fd);
	return 0;
}
