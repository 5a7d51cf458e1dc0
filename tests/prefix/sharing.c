/* sharing.c - matching and publishing in memory. */
#include "tests/prefix/cases.h"

START_TEST(test_a_match_shares_the_longest_prefix_without_a_copy)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 200);
	struct shadow *first = prefix_shadow(&rig->model, space, NULL, prompt);
	struct shadow *second = prefix_shadow(&rig->model, space, NULL, prompt);
	uint64_t committed_bytes;

	ck_assert_uint_eq(prefix_serve(first, 170), 0);
	ck_assert_uint_eq(prefix_publish(first), 160);
	committed_bytes = rig_committed_bytes(rig);
	ck_assert_uint_eq(prefix_match(second, 200), 160);
	ck_assert_uint_eq(rig_committed_bytes(rig), committed_bytes);
	validate_pager(rig->pager);
	shadow_free(first);
	require_ok(probe_step(&second, 1, 40));
	probe_all(second);
	shadow_free(second);

	ck_assert_uint_eq(rig_stats(rig).cache_blocks, 5);
	ck_assert_uint_eq(rig_stats(rig).sequences, 0);
	ck_assert_uint_eq(rig_stats(rig).tokens_requested, 370);
	ck_assert_uint_eq(rig_stats(rig).tokens_reused, 160);
	prompt[100]++;
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 200), 96);
	prompt[0]++;
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 200), 0);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_writing_into_a_cached_page_leaves_the_cache_as_it_was)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 129), *edited = prefix_prompt(1, 129);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);

	prefix_serve(shadow, 128);
	memcpy(edited, prompt, 70 * sizeof(*prompt));
	require_ok(shadow_truncate(shadow, 70));
	shadow->script = edited;
	require_ok(probe_step(&shadow, 1, 58));
	ck_assert_uint_eq(prefix_publish(shadow), 128);
	shadow_free(shadow);

	/* All of it is cached, and the engine still needs the last token's logits. */
	shadow = prefix_shadow(&rig->model, space, NULL, prompt);
	ck_assert_uint_eq(prefix_match(shadow, 128), 127);
	shadow->script = edited;
	require_ok(probe_step(&shadow, 1, 1));
	shadow_free(shadow);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 129), 128);
	ck_assert_uint_eq(prefix_peek(rig, space, edited, 129), 128);
	free(prompt);
	free(edited);
	rig_close(rig);
}
END_TEST

START_TEST(test_forks_keep_their_blocks_and_publish_their_own)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 129), *other = prefix_prompt(1, 129);
	struct shadow *parent = prefix_shadow(&rig->model, space, NULL, prompt), *child;

	memcpy(other, prompt, 80 * sizeof(*prompt));
	prefix_serve(parent, 80);
	require_ok(shadow_fork(parent, &child));
	shadow_free(parent);
	kvp_namespace_close(space);
	ck_assert_uint_eq(rig_stats(rig).cache_bytes, 0);
	child->script = other;
	require_ok(shadow_grow(child, 48));
	ck_assert_uint_eq(prefix_publish(child), 128);
	validate_pager(rig->pager);
	shadow_free(child);

	/* Blocks outlive the handles of their namespace and their model. */
	kvp_model_free(rig->model.handle);
	rig_add_model(rig, &rig->model);
	space = prefix_space(rig, "weights");
	ck_assert_uint_eq(prefix_peek(rig, space, other, 129), 128);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 129), 64);
	free(prompt);
	free(other);
	rig_close(rig);
}
END_TEST

START_TEST(test_only_sealed_blocks_with_ids_are_published)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 200);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);
	uint32_t nr_published;

	prompt[130] = KVP_TOKEN_UNKNOWN;
	require_ok(shadow_grow(shadow, 40));
	require_ok(shadow_begin(shadow, 160));
	require_error(kvp_seq_publish(shadow->seq, 200, 0, NULL), -EINVAL, "during a step");
	shadow_abort(shadow);
	ck_assert_uint_eq(prefix_publish(shadow), 32);
	require_ok(shadow_grow(shadow, 160));
	require_ok(kvp_seq_publish(shadow->seq, 95, 0, &nr_published));
	ck_assert_uint_eq(nr_published, 64);
	ck_assert_uint_eq(prefix_publish(shadow), 128);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 200), 128);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_windowed_layers_are_published_before_they_are_trimmed)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct rig_model model = rig_default_model();
	int32_t *prompt = prefix_prompt(0, 400), *late = prefix_prompt(1, 400);
	struct shadow *shadow;

	model.layers[1].window = 48;
	model.layers[3].shares_back = 1;
	rig_add_model(rig, &model);
	shadow = shadow_create(&model, KVP_SEQ_TRIM_WINDOWS);
	require_ok(kvp_seq_set_namespace(shadow->seq, space));
	shadow->script = prompt;
	prefix_serve(shadow, 390);
	validate_pager(rig->pager);
	require_ok(shadow_truncate(shadow, 0));
	ck_assert_uint_eq(prefix_match(shadow, 400), 384);
	require_ok(probe_step(&shadow, 1, 16));
	validate_pager(rig->pager);

	require_ok(shadow_truncate(shadow, 0));
	shadow->script = late;
	require_ok(shadow_grow(shadow, 200));
	require_ok(shadow_grow(shadow, 200));
	ck_assert_uint_eq(prefix_publish(shadow), 0);
	shadow_free(shadow);
	free(prompt);
	free(late);
	rig_close(rig);
}
END_TEST

START_TEST(test_calls_out_of_order_are_refused_with_their_cause)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct rig *other = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *shadow = shadow_create(&rig->model, 0);
	struct kvp_prompt prompt = KVP_INIT(kvp_prompt, .nr_tokens = 1);
	struct kvp_bytes image = { "image", 5 };
	uint32_t nr_matched;

	require_error(kvp_seq_match(shadow->seq, &prompt, &nr_matched), -EINVAL, "token_ids");
	prompt.nr_tokens = 0;
	require_error(kvp_seq_match(shadow->seq, &prompt, &nr_matched), -EINVAL, "no namespace");
	require_error(kvp_seq_publish(shadow->seq, 0, 0, NULL), -EINVAL, "no namespace");
	require_error(kvp_seq_set_media(shadow->seq, 0, &image), -EINVAL, "no namespace");
	require_error(kvp_seq_set_namespace(shadow->seq, prefix_space(other, "weights")), -EINVAL,
		      "another pager");
	require_ok(kvp_seq_set_namespace(shadow->seq, space));
	require_ok(kvp_seq_match(shadow->seq, &prompt, &nr_matched));
	ck_assert_uint_eq(nr_matched, 0);
	require_error(kvp_seq_publish(shadow->seq, 0, 3, NULL), -EINVAL, "hint number 3");
	require_ok(kvp_seq_pin(shadow->seq));
	require_error(kvp_seq_match(shadow->seq, &prompt, &nr_matched), -EBUSY, "pinned");
	require_ok(shadow_grow(shadow, 5));
	require_error(kvp_seq_match(shadow->seq, &prompt, &nr_matched), -EINVAL, "empty");
	require_error(kvp_seq_set_namespace(shadow->seq, space), -EINVAL, "empty");
	require_error(kvp_seq_set_media(shadow->seq, 4, &image), -EINVAL, "has 5 tokens");
	require_error(kvp_pager_open_store(rig->pager), -EINVAL, "disk folder");
	require_ok(kvp_pager_flush(rig->pager));
	shadow_free(shadow);
	rig_close(other);
	rig_close(rig);
}
END_TEST

void add_prefix_sharing_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "sharing", NULL);

	rig_add_test(tcase, test_a_match_shares_the_longest_prefix_without_a_copy);
	rig_add_test(tcase, test_writing_into_a_cached_page_leaves_the_cache_as_it_was);
	rig_add_test(tcase, test_forks_keep_their_blocks_and_publish_their_own);
	tcase_add_test(tcase, test_only_sealed_blocks_with_ids_are_published);
	rig_add_test(tcase, test_windowed_layers_are_published_before_they_are_trimmed);
	tcase_add_test(tcase, test_calls_out_of_order_are_refused_with_their_cause);
}
