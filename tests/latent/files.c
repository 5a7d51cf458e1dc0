/* files.c - files of projections that are damaged, or are for another model or policy. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/latent/cases.h"

/* Keys are 8 wide, of rank 2, and values 4 wide, of rank 3. The second layer shares. */
static struct rig_model small_model(void)
{
	static const float frequencies[] = { 1, 0.1f };
	struct rig_model model = { .dtype = KVP_F32, .page_tokens = 16, .nr_layers = 2 };

	for (uint32_t layer = 0; layer < RIG_MAX_LAYERS; layer++)
		model.layers[layer] = (struct kvp_layer_desc)KVP_INIT(
			kvp_layer_desc, .nr_q_heads = 2, .nr_kv_heads = 2, .key_dim = 4,
			.value_dim = 2, .shares_back = layer == 1, .rope_frequencies = frequencies,
			.nr_rope_pairs = 2);
	return model;
}

static void open_small(void)
{
	fixture_open(SETUP_CPU, small_model(), AMPLE_BYTES, RIG_NO_DISK);
	fixture_project(2, 3);
}

/* On a new model, which has read no file yet. A policy that is accepted must work. */
static int try_policy(struct rig_model model, const char *policy)
{
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = policy);
	struct shadow *shadow;
	struct kvp_seq *seq;
	int err;

	rig_add_model(scene.rig, &model);
	err = kvp_seq_create(model.handle, &options, &seq);
	if (!err) {
		kvp_seq_free(seq);
		shadow = shadow_create_lossy(&model, policy);
		scene_grow(shadow, 44);
		require(fixture_check(shadow) == 16);
		shadow_free(shadow);
	}
	kvp_model_free(model.handle);
	return err;
}

static int try_file(struct rig_model model)
{
	return try_policy(model, fixture_policy(projections, "").text);
}

static const struct {
	const char *from;
	const char *to;
	int err;
	const char *cause;
} edits[] = {
	{ "\"model\":\"tiny\"", "\"note\":\"\\\"\\u00e9\\\\\" ,\n\"model\" : \"a/b\"", 0, "" },
	{ "]}}", "]}}     ", 0, "" },
	{ "\"dtype\":\"F32\",\"shape\":[4]", "\"shape\":[ 4 ],\"dtype\":\"F32\"", 0, "" },
	{ "kvpager-projections", "pt", -EBADMSG, "projections" },
	{ "__metadata__", "metadata", -EBADMSG, "" },
	{ "\"version\":\"1\"", "\"version\":\"2\"", -ENOTSUP, "version" },
	{ "\"method\":\"cskv\"", "\"method\":\"lorc\"", -EINVAL, "lorc" },
	{ "\"rope\":\"yes\"", "\"rope\":\"no\"", -EINVAL, "RoPE" },
	{ "\"checksum\"", "\"digest\"", -EBADMSG, "checksum" },
	{ "\"checksum\":\"", "\"checksum\":\"0", -EBADMSG, "checksum" },
	{ "F32", "F16", -EBADMSG, "F32" },
	{ "[0,16]", "[16,0]", -EBADMSG, "layers.0.values.offset" },
	{ "[0,16]", "[0,12]", -EBADMSG, "layers.0.values.offset" },
	{ "[0,16]", "[100000,100016]", -EBADMSG, "layers.0.values.offset" },
	{ "[0,16]", "[18446744073709551608,8]", -EBADMSG, "" },
	{ "[0,16]", "[18446744073709551616,18446744073709551632]", -EBADMSG, "" },
	{ "[0,16]", "[-16,0]", -EBADMSG, "" },
	{ "[0,16]", "[4,20]", -EBADMSG, "checksum" },
	{ "[8,2]", "[4294967304,2]", -EBADMSG, "" },
	{ "[8,2]", "[8,2,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", -EBADMSG, "" },
	{ "]}}", "]}}x", -EBADMSG, "" },
};

START_TEST(test_a_header_is_read_as_json_and_each_fault_is_named)
{
	open_small();
	for (size_t i = 0; i < ARRAY_SIZE(edits); i++) {
		int err;

		projections_write(projections, edits[i].from, edits[i].to);
		err = try_file(small_model());
		require_msg(err == edits[i].err && strstr(kvp_error_message(), edits[i].cause) &&
				    (!err || strstr(kvp_error_message(), projections->path)),
			    "%s gave %d: %s", edits[i].to, err, kvp_error_message());
	}
}
END_TEST

/* Their checksums are right. */
START_TEST(test_numbers_that_are_not_finite_and_ranks_out_of_range_are_refused)
{
	struct projection *values;
	float kept;

	open_small();
	values = &projections->of[0][1];
	for (int i = 0; i < 3; i++) {
		float *number = (float *[]){ values->down, values->up + 11, values->offset + 3 }[i];

		kept = *number;
		*number = i % 2 ? NAN : -INFINITY;
		projections_write(projections, NULL, NULL);
		require_error(try_file(small_model()), -EBADMSG, "finite");
		*number = kept;
	}
	values->down[0] = values->offset[0] = 1e30f;
	projections_write(projections, NULL, NULL);
	require_error(try_file(small_model()), -EBADMSG, "finite");
	free(values->down);
	free(values->up);
	values->down = test_alloc(4, sizeof(float[5]));
	values->up = test_alloc(5, sizeof(float[4]));
	values->rank = 5;
	projections_write(projections, NULL, NULL);
	require_error(try_file(small_model()), -EBADMSG, "shapes");
}
END_TEST

START_TEST(test_a_file_for_another_model_is_refused_with_the_difference)
{
	struct rig_model model = small_model();

	open_small();
	model.weights_id = PROJECTIONS_WEIGHTS;
	require_ok(try_file(model));
	model.weights_id = PROJECTIONS_WEIGHTS "0";
	require_error(try_file(model), -EINVAL, "weights");

	model = small_model();
	model.layers[0].value_dim = model.layers[1].value_dim = 3;
	require_error(try_file(model), -EINVAL, "values");

	model = small_model();
	model.nr_layers = 3;
	require_error(try_file(model), -EINVAL, "layer");
	projections_free(projections);
	projections = projections_create(&model, "cskv", 2, 3);
	require_ok(try_file(model));
	require_error(try_file(small_model()), -EINVAL, "layer");

	for (uint32_t layer = 0; layer < 3; layer++) {
		model.layers[layer].nr_rope_pairs = 0;
		model.layers[layer].rope_frequencies = NULL;
	}
	require_error(try_file(model), -EINVAL, "RoPE");
}
END_TEST

START_TEST(test_every_truncation_is_refused)
{
	size_t len_bytes = (open_small(), projections_write(projections, NULL, NULL));

	while (len_bytes--) {
		require(!truncate(projections->path, (off_t)len_bytes));
		require_error(try_file(small_model()), -EBADMSG, projections->path);
	}
}
END_TEST

/* Only the names of the model and of its weights, which this one does not give, may change. */
START_TEST(test_every_flipped_byte_is_refused_or_harmless)
{
	const size_t len_bytes = (open_small(), projections_write(projections, NULL, NULL));
	const int fd = open(projections->path, O_RDWR);
	uint64_t state = test_seed(900);
	size_t nr_accepted = 0;

	for (off_t at = 0; at < (off_t)len_bytes; at++) {
		uint8_t byte, flipped;
		int err;

		require(pread(fd, &byte, 1, at) == 1);
		flipped = byte ^ 1 << kvp_random_below(&state, 8);
		require(pwrite(fd, &flipped, 1, at) == 1);
		err = try_file(small_model());
		require_msg(!err || err == -EBADMSG || err == -EINVAL || err == -ENOTSUP,
			    "byte %ld gave %d: %s", (long)at, err, kvp_error_message());
		nr_accepted += !err;
		require(pwrite(fd, &byte, 1, at) == 1);
	}
	close(fd);
	ck_assert_uint_le(nr_accepted, strlen("model tiny weights " PROJECTIONS_WEIGHTS));
}
END_TEST

START_TEST(test_a_path_ends_at_a_comma_unless_it_is_quoted)
{
	char plain[PATH_MAX], policy[PATH_MAX + 64];

	open_small();
	require_error(kvp_policy_check("cskv"), -EINVAL, "projections");
	require_error(kvp_policy_check("lorc:projections="), -EINVAL, "projections");
	require_error(kvp_policy_check("lorc:projections=\"a"), -EINVAL, "quote");
	require_error(kvp_policy_check("lorc:projections=\"a\"b"), -EINVAL, "quote");
	require_error(kvp_policy_check("lorc:projections=a,budget=9"), -EINVAL, "sinks");
	require_ok(kvp_policy_check("lorc:projections=no/such=file:here,recent=3"));

	snprintf(policy, sizeof(policy), "cskv:projections=%s", projections->path);
	require_error(try_policy(small_model(), policy), -EINVAL, strrchr(policy, ',') + 1);
	*strrchr(memcpy(plain, projections->path, sizeof(plain)), ',') = '=';
	snprintf(policy, sizeof(policy), "cskv:projections=%s,sinks=1", plain);
	require_error(try_policy(small_model(), policy), -ENOENT, plain);
	require(!rename(projections->path, plain));
	memcpy(projections->path, plain, sizeof(plain));
	require_ok(try_policy(small_model(), policy));
}
END_TEST

/* A pipe without a writer must not make it wait. */
START_TEST(test_what_is_not_a_regular_file_is_refused)
{
	open_small();
	require(!unlink(projections->path) && !mkdir(projections->path, 0700));
	ck_assert_int_lt(try_file(small_model()), 0);
	require(!rmdir(projections->path) && !mkfifo(projections->path, 0600));
	ck_assert_int_lt(try_file(small_model()), 0);
}
END_TEST

START_TEST(test_a_model_reads_each_file_once_and_keeps_them_apart)
{
	struct projections *first = (open_small(), projections);
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options);
	struct policy_name name;
	struct kvp_seq *seq;

	fixture_projected(50, "");
	first->method = "lorc";
	name = fixture_policy(first, "");
	options.policy = name.text;
	require_error(kvp_seq_create(scene.model.handle, &options, &seq), -EINVAL, "cskv");
	first->method = "cskv";
	require(!unlink(first->path));
	fixture_projected(50, ",sinks=0");

	projections = projections_create(&scene.model, "lorc", 5, 1);
	ck_assert_uint_eq(fixture_check(fixture_projected(50, "")), 16);
	fixture_step(scene.shadows, 3, 1, NULL);
	projections_free(projections);
	projections = first;
	kvp_model_free(scene.model.handle);
	ck_assert_uint_eq(fixture_check(scene.shadows[1]), 16);
}
END_TEST

void add_projection_file_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_header_is_read_as_json_and_each_fault_is_named);
	tcase_add_test(tcase, test_numbers_that_are_not_finite_and_ranks_out_of_range_are_refused);
	tcase_add_test(tcase, test_a_file_for_another_model_is_refused_with_the_difference);
	tcase_add_test(tcase, test_every_truncation_is_refused);
	tcase_add_test(tcase, test_every_flipped_byte_is_refused_or_harmless);
	tcase_add_test(tcase, test_a_path_ends_at_a_comma_unless_it_is_quoted);
	tcase_add_test(tcase, test_what_is_not_a_regular_file_is_refused);
	tcase_add_test(tcase, test_a_model_reads_each_file_once_and_keeps_them_apart);
}
