/*
 * cuts.c - interrupt a store at random, and compare what is left with a model.
 *
 * A seed fixes the requests and the fate of unsynced writes. The store's threads are real,
 * so the very operation at which the power goes can differ between runs.
 */
#include <inttypes.h>
#include <stdio.h>

#include "tests/store/cases.h"
#include "tests/store/model.h"

#define CUTS_PER_DISK 10
#define MAX_OPS_BEFORE_CUT 500
#define MAX_SYNCS_BEFORE_CUT 30
#define MAX_OPS_OF_OPENING 120
#define QUICK_CUTS (HUNTING_RACES ? 60 : 180)

struct tally {
	uint64_t nr_cuts, nr_in_opening, nr_strays, nr_flushes, nr_verified, nr_evicted;
};

/* For each kind of pressure. KVP_TEST_CUTS is for all together. */
static uint64_t nr_cuts_wanted(void)
{
	const char *text = getenv("KVP_TEST_CUTS");

	return kvp_div_up(text ? strtoull(text, NULL, 10) : QUICK_CUTS, NR_PRESSURES);
}

static void restart(struct model *model)
{
	disk_cut(model->shelf->disk);
	shelf_close(model->shelf);
	disk_restart(model->shelf->disk);
	model->is_damaged |= model->shelf->disk->stray_len_bytes != 0;
}

/* Only a stray write over one superblock, while the other is torn, makes a store unusable. */
static bool reopen(struct model *model)
{
	struct disk *disk = model->shelf->disk;
	int err = shelf_open(model->shelf);

	require_msg(!err || (disk->stray_len_bytes && disk->stray_bytes < KVP_DISK_HEAD_BYTES),
		    "seed %#" PRIx64 ": %s", model->seed, kvp_error_message());
	return !err;
}

/* Creation, repair and resizing all happen while it opens. */
static bool open_through_cuts(struct model *model, struct tally *tally)
{
	struct disk *disk = model->shelf->disk;

	if (!kvp_random_below(&model->random, 3))
		model_choose_size(model);
	while (!kvp_random_below(&model->random, 3)) {
		uint32_t max_ops = disk->seen.len_bytes ? MAX_OPS_OF_OPENING : 8;

		disk_cut_at(disk, DISK_ANY, 1 + kvp_random_below(&model->random, max_ops));
		if (!reopen(model))
			return false;
		tally->nr_in_opening += disk_is_cut(disk);
		restart(model);
	}
	if (!reopen(model))
		return false;
	model_verify(model);
	tally->nr_strays += disk->stray_len_bytes != 0;
	disk->stray_len_bytes = 0;
	return true;
}

/* The process dies in a commit, and its successor finds writes that are not durable yet. */
static void kill_and_reopen(struct model *model)
{
	struct disk *disk = model->shelf->disk;

	disk_fail(disk, DISK_SYNC, kvp_random_below(&model->random, 6), UINT64_MAX, DISK_KILLED);
	while (!disk_faults(disk))
		model_step(model);
	shelf_close(model->shelf);
	disk_fail(disk, 0, 0, 0, 0);
	require_ok(shelf_open(model->shelf));
	model_verify(model);
}

static void run_until_cut(struct model *model)
{
	struct disk *disk = model->shelf->disk;
	uint64_t nr_flushes = model->nr_flushes + 1 + kvp_random_below(&model->random, 8);
	uint32_t dice = kvp_random_below(&model->random, 8);

	if (dice < 2)
		kill_and_reopen(model);
	disk->misdirects = !kvp_random_below(&model->random, 8);
	/* Most is at stake just before a sync. The last case is just after a flush. */
	if (dice < 5)
		disk_cut_at(disk, DISK_SYNC,
			    dice < 2 ? 1 :
				       1 + kvp_random_below(&model->random, MAX_SYNCS_BEFORE_CUT));
	else if (dice < 7)
		disk_cut_at(disk, DISK_ANY,
			    1 + kvp_random_below(&model->random, MAX_OPS_BEFORE_CUT));
	while (dice < 7 ? !disk_is_cut(disk) : model->nr_flushes < nr_flushes)
		model_step(model);
	restart(model);
	disk->misdirects = false;
}

START_TEST(test_power_cuts_lose_nothing_flushed_and_revive_nothing_ended)
{
	struct tally tally = { 0 };

	for (int round = 0; tally.nr_cuts < nr_cuts_wanted(); round++) {
		struct model *model = model_create(test_seed(_i) + round, _i);

		for (int i = 0; open_through_cuts(model, &tally) && i < CUTS_PER_DISK; i++) {
			run_until_cut(model);
			tally.nr_cuts++;
		}
		tally.nr_flushes += model->nr_flushes;
		tally.nr_verified += model->nr_verified;
		tally.nr_evicted += model->nr_evicted;
		model_destroy(model);
	}
	require(tally.nr_flushes && tally.nr_verified && tally.nr_in_opening);
	require(!tally.nr_evicted == (_i == PRESSURE_NONE));
	if (getenv("KVP_TEST_CUTS"))
		printf("%" PRIu64 " cuts, %" PRIu64 " more while opening, %" PRIu64
		       " with stray writes: %" PRIu64 " flushes, %" PRIu64 " evictions, %" PRIu64
		       " values verified\n",
		       tally.nr_cuts, tally.nr_in_opening, tally.nr_strays, tally.nr_flushes,
		       tally.nr_evicted, tally.nr_verified);
	fflush(stdout);
}
END_TEST

/* Works through a failure of operation @nth, which may be one of the opening. */
static void run_with_fault(struct model *model, uint64_t nth, bool lasting, int err)
{
	struct disk *disk = model->shelf->disk;

	disk_fail(disk, DISK_ANY, nth, lasting ? UINT64_MAX : nth + 1, err);
	if (!shelf_open(model->shelf)) {
		/* What it could not read as it opened, it has given up without a word. */
		model->is_damaged = disk_faults(disk);
		for (int i = 0; i < 3 && !model->is_damaged; i += disk_faults(disk) != 0)
			model_step(model);
		shelf_close(model->shelf);
	}
	disk_fail(disk, 0, 0, 0, 0);
}

START_TEST(test_any_operation_may_fail_once_or_for_good)
{
	static const int errs[] = { -EIO, -ENOSPC, DISK_KILLED };
	uint64_t stride = getenv("KVP_TEST_CUTS") ? 1 : 1000 / QUICK_CUTS;
	struct model *model = model_create(test_seed(_i), PRESSURE_SIZE);

	for (uint64_t nth = 0; nth < 200; nth += stride) {
		run_with_fault(model, nth, _i > 0, errs[_i]);
		/* A killed process leaves writes unsynced, for a power cut to take later. */
		if (errs[_i] != DISK_KILLED)
			restart(model);
		require_ok(shelf_open(model->shelf));
		model_verify(model);
		restart(model);
		require_ok(shelf_open(model->shelf));
		model_verify(model);
		model_step(model);
		require_ok(shelf_close(model->shelf));
	}
	require(model->nr_verified);
	model_destroy(model);
}
END_TEST

void store_add_cuts(TCase *tcase)
{
	if (getenv("KVP_TEST_CUTS"))
		tcase_set_timeout(tcase, 0);
	tcase_add_loop_test(tcase, test_power_cuts_lose_nothing_flushed_and_revive_nothing_ended, 0,
			    NR_PRESSURES);
	tcase_add_loop_test(tcase, test_any_operation_may_fail_once_or_for_good, 0, 3);
}
