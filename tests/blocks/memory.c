/* memory.c - values within the RAM budget, which they share with sequences. */
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pager/values/heap_map.h"
#include "tests/blocks/cases.h"
#include "tests/blocks/recount.h"
#include "tests/blocks/stall.h"
#include "tests/support/sandbox.h"
#include "tests/support/shadow.h"

#define STORE_BYTES (128 * MIB)

static uint64_t anonymous_bytes(void)
{
	FILE *file = fopen("/proc/self/smaps_rollup", "r");
	uint64_t len_bytes = 0;
	char line[256];

	require(file);
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, "Anonymous:", 10))
			len_bytes = strtoull(line + 10, NULL, 10) * KIB;
	fclose(file);
	return len_bytes;
}

static void run_resized(struct parcel *parcel, enum kvp_block_op op, uint64_t key,
			uint64_t len_bytes)
{
	parcel->batch.op = op;
	parcel->keys[0] = key;
	parcel->segments->len_bytes = len_bytes;
	require_ok(kvp_blocks_run(&parcel->batch));
	require(op == KVP_BLOCK_GET || parcel->batch.nr_leading);
}

/* Each size fills RAM in turn, while a few values of every size stay hot and are strewn about. */
START_TEST(test_the_process_keeps_to_the_budget_as_sizes_change)
{
	static const uint64_t lengths[] = { 1, 100000, 700, 4096, 60, 5000, 1800, 250000 };
	struct parcel *parcel = parcel_fill(parcel_create(NULL, KVP_BLOCK_PUT, 0, 1, 250000), 1);
	uint64_t former_bytes = anonymous_bytes(), ram_bytes = 32 * MIB;
	struct client client = client_open(PLACE_RAM_ONLY, ram_bytes, 0);

	parcel->batch.space = client.space;
	for (uint64_t turn = 0; turn < ARRAY_SIZE(lengths); turn++) {
		uint64_t nr_values = ram_bytes / (lengths[turn] + 160) / 16;

		for (uint64_t part = 0; part < 20; part++) {
			for (uint64_t i = 0; i < nr_values; i++)
				run_resized(parcel, KVP_BLOCK_PUT, (turn * 20 + part) << 20 | i,
					    lengths[turn]);
			for (uint64_t hot = 0; hot <= turn * 20 + part; hot++)
				run_resized(parcel, KVP_BLOCK_GET, hot << 20, lengths[hot / 20]);
		}
		require(anonymous_bytes() <= former_bytes + ram_bytes);
		require(client_stats(&client).cache_bytes > ram_bytes * 2 / 3);
	}
	require_ok(kvp_pager_set_budget(client.pager, 8 * MIB));
	/* malloc() keeps the buckets that the index has outgrown. */
	require(anonymous_bytes() <= former_bytes + 11 * MIB);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

/* Returns the page faults that a thousand batches of new values took. */
static long churn(struct parcel *parcel, uint64_t *random)
{
	struct rusage before, after;

	getrusage(RUSAGE_SELF, &before);
	for (uint32_t round = 0; round < 1000; round++) {
		for (uint32_t i = 0; i < 16; i++) {
			parcel->keys[i] += 16;
			parcel->segments[i].len_bytes = 1 + kvp_random_below(random, 64 * KIB);
		}
		require_ok(kvp_blocks_run(&parcel->batch));
		require(parcel->batch.nr_leading == 16);
	}
	getrusage(RUSAGE_SELF, &after);
	return after.ru_minflt - before.ru_minflt;
}

START_TEST(test_a_full_cache_takes_no_new_memory_from_the_system)
{
	struct client client = client_open(PLACE_RAM_ONLY, 16 * MIB, 0);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 16, 64 * KIB);
	uint64_t random = test_seed(0);
	long nr_faults = LONG_MAX;

	parcel_fill(parcel, 1);
	churn(parcel, &random);
	sandbox_refuse(SYS_mmap, EPERM);
	/* Pages that the kernel moves fault too, but only now and then. */
	for (int i = 0; i < 3 && nr_faults >= 16; i++)
		nr_faults = churn(parcel, &random);
	require_msg(nr_faults < 16, "%ld page faults", nr_faults);
	require(client_stats(&client).cache_bytes > 13 * MIB);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_most_of_any_budget_holds_values)
{
	for (uint64_t ram_bytes = MIB; ram_bytes <= (IS_SANITIZED ? 4 : 16) * MIB; ram_bytes *= 4) {
		struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = ram_bytes);
		struct client client = { 0 };
		uint32_t nr_fitting = ram_bytes / (4 * KIB), nr_hits;

		require_ok(kvp_pager_open(&config, &client.pager));
		client.space = client_space(&client, "");
		put_range(client.space, 0, 0, 3 * nr_fitting, 1, 4 * KIB);
		nr_hits = get_range(client.space, 0, 0, 3 * nr_fitting, 1, 4 * KIB);
		require_msg(nr_hits >= nr_fitting * (ram_bytes == MIB ? 0.75 : 0.85), "%u of %u",
			    nr_hits, nr_fitting);
		recount_values(client.pager);
		kvp_pager_close(client.pager);
	}
}
END_TEST

static uint32_t count_mappings(void)
{
	FILE *file = fopen("/proc/self/maps", "r");
	uint32_t count = 0;

	require(file);
	for (int c; (c = getc(file)) != EOF;)
		count += c == '\n';
	fclose(file);
	return count;
}

/* Of 256 GiB, untouched. Giving back every other chunk is what would split mappings most. */
START_TEST(test_a_huge_heap_takes_few_mappings)
{
	uint32_t nr_chunks = 256 * GIB / KVP_CHUNK_MAX_BYTES, nr_mappings = count_mappings();
	struct kvp_heap_map **maps = test_alloc(nr_chunks, sizeof(*maps));
	char **bases = test_alloc(nr_chunks, sizeof(*bases));
	struct kvp_list vacant;

	kvp_list_init(&vacant);
	for (uint32_t i = 0; i < nr_chunks; i++) {
		bases[i] = kvp_heap_map_take(&vacant, KVP_CHUNK_MAX_BYTES, KVP_MAP_MAX_CHUNKS,
					     &maps[i]);
		require(bases[i] && (uintptr_t)bases[i] % KVP_CHUNK_MAX_BYTES == 0);
	}
	for (uint32_t first = 0; first < 2; first++) {
		require(count_mappings() < nr_mappings + 4096);
		for (uint32_t i = first; i < nr_chunks; i += 2)
			kvp_heap_map_release(&vacant, maps[i], bases[i]);
	}
	require(kvp_list_empty(&vacant) && count_mappings() < nr_mappings + 8);
	free(maps);
	free(bases);
}
END_TEST

static uint64_t mixed_length(uint64_t key)
{
	return 1 + kvp_mix64(key) % (key % 4 ? 3000 : 100000);
}

/* What is left lies all over the heap, so it has to be moved rather than evicted. */
START_TEST(test_a_lower_budget_keeps_the_values_that_fit_and_a_higher_one_is_used)
{
	struct client client = client_open(_i, 64 * MIB, STORE_BYTES);
	uint64_t nr_hits;

	for (uint64_t key = 0; key < 1800; key++)
		require(!put_one(client.space, 0, key, 1, mixed_length(key)));
	for (uint64_t key = 0; key < 1800; key++)
		if (key % 9)
			delete_one(client.space, key);
	recount_values(client.pager);
	require_ok(kvp_pager_set_budget(client.pager, 12 * MIB));
	require(client_stats(&client).resident_bytes <= 12 * MIB);
	recount_values(client.pager);
	for (uint64_t key = 0; key < 1800; key += 9)
		require(!get_one(client.space, 0, key, 1, mixed_length(key)));
	require(client_stats(&client).blocks_hit_memory == 200);

	require_ok(kvp_pager_set_budget(client.pager, MIB));
	require(client_stats(&client).resident_bytes <= MIB);
	require(!put_one(client.space, 0, 1, 1, 4 * KIB) &&
		!get_one(client.space, 0, 1, 1, 4 * KIB));
	require_ok(kvp_pager_set_budget(client.pager, 48 * MIB));
	put_range(client.space, 0, 2000, 256, 1, 64 * KIB);
	nr_hits = client_stats(&client).blocks_hit_memory;
	require(get_range(client.space, 0, 2000, 256, 1, 64 * KIB) == 256);
	require(client_stats(&client).blocks_hit_memory == nr_hits + 256);
	client_close(&client);
}
END_TEST

/* The sequence takes most of what the budget has for pages. */
#define SEQ_RAM_BYTES (16 * MIB)
#define SEQ_TOKENS 6144

START_TEST(test_values_make_way_for_sequences_and_come_back)
{
	struct client client = client_open(_i, SEQ_RAM_BYTES, STORE_BYTES);
	struct shadow *shadow = shadow_create(&client.rig->model, 0);
	uint64_t key = 0;

	for (; shadow->nr_tokens < SEQ_TOKENS; key += 1024) {
		put_range(client.space, 0, key, 1024, 1, 7000);
		require_ok(shadow_grow(shadow, 1024));
	}
	put_range(client.space, 0, key, 1024, 1, 7000);
	require(!client_stats(&client).pages_spilled && !client_stats(&client).steps_refused);
	require(client_stats(&client).resident_peak_bytes <= SEQ_RAM_BYTES);
	require_ok(shadow_check_read(shadow, 3, 0, SEQ_TOKENS));
	require(get_range(client.space, 0, key, 1024, 1, 7000));
	shadow_free(shadow);
	put_range(client.space, 0, 0, 1024, 2, 7000);
	recount_values(client.pager);
	require(client_stats(&client).cache_bytes > SEQ_RAM_BYTES / 3);
	client_close(&client);
}
END_TEST

static void publish_some(struct client *client, uint32_t nr_tokens)
{
	struct shadow *shadow = shadow_create(&client->rig->model, 0);
	uint32_t nr_published;

	require_ok(kvp_seq_set_namespace(shadow->seq, client->space));
	require_ok(shadow_grow(shadow, nr_tokens));
	require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_UNKNOWN, &nr_published));
	require(nr_published == nr_tokens);
	shadow_free(shadow);
}

START_TEST(test_values_and_prefixes_take_memory_from_each_other)
{
	struct client client = client_open(PLACE_RAM_ONLY, 4 * MIB, 0);

	for (uint32_t round = 0; round < 2; round++) {
		for (int i = 0; i < 12; i++)
			publish_some(&client, 512);
		require(rig_committed_bytes(client.rig) > 2 * MIB);
		put_range(client.space, 0, round * 1000, 400, 1, 32 * KIB);
		require(get_range(client.space, KVP_BLOCKS_PEEK, round * 1000, 400, 1, 32 * KIB) >
			64);
		require(client_stats(&client).resident_peak_bytes <= 4 * MIB);
	}
	client_close(&client);
}
END_TEST

static void *end_stall_soon(void *stall)
{
	usleep(30000);
	stall_end(stall);
	return NULL;
}

START_TEST(test_a_sequence_waits_for_writes_rather_than_spill_or_empty_the_cache)
{
	struct client client = client_open(_i, SEQ_RAM_BYTES, STORE_BYTES);
	struct shadow *shadow = shadow_create(&client.rig->model, 0);
	struct stall *stall;
	pthread_t thread;

	put_range(client.space, 0, 0, 800, 1, 8 * KIB);
	recount_values(client.pager);
	stall = stall_begin(client.pager);
	/* Each takes the place that the one before it left, so they lie all over the heap. */
	for (uint64_t key = 0; key < 800; key += 10)
		require(!put_one(client.space, 0, key, 2, 8 * KIB));
	require(!pthread_create(&thread, NULL, end_stall_soon, stall));
	require_ok(shadow_grow(shadow, 4096));
	pthread_join(thread, NULL);
	require(!client_stats(&client).pages_spilled && client_stats(&client).cache_blocks > 200);
	require(client_stats(&client).blocks_evicted);
	shadow_free(shadow);
	client_close(&client);
}
END_TEST

START_TEST(test_values_are_served_or_declined_while_sequences_have_all_the_ram)
{
	struct client client = client_open(_i, 2 * MIB, STORE_BYTES);
	struct shadow *shadow = shadow_create(&client.rig->model, 0);

	require(!put_one(client.space, 0, 0, 1, 64 * KIB));
	while (shadow->nr_tokens < 4096 && !shadow_grow(shadow, 32))
		;
	require(!client_stats(&client).cache_blocks);
	if (has_store(&client)) {
		put_range(client.space, 0, 0, 100, 2, 64 * KIB);
		require(get_range(client.space, 0, 0, 100, 2, 64 * KIB) == 100);
	} else {
		require(put_one(client.space, 0, 0, 2, 64 * KIB) == -ENOMEM);
	}
	require(client_stats(&client).resident_peak_bytes <= 2 * MIB);
	require_ok(shadow_check_read(shadow, 0, 0, shadow->nr_tokens));
	shadow_free(shadow);
	client_close(&client);
}
END_TEST

/* On a device, values do not draw on the sequences' budget. */
static void add_on_cpu(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, PLACE_URING, PLACE_DEVICE);
	tcase_add_loop_test(tcase, test, PLACE_RAM_ONLY, NR_PLACES);
}

void add_block_memory_tests(TCase *tcase)
{
	/* A sanitizer's own memory would drown what these measure. */
	if (!IS_SANITIZED) {
		tcase_add_test(tcase, test_the_process_keeps_to_the_budget_as_sizes_change);
		tcase_add_test(tcase, test_a_full_cache_takes_no_new_memory_from_the_system);
		tcase_add_test(tcase, test_a_huge_heap_takes_few_mappings);
	}
	tcase_add_test(tcase, test_most_of_any_budget_holds_values);
	add_heavy(tcase, test_a_lower_budget_keeps_the_values_that_fit_and_a_higher_one_is_used,
		  NR_PLACES);
	add_heavy(tcase, test_values_make_way_for_sequences_and_come_back, NR_PLACES);
	tcase_add_loop_test(tcase,
			    test_a_sequence_waits_for_writes_rather_than_spill_or_empty_the_cache,
			    PLACE_URING, PLACE_DEVICE);
	tcase_add_test(tcase, test_values_and_prefixes_take_memory_from_each_other);
	add_on_cpu(tcase, test_values_are_served_or_declined_while_sequences_have_all_the_ram);
}
