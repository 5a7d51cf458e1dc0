/* limits.c - nobody can use up another's connections. */
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>

#include "tests/daemon/common.h"

#define STAT "{\"command\": \"stat\"}"
#define LOBBY_SIZE 16
#define CROWD 80

START_TEST(test_a_full_tenant_shuts_out_only_itself)
{
	int fd;

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --max-connections 2 --metrics :0");
	fd = ops_connect(ops.resp);
	assert_contains(ops_exchange(fd, "AUTH pa\r\n", "\n"), "+OK");
	require_error(ops_ask("pa", STAT), -EUSERS, "connections");
	require_ok(ops_ask("pb", STAT));
	require(ops_metric("kvpager_refusals_total{reason=\"tenant_full\"}") == 1);
	close(fd);
	while (ops_figure("a", "resp_connections"))
		usleep(1000);
	require_ok(ops_ask("pa", STAT));
}
END_TEST

START_TEST(test_strangers_crowd_out_only_themselves)
{
	int crowd[CROWD], patient;
	uint32_t nr_idle;

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --max-connections 4 --login-timeout 1h --resp :0");
	nr_idle = daemon_nr_descriptors(&ops);
	patient = ops_connect(ops.socket);
	for (int i = 0; i < CROWD; i++)
		crowd[i] = ops_connect_tcp("RESP");
	for (int i = 0; i <= CROWD - LOBBY_SIZE; i++)
		require(!*ops_exchange(crowd[i], "", NULL));
	require(daemon_nr_descriptors(&ops) <= nr_idle + 3 * LOBBY_SIZE);
	require(recv(patient, &(char){ 0 }, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
	require_ok(ops_ask("pa", STAT));
	close(patient);
	for (int i = 0; i < CROWD; i++)
		close(crowd[i]);
	while (daemon_nr_descriptors(&ops) > nr_idle)
		usleep(1000);
}
END_TEST

START_TEST(test_who_does_not_log_in_is_turned_out)
{
	int fds[2];

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --login-timeout 20ms --metrics :0");
	fds[0] = ops_connect(ops.socket);
	fds[1] = ops_connect(ops.resp);
	for (int i = 0; i < 2; i++) {
		ops_exchange(fds[i], "", NULL);
		close(fds[i]);
	}
	require(ops_metric("kvpager_refusals_total{reason=\"login_timeout\"}") == 2);
}
END_TEST

static void limit_descriptors(const struct test_daemon *daemon)
{
	(void)daemon;
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 256 });
}

START_TEST(test_connections_are_fitted_to_the_descriptors)
{
	ops.before_exec = limit_descriptors;
	daemon_start(&ops, "--ram 16M");
	require(daemon_has_logged(&ops, "the limit of 256 open files allows 38 connections"));
	require(ops_figure("default", "connection_limit") == 38);
}
END_TEST

static uint64_t cpu_ms(void)
{
	struct timespec spent;
	clockid_t clock;

	require(!clock_getcpuclockid(ops.pid, &clock) && !clock_gettime(clock, &spent));
	return spent.tv_sec * 1000 + spent.tv_nsec / 1000000;
}

START_TEST(test_without_descriptors_it_refuses_and_does_not_spin)
{
	struct rlimit former;
	uint64_t before_ms;
	int fd, scraper;

	daemon_start(&ops, "--ram 16M --metrics :0");
	require(!prlimit(ops.pid, RLIMIT_NOFILE, NULL, &former));
	require(!prlimit(ops.pid, RLIMIT_NOFILE,
			 &(struct rlimit){ daemon_nr_descriptors(&ops), former.rlim_max }, NULL));
	for (bool refused = false; !refused;) {
		fd = ops_connect(ops.resp);
		refused = strstr(ops_exchange(fd, "PING\r\n", "\n"), "out of file descriptors");
	}
	/* Now even the spare one is of no use. */
	require(!prlimit(ops.pid, RLIMIT_NOFILE, &(struct rlimit){ 3, former.rlim_max }, NULL));
	fd = ops_connect(ops.resp);
	scraper = ops_connect_tcp("metrics");
	daemon_await_log(&ops, "cannot accept a connection");
	daemon_await_log(&ops, "cannot accept a scraper");
	before_ms = cpu_ms();
	usleep(200000);
	require(cpu_ms() - before_ms < 100);
	require(!prlimit(ops.pid, RLIMIT_NOFILE, &former, NULL));
	assert_contains(ops_exchange(scraper, "GET /health HTTP/1.0\r\n\r\n", NULL), " 200 ");
	require_ok(ops_ask(NULL, STAT));
	close(scraper);
	close(fd);
}
END_TEST

START_TEST(test_a_first_client_needs_only_its_own_descriptor)
{
	struct rlimit limit;
	int fd;

	daemon_start(&ops, "--ram 16M");
	require(!prlimit(ops.pid, RLIMIT_NOFILE, NULL, &limit));
	require(!prlimit(ops.pid, RLIMIT_NOFILE,
			 &(struct rlimit){ daemon_nr_descriptors(&ops) + 3, limit.rlim_max },
			 NULL));
	fd = ops_connect(ops.resp);
	assert_contains(ops_exchange(fd, "PING\r\n", "\n"), "+PONG");
	require(!prlimit(ops.pid, RLIMIT_NOFILE, &limit, NULL));
	close(fd);
}
END_TEST

void ops_add_limit_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "limits");

	tcase_add_test(tcase, test_a_full_tenant_shuts_out_only_itself);
	tcase_add_test(tcase, test_strangers_crowd_out_only_themselves);
	tcase_add_test(tcase, test_who_does_not_log_in_is_turned_out);
	tcase_add_test(tcase, test_connections_are_fitted_to_the_descriptors);
	tcase_add_test(tcase, test_without_descriptors_it_refuses_and_does_not_spin);
	tcase_add_test(tcase, test_a_first_client_needs_only_its_own_descriptor);
}
