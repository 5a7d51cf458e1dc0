/* values.c - what a put, a get, a probe and a delete do. */
#include "tests/blocks/cases.h"

#define RAM_BYTES (16 * MIB)
#define STORE_BYTES (64 * MIB)

/* Each side of every record size, and of every power of two. */
static uint64_t next_length(uint64_t len_bytes)
{
	if (len_bytes < 2 * KIB)
		return len_bytes + (len_bytes % 8 ? 7 : 1);
	return len_bytes % 4 == 1 ? 2 * len_bytes - 3 : len_bytes + 1;
}

START_TEST(test_values_of_every_size_come_back_from_each_tier)
{
	struct client client = client_open(_i, 2 * RAM_BYTES, STORE_BYTES);
	uint64_t nr_values = 0, end = 2 * MIB + 2;

	for (uint64_t len_bytes = 1; len_bytes < end;
	     len_bytes = next_length(len_bytes), nr_values++)
		require(!put_one(client.space, 0, len_bytes, 1, len_bytes));
	for (int pass = 0; pass < (has_store(&client) ? 3 : 1); pass++) {
		if (pass == 1)
			client_restart(&client);
		for (uint64_t len_bytes = 1; len_bytes < end; len_bytes = next_length(len_bytes)) {
			require(probe_one(client.space, len_bytes) == len_bytes);
			require(!get_one(client.space, 0, len_bytes, 1, len_bytes));
		}
		require(client_stats(&client).blocks_hit_store == (pass ? nr_values : 0));
		require(client_stats(&client).blocks_hit_memory == (pass == 1 ? 0 : nr_values));
	}
	client_close(&client);
}
END_TEST

START_TEST(test_largest_values_come_back_from_each_tier)
{
	uint64_t most_bytes = _i == PLACE_URING && !IS_SANITIZED ? KVP_MAX_VALUE_BYTES : 16 * MIB;
	struct client client = client_open(_i, 2 * most_bytes, 4 * most_bytes);

	for (uint64_t len_bytes = most_bytes; len_bytes > 2 * MIB; len_bytes = len_bytes / 4 - 1) {
		uint64_t nr_hits = client_stats(&client).blocks_hit_memory;

		require(!put_one(client.space, 0, len_bytes, 1, len_bytes));
		require(!get_one(client.space, 0, len_bytes, 1, len_bytes));
		require(client_stats(&client).blocks_hit_memory == nr_hits + 1);
		if (!has_store(&client))
			continue;
		client_empty_ram(&client);
		require(!get_one(client.space, 0, len_bytes, 1, len_bytes));
	}
	client_close(&client);
}
END_TEST

#define MAX_SEGMENTS 2000
#define GAP_BYTE 0x5a

/* Stretches of odd lengths, some empty, with gaps between them. */
struct scatter {
	struct kvp_segment segments[MAX_SEGMENTS];
	uint32_t nr_segments;
	char *buffer;
	uint64_t buffer_bytes;
};

static void scatter_create(struct scatter *scatter, uint64_t len_bytes, uint64_t *random)
{
	uint32_t most_bytes = 2 + 4 * len_bytes / (1 + kvp_random_below(random, MAX_SEGMENTS));
	char *at;

	scatter->buffer_bytes = len_bytes + 8 * MAX_SEGMENTS;
	at = scatter->buffer = test_alloc(scatter->buffer_bytes, 1);
	memset(at, GAP_BYTE, scatter->buffer_bytes);
	for (scatter->nr_segments = 0; len_bytes; scatter->nr_segments++) {
		uint64_t part_bytes = kvp_min(kvp_random_below(random, most_bytes), len_bytes);

		if (scatter->nr_segments == MAX_SEGMENTS - 1)
			part_bytes = len_bytes;
		at += 1 + kvp_random_below(random, 7);
		scatter->segments[scatter->nr_segments] =
			(struct kvp_segment){ part_bytes ? at : NULL, part_bytes };
		at += part_bytes;
		len_bytes -= part_bytes;
	}
}

static void scatter_write(struct scatter *scatter, const char *bytes, uint64_t len_bytes)
{
	for (const struct kvp_segment *segment = scatter->segments; len_bytes; segment++) {
		uint64_t part_bytes = kvp_min(segment->len_bytes, len_bytes);

		if (part_bytes)
			memcpy(segment->data, bytes, part_bytes);
		bytes += part_bytes;
		len_bytes -= part_bytes;
	}
}

static struct kvp_block_item run_scattered(struct kvp_namespace *space, enum kvp_block_op op,
					   uint32_t flags, const struct scatter *scatter)
{
	struct kvp_block_item item =
		KVP_INIT(kvp_block_item, .key = { "key", 3 }, .segments = scatter->segments,
			 .nr_segments = scatter->nr_segments);
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = op, .flags = flags,
						.space = space, .items = &item, .nr_items = 1);

	require_ok(kvp_blocks_run(&batch));
	return item;
}

/* The room is longer than the value, and nothing but the value's bytes may change. */
static void check_scattered(struct client *client, uint32_t flags, const char *bytes,
			    uint64_t len_bytes, uint64_t seed)
{
	struct scatter got, expected;
	struct kvp_block_item item;

	scatter_create(&got, len_bytes + 5000, &(uint64_t){ seed });
	scatter_create(&expected, len_bytes + 5000, &(uint64_t){ seed });
	scatter_write(&expected, bytes, len_bytes);
	item = run_scattered(client->space, KVP_BLOCK_GET, flags, &got);
	require(!item.status && item.value_bytes == len_bytes);
	require(!memcmp(got.buffer, expected.buffer, got.buffer_bytes));
	free(got.buffer);
	free(expected.buffer);
}

START_TEST(test_segments_may_be_scattered_and_unaligned)
{
	static const uint64_t lengths[] = { 1, 700, 4096, 12289, 300000, MIB + 5 };
	static const uint32_t flags[] = { KVP_BLOCKS_PEEK, KVP_BLOCKS_DIRECT, 0 };
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	uint64_t random = test_seed(_i);

	for (uint32_t round = 0; round < 2 * ARRAY_SIZE(lengths); round++) {
		uint64_t len_bytes = lengths[round / 2];
		bool is_direct = round % 2 && has_store(&client);
		char *bytes = test_alloc(len_bytes, 1);
		struct scatter source;

		pattern_fill(bytes, len_bytes, 0, round);
		scatter_create(&source, len_bytes, &random);
		scatter_write(&source, bytes, len_bytes);
		require(!run_scattered(client.space, KVP_BLOCK_PUT,
				       is_direct ? KVP_BLOCKS_DIRECT : 0, &source)
				 .status);
		check_scattered(&client, 0, bytes, len_bytes, kvp_random(&random));
		if (has_store(&client))
			client_empty_ram(&client);
		for (size_t i = 0; i < ARRAY_SIZE(flags); i++)
			check_scattered(&client, flags[i], bytes, len_bytes, kvp_random(&random));
		free(source.buffer);
		free(bytes);
	}
	client_close(&client);
}
END_TEST

START_TEST(test_too_little_room_gives_the_length)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_GET, 0, 3, 5000);
	struct kvp_block_item *items = parcel->batch.items;

	put_range(client.space, 0, 0, 3, 1, 5000);
	parcel->segments[1].len_bytes--;
	items[2].segments = NULL;
	items[2].nr_segments = 0;
	for (int pass = 0; pass < 1 + has_store(&client); pass++) {
		require_ok(kvp_blocks_run(&parcel->batch));
		require(parcel->batch.nr_leading == 1 && pattern_is(parcel->data, 5000, 0, 1));
		require(items[1].status == -ERANGE && items[1].value_bytes == 5000);
		require(items[2].status == -ERANGE && items[2].value_bytes == 5000);
		client_empty_ram(&client);
	}
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_a_put_replaces_and_a_delete_ends)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	require(!probe_one(client.space, 7) && get_one(client.space, 0, 7, 1, 10) == -ENOENT);
	delete_one(client.space, 7);
	require(!put_one(client.space, 0, 7, 1, 100000));
	require(!put_one(client.space, 0, 7, 2, 10));
	require(!get_one(client.space, 0, 7, 2, 10));
	delete_one(client.space, 7);
	require(!probe_one(client.space, 7) && get_one(client.space, 0, 7, 2, 10) == -ENOENT);
	require(client_stats(&client).blocks_published == 2);
	require(client_stats(&client).blocks_missed == 2);
	require(client_stats(&client).cache_blocks == 0);
	client_close(&client);
}
END_TEST

/* The second is too large for RAM, so it takes another way than its neighbours. */
START_TEST(test_the_last_put_of_a_key_in_a_batch_wins)
{
	struct client client = client_open(_i, 2 * MIB, STORE_BYTES);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 3, 2 * MIB);

	for (uint32_t i = 0; i < 3; i++) {
		parcel->keys[i] = 9;
		parcel->segments[i].len_bytes = i == 1 ? 2 * MIB : 100;
		pattern_fill(parcel->segments[i].data, parcel->segments[i].len_bytes, 9, i);
	}
	require_ok(kvp_blocks_run(&parcel->batch));
	require(!get_one(client.space, 0, 9, 2, 100));
	parcel->batch.nr_items = 2;
	require_ok(kvp_blocks_run(&parcel->batch));
	require(get_one(client.space, 0, 9, 1, 2 * MIB) == (has_store(&client) ? 0 : -ENOENT));
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_every_byte_of_a_key_counts)
{
	static const uint64_t lengths[] = { 1, 2, KVP_MAX_KEY_BYTES - 1, KVP_MAX_KEY_BYTES,
					    KVP_MAX_KEY_BYTES };
	static const char zeros[KVP_MAX_KEY_BYTES];
	static const char last_differs[KVP_MAX_KEY_BYTES] = { [KVP_MAX_KEY_BYTES - 1] = 1 };
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 5, 64);

	for (uint32_t i = 0; i < 5; i++)
		parcel->batch.items[i].key =
			(struct kvp_bytes){ i == 4 ? last_differs : zeros, lengths[i] };
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
	parcel->batch.op = KVP_BLOCK_GET;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 0)->batch));
	require(parcel_check(parcel, 1) == 5);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

static void check_apart(struct client *client, struct kvp_namespace *other)
{
	for (int pass = 0; pass < 1 + has_store(client); pass++) {
		require(!probe_one(other, 1) && get_one(other, 0, 1, 1, 4096) == -ENOENT);
		require(!put_one(other, KVP_BLOCKS_CHAIN, 1, 2, 4096) &&
			!get_one(other, 0, 1, 2, 4096));
		delete_one(other, 1);
		require_ok(kvp_namespace_invalidate(other));
		require(!get_one(client->space, 0, 1, 1, 4096));
		client_empty_ram(client);
	}
	kvp_namespace_close(other);
}

START_TEST(test_another_tenant_can_neither_see_nor_end_a_value)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	require(!put_one(client.space, 0, 1, 1, 4096));
	check_apart(&client, client_space(&client, "other"));
	client_close(&client);
}
END_TEST

START_TEST(test_a_value_of_the_same_size_in_another_layout_is_a_miss)
{
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "weights", 7 },
						  .layout = { "f16 [2][token][head]", 20 });
	struct client client = client_open_bare(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_namespace *other;

	require_ok(kvp_namespace_open(client.pager, &desc, &client.space));
	require(!put_one(client.space, 0, 1, 1, 4096));
	desc.layout.data = "f16 [token][2][head]";
	require_ok(kvp_namespace_open(client.pager, &desc, &other));
	check_apart(&client, other);
	client_close(&client);
}
END_TEST

START_TEST(test_a_chain_leaves_cached_values_as_they_are)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	put_range(client.space, KVP_BLOCKS_CHAIN, 0, 100, 1, 4096);
	put_range(client.space, KVP_BLOCKS_CHAIN, 0, 150, 2, 4096);
	if (has_store(&client))
		client_empty_ram(&client);
	put_range(client.space, KVP_BLOCKS_CHAIN, 0, 150, 3, 4096);
	require(get_range(client.space, KVP_BLOCKS_CHAIN, 0, 100, 1, 4096) == 100);
	require(get_range(client.space, KVP_BLOCKS_CHAIN, 100, 60, 2, 4096) == 50);
	require(client_stats(&client).blocks_published == 150);
	client_close(&client);
}
END_TEST

START_TEST(test_direct_values_stay_out_of_ram)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	require(!put_one(client.space, 0, 0, 1, 64 * KIB));
	require(!get_one(client.space, KVP_BLOCKS_DIRECT, 0, 1, 64 * KIB));
	if (has_store(&client)) {
		put_range(client.space, KVP_BLOCKS_DIRECT, 0, 100, 2, 64 * KIB);
		require(get_range(client.space, KVP_BLOCKS_DIRECT, 0, 100, 2, 64 * KIB) == 100);
		require(client_stats(&client).blocks_hit_store == 100);
	} else {
		require(put_one(client.space, KVP_BLOCKS_DIRECT, 0, 2, 64 * KIB) == -ENOSPC);
	}
	require(!client_stats(&client).cache_blocks);
	client_close(&client);
}
END_TEST

START_TEST(test_a_batch_of_a_million_items_keeps_to_the_budget)
{
	uint32_t nr_items = KVP_MAX_BATCH_BLOCKS / (IS_SANITIZED ? 32 : 1), nr_hits;
	struct client client = client_open(PLACE_RAM_ONLY, 2 * MIB, 0);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, nr_items, 3);

	require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
	require(parcel->batch.nr_leading == nr_items);
	parcel->batch.op = KVP_BLOCK_GET;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 0)->batch));
	nr_hits = parcel_check(parcel, 1);
	require(nr_hits == client_stats(&client).cache_blocks && nr_hits > 2 * MIB / 256);
	require(client_stats(&client).resident_peak_bytes <= 2 * MIB);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

void add_block_value_tests(TCase *tcase)
{
	add_heavy(tcase, test_values_of_every_size_come_back_from_each_tier, NR_PLACES);
	add_heavy(tcase, test_largest_values_come_back_from_each_tier, NR_PLACES);
	add_heavy(tcase, test_segments_may_be_scattered_and_unaligned, NR_PLACES);
	add_everywhere(tcase, test_too_little_room_gives_the_length);
	add_everywhere(tcase, test_a_put_replaces_and_a_delete_ends);
	add_everywhere(tcase, test_the_last_put_of_a_key_in_a_batch_wins);
	add_everywhere(tcase, test_every_byte_of_a_key_counts);
	add_everywhere(tcase, test_another_tenant_can_neither_see_nor_end_a_value);
	add_everywhere(tcase, test_a_value_of_the_same_size_in_another_layout_is_a_miss);
	add_heavy(tcase, test_a_chain_leaves_cached_values_as_they_are, NR_PLACES);
	add_heavy(tcase, test_direct_values_stay_out_of_ram, NR_PLACES);
	tcase_add_test(tcase, test_a_batch_of_a_million_items_keeps_to_the_budget);
	add_with_daemon(tcase, test_segments_may_be_scattered_and_unaligned);
	add_with_daemon(tcase, test_too_little_room_gives_the_length);
	add_with_daemon(tcase, test_a_put_replaces_and_a_delete_ends);
	add_with_daemon(tcase, test_every_byte_of_a_key_counts);
	add_with_daemon(tcase, test_another_tenant_can_neither_see_nor_end_a_value);
	add_with_daemon(tcase, test_a_value_of_the_same_size_in_another_layout_is_a_miss);
	add_with_daemon(tcase, test_direct_values_stay_out_of_ram);
}
