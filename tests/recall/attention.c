/* attention.c - the output is dense attention over the tokens that were read. */
#include "tests/recall/cases.h"
#include "tests/support/reference.h"

/* Its scratch takes every chunk of these tests whole. */
#define AMPLE_BYTES (256 * MIB)

static const struct shape {
	uint32_t dtype, page_tokens, key_dim, value_dim, group;
	struct manner manner;
} shapes[] = {
	{ KVP_F16, 32, 64, 64, 4, { .has_sinks = true } },
	{ KVP_BF16, 16, 80, 48, 7, { .softcap = 20, .first_visible = 75 } },
	{ KVP_F16, 48, 24, 40, 1, { .softcap = 30, .has_sinks = true, .first_visible = 7 } },
	{ KVP_BF16, 256, 16, 16, 2, { .softcap = 0 } },
};

/* The second layer has a window, and the third reads the first. */
static struct rig_model model_of(const struct shape *shape)
{
	struct rig_model model = scene_model(3);

	model.dtype = shape->dtype;
	model.page_tokens = shape->page_tokens;
	for (struct kvp_layer_desc *layer = model.layers; layer < model.layers + 3; layer++) {
		layer->nr_kv_heads = 1 + (shape->group == 1);
		layer->nr_q_heads = layer->nr_kv_heads * shape->group;
		layer->key_dim = shape->key_dim;
		layer->value_dim = shape->value_dim;
	}
	model.layers[1].window = 5 * shape->page_tokens + 3;
	model.layers[2].shares_back = 2;
	return model;
}

START_TEST(test_a_batch_of_mixed_policies_attends_to_what_each_lists)
{
	static const uint32_t steps[] = { 1, 8, 1, 19 };
	const struct shape *shape = &shapes[_i / NR_RIG_KINDS];
	const uint32_t length = kvp_max(8 * shape->page_tokens, 400) - 5;
	struct manner manner = shape->manner;
	struct shadow *batch[4];

	scene_open_on(rig_open(_i % NR_RIG_KINDS, AMPLE_BYTES, 0), model_of(shape));
	batch[0] = scene_grown(length, "auto:ratio=3,hot=150,tolerance=0.3");
	batch[1] = scene_grown(40, "exact");
	batch[2] = scene_grown(length - 30, "quest:budget=40,dense=0");
	batch[3] = scene_grown(100, "auto:tolerance=0.01");
	manner.sharpness = 3;
	manner.together = true;
	for (size_t step = 0; step < ARRAY_SIZE(steps); step++) {
		for (size_t i = 0; i < ARRAY_SIZE(batch); i++)
			batch[i]->uses_host_tensors = step / 2 == (size_t)_i / NR_RIG_KINDS % 2;
		if (step == 1)
			scene_page_out(batch[0]);
		listing_step(batch, ARRAY_SIZE(batch), steps[step], &manner);
		validate_pager(scene.rig->pager);
	}
	ck_assert(manner.tally.nr_recalled && manner.tally.nr_skipped);
	ck_assert_uint_gt(shadow_stats(batch[0]).pages_refaulted, 0);
	ck_assert_uint_eq(rig_stats(scene.rig).tokens_evicted, 0);
}
END_TEST

/* There is scratch for a few queries at a time, and the parts choose on their own. */
START_TEST(test_a_long_chunk_sees_every_token_once)
{
	struct manner manner = { .together = true };
	struct shadow *shadow;

	scene_open(_i, MIB);
	shadow = scene_grown(300, COLD_AUTO "," TINY_TOLERANCE);
	listing_step(&shadow, 1, rig_scaled(scene.rig, 150, 70), &manner);
	ck_assert(manner.tally.nr_recalled && !manner.tally.nr_skipped);
}
END_TEST

/* That is more than one table of chosen pages holds, and more than one folio. */
START_TEST(test_hundreds_of_chosen_pages_are_all_attended_to)
{
	struct rig_model model = model_of(&(struct shape){ KVP_F16, 16, 16, 16, .group = 2 });
	struct manner manner = { .together = true };
	struct shadow *shadow;

	model.nr_layers = 1;
	scene_open_on(rig_open(_i, 16 * MIB, _i == RIG_CPU_THREAD_IO ? 0 : RIG_NO_DISK), model);
	shadow = scene_grown(300 * 16 + 3, "quest:budget=%u,dense=0", 280 * 16);
	require_ok(listing_attend(&shadow, 1, 0, 1, &manner));
	ck_assert_uint_eq(manner.tally.nr_recalled, 280 * 16);
	ck_assert_uint_eq(manner.tally.nr_skipped, 20 * 16);
}
END_TEST

START_TEST(test_tolerance_zero_is_exact_bit_for_bit)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct rig_model model = scene_model(1);
	struct shadow *pair[2];

	model.dtype = _i % 2 ? KVP_BF16 : KVP_F32;
	scene_open_on(rig_open(_i, 16 * MIB, 0), model);
	pair[0] = scene_grown(1000, "auto:ratio=2,tolerance=0");
	pair[1] = scene_add(shadow_create(&scene.model, 0));
	pair[1]->script = pair[0]->ids;
	scene_grow(pair[1], 1000);
	ck_assert_uint_le(2 * shadow_stats(pair[0]).footprint_bytes,
			  shadow_stats(pair[0]).dense_16bit_bytes);
	for (uint32_t nr_queries = 1; nr_queries < 10; nr_queries += 6) {
		struct kvp_attend_item items[2];

		for (int i = 0; i < 2; i++) {
			items[i] = probe_item(pair[i], 0, nr_queries, false);
			require_ok(probe_attend(pair[i], &call, &items[i], 1));
		}
		ck_assert_mem_eq(items[0].output.data, items[1].output.data,
				 nr_queries * sizeof(float[4][64]));
		ck_assert_mem_eq(items[0].log_sum_exp, items[1].log_sum_exp,
				 nr_queries * sizeof(float[4]));
		probe_free(&items[0]);
		probe_free(&items[1]);
	}
}
END_TEST

START_TEST(test_the_bits_do_not_depend_on_where_the_chosen_pages_are)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .scale = 0.4f);
	struct kvp_attend_item items[2];
	uint64_t nr_refaults[2];
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(2000, "auto:ratio=1.5,hot=128,tolerance=0.01");
	for (int i = 0; i < 2; i++) {
		items[i] = probe_item(shadow, 0, 1, false);
		require_ok(probe_attend(shadow, &call, &items[i], 1));
		nr_refaults[i] = shadow_stats(shadow).pages_refaulted;
		scene_page_out(shadow);
	}
	ck_assert_uint_gt(nr_refaults[1], 2 * nr_refaults[0]);
	ck_assert_mem_eq(items[0].output.data, items[1].output.data, sizeof(float[4][64]));
	probe_free(&items[0]);
	probe_free(&items[1]);
}
END_TEST

/* The first has only quantized its hot tokens. */
START_TEST(test_a_call_for_masses_is_exact)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);

	scene_open(_i, 16 * MIB);
	for (int ratio = 1; ratio < 5; ratio += 3) {
		struct shadow *shadow = scene_grown(0, "auto:ratio=%d,tolerance=0.5", ratio);
		struct kvp_attend_item item;

		listing_step(&shadow, 1, 400, &(struct manner){ 0 });
		item = probe_item(shadow, 0, 2, true);
		ck_assert_uint_gt(rig_stats(scene.rig).pages_quantized, 0);
		ck_assert_int_eq(rig_stats(scene.rig).tokens_archived > 0, ratio > 1);
		require_ok(probe_attend(shadow, &call, &item, 1));
		probe_check(shadow, &call, &item);
		probe_free(&item);
	}
}
END_TEST

START_TEST(test_outputs_may_be_narrow_and_lie_by_head)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item plain, by_head;
	uint16_t narrow[4][3][64];
	struct shadow *shadow;

	scene_open(_i, AMPLE_BYTES);
	shadow = scene_grown(300, "quest:budget=32,dense=0");
	plain = by_head = probe_item(shadow, 0, 3, false);
	require_ok(probe_attend(shadow, &call, &plain, 1));
	listing_check(shadow, &call, &plain, true, NULL);
	by_head.output = (struct kvp_tensor){ narrow, 64, 3 * 64, .dtype = KVP_F16 };
	by_head.log_sum_exp = NULL;
	require_ok(probe_attend(shadow, &call, &by_head, 1));
	for (size_t row = 0; row < 3 * 4; row++) {
		uint16_t expected[64];

		kvp_convert(expected, KVP_FORMAT_F16, (float *)plain.output.data + row * 64,
			    KVP_FORMAT_F32, 64);
		ck_assert_mem_eq(narrow[row % 4][row / 4], expected, sizeof(expected));
	}
	probe_free(&plain);
}
END_TEST

static void open_windowed(enum rig_kind kind, uint32_t window)
{
	struct rig_model model = scene_model(1);

	model.layers[0].window = window;
	scene_open_on(rig_open(kind, AMPLE_BYTES, 0), model);
}

START_TEST(test_a_trimmed_window_frees_its_archive_and_summaries)
{
	static const char *const policies[] = { COLD_AUTO ",tolerance=0.2",
						"quest:budget=32,dense=0", "auto" };
	struct manner manner = { .sharpness = 3, .together = true };
	struct shadow *shadow;

	open_windowed(_i, 200);
	shadow = scene_add(shadow_create_with(&scene.model, KVP_SEQ_TRIM_WINDOWS, policies[_i]));
	while (shadow->nr_tokens < 900) {
		scene_grow(shadow, shadow->nr_tokens + 290);
		listing_step(&shadow, 1, 9, &manner);
		listing_step(&shadow, 1, 1, &manner);
		validate_pager(scene.rig->pager);
	}
	ck_assert_uint_lt(shadow_stats(shadow).archived_tokens, 2 * (200 + 2 * 32));
	require_error(shadow_truncate(shadow, 800), -ERANGE, "trimmed");
	require_ok(shadow_truncate(shadow, 899));
	listing_step(&shadow, 1, 1, &manner);
	require_ok(shadow_check_read(shadow, 0, 700, 200));
}
END_TEST

/* Only the window has taken hot tokens, so nothing was evicted by score. */
START_TEST(test_what_a_window_left_behind_comes_back_for_earlier_queries)
{
	struct manner manner = { .together = true };
	struct shadow *shadow;

	open_windowed(RIG_CPU, 40);
	shadow = scene_grown(0, "auto:ratio=2," TINY_TOLERANCE);
	require_ok(shadow_grow(shadow, 1024));
	ck_assert_uint_eq(rig_stats(scene.rig).tokens_archived, 0);
	ck_assert_uint_lt(shadow_stats(shadow).kept_tokens, 2 * 1024);
	if (_i)
		require_ok(shadow_truncate(shadow, 300));
	require_ok(listing_attend(&shadow, 1, 0, 280, &manner));
}
END_TEST

START_TEST(test_a_query_that_sees_nothing_gives_zeros)
{
	struct manner manner = { .first_visible = 298, .together = true };
	struct shadow *shadow;

	scene_open(_i, AMPLE_BYTES);
	shadow = scene_grown(300, COLD_AUTO);
	require_ok(listing_attend(&shadow, 1, 0, 3, &manner));
}
END_TEST

void add_recall_attention_tests(TCase *tcase)
{
	/* The I/O engines differ in nothing that depends on the shape. */
	for (int i = 0; i < (int)ARRAY_SIZE(shapes); i++) {
		int first = i * NR_RIG_KINDS;

		tcase_add_loop_test(tcase,
				    test_a_batch_of_mixed_policies_attends_to_what_each_lists,
				    first + i % 2, first + i % 2 + 1);
		tcase_add_loop_test(tcase,
				    test_a_batch_of_mixed_policies_attends_to_what_each_lists,
				    first + RIG_DEFERRED, first + RIG_DEFERRED + 1);
		if (i < 2)
			rig_add_cuda(test_a_batch_of_mixed_policies_attends_to_what_each_lists,
				     first, first + 1);
	}
	rig_add_test(tcase, test_a_long_chunk_sees_every_token_once);
	rig_add_test(tcase, test_hundreds_of_chosen_pages_are_all_attended_to);
	rig_add_test(tcase, test_tolerance_zero_is_exact_bit_for_bit);
	rig_add_test(tcase, test_the_bits_do_not_depend_on_where_the_chosen_pages_are);
	tcase_add_loop_test(tcase, test_a_call_for_masses_is_exact, 0, NR_RIG_KINDS);
	rig_add_test(tcase, test_outputs_may_be_narrow_and_lie_by_head);
	tcase_add_loop_test(tcase, test_a_trimmed_window_frees_its_archive_and_summaries, 0,
			    NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_what_a_window_left_behind_comes_back_for_earlier_queries, 0,
			    2);
	rig_add_test(tcase, test_a_query_that_sees_nothing_gives_zeros);
}
