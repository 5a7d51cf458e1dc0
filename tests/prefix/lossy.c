/* lossy.c - lossy sequences take exact prefixes, and publish nothing else. */
#include "pager/seq.h"
#include "tests/prefix/cases.h"

#define NR_TOKENS 416

static const struct {
	const char *policy;
	uint32_t nr_matched;
} lossy[] = {
	{ "streaming:budget=64", NR_TOKENS - 1 },
	{ "snapkv:budget=128,window=40", NR_TOKENS - 40 },
	{ "keep:quant=int4", NR_TOKENS - 64 },
	{ "auto:ratio=4", NR_TOKENS - 256 },
	{ "auto:ratio=4,recall=off", NR_TOKENS - 256 },
	{ "quest:budget=64", NR_TOKENS - 1 },
	{ "h2o:budget=64", 0 },
};

/* Up to the compression, with the policy seeing the queries that it asks for. */
static void prefill(struct shadow *shadow)
{
	uint32_t nr_tokens = NR_TOKENS - shadow->nr_tokens, nr_queries;

	require_ok(shadow_begin(shadow, nr_tokens));
	require_ok(kvp_step_observed_queries(shadow->seq, &nr_queries));
	for (uint32_t layer = 0; layer < shadow->model->nr_layers; layer++) {
		require_ok(shadow_append(shadow, layer, nr_tokens));
		if (nr_queries)
			require_ok(probe_layer(&shadow, 1, layer, nr_queries));
	}
	require_ok(kvp_step_commit_deferred(shadow->seq));
	shadow_set_length(shadow, NR_TOKENS);
}

static void require_same_tokens(const struct shadow *a, const struct shadow *b)
{
	static struct kvp_kept_token tokens[2][NR_TOKENS];
	uint32_t counts[2];

	require_ok(kvp_seq_read_head(a->seq, 2, 1, NR_TOKENS, tokens[0], NULL, NULL, &counts[0]));
	require_ok(kvp_seq_read_head(b->seq, 2, 1, NR_TOKENS, tokens[1], NULL, NULL, &counts[1]));
	ck_assert_uint_eq(counts[0], counts[1]);
	for (uint32_t i = 0; i < counts[0]; i++)
		require(tokens[0][i].position == tokens[1][i].position &&
			tokens[0][i].key_bits == tokens[1][i].key_bits &&
			tokens[0][i].flags == tokens[1][i].flags);
}

/* Even indexes are in memory, and odd ones come from the store. */
START_TEST(test_a_policy_keeps_the_same_tokens_after_a_match_as_after_a_prefill)
{
	struct rig *rig = (prefix_use_folder(), rig_open(_i % 2 ? RIG_DEFERRED : RIG_CPU, 8 * MIB,
							 _i % 2 ? 32 * MIB : RIG_NO_DISK));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, NR_TOKENS + 1);
	struct shadow *first = prefix_shadow(&rig->model, space, lossy[_i / 2].policy, prompt);
	struct shadow *second = prefix_shadow(&rig->model, space, lossy[_i / 2].policy, prompt);

	ck_assert_uint_eq(prefix_match(first, NR_TOKENS), 0);
	prefill(first);
	ck_assert_uint_eq(prefix_publish(first), NR_TOKENS);
	require_ok(kvp_seq_compress(first->seq));
	ck_assert_uint_lt(kvp_seq_page_bytes(first->seq), NR_TOKENS * RIG_TOKEN_BYTES);
	if (_i % 2) {
		require_ok(kvp_pager_close_store(rig->pager));
		require_ok(kvp_pager_open_store(rig->pager));
	}
	ck_assert_uint_eq(prefix_match(second, NR_TOKENS), lossy[_i / 2].nr_matched);
	prefill(second);
	ck_assert_uint_eq(prefix_publish(second), NR_TOKENS);
	require_ok(kvp_seq_compress(second->seq));
	require_same_tokens(first, second);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, NR_TOKENS + 1), NR_TOKENS);
	shadow_free(first);
	shadow_free(second);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_matched_prefix_goes_into_the_archive)
{
	struct rig *rig = (prefix_use_folder(), rig_open(_i, 8 * MIB, 32 * MIB));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, NR_TOKENS);
	struct shadow *shadow = prefix_shadow(&rig->model, space, "auto:ratio=8", prompt);

	prefix_request(rig, space, prompt, NR_TOKENS);
	ck_assert_uint_gt(prefix_match(shadow, NR_TOKENS), 0);
	validate_pager(rig->pager);
	prefill(shadow);
	require_ok(kvp_seq_compress(shadow->seq));
	ck_assert_uint_lt(shadow_stats(shadow).kept_tokens,
			  shadow_stats(shadow).archived_tokens / 2);
	for (uint32_t layer = 0; layer < rig->model.nr_layers; layer++)
		require_ok(shadow_check_read(shadow, layer, 0, NR_TOKENS));
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_nothing_that_follows_a_loss_is_published)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 2 * NR_TOKENS);
	struct shadow *shadow = prefix_shadow(&rig->model, space, lossy[_i].policy, prompt), *child;

	prefill(shadow);
	require_ok(kvp_seq_compress(shadow->seq));
	ck_assert_uint_eq(prefix_publish(shadow), 0);
	require_ok(shadow_fork(shadow, &child));
	require_ok(shadow_grow(child, 64));
	require_ok(kvp_seq_publish(child->seq, UINT32_MAX, KVP_REUSE_LIKELY, NULL));
	ck_assert_uint_eq(rig_stats(rig).cache_blocks, 0);

	require_ok(shadow_truncate(shadow, 0));
	prefill(shadow);
	ck_assert_uint_eq(prefix_publish(shadow), NR_TOKENS);
	shadow_free(child);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_match_leaves_each_policy_the_documented_tokens)
{
	static const struct {
		const char *policy;
		uint32_t nr_computed;
	} rows[] = {
		{ "exact", 1 },
		{ "keep", 1 },
		{ "kivi", 1 },
		{ "streaming:budget=64", 1 },
		{ "tova:budget=64", 1 },
		{ "tova:budget=64,quant=int4", 64 },
		{ "pyramidkv:budget=64", 8 },
		{ "ada-snapkv:budget=64", 32 },
		{ "scissorhands:budget=64", 400 },
		{ "quest", 1 },
		{ "auto", 256 },
		{ "cascade:budget=128", NR_TOKENS },
		{ "zipcache", NR_TOKENS },
	};
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, NR_TOKENS);

	prefix_request(rig, space, prompt, NR_TOKENS);
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		struct shadow *shadow = prefix_shadow(&rig->model, space, rows[i].policy, prompt);

		ck_assert_uint_eq(NR_TOKENS - prefix_match(shadow, NR_TOKENS), rows[i].nr_computed);
		shadow_free(shadow);
	}
	free(prompt);
	rig_close(rig);
}
END_TEST

/* The copy evicts the end of what it copies, so the match stops within a step of many blocks. */
START_TEST(test_a_copy_that_runs_out_of_room_keeps_what_it_has)
{
	struct rig *rig = rig_open(_i ? RIG_DEFERRED : RIG_CPU, 6 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 4096);
	struct shadow *shadow = prefix_shadow(&rig->model, space, "keep", prompt);
	uint32_t nr_matched;

	prefix_request(rig, space, prompt, 3072);
	nr_matched = prefix_match(shadow, 4096);
	ck_assert(nr_matched > 1024 && nr_matched < 3072);
	validate_pager(rig->pager);
	require_ok(probe_step(&shadow, 1, 1));
	probe_all(shadow);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_an_edited_fork_that_has_lost_nothing_publishes_its_own_tokens)
{
	struct rig *rig = rig_open(_i ? RIG_DEFERRED : RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 200), *edited = prefix_prompt(1, 200);
	struct shadow *parent = prefix_shadow(&rig->model, space, "auto", prompt), *child;

	require_ok(shadow_grow(parent, 150));
	require_ok(shadow_fork(parent, &child));
	require_ok(shadow_truncate(child, 70));
	child->script = memcpy(edited, prompt, 70 * sizeof(*prompt));
	require_ok(shadow_grow(child, 130));
	ck_assert_uint_eq(prefix_publish(child), 192);
	ck_assert_uint_eq(prefix_publish(parent), 128);
	ck_assert_uint_eq(prefix_peek(rig, space, edited, 200), 192);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 200), 128);
	shadow_free(child);
	shadow_free(parent);
	free(prompt);
	free(edited);
	rig_close(rig);
}
END_TEST

START_TEST(test_tokens_that_were_narrowed_as_they_came_are_not_published)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct rig_model model = rig_default_model();
	struct shadow *shadow;

	model.dtype = KVP_F32;
	rig_add_model(rig, &model);
	shadow = prefix_shadow(&model, prefix_space(rig, "weights"), "keep:quant=int8", NULL);
	require_ok(kvp_seq_expect_prompt(shadow->seq, NR_TOKENS));
	require_ok(shadow_grow(shadow, 64));
	ck_assert_uint_eq(rig_stats(rig).pages_quantized, 0);
	ck_assert_uint_eq(prefix_publish(shadow), 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_auto_loses_nothing_for_the_sake_of_the_cache)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct shadow *shadow = shadow_create_lossy(&rig->model, "auto");

	for (uint32_t i = 0; !rig_stats(rig).blocks_evicted; i++) {
		int32_t *prompt = prefix_prompt(i, 256);

		prefix_request(rig, space, prompt, 256);
		free(prompt);
	}
	for (uint32_t i = 0; i < 8; i++)
		require_ok(shadow_grow(shadow, 128));
	ck_assert_uint_eq(rig_stats(rig).pages_quantized + rig_stats(rig).tokens_evicted, 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

void add_lossy_prefix_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "lossy", prefix_teardown);

	tcase_add_loop_test(tcase,
			    test_a_policy_keeps_the_same_tokens_after_a_match_as_after_a_prefill, 0,
			    2 * ARRAY_SIZE(lossy));
	tcase_add_loop_test(tcase, test_nothing_that_follows_a_loss_is_published, 0,
			    ARRAY_SIZE(lossy));
	tcase_add_loop_test(tcase, test_a_matched_prefix_goes_into_the_archive, RIG_CPU_THREAD_IO,
			    NR_RIG_KINDS);
	tcase_add_test(tcase, test_a_match_leaves_each_policy_the_documented_tokens);
	tcase_add_loop_test(tcase, test_a_copy_that_runs_out_of_room_keeps_what_it_has, 0, 2);
	tcase_add_loop_test(
		tcase, test_an_edited_fork_that_has_lost_nothing_publishes_its_own_tokens, 0, 2);
	tcase_add_test(tcase, test_tokens_that_were_narrowed_as_they_came_are_not_published);
	tcase_add_test(tcase, test_auto_loses_nothing_for_the_sake_of_the_cache);
}
