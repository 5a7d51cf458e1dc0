/*
 * survey.c - what the commands make of a store, against what recovery makes of it.
 *
 * The store's own model leaves disks after power cuts. Each is copied to a file.
 */
#include <inttypes.h>
#include <unistd.h>

#include "blockstore/inspect/amend.h"
#include "tests/store/model.h"
#include "tests/tools/cases.h"
#include "tests/tools/stock.h"

#define PAGE KVP_DISK_PAGE_BYTES
#define QUICK_ROUNDS 8
#define ROUNDS_PER_DISK 8

struct verdict {
	uint64_t nr_blocks, value_bytes;
	uint64_t nr_damaged;
	uint64_t nr_costly; /* of those: more than one copy of a page */
	bool interrupted;
};

static int nr_rounds(void)
{
	const char *text = getenv("KVP_TEST_CUTS");

	return text ? (int)strtol(text, NULL, 10) / NR_PRESSURES : QUICK_ROUNDS;
}

static void note_cost(void *context, const struct kvp_damage *damage)
{
	((struct verdict *)context)->nr_costly +=
		damage->kind != KVP_DAMAGE_ROOT && damage->kind != KVP_DAMAGE_STATE;
}

/* In several passes, as for a store of millions of blocks. */
static struct verdict judge(struct stock *stock, bool check_payloads, bool repair)
{
	struct verdict verdict = { 0 };
	struct kvp_image image;
	struct kvp_survey survey = { &image, check_payloads, .pass_records = 50, .found = note_cost,
				     .context = &verdict };

	require_ok(kvp_image_open(stock->dir, repair ? KVP_IMAGE_WRITE : KVP_IMAGE_READ, &image));
	require_ok(kvp_survey_run(&survey));
	if (repair)
		require_ok(kvp_amend_repair(&survey));
	verdict.nr_blocks = survey.nr_blocks;
	verdict.value_bytes = survey.value_bytes;
	verdict.nr_damaged = survey.nr_damaged;
	verdict.interrupted = survey.interrupted;
	kvp_survey_free(&survey);
	kvp_image_close(&image);
	return verdict;
}

static void copy_to_file(const struct disk *disk, struct stock *stock)
{
	unlink(stock->path);
	stock_write_file(stock, 0, disk->seen.bytes, disk->seen.len_bytes);
}

static void run_until_cut(struct model *model)
{
	struct disk *disk = model->shelf->disk;

	disk_cut_at(disk, DISK_ANY, 1 + kvp_random_below(&model->random, 500));
	while (!disk_is_cut(disk))
		model_step(model);
	shelf_close(model->shelf);
	disk_restart(disk);
}

static void require_agreement(struct model *model, struct verdict verdict)
{
	struct kvp_store_stats stats;

	require_ok(shelf_open(model->shelf));
	stats = shelf_stats(model->shelf);
	require_msg(verdict.nr_blocks == stats.nr_values + stats.evictions &&
			    (stats.evictions || verdict.value_bytes == stats.value_bytes),
		    "seed %#" PRIx64 ": %" PRIu64 " blocks, but the store has %" PRIu64,
		    model->seed, verdict.nr_blocks, stats.nr_values);
	/* The store counts the pages that it found torn. */
	require_msg(model->is_damaged || stats.checksum_errors || !verdict.nr_damaged ||
			    shelf_has_logged(model->shelf, "superblocks differed"),
		    "seed %#" PRIx64 ": damage where no page was torn", model->seed);
}

START_TEST(test_a_power_cut_costs_no_block_and_counts_agree_with_recovery)
{
	struct stock *stock = stock_create("");

	for (int round = 0; round < nr_rounds(); round += ROUNDS_PER_DISK) {
		struct model *model = model_create(test_seed(_i) + round, _i);

		require_ok(shelf_open(model->shelf));
		for (int i = 0; i < ROUNDS_PER_DISK; i++) {
			struct verdict verdict;

			run_until_cut(model);
			copy_to_file(model->shelf->disk, stock);
			verdict = judge(stock, true, false);
			require_msg(!verdict.nr_costly, "seed %#" PRIx64, model->seed);
			require_agreement(model, verdict);
			model_verify(model);
		}
		model_destroy(model);
	}
	stock_destroy(stock);
}
END_TEST

/* Half of it where states and directories are. The first root is spared. */
static void damage_at_random(struct model *model)
{
	struct disk *disk = model->shelf->disk;
	uint32_t region_pages = model->shelf->tuning.region_bytes / PAGE;
	uint32_t nr_pages = disk->seen.len_bytes / PAGE, head_pages = KVP_DISK_HEAD_BYTES / PAGE;

	for (int i = 0; i < 12; i++) {
		uint32_t page = 1 + kvp_random_below(&model->random, nr_pages - 1);

		if (i % 2 && page > head_pages)
			page -= (page - head_pages) % region_pages + i / 2 % 3;
		disk_damage(disk, (uint64_t)page * PAGE, NULL, PAGE);
	}
	model->is_damaged = true;
}

START_TEST(test_a_repair_keeps_what_is_intact_and_revives_nothing)
{
	struct stock *stock = stock_create("");
	uint64_t nr_costly = 0;

	for (int round = 0; round < nr_rounds(); round++) {
		struct model *model = model_create(test_seed(round), PRESSURE_NONE);
		struct verdict before, after;
		struct stock_bytes file;

		require_ok(shelf_open(model->shelf));
		while (model->nr_flushes < 4)
			model_step(model);
		require_ok(shelf_close(model->shelf));
		damage_at_random(model);
		copy_to_file(model->shelf->disk, stock);
		before = judge(stock, true, true);
		after = judge(stock, true, false);
		require(!after.nr_damaged && after.nr_blocks == before.nr_blocks);
		nr_costly += before.nr_costly;

		file = stock_read_file(stock);
		disk_damage(model->shelf->disk, 0, file.data, file.len_bytes);
		free(file.data);
		require_agreement(model, after);
		model_verify(model);
		require(shelf_stats(model->shelf).nr_values == after.nr_blocks);
		model_destroy(model);
	}
	require(nr_costly);
	stock_destroy(stock);
}
END_TEST

TCase *kvp_survey_case(void)
{
	TCase *tcase = tcase_create("survey");

	tcase_add_loop_test(tcase, test_a_power_cut_costs_no_block_and_counts_agree_with_recovery,
			    PRESSURE_NONE, PRESSURE_SIZE + 1);
	tcase_add_test(tcase, test_a_repair_keeps_what_is_intact_and_revives_nothing);
	return tcase;
}
