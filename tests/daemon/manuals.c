/* manuals.c - what is shipped beside the daemon agrees with it. */
#include "tests/daemon/common.h"

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz_-"

/* Each name after @mark in @text stands in @other, between @before and @after. Counts them. */
static int require_all(const char *text, const char *mark, const char *other, const char *before,
		       const char *after)
{
	int count = 0;

	for (; (text = strstr(text, mark)); count++) {
		int len;

		text += strlen(mark);
		len = (int)strspn(text, NAME_LETTERS);
		require_msg(strstr(other, ops_format("%s%.*s%s", before, len, text, after)),
			    "no %s%.*s", before, len, text);
	}
	return count;
}

START_TEST(test_the_manuals_have_every_flag)
{
	char *page = daemon_read_file("man/kvpagerd.8"),
	     *guide = daemon_read_file("docs/daemon.md");
	char *help;

	ops_run("--help", 0, "Usage");
	help = daemon_log(&ops);
	require(require_all(help, "\n  --", page, "\n.It Fl -", "") > 20);
	require(require_all(page, "\n.It Fl -", help, "\n  --", " ") > 20);
	require_all(help, "\n  --", guide, "`--", "");
	free(help);
	free(guide);
	free(page);
}
END_TEST

START_TEST(test_the_docs_have_every_metric)
{
	char *page = daemon_read_file("docs/metrics.md");
	const char *metrics;

	daemon_start(&ops, "--ram 16M --metrics :0");
	metrics = ops_http("/metrics", "");
	require(require_all(metrics, "# TYPE ", page, "\n| `", "` |") > 30);
	require(require_all(page, "\n| `kvpager_", metrics, "# TYPE kvpager_", " ") > 30);
	free(page);
}
END_TEST

START_TEST(test_the_example_loads_also_with_its_tenants)
{
	ops_run("--config deploy/kvpagerd.ini --disk DISK --check", 0, "[tenant default]");
	daemon_write_file(ops_format("%s/batch.password", ops.dir), "p", 1);
	ops_shell(ops_format("sed 's/^;\\([^ ]\\)/\\1/' deploy/kvpagerd.ini >%s", ops.config));
	ops_run("--disk DISK --check", 0, "[tenant batch]\n; with a password");
}
END_TEST

START_TEST(test_mandoc_finds_no_fault)
{
	ops_shell("mandoc -Tlint -Wwarning man/kvpagerd.8");
}
END_TEST

/* It insists on a program that exists, and only warns of much. */
START_TEST(test_systemd_finds_no_fault)
{
	ops_shell(ops_format("sed 's,/usr/local/bin/kvpagerd,/bin/sh,; s,/bin/kill,/bin/sh,' "
			     "deploy/kvpagerd.service >%s/kvpagerd.service",
			     ops.dir));
	ops_shell(
		ops_format("cd %s && systemd-analyze verify --man=no ./kvpagerd.service >said 2>&1 "
			   "&& ! grep kvpagerd said",
			   ops.dir));
}
END_TEST

void ops_add_manual_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "manuals");

	tcase_add_test(tcase, test_the_manuals_have_every_flag);
	tcase_add_test(tcase, test_the_docs_have_every_metric);
	tcase_add_test(tcase, test_the_example_loads_also_with_its_tenants);
	if (ops_has_program("mandoc", 1))
		tcase_add_test(tcase, test_mandoc_finds_no_fault);
	if (ops_has_program("systemd-analyze", 1))
		tcase_add_test(tcase, test_systemd_finds_no_fault);
}
