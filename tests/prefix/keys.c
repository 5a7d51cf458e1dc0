/* keys.c - a key names everything that shaped a block. */
#include <stdio.h>

#include "pager/cache/keys.h"
#include "tests/prefix/cases.h"

#define TEXT(text) ((struct kvp_bytes){ text, sizeof(text) - 1 })

START_TEST(test_no_block_crosses_weights_adapters_tenants_layouts_or_ranks)
{
	const struct kvp_namespace_desc descs[] = {
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ac")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("a"), .adapter = TEXT("b")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .adapter = TEXT("x")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .adapter = TEXT("y")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .layout = TEXT("x")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .tenant = TEXT("x")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .salt = TEXT("x")),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .nr_ranks = 2),
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("ab"), .rank = 1, .nr_ranks = 2),
	};
	int32_t *prompt = prefix_prompt(0, 65);

	prefix_use_folder();
	/* The second round finds each in the store. */
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = rig_open(RIG_CPU, 8 * MIB, 16 * MIB);

		for (size_t i = 0; i < ARRAY_SIZE(descs); i++) {
			struct kvp_namespace *space;

			require_ok(kvp_namespace_open(rig->pager, &descs[i], &space));
			ck_assert_uint_eq(prefix_request(rig, space, prompt, 65), 64 * round);
			kvp_namespace_close(space);
		}
		rig_close(rig);
	}
	free(prompt);
}
END_TEST

START_TEST(test_a_namespace_needs_a_fingerprint_and_a_possible_rank)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc);
	struct kvp_namespace *space;

	require_error(kvp_namespace_open(rig->pager, &desc, &space), -EINVAL, "fingerprint");
	desc.weights = TEXT("weights");
	desc.rank = 1;
	require_error(kvp_namespace_open(rig->pager, &desc, &space), -EINVAL, "no rank 1 among 1");
	desc.rank = 0;
	desc.tenant.len_bytes = 3;
	require_error(kvp_namespace_open(rig->pager, &desc, &space), -EINVAL, "the tenant");
	require_error(kvp_namespace_open(rig->pager, NULL, &space), -EINVAL, "NULL");
	rig_close(rig);
}
END_TEST

/* Each has pages of the default model's size, so only the key tells them apart. */
START_TEST(test_no_block_crosses_dtypes_or_geometries)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct rig_model model = rig_default_model();
	int32_t *prompt = prefix_prompt(0, 65);
	struct shadow *shadow;

	model.dtype = _i == 0 ? KVP_BF16 : model.dtype;
	model.layers[1].window = _i == 1 ? 40 : 0;
	model.layers[1].key_dim += _i == 2 ? 16 : 0;
	model.layers[1].value_dim -= _i == 2 ? 16 : 0;
	model.layers[1].nr_q_heads *= _i == 3 ? 2 : 1;
	rig_add_model(rig, &model);
	prefix_request(rig, space, prompt, 65);
	shadow = prefix_shadow(&model, space, NULL, prompt);
	ck_assert_uint_eq(prefix_match(shadow, 65), _i == 4 ? 64 : 0);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

static uint32_t serve_with_image(struct rig *rig, struct kvp_namespace *space, uint32_t position,
				 const struct kvp_bytes *image)
{
	int32_t *prompt = prefix_prompt(0, 129);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);
	uint32_t nr_matched;

	require_ok(kvp_seq_set_media(shadow->seq, 100, &TEXT("a second image")));
	require_ok(kvp_seq_set_media(shadow->seq, position, &TEXT("replaced or withdrawn")));
	require_ok(kvp_seq_set_media(shadow->seq, position, image));
	nr_matched = prefix_serve(shadow, 129);
	shadow_free(shadow);
	free(prompt);
	return nr_matched;
}

START_TEST(test_images_that_differ_in_one_bit_share_nothing_from_there_on)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace *space = prefix_space(rig, "weights");
	char pixels[1000] = { 0 };
	struct kvp_bytes image = { pixels, sizeof(pixels) };

	ck_assert_uint_eq(serve_with_image(rig, space, 63, &image), 0);
	ck_assert_uint_eq(serve_with_image(rig, space, 63, &image), 128);
	ck_assert_uint_eq(serve_with_image(rig, space, 62, &image), 32);
	ck_assert_uint_eq(serve_with_image(rig, space, 63, NULL), 32);
	pixels[999] = 1;
	ck_assert_uint_eq(serve_with_image(rig, space, 63, &image), 32);
	rig_close(rig);
}
END_TEST

static void require_key(const struct kvp_key *key, const char *expected)
{
	char text[2 * sizeof(*key) + 1];

	for (size_t i = 0; i < sizeof(*key); i++)
		snprintf(text + 2 * i, 3, "%02x", key->bytes[i]);
	ck_assert_str_eq(text, expected);
}

/* Stores hold these, so they must never change. They follow docs/store-format.md, by hashlib. */
START_TEST(test_keys_are_as_the_format_defines_them)
{
	struct rig *rig = rig_open(RIG_CPU, 8 * MIB, RIG_NO_DISK);
	struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = TEXT("w"), .adapter = TEXT("a"),
			 .layout = TEXT("l"), .tenant = TEXT("t"), .salt = TEXT("s"));
	const int32_t ids[] = { 1, 2, 70000, 4, 5 };
	struct kvp_key space, key, chain[2];
	struct kvp_space_id id;

	require_ok(kvp_key_of_namespace(&desc, &space, &id));
	key = kvp_key_of_value(&space, &TEXT("name"));
	require_key(&key, "e7a5b572cf5827275c80149aef133ad1c701783afef5d1abd446ec22193d1918");
	key = kvp_key_of_root(&space, rig->model.handle);
	require_key(&key, "9bc079e1fc979e12956e000dcbbcb866c9eaca53c91cb511571e49f8631c5e82");
	require_ok(kvp_chain_keys(NULL, &TEXT("x"), ids, 5, 2, chain->bytes));
	require_key(&chain[1], "c062352fdeeaa19ed2669656945f18c3f834af406dc196fe30606afa26bdbe90");
	require_ok(kvp_chain_keys(chain->bytes, NULL, ids + 2, 2, 2, key.bytes));
	ck_assert(kvp_key_equal(&key, &chain[1]));
	require_error(kvp_chain_keys(NULL, NULL, ids, 5, 0, key.bytes), -EINVAL, "one token");
	rig_close(rig);
}
END_TEST

void add_key_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "keys", prefix_teardown);

	tcase_add_test(tcase, test_no_block_crosses_weights_adapters_tenants_layouts_or_ranks);
	tcase_add_test(tcase, test_a_namespace_needs_a_fingerprint_and_a_possible_rank);
	tcase_add_loop_test(tcase, test_no_block_crosses_dtypes_or_geometries, 0, 5);
	tcase_add_test(tcase, test_images_that_differ_in_one_bit_share_nothing_from_there_on);
	tcase_add_test(tcase, test_keys_are_as_the_format_defines_them);
}
