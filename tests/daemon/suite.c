/* suite.c - the suite for running kvpagerd. */
#include <stdarg.h>
#include <sys/prctl.h>

#include "tests/daemon/common.h"

struct test_daemon ops;

static void prepare(void)
{
	daemon_prepare(&ops, NULL);
}

static void finish(void)
{
	daemon_finish(&ops);
}

TCase *ops_case(Suite *suite, const char *name)
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, prepare, finish);
	return tcase;
}

const char *ops_format(const char *format, ...)
{
	static char texts[8][4096];
	static unsigned int turn;
	char *text = texts[turn++ % ARRAY_SIZE(texts)];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(texts[0]), format, args);
	va_end(args);
	return text;
}

bool ops_has_program(const char *program, int nr_tests)
{
	if (!access(ops_format("/usr/bin/%s", program), X_OK) ||
	    !access(ops_format("/usr/local/bin/%s", program), X_OK))
		return true;
	kvp_skip_tests(nr_tests, ops_format("%s is not installed", program));
	return false;
}

bool ops_is_root(int nr_tests)
{
	if (geteuid())
		kvp_skip_tests(nr_tests, "only root can connect to the daemon as other users");
	return !geteuid();
}

void ops_configure(const char *text)
{
	daemon_write_file(ops.config, text, strlen(text));
}

void ops_run(const char *flags, int status, const char *text)
{
	daemon_spawn(&ops, flags);
	if (daemon_wait(&ops) != status || !daemon_has_logged(&ops, text))
		daemon_fail(&ops, "should have ended otherwise, with", text);
}

void ops_reload(const char *config, const char *awaited)
{
	struct stat info;

	ops_configure(config);
	require(!stat(ops.log, &info));
	ops.log_start_bytes = info.st_size;
	require(!kill(ops.pid, SIGHUP));
	daemon_await_log(&ops, awaited);
}

void ops_shell(const char *command)
{
	require_msg(!system(command), "failed: %s", command);
}

/* A change of user would keep the leak checker from looking at this process. */
void ops_become(uid_t uid)
{
	require(!seteuid(0) && !seteuid(uid) && !prctl(PR_SET_DUMPABLE, 1));
}

Suite *kvp_daemon_suite(void)
{
	Suite *suite = suite_create("daemon");

	if (HUNTING_RACES) {
		kvp_skip_tests(2, "the daemon's settings and manuals, which need no threads");
	} else {
		ops_add_settings_tests(suite);
		ops_add_manual_tests(suite);
	}
	ops_add_socket_tests(suite);
	ops_add_tenant_tests(suite);
	ops_add_limit_tests(suite);
	ops_add_change_tests(suite);
	ops_add_metrics_tests(suite);
	return suite;
}
