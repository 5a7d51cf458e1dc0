/* invalidation.c - one daemon's invalidation holds for all. */
#include <pthread.h>

#include "tests/remote/fleet.h"

#define WITH_DISK "--disk DISK --disk-size 16M"

START_TEST(test_an_invalidation_ends_the_blocks_of_every_daemon)
{
	struct machine *first, *second, *asleep;

	server_start("");
	first = machine_start(NULL, "");
	second = machine_start(NULL, WITH_DISK);
	asleep = machine_start(NULL, WITH_DISK);
	publish(first, 0, 1);
	ck_assert_uint_eq(fetch(second, 0, 1) + fetch(asleep, 0, 1), 2 * NR_BLOCKS);
	machine_stop(asleep, SIGTERM);
	require_ok(kvp_namespace_invalidate(first->space));
	ck_assert_uint_eq(fetch(first, 0, 1) + fetch(machine_start(NULL, ""), 0, 1), 0);

	/* Unasked, since its own copies would serve every request. */
	await_condition(!fetch(second, 0, 1));
	machine_resume(asleep);
	ck_assert_uint_eq(fetch(asleep, 0, 1), 0);

	publish(second, 0, 2);
	ck_assert_uint_eq(fetch(first, 0, 2) + fetch(asleep, 0, 2), 2 * NR_BLOCKS);

	/* An invalidation that it has heard of already takes nothing more from it. */
	machine_stop(second, SIGKILL);
	machine_resume(second);
	ck_assert_uint_eq(fetch(second, 0, 2), NR_BLOCKS);
	ck_assert_uint_eq(figure(second, "remote_hits"), 0);
}
END_TEST

START_TEST(test_a_daemon_that_has_not_heard_yet_sends_no_old_block)
{
	struct machine *first, *late;

	server_start("");
	first = machine_start(NULL, "");
	late = machine_start(NULL, "");
	publish(late, 0, 1);
	require_ok(kvp_namespace_invalidate(first->space));
	/* A put leaves a cached value as it is, so this would send version 1. */
	publish(late, 0, 2);
	fetch(first, 0, 2);
	publish(late, 0, 2);
	ck_assert_uint_eq(fetch(first, 0, 2), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_server_that_was_away_is_told_even_after_a_crash)
{
	struct machine *first, *second;

	server_start("");
	first = machine_start(NULL, WITH_DISK);
	second = machine_start(NULL, "");
	publish(second, 0, 1);
	redis_do(server, "SAVE");
	redis_kill(server);
	require_error(kvp_namespace_invalidate(first->space), -EHOSTUNREACH,
		      "1024 of its 1024 stripes");
	machine_stop(first, SIGKILL);
	redis_start(server, "");
	ck_assert_uint_eq(count_keys(server, BLOCK_KEYS), NR_BLOCKS);
	machine_resume(first);
	ck_assert_uint_eq(fetch(first, 0, 1), 0);
	await_condition(!fetch(second, 0, 1));
}
END_TEST

START_TEST(test_a_server_that_returns_to_an_old_snapshot_serves_no_old_block)
{
	struct machine *machine;

	server_start("");
	machine = machine_start(NULL, "");
	publish(machine, 0, 1);
	redis_do(server, "SAVE");
	require_ok(kvp_namespace_invalidate(machine->space));
	redis_kill(server);
	await_condition(!fetch(machine, 0, 1) && !figure(machine, "remote_nodes_up"));
	redis_start(server, "");
	await_nodes_up(machine, 1);
	ck_assert_uint_eq(count_keys(server, BLOCK_KEYS), NR_BLOCKS);
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
}
END_TEST

/* Until it takes the markers, other daemons keep their own copies, so that is an error. */
START_TEST(test_a_full_server_loses_its_blocks_at_once_and_is_told_later)
{
	struct machine *first, *second;

	server_start("");
	first = machine_start(NULL, "");
	second = machine_start(NULL, "");
	publish(second, 0, 1);
	redis_do(server, "CONFIG SET maxmemory 1");
	require_error(kvp_namespace_invalidate(first->space), -EHOSTUNREACH, "could not be told");
	ck_assert_uint_eq(fetch(machine_start(NULL, ""), 0, 1), 0);
	redis_do(server, "CONFIG SET maxmemory 0");
	await_condition(!fetch(second, 0, 1));
}
END_TEST

START_TEST(test_a_damaged_epoch_file_counts_as_an_invalidation)
{
	struct machine *machine;

	server_start("");
	machine = machine_start(NULL, WITH_DISK);
	require_ok(kvp_namespace_invalidate(machine->space));
	publish(machine, 0, 1);
	machine_stop(machine, SIGTERM);
	ops_shell(ops_format("truncate -c -s 50 %s/tenant-default/epochs/*", machine->daemon.disk));
	machine_resume(machine);
	ck_assert_uint_eq(fetch(machine, 0, 1), 0);
	ck_assert(daemon_has_logged(&machine->daemon, "is damaged"));
}
END_TEST

struct traffic {
	struct machine *machine;
	atomic_bool is_over;
};

static void *keep_busy(void *arg)
{
	struct traffic *traffic = arg;

	for (uint64_t first_key = 1000; !traffic->is_over; first_key = 1000 + first_key * 7 % 500) {
		fetch(traffic->machine, first_key, 0);
		put_range(traffic->machine->space, KVP_BLOCKS_CHAIN, first_key, 8, 0, BLOCK_BYTES);
	}
	return NULL;
}

START_TEST(test_no_old_version_is_read_while_both_daemons_are_busy)
{
	struct traffic traffic[2];
	pthread_t threads[2];

	server_start("");
	for (int i = 0; i < 2; i++) {
		traffic[i] = (struct traffic){ .machine = machine_start(NULL, "") };
		require(!pthread_create(&threads[i], NULL, keep_busy, &traffic[i]));
	}
	for (uint32_t version = 1; version <= 8; version++) {
		struct machine *writer = traffic[version % 2].machine;
		struct machine *reader = traffic[!(version % 2)].machine;

		require_ok(kvp_namespace_invalidate(writer->space));
		publish(writer, 0, version);
		/* A miss makes it hear. */
		ck_assert_uint_eq(probe(reader, 100), 0);
		ck_assert_uint_eq(fetch(reader, 0, version), NR_BLOCKS);
	}
	for (int i = 0; i < 2; i++) {
		traffic[i].is_over = true;
		pthread_join(threads[i], NULL);
	}
}
END_TEST

void add_remote_invalidation_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_an_invalidation_ends_the_blocks_of_every_daemon);
	tcase_add_test(tcase, test_a_daemon_that_has_not_heard_yet_sends_no_old_block);
	tcase_add_test(tcase, test_a_server_that_was_away_is_told_even_after_a_crash);
	tcase_add_test(tcase, test_a_server_that_returns_to_an_old_snapshot_serves_no_old_block);
	tcase_add_test(tcase, test_a_full_server_loses_its_blocks_at_once_and_is_told_later);
	tcase_add_test(tcase, test_a_damaged_epoch_file_counts_as_an_invalidation);
	tcase_add_test(tcase, test_no_old_version_is_read_while_both_daemons_are_busy);
}
