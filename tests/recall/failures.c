/* failures.c - recall beside a lower tier that is absent, full or damaged. */
#include "pager/recall/recall.h"
#include "tests/recall/cases.h"
#include "tests/support/deferred.h"
#include "tests/support/sandbox.h"

#define POLICY COLD_AUTO ",tolerance=0.1"

START_TEST(test_what_needs_a_lower_tier_is_refused_without_one)
{
	static const char *const policies[] = { "auto:recall=on", "quest:ratio=4" };
	struct kvp_seq *seq;

	scene_open_on(rig_open(_i, 16 * MIB, RIG_NO_DISK), scene_model(1));
	for (size_t i = 0; i < ARRAY_SIZE(policies); i++) {
		struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = policies[i]);

		require_ok(kvp_policy_check(policies[i]));
		require_error(kvp_seq_create(scene.model.handle, &options, &seq), -EINVAL, "disk");
	}
	ck_assert_uint_eq(shadow_stats(scene_grown(600, "auto:ratio=8")).archived_tokens, 0);
	ck_assert_uint_gt(rig_stats(scene.rig).tokens_evicted, 0);
}
END_TEST

/* A second time repairs it. */
static void flip_byte_at(const struct shadow *shadow, uint32_t position)
{
	const struct kvp_table *table = kvp_archive_table(&shadow->seq->tables[1]);

	sandbox_flip_byte(rig_swap_fd(scene.rig),
			  table->pages[position / 32]->slot * scene.rig->pager->swap->unit_bytes +
				  1234);
}

/* Every sequence of the scene asks for the needle. */
static void require_only_second_to_fail(uint32_t position, int err)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item items[3];

	for (int i = 0; i < 3; i++)
		items[i] = needle_item(scene.shadows[i], 0, position);
	require_error(probe_attend(scene.shadows[0], &call, items, 3), err,
		      err ? "320 to 351 of layer 0, head 1 is damaged" : "");
	for (int i = 0; i < 3; i++) {
		ck_assert_int_eq(items[i].status, i == 1 ? err : 0);
		require(items[i].status ||
			needle_is_in_output(scene.shadows[i], 0, position, &items[i]));
		probe_free(&items[i]);
	}
	validate_pager(scene.rig->pager);
}

START_TEST(test_a_damaged_page_fails_only_the_item_that_chooses_it)
{
	struct shadow *damaged;

	scene_open(_i, 16 * MIB);
	for (int i = 0; i < 3; i++)
		scene_page_out(scene_grown(600, "auto:ratio=100,tolerance=1"));
	damaged = scene.shadows[1];
	flip_byte_at(damaged, 330);
	require_only_second_to_fail(330, -EIO);
	require_only_second_to_fail(100, 0);
	require_only_second_to_fail(330, -EIO);
	require_error(shadow_check_read(damaged, 0, 300, 30), -EIO, "damaged");
	require_ok(shadow_truncate(damaged, 320));
	scene_grow(damaged, 600);
	require_only_second_to_fail(330, 0);
}
END_TEST

/* The folio that it is in is short, and so would be made again with the next page. */
START_TEST(test_a_damaged_page_keeps_no_other_from_its_summary)
{
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(600, POLICY);
	scene_page_out(shadow);
	flip_byte_at(shadow, 520);
	require_ok(shadow_grow(shadow, 140));
	ck_assert_uint_eq(rig_stats(scene.rig).compressions_failed, 1);
	ck_assert_uint_eq(kvp_digest_of(&shadow->seq->tables[1])->nr_pages, 740 / 32);
	validate_pager(scene.rig->pager);
	flip_byte_at(shadow, 520);
	require(finds_needle(shadow, 520) && finds_needle(shadow, 620));
}
END_TEST

/* R2. */
START_TEST(test_a_page_without_a_summary_is_read)
{
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(600, POLICY);
	require_ok(shadow_truncate(shadow, 340));
	ck_assert_uint_eq(kvp_digest_of(&shadow->seq->tables[1])->nr_pages, 340 / 32);
	scene_page_out(shadow);
	for (uint32_t at = 320; at < 340; at += 3)
		require(finds_needle(shadow, at));
}
END_TEST

/* The last has a host tier, and no disk. */
START_TEST(test_a_full_lower_tier_refuses_a_step_and_forgets_nothing)
{
	const bool has_disk = _i < NR_RIG_KINDS;
	struct shadow *shadow;
	int err;

	scene_open_on(has_disk ? rig_open(_i, MIB, MIB) :
				 rig_open_tiers(RIG_DEFERRED, MIB, 3 * MIB, RIG_NO_DISK),
		      scene_model(1));
	shadow = scene_grown(0, _i % 2 ? "auto:tolerance=0.01" : "auto:ratio=8,tolerance=0.01");
	for (uint32_t nr_tokens = 128; nr_tokens; nr_tokens /= 4) {
		while (!(err = shadow_grow(shadow, nr_tokens)))
			require(shadow->nr_tokens < 8192);
		require_msg(err == (has_disk ? -ENOSPC : -ENOMEM), "%d: %s", err,
			    kvp_error_message());
	}
	validate_pager(scene.rig->pager);
	ck_assert_uint_gt(shadow_stats(shadow).logical_bytes, MIB);
	ck_assert_uint_eq(rig_stats(scene.rig).tokens_evicted, 0);
	for (uint32_t at = 20; at < shadow->nr_tokens; at += 700)
		require(finds_needle(shadow, at));
	require_ok(shadow_truncate(shadow, 1000));
	listing_step(&shadow, 1, 40, &(struct manner){ 0 });
}
END_TEST

START_TEST(test_quest_attends_in_a_ram_that_it_has_filled)
{
	struct manner manner = { 0 };
	struct shadow *shadow;

	scene_open_on(rig_open(_i, MIB, RIG_NO_DISK), scene_model(1));
	shadow = scene_grown(0, "quest:budget=64,dense=0");
	for (uint32_t nr_tokens = 64; nr_tokens; nr_tokens /= 4)
		while (!shadow_grow(shadow, nr_tokens))
			require(shadow->nr_tokens < 2048);
	require_error(shadow_begin(shadow, 1), -ENOMEM, "short of");
	require_ok(listing_attend(&shadow, 1, 0, 20, &manner));
	ck_assert(manner.tally.nr_recalled && manner.tally.nr_skipped);
}
END_TEST

static int attend_to_needle(struct shadow *shadow)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item = needle_item(shadow, 0, 100);
	int err = probe_attend(shadow, &call, &item, 1);

	require(err ? err == -EIO && item.status == err :
		      needle_is_in_output(shadow, 0, 100, &item));
	probe_free(&item);
	return err;
}

/*
 * Each piece of a step's work fails in turn, until there is none left to fail. How many pieces
 * attention has depends on how the pages arrive, so the commit's are counted on their own.
 */
START_TEST(test_a_backend_failure_anywhere_in_a_step_loses_nothing)
{
	struct kvp_backend *backend;
	struct shadow *shadow;
	uint32_t nr_failures = 0;

	scene_open_on(rig_open_tiers(RIG_DEFERRED, 16 * MIB, 16 * MIB, RIG_NO_DISK),
		      scene_model(1));
	backend = scene.rig->pager->backend;
	shadow = scene_grown(319, POLICY);
	for (int in_commit = 0; in_commit < 2; in_commit++) {
		for (uint32_t nth = 1, has_failed = true; has_failed; nth++) {
			int err;

			require_ok(shadow_truncate(shadow, 319));
			scene_page_out(shadow);
			require_ok(shadow_begin(shadow, 1));
			require_ok(shadow_append(shadow, 0, 1));
			deferred_fail_nth(backend, in_commit ? 0 : nth);
			err = attend_to_needle(shadow);
			has_failed = deferred_stop_failing(backend);
			deferred_fail_nth(backend, in_commit ? nth : 0);
			if (err)
				shadow_abort(shadow);
			else
				require_ok(shadow_commit(shadow));
			has_failed &= deferred_stop_failing(backend);
			nr_failures += err != 0;
			validate_pager(scene.rig->pager);
			require(finds_needle(shadow, 200));
		}
	}
	ck_assert_uint_gt(nr_failures, 4);
	ck_assert_uint_gt(rig_stats(scene.rig).compressions_failed, 0);
}
END_TEST

void add_recall_failure_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_what_needs_a_lower_tier_is_refused_without_one,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_damaged_page_fails_only_the_item_that_chooses_it, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_damaged_page_keeps_no_other_from_its_summary, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_page_without_a_summary_is_read, 0, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_full_lower_tier_refuses_a_step_and_forgets_nothing, 0,
			    NR_RIG_KINDS + 1);
	tcase_add_loop_test(tcase, test_quest_attends_in_a_ram_that_it_has_filled,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_test(tcase, test_a_backend_failure_anywhere_in_a_step_loses_nothing);
}
