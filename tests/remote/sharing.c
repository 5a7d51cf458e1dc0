/* sharing.c - what goes to the servers, and who gets it from there. */
#include <pthread.h>

#include "tests/remote/fleet.h"

START_TEST(test_blocks_are_written_behind_and_read_through)
{
	struct machine *writer, *reader;

	server_start("");
	writer = machine_start(NULL, "");
	reader = machine_start(ops_format("unix://%s", server->socket), "");
	ck_assert_uint_eq(probe(reader, 0) + fetch(reader, 0, 1), 0);
	ck_assert_uint_eq(figure(reader, "remote_misses"), NR_BLOCKS);

	/* The puts return although the server cannot take them, and need no flush. */
	ck_assert_uint_eq(probe(writer, 0), 0);
	redis_freeze(server);
	put_range(writer->space, KVP_BLOCKS_CHAIN, 0, NR_BLOCKS, 1, BLOCK_BYTES);
	ck_assert_uint_eq(figure(writer, "remote_pending_blocks"), NR_BLOCKS);
	redis_thaw(server);
	await_condition(!figure(writer, "remote_pending_blocks"));
	ck_assert_uint_eq(figure(writer, "remote_written_bytes"), NR_BLOCKS * BLOCK_BYTES);
	ck_assert_uint_eq(figure(writer, "ram_hits"), 0);

	ck_assert_uint_eq(probe(reader, 0), NR_BLOCKS);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(figure(reader, "ram_blocks"), 0);
	ck_assert_uint_eq(fetch(reader, 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(fetch(reader, 0, 1), NR_BLOCKS);
	ck_assert_uint_eq(figure(reader, "remote_hits"), 2 * NR_BLOCKS);
	ck_assert_uint_eq(figure(reader, "ram_hits"), NR_BLOCKS);

	/* What the server has is not sent again. */
	publish(reader, 0, 1);
	ck_assert_uint_eq(figure(reader, "remote_written_blocks"), 0);
	ck_assert_uint_eq(figure(reader, "remote_declined_blocks"), 0);
}
END_TEST

START_TEST(test_values_of_any_length_and_number_arrive_whole)
{
	static const struct {
		uint64_t len_bytes;
		uint32_t count;
	} kinds[] = { { 1, 700 },	   { 64 * KIB - 1, 3 }, { 64 * KIB, 40 },
		      { 64 * KIB + 1, 3 }, { 2 * MIB, 3 },	{ 25 * MIB + 5, 1 } };
	struct machine *writer, *reader;

	server_start("");
	writer = machine_start(NULL, "--ram 160M");
	reader = machine_start(NULL, "--ram 160M");
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		put_range(writer->space, KVP_BLOCKS_CHAIN, 1000 * i, kinds[i].count, 1,
			  kinds[i].len_bytes);
		require_ok(kvp_pager_flush(writer->client.pager));
		ck_assert_uint_eq(get_range(reader->space, KVP_BLOCKS_CHAIN, 1000 * i,
					    kinds[i].count, 1, kinds[i].len_bytes),
				  kinds[i].count);
	}
	/* The last is more than this one's quota allows. */
	ck_assert_int_eq(get_one(machine_start(NULL, "")->space, KVP_BLOCKS_CHAIN, 5000, 1,
				 kinds[5].len_bytes),
			 -ENOENT);
}
END_TEST

START_TEST(test_a_get_with_too_little_room_learns_the_length)
{
	struct parcel *parcel;

	server_start("");
	publish(machine_start(NULL, ""), 0, 1);
	parcel = parcel_create(machine_start(NULL, "")->space, KVP_BLOCK_GET, 0, 1, 100);
	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	require_ok(kvp_blocks_run(&parcel->batch));
	ck_assert_int_eq(parcel->batch.items->status, -ERANGE);
	ck_assert_uint_eq(parcel->batch.items->value_bytes, BLOCK_BYTES);
	parcel_free(parcel);
}
END_TEST

START_TEST(test_blocks_that_have_left_ram_are_sent_from_the_disk)
{
	const uint32_t count = 96;
	struct machine *writer;

	server_start("");
	writer = machine_start(NULL, "--ram 16M --disk DISK --disk-size 128M");
	ck_assert_uint_eq(probe(writer, 0), 0);
	redis_freeze(server);
	put_range(writer->space, KVP_BLOCKS_CHAIN, 0, count, 1, 256 * KIB);
	ck_assert_uint_lt(figure(writer, "ram_blocks"), count);
	redis_thaw(server);
	require_ok(kvp_pager_flush(writer->client.pager));
	ck_assert_uint_eq(figure(writer, "disk_hits"), 0);
	ck_assert_uint_eq(
		get_range(machine_start(NULL, "")->space, KVP_BLOCKS_CHAIN, 0, count, 1, 256 * KIB),
		count);
}
END_TEST

START_TEST(test_a_clean_stop_sends_what_is_left)
{
	struct machine *writer;

	server_start("");
	writer = machine_start(NULL, "");
	ck_assert_uint_eq(probe(writer, 0), 0);
	redis_freeze(server);
	put_range(writer->space, KVP_BLOCKS_CHAIN, 0, NR_BLOCKS, 1, BLOCK_BYTES);
	require(!kill(writer->daemon.pid, SIGTERM));
	await_condition(access(writer->daemon.socket, F_OK));
	redis_thaw(server);
	machine_stop(writer, SIGTERM);
	ck_assert_uint_eq(count_keys(server, BLOCK_KEYS), NR_BLOCKS);
}
END_TEST

START_TEST(test_mutable_keys_stay_on_their_machine)
{
	struct machine *writer, *reader;
	struct parcel *parcel;
	int fd;

	server_start("");
	writer = machine_start(NULL, "--disk DISK --disk-size 16M");
	reader = machine_start(NULL, "");
	fd = ops_connect(writer->daemon.resp);
	ck_assert_str_eq(ops_exchange(fd, "SET key value\r\nSAVE\r\nGET key\r\n", "value\r\n"),
			 "+OK\r\n+OK\r\n$5\r\nvalue\r\n");
	close(fd);
	put_range(writer->space, 0, 0, NR_BLOCKS, 1, BLOCK_BYTES);
	/* Nor does a chain go that is not to be used again. */
	parcel = parcel_create(writer->space, KVP_BLOCK_PUT, 100, 4, BLOCK_BYTES);
	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	parcel->batch.hint = KVP_REUSE_NEVER;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
	parcel_free(parcel);
	require_ok(kvp_pager_flush(writer->client.pager));
	ck_assert_int_eq(redis_do(server, "DBSIZE"), 0);

	publish(writer, 200, 1);
	ck_assert_uint_eq(get_range(reader->space, 0, 200, NR_BLOCKS, 1, BLOCK_BYTES), 0);
	fd = ops_connect(reader->daemon.resp);
	ck_assert_str_eq(ops_exchange(fd, "GET key\r\n", "\r\n"), "$-1\r\n");
	close(fd);
	ck_assert_uint_eq(figure(reader, "remote_misses"), 0);
	ck_assert_uint_eq(fetch(reader, 200, 1), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_delete_reaches_the_server)
{
	struct machine *writer;
	struct parcel *parcel;

	server_start("");
	writer = machine_start(NULL, "");
	publish(writer, 0, 1);
	parcel = parcel_create(writer->space, KVP_BLOCK_DELETE, 0, 10, 0);
	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	require_ok(kvp_blocks_run(&parcel->batch));
	ck_assert_uint_eq(parcel->batch.nr_leading, 10);
	ck_assert_uint_eq(fetch(writer, 0, 1), NR_BLOCKS - 10);
	redis_kill(server);
	require_ok(kvp_blocks_run(&parcel->batch));
	ck_assert_int_eq(parcel->batch.items->status, -ENOTCONN);
	parcel_free(parcel);
}
END_TEST

static uint32_t hits_as(const struct machine *machine, const char *password, uint32_t version)
{
	struct attached client = attach(&machine->daemon, password, GENEROUS_NS);
	uint32_t nr_hits = peek(&(struct machine){ .space = client.space }, 0, version);

	kvp_namespace_close(client.space);
	kvp_pager_close(client.pager);
	return nr_hits;
}

START_TEST(test_tenants_and_namespaces_stay_apart)
{
	const char *config = ops_format("[tenant own]\nusers = %u\n" OPS_TWO_TENANTS, geteuid());
	struct machine *writer = machine_create(config), *reader = machine_create(config);
	struct kvp_namespace *other;
	struct attached a;

	server_start("");
	machine_boot(writer, NULL, "");
	machine_boot(reader, NULL, "");
	a = attach(&writer->daemon, "pa", GENEROUS_NS);
	put_range(a.space, KVP_BLOCKS_CHAIN, 0, NR_BLOCKS, 1, BLOCK_BYTES);
	require_ok(kvp_pager_flush(a.pager));
	ck_assert_uint_eq(probe(writer, 0) + probe(reader, 0) + hits_as(reader, "pb", 1), 0);

	/* The same keys, with other bytes. */
	publish(writer, 0, 2);
	ck_assert_uint_eq(hits_as(reader, "pa", 1), NR_BLOCKS);
	ck_assert_uint_eq(peek(reader, 0, 2), NR_BLOCKS);
	other = attached_space(&reader->client, 1);
	ck_assert_uint_eq(get_range(other, KVP_BLOCKS_CHAIN, 0, NR_BLOCKS, 2, BLOCK_BYTES), 0);

	require_ok(kvp_namespace_invalidate(other));
	require_ok(kvp_namespace_invalidate(a.space));
	ck_assert_uint_eq(hits_as(reader, "pa", 1), 0);
	ck_assert_uint_eq(peek(reader, 0, 2), NR_BLOCKS);
	kvp_namespace_close(other);
	kvp_namespace_close(a.space);
	kvp_pager_close(a.pager);
}
END_TEST

static void *read_all(void *arg)
{
	const struct machine *machine = arg;
	struct attached client = attach(&machine->daemon, NULL, GENEROUS_NS);

	require(fetch(&(struct machine){ .space = client.space }, 0, 1) == NR_BLOCKS);
	kvp_namespace_close(client.space);
	kvp_pager_close(client.pager);
	return NULL;
}

START_TEST(test_more_readers_than_connections_all_get_their_blocks)
{
	pthread_t threads[12];
	struct machine *reader;

	server_start("");
	publish(machine_start(NULL, ""), 0, 1);
	reader = machine_start(NULL, "");
	ck_assert_uint_eq(probe(reader, 0), NR_BLOCKS);
	redis_freeze(server);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, read_all, reader));
	await_condition(figure(reader, "native_connections") > ARRAY_SIZE(threads) + 1);
	redis_thaw(server);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
}
END_TEST

void add_remote_sharing_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_blocks_are_written_behind_and_read_through);
	tcase_add_test(tcase, test_values_of_any_length_and_number_arrive_whole);
	tcase_add_test(tcase, test_a_get_with_too_little_room_learns_the_length);
	tcase_add_test(tcase, test_blocks_that_have_left_ram_are_sent_from_the_disk);
	tcase_add_test(tcase, test_a_clean_stop_sends_what_is_left);
	tcase_add_test(tcase, test_mutable_keys_stay_on_their_machine);
	tcase_add_test(tcase, test_a_delete_reaches_the_server);
	tcase_add_test(tcase, test_tenants_and_namespaces_stay_apart);
	tcase_add_test(tcase, test_more_readers_than_connections_all_get_their_blocks);
}
