/* backlog.c - what becomes of puts and gets that run ahead of the disk. */
#include <unistd.h>

#include "pager/pager.h"
#include "tests/blocks/cases.h"
#include "tests/blocks/stall.h"

#define RAM_BYTES (64 * MIB)
#define STORE_BYTES (32 * MIB)
#define TINY_BYTES 16
/* More than the store's memory has room for when it opens. */
#define NR_MANY 12000

START_TEST(test_the_stores_index_grows_for_a_burst_of_puts)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct stall *stall = stall_begin(client.pager);

	put_range(client.space, 0, 0, 2 * NR_MANY, 1, TINY_BYTES);
	stall_end(stall);
	require_ok(kvp_pager_flush(client.pager));
	require_msg(client_stats(&client).store_blocks == 2 * NR_MANY, "the store has only %u",
		    (uint32_t)client_stats(&client).store_blocks);
	client_close(&client);
}
END_TEST

START_TEST(test_the_stores_index_grows_for_direct_puts_that_come_singly)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	uint64_t resident_bytes;

	require(!put_one(client.space, KVP_BLOCKS_DIRECT, 0, 1, TINY_BYTES));
	resident_bytes = client_stats(&client).resident_bytes;
	/* Enough for one step of the store's memory. */
	for (uint32_t key = 1; key < 1500; key++)
		require(!put_one(client.space, KVP_BLOCKS_DIRECT, key, 1, TINY_BYTES));
	require(client_stats(&client).resident_bytes >= resident_bytes + 1500 * 150);
	client_close(&client);
}
END_TEST

START_TEST(test_a_direct_get_has_no_deadline)
{
	struct client client = client_open_bare(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_block_queue *queue;
	struct parcel *parcel;
	struct stall *stall;

	client.pager->cache_config.deadline_ns = 1000000;
	client.space = client_space(&client, "");
	put_range(client.space, KVP_BLOCKS_DIRECT, 0, 4, 1, 20000);
	parcel = parcel_create(client.space, KVP_BLOCK_GET, 0, 4, 20000);
	parcel->batch.flags = KVP_BLOCKS_DIRECT;
	stall = stall_begin(client.pager);
	queue = client_launch(&client, &parcel->batch);
	usleep(50000);
	stall_end(stall);
	client_land(queue);
	require(parcel_check(parcel, 1) == 4);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_a_flush_tells_of_a_value_that_was_not_written)
{
	struct client client = client_open(_i, RAM_BYTES, MIB);

	require(!put_one(client.space, 0, 0, 1, MIB));
	require_error(kvp_pager_flush(client.pager), -EFBIG, "too small for the value");
	require(!put_one(client.space, 0, 1, 1, KIB));
	require_ok(kvp_pager_flush(client.pager));
	client_close(&client);
}
END_TEST

void add_block_backlog_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_the_stores_index_grows_for_a_burst_of_puts);
	tcase_add_test(tcase, test_the_stores_index_grows_for_direct_puts_that_come_singly);
	add_with_store(tcase, test_a_direct_get_has_no_deadline);
	tcase_add_test(tcase, test_a_flush_tells_of_a_value_that_was_not_written);
}
