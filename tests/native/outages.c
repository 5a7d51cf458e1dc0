/* outages.c - a daemon that is absent, dies, hangs or comes back. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "tests/native/fixture.h"

#define RAM_ONLY "--ram 32M"
#define WITH_DISK "--ram 32M --disk DISK --disk-size 64M"

static int delete_status(struct kvp_namespace *space, uint64_t key)
{
	struct parcel *parcel = parcel_create(space, KVP_BLOCK_DELETE, key, 1, 0);
	int status;

	require_ok(kvp_blocks_run(&parcel->batch));
	status = parcel->batch.items->status;
	parcel_free(parcel);
	return status;
}

static void require_outage(const struct attached *client)
{
	require(!get_range(client->space, 0, 0, 300, 1, 100) && !probe_one(client->space, 0));
	require(put_one(client->space, 0, 99, 1, 100) == -ENOTCONN);
	require(delete_status(client->space, 99) == -ENOTCONN);
	require_error(kvp_pager_flush(client->pager), -ENOTCONN, "the daemon at");
	require(!attached_stats(client).daemon_connected);
}

static void count_message(void *count, enum kvp_log_level level, const char *message)
{
	*(int *)count += level == KVP_LOG_WARNING && strstr(message, "blocks miss");
}

START_TEST(test_a_daemon_that_is_absent_at_first_is_found_by_the_next_call)
{
	struct test_daemon daemon;
	struct kvp_config config;
	struct attached client;
	int nr_messages = 0;

	daemon_prepare(&daemon, NULL);
	config = attach_config(daemon.socket, NULL, GENEROUS_NS);
	config.log = count_message;
	config.log_context = &nr_messages;
	client = attach_with(&config);
	require_outage(&client);
	require(nr_messages == 1);
	daemon_start(&daemon, RAM_ONLY);
	require(!put_one(client.space, 0, 0, 1, 100) && !get_one(client.space, 0, 0, 1, 100));
	require_ok(kvp_pager_flush(client.pager));
	daemon_stop(&daemon, SIGTERM);
	require_outage(&client);
	require(nr_messages == 2);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_flush_after_a_crash_says_once_that_puts_may_be_lost)
{
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, WITH_DISK);
	client = attach(&daemon, NULL, GENEROUS_NS);
	for (int is_flushed = 0; is_flushed < 2; is_flushed++) {
		require(!put_one(client.space, 0, 0, is_flushed, 100));
		if (is_flushed)
			require_ok(kvp_pager_flush(client.pager));
		daemon_stop(&daemon, SIGKILL);
		daemon_start(&daemon, WITH_DISK);
		if (!is_flushed)
			require_error(kvp_pager_flush(client.pager), -EIO, "may have lost");
		require_ok(kvp_pager_flush(client.pager));
	}
	require(!get_one(client.space, 0, 0, 1, 100));
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

struct worker {
	struct kvp_namespace *space;
	pthread_t thread;
	_Atomic uint64_t nr_hits;
	_Atomic bool stops;
};

static void *work(void *arg)
{
	struct worker *worker = arg;
	struct parcel *parcel = parcel_create(worker->space, KVP_BLOCK_PUT, 0, 8, 300 * KIB);

	while (!worker->stops) {
		parcel->batch.op = KVP_BLOCK_PUT;
		require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
		parcel->batch.op = KVP_BLOCK_GET;
		require_ok(kvp_blocks_run(&parcel_fill(parcel, 0)->batch));
		worker->nr_hits += parcel_check(parcel, 1);
		if (!parcel->batch.nr_leading)
			usleep(1000);
	}
	parcel_free(parcel);
	return NULL;
}

/* A daemon that stops by itself also frees the pages under the client. */
START_TEST(test_restarts_in_the_middle_of_batches_give_only_misses)
{
	struct worker workers[3] = { 0 };
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, RAM_ONLY);
	client = attach(&daemon, NULL, GENEROUS_NS);
	for (size_t i = 0; i < ARRAY_SIZE(workers); i++) {
		workers[i].space = client.space;
		require(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	for (int round = 0; round < (getenv("KVP_TEST_LONG") ? 200 : 4); round++) {
		daemon_stop(&daemon, round % 2 ? SIGKILL : SIGTERM);
		daemon_start(&daemon, RAM_ONLY);
		for (size_t i = 0; i < ARRAY_SIZE(workers); i++) {
			uint64_t nr_hits = workers[i].nr_hits;

			await_condition(workers[i].nr_hits > nr_hits + 8);
		}
	}
	for (size_t i = 0; i < ARRAY_SIZE(workers); i++) {
		workers[i].stops = true;
		pthread_join(workers[i].thread, NULL);
	}
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

/* Each deadline that passes counts as a failure. */
START_TEST(test_a_hung_daemon_costs_one_deadline_and_is_used_again_when_it_wakes)
{
	struct test_daemon daemon;
	struct attached client;
	struct parcel *abandoned;
	uint64_t nr_failures;

	launch(&daemon, NULL, RAM_ONLY);
	client = attach(&daemon, NULL, BRIEF_NS);
	await_condition(!put_one(client.space, 0, 0, 1, 100));
	daemon_freeze(&daemon);
	nr_failures = attached_stats(&client).daemon_failures;
	abandoned = parcel_fill(parcel_create(client.space, KVP_BLOCK_GET, 0, 1, 100), 7);
	require_ok(kvp_blocks_run(&abandoned->batch));
	require(abandoned->batch.items->status == -ENOENT);
	require_outage(&client);
	require_error(kvp_pager_flush(client.pager), -ENOTCONN, "silent");
	require(attached_stats(&client).daemon_failures == nr_failures + 1);
	daemon_thaw(&daemon);
	await_condition(!get_one(client.space, 0, 0, 1, 100));
	require(pattern_is(abandoned->data, 100, 0, 7));
	await_condition(nr_windows(&daemon) <= 1);

	daemon_freeze(&daemon);
	require_outage(&client);
	daemon_stop(&daemon, SIGKILL);
	daemon_start(&daemon, RAM_ONLY);
	await_condition(!put_one(client.space, 0, 0, 2, 100));
	parcel_free(abandoned);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_daemon_that_takes_a_hung_ones_path_is_found)
{
	struct test_daemon daemon, hung;
	struct attached client;

	launch(&daemon, NULL, RAM_ONLY);
	client = attach(&daemon, NULL, BRIEF_NS);
	daemon_freeze(&daemon);
	require_outage(&client);
	hung = daemon;
	daemon.pid = 0;
	require(!unlink(daemon.socket));
	daemon_start(&daemon, RAM_ONLY);
	await_condition(!put_one(client.space, 0, 0, 1, 100));
	daemon_stop(&hung, SIGKILL);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

/* A put whose value never comes stands for one that waits for the disk. */
START_TEST(test_a_request_that_lasts_gets_pulses)
{
	struct kvp_wire_header header;
	struct test_daemon daemon;
	struct attached client;
	struct kvp_link *link;
	struct raw raw;

	launch(&daemon, NULL, RAM_ONLY " --stall-timeout 1000");
	client = attach(&daemon, NULL, GENEROUS_NS);
	raw_open(&raw, &daemon, NULL, NULL, 0);
	link = &raw.connection->link;
	kvp_wire_store(&link->own->deadline_ns, 10 * BRIEF_NS);
	raw_ask(&raw, client.space, KVP_BLOCK_PUT, 0, 1, 100);
	for (int nr_pulses = 0; nr_pulses < 3; nr_pulses++) {
		while (!kvp_link_peek(link, &header))
			require_ok(kvp_link_wait(link, false, KVP_LINK_FOREVER));
		require(header.type == KVP_WIRE_PULSE);
		kvp_link_take(link, NULL, sizeof(header));
	}
	raw_close(&raw);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_full_backlog_is_silence_too)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), first;
	struct test_daemon daemon;
	struct attached client;
	char *reply;

	daemon_prepare(&daemon, NULL);
	memcpy(name.sun_path, daemon.socket, sizeof(name.sun_path));
	require(!bind(listener, (struct sockaddr *)&name, sizeof(name)) && !listen(listener, 0));
	first = dial(daemon.socket);
	client = attach(&daemon, NULL, BRIEF_NS);
	require_outage(&client);
	require(attached_stats(&client).daemon_failures == 1);
	require_error(kvp_client_control(daemon.socket, NULL, MS, "{}", &reply), -ENOTCONN,
		      "accepts no connections");
	close(first);
	close(listener);
	daemon_start(&daemon, RAM_ONLY);
	await_condition(!put_one(client.space, 0, 0, 1, 100));
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_later_epoch_ends_the_requests_of_its_client_alone)
{
	struct raw abandoned, later, stranger;
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, RAM_ONLY);
	client = attach(&daemon, NULL, GENEROUS_NS);
	put_range(client.space, 0, 0, 2, 1, 100);
	raw_open(&abandoned, &daemon, NULL, NULL, 4);
	raw_open(&stranger, &daemon, NULL, NULL, 0);
	raw_open(&later, &daemon, NULL, &abandoned, 5);
	raw_ask(&abandoned, client.space, KVP_BLOCK_DELETE, 0, 1, 0);
	raw_ask(&stranger, client.space, KVP_BLOCK_DELETE, 1, 1, 0);
	require(!await_farewell(abandoned.connection->link.fd) && !raw_note(&stranger).status);
	require(probe_one(client.space, 0) && !probe_one(client.space, 1));
	raw_close(&abandoned);
	raw_close(&later);
	raw_close(&stranger);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

/* The namespace is closed and opened meanwhile. */
START_TEST(test_an_invalidation_that_fails_is_made_good_before_anything_else)
{
	struct attached client, other;
	struct test_daemon daemon;

	launch(&daemon, NULL, WITH_DISK);
	client = attach(&daemon, NULL, GENEROUS_NS);
	other = attach(&daemon, NULL, GENEROUS_NS);
	require(!put_one(client.space, 0, 0, 1, 100));
	daemon_stop(&daemon, SIGTERM);
	require_error(kvp_namespace_invalidate(client.space), -ENOTCONN, "the daemon at");
	kvp_namespace_close(client.space);
	daemon_start(&daemon, WITH_DISK);
	require(probe_one(other.space, 0));
	client.space = attached_space(&client, 0);
	require(!probe_one(client.space, 0) && !probe_one(other.space, 0));
	require(!put_one(client.space, 0, 0, 2, 100) && !get_one(client.space, 0, 0, 2, 100));
	kvp_pager_close(client.pager);
	kvp_pager_close(other.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_socket_is_found_by_a_long_or_relative_path_and_by_default)
{
	struct kvp_config config = attach_config("native.sock", NULL, GENEROUS_NS);
	char path[PATH_MAX], former[PATH_MAX];
	struct test_daemon daemon;
	struct attached clients[3];

	launch(&daemon, NULL, RAM_ONLY);
	require(getcwd(former, sizeof(former)) && !chdir(daemon.dir));
	clients[0] = attach_with(&config);
	require(!mkdir("kvpager", 0700) && !symlink(daemon.socket, "kvpager/kvpagerd.sock"));
	require(!chdir(former) && !setenv("XDG_RUNTIME_DIR", daemon.dir, 1));
	config.daemon = "";
	clients[1] = attach_with(&config);
	snprintf(path, sizeof(path), "%s/%0200d", daemon.dir, 0);
	require(!symlink(daemon.socket, path));
	config.daemon = path;
	clients[2] = attach_with(&config);
	daemon_stop(&daemon, SIGKILL);
	daemon_start(&daemon, RAM_ONLY);
	for (uint32_t i = 0; i < ARRAY_SIZE(clients); i++) {
		require(!put_one(clients[i].space, 0, i, 1, 100));
		require(get_range(clients[i].space, 0, 0, 3, 1, 100) == i + 1);
		kvp_pager_close(clients[i].pager);
	}
	daemon_finish(&daemon);
}
END_TEST

void add_native_outage_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_daemon_that_is_absent_at_first_is_found_by_the_next_call);
	tcase_add_test(tcase, test_a_flush_after_a_crash_says_once_that_puts_may_be_lost);
	tcase_add_test(tcase, test_restarts_in_the_middle_of_batches_give_only_misses);
	tcase_add_test(tcase,
		       test_a_hung_daemon_costs_one_deadline_and_is_used_again_when_it_wakes);
	tcase_add_test(tcase, test_a_daemon_that_takes_a_hung_ones_path_is_found);
	tcase_add_test(tcase, test_a_request_that_lasts_gets_pulses);
	tcase_add_test(tcase, test_a_full_backlog_is_silence_too);
	tcase_add_test(tcase, test_a_later_epoch_ends_the_requests_of_its_client_alone);
	tcase_add_test(tcase, test_an_invalidation_that_fails_is_made_good_before_anything_else);
	tcase_add_test(tcase, test_a_socket_is_found_by_a_long_or_relative_path_and_by_default);
}
