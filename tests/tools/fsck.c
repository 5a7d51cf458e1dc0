/* fsck.c - kvpager fsck on stores that are sound, crashed and damaged. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/sandbox.h"
#include "tests/tools/cases.h"
#include "tests/tools/stock.h"

#define PAGE KVP_DISK_PAGE_BYTES

static const struct kvp_disk_root layout = { .region_bytes = STOCK_REGION_BYTES };

static uint32_t region_of(const struct stock *stock, uint32_t number, uint64_t start_bytes)
{
	return kvp_disk_nr_regions(&layout, stock_find(stock, number, start_bytes));
}

static const json_t *damage_at(const json_t *report, size_t index)
{
	return json_array_get(json_object_get(report, "damage"), index);
}

/*
 * fsck finds @kind first, and changes nothing. After a repair it finds nothing, and neither
 * does the store, which has the blocks that fsck called intact. Returns how many went.
 */
static uint32_t find_and_repair(struct stock *stock, const char *kind, bool missing[STOCK_BLOCKS])
{
	struct stock_bytes before = stock_read_file(stock);
	json_t *report = stock_report(stock, 1, "fsck");
	uint32_t nr_intact = (uint32_t)kvp_json_number(report, "blocks");

	ck_assert(json_is_false(json_object_get(report, "clean")));
	ck_assert_str_eq(kvp_json_text(damage_at(report, 0), "kind"), kind);
	json_decref(report);
	stock_run(stock, 1, "fsck");
	ck_assert_ptr_eq(strstr(stock->child.out, kind), stock->child.out);
	stock_require_unchanged(stock, before);

	stock_run(stock, 0, "fsck --repair");
	assert_contains(stock->child.out, ": repaired, ");
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "blocks"), nr_intact);
	stock_open(stock, 0);
	ck_assert_uint_eq(stock_stats(stock).store_blocks, nr_intact);
	stock_close(stock);
	ck_assert_uint_eq(stock_count(stock, missing), nr_intact);
	stock_run(stock, 0, "fsck");
	return STOCK_BLOCKS - nr_intact;
}

START_TEST(test_a_sound_store_is_clean_and_all_of_it_is_read)
{
	struct stock *stock = stock_filled();
	uint64_t dead_offset = stock_find(stock, 3, 0), live_bytes = 0;
	struct stock_bytes before;

	stock_open(stock, 0);
	stock_delete(stock, 3);
	stock_close(stock);
	stock_flip(stock, dead_offset);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++)
		live_bytes += i == 3 ? 0 : stock_block_bytes(i);
	before = stock_read_file(stock);
	if (_i)
		sandbox_refuse(SYS_io_uring_setup, EPERM);
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "checked_bytes"), live_bytes);
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck --repair", "problems"), 0);
	stock_require_unchanged(stock, before);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_damaged_payloads_are_named_and_only_they_are_dropped)
{
	struct stock *stock = stock_filled();
	uint64_t offset = stock_find(stock, 4, 0);
	bool missing[STOCK_BLOCKS];
	json_t *report;

	stock_flip(stock, offset + stock_block_bytes(4) - 1);
	report = stock_report(stock, 1, "fsck");
	ck_assert_double_eq(kvp_json_number(report, "problems"), 1);
	ck_assert_double_eq(kvp_json_number(damage_at(report, 0), "offset"), offset);
	ck_assert_double_eq(kvp_json_number(damage_at(report, 0), "bytes"), stock_block_bytes(4));
	ck_assert_str_eq(kvp_json_text(damage_at(report, 0), "namespace"), stock->ids[1]);
	json_decref(report);

	stock_flip(stock, stock_find(stock, STOCK_PAGED_BLOCK, 0));
	stock_flip(stock, stock_find(stock, STOCK_LARGE_BLOCK, MIB / 4));
	stock_flip(stock, stock_find(stock, STOCK_LARGE_BLOCK, MIB / 2));
	ck_assert_uint_eq(stock_figure(stock, 1, "fsck", "damaged_blocks"), 3);
	ck_assert_uint_eq(find_and_repair(stock, "payload", missing), 3);
	ck_assert(missing[4] && missing[STOCK_PAGED_BLOCK] && missing[STOCK_LARGE_BLOCK]);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_superblock_is_restored_from_its_twin)
{
	struct stock *stock = stock_filled();
	struct stock_bytes sound = stock_read_file(stock);

	if (_i < 2)
		stock_flip(stock, kvp_disk_root_offset(_i) + 40);
	else
		stock_write_file(stock, kvp_disk_root_offset(_i % 2), (char[PAGE]){ 0 }, PAGE);
	ck_assert_uint_eq(stock_figure(stock, 0, "stat", "problems"), 1);
	stock_run(stock, 1, "fsck");
	assert_contains(stock->child.out, _i % 2 ? "copy 1 is damaged" : "copy 0 is damaged");
	stock_run(stock, 0, "fsck --repair");
	stock_require_unchanged(stock, sound);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_without_either_superblock_there_is_no_repair)
{
	struct stock *stock = stock_filled();
	struct stock_bytes before;

	stock_flip(stock, kvp_disk_root_offset(0) + 40);
	stock_flip(stock, kvp_disk_root_offset(1) + 40);
	before = stock_read_file(stock);
	ck_assert_uint_eq(stock_figure(stock, 1, "fsck --repair", "problems"), 2);
	assert_contains(stock->child.err, "purge all of it");
	stock_run(stock, 1, "stat");
	assert_contains(stock->child.err, "both superblocks");
	stock_require_unchanged(stock, before);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_one_damaged_state_costs_nothing)
{
	struct stock *stock = stock_filled();

	stock_flip(stock, kvp_disk_state_offset(&layout, region_of(stock, 0, 0), _i) + 100);
	ck_assert_uint_eq(find_and_repair(stock, "state", NULL), 0);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_region_without_states_costs_its_blocks)
{
	struct stock *stock = stock_filled();
	uint32_t region = region_of(stock, STOCK_LARGE_BLOCK, MIB / 2);
	bool missing[STOCK_BLOCKS];

	/* Wiped, it looks free. Only the block that reached into it tells. */
	for (unsigned int copy = 0; copy < 2; copy++)
		stock_write_file(stock, kvp_disk_state_offset(&layout, region, copy),
				 (char[PAGE]){ (char)_i }, PAGE);
	ck_assert_uint_eq(find_and_repair(stock, _i ? "region" : "incomplete", missing), 1);
	ck_assert(missing[STOCK_LARGE_BLOCK]);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_damaged_directory_page_costs_its_records)
{
	struct stock *stock = stock_filled();
	uint32_t region = region_of(stock, STOCK_PAGED_BLOCK, 0), nr_lost;
	json_t *report;

	stock_flip(stock, kvp_disk_directory_offset(&layout, region, 0) + 2000);
	report = stock_report(stock, 1, "fsck");
	nr_lost = (uint32_t)kvp_json_number(damage_at(report, 0), "records");
	ck_assert_double_eq(kvp_json_number(damage_at(report, 0), "offset"),
			    kvp_disk_directory_offset(&layout, region, 0));
	json_decref(report);
	ck_assert(nr_lost > 0 && nr_lost <= KVP_DISK_PAGE_RECORDS);
	ck_assert_uint_eq(find_and_repair(stock, "directory", NULL), nr_lost);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_file_cut_short_is_damaged)
{
	struct stock *stock = stock_filled();
	bool missing[STOCK_BLOCKS];

	require(!truncate(stock->path, (off_t)stock_find(stock, STOCK_LARGE_BLOCK, MIB / 2) + 1));
	find_and_repair(stock, "truncated", missing);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++)
		require(missing[i] == (i >= STOCK_LARGE_BLOCK));
	stock_destroy(stock);
}
END_TEST

/* A state ends in zeros, so the last one still reads as whole. */
START_TEST(test_a_region_that_lacks_its_last_byte_is_repaired)
{
	struct stock *stock = stock_filled();
	uint32_t last = region_of(stock, STOCK_BLOCKS - 1, 0);
	bool missing[STOCK_BLOCKS];

	require(!truncate(stock->path, (off_t)kvp_disk_region_offset(&layout, last + 1) - 1));
	find_and_repair(stock, "truncated", missing);
	require(!missing[0] && missing[STOCK_BLOCKS - 1]);
	stock_destroy(stock);
}
END_TEST

/* The replacement is damaged, and the first value's region has a state from before it. */
START_TEST(test_a_repair_does_not_uncover_a_replaced_value)
{
	struct stock *stock = stock_filled();
	uint64_t first = stock_find(stock, 0, 0);
	struct stock_bytes old = stock_read_file(stock);
	uint32_t region = region_of(stock, 0, 0);
	bool missing[STOCK_BLOCKS];

	stock_open(stock, 0);
	stock_put(stock, 0);
	stock_close(stock);
	stock_flip(stock, first);
	stock_flip(stock, stock_find(stock, 0, 0));
	stock_flip(stock, first);
	for (unsigned int copy = 0; copy < 2; copy++) {
		uint64_t offset = kvp_disk_state_offset(&layout, region, copy);

		stock_write_file(stock, offset, old.data + offset, PAGE);
	}
	ck_assert_uint_eq(stock_figure(stock, 0, "stat", "blocks"), STOCK_BLOCKS);
	ck_assert_uint_eq(find_and_repair(stock, "payload", missing), 1);
	ck_assert(missing[0]);
	free(old.data);
	stock_destroy(stock);
}
END_TEST

/* Writes until it is killed, and says when it has flushed. */
static void write_on(struct stock *stock, int flushed_fd)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	stock_open(stock, 2 * MIB);
	for (uint32_t i = STOCK_BLOCKS; i < 100 * STOCK_BLOCKS; i++) {
		stock_put(stock, i);
		if (i % 16 == 0 && (kvp_pager_flush(stock->pager) || write(flushed_fd, "", 1) < 0))
			break;
	}
	_exit(1);
}

START_TEST(test_a_store_whose_owner_was_killed_is_clean)
{
	struct stock *stock = stock_create("");
	uint64_t random = test_seed(_i), nr_blocks;
	int ends[2];
	pid_t pid;

	require(!pipe(ends) && (pid = fork()) >= 0);
	if (!pid)
		write_on(stock, ends[1]);
	close(ends[1]);
	for (uint32_t i = kvp_random_below(&random, 8); i < 8; i++)
		require(read(ends[0], &(char){ 0 }, 1) == 1);
	ck_assert_uint_gt(stock_figure(stock, 0, "stat", "blocks"), 0);
	require(!kill(pid, SIGKILL) && waitpid(pid, NULL, 0) == pid);
	close(ends[0]);
	nr_blocks = stock_figure(stock, 0, "fsck", "blocks");
	stock_open(stock, 0);
	ck_assert_uint_eq(stock_stats(stock).store_blocks, nr_blocks);
	stock_destroy(stock);
}
END_TEST

TCase *kvp_fsck_case(void)
{
	TCase *tcase = tcase_create("fsck");

	tcase_add_loop_test(tcase, test_a_sound_store_is_clean_and_all_of_it_is_read, 0, 2);
	tcase_add_test(tcase, test_damaged_payloads_are_named_and_only_they_are_dropped);
	tcase_add_loop_test(tcase, test_a_superblock_is_restored_from_its_twin, 0, 4);
	tcase_add_test(tcase, test_without_either_superblock_there_is_no_repair);
	tcase_add_loop_test(tcase, test_one_damaged_state_costs_nothing, 0, 2);
	tcase_add_loop_test(tcase, test_a_region_without_states_costs_its_blocks, 0, 2);
	tcase_add_test(tcase, test_a_damaged_directory_page_costs_its_records);
	tcase_add_test(tcase, test_a_file_cut_short_is_damaged);
	tcase_add_test(tcase, test_a_region_that_lacks_its_last_byte_is_repaired);
	tcase_add_test(tcase, test_a_repair_does_not_uncover_a_replaced_value);
	tcase_add_loop_test(tcase, test_a_store_whose_owner_was_killed_is_clean, 0, 2);
	return tcase;
}
