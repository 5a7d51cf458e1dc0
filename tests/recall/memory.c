/* memory.c - what a sequence that recalls keeps in RAM, and what it reads. */
#include "tests/recall/cases.h"

#define PAGE_BYTES (8 * KIB)

/* A step whose last query looks for one needle. Returns the pages that it had to read in. */
static uint64_t look_in_step(struct shadow *shadow, uint32_t position, uint32_t nr_tokens)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	uint64_t nr_refaults = shadow_stats(shadow).pages_refaulted;
	struct kvp_attend_item item;

	require_ok(shadow_begin(shadow, nr_tokens));
	require_ok(shadow_append(shadow, 0, nr_tokens));
	item = needle_item(shadow, 0, position);
	require_ok(probe_attend(shadow, &call, &item, 1));
	require_msg(needle_is_in_output(shadow, 0, position, &item), "the needle at %u is lost",
		    position);
	probe_free(&item);
	require_ok(shadow_commit(shadow));
	return shadow_stats(shadow).pages_refaulted - nr_refaults;
}

static uint64_t look_at(struct shadow *shadow, uint32_t position)
{
	return look_in_step(shadow, position, 1);
}

static void require_ratio(const struct shadow *shadow, uint32_t ratio)
{
	struct kvp_seq_stats stats = shadow_stats(shadow);

	require_msg(ratio * stats.footprint_bytes <= stats.dense_16bit_bytes,
		    "%u tokens take %lu bytes, of %lu when dense", shadow->nr_tokens,
		    stats.footprint_bytes, stats.dense_16bit_bytes);
	/* A sketch has a bit for each channel of a key, and staging is at least a page. */
	require(stats.summary_bytes >= (stats.archived_tokens - 2 * 32) * 64 / 8);
	require(stats.metadata_bytes > stats.summary_bytes);
	require(stats.footprint_bytes >= stats.resident_bytes + stats.metadata_bytes + PAGE_BYTES);
	require(stats.resident_bytes + stats.spilled_bytes >= stats.logical_bytes);
}

START_TEST(test_the_ratio_holds_at_every_step)
{
	static const char *const policies[] = { "auto:ratio=8,tolerance=0.01",
						"auto:ratio=8,tolerance=0.01,hot=0",
						"quest:ratio=8,budget=100000" };
	struct shadow *shadow;

	scene_open(_i % 2, 16 * MIB);
	shadow = scene_grown(4096, "%s", policies[_i]);
	for (uint32_t step = 0; step < (_i < 2 ? 70 : 10); step++) {
		if (step == 5)
			require_ok(shadow_grow(shadow, 100));
		else
			look_at(shadow, 50 + 57 * step);
		require_ratio(shadow, 8);
	}
	settle_pager(scene.rig->pager);
	ck_assert_uint_ge(rig_stats(scene.rig).swap_bytes, shadow_stats(shadow).spilled_bytes);
}
END_TEST

/* The ratio has room for a few of the archive's pages. With a stride of 2, lengths stay odd. */
START_TEST(test_pages_stay_while_they_are_wanted_and_then_age_out)
{
	const uint32_t stride = 1 + _i % 2;
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(4097, "auto:ratio=7,hot=0,tolerance=1");
	scene_page_out(shadow);
	for (uint32_t turn = 0; turn <= 16; turn++) {
		uint32_t position = 100 + turn % 16 * 200, nr_steps = 1;

		require_msg(look_in_step(shadow, position, stride), "turn %u: the page was in RAM",
			    turn);
		/* A step that fills a page changes what is hot, and so what is chosen. */
		for (uint32_t nr_quiet = 0; nr_quiet < 5; nr_steps++) {
			require_msg(nr_steps < 24, "turn %u: the page never stays", turn);
			nr_quiet = look_in_step(shadow, position, stride) ? 0 : nr_quiet + 1;
		}
	}
}
END_TEST

START_TEST(test_counters_agree_with_the_disk)
{
	struct kvp_stats before, after;
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(2050, "auto:ratio=8,tolerance=0.02");
	scene_page_out(shadow);
	require_ok(kvp_seq_pin(shadow->seq));
	look_at(shadow, 2049);
	before = rig_stats(scene.rig);
	for (uint32_t step = 0; step < 10; step++)
		look_at(shadow, 40 + 190 * step);
	settle_pager(scene.rig->pager);
	after = rig_stats(scene.rig);
	ck_assert_uint_ge(after.pages_refaulted - before.pages_refaulted, 10);
	ck_assert_uint_eq(after.refault_bytes - before.refault_bytes,
			  after.disk_read_bytes - before.disk_read_bytes);
	ck_assert_uint_eq(after.refault_bytes, after.pages_refaulted * PAGE_BYTES);
	ck_assert_uint_ge(after.pages_recalled, after.pages_refaulted);
	ck_assert_uint_eq(after.refault_bytes, shadow_stats(shadow).refault_bytes);
	ck_assert_uint_eq(after.recall_tokens - before.recall_tokens, 10);
	ck_assert_uint_eq(after.recall_rows - before.recall_rows, 10 * 4);
	ck_assert_uint_eq(after.tokens_archived,
			  shadow_stats(shadow).archived_tokens - shadow_stats(shadow).kept_tokens);
	ck_assert_uint_eq(after.sequences, 1);
	ck_assert_uint_eq(after.logical_bytes, shadow_stats(shadow).logical_bytes);
}
END_TEST

static void require_nothing_forgotten(const struct shadow *shadow)
{
	ck_assert_uint_gt(rig_stats(scene.rig).tokens_archived, 0);
	ck_assert_uint_eq(rig_stats(scene.rig).tokens_evicted, 0);
	ck_assert_uint_eq(rig_stats(scene.rig).compressions_failed, 0);
	for (uint32_t at = 20; at < shadow->nr_tokens; at += shadow->nr_tokens / 3)
		require(finds_needle(shadow, at));
	require_ok(shadow_check_read(shadow, 0, 0, shadow->nr_tokens));
}

/* It is the second time round that the prompt is announced. */
START_TEST(test_pressure_takes_hot_tokens_but_forgets_none)
{
	const uint32_t length = 6144;
	struct shadow *shadow;

	scene_open(_i % NR_RIG_KINDS, MIB);
	shadow = scene_grown(0, "auto:tolerance=0.01%s",
			     _i == 2 * NR_RIG_KINDS - 1 ? ",ratio=8" : "");
	if (_i >= NR_RIG_KINDS)
		require_ok(kvp_seq_expect_prompt(shadow->seq, length + 1));
	scene_grow(shadow, length);
	require_nothing_forgotten(shadow);
	ck_assert_uint_le(rig_stats(scene.rig).resident_peak_bytes, MIB);
}
END_TEST

START_TEST(test_an_archive_takes_no_room_until_something_is_lost)
{
	struct shadow *shadow;

	scene_open(_i, 4 * MIB);
	shadow = scene_grown(1024, "auto");
	require_ok(shadow_grow(shadow, 2976));
	require_ok(probe_step(&shadow, 1, 1));
	settle_pager(scene.rig->pager);
	ck_assert_uint_eq(shadow_stats(shadow).spilled_bytes, 0);
	ck_assert_uint_lt(shadow_stats(shadow).page_bytes,
			  shadow_stats(shadow).logical_bytes / 100 * 101);
	ck_assert_uint_eq(rig_stats(scene.rig).pages_faulted, 0);
	ck_assert_uint_eq(rig_stats(scene.rig).pages_quantized, 0);
	ck_assert_uint_eq(shadow_stats(shadow).kept_tokens, 2 * 4001);
}
END_TEST

START_TEST(test_a_lower_budget_forgets_nothing)
{
	struct shadow *shadow;

	scene_open(_i, 8 * MIB);
	shadow = scene_grown(4096, "auto:tolerance=0.01");
	require_ok(rig_set_budget(scene.rig, 768 * KIB));
	ck_assert_uint_le(rig_stats(scene.rig).resident_bytes, 768 * KIB);
	require_nothing_forgotten(shadow);
}
END_TEST

/* Reading has the archive keep its last page, and then attention has the hot table do so. */
START_TEST(test_a_twin_that_both_tables_keep_counts_once)
{
	struct kvp_seq_stats before, after;
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(20, "auto");
	before = shadow_stats(shadow);
	scene_page_out(shadow);
	require_ok(shadow_check_read(shadow, 0, 0, 20));
	require(finds_needle(shadow, 10));
	after = shadow_stats(shadow);
	ck_assert_uint_eq(after.resident_bytes, before.resident_bytes);
	ck_assert_uint_eq(after.footprint_bytes, before.footprint_bytes);
	ck_assert_uint_eq(after.spilled_bytes, 0);
}
END_TEST

/* The read is on the caller's stream, by way of the archive, and the append on the pager's. */
START_TEST(test_an_append_to_a_twin_waits_for_reads_of_the_tokens_that_it_replaces)
{
	enum {
		NR_TOKENS = 20,
		DIM = 64,
		LEN_BYTES = NR_TOKENS * DIM * sizeof(float)
	};
	struct kvp_tensor keys = { .token_stride = DIM,
				   .head_stride = NR_TOKENS * DIM,
				   .dtype = KVP_F32,
				   .memory = KVP_MEMORY_DEVICE };
	float got[LEN_BYTES / sizeof(float)], *expected;
	const struct kvp_guest_ops *ops;
	struct rig_model model = scene_model(1);
	struct kvp_guest *guest;
	struct shadow *shadow;

	/* A second head in the same arena would wait on behalf of the first. */
	model.layers[0].nr_kv_heads = 1;
	scene_open_on(rig_open(RIG_DEFERRED, 16 * MIB, 0), model);
	ops = scene.model.guest_ops;
	shadow = scene_grown(NR_TOKENS, "auto");
	shadow->uses_host_tensors = true;
	expected = shadow_rows(shadow, 0, 0, false, 0, NR_TOKENS);
	scene_page_out(shadow);
	require_ok(shadow_check_read(shadow, 0, 0, NR_TOKENS));
	require_ok(ops->open(0, kvp_error_set, &guest));
	require_ok(ops->alloc(guest, LEN_BYTES, false, &keys.data));
	require_ok(kvp_seq_set_stream(shadow->seq, ops->stream(guest)));
	require_ok(kvp_seq_read(shadow->seq, 0, 0, NR_TOKENS, &keys, NULL));
	require_ok(shadow_truncate(shadow, 10));
	require_ok(shadow_grow(shadow, 10));
	require_ok(shadow_check_read(shadow, 0, 0, NR_TOKENS));
	require_ok(ops->download(guest, got, keys.data, LEN_BYTES));
	ck_assert_mem_eq(got, expected, LEN_BYTES);
	require_ok(kvp_seq_set_stream(shadow->seq, NULL));
	ops->free(guest, keys.data, false);
	ops->close(guest);
	free(expected);
}
END_TEST

void add_recall_memory_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_the_ratio_holds_at_every_step, 0, 3);
	tcase_add_loop_test(tcase, test_pages_stay_while_they_are_wanted_and_then_age_out, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_counters_agree_with_the_disk, 0, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_pressure_takes_hot_tokens_but_forgets_none, RIG_DEFERRED,
			    2 * NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_twin_that_both_tables_keep_counts_once, 0, NR_RIG_KINDS);
	tcase_add_test(tcase,
		       test_an_append_to_a_twin_waits_for_reads_of_the_tokens_that_it_replaces);
	tcase_add_test(tcase, test_an_archive_takes_no_room_until_something_is_lost);
	tcase_add_loop_test(tcase, test_a_lower_budget_forgets_nothing, RIG_CPU_THREAD_IO,
			    NR_RIG_KINDS);
}
