/* windows.c - how much memory the daemon shares with its clients, and for how long. */
#include <sys/wait.h>

#include "tests/native/fixture.h"

START_TEST(test_a_window_grows_for_a_value_and_shrinks_when_it_is_idle)
{
	struct test_daemon daemon;
	struct attached client;
	struct parcel *roomy;

	launch(&daemon, NULL, "--ram 64M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(nr_windows(&daemon) == 1 && window_bytes(&daemon) <= 64 * KIB);

	/* The value's length counts, and not the caller's room. */
	require(!put_one(client.space, 0, 0, 1, 100));
	roomy = parcel_create(client.space, KVP_BLOCK_GET, 0, 1, 32 * MIB);
	require_ok(kvp_blocks_run(&roomy->batch));
	require(roomy->batch.nr_leading == 1 && window_bytes(&daemon) <= 128 * KIB);
	parcel_free(roomy);

	require(!put_one(client.space, 0, 1, 1, 5 * MIB));
	await_condition(window_bytes(&daemon) <= 128 * KIB);
	require(!get_one(client.space, 0, 1, 1, 5 * MIB));
	require(attached_stats(&client).daemon_connects == 1);
	kvp_pager_close(client.pager);
	await_condition(!nr_windows(&daemon));
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_value_above_the_limit_is_declined_and_ends_the_earlier_one)
{
	struct test_daemon daemon;
	struct attached client;
	struct parcel *parcel;
	uint64_t limit_bytes;
	struct raw raw;

	launch(&daemon, NULL, "--ram 16M");
	raw_open(&raw, &daemon, NULL, NULL, 0);
	limit_bytes = raw.connection->welcome.max_value_bytes;
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(limit_bytes == 4 * MIB && !put_one(client.space, 0, 1, 1, limit_bytes));
	require(!get_one(client.space, 0, 1, 1, limit_bytes));
	parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 3, limit_bytes + 1);
	parcel_fill(parcel, 2)->segments[0].len_bytes = parcel->segments[2].len_bytes = 100;
	require_ok(kvp_blocks_run(&parcel->batch));
	require(parcel->batch.nr_leading == 1 && parcel->batch.items[1].status == -ENOMEM);
	require(!probe_one(client.space, 1) && !get_one(client.space, 0, 2, 2, 100));

	raw_ask(&raw, client.space, KVP_BLOCK_PUT, 5, 1, UINT64_MAX);
	require(raw_note(&raw).status == -ENOMEM && raw_note(&raw).kind == KVP_NOTE_END);
	raw_close(&raw);
	parcel_free(parcel);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

struct member {
	struct attached client;
	uint64_t key, len_bytes;
	pthread_t thread;
	uint32_t nr_failed;
};

static void *put_and_get(void *arg)
{
	struct member *member = arg;

	for (uint32_t version = 0; version < 2; version++) {
		int status =
			put_one(member->client.space, 0, member->key, version, member->len_bytes);

		require(!status || status == -ENOMEM);
		member->nr_failed += get_one(member->client.space, 0, member->key, version,
					     member->len_bytes) != 0;
	}
	return NULL;
}

/* Together they would need more than the third of the RAM that buffers may have. */
START_TEST(test_more_clients_than_have_room_for_windows_take_turns)
{
	static const struct {
		const char *flags;
		uint32_t nr_clients;
		uint64_t len_bytes, limit_bytes;
	} crowds[] = { { "--ram 24M", 20, 400 * KIB, 8 * MIB },
		       { "--ram 256M", 64, 2 * MIB, 256 * MIB / 3 } };
	uint32_t nr_clients = crowds[_i].nr_clients, nr_failed = 0;
	struct member *members = test_alloc(nr_clients, sizeof(*members));
	struct test_daemon daemon;

	launch(&daemon, NULL, crowds[_i].flags);
	for (uint32_t i = 0; i < nr_clients; i++)
		members[i] = (struct member){ .client = attach(&daemon, NULL, GENEROUS_NS),
					      .key = i,
					      .len_bytes = crowds[_i].len_bytes };
	for (uint32_t i = 0; i < nr_clients; i++)
		require(!pthread_create(&members[i].thread, NULL, put_and_get, &members[i]));
	for (uint32_t i = 0; i < nr_clients; i++) {
		pthread_join(members[i].thread, NULL);
		nr_failed += members[i].nr_failed;
	}
	/* A loaded machine may let a claimant's patience run out, but not that of most. */
	require_msg(nr_failed < nr_clients, "%u of %u gets missed", nr_failed, 2 * nr_clients);
	daemon_freeze(&daemon);
	require(window_bytes(&daemon) <= crowds[_i].limit_bytes);
	daemon_thaw(&daemon);
	for (uint32_t i = 0; i < nr_clients; i++)
		kvp_pager_close(members[i].client.pager);
	free(members);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_an_idle_window_goes_to_a_client_that_needs_it)
{
	struct test_daemon daemon;
	struct attached clients[2];

	launch(&daemon, NULL, "--ram 16M");
	for (uint32_t i = 0; i < 2; i++)
		clients[i] = attach(&daemon, NULL, GENEROUS_NS);
	for (uint32_t turn = 0; turn < 3; turn++) {
		require(!put_one(clients[0].space, 0, 0, turn, 3 * MIB));
		require(!get_one(clients[1].space, 0, 0, turn, 3 * MIB));
	}
	for (uint32_t i = 0; i < 2; i++) {
		require(attached_stats(&clients[i]).daemon_connects == 1);
		kvp_pager_close(clients[i].pager);
	}
	daemon_finish(&daemon);
}
END_TEST

/* The stalled one can tell that its bytes are gone. */
START_TEST(test_a_stalled_client_loses_a_window_that_another_needs)
{
	struct raw stalled, waiting;
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, "--ram 16M --stall-timeout 1000");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(!put_one(client.space, 0, 0, 1, 3 * MIB));
	raw_open(&stalled, &daemon, NULL, NULL, 0);
	raw_open(&waiting, &daemon, NULL, NULL, 0);
	raw_ask(&stalled, client.space, KVP_BLOCK_GET, 0, 1, 3 * MIB);
	require(raw_note(&stalled).len_bytes == 3 * MIB);
	raw_ask(&waiting, client.space, KVP_BLOCK_GET, 0, 1, 3 * MIB);
	require_error(await_farewell(stalled.connection->link.fd), -ETIMEDOUT, "stalled");
	require(stalled.connection->board->daemon.is_revoked && !stalled.connection->window[MIB]);
	require(raw_note(&waiting).kind == KVP_NOTE_RESULT);
	raw_close(&stalled);
	raw_close(&waiting);
	await_condition(!get_one(client.space, 0, 0, 1, 3 * MIB));
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

static void *fidget(void *arg)
{
	struct kvp_wire_board *board = arg;

	for (uint64_t steps = 1; !board->daemon.is_revoked; steps++) {
		kvp_wire_store(&board->client.steps, steps);
		usleep(1000);
	}
	return NULL;
}

START_TEST(test_a_client_that_moves_but_never_finishes_loses_its_window_too)
{
	struct test_daemon daemon;
	struct attached client;
	struct raw dawdler;
	pthread_t thread;

	launch(&daemon, NULL, "--ram 16M --stall-timeout 1000");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(!put_one(client.space, 0, 0, 1, 3 * MIB));
	raw_open(&dawdler, &daemon, NULL, NULL, 0);
	raw_ask(&dawdler, client.space, _i ? KVP_BLOCK_PUT : KVP_BLOCK_GET, 0, 1, 3 * MIB);
	require(raw_note(&dawdler).len_bytes == 3 * MIB);
	require(!pthread_create(&thread, NULL, fidget, dawdler.connection->board));
	await_condition(!get_one(client.space, 0, 0, 1, 3 * MIB));
	require(await_farewell(dawdler.connection->link.fd) == -ETIMEDOUT);
	pthread_join(thread, NULL);
	raw_close(&dawdler);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

static _Noreturn void die_half_way(const struct test_daemon *daemon, struct kvp_namespace *space,
				   enum kvp_block_op op)
{
	struct kvp_wire_note note;
	struct raw raw;

	raw_open(&raw, daemon, NULL, NULL, 0);
	raw_ask(&raw, space, op, 0, 4, 3 * MIB);
	note = raw_note(&raw);
	memset(raw.connection->window + note.offset, 0x55, note.len_bytes / 2);
	raise(SIGKILL);
	_exit(1);
}

/* Were a window's charge or a value's loan left, there would be no room. */
START_TEST(test_clients_that_die_in_a_request_leave_nothing_behind)
{
	struct test_daemon daemon;
	struct attached client;
	uint32_t nr_descriptors;
	int status;

	launch(&daemon, NULL, "--ram 24M --stall-timeout 1000");
	client = attach(&daemon, NULL, GENEROUS_NS);
	nr_descriptors = daemon_nr_descriptors(&daemon);
	for (uint32_t round = 0; round < 8; round++) {
		pid_t child;

		require(!put_one(client.space, 0, 0, round, 3 * MIB));
		child = fork();
		if (!child)
			die_half_way(&daemon, client.space,
				     round % 2 ? KVP_BLOCK_GET : KVP_BLOCK_PUT);
		require(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
		await_condition(daemon_nr_descriptors(&daemon) == nr_descriptors);
		require(!get_one(client.space, 0, 0, round, 3 * MIB) &&
			!probe_one(client.space, 1));
	}
	require(nr_windows(&daemon) == 1);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

void add_native_memory_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_window_grows_for_a_value_and_shrinks_when_it_is_idle);
	tcase_add_test(tcase, test_a_value_above_the_limit_is_declined_and_ends_the_earlier_one);
	tcase_add_loop_test(tcase, test_more_clients_than_have_room_for_windows_take_turns, 0,
			    IS_SANITIZED ? 1 : 2);
	tcase_add_test(tcase, test_an_idle_window_goes_to_a_client_that_needs_it);
	tcase_add_test(tcase, test_a_stalled_client_loses_a_window_that_another_needs);
	tcase_add_loop_test(tcase, test_a_client_that_moves_but_never_finishes_loses_its_window_too,
			    0, 2);
	tcase_add_test(tcase, test_clients_that_die_in_a_request_leave_nothing_behind);
}
