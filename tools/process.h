/* process.h - children that die with this process, and the sockets that they serve. */
#ifndef KVP_TOOLS_PROCESS_H
#define KVP_TOOLS_PROCESS_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* Looks beside this program if @beside, and then on the PATH. */
bool kvp_program_find(const char *name, bool beside, char path[PATH_MAX]);

/*
 * fork(), which leaves 0 in the child's *@pid. The child is killed when the calling thread
 * ends, and does not hear the terminal's signals: its parent decides how it stops.
 */
int kvp_process_fork(pid_t *pid);

/* The same, and runs the program at @argv[0] with both of its outputs in @log_fd. */
int kvp_process_start(const char *const *argv, int log_fd, pid_t *pid);

/*
 * These take a child that has not been waited for, so its id cannot be another's, or 0 for
 * none. They leave 0 in *@pid once it has ended. A @status is as from waitpid().
 */
void kvp_process_signal(pid_t pid, int signal);
bool kvp_process_ended(pid_t *pid, int *status);
/* The status shows whether something else ended it first. */
int kvp_process_kill(pid_t *pid);

struct kvp_process_text {
	char text[256];
};

/* "exited with 1", "died of signal 9 (Killed)". */
struct kvp_process_text kvp_process_describe_end(int status);

/* The last line in the file @log_fd. */
struct kvp_process_text kvp_process_last_words(int log_fd);

/* A blocking stream socket. It fails at once if the listener's backlog is full. */
int kvp_socket_connect(const char *path, int *fd);

/* Who listens at @path. 0: it is outside this PID namespace. */
int kvp_socket_listener(const char *path, pid_t *pid);

#endif
