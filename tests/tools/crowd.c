/* crowd.c - kvpager load --daemon, end to end, on real daemons. */
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/daemon.h"
#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"

/* Light on the CPU, and with so few prompts that they are soon shared. */
#define LIGHT "--json --context 256 --prompts 4 --block-bytes 64K --think 2ms "
#define PATIENT "--deadline 60 --hang 100 "
#define OWN "--start kvpagerd --daemon-ram 64M "

static struct test_daemon server;
static struct kvp_child child;

static void prepare(void)
{
	daemon_prepare(&server, NULL);
}

static void finish(void)
{
	daemon_finish(&server);
}

__attribute__((format(printf, 1, 2))) static void start_load(const char *format, ...)
{
	char line[1000];
	int len = snprintf(line, sizeof(line), "load --daemon %s ", server.socket);
	va_list args;

	va_start(args, format);
	vsnprintf(line + len, sizeof(line) - len, format, args);
	va_end(args);
	kvp_child_start(&child, line);
}

static json_t *await_report(int status)
{
	kvp_child_finish(&child, status);
	return kvp_child_json(&child);
}

static void require_some(const json_t *report, const char *key)
{
	require_msg(kvp_json_number(report, key) > 0, "no %s in %.3000s", key, child.out);
}

static void require_failure(const char *cause)
{
	json_t *report = await_report(1);

	assert_contains(kvp_json_text(report, "error"), cause);
	json_decref(report);
}

/* The load's own, in the order of their start: its daemon first, if it has one. */
static void await_children(pid_t *pids, int count)
{
	char path[64], text[256];
	int found = 0;

	snprintf(path, sizeof(path), "/proc/%d/task/%d/children", child.pid, child.pid);
	while (found < count) {
		FILE *file = fopen(path, "re");
		char *rest = text;

		require(file);
		text[fread(text, 1, sizeof(text) - 1, file)] = '\0';
		fclose(file);
		for (found = 0; found < count && (pids[found] = (pid_t)strtol(rest, &rest, 10));)
			found++;
		usleep(5000);
	}
}

START_TEST(test_its_own_daemon_gets_the_settings_file_and_keeps_a_log)
{
	static const char settings[] = "ram = 48M\n";
	char path[sizeof(server.dir) + 16], *log;

	snprintf(path, sizeof(path), "%s/own.log", server.dir);
	daemon_write_file(server.config, settings, strlen(settings));
	start_load(LIGHT PATIENT "--clients 2 --seconds 0 --start kvpagerd --daemon-config %s "
				 "--daemon-log %s",
		   server.config, path);
	json_decref(await_report(0));
	log = daemon_read_file(path);
	assert_contains(log, "48.0 MiB");
	free(log);
}
END_TEST

START_TEST(test_the_text_report_gives_the_verdict)
{
	start_load(OWN PATIENT
		   "--context 256 --prompts 4 --block-bytes 64K --clients 2 --seconds 0 %s",
		   _i ? "--wrong-byte" : "--kill-clients 1s");
	kvp_child_finish(&child, _i);
	assert_contains(child.out, "clients      2, threads 1");
	assert_contains(child.out, _i ? "result       FAILED" : "result       ok");
	ck_assert_int_eq(!strstr(child.out, "comparisons, 0 mismatches"), _i);
}
END_TEST

START_TEST(test_a_running_daemon_is_shared_and_left_as_it_was)
{
	json_t *report;

	daemon_start(&server, "--ram 64M");
	start_load(LIGHT PATIENT "--clients 3 --threads 2 --seconds 0.4 --kill-clients 50ms "
				 "--stop-clients 100ms --rogues 2 --verify-rate 1");
	report = await_report(0);
	ck_assert_double_eq(kvp_json_number(report, "mismatches"), 0);
	ck_assert_double_eq(kvp_json_number(report, "daemon_failures"), 0);
	require_some(report, "verified_probes");
	require_some(report, "prefix_blocks_from_daemon");
	require_some(report, "hit_blocks");
	require_some(report, "client_kills");
	require_some(report, "client_stops");
	require_some(json_object_get(report, "daemon_after"), "descriptors");
	require_some(json_object_get(report, "match_ms"), "p99");
	json_decref(report);
}
END_TEST

/* KVP_TEST_CROWD_SECONDS makes it 64 clients, for that long. */
START_TEST(test_clients_and_daemon_are_killed_at_random)
{
	const char *seconds = getenv("KVP_TEST_CROWD_SECONDS");
	json_t *report;

	start_load("%s --seconds %s --seed %" PRIu64 " --chaos " OWN
		   "--daemon-disk %s --daemon-disk-size 64M --hang 100",
		   seconds ? "--json --quiet --clients 64" :
			     LIGHT "--clients 6 --deadline 200ms --kill-clients 50ms "
				   "--stop-clients 200ms --kill-daemon 250ms --stop-daemon 500ms",
		   seconds ? seconds : "2", test_seed(0), server.disk);
	report = await_report(0);
	ck_assert_double_eq(kvp_json_number(report, "mismatches"), 0);
	require_some(report, "verified");
	require_some(report, "client_kills");
	require_some(report, "daemon_kills");
	require_some(report, "pagers_audited");
	json_decref(report);
}
END_TEST

START_TEST(test_a_planted_wrong_byte_fails_the_load)
{
	json_t *report;

	start_load(LIGHT PATIENT OWN "--clients 2 --seconds 0 --wrong-%s", _i ? "byte" : "token");
	report = await_report(1);
	require_some(report, "mismatches");
	assert_contains(child.err, _i ? "with other bytes" : "mismatch in sequence");
	json_decref(report);
}
END_TEST

START_TEST(test_a_call_that_waits_for_a_stopped_daemon_is_a_hang)
{
	pid_t client;

	daemon_start(&server, "--ram 64M");
	start_load(LIGHT "--clients 1 --seconds 200 --deadline 200 --hang 300ms");
	await_children(&client, 1);
	daemon_freeze(&server);
	require_failure("a hang: client 0");
	daemon_thaw(&server);
}
END_TEST

START_TEST(test_a_death_that_the_load_did_not_cause_fails_it)
{
	pid_t pids[2];

	start_load(LIGHT PATIENT OWN "--clients 1 --seconds 200");
	await_children(pids, 2);
	require(!kill(pids[_i], SIGKILL));
	require_failure(_i ? "client 0 died of signal 9" : "the daemon died of signal 9");
}
END_TEST

START_TEST(test_its_children_die_with_it)
{
	pid_t pids[4];
	int status;

	require(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	start_load(LIGHT PATIENT OWN "--clients 2 --rogues 1 --seconds 200");
	await_children(pids, ARRAY_SIZE(pids));
	require(!kill(child.pid, SIGKILL));
	kvp_child_finish(&child, 128 + SIGKILL);
	for (size_t i = 0; i < ARRAY_SIZE(pids); i++)
		require(waitpid(pids[i], &status, 0) == pids[i]);
}
END_TEST

START_TEST(test_a_trace_runs_through_a_daemon_and_is_warm_the_second_time)
{
	char path[320];
	FILE *file;

	snprintf(path, sizeof(path), "%s/trace", server.dir);
	require((file = fopen(path, "we")));
	for (int i = 0; i < 10; i++)
		fprintf(file,
			"{\"timestamp\": %d, \"input_length\": 1536, \"output_length\": 1, "
			"\"hash_ids\": [0, 1, %d]}\n",
			i, i + 2);
	require(!fclose(file));
	daemon_start(&server, "--ram 64M");
	for (int warm = 0; warm < 2; warm++) {
		json_t *report;

		start_load("--json --trace %s", path);
		report = await_report(0);
		ck_assert_double_eq(kvp_json_number(report, "hit_blocks"), warm ? 30 : 18);
		ck_assert_double_eq(kvp_json_number(report, "cached_blocks"), 12);
		json_decref(report);
	}
	start_load("--json --trace %s --wrong-byte", path);
	require_failure("wrong results");
}
END_TEST

static void require_refusal(const char *flags, const char *cause)
{
	start_load("%s", flags);
	kvp_child_finish(&child, 2);
	assert_contains(child.err, cause);
	ck_assert_str_eq(child.out, "");
}

START_TEST(test_what_makes_no_sense_is_refused)
{
	require_refusal("", "cannot connect to");
	require_refusal("--kill-daemon 1", "--kill-daemon needs --start");
	require_refusal("--policy h2o", "choose from exact");
	require_refusal("--device cuda", "unknown option '--device'");
	require_refusal("--start /nonexistent/kvpagerd", "cannot run");
	require_refusal("--trace - --disk DIR", "--disk does not go with --daemon");
	start_load("--json --start kvpagerd --daemon-ram 1K");
	require_failure("as it started");
	daemon_start(&server, "--ram 64M");
	require_refusal("--start kvpagerd", "already");
}
END_TEST

TCase *kvp_crowd_case(void)
{
	TCase *tcase = tcase_create("crowd");

	tcase_add_checked_fixture(tcase, prepare, finish);
	tcase_add_test(tcase, test_a_running_daemon_is_shared_and_left_as_it_was);
	tcase_add_test(tcase, test_clients_and_daemon_are_killed_at_random);
	if (HUNTING_RACES) {
		kvp_skip_tests(11,
			       "failures of the daemon's load, which give TSan no further race");
		return tcase;
	}
	tcase_add_loop_test(tcase, test_a_planted_wrong_byte_fails_the_load, 0, 2);
	tcase_add_test(tcase, test_a_trace_runs_through_a_daemon_and_is_warm_the_second_time);
	tcase_add_test(tcase, test_its_own_daemon_gets_the_settings_file_and_keeps_a_log);
	tcase_add_loop_test(tcase, test_the_text_report_gives_the_verdict, 0, 2);
	tcase_add_test(tcase, test_what_makes_no_sense_is_refused);
	if (access("/proc/thread-self/children", R_OK)) {
		kvp_skip_tests(4, "this kernel does not list a process's children");
		return tcase;
	}
	tcase_add_test(tcase, test_a_call_that_waits_for_a_stopped_daemon_is_a_hang);
	tcase_add_loop_test(tcase, test_a_death_that_the_load_did_not_cause_fails_it, 0, 2);
	tcase_add_test(tcase, test_its_children_die_with_it);
	return tcase;
}
