/* values.c - what a put, a get, a probe and a delete do. */
#include "tests/blocks/cases.h"

#define RAM_BYTES (16 * MIB)
#define STORE_BYTES (64 * MIB)

static bool has_store(const struct client *client)
{
	return client->place != PLACE_RAM_ONLY;
}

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

void add_block_value_tests(TCase *tcase)
{
	add_everywhere(tcase, test_values_of_every_size_come_back_from_each_tier);
}
