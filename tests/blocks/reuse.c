/* reuse.c - what replacement learns from batches, by their flags and hints. */
#include "tests/blocks/cases.h"

#define VALUE_BYTES (4 * KIB)
/* The budget holds more than twice as many values, and fewer than three times. */
#define NR_VALUES 350
#define RAM_BYTES (4 * MIB)

static struct client open_lru(void)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = RAM_BYTES, .replacement = "lru");
	struct client client = { 0 };

	require_ok(kvp_pager_open(&config, &client.pager));
	client.space = client_space(&client, "");
	return client;
}

/* Returns how many lead. */
static uint32_t run(struct client *client, enum kvp_block_op op, uint32_t flags, uint32_t hint,
		    uint64_t first_key, uint32_t nr_items)
{
	struct parcel *parcel = parcel_create(client->space, op, first_key, nr_items, VALUE_BYTES);
	uint32_t nr_leading;

	parcel->batch.flags = flags;
	parcel->batch.hint = hint;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
	nr_leading = parcel->batch.nr_leading;
	parcel_free(parcel);
	return nr_leading;
}

static uint32_t cached_prefix(struct client *client, uint64_t first_key, uint32_t nr_items)
{
	return run(client, KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK, 0, first_key,
		   nr_items);
}

static uint32_t nr_cached(struct client *client, uint64_t first_key, uint32_t nr_items)
{
	return get_range(client->space, KVP_BLOCKS_PEEK, first_key, nr_items, 1, VALUE_BYTES);
}

static const struct {
	enum kvp_block_op op;
	uint32_t flags;
	bool is_use;
} visits[] = {
	{ KVP_BLOCK_GET, 0, true },
	{ KVP_BLOCK_GET, KVP_BLOCKS_PEEK, false },
	{ KVP_BLOCK_GET, KVP_BLOCKS_CHAIN, false },
	{ KVP_BLOCK_PUT, 0, true },
	{ KVP_BLOCK_PROBE, 0, false },
	{ KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN, true },
	{ KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK, false },
};

START_TEST(test_only_a_use_saves_values_from_eviction)
{
	struct client client = open_lru();

	put_range(client.space, 0, 0, 2 * NR_VALUES, 1, VALUE_BYTES);
	require(run(&client, visits[_i].op, visits[_i].flags, 0, 0, NR_VALUES) == NR_VALUES);
	put_range(client.space, 0, 1000, NR_VALUES, 1, VALUE_BYTES);
	require((nr_cached(&client, 0, NR_VALUES) == NR_VALUES) == visits[_i].is_use);
	require((nr_cached(&client, NR_VALUES, NR_VALUES) < NR_VALUES) == visits[_i].is_use);
	kvp_pager_close(client.pager);
}
END_TEST

/* With and without a probe, and with one that is longer than the learner takes at once. */
START_TEST(test_a_chain_loses_its_tail_first)
{
	static const uint32_t nr_probed[] = { 0, 2 * NR_VALUES, 9000 };
	struct client client = open_lru();
	uint32_t nr_left;

	require(!run(&client, KVP_BLOCK_PROBE, KVP_BLOCKS_CHAIN, 0, 0, nr_probed[_i]));
	run(&client, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, 0, 0, 2 * NR_VALUES);
	put_range(client.space, 0, 10000, NR_VALUES, 1, VALUE_BYTES);
	nr_left = nr_cached(&client, 0, 2 * NR_VALUES);
	require(nr_left > NR_VALUES && nr_left < 2 * NR_VALUES);
	require(cached_prefix(&client, 0, 9000) == nr_left);
	kvp_pager_close(client.pager);
}
END_TEST

START_TEST(test_a_chain_that_is_put_in_parts_is_one_by_its_parents)
{
	struct client client = open_lru();
	uint32_t nr_left;

	for (uint64_t first = 0; first < 2 * NR_VALUES; first += 10) {
		struct parcel *parcel =
			parcel_create(client.space, KVP_BLOCK_PUT, first, 10, VALUE_BYTES);
		uint64_t parent = first - 1;

		parcel->batch.flags = KVP_BLOCKS_CHAIN;
		if (first)
			parcel->batch.parent = (struct kvp_bytes){ &parent, sizeof(parent) };
		require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
		parcel_free(parcel);
	}
	put_range(client.space, 0, 1000, NR_VALUES, 1, VALUE_BYTES);
	nr_left = nr_cached(&client, 0, 2 * NR_VALUES);
	require(nr_left < 2 * NR_VALUES && cached_prefix(&client, 0, 2 * NR_VALUES) == nr_left);
	kvp_pager_close(client.pager);
}
END_TEST

START_TEST(test_values_that_will_never_be_reused_go_first)
{
	struct client client = client_open(PLACE_RAM_ONLY, RAM_BYTES, 0);

	run(&client, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, KVP_REUSE_UNKNOWN, 0, NR_VALUES);
	run(&client, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, KVP_REUSE_NEVER, 1000, NR_VALUES);
	run(&client, KVP_BLOCK_PUT, KVP_BLOCKS_CHAIN, KVP_REUSE_UNKNOWN, 2000, NR_VALUES);
	require(nr_cached(&client, 0, NR_VALUES) == NR_VALUES);
	require(nr_cached(&client, 1000, NR_VALUES) < NR_VALUES);
	client_close(&client);
}
END_TEST

void add_block_reuse_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_only_a_use_saves_values_from_eviction, 0,
			    ARRAY_SIZE(visits));
	tcase_add_loop_test(tcase, test_a_chain_loses_its_tail_first, 0, 3);
	tcase_add_test(tcase, test_a_chain_that_is_put_in_parts_is_one_by_its_parents);
	tcase_add_test(tcase, test_values_that_will_never_be_reused_go_first);
}
