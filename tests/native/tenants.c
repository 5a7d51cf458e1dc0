/* tenants.c - who gets in, and what one tenant can learn of another. */
#include <sys/stat.h>

#include "tests/native/fixture.h"

#define RED "red's own password"
#define BLUE "blue's own password"
#define NOBODY 65534
#define FLAGS "--ram 64M --disk DISK --disk-size 128M"

static const char two_tenants[] = "[tenant red]\npassword = " RED "\n"
				  "[tenant blue]\npassword = " BLUE "\nmax-connections = 3\n";

/* Both use the same namespace and the same keys. */
START_TEST(test_a_tenant_can_neither_see_nor_change_anothers_values_in_either_tier)
{
	struct test_daemon daemon;
	struct attached red, blue;

	launch(&daemon, two_tenants, FLAGS);
	red = attach(&daemon, RED, GENEROUS_NS);
	blue = attach(&daemon, BLUE, GENEROUS_NS);
	put_range(red.space, 0, 0, 3, 1, 5000);
	for (int is_on_disk = 0; is_on_disk < 2; is_on_disk++) {
		uint64_t nr_noticed;

		require(probe_one(red.space, 0));
		nr_noticed = kvp_client_invalidations(red.space);
		require(!probe_one(blue.space, 0) && !get_range(blue.space, 0, 0, 3, 1, 5000));
		require(!put_one(blue.space, KVP_BLOCKS_CHAIN, 0, 2, 5000));
		require(!get_one(blue.space, 0, 0, 2, 5000));
		delete_one(blue.space, 1);
		require_ok(kvp_namespace_invalidate(blue.space));
		require(get_range(red.space, 0, 0, 3, 1, 5000) == 3);
		require(kvp_client_invalidations(red.space) == nr_noticed);
		if (is_on_disk)
			break;
		daemon_stop(&daemon, SIGTERM);
		daemon_start(&daemon, FLAGS);
	}
	kvp_pager_close(red.pager);
	kvp_pager_close(blue.pager);
	daemon_finish(&daemon);
}
END_TEST

static bool is_blank(const char *data, uint64_t len_bytes)
{
	return !data[0] && !memcmp(data, data + 1, len_bytes - 1);
}

/* Red's windows have been used and freed, and so has one of blue's own. */
START_TEST(test_a_new_or_grown_window_shows_nobodys_bytes)
{
	struct test_daemon daemon;
	struct attached red, blue;
	struct raw raw;

	launch(&daemon, two_tenants, "--ram 64M");
	blue = attach(&daemon, BLUE, GENEROUS_NS);
	require(!put_one(blue.space, 0, 0, 1, MIB));
	for (uint64_t len_bytes = MIB; len_bytes <= 4 * MIB; len_bytes *= 2) {
		struct kvp_wire_note grant;

		red = attach(&daemon, RED, GENEROUS_NS);
		require(!put_one(red.space, 0, 0, 1, len_bytes));
		kvp_pager_close(red.pager);
		await_condition(nr_windows(&daemon) == 1);
		raw_open(&raw, &daemon, BLUE, NULL, 0);
		require(is_blank((char *)raw.connection->board->notes,
				 sizeof(raw.connection->board->notes)));
		raw_ask(&raw, blue.space, KVP_BLOCK_PUT, 1, 1, len_bytes);
		grant = raw_note(&raw);
		require(grant.kind == KVP_NOTE_GRANT && grant.len_bytes == len_bytes);
		require(is_blank(raw.connection->window, len_bytes + MIB));
		raw_close(&raw);
	}
	kvp_pager_close(blue.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_refused_client_is_told_why_when_it_opens)
{
	struct test_daemon daemon;
	struct kvp_config config;
	struct kvp_pager *pager;
	char *reply;

	launch(&daemon, two_tenants, "--ram 64M");
	config = attach_config(daemon.socket, "neither one's", GENEROUS_NS);
	require_error(kvp_pager_open(&config, &pager), -ENOTCONN, "password");
	require(!strstr(kvp_error_message(), "neither"));
	require_error(kvp_client_control(daemon.socket, "neither one's", GENEROUS_NS, "{}", &reply),
		      -EACCES, "password");
	config.daemon_password = NULL;
	require_error(kvp_pager_open(&config, &pager), -ENOTCONN, "password");
	config.daemon_password = "";
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "1 to 512 bytes");
	config.daemon_password = memset((char[514]){ 0 }, 'x', 513);
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "1 to 512 bytes");
	config.daemon = NULL;
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "without one");
	config = attach_config(daemon.socket, RED, GENEROUS_NS);
	config.store_bytes = GIB;
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "with a daemon");
	require(!nr_windows(&daemon));
	daemon_finish(&daemon);
}
END_TEST

static void *use(void *space)
{
	for (uint32_t round = 0; round < 20; round++)
		require(get_range(space, 0, 0, 4, 1, 100 * KIB) == 4);
	return NULL;
}

START_TEST(test_threads_share_the_connections_that_their_tenant_may_have)
{
	struct test_daemon daemon;
	struct attached blue, late;
	pthread_t threads[8];
	struct raw others[2];

	launch(&daemon, two_tenants, "--ram 64M");
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		raw_open(&others[i], &daemon, BLUE, NULL, 0);
	blue = attach(&daemon, BLUE, GENEROUS_NS);
	put_range(blue.space, 0, 0, 4, 1, 100 * KIB);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, use, blue.space));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	require(attached_stats(&blue).daemon_connects == 1);

	late = attach(&daemon, BLUE, GENEROUS_NS);
	require_error(kvp_pager_flush(late.pager), -ENOTCONN, "connections");
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		raw_close(&others[i]);
	await_condition(probe_one(late.space, 0));
	kvp_pager_close(blue.pager);
	kvp_pager_close(late.pager);
	daemon_finish(&daemon);
}
END_TEST

static void become_nobody(const struct test_daemon *daemon)
{
	(void)daemon;
	if (setgid(NOBODY) || setuid(NOBODY))
		_exit(127);
}

START_TEST(test_another_users_daemon_is_trusted_only_in_a_folder_that_is_not_public)
{
	struct test_daemon daemon;
	struct kvp_config config;
	struct kvp_pager *pager;
	struct attached client;

	daemon_prepare(&daemon, NULL);
	require(!chown(daemon.dir, NOBODY, NOBODY));
	daemon.before_exec = become_nobody;
	daemon_start(&daemon, "--ram 32M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(!put_one(client.space, 0, 0, 1, 100));
	kvp_pager_close(client.pager);

	config = attach_config(daemon.socket, NULL, GENEROUS_NS);
	require(!chmod(daemon.dir, 01777));
	require_error(kvp_pager_open(&config, &pager), -ENOTCONN, "belongs to user 65534");
	daemon_finish(&daemon);
}
END_TEST

void add_native_tenant_tests(TCase *tcase)
{
	tcase_add_test(tcase,
		       test_a_tenant_can_neither_see_nor_change_anothers_values_in_either_tier);
	tcase_add_test(tcase, test_a_new_or_grown_window_shows_nobodys_bytes);
	tcase_add_test(tcase, test_a_refused_client_is_told_why_when_it_opens);
	tcase_add_test(tcase, test_threads_share_the_connections_that_their_tenant_may_have);
	if (geteuid())
		kvp_skip_tests(1, "running a daemon as another user needs root");
	else
		tcase_add_test(
			tcase,
			test_another_users_daemon_is_trusted_only_in_a_folder_that_is_not_public);
}
