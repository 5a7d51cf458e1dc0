/* expansion.c - layers with a latent_dim, whose keys and values the engine makes. */
#include "tests/latent/cases.h"
#include "tests/latent/expander.h"
#include "tests/prefix/cases.h"

#define INT8_TOLERANCE (SHADOW_AMPLITUDE / 25)

/* The second layer reads the first one's latents, with other heads and a window. */
static struct rig_model latent_model(uint32_t latent_dim, uint32_t dtype)
{
	struct rig_model model = rig_default_model();

	model.nr_layers = 2;
	model.dtype = dtype;
	model.layers[0].latent_dim = latent_dim;
	model.layers[1] = (struct kvp_layer_desc)KVP_INIT(
		kvp_layer_desc, .nr_q_heads = 3, .nr_kv_heads = 1, .key_dim = 16, .value_dim = 24,
		.window = 40, .shares_back = 1, .latent_dim = latent_dim);
	return model;
}

static struct shadow *open_grown(int index, uint32_t nr_tokens)
{
	fixture_open(index, latent_model(12, KVP_F16), AMPLE_BYTES, RIG_NO_DISK);
	return fixture_grown(nr_tokens, NULL);
}

/* The expander checks every latent and id, those of the preceding token included. */
START_TEST(test_the_callback_sees_each_token_with_the_one_before)
{
	static const uint32_t dims[NR_SETUPS] = { 2, 257, 33, KVP_MAX_LATENT_DIM };
	struct shadow *shadow;

	fixture_open(_i, latent_model(dims[_i], KVP_F32 + _i % 3), AMPLE_BYTES, RIG_NO_DISK);
	shadow = fixture_grown(0, NULL);
	fixture_step(&shadow, 1, 1, NULL);
	fixture_step(&shadow, 1, 31, NULL);
	fixture_step(&shadow, 1, 1, NULL);
	scene_grow(shadow, 100);
	fixture_step(&shadow, 1, 2, NULL);
	fixture_check(shadow);
	ck_assert_uint_eq(shadow_stats(shadow).nr_streams, 1);
}
END_TEST

static int attend_with(kvp_expand_fn *expand, struct expander *expander,
		       struct kvp_attend_item *items)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = expander->layer,
					       .expand = expand, .expand_context = expander);
	int err;

	for (uint32_t i = 0; i < expander->nr_shadows; i++)
		items[i] = probe_item(expander->shadows[i], call.layer, 1, false);
	err = probe_attend(expander->shadows[0], &call, items, expander->nr_shadows);
	for (uint32_t i = 0; i < expander->nr_shadows; i++) {
		if (!items[i].status)
			probe_check(expander->shadows[i], &call, &items[i]);
		probe_free(&items[i]);
	}
	return err;
}

START_TEST(test_latents_larger_than_ram_are_expanded_tile_by_tile)
{
	struct expander all = { scene.shadows, 1, .layer = 0 },
			windowed = { scene.shadows, 1, .layer = 1 };
	struct kvp_attend_item item;
	uint64_t digest;

	fixture_open(_i, latent_model(400, KVP_F32), 1280 * KIB, 0);
	fixture_grown(850, NULL);
	require_ok(attend_with(expander_expand, &all, &item));
	ck_assert(all.nr_calls > 1 && rig_stats(scene.rig).pages_faulted);
	require_ok(attend_with(expander_expand, &windowed, &item));
	ck_assert_uint_ge(windowed.lowest_position, 800);
	digest = fixture_digest(scene.shadows, 1, 1);
	require_ok(rig_set_budget(scene.rig, AMPLE_BYTES));
	require_ok(kvp_seq_pin(scene.shadows[0]->seq));
	ck_assert_uint_eq(fixture_digest(scene.shadows, 1, 1), digest);
}
END_TEST

START_TEST(test_every_option_of_attention_reaches_expanded_tokens)
{
	const struct manner *const manners[] = {
		&(struct manner){
			.sharpness = 2, .softcap = 3, .has_sinks = true, .first_visible = 31 },
		&(struct manner){ .has_sinks = true, .first_visible = 74 },
		&(struct manner){ .first_visible = 77 },
	};

	open_grown(_i, 70);
	fixture_grown(rig_scaled(scene.rig, 300, 40), NULL);
	for (size_t i = 0; i < ARRAY_SIZE(manners); i++)
		fixture_step(scene.shadows, 2, 3, manners[i]);
}
END_TEST

/* At some step the window starts with a page, and the token before it is in the one before. */
START_TEST(test_trimming_spares_the_token_before_the_window)
{
	struct rig_model model = latent_model(12, KVP_F16);
	struct shadow *shadow;

	model.layers[0].window = 40;
	fixture_open(SETUP_CPU, model, AMPLE_BYTES, RIG_NO_DISK);
	shadow = scene_add(fixture_create(_i ? "keep:quant=int8" : NULL, KVP_SEQ_TRIM_WINDOWS));
	expander_tolerance = _i ? INT8_TOLERANCE : 0;
	scene_grow(shadow, 101);
	while (shadow->nr_tokens < 106) {
		fixture_step(&shadow, 1, 1, NULL);
		require_ok(shadow_truncate(shadow, shadow->nr_tokens - 1));
		fixture_step(&shadow, 1, 1, NULL);
	}
	require_error(shadow_truncate(shadow, 103), -ERANGE, "");
}
END_TEST

/* Their ids differ from the fork on, and so does each token that precedes another. */
START_TEST(test_forks_truncations_and_aborts_keep_latents_with_their_ids)
{
	struct shadow *parent = open_grown(_i, 70), *child;
	uint64_t bytes = rig_committed_bytes(scene.rig);

	require_ok(shadow_fork(parent, &child));
	ck_assert_uint_eq(rig_committed_bytes(scene.rig), bytes);
	require_ok(shadow_truncate(scene_add(child), 31));
	require_ok(fixture_forward(scene.shadows, 2, 3, NULL));
	shadow_abort(parent);
	shadow_abort(child);
	fixture_step(scene.shadows, 2, 4, NULL);
	fixture_check(parent);
	fixture_check(child);
}
END_TEST

START_TEST(test_a_step_without_ids_is_expanded_with_unknown_ones)
{
	struct shadow *shadow = open_grown(SETUP_CPU, 0);
	int32_t unknown[40];

	memset(unknown, 0xff, sizeof(unknown));
	shadow->script = unknown;
	require_ok(shadow_begin(shadow, 40));
	shadow_abort(shadow);
	kvp_seq_free(shadow->seq);
	require_ok(kvp_seq_create(scene.model.handle, NULL, &shadow->seq));
	require_ok(kvp_step_begin(shadow->seq, 40, NULL));
	require_ok(shadow_append(shadow, 0, 40));
	require_ok(fixture_attend(&shadow, 1, 0, 1, NULL));
}
END_TEST

START_TEST(test_latents_can_be_quantized)
{
	struct shadow *shadow;

	fixture_open(_i, latent_model(128, KVP_F16), AMPLE_BYTES, RIG_NO_DISK);
	expander_tolerance = INT8_TOLERANCE;
	shadow = fixture_grown(rig_scaled(scene.rig, 400, 130), "keep:quant=int8");
	fixture_step(&shadow, 1, 2, NULL);
	ck_assert(expander_saw_loss && rig_stats(scene.rig).pages_quantized);
	fixture_check(shadow);
	ck_assert_uint_lt(shadow_stats(shadow).page_bytes,
			  shadow_stats(fixture_grown(shadow->nr_tokens, NULL)).page_bytes);
	require_ok(shadow_truncate(shadow, 50));
	fixture_step(&shadow, 1, 2, NULL);
}
END_TEST

static int refuse_second_item(void *context, const struct kvp_expansion *expansion)
{
	return expansion->item == 1 ? -EDOM : expander_expand(context, expansion);
}

START_TEST(test_a_callbacks_error_fails_only_its_item)
{
	struct expander expander = { scene.shadows, 3, .layer = 0 };
	struct kvp_attend_item items[3];

	open_grown(_i, 40);
	fixture_grown(50, NULL);
	fixture_grown(60, NULL);
	require_error(attend_with(refuse_second_item, &expander, items), -EDOM, "expand");
	ck_assert(!items[0].status && items[1].status == -EDOM && !items[2].status);
	validate_pager(scene.rig->pager);
	require_ok(attend_with(expander_expand, &expander, items));
}
END_TEST

START_TEST(test_only_a_layer_with_a_latent_takes_a_callback_and_no_values)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .expand = expander_expand);
	struct rig_model model = latent_model(12, KVP_F16);
	float rows[64] = { 0 };
	struct kvp_tensor tensor = { rows, .dtype = KVP_F32 };
	struct kvp_attend_item item;
	struct shadow *shadow;

	model.nr_layers = 3;
	fixture_open(SETUP_CPU, model, AMPLE_BYTES, RIG_NO_DISK);
	shadow = fixture_grown(40, NULL);
	require_error(attend_with(NULL, &(struct expander){ &shadow, 1, .layer = 1 }, &item),
		      -EINVAL, "expand");
	require_error(
		attend_with(expander_expand, &(struct expander){ &shadow, 1, .layer = 2 }, &item),
		-EINVAL, "expand");
	item = probe_item(shadow, 0, 1, true);
	require_error(kvp_attend(&call, &item, 1), -ENOTSUP, "mass");
	probe_free(&item);

	require_error(kvp_seq_read(shadow->seq, 0, 0, 1, &tensor, &tensor), -EINVAL, "values");
	require_ok(shadow_begin(shadow, 1));
	require_error(kvp_seq_append(shadow->seq, 0, 1, &tensor, &tensor), -EINVAL, "values");
	require_error(kvp_seq_append(shadow->seq, 2, 1, &tensor, NULL), -EINVAL, "value");
	require_error(kvp_seq_append(shadow->seq, 1, 1, &tensor, NULL), -EINVAL, "layer 1");
	shadow_abort(shadow);
	fixture_step(&shadow, 1, 2, NULL);
	fixture_check(shadow);
}
END_TEST

START_TEST(test_policies_that_need_keys_are_refused)
{
	static const char *const policies[] = {
		"streaming:budget=64", "h2o:budget=64", "auto", "zipcache", "quest", "pyramidinfer",
	};
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options);
	struct rig_model model = latent_model(12, KVP_F16);
	struct policy_name name;
	struct kvp_seq *seq;

	model.nr_layers = 1;
	fixture_open(SETUP_CPU, model, AMPLE_BYTES, 0);
	fixture_project(4, 4);
	name = fixture_policy(projections, "");
	for (size_t i = 0; i <= ARRAY_SIZE(policies); i++) {
		options.policy = i < ARRAY_SIZE(policies) ? policies[i] : name.text;
		require_error(kvp_seq_create(scene.model.handle, &options, &seq), -EINVAL,
			      "latent");
	}
}
END_TEST

START_TEST(test_layers_that_share_must_agree_on_a_latent_that_fits)
{
	static const uint32_t dims[][2] = {
		{ 12, 13 }, { 12, 0 }, { 0, 12 }, { KVP_MAX_LATENT_DIM + 1, KVP_MAX_LATENT_DIM + 1 }
	};
	struct rig_model model = rig_default_model();
	struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = KVP_F16, .nr_layers = 2, .layers = model.layers);

	open_grown(SETUP_CPU, 0);
	model.layers[1].shares_back = 1;
	for (size_t i = 0; i < ARRAY_SIZE(dims); i++) {
		model.layers[0].latent_dim = dims[i][0];
		model.layers[1].latent_dim = dims[i][1];
		require_error(kvp_model_create(scene.rig->pager, &desc, &model.handle), -EINVAL,
			      i < 3 ? "shape" : "latent");
	}
}
END_TEST

/* The last model's pages are as large, and hold keys and values. */
START_TEST(test_latents_are_published_and_matched_with_their_ids)
{
	int32_t *prompt = prefix_prompt(0, 100);
	struct rig_model plain = rig_default_model();
	struct kvp_namespace *space;
	struct shadow *shadow;

	open_grown(_i, 0);
	space = prefix_space(scene.rig, "weights");
	prefix_serve(scene_add(prefix_shadow(&scene.model, space, NULL, prompt)), 70);
	shadow = scene_add(prefix_shadow(&scene.model, space, NULL, prompt));
	ck_assert_uint_eq(prefix_match(shadow, 100), 64);
	fixture_step(&shadow, 1, 2, NULL);
	fixture_check(shadow);

	plain.nr_layers = 1;
	plain.layers[0].nr_kv_heads = 1;
	plain.layers[0].key_dim = plain.layers[0].value_dim = 6;
	rig_add_model(scene.rig, &plain);
	ck_assert_uint_eq(prefix_match(scene_add(prefix_shadow(&plain, space, NULL, prompt)), 100),
			  0);
	free(prompt);
}
END_TEST

START_TEST(test_a_full_device_can_still_expand_into_the_hosts_memory)
{
	struct rig_model model = rig_default_model();
	struct shadow *shadow;

	model.nr_layers = 1;
	model.layers[0].latent_dim = 128;
	fixture_open(SETUP_HOST_TENSORS, model, MIB, RIG_NO_DISK);
	for (shadow = fixture_grown(0, NULL); !shadow_grow(shadow, 32);)
		;
	require_ok(fixture_attend(&shadow, 1, 0, 1, NULL));
}
END_TEST

void add_expansion_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_the_callback_sees_each_token_with_the_one_before, 0,
			    NR_SETUPS);
	tcase_add_test(tcase, test_latents_larger_than_ram_are_expanded_tile_by_tile);
	add_on_cpu_and_device(tcase, test_every_option_of_attention_reaches_expanded_tokens);
	tcase_add_loop_test(tcase, test_trimming_spares_the_token_before_the_window, 0, 2);
	add_on(tcase, test_forks_truncations_and_aborts_keep_latents_with_their_ids, SETUP_DEVICE);
	tcase_add_test(tcase, test_a_step_without_ids_is_expanded_with_unknown_ones);
	add_on(tcase, test_latents_can_be_quantized, SETUP_HOST_TENSORS);
	add_on(tcase, test_a_callbacks_error_fails_only_its_item, SETUP_DEVICE);
	tcase_add_test(tcase, test_only_a_layer_with_a_latent_takes_a_callback_and_no_values);
	tcase_add_test(tcase, test_a_full_device_can_still_expand_into_the_hosts_memory);
	tcase_add_test(tcase, test_policies_that_need_keys_are_refused);
	tcase_add_test(tcase, test_layers_that_share_must_agree_on_a_latent_that_fits);
	tcase_add_test(tcase, test_latents_are_published_and_matched_with_their_ids);

	rig_add_cuda(test_the_callback_sees_each_token_with_the_one_before, SETUP_HOST_TENSORS,
		     NR_SETUPS);
}
