/* projected.c - which tokens CSKV and LoRC make latent, and what attention makes of them. */
#include <math.h>

#include "tests/latent/cases.h"
#include "tests/policy/stage.h"
#include "tests/prefix/cases.h"
#include "tests/support/reference.h"

static void open_projected(int index, struct rig_model model, uint32_t key_rank,
			   uint32_t value_rank)
{
	fixture_open(index, model, AMPLE_BYTES, RIG_NO_DISK);
	fixture_project(key_rank, value_rank);
}

static void require_latent(const struct shadow *shadow, uint32_t first, uint32_t end)
{
	struct kvp_seq_stats stats = shadow_stats(shadow);

	for (uint32_t layer = 0; layer < scene.model.nr_layers; layer++) {
		struct view view = view_read(shadow, layer);

		require_msg(view.latent_first == first && view.latent_end == end,
			    "of %u tokens, those from %u to %u are latent, not from %u to %u",
			    view.end, view.latent_first, view.latent_end, first, end);
		view_free(&view);
	}
	require(stats.kept_tokens == stats.nr_streams * shadow->nr_tokens);
	require(stats.latent_tokens == stats.nr_streams * (end - first));
}

START_TEST(test_at_full_rank_attention_is_that_of_the_dense_cache)
{
	struct shadow *shadow;

	open_projected(_i, fixture_model(1, KVP_F32), FULL_RANK, FULL_RANK);
	shadow = fixture_projected(90, "");
	require_ok(probe_step(&shadow, 1, 3));
	require_latent(shadow, 4, 64);
	require_ok(probe_step(&shadow, 1, 1));
}
END_TEST

static struct rig_model shape_at(int index)
{
	struct rig_model model = fixture_model(2, KVP_F16 + index % 2);

	if (index == 1) {
		model.page_tokens = 16;
		model.layers[1].value_dim = 48;
		model.layers[1].nr_q_heads = 6;
		model.layers[1].nr_kv_heads = 3;
		stage_add_rope(&model, 6, true);
		model.layers[0].nr_rope_pairs = model.layers[0].rope_interleaved = 0;
		model.layers[0].rope_frequencies = NULL;
	} else if (index == 2) {
		model.dtype = KVP_F32;
		model.nr_layers = 1;
		model.page_tokens = 48;
		model.layers[0] = rig_default_model().layers[0];
		model.layers[0].nr_kv_heads = 1;
		model.layers[0].key_dim = 20;
	}
	return model;
}

/* Each shape comes with its own ranks. */
START_TEST(test_at_lower_rank_attention_sees_the_projected_tokens)
{
	static const uint32_t ranks[][2] = { { 24, 40 }, { 33, 7 }, { 1, 31 } };
	const int shape = _i % ARRAY_SIZE(ranks);
	struct shadow *shadow;

	open_projected(_i, shape_at(shape), ranks[shape][0], ranks[shape][1]);
	shadow = fixture_projected(122, "");
	for (uint32_t nr_tokens = 1; nr_tokens <= 2; nr_tokens++)
		fixture_step(&shadow, 1, nr_tokens, NULL);
	ck_assert_uint_eq(fixture_check(shadow), 96);
	require_ok(fixture_attend(&shadow, 1, 0, 1, NULL));
}
END_TEST

/* Both sides need three slices; then only the keys need two, or only the values. */
START_TEST(test_a_rank_above_256_is_held_whole)
{
	static const uint32_t ranks[][2] = { { 513, 576 }, { 257, 20 }, { 100, 300 } };
	struct rig_model model = fixture_model(1, KVP_F16);
	struct shadow *shadow;

	model.page_tokens = 16;
	model.layers[0].nr_q_heads = model.layers[0].nr_kv_heads = _i ? 5 : 9;
	model.layers[0].key_dim = model.layers[0].value_dim = 64;
	open_projected(_i, model, ranks[_i][0], ranks[_i][1]);
	shadow = fixture_projected(19, ",recent=2");
	fixture_step(&shadow, 1, 2, NULL);
	ck_assert_uint_eq(fixture_check(shadow), 16);
}
END_TEST

START_TEST(test_whole_pages_turn_latent_as_they_leave_the_recent_tokens)
{
	static const struct {
		const char *parameters;
		uint32_t recent, sinks;
	} cases[] = { { "", 28, 4 },
		      { ",recent=0,sinks=0", 0, 0 },
		      { ",sinks=37,recent=5", 5, 37 } };
	const uint32_t recent = cases[_i].recent, sinks = cases[_i].sinks;
	struct shadow *shadow;

	open_projected(_i, fixture_model(1, KVP_F16), 16, 16);
	shadow = fixture_projected(0, cases[_i].parameters);
	for (uint32_t end = 32; end <= 96; end += 32) {
		scene_grow(shadow, end + recent - 1);
		require_latent(shadow, end - 32 > sinks ? sinks : 0,
			       end - 32 > sinks ? end - 32 : 0);
		fixture_step(&shadow, 1, 1, NULL);
		require_latent(shadow, end > sinks ? sinks : 0, end > sinks ? end : 0);
		require_ok(fixture_attend(&shadow, 1, 0, 1, NULL));
	}
	fixture_check(shadow);
}
END_TEST

START_TEST(test_a_step_stays_exact_until_it_is_compressed)
{
	struct shadow *shadow;

	open_projected(SETUP_CPU, fixture_model(1, KVP_F16), 8, 8);
	shadow = fixture_projected(0, "");
	require_ok(shadow_begin(shadow, 100));
	require_ok(shadow_append(shadow, 0, 100));
	require_ok(probe_layer(&shadow, 1, 0, 100));
	require_ok(kvp_step_commit_deferred(shadow->seq));
	shadow_set_length(shadow, 100);
	probe_all(shadow);
	require_ok(shadow_truncate(shadow, 70));
	require_ok(kvp_seq_compress(shadow->seq));
	ck_assert_uint_eq(fixture_check(shadow), 32);
}
END_TEST

START_TEST(test_quantized_latents_stay_near_the_plain_ones)
{
	static const struct {
		const char *parameters;
		uint32_t dtype;
		uint8_t bits[2];
	} cases[] = {
		{ ",quant=int8", KVP_F32, { 8, 8 } },
		{ ",quant=int4", KVP_F16, { 4, 4 } },
		{ ",kquant=int4,vquant=int2", KVP_BF16, { 4, 2 } },
		{ ",kquant=int2,vquant=int8", KVP_F16, { 2, 8 } },
		{ ",quant=int2,max_error=0.03", KVP_F16, { 8, 8 } },
	};
	struct shadow *shadow;
	struct view view;

	open_projected(_i, fixture_model(1, cases[_i].dtype), 32, 45);
	shadow = fixture_projected(150, cases[_i].parameters);
	fixture_step(&shadow, 1, 7, NULL);
	fixture_step(&shadow, 1, 1, NULL);
	ck_assert_uint_eq(fixture_check(shadow), 128);
	view = view_read(shadow, 0);
	ck_assert_uint_eq(view.tokens[40].key_bits, cases[_i].bits[0]);
	ck_assert_uint_eq(view.tokens[40].value_bits, cases[_i].bits[1]);
	ck_assert(view.tokens[3].key_bits >= 16 && view.tokens[128].value_bits >= 16);
	view_free(&view);
}
END_TEST

/* Layer 0's window ends within the latents, layer 1 sees them all, and layer 2 none. */
START_TEST(test_every_option_of_attention_reaches_the_latents)
{
	const struct manner *const manners[] = {
		&(struct manner){
			.sharpness = 2, .softcap = 3, .has_sinks = true, .first_visible = 2 },
		&(struct manner){ .first_visible = 63 },
		&(struct manner){ .has_sinks = true, .first_visible = 98 },
		&(struct manner){ .first_visible = 98 },
	};
	struct rig_model model = fixture_model(3, KVP_F16);
	struct shadow *shadow;

	model.layers[0].window = 50;
	model.layers[1].shares_back = 1;
	model.layers[1].nr_q_heads = 2;
	model.layers[2].window = 9;
	open_projected(_i, model, 20, 12);
	shadow = fixture_projected(95, "");
	for (size_t i = 0; i < ARRAY_SIZE(manners); i++)
		fixture_step(&shadow, 1, i ? 2 : 3, manners[i]);
	ck_assert_uint_eq(fixture_check(shadow), 64);
}
END_TEST

/* The first of them are sinks or latent themselves. */
START_TEST(test_many_queries_each_see_only_their_past)
{
	struct shadow *shadow;

	open_projected(_i, fixture_model(1, KVP_F16), 20, 12);
	shadow = fixture_projected(70, "");
	require_ok(fixture_attend(&shadow, 1, 0, 70, NULL));
	scene_grow(shadow, rig_scaled(scene.rig, 600, 70));
	fixture_step(&shadow, 1, rig_scaled(scene.rig, 20, 2), NULL);
}
END_TEST

START_TEST(test_an_output_may_be_of_16_bits_and_needs_no_log_sum_exp)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item wide, narrow;
	struct shadow *shadow;
	uint16_t halves[Q_HEADS][2][DIM];
	float got[DIM];

	open_projected(_i, fixture_model(1, KVP_F16), 20, 12);
	shadow = fixture_projected(70, "");
	narrow = wide = probe_item(shadow, 0, 2, false);
	narrow.output = (struct kvp_tensor){ halves, DIM, 2 * DIM, .dtype = KVP_F16 };
	narrow.log_sum_exp = NULL;
	require_ok(probe_attend(shadow, &call, &wide, 1));
	require_ok(probe_attend(shadow, &call, &narrow, 1));
	for (size_t row = 0; row < 2 * Q_HEADS; row++) {
		kvp_convert(got, KVP_FORMAT_F32, halves[row % Q_HEADS][row / Q_HEADS],
			    KVP_FORMAT_F16, DIM);
		for (size_t c = 0; c < DIM; c++)
			require(fabsf(got[c] - ((float *)wide.output.data)[row * DIM + c]) <
				SHADOW_AMPLITUDE * reference_half_step(KVP_FORMAT_F16));
	}
	probe_free(&wide);
}
END_TEST

START_TEST(test_a_batch_may_mix_policies)
{
	open_projected(_i, fixture_model(1, KVP_F16), 20, 12);
	fixture_projected(90, "");
	fixture_grown(40, "exact");
	fixture_projected(130, ",quant=int8,sinks=0");
	fixture_projected(10, "");
	for (int i = 0; i < 2; i++)
		fixture_step(scene.shadows, 4, 2, NULL);
	ck_assert_uint_eq(fixture_digest(scene.shadows, 4, 1), fixture_digest(scene.shadows, 1, 1));
	ck_assert_uint_eq(fixture_check(scene.shadows[0]), 64);
	ck_assert_uint_eq(fixture_check(scene.shadows[1]), 0);
	ck_assert_uint_eq(shadow_stats(scene.shadows[1]).projection_bytes, 0);
}
END_TEST

START_TEST(test_masses_and_mappings_are_not_supported)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	const struct kvp_mapping *mapping;
	struct kvp_attend_item both, item;
	struct shadow *shadow;

	open_projected(SETUP_CPU, fixture_model(1, KVP_F16), 8, 8);
	shadow = fixture_projected(70, "");
	item = both = probe_item(shadow, 0, 1, true);
	item.page_mass = NULL;
	require_error(kvp_attend(&call, &item, 1), -ENOTSUP, "mass");
	item = both;
	item.token_mass = NULL;
	require_error(kvp_attend(&call, &item, 1), -ENOTSUP, "mass");
	ck_assert_int_eq(item.status, -ENOTSUP);
	ck_assert_int_eq(kvp_seq_map(shadow->seq, 0, &mapping), -ENOTSUP);
	probe_free(&both);
}
END_TEST

/* To among the recent tokens, a page's end, within a page, the sinks' end, within them, and 0. */
START_TEST(test_truncation_to_any_length_leaves_the_latents_before_it)
{
	static const uint32_t lengths[] = { 100, 96, 45, 4, 2, 0 };
	struct shadow *shadow;

	open_projected(_i, fixture_model(1, KVP_F16), 20, 12);
	shadow = fixture_projected(130, _i % 2 ? ",quant=int8" : "");
	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		const uint32_t end = lengths[i] > 4 ? kvp_min(lengths[i], 96) : 0;

		require_ok(shadow_truncate(shadow, lengths[i]));
		validate_pager(scene.rig->pager);
		require_latent(shadow, end ? 4 : 0, end);
		fixture_step(&shadow, 1, 2, NULL);
		ck_assert_uint_eq(fixture_check(shadow), end);
		scene_grow(shadow, 130);
		ck_assert_uint_eq(fixture_check(shadow), 96);
	}
	fixture_step(&shadow, 1, 1, NULL);
}
END_TEST

START_TEST(test_trimmed_windows_free_latent_pages)
{
	struct rig_model model = fixture_model(1, KVP_F16);
	struct shadow *shadow;
	uint64_t page_bytes;

	model.layers[0].window = 70;
	open_projected(_i, model, 32, 32);
	shadow = scene_add(
		fixture_create(fixture_policy(projections, "").text, KVP_SEQ_TRIM_WINDOWS));
	while (shadow->nr_tokens < 192)
		require_ok(shadow_grow(shadow, 32));
	page_bytes = shadow_stats(shadow).page_bytes;
	while (shadow->nr_tokens < 448)
		require_ok(shadow_grow(shadow, 32));
	ck_assert_uint_le(shadow_stats(shadow).page_bytes, page_bytes);
	require_error(shadow_truncate(shadow, 100), -ERANGE, "trimmed");
	require_ok(shadow_truncate(shadow, 416));
	fixture_step(&shadow, 1, 3, NULL);
	ck_assert_uint_eq(fixture_check(shadow), 416);
}
END_TEST

START_TEST(test_a_matched_prefix_turns_latent_and_is_not_published_again)
{
	int32_t *prompt = prefix_prompt(0, 200);
	struct kvp_namespace *space;
	struct shadow *exact, *matched;

	open_projected(_i, fixture_model(2, KVP_F16), 20, 12);
	space = prefix_space(scene.rig, "weights");
	exact = scene_add(prefix_shadow(&scene.model, space, NULL, prompt));
	matched = scene_add(
		prefix_shadow(&scene.model, space, fixture_policy(projections, "").text, prompt));
	prefix_serve(exact, 100);
	ck_assert_uint_eq(prefix_match(matched, 110), 96);
	fixture_step(&matched, 1, 14, NULL);
	ck_assert_uint_eq(fixture_check(matched), 64);
	scene_grow(matched, 200);
	ck_assert_uint_le(prefix_publish(matched), 96);
	exact = scene_add(prefix_shadow(&scene.model, space, NULL, prompt));
	ck_assert_uint_eq(prefix_match(exact, 200), 96);
	probe_all(exact);
	free(prompt);
}
END_TEST

void add_projected_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_at_full_rank_attention_is_that_of_the_dense_cache, 0,
			    NR_SETUPS);
	tcase_add_loop_test(tcase, test_at_lower_rank_attention_sees_the_projected_tokens, 0,
			    NR_SETUPS);
	tcase_add_loop_test(tcase, test_a_rank_above_256_is_held_whole, 0, 3);
	tcase_add_loop_test(tcase, test_whole_pages_turn_latent_as_they_leave_the_recent_tokens, 0,
			    3);
	tcase_add_test(tcase, test_a_step_stays_exact_until_it_is_compressed);
	tcase_add_loop_test(tcase, test_quantized_latents_stay_near_the_plain_ones, 0, 5);
	add_on_cpu_and_device(tcase, test_every_option_of_attention_reaches_the_latents);
	add_on_cpu_and_device(tcase, test_many_queries_each_see_only_their_past);
	add_on(tcase, test_an_output_may_be_of_16_bits_and_needs_no_log_sum_exp,
	       SETUP_HOST_TENSORS);
	add_on_cpu_and_device(tcase, test_a_batch_may_mix_policies);
	tcase_add_test(tcase, test_masses_and_mappings_are_not_supported);
	tcase_add_loop_test(tcase, test_truncation_to_any_length_leaves_the_latents_before_it,
			    SETUP_SCALAR, SETUP_DEVICE + 1);
	tcase_add_test(tcase, test_trimmed_windows_free_latent_pages);
	add_on(tcase, test_a_matched_prefix_turns_latent_and_is_not_published_again, SETUP_DEVICE);

	add_on_cuda(test_at_full_rank_attention_is_that_of_the_dense_cache);
	rig_add_cuda(test_at_lower_rank_attention_sees_the_projected_tokens,
		     NR_SETUPS + SETUP_HOST_TENSORS, 2 * NR_SETUPS);
	add_on_cuda(test_a_rank_above_256_is_held_whole);
	add_on_cuda(test_quantized_latents_stay_near_the_plain_ones);
	add_on_cuda(test_every_option_of_attention_reaches_the_latents);
	add_on_cuda(test_many_queries_each_see_only_their_past);
}
