/* faults.c - a disk that is damaged, slow, full or failing costs misses, and nothing worse. */
#include <unistd.h>

#include "blockstore/checksum.h"
#include "tests/store/cases.h"
#include "tests/store/shelf.h"

#define NR_VALUES 300
#define DEADLINE_NS 20000000

static uint64_t offset_of(struct shelf *shelf, uint32_t id)
{
	struct kvp_key key = key_of(id);
	const struct kvp_piece *piece;
	uint64_t offset;

	pthread_mutex_lock(&shelf->store->lock);
	piece = &kvp_store_find(shelf->store, &key)->piece;
	offset = kvp_disk_region_offset(&shelf->store->root, piece->region) + piece->offset_bytes;
	pthread_mutex_unlock(&shelf->store->lock);
	return offset;
}

enum harm {
	FLIPPED_BIT,
	ANOTHER_KEYS_BYTES,
	SWAPPED_PAGE,
	READ_ERROR,
	NR_HARMS
};

START_TEST(test_a_value_that_fails_to_read_is_a_miss_and_is_dropped)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct value value = { 0, 1, 8192 };
	const char *bytes = shelf->disk->seen.bytes;
	uint64_t offset;

	shelf_put_many(shelf, value, 2);
	offset = offset_of(shelf, 0);
	if (_i == FLIPPED_BIT)
		disk_damage(shelf->disk, offset + 8191, &(char){ bytes[offset + 8191] ^ 1 }, 1);
	if (_i == ANOTHER_KEYS_BYTES)
		disk_damage(shelf->disk, offset, bytes + offset_of(shelf, 1), 8192);
	if (_i == SWAPPED_PAGE) {
		char page[DISK_PAGE];

		memcpy(page, bytes + offset, DISK_PAGE);
		disk_damage(shelf->disk, offset, bytes + offset + DISK_PAGE, DISK_PAGE);
		disk_damage(shelf->disk, offset + DISK_PAGE, page, DISK_PAGE);
	}
	if (_i == READ_ERROR)
		disk_fail(shelf->disk, DISK_READ, 0, 1, -EIO);
	require_error(shelf_get(shelf, value), -EIO, _i == READ_ERROR ? "not read" : "checksum");
	require(shelf_has_logged(shelf, _i == READ_ERROR ? "read" : "checksum"));
	require(shelf_stats(shelf).checksum_errors + shelf_stats(shelf).io_errors == 1);
	require(!shelf_probe(shelf, 0));
	shelf_reopen(shelf);
	require(!shelf_probe(shelf, 0) && shelf_count(shelf, value, 2) == 1);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_failed_write_lists_nothing_and_ends_the_earlier_value)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);

	require_ok(shelf_put(shelf, (struct value){ 0, 1, 100 }));
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	disk_fail(shelf->disk, DISK_WRITE, 2, 3, -ENOSPC);
	require_error(shelf_put(shelf, (struct value){ 0, 2, 300000 }), -ENOSPC, "could not write");
	require(!shelf_probe(shelf, 0));
	require_ok(shelf_put(shelf, (struct value){ 1, 1, 300000 }));
	shelf_reopen(shelf);
	require(!shelf_probe(shelf, 0) && shelf_probe(shelf, 1));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_failed_sync_is_final)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct value value = { 0, 1, 5000 };
	uint64_t written_bytes;

	shelf_put_many(shelf, value, 8);
	disk_fail(shelf->disk, DISK_SYNC, _i, _i + 1, -EIO);
	require_error(shelf_do(shelf, KVP_STORE_FLUSH, 0), -EIO, "could not sync");
	written_bytes = shelf_stats(shelf).written_bytes;
	require_error(shelf_put(shelf, (struct value){ 0, 2, 10 }), -EIO, "since a sync failed");
	require_ok(shelf_do(shelf, KVP_STORE_DELETE, 1));
	require_ok(shelf_do(shelf, KVP_STORE_INVALIDATE, 2));
	require(shelf_count(shelf, value, 8) == 4 && !shelf_probe(shelf, 0));
	require(shelf_do(shelf, KVP_STORE_FLUSH, 0) == -EIO);
	require(shelf_stats(shelf).written_bytes == written_bytes);
	require(shelf_has_logged(shelf, "writes no more"));
	require_error(shelf_close(shelf), -EIO, "could not sync");
	shelf_destroy(shelf);
}
END_TEST

static void let_time_pass(struct kvp_store *store)
{
	pthread_mutex_lock(&store->lock);
	store->full_ns -= UINT64_C(60000000000);
	pthread_mutex_unlock(&store->lock);
}

START_TEST(test_on_a_full_file_system_it_lives_within_what_it_has)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 8 * MIB);
	uint32_t nr_held;

	shelf->disk->max_bytes = MIB;
	shelf_put_many(shelf, (struct value){ 0, 1, 4096 }, 1000);
	require(shelf_has_logged(shelf, "cannot grow"));
	nr_held = shelf_stats(shelf).capacity_bytes / 4096;
	require(nr_held > 100 && shelf_stats(shelf).nr_values == nr_held);
	require(shelf_count(shelf, (struct value){ 1000 - nr_held, 1, 4096 }, nr_held) == nr_held);
	require_error(shelf_put(shelf, (struct value){ 0, 1, 2 * MIB }), -ENOSPC, "cannot grow");
	require_ok(shelf_do(shelf, KVP_STORE_DELETE, 999));
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	/* After a while it asks again, and evicts nothing for a value that still cannot fit. */
	let_time_pass(shelf->store);
	require(shelf_put(shelf, (struct value){ 0, 1, 2 * MIB }) == -ENOSPC);
	require(shelf_stats(shelf).nr_values == nr_held - 1);
	shelf->disk->max_bytes = 8 * MIB;
	let_time_pass(shelf->store);
	require_ok(shelf_put(shelf, (struct value){ 0, 1, 2 * MIB }));
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_bounced_get_ends_at_its_deadline)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 4 * MIB);
	struct value value = { 0, 1, 200000 };
	struct call *calls[3];

	shelf->config.deadline_ns = DEADLINE_NS;
	require_ok(shelf_open(shelf));
	require_ok(shelf_put(shelf, value));
	disk_stall(shelf->disk, DISK_READ);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		calls[i] = call_create(KVP_STORE_GET, value);
		calls[i]->req.flags = KVP_STORE_BOUNCE;
		call_submit(shelf, calls[i]);
	}
	/* Their memory is freed while the disk still has the reads. */
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		require_error(call_finish(calls[i]), -ETIMEDOUT, "deadline");
	require(disk_stall(shelf->disk, 0) && shelf_stats(shelf).timeouts == ARRAY_SIZE(calls));
	shelf->config.deadline_ns = 0;
	shelf_reopen(shelf);
	require_ok(shelf_get(shelf, value));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_direct_get_is_overdue_at_its_deadline_and_done_with_the_disk)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 4 * MIB);
	struct value value = { 0, 1, 8192 };
	struct call *call = call_create(KVP_STORE_GET, value);

	shelf->config.deadline_ns = DEADLINE_NS;
	require_ok(shelf_open(shelf));
	require_ok(shelf_put(shelf, value));
	disk_stall(shelf->disk, DISK_READ);
	call_submit(shelf, call);
	require(!sem_wait(&call->overdue) && sem_trywait(&call->done));
	disk_stall(shelf->disk, 0);
	require(call_finish(call) == -ETIMEDOUT && shelf_probe(shelf, 0));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_half_of_the_reads_are_held_back_until_a_get_times_out)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 16 * MIB);
	struct value value = { 0, 1, MIB };
	struct call *calls[8], *impatient = call_create(KVP_STORE_GET, (struct value){ 1, 1, 1 });

	shelf->config.deadline_ns = DEADLINE_NS;
	shelf->config.memory_bytes = 8 * MIB;
	require_ok(shelf_open(shelf));
	require_ok(shelf_put(shelf, value));
	require_ok(shelf_put(shelf, (struct value){ 1, 1, 1 }));
	disk_stall(shelf->disk, DISK_READ);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		calls[i] = call_create(KVP_STORE_GET, value);
		calls[i]->req.overdue = NULL;
		call_submit(shelf, calls[i]);
	}
	require(disk_stalled_bytes(shelf->disk) < 5 * MIB);
	require(call_finish(call_submit(shelf, impatient)) == -ETIMEDOUT);
	while (disk_stalled_bytes(shelf->disk) < 6 * MIB)
		usleep(1000);
	disk_stall(shelf->disk, 0);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		require_ok(call_finish(calls[i]));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_writes_hold_back_while_a_read_is_under_way)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 16 * MIB);
	struct value value = { 0, 1, 4096 };
	struct call *get, *put;

	require_ok(shelf_put(shelf, value));
	disk_stall(shelf->disk, DISK_READ | DISK_WRITE);
	get = call_submit(shelf, call_create(KVP_STORE_GET, value));
	put = call_submit(shelf, call_create(KVP_STORE_PUT, (struct value){ 1, 1, 8 * MIB }));
	while (disk_stalled_bytes(shelf->disk) < MIB / 2)
		usleep(1000);
	usleep(30000);
	require(disk_stall(shelf->disk, 0) <= MIB + value.len_bytes);
	require_ok(call_finish(get));
	require_ok(call_finish(put));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_writes_become_durable_by_themselves)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);
	uint64_t written_bytes = shelf_stats(shelf).written_bytes;

	require_ok(shelf_put(shelf, (struct value){ 0, 1, 100 }));
	/* Its page, two states and two superblocks. */
	while (shelf_stats(shelf).written_bytes < written_bytes + 5 * DISK_PAGE)
		usleep(10000);
	shelf_crash(shelf);
	require_ok(shelf_get(shelf, (struct value){ 0, 1, 100 }));
	shelf_destroy(shelf);
}
END_TEST

static struct value final_value(uint32_t id)
{
	return (struct value){ id, id % 3 + 1, id ? 1 + id % 200 : 70000 };
}

/* Closed, with every third key deleted and every third replaced, each after a flush. */
static struct shelf *make_history(struct kvp_disk_root *root)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);

	for (uint32_t id = 0; id < NR_VALUES; id++)
		require_ok(shelf_put(shelf, (struct value){ id, 1, final_value(id).len_bytes }));
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	for (uint32_t id = 0; id < NR_VALUES; id++) {
		if (id % 3 == 1)
			require_ok(shelf_put(shelf, final_value(id)));
		if (id % 3 == 2)
			require_ok(shelf_do(shelf, KVP_STORE_DELETE, id));
	}
	require_ok(shelf_close(shelf));
	require_ok(kvp_disk_root_decode(shelf->disk->seen.bytes, root));
	return shelf;
}

/* Returns how many values are lost. None is wrong or back. */
static uint32_t check_history(struct shelf *shelf)
{
	uint32_t nr_lost = 0;

	for (uint32_t id = 0; id < NR_VALUES; id++) {
		if (id % 3 == 2)
			require(!shelf_probe(shelf, id));
		else
			nr_lost += !shelf_probe(shelf, id) || shelf_get(shelf, final_value(id));
	}
	return nr_lost;
}

static char *copy_image(const struct disk *disk)
{
	return memcpy(test_alloc(disk->seen.len_bytes, 1), disk->seen.bytes, disk->seen.len_bytes);
}

START_TEST(test_a_damaged_page_loses_at_most_its_own_values_and_revives_none)
{
	static const char zeros[DISK_PAGE];
	struct kvp_disk_root root;
	struct shelf *shelf = make_history(&root);
	uint64_t len_bytes = shelf->disk->seen.len_bytes;
	char *image = copy_image(shelf->disk);
	uint32_t nr_twins = 0, nr_directories = 0;

	for (uint64_t at = 0; at < len_bytes; at += DISK_PAGE) {
		bool is_directory = !memcmp(image + at, "KVPDIREC", 8);
		bool has_twin = !memcmp(image + at, "KVPST", 5);

		if (!is_directory && !has_twin)
			continue;
		disk_damage(shelf->disk, 0, image, len_bytes);
		disk_damage(shelf->disk, at, _i ? zeros : NULL, DISK_PAGE);
		require_ok(shelf_open(shelf));
		require(check_history(shelf) <= (has_twin ? 0 : KVP_DISK_PAGE_RECORDS));
		/* It has been repaired. */
		require(!has_twin || !memcmp(image + at, shelf->disk->seen.bytes + at, DISK_PAGE));
		require_ok(shelf_close(shelf));
		nr_twins += has_twin;
		nr_directories += is_directory;
	}
	require(nr_twins > 4 && nr_directories > 4);
	free(image);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_region_that_loses_both_states_is_dropped)
{
	struct kvp_disk_root root;
	struct shelf *shelf = make_history(&root);

	for (unsigned int copy = 0; copy < 2; copy++)
		disk_damage(shelf->disk, kvp_disk_state_offset(&root, 1, copy), NULL, 100);
	require_ok(shelf_open(shelf));
	require(check_history(shelf) && shelf_has_logged(shelf, "damaged"));
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

static void reseal(struct disk *disk, uint64_t page_offset)
{
	uint64_t checksum = kvp_checksum(disk->seen.bytes + page_offset + 16, DISK_PAGE - 16);

	disk_damage(disk, page_offset + 8, &checksum, sizeof(checksum));
}

enum oddity {
	NEWER_VERSION,
	UNKNOWN_FEATURE,
	BOTH_ROOTS_DAMAGED,
	NR_ODDITIES
};

START_TEST(test_a_store_that_it_cannot_understand_is_refused_and_left_alone)
{
	static const int errs[] = { -ENOTSUP, -ENOTSUP, -EBADMSG };
	static const char *const causes[] = { "version 2", "features", "superblocks are damaged" };
	struct kvp_disk_root root;
	struct shelf *shelf = make_history(&root);
	char *image;

	if (_i == BOTH_ROOTS_DAMAGED) {
		disk_damage(shelf->disk, 100, NULL, 8);
		disk_damage(shelf->disk, kvp_disk_root_offset(1) + 100, NULL, 8);
	} else {
		disk_damage(shelf->disk, kvp_disk_root_offset(_i) + (_i ? 28 : 24), "\2", 1);
		reseal(shelf->disk, kvp_disk_root_offset(_i));
	}
	image = copy_image(shelf->disk);
	require_error(shelf_open(shelf), errs[_i], causes[_i]);
	require(!memcmp(image, shelf->disk->seen.bytes, shelf->disk->seen.len_bytes));
	free(image);
	shelf_destroy(shelf);
}
END_TEST

/* Changes a field of some page of metadata, and gives the page a right checksum again. */
static void fuzz(struct disk *disk, uint64_t *random)
{
	static const uint32_t extremes[] = {
		0, 1, 21, 43, 4096, 16384, 65536, 1u << 28, UINT32_MAX
	};
	uint32_t word = extremes[kvp_random_below(random, ARRAY_SIZE(extremes))];
	uint32_t field = kvp_random_below(random, 2) ? 24 + 4 * kvp_random_below(random, 10) :
						       64 + 4 * kvp_random_below(random, 72);
	uint64_t page;

	do {
		page = kvp_random_below(random, disk->seen.len_bytes / DISK_PAGE) * DISK_PAGE;
	} while (memcmp(disk->seen.bytes + page, "KVP", 3) != 0);
	disk_damage(disk, page + field, kvp_random_below(random, 4) ? &word : NULL, sizeof(word));
	reseal(disk, page);
}

/* Checksums cannot tell these from the truth, so it is the bounds that must hold. */
START_TEST(test_fuzzed_metadata_gives_no_wrong_byte_and_leaves_it_working)
{
	struct kvp_disk_root root;
	struct shelf *shelf = make_history(&root);
	uint64_t len_bytes = shelf->disk->seen.len_bytes, random = test_seed(0);
	char *image = copy_image(shelf->disk);
	int nr_rounds = getenv("KVP_TEST_CUTS") ? 3000 : HUNTING_RACES ? 10 : 60, nr_opened = 0;

	for (int round = 0; round < nr_rounds; round++) {
		require_ok(shelf->disk->medium.ops->resize(&shelf->disk->medium, len_bytes));
		disk_damage(shelf->disk, 0, image, len_bytes);
		for (int i = 0; i < 4; i++)
			fuzz(shelf->disk, &random);
		if (shelf_open(shelf))
			continue;
		nr_opened++;
		for (uint32_t id = 0; id < NR_VALUES; id += 3)
			if (shelf_probe(shelf, id) == final_value(id).len_bytes)
				shelf_get(shelf, final_value(id));
		shelf_put_many(shelf, (struct value){ NR_VALUES, 1, 60000 }, round % 4 ? 1 : 16);
		require_ok(shelf_close(shelf));
	}
	require(nr_opened > nr_rounds / 2);
	free(image);
	shelf_destroy(shelf);
}
END_TEST

void store_add_faults(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_a_value_that_fails_to_read_is_a_miss_and_is_dropped, 0,
			    NR_HARMS);
	tcase_add_test(tcase, test_a_failed_write_lists_nothing_and_ends_the_earlier_value);
	tcase_add_loop_test(tcase, test_a_failed_sync_is_final, 0, 3);
	tcase_add_test(tcase, test_on_a_full_file_system_it_lives_within_what_it_has);
	tcase_add_test(tcase, test_a_bounced_get_ends_at_its_deadline);
	tcase_add_test(tcase, test_a_direct_get_is_overdue_at_its_deadline_and_done_with_the_disk);
	tcase_add_test(tcase, test_half_of_the_reads_are_held_back_until_a_get_times_out);
	tcase_add_test(tcase, test_writes_hold_back_while_a_read_is_under_way);
	tcase_add_test(tcase, test_writes_become_durable_by_themselves);
	tcase_add_loop_test(
		tcase, test_a_damaged_page_loses_at_most_its_own_values_and_revives_none, 0, 2);
	tcase_add_test(tcase, test_a_region_that_loses_both_states_is_dropped);
	tcase_add_loop_test(tcase, test_a_store_that_it_cannot_understand_is_refused_and_left_alone,
			    0, NR_ODDITIES);
	tcase_add_test(tcase, test_fuzzed_metadata_gives_no_wrong_byte_and_leaves_it_working);
}
