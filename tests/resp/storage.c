/* storage.c - what becomes of values: in RAM, on the disk, and across restarts. */
#include "tests/resp/client.h"

#define FLOOD_KEY 1000000
#define HOUR_MS 3600000

static struct resp_client *restart(struct resp_client *client, int signal, const char *flags)
{
	resp_close(client);
	daemon_stop(&ops, signal);
	return resp_start(flags);
}

/* Around each length at which the trailer, the note, a buffer or a page changes. */
static struct resp_value edge_value(uint32_t key)
{
	static const uint32_t edges[] = { 2, 16, 4096, 8192, 16384, 65536, 131072, 1 * MIB };

	return (struct resp_value){ key, edges[key / 10] - 2 + key % 5, 1 };
}

static void check_facts(struct resp_client *client)
{
	for (uint32_t key = 0; key < 80; key++) {
		int64_t ttl = resp_number(client, ops_format("TTL k%u", key));

		require(key % 10 < 5 ? ttl == -1 : ttl > 3000 && ttl <= 3600);
		require(resp_number(client, ops_format("STRLEN k%u", key)) ==
			edge_value(key).len_bytes);
	}
}

static void check_values(struct resp_client *client)
{
	for (uint32_t key = 0; key < 80; key++)
		resp_write_text(client, ops_format("*2\r\n$3\r\nGET\r\n$%d\r\nk%u\r\n"
						   "*2\r\n$3\r\nGET\r\n$6\r\nabsent\r\n",
						   key < 10 ? 2 : 3, key));
	for (uint32_t key = 0; key < 80; key++) {
		require(resp_read_value(client, edge_value(key)));
		resp_expect(client, RESP_NIL);
	}
}

START_TEST(test_every_length_comes_back_from_ram_and_from_the_disk)
{
	const char *const flags = "--ram 64M --disk DISK --disk-size 128M";
	struct resp_client *client = resp_start(flags);

	for (uint32_t key = 0; key < 80; key++)
		resp_send_set(client, edge_value(key), key % 10 < 5 ? 0 : HOUR_MS);
	for (uint32_t key = 0; key < 80; key++)
		resp_expect(client, RESP_OK);
	check_facts(client);
	check_values(client);
	client = restart(client, SIGTERM, flags);
	check_facts(client);
	/* Large values were not read for that. */
	ck_assert_uint_lt(resp_info(client, "store_read_bytes"), 4 * MIB);
	client = restart(client, SIGTERM, flags);
	check_values(client);
	ck_assert_uint_gt(resp_info(client, "store_read_bytes"), 10 * MIB);
	resp_close(client);
}
END_TEST

/* A thread of the daemon's own copies it, and several sends carry it. */
START_TEST(test_a_long_value_comes_back)
{
	const char *const flags = "--ram 32M --disk DISK --disk-size 128M";
	const struct resp_value value = { 1, 5 * MIB, 1 };
	struct resp_client *client = resp_start(flags);

	resp_set(client, value);
	require(resp_get(client, value));
	client = restart(client, SIGTERM, flags);
	require(resp_get(client, value));
	/* No buffer could hold it now. */
	client = restart(client, SIGTERM, RESP_DISK);
	resp_ask(client, "EXISTS k1", ":0\r\n");
	resp_ask(client, "MGET k1 k1", "*2\r\n" RESP_NIL RESP_NIL);
	resp_close(client);
}
END_TEST

static struct resp_value version(uint32_t key, uint32_t stamp)
{
	return (struct resp_value){ key, 1 + kvp_mix64(key + 1000 * stamp) % (160 * KIB), stamp };
}

/* Of each four keys, one is left, one replaced, one deleted and one replaced by what expires. */
static uint32_t count_survivors(struct resp_client *client)
{
	uint32_t count = 0;

	for (uint32_t key = 0; key < 40; key++) {
		bool exists = resp_number(client, ops_format("EXISTS k%u", key));
		bool is_found = resp_get(client, version(key, 1 + (key % 4 != 0)));

		require_msg(key % 4 < 2 || !(exists || is_found), "k%u is back", key);
		count += is_found;
	}
	return count;
}

START_TEST(test_after_save_nothing_replaced_or_deleted_comes_back)
{
	struct resp_client *client = resp_start(RESP_DISK);

	for (uint32_t key = 0; key < 40; key++)
		resp_set(client, version(key, 1));
	resp_ask(client, "SAVE", RESP_OK);
	/* Once with the earlier values in RAM, and once with them only on the disk. */
	if (_i)
		client = restart(client, SIGKILL, RESP_DISK);
	for (uint32_t key = 0; key < 40; key += 4) {
		resp_set(client, version(key + 1, 2));
		resp_ask(client, ops_format("DEL k%u", key + 2), ":1\r\n");
		resp_send_set(client, version(key + 3, 2), 1);
		resp_expect(client, RESP_OK);
	}
	usleep(5000);
	resp_ask(client, "SAVE", RESP_OK);
	client = restart(client, SIGKILL, RESP_DISK);
	ck_assert_uint_eq(count_survivors(client), 20);
	resp_ask(client, "FLUSHALL", RESP_OK);
	client = restart(client, SIGKILL, RESP_DISK);
	ck_assert_uint_eq(count_survivors(client), 0);
	resp_close(client);
}
END_TEST

/* The earlier values lie among others that are kept in use, so their bytes stay on the disk. */
START_TEST(test_an_evicted_successor_uncovers_no_earlier_value)
{
	const char *const flags = "--ram 16M --disk DISK --disk-size 16M --replacement lru";
	struct resp_client *client = resp_start(flags);
	uint32_t nr_left = 8, nr_neighbours = 0;

	for (uint32_t key = 0; key < 8; key++) {
		resp_set(client, (struct resp_value){ key, 100, 1 });
		resp_set(client, version(100 + key, 1));
	}
	resp_ask(client, "SAVE", RESP_OK);
	resp_flood(client, FLOOD_KEY, 3 * MIB);
	for (uint32_t key = 0; key < 8; key++)
		resp_set(client, (struct resp_value){ key, 50000, 2 });
	resp_ask(client, "SAVE", RESP_OK);
	for (uint32_t round = 1; nr_left; round++) {
		require_msg(round < 100, "the successors are never evicted");
		resp_flood(client, FLOOD_KEY + 100 * round, 2 * MIB);
		for (uint32_t key = nr_left = 0; key < 8; key++) {
			resp_get(client, version(100 + key, 1));
			nr_left += resp_number(client, ops_format("TTL k%u", key)) != -2;
		}
	}
	client = restart(client, SIGKILL, flags);
	for (uint32_t key = 0; key < 8; key++) {
		resp_get(client, (struct resp_value){ key, 50000, 2 });
		nr_neighbours += resp_get(client, version(100 + key, 1));
	}
	ck_assert_uint_gt(nr_neighbours, 0);
	resp_close(client);
}
END_TEST

START_TEST(test_what_exists_has_reported_outlasts_a_flood)
{
	struct resp_client *client = resp_start(_i ? "--ram 16M --replacement lru" : "--ram 16M");
	uint64_t began_ns = kvp_now_ns();
	uint32_t nr_kept[2] = { 0 };

	for (uint32_t key = 0; key < 16; key++)
		resp_set(client, version(key, 1));
	resp_ask(client, "EXISTS k0 k2 k4 k6 k8 k10 k12 k14", ":8\r\n");
	resp_flood(client, FLOOD_KEY, 24 * MIB);
	for (uint32_t key = 0; key < 16; key++)
		nr_kept[key % 2] += resp_get(client, version(key, 1));
	ck_assert_uint_lt(nr_kept[1], 8);
	/* The promise is for ten seconds. */
	if (kvp_now_ns() - began_ns < UINT64_C(9000000000))
		ck_assert_uint_eq(nr_kept[0], 8);
	resp_close(client);
}
END_TEST

START_TEST(test_exists_reports_only_what_the_disk_gives_back)
{
	struct resp_client *client = resp_start(RESP_DISK);
	uint32_t nr_found = 0;

	for (uint32_t key = 0; key < 8; key++)
		resp_set(client, (struct resp_value){ key, 256 * 1024 + key % 2, 1 });
	resp_ask(client, "SAVE", RESP_OK);
	client = restart(client, SIGTERM, RESP_DISK);
	resp_ask(client, "EXISTS k0 k1 k2 k3", ":4\r\n");
	ops_shell(ops_format("shred -n1 -x %s/tenant-default/kvpager.store", ops.disk));
	resp_ask(client, "EXISTS k4 k5 k6 k7", ":0\r\n");
	for (uint32_t key = 0; key < 4; key++)
		nr_found += resp_get(client, (struct resp_value){ key, 256 * 1024 + key % 2, 1 });
	ck_assert_uint_eq(nr_found, 4);
	resp_close(client);
}
END_TEST

START_TEST(test_keys_are_apart_from_native_blocks)
{
	const struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { "RESP", 4 });
	struct resp_client *client = resp_start(RESP_DISK);
	struct ops_client native = ops_open(NULL);
	/* The bytes of this block's number are the key's name in the pager. */
	uint32_t number;

	memcpy(&number, "k10\r", sizeof(number));
	kvp_namespace_close(native.space);
	require_ok(kvp_namespace_open(native.pager, &desc, &native.space));
	ops_put(native, number, 1, 1);
	resp_ask(client, "DEL k10", ":0\r\n");
	resp_set(client, version(10, 1));
	require(ops_get(native, number, 1, 1));
	resp_ask(client, "FLUSHALL", RESP_OK);
	require(ops_get(native, number, 1, 1));
	resp_set(client, version(10, 2));
	require_ok(kvp_namespace_invalidate(native.space));
	require(resp_get(client, version(10, 2)));
	ops_close(native);
	resp_close(client);
}
END_TEST

/* Each owns its keys, so it knows the one value that each may have. */
static void *churn(void *arg)
{
	const uint32_t first_key = 100 * *(const uint32_t *)arg;
	struct resp_client *client = resp_open(NULL);
	uint64_t seed = test_seed((int)first_key);
	uint32_t stamps[48] = { 0 }, nr_hits = 0;

	for (uint32_t step = 1; step <= 250; step++) {
		uint32_t index = (seed = kvp_mix64(seed + 1)) % 48, key = first_key + index;
		uint32_t action = (seed >> 32) % 64;
		char command[24];

		sprintf(command, "%s k%u", action % 2 ? "DEL" : "EXISTS", key);
		if (!action) {
			resp_ask(client, "SAVE", RESP_OK);
		} else if (action < 8) {
			require(resp_number(client, command) <= (stamps[index] != 0));
			stamps[index] *= action % 2 == 0;
		} else if (action < 32) {
			stamps[index] = step;
			resp_send_set(client, version(key, step), action % 2 * HOUR_MS);
			resp_expect(client, RESP_OK);
		} else {
			nr_hits += resp_get(client, version(key, stamps[index]));
		}
	}
	require(nr_hits);
	resp_close(client);
	return NULL;
}

START_TEST(test_under_eviction_a_get_gives_the_latest_value_or_none)
{
	uint32_t numbers[] = { 0, 1, 2, 3, 4, 5, 6, 7 };
	pthread_t threads[ARRAY_SIZE(numbers)];

	daemon_start(&ops, _i ? "--ram 16M --disk DISK --disk-size 16M" : "--ram 16M");
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, churn, &numbers[i]));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_join(threads[i], NULL));
	require(ops_figure("default", "ram_evictions"));
}
END_TEST

void resp_add_storage_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "storage");

	tcase_add_test(tcase, test_every_length_comes_back_from_ram_and_from_the_disk);
	tcase_add_test(tcase, test_a_long_value_comes_back);
	tcase_add_loop_test(tcase, test_after_save_nothing_replaced_or_deleted_comes_back, 0, 2);
	tcase_add_test(tcase, test_an_evicted_successor_uncovers_no_earlier_value);
	tcase_add_loop_test(tcase, test_what_exists_has_reported_outlasts_a_flood, 0, 2);
	tcase_add_test(tcase, test_exists_reports_only_what_the_disk_gives_back);
	tcase_add_test(tcase, test_keys_are_apart_from_native_blocks);
	tcase_add_loop_test(tcase, test_under_eviction_a_get_gives_the_latest_value_or_none, 0, 2);
}
