/* changes.c - watching and changing a running daemon. */
#include "pager/client/client.h"
#include "tests/daemon/common.h"

#define STAT "{\"command\": \"stat\"}"

static void require_ram(uint64_t a_mib, uint64_t b_mib)
{
	ck_assert_uint_eq(ops_figure("a", "ram_limit_bytes"), a_mib * MIB);
	ck_assert_uint_eq(ops_figure("b", "ram_limit_bytes"), b_mib * MIB);
}

START_TEST(test_set_moves_ram_and_gives_it_back)
{
	struct kvp_child child = { 0 };
	uint64_t full_bytes;

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 96M");
	ops_stock("pa", 512, 1);
	full_bytes = daemon_resident_bytes(&ops);
	kvp_child_run(&child, 0, ops_format("set --daemon %s --tenant b --ram 80M", ops.socket));
	require_ram(16, 80);
	require(ops_figure("a", "ram_used_bytes") <= 16 * MIB && ops_count("pa", 512, 1));
	require(IS_SANITIZED || daemon_resident_bytes(&ops) < full_bytes - 12 * MIB);
	kvp_child_run(&child, 2, ops_format("set --daemon %s --ram 64M", ops.socket));
	assert_contains(child.err, "quotas add up to 80.0 MiB");
	kvp_child_run(&child, 2, ops_format("set --daemon %s --tenant c --ram 20M", ops.socket));
	require_ram(16, 80);
	kvp_child_run(&child, 0, ops_format("set --daemon %s --ram 100M", ops.socket));
	require_ram(20, 80);
}
END_TEST

START_TEST(test_a_reload_applies_all_or_nothing)
{
	ops_configure("ram = 64M\n" OPS_TWO_TENANTS);
	daemon_start(&ops, "--metrics :0");
	ops_stock("pa", 3, 1);
	ops_reload("ram = 80M\nmax-connections = 9\n[tenant b]\npassword = pb\nram = 20M\n"
		   "[tenant a]\npassword = new\n[tenant c]\npassword = pc",
		   "reloaded");
	require(daemon_has_logged(&ops, "the change of max-connections needs a restart") &&
		daemon_has_logged(&ops, "the new tenant \"c\" needs a restart"));
	require_ram(60, 20);
	require_error(ops_ask("pa", STAT), -EACCES, "password");
	ops_reload("ram = 64M\n" OPS_TWO_TENANTS "oops", "line 6: expected KEY = VALUE");
	require_ram(60, 20);
	require(ops_count("new", 3, 1) == 3);
	ops_reload("ram = 80M\n[tenant a]\npassword = new", "reloaded");
	require_error(ops_ask("pb", STAT), -EACCES, "password");
	require(ops_metric("kvpager_reloads_total{result=\"failed\"}") == 1);
	require(!unlink(ops.config) && !mkfifo(ops.config, 0600) && !kill(ops.pid, SIGHUP));
	daemon_await_log(&ops, "is read only once; the old settings stay");
}
END_TEST

/* Opening it would hold the thread that takes signals, so the daemon could not be stopped. */
START_TEST(test_a_reload_does_not_wait_for_a_pipe_of_passwords)
{
	static const char *const configs[] = { "password-file = secret",
					       "[tenant a]\npassword-file = secret",
					       "password = pa\nmetrics-password-file = secret" };
	const char *path = ops_format("%s/secret", ops.dir);

	daemon_write_file(path, "pa", 2);
	ops_configure(configs[_i]);
	daemon_start(&ops, "--ram 16M");
	require(!unlink(path) && !mkfifo(path, 0600) && !kill(ops.pid, SIGHUP));
	daemon_await_log(&ops, "is read only once; the old settings stay");
	require_ok(ops_ask("pa", STAT));
}
END_TEST

START_TEST(test_bad_requests_are_refused_by_name)
{
	daemon_start(&ops, "--ram 16M");
	require_error(ops_ask(NULL, "{"), -EINVAL, "a bad control request");
	require_error(ops_ask(NULL, "{\"command\": \"dance\"}"), -EINVAL, "choose stat or set");
	require_error(ops_ask(NULL, "{\"command\": \"set\", \"ram_bytes\": -1}"), -EINVAL,
		      "above 0");
	require_error(ops_ask(NULL, "{\"command\": \"set\", \"ram_bytes\": 1}"), -EINVAL, "least");
	require_error(ops_ask(NULL, "{\"command\": \"set\", \"disk\": 1}"), -EINVAL, "disk");
}
END_TEST

START_TEST(test_a_tenant_sees_only_itself)
{
	struct kvp_child child = { 0 };
	char *reply;

	ops_configure("socket-mode = 666\n" OPS_TWO_TENANTS);
	daemon_start(&ops, "--ram 32M");
	ops_become(60001);
	require_ok(kvp_client_control(ops.socket, "pb", UINT64_C(60000000000), STAT, &reply));
	ops_become(0);
	require(strstr(reply, "\"name\":\"b\"") && !strstr(reply, "\"name\":\"a\""));
	free(reply);
	kvp_child_run(&child, 0, ops_format("stat --daemon %s", ops.socket));
	require(strstr(child.out, "tenant a\n") && strstr(child.out, "tenant b\n"));
}
END_TEST

START_TEST(test_stat_shows_what_clients_did)
{
	struct kvp_child child = { 0 };
	json_t *report, *tenant;

	kvp_child_run(&child, 1, ops_format("stat --daemon %s", ops.socket));
	daemon_start(&ops, "--ram 16M");
	ops_stock(NULL, 3, 1);
	require(ops_count(NULL, 4, 1) == 3);
	kvp_child_run(&child, 0, ops_format("stat --daemon %s --json", ops.socket));
	report = kvp_child_json(&child);
	tenant = json_array_get(json_object_get(report, "tenants"), 0);
	require(kvp_json_number(tenant, "get_blocks") == 4 &&
		kvp_json_number(tenant, "get_failed") == 1 &&
		kvp_json_number(tenant, "put_bytes") == 3 * OPS_BLOCK_BYTES);
	json_decref(report);
	kvp_child_run(&child, 0,
		      ops_format("stat --daemon %s --watch --interval 10ms --count 2", ops.socket));
	assert_contains(child.out, "    75     0     0    25 ");
	assert_contains(child.out, "     0     -     -     -     -     -\n");
}
END_TEST

START_TEST(test_watching_outlasts_a_restart)
{
	struct kvp_child child = { 0 };
	struct stat printed = { 0 };

	kvp_child_start(&child, ops_format("stat --daemon %s --watch --interval 10ms", ops.socket));
	kvp_child_await(&child, "the daemon at");
	daemon_start(&ops, "--ram 16M");
	while (!fstat(child.out_fd, &printed) && !printed.st_size)
		usleep(1000);
	daemon_stop(&ops, SIGKILL);
	daemon_start(&ops, "--ram 16M");
	kvp_child_await(&child, "the daemon has restarted");
	kill(child.pid, SIGTERM);
	kvp_child_finish(&child, 128 + SIGTERM);
}
END_TEST

void ops_add_change_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "changes");

	tcase_add_test(tcase, test_set_moves_ram_and_gives_it_back);
	tcase_add_test(tcase, test_a_reload_applies_all_or_nothing);
	tcase_add_loop_test(tcase, test_a_reload_does_not_wait_for_a_pipe_of_passwords, 0, 3);
	tcase_add_test(tcase, test_bad_requests_are_refused_by_name);
	if (ops_is_root(1))
		tcase_add_test(tcase, test_a_tenant_sees_only_itself);
	tcase_add_test(tcase, test_stat_shows_what_clients_did);
	tcase_add_test(tcase, test_watching_outlasts_a_restart);
}
