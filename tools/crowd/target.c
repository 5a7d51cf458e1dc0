/* target.c - the daemon under load: the load's own child, or one that it only watches. */
#include "tools/crowd/target.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/text.h"
#include "pager/client/client.h"
#include "tools/load/interrupt.h"
#include "tools/process.h"

#define POLL_US 5000
/* To read a large store's index, or to flush its RAM. */
#define MIN_PATIENCE_SECONDS 60
#define LOG_TAIL_BYTES 8192

/* Workers that a daemon starts when it first needs them, and keeps. */
#define THREAD_SLACK 8
/* Their stacks, and the allocator's arenas and cached stacks. */
#define MAPPING_SLACK 128
/* A pager maps its budget piece by piece. */
#define BUDGET_BYTES_PER_MAPPING MIB
/* The program, its stacks, and what the allocator has not given back. */
#define RESIDENT_SLACK_BYTES (32 * MIB)

static uint64_t patience_ns(const struct kvp_target *target)
{
	return kvp_max(kvp_seconds_ns(target->board->config->hang_seconds),
		       kvp_seconds_ns(MIN_PATIENCE_SECONDS));
}

int kvp_target_start(struct kvp_target *target)
{
	const struct kvp_crowd_config *config = target->board->config;
	char program[PATH_MAX], ram[24], disk[24];
	const char *const flags[][2] = {
		{ "--config", config->daemon_config },
		{ "--socket", config->socket },
		{ "--ram", config->daemon_ram_bytes ? ram : NULL },
		{ "--disk", config->daemon_disk_dir },
		{ "--disk-size", config->daemon_disk_bytes ? disk : NULL },
	};
	const char *argv[2 * ARRAY_SIZE(flags) + 2] = { config->program };
	size_t argc = 1;

	if (!strchr(config->program, '/')) {
		if (!kvp_program_find(config->program, true, program))
			return kvp_fail(-ENOENT,
					"\"%.200s\" is neither beside kvpager nor on the PATH",
					config->program);
		argv[0] = program;
	}
	snprintf(ram, sizeof(ram), "%" PRIu64, config->daemon_ram_bytes);
	snprintf(disk, sizeof(disk), "%" PRIu64, config->daemon_disk_bytes);
	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		if (!flags[i][1])
			continue;
		argv[argc++] = flags[i][0];
		argv[argc++] = flags[i][1];
	}
	target->started_ns = kvp_now_ns();
	target->board->era = target->started_ns;
	return kvp_process_start(argv, target->log_fd, &target->child);
}

static int ended(const struct kvp_target *target, int status, const char *when)
{
	return kvp_fail(-EIO, "the daemon %s %s: %s", kvp_process_describe_end(status).text, when,
			kvp_process_last_words(target->log_fd).text);
}

int kvp_target_watch(struct kvp_target *target)
{
	pid_t listener;
	int status;

	if (kvp_process_ended(&target->child, &status))
		return ended(target, status, target->started_ns ? "as it started" : "by itself");
	if (!target->child || !target->started_ns)
		return 0;
	if (!kvp_socket_listener(target->board->config->socket, &listener))
		target->started_ns = 0;
	else if (kvp_now_ns() - target->started_ns > patience_ns(target))
		return kvp_fail(-ETIMEDOUT, "a hang: the daemon has not started to listen");
	return 0;
}

int kvp_target_kill(struct kvp_target *target)
{
	int status;

	target->board->era = KVP_NO_ERA;
	status = kvp_process_kill(&target->child);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ?
		       0 :
		       ended(target, status, "by itself");
}

static uint64_t total(const json_t *tenants, const char *key)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < json_array_size(tenants); i++)
		sum += json_integer_value(json_object_get(json_array_get(tenants, i), key));
	return sum;
}

static int ask_account(const struct kvp_target *target, struct kvp_holdings *holdings)
{
	const struct kvp_crowd_config *config = target->board->config;
	json_t *account, *tenants;
	char *reply;
	int err = kvp_client_control(config->socket, config->password, patience_ns(target),
				     "{\"command\": \"stat\"}", &reply);

	if (err)
		return err;
	account = json_loads(reply, 0, NULL);
	tenants = json_object_get(account, "tenants");
	holdings->connections = kvp_excess(total(tenants, "native_connections"), 1) +
				total(tenants, "resp_connections");
	holdings->buffer_bytes = total(tenants, "buffer_bytes");
	holdings->budget_bytes = total(tenants, "ram_limit_bytes");
	json_decref(account);
	free(reply);
	return holdings->budget_bytes ? 0 :
					kvp_fail(-EPROTO, "the daemon's figures have no budget");
}

/* The pause lets the daemon forget the connection that asked. */
static int take_stock(const struct kvp_target *target, struct kvp_holdings *holdings)
{
	pid_t pid = target->child;
	int err = pid ? 0 : kvp_socket_listener(target->board->config->socket, &pid);

	*holdings = (struct kvp_holdings){ 0 };
	if (!err)
		err = ask_account(target, holdings);
	usleep(4 * POLL_US);
	holdings->known = !err && pid && kvp_census_take(pid, &holdings->census);
	return err;
}

static int open_log(struct kvp_target *target, const char *path)
{
	int err;

	target->log_fd = path ? open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600) :
				memfd_create("log", MFD_CLOEXEC);
	if (target->log_fd >= 0)
		return 0;
	err = -errno;
	return kvp_fail(err, "cannot open the daemon's log \"%.300s\": %s", path ? path : "",
			kvp_strerror(err));
}

static int open_own(struct kvp_target *target)
{
	const struct kvp_crowd_config *config = target->board->config;
	pid_t listener;
	int err = kvp_socket_listener(config->socket, &listener);

	if (!err)
		return kvp_fail(-EEXIST,
				"something listens at \"%s\" already; leave --start out to use it",
				config->socket);
	if (err != -ENAMETOOLONG)
		err = open_log(target, config->daemon_log);
	if (!err)
		err = kvp_target_start(target);
	while (!err && target->started_ns) {
		usleep(POLL_US);
		err = kvp_interrupts_seen() ? kvp_fail(-EINTR, "interrupted") :
					      kvp_target_watch(target);
	}
	return err;
}

int kvp_target_open(struct kvp_target *target, struct kvp_board *board)
{
	int err;

	*target = (struct kvp_target){ .board = board, .log_fd = -1 };
	err = board->config->program ? open_own(target) : 0;
	if (!err)
		err = take_stock(target, &target->before);
	if (!err && !target->child && target->before.connections)
		target->unjudged = "it has other clients";
	return err;
}

void kvp_target_close(struct kvp_target *target)
{
	kvp_process_kill(&target->child);
	if (target->log_fd >= 0)
		close(target->log_fd);
	target->log_fd = -1;
}

int kvp_holdings_check(const struct kvp_holdings *before, const struct kvp_holdings *after)
{
	const struct kvp_census *old = &before->census, *new = &after->census;
	bool known = before->known && after->known, plain = known && !new->sanitized;
	const struct {
		bool applies;
		const char *what;
		uint64_t value, limit;
	} checks[] = {
		{ true, "connections", after->connections, 0 },
		{ true, "bytes of buffers", after->buffer_bytes, before->buffer_bytes },
		{ known, "descriptors", new->descriptors, old->descriptors },
		{ known, "shared mappings", new->shared_mappings, old->shared_mappings },
		{ known, "threads", new->threads, old->threads + THREAD_SLACK },
		{ plain, "mappings", new->mappings,
		  old->mappings + MAPPING_SLACK + after->budget_bytes / BUDGET_BYTES_PER_MAPPING },
		{ plain, "resident bytes", new->resident_bytes,
		  after->budget_bytes + RESIDENT_SLACK_BYTES },
	};
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(checks); i++)
		if (checks[i].applies)
			err = kvp_census_check("with its clients gone, the daemon", checks[i].what,
					       checks[i].value, checks[i].limit);
	return err;
}

/* The daemon gets as long as a call to notice that they have gone. */
static int find_leak(struct kvp_target *target)
{
	uint64_t limit_ns = kvp_now_ns() + kvp_seconds_ns(target->board->config->hang_seconds);

	for (;;) {
		bool late = kvp_now_ns() > limit_ns;
		int err = kvp_target_watch(target);

		if (!err)
			err = take_stock(target, &target->after);
		if (err || target->unjudged)
			return err;
		err = kvp_holdings_check(&target->before, &target->after);
		if (!err || late)
			return err;
	}
}

static int terminate(struct kvp_target *target)
{
	uint64_t limit_ns = kvp_now_ns() + patience_ns(target);
	int status;

	kvp_process_signal(target->child, SIGTERM);
	while (!kvp_process_ended(&target->child, &status)) {
		if (kvp_now_ns() > limit_ns)
			return kvp_fail(-ETIMEDOUT, "a hang: the daemon has not obeyed SIGTERM");
		usleep(POLL_US);
	}
	return status ? ended(target, status, "on SIGTERM") : 0;
}

int kvp_target_finish(struct kvp_target *target)
{
	int err = find_leak(target);

	return err || !target->child ? err : terminate(target);
}

void kvp_target_show_log(const struct kvp_target *target)
{
	char tail[LOG_TAIL_BYTES + 1], *rest = tail;
	struct stat file;
	ssize_t len;

	if (target->log_fd < 0 || target->board->config->daemon_log || fstat(target->log_fd, &file))
		return;
	len = pread(target->log_fd, tail, LOG_TAIL_BYTES,
		    (off_t)kvp_excess(file.st_size, LOG_TAIL_BYTES));
	tail[len > 0 ? len : 0] = '\0';
	for (const char *line; (line = strtok_r(rest, "\n", &rest));) {
		fputs("  | ", stderr);
		kvp_text_print(stderr, line);
		fputc('\n', stderr);
	}
}
