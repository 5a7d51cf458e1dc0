/* attached.c - prefixes that pagers share through a daemon. */
#include <unistd.h>

#include "pager/cache/convoy.h"
#include "pager/cache/lineage.h"
#include "tests/prefix/cases.h"

static struct rig *open_rig(enum rig_kind kind)
{
	return rig_open(kind, 4 * MIB, RIG_NO_DISK);
}

START_TEST(test_another_pager_gets_a_prefix_once_and_sends_only_what_is_new)
{
	int32_t *prompt = prefix_prompt(0, 1400);
	struct kvp_namespace *space;
	struct kvp_stats stats;
	struct rig *rig;

	prefix_use_daemon("", PATIENT_NS);
	rig = open_rig(RIG_CPU);
	prefix_request(rig, prefix_space(rig, "weights"), prompt, 1290);
	/* Closing sends what is left. */
	rig_close(rig);

	rig = open_rig(_i);
	space = prefix_space(rig, "weights");
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 100), 96);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 128), 127);
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 1400), 1280);
	require_ok(kvp_pager_flush(rig->pager));
	stats = rig_stats(rig);
	ck_assert_uint_eq(stats.blocks_hit_memory, 6);
	ck_assert_uint_eq(stats.blocks_hit_store, 41);
	ck_assert_uint_eq(stats.blocks_missed, 3);
	ck_assert_uint_eq(stats.blocks_published, 3);
	ck_assert_uint_eq(stats.blocks_declined, 0);
	ck_assert_uint_eq(stats.daemon_received_bytes, 41 * BLOCK_BYTES);
	ck_assert_uint_eq(stats.daemon_sent_bytes, 3 * BLOCK_BYTES);
	ck_assert_uint_eq(prefix_peek(rig, prefix_space(rig, "others"), prompt, 1400), 0);
	rig_close(rig);
	free(prompt);
}
END_TEST

START_TEST(test_what_the_daemon_has_is_not_sent_even_without_a_match)
{
	int32_t *prompt = prefix_prompt(0, 300 * BLOCK_TOKENS + 1);
	struct shadow *shadow;
	struct rig *rig;

	prefix_use_daemon("", PATIENT_NS);
	for (uint32_t round = 0; round < 2; round++) {
		rig = rig_open(RIG_CPU, 16 * MIB, RIG_NO_DISK);
		shadow = prefix_shadow(&rig->model, prefix_space(rig, "weights"), NULL, prompt);
		require_ok(shadow_grow(shadow, (round ? 300 : 260) * BLOCK_TOKENS));
		prefix_publish(shadow);
		require_ok(kvp_pager_flush(rig->pager));
		ck_assert_uint_eq(rig_stats(rig).daemon_sent_bytes,
				  (round ? 40 : 260) * BLOCK_BYTES);
		shadow_free(shadow);
		rig_close(rig);
	}
	ck_assert_uint_eq(prefix_peek_anew(prompt, 300 * BLOCK_TOKENS + 1), 300 * BLOCK_TOKENS);
	free(prompt);
}
END_TEST

START_TEST(test_other_tokens_than_the_prompts_are_sent_after_a_match)
{
	int32_t *prompt = prefix_prompt(0, 257), *other = prefix_prompt(1, 257);
	struct kvp_namespace *space;
	struct shadow *shadow;
	struct rig *rig;

	prefix_use_daemon("", PATIENT_NS);
	rig = open_rig(RIG_CPU);
	space = prefix_space(rig, "weights");
	prefix_request(rig, space, prompt, 256);
	require_ok(kvp_pager_flush(rig->pager));
	shadow = prefix_shadow(&rig->model, space, _i ? "keep" : NULL, prompt);
	ck_assert_uint_eq(prefix_match(shadow, 257), 256);
	require_ok(shadow_truncate(shadow, 70));
	memcpy(other, prompt, 70 * sizeof(*other));
	shadow->script = other;
	require_ok(shadow_grow(shadow, 186));
	ck_assert_uint_eq(prefix_publish(shadow), 256);
	shadow_free(shadow);
	rig_close(rig);
	ck_assert_uint_eq(prefix_peek_anew(other, 257), 256);
	free(other);
	free(prompt);
}
END_TEST

START_TEST(test_lossy_sequences_publish_to_the_daemon_and_match_from_it)
{
	int32_t *prompt = prefix_prompt(0, 417);

	prefix_use_daemon("", PATIENT_NS);
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = open_rig(_i);
		struct shadow *shadow = prefix_shadow(&rig->model, prefix_space(rig, "weights"),
						      "streaming:budget=100000", prompt);

		ck_assert_uint_eq(prefix_serve(shadow, 417), round * 416);
		require_ok(kvp_pager_flush(rig->pager));
		for (uint32_t layer = 0; layer < rig->model.nr_layers; layer++)
			require_ok(shadow_check_read(shadow, layer, 0, 417));
		/* What came from the daemon is not even copied for it. */
		ck_assert_uint_eq(rig_stats(rig).cache_blocks, round ? 0 : 13);
		ck_assert_uint_eq(rig_stats(rig).daemon_sent_bytes, round ? 0 : 13 * BLOCK_BYTES);
		shadow_free(shadow);
		rig_close(rig);
	}
	free(prompt);
}
END_TEST

START_TEST(test_beside_a_daemon_the_disk_folder_is_for_swap_alone)
{
	int32_t *prompt = prefix_prompt(0, 2049);

	prefix_use_daemon("", PATIENT_NS);
	prefix_use_folder();
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = rig_open(_i, MIB, 32 * MIB);

		ck_assert_uint_eq(prefix_request(rig, prefix_space(rig, "weights"), prompt, 2049),
				  round * 2048);
		require_error(kvp_pager_open_store(rig->pager), -EINVAL, "for swap alone");
		require_ok(kvp_pager_close_store(rig->pager));
		require_ok(kvp_pager_flush(rig->pager));
		ck_assert_uint_gt(rig_stats(rig).pages_spilled, 0);
		rig_close(rig);
	}
	require(access(prefix_store_path(), F_OK));
	free(prompt);
}
END_TEST

START_TEST(test_a_value_under_a_blocks_key_is_no_block)
{
	static char junk[BLOCK_BYTES];
	int32_t *prompt = prefix_prompt(0, 33);
	struct kvp_segment segment = { junk, sizeof(junk) };
	struct kvp_key key;
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = { &key, sizeof(key) },
					      .segments = &segment, .nr_segments = 1);
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PUT, .flags = KVP_BLOCKS_CHAIN,
			 .items = &item, .nr_items = 1);
	struct shadow *shadow;
	struct rig *rig;

	prefix_use_daemon("", PATIENT_NS);
	rig = open_rig(RIG_CPU);
	batch.space = prefix_space(rig, "weights");
	shadow = prefix_shadow(&rig->model, batch.space, NULL, prompt);
	key = kvp_lineage_key(shadow->seq, NULL, prompt, 0);
	require_ok(kvp_blocks_run(&batch));
	require_ok(item.status);
	ck_assert_uint_eq(prefix_serve(shadow, 33), 0);
	shadow_free(shadow);
	rig_close(rig);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 33), 32);
	free(prompt);
}
END_TEST

/* Even indexes invalidate in the pager itself, and odd ones in another. */
START_TEST(test_an_invalidation_ends_every_clients_blocks_and_publications)
{
	int32_t *prompt = prefix_prompt(0, 257);
	struct kvp_namespace *space, *spared;
	struct rig *rig, *other;
	struct shadow *running;

	prefix_use_daemon("", PATIENT_NS);
	rig = open_rig(RIG_CPU);
	other = open_rig(RIG_CPU);
	space = prefix_space(rig, "weights");
	spared = prefix_space(rig, "spared");
	prefix_request(rig, spared, prompt, 128);
	running = prefix_shadow(&rig->model, space, NULL, prompt);
	prefix_serve(running, 128);
	if (_i % 2)
		require_ok(kvp_pager_flush(rig->pager));
	require_ok(kvp_namespace_invalidate(_i % 2 ? prefix_space(other, "weights") : space));
	/* It learns of that from a match, or else from the writer. */
	if (_i / 2)
		ck_assert_uint_eq(prefix_peek(rig, space, prompt, 257), 0);
	require_ok(shadow_grow(running, 128));
	prefix_publish(running);
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(prefix_publish(running), 0);
	ck_assert_uint_le(rig_stats(rig).daemon_sent_bytes, 8 * BLOCK_BYTES);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 257), 0);
	ck_assert_uint_eq(prefix_peek(rig, spared, prompt, 257), 128);
	probe_all(running);

	ck_assert_uint_eq(prefix_request(rig, space, prompt, 64), 0);
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(prefix_peek(other, prefix_space(other, "weights"), prompt, 257), 64);
	shadow_free(running);
	rig_close(other);
	rig_close(rig);
	free(prompt);
}
END_TEST

static bool daemon_has(struct kvp_namespace *space, const struct kvp_key *key)
{
	struct kvp_block_name name;
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = kvp_block_name(&name, key));
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PROBE,
						.space = space, .items = &item, .nr_items = 1);

	require_ok(kvp_blocks_run(&batch));
	return batch.nr_leading;
}

START_TEST(test_no_block_outlives_an_invalidation_that_overtakes_its_put)
{
	enum {
		NR_BLOCKS = 256
	};
	int32_t *prompt = prefix_prompt(0, NR_BLOCKS * BLOCK_TOKENS);
	struct kvp_namespace *theirs;
	const struct kvp_link *links;
	struct rig *rig, *other;
	struct shadow *shadow;

	prefix_use_daemon("", PATIENT_NS);
	rig = rig_open(RIG_CPU, 16 * MIB, RIG_NO_DISK);
	other = open_rig(RIG_CPU);
	theirs = prefix_space(other, "weights");
	shadow = prefix_shadow(&rig->model, prefix_space(rig, "weights"), NULL, prompt);
	require_ok(shadow_grow(shadow, NR_BLOCKS * BLOCK_TOKENS));
	prefix_publish(shadow);
	links = shadow->seq->lineage->links;
	while (!daemon_has(theirs, &links[8].key))
		;
	require_ok(kvp_namespace_invalidate(theirs));
	require_ok(kvp_pager_flush(rig->pager));
	for (uint32_t i = 0; i < NR_BLOCKS; i++)
		require_msg(!daemon_has(theirs, &links[i].key), "block %u is there", i);
	shadow_free(shadow);
	rig_close(other);
	rig_close(rig);
	free(prompt);
}
END_TEST

/* The daemon has room for about five of these prompts, and no disk. */
START_TEST(test_the_daemon_evicts_first_what_a_publication_says_is_over)
{
	enum {
		NR_TOKENS = 2048,
		NR_PROMPTS = 10
	};
	int32_t *prompts[NR_PROMPTS];
	struct kvp_namespace *space;
	uint32_t nr_served = 0;
	struct rig *rig;

	prefix_use_daemon("--ram 20M", PATIENT_NS);
	rig = open_rig(RIG_CPU);
	space = prefix_space(rig, "weights");
	for (; nr_served < NR_PROMPTS; nr_served++) {
		struct shadow *shadow;

		prompts[nr_served] = prefix_prompt(nr_served, NR_TOKENS + 1);
		shadow = prefix_shadow(&rig->model, space, NULL, prompts[nr_served]);
		prefix_serve(shadow, NR_TOKENS);
		if (nr_served)
			require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_NEVER, NULL));
		require_ok(kvp_pager_flush(rig->pager));
		shadow_free(shadow);
	}
	rig_close(rig);
	ck_assert_uint_eq(prefix_peek_anew(prompts[0], NR_TOKENS + 1), NR_TOKENS);
	ck_assert_uint_lt(prefix_peek_anew(prompts[1], NR_TOKENS + 1), NR_TOKENS);
	while (nr_served)
		free(prompts[--nr_served]);
}
END_TEST

void add_attached_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "prefix-attached", prefix_teardown);

	rig_add_test(tcase, test_another_pager_gets_a_prefix_once_and_sends_only_what_is_new);
	tcase_add_test(tcase, test_what_the_daemon_has_is_not_sent_even_without_a_match);
	tcase_add_loop_test(tcase, test_other_tokens_than_the_prompts_are_sent_after_a_match, 0, 2);
	rig_add_test(tcase, test_lossy_sequences_publish_to_the_daemon_and_match_from_it);
	rig_add_test(tcase, test_beside_a_daemon_the_disk_folder_is_for_swap_alone);
	tcase_add_test(tcase, test_a_value_under_a_blocks_key_is_no_block);
	tcase_add_loop_test(tcase, test_an_invalidation_ends_every_clients_blocks_and_publications,
			    0, 4);
	tcase_add_test(tcase, test_no_block_outlives_an_invalidation_that_overtakes_its_put);
	tcase_add_test(tcase, test_the_daemon_evicts_first_what_a_publication_says_is_over);
}
