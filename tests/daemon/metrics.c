/* metrics.c - /metrics and /health. */
#include "tests/daemon/common.h"

#define CROWD 100
#define MAX_SCRAPERS 32

START_TEST(test_promtool_accepts_the_metrics_whatever_the_names)
{
	const char *path, *body;

	ops_configure("[tenant a\"} 1\\ \xc3\xa9\t#]\npassword = p\n" OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 48M --disk DISK --disk-size 24M --metrics :0");
	ops_stock("p", 2, 1);
	body = strstr(ops_http("/metrics", ""), "\r\n\r\n");
	require(body);
	assert_contains(body, "{tenant=\"a\\\"} 1\\\\ \xc3\xa9\t#\",op=\"put\"} 2\n");
	path = ops_format("%s/metrics", ops.dir);
	daemon_write_file(path, body + 4, strlen(body + 4));
	ops_shell(ops_format("promtool check metrics <%s", path));
}
END_TEST

START_TEST(test_figures_are_by_tier_and_tenant)
{
	int fd;

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 16M --metrics :0");
	ops_stock("pa", 5, 1);
	daemon_stop(&ops, SIGTERM);
	daemon_start(&ops, "--ram 32M --disk DISK --disk-size 16M --metrics :0");
	require(ops_count("pa", 5, 1) == 5 && ops_count("pa", 2, 1) == 2);
	require(ops_metric("kvpager_hits_total{tenant=\"a\",tier=\"disk\"}") == 5);
	require(ops_metric("kvpager_hits_total{tenant=\"a\",tier=\"ram\"}") == 2);
	require(ops_metric("kvpager_hits_total{tenant=\"b\",tier=\"ram\"}") == 0);
	require(ops_metric("kvpager_limit_bytes{tenant=\"b\",tier=\"disk\"}") == 8 * MIB);
	require(ops_metric("kvpager_used_bytes{tenant=\"a\",tier=\"disk\"}") >=
		5 * OPS_BLOCK_BYTES);
	require(ops_metric("kvpager_batch_duration_seconds_bucket{tenant=\"a\",op=\"get\","
			   "tier=\"disk\",le=\"+Inf\"}") == 5);
	fd = ops_connect(ops.socket);
	ops_exchange(fd, ops_format("%0200d", 1), NULL);
	close(fd);
	while (ops_metric("kvpager_anonymous_connections{protocol=\"native\"}") != 0)
		usleep(1000);
	require(ops_metric("kvpager_anonymous_offences_total{kind=\"malformed\"}") == 1);
}
END_TEST

START_TEST(test_a_password_guards_the_metrics_but_not_the_health)
{
	ops_configure("metrics-password = s3:x");
	daemon_start(&ops, "--ram 16M --metrics localhost:0");
	assert_contains(ops_http("/health", ""), " 200 ");
	assert_contains(ops_http("/other", ""), " 404 ");
	assert_contains(ops_http("/metrics", ""), " 401 ");
	assert_contains(ops_http("/metrics", "Authorization: Bearer s3\r\n"), " 401 ");
	assert_contains(ops_http("/metrics", "Authorization: Basic !\r\n"), " 401 ");
	assert_contains(ops_http("/metrics", "Authorization: Bearer s3:x\r\n"), "kvpager_");
	assert_contains(ops_http("/metrics?a", "Authorization: Basic dTpzMzp4\r\n"), "kvpager_");
	ops_reload("metrics-password = new", "reloaded");
	assert_contains(ops_http("/metrics", "Authorization: Bearer s3:x\r\n"), " 401 ");
}
END_TEST

START_TEST(test_idle_scrapers_are_bounded_and_delay_nobody)
{
	int crowd[CROWD];
	uint32_t nr_idle;

	daemon_start(&ops, "--ram 16M --metrics :0");
	nr_idle = daemon_nr_descriptors(&ops);
	for (int i = 0; i < CROWD; i++) {
		crowd[i] = ops_connect_tcp("metrics");
		require(write(crowd[i], "GET /met", 8) == 8);
	}
	assert_contains(ops_http("/health", ""), " 200 ");
	require(daemon_nr_descriptors(&ops) <= nr_idle + MAX_SCRAPERS + 2);
	ops_stock(NULL, 2, 1);
	daemon_stop(&ops, SIGTERM);
	for (int i = 0; i < CROWD; i++)
		close(crowd[i]);
}
END_TEST

void ops_add_metrics_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "metrics");

	if (ops_has_program("promtool", 1))
		tcase_add_test(tcase, test_promtool_accepts_the_metrics_whatever_the_names);
	tcase_add_test(tcase, test_figures_are_by_tier_and_tenant);
	tcase_add_test(tcase, test_a_password_guards_the_metrics_but_not_the_health);
	tcase_add_test(tcase, test_idle_scrapers_are_bounded_and_delay_nobody);
}
