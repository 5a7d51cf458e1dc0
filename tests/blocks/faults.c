/* faults.c - values on a disk that is damaged, refuses writes or hangs. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "pager/pager.h"
#include "tests/blocks/cases.h"
#include "tests/blocks/stall.h"
#include "tests/support/sandbox.h"

#define RAM_BYTES (8 * MIB)
#define STORE_BYTES (8 * MIB)
#define VALUE_BYTES (16 * KIB)

static const uint32_t ways_to_read[] = { 0, KVP_BLOCKS_PEEK, KVP_BLOCKS_DIRECT };

static void damage(uint64_t key, uint32_t version)
{
	int fd = client_store_fd();
	char start[64], *image, *found;
	struct stat file;

	require(!fstat(fd, &file));
	image = mmap(NULL, file.st_size, PROT_READ, MAP_SHARED, fd, 0);
	require(image != MAP_FAILED);
	pattern_fill(start, sizeof(start), key, version);
	found = memmem(image, file.st_size, start, sizeof(start));
	require(found && !munmap(image, file.st_size));
	sandbox_flip_byte(fd, found - image + 5000);
}

START_TEST(test_a_damaged_value_is_a_miss_of_its_own_and_is_listed_no_more)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_GET, 0, 8, VALUE_BYTES);

	for (uint32_t way = 0; way < ARRAY_SIZE(ways_to_read); way++) {
		put_range(client.space, 0, 0, 8, way, VALUE_BYTES);
		client_empty_ram(&client);
		damage(3, way);
		require(probe_one(client.space, 3) == VALUE_BYTES);
		parcel->batch.flags = ways_to_read[way];
		require_ok(kvp_blocks_run(&parcel->batch));
		require(parcel_check(parcel, way) == 7 && parcel->batch.nr_leading == 3);
		require(!probe_one(client.space, 3));
		require(client_stats(&client).store_checksum_errors == way + 1);
		require(client_stats(&client).blocks_missed == way + 1);
	}
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_a_value_that_cannot_be_read_is_a_miss)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	put_range(client.space, 0, 0, 30, 1, VALUE_BYTES);
	client_empty_ram(&client);
	sandbox_reopen(client_store_fd(), O_WRONLY);
	for (uint32_t way = 0; way < ARRAY_SIZE(ways_to_read); way++)
		require(!get_range(client.space, ways_to_read[way], 10 * way, 10, 1, VALUE_BYTES));
	require(client_stats(&client).store_io_errors && !client_stats(&client).cache_blocks);
	client_close(&client);
}
END_TEST

START_TEST(test_a_value_that_was_not_written_is_not_listed_by_the_store)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	put_range(client.space, 0, 0, 3, 1, VALUE_BYTES);
	require_ok(kvp_pager_flush(client.pager));
	sandbox_reopen(client_store_fd(), O_RDONLY);
	require(put_one(client.space, KVP_BLOCKS_DIRECT, 0, 2, VALUE_BYTES) == -ENOSPC);
	require(!put_one(client.space, 0, 1, 2, VALUE_BYTES));
	require(kvp_pager_flush(client.pager) < 0);
	require(!get_one(client.space, 0, 1, 2, VALUE_BYTES));
	client_empty_ram(&client);
	require(client_stats(&client).blocks_declined == 2);
	require(!probe_one(client.space, 0) && !probe_one(client.space, 1));
	require(!get_one(client.space, 0, 2, 1, VALUE_BYTES));
	client_close(&client);
}
END_TEST

/* More than the pool has errands, and often enough to leave all of them with the disk. */
START_TEST(test_a_disk_that_hangs_gives_misses_and_spares_the_buffers)
{
	struct client client = client_open_bare(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *parcel;
	struct stall *stall;

	client.pager->cache_config.deadline_ns = 20000000;
	client.space = client_space(&client, "");
	parcel = parcel_create(client.space, KVP_BLOCK_GET, 0, 300, 4 * KIB);
	put_range(client.space, 0, 0, 300, 1, 4 * KIB);
	client_empty_ram(&client);
	require(!put_one(client.space, 0, 299, 1, 4 * KIB));
	stall = stall_begin(client.pager);
	for (int round = 0; round < 5; round++) {
		parcel->batch.flags = round ? 0 : KVP_BLOCKS_PEEK;
		require_ok(kvp_blocks_run(&parcel->batch));
		require(parcel_check(parcel, 1) == 1);
	}
	require(client_stats(&client).store_timeouts);
	parcel_fill(parcel, 7);
	stall_end(stall);
	/* On a busy machine, any one read may take as long. */
	for (uint32_t key = 0; key < 300; key++)
		while (get_one(client.space, 0, key, 1, 4 * KIB))
			require(probe_one(client.space, key));
	client_close(&client);
	for (uint32_t key = 0; key < 300; key++)
		require(pattern_is(parcel->segments[key].data, 4 * KIB, key, 7));
	parcel_free(parcel);
}
END_TEST

void add_block_disk_fault_tests(TCase *tcase)
{
	add_with_store(tcase, test_a_damaged_value_is_a_miss_of_its_own_and_is_listed_no_more);
	add_with_store(tcase, test_a_value_that_cannot_be_read_is_a_miss);
	add_with_store(tcase, test_a_value_that_was_not_written_is_not_listed_by_the_store);
	add_with_store(tcase, test_a_disk_that_hangs_gives_misses_and_spares_the_buffers);
}
