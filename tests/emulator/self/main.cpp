/* main.cpp - run the emulator's own tests, each in a process of its own. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/emulator/self/support.h"

static int nr_skipped;

TCase *add_case(Suite *suite, const char *name)
{
	TCase *tcase = tcase_create(name);

	tcase_set_timeout(tcase, 240);
	suite_add_tcase(suite, tcase);
	return tcase;
}

void add_test_if(bool can, const char *reason, TCase *tcase, const TTest *test, int nr_loops)
{
	if (can) {
		tcase_add_loop_test(tcase, test, 0, nr_loops);
		return;
	}
	printf("SKIPPED %d: %s: %s\n", nr_loops, test->name, reason);
	nr_skipped += nr_loops;
}

outcome run_apart(const std::function<void()> &body)
{
	const rlimit no_core = {};
	outcome result;
	char text[4096];
	int ends[2], status;
	pid_t child;

	ck_assert_int_eq(pipe(ends), 0);
	child = fork();
	ck_assert_int_ge(child, 0);
	if (!child) {
		setrlimit(RLIMIT_CORE, &no_core);
		dup2(ends[1], STDERR_FILENO);
		body();
		_exit(0);
	}
	close(ends[1]);
	for (ssize_t len; (len = read(ends[0], text, sizeof(text))) > 0;)
		result.errors.append(text, len);
	close(ends[0]);
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	if (WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV)
		result.errors += "SEGV";
	result.failed = status != 0;
	return result;
}

void require_death(const char *cause, const std::function<void()> &body)
{
	outcome result = run_apart(body);

	ck_assert_msg(result.failed && result.errors.find(cause) != std::string::npos,
		      "expected an end by \"%s\", but got \"%.900s\"", cause,
		      result.errors.c_str());
}

int main()
{
	Suite *suite = suite_create("emulator");
	SRunner *runner = srunner_create(suite);
	int nr_run, nr_failed;

	add_order_tests(suite);
	add_misuse_tests(suite);
	add_stream_tests(suite);
	add_runtime_tests(suite);
	fflush(stdout);
	srunner_run_all(runner, CK_ENV);
	nr_run = srunner_ntests_run(runner);
	nr_failed = srunner_ntests_failed(runner);
	srunner_free(runner);
	printf("%d passed, %d failed, %d skipped\n", nr_run - nr_failed, nr_failed, nr_skipped);
	return nr_failed || !nr_run;
}
