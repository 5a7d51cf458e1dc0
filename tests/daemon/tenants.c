/* tenants.c - who gets which tenant, and what one can do to another. */
#include <sys/resource.h>

#include "tests/daemon/common.h"

#define STAT "{\"command\": \"stat\"}"

static uint64_t store_bytes(const char *folder)
{
	struct stat info;

	require(!stat(ops_format("%s/%s/kvpager.store", ops.disk, folder), &info));
	return info.st_size;
}

START_TEST(test_users_get_their_own_tenants)
{
	ops_configure("socket-mode = 666\n[tenant a]\nusers = 60001\n[tenant b]\nusers = 60002");
	daemon_start(&ops, "--ram 32M");
	ops_become(60001);
	ops_stock(NULL, 3, 1);
	require_error(ops_ask(NULL, "{\"command\": \"set\", \"ram_bytes\": 99999999}"), -EACCES,
		      "only the daemon's user");
	require_error(ops_ask(NULL, "{\"command\": \"stat\", \"tenant\": \"b\"}"), -EACCES,
		      "itself");
	require_error(ops_ask(NULL, "{\"command\": \"stat\", \"tenant\": \"z\"}"), -EACCES,
		      "itself");
	ops_become(60002);
	require(!ops_count(NULL, 3, 1));
	ops_stock(NULL, 3, 2);
	ops_become(60003);
	require_error(ops_ask(NULL, STAT), -EACCES, "uid 60003");
	ops_become(60001);
	require(ops_count(NULL, 3, 1) == 3);
	ops_become(0);
	require(ops_figure("b", "put_blocks") == 3);
}
END_TEST

START_TEST(test_a_wide_socket_admits_others_unless_there_is_a_password)
{
	ops_configure("");
	daemon_start(&ops, "--ram 16M --socket-mode 666");
	ops_become(60001);
	require_ok(ops_ask(NULL, STAT));
	ops_become(0);
	ops_reload("password = p", "reloaded");
	ops_become(60001);
	require_error(ops_ask(NULL, STAT), -EACCES, "password");
	require_ok(ops_ask("p", STAT));
	ops_become(0);
}
END_TEST

START_TEST(test_tcp_has_no_credentials)
{
	int fd;

	ops_configure(ops_format("[tenant mine]\nusers = %u\n" OPS_TWO_TENANTS, geteuid()));
	daemon_start(&ops, "--ram 48M --resp 127.0.0.1:0");
	fd = ops_connect_tcp("RESP");
	assert_contains(ops_exchange(fd, "GET k\r\n", "\n"), "-NOAUTH");
	require(*ops_exchange(fd, "AUTH mine pa\r\n", "\n") == '-');
	require(*ops_exchange(fd, "AUTH b pa\r\n", "\n") == '-');
	assert_contains(ops_exchange(fd, "AUTH a pa\r\n", "\n"), "+OK");
	assert_contains(ops_exchange(fd, "SET k v\r\n", "\n"), "+OK");
	assert_contains(ops_exchange(fd, "AUTH default pb\r\n", "\n"), "+OK");
	assert_contains(ops_exchange(fd, "EXISTS k\r\n", "\n"), ":0");
	require(!ops_figure("a", "resp_connections") && ops_figure("b", "resp_connections") == 1);
	close(fd);
}
END_TEST

START_TEST(test_a_flood_evicts_nothing_of_another_and_keeps_to_its_quotas)
{
	const char *const flags = "--ram 32M --disk DISK --disk-size 32M";
	uint64_t used_bytes;

	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, flags);
	ops_stock("pa", 32, 1);
	ops_stock("pb", 400, 2);
	require(ops_figure("b", "ram_evictions") && ops_figure("b", "disk_evictions"));
	require(ops_count("pa", 32, 1) == 32 && ops_figure("a", "ram_hits") == 32);
	used_bytes = ops_figure("b", "disk_used_bytes");
	daemon_stop(&ops, SIGKILL);
	daemon_start(&ops, flags);
	require(ops_figure("b", "disk_used_bytes") > used_bytes / 2);
	ops_stock("pb", 200, 3);
	require(store_bytes("tenant-b") <= 16 * MIB);
	require(ops_count("pa", 32, 1) == 32 && ops_figure("a", "disk_hits") == 32);
}
END_TEST

START_TEST(test_resident_memory_stays_near_the_budget)
{
	const uint32_t nr_blocks = IS_SANITIZED ? 640 : 4096;
	struct ops_client client;
	uint64_t idle_bytes;

	daemon_start(&ops, "--ram 32M");
	idle_bytes = daemon_resident_bytes(&ops);
	client = ops_open(NULL);
	for (uint32_t first = 0; first < nr_blocks; first += 128) {
		ops_put(client, first, 128, 1);
		require(ops_figure("default", "ram_used_bytes") <= 32 * MIB);
		/* A sanitizer has memory of its own. */
		require(IS_SANITIZED || daemon_resident_bytes(&ops) < idle_bytes + 36 * MIB);
	}
	require(ops_figure("default", "ram_blocks") > 256);
	require(ops_get(client, nr_blocks - 640, 640, 1));
	ops_close(client);
}
END_TEST

START_TEST(test_it_serves_on_when_the_disk_takes_no_more)
{
	struct ops_client client;

	daemon_start(&ops, "--ram 16M --disk DISK --disk-size 64M");
	client = ops_open(NULL);
	ops_put(client, 0, 1, 1);
	require(!prlimit(ops.pid, RLIMIT_FSIZE, &(struct rlimit){ 4 * MIB, 4 * MIB }, NULL));
	ops_put(client, 1, 299, 1);
	require(ops_get(client, 0, 300, 1) && store_bytes("tenant-default") <= 4 * MIB);
	ops_close(client);
	daemon_stop(&ops, SIGKILL);
}
END_TEST

START_TEST(test_any_name_stays_inside_the_folder)
{
	struct kvp_child child = { 0 };

	ops_configure("[tenant ../x/\x1b%]\npassword = p");
	daemon_start(&ops, "--ram 16M --disk DISK --disk-size 8M");
	require(store_bytes("tenant-..%2Fx%2F%1B%25"));
	require(daemon_has_logged(&ops, "\"../x/\\x1b%\"") && !daemon_has_logged(&ops, "\x1b"));
	kvp_child_run(&child, 0, ops_format("stat %s --json", ops.disk));
	assert_contains(child.out, "\"tenant\": \"../x/\\u001B%\"");
}
END_TEST

START_TEST(test_new_tenants_lose_nothing_silently)
{
	const char *const flags = "--ram 48M --disk DISK --disk-size 12M";

	daemon_start(&ops, flags);
	ops_stock(NULL, 80, 1);
	daemon_stop(&ops, SIGTERM);
	ops_configure(OPS_TWO_TENANTS);
	daemon_start(&ops, flags);
	require(daemon_has_logged(&ops, "add [tenant default] to serve it"));
	daemon_stop(&ops, SIGTERM);
	ops_configure(OPS_TWO_TENANTS "[tenant default]\npassword = p\n");
	ops_run(ops_format("%s --check", flags), 0, "and shrinks to 4.0 MiB, which evicts");
	ops_configure(OPS_TWO_TENANTS "[tenant default]\npassword = p\ndisk-size = 12M");
	daemon_start(&ops, "--ram 48M --disk DISK --disk-size 16M");
	require(!daemon_has_logged(&ops, "shrinks") && ops_count("p", 80, 1) == 80);
}
END_TEST

void ops_add_tenant_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "tenants");

	if (ops_is_root(2)) {
		tcase_add_test(tcase, test_users_get_their_own_tenants);
		tcase_add_test(tcase, test_a_wide_socket_admits_others_unless_there_is_a_password);
	}
	tcase_add_test(tcase, test_tcp_has_no_credentials);
	tcase_add_test(tcase, test_a_flood_evicts_nothing_of_another_and_keeps_to_its_quotas);
	tcase_add_test(tcase, test_resident_memory_stays_near_the_budget);
	tcase_add_test(tcase, test_it_serves_on_when_the_disk_takes_no_more);
	tcase_add_test(tcase, test_any_name_stays_inside_the_folder);
	tcase_add_test(tcase, test_new_tenants_lose_nothing_silently);
}
