/* arguments.c - bad arguments get an error that names the cause, and change nothing. */
#include <math.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "tests/support/probe.h"
#include "tests/support/sandbox.h"

#define OPEN(...) kvp_pager_open(&(struct kvp_config)KVP_INIT(kvp_config, __VA_ARGS__), &pager)

START_TEST(test_sizes_are_read_as_people_type_them)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} good[] = {
		{ "4096", 4096 },     { "64M", 64 * MIB },	 { "256mb", 256 * MIB },
		{ " 8 k ", 8 * KIB }, { "1.5 GiB", 1536 * MIB }, { ".5Gi", 512 * MIB },
		{ "2T", 2048 * GIB }, { "10 bytes", 10 },	 { "7B\n", 7 },
	};
	static const char *const bad[] = { "",	  "M",	  "-1",	   "1,5G", "1.5",
					   "1e9", "64MM", "12 34", "0x10" };
	uint64_t bytes;

	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		require_ok(kvp_size_parse(good[i].text, &bytes));
		ck_assert_uint_eq(bytes, good[i].bytes);
	}
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		require_error(kvp_size_parse(bad[i], &bytes), -EINVAL, "is not a size");
	require_error(kvp_size_parse("18446744073709551616", &bytes), -EINVAL, "too large");
	require_error(kvp_size_parse("16777216T", &bytes), -EINVAL, "too large");
	require_error(kvp_size_parse("a\n\033[2J%s", &bytes), -EINVAL, "\"a??[2J%s\"");
}
END_TEST

START_TEST(test_policies_are_refused_with_the_choices)
{
	require_ok(kvp_policy_check("exact"));
	require_ok(kvp_policy_check(" Exact : "));
	require_error(kvp_policy_check("lru:x=1"), -EINVAL, "\"lru\"; the choices are: exact");
	require_error(kvp_policy_check(""), -EINVAL, "choices");
	require_error(kvp_policy_check("exact ly"), -EINVAL, "choices");
	require_error(kvp_policy_check("exact:quant=int4"), -EINVAL, "lossless");
}
END_TEST

START_TEST(test_a_bad_configuration_is_refused)
{
	struct kvp_pager *pager;

	require_error(OPEN(.ram_bytes = 64), -EINVAL, "64 B is outside the limits");
	require_error(OPEN(.nr_threads = 5000), -EINVAL, "5000 threads");
	require_error(OPEN(.kernel = "neon"), -EINVAL, "choose auto, scalar or avx2");
	require_error(OPEN(.io_engine = "aio"), -EINVAL, "choose auto, io_uring or threads");
	require_error(OPEN(.disk_bytes = MIB), -EINVAL, "without a disk folder");
	require_error(OPEN(.disk_dir = ""), -EINVAL, "empty");
	require_error(OPEN(.disk_dir = "/dev/null/swap"), -ENOTDIR, "/dev/null/swap");
	require_error(kvp_pager_open(NULL, NULL), -EINVAL, "NULL");
}
END_TEST

START_TEST(test_older_and_newer_structs_work)
{
	struct {
		struct kvp_config known;
		uint64_t future;
	} config = { { .size = sizeof(config), .ram_bytes = MIB }, 1 };
	struct kvp_stats stats = { .size = offsetof(struct kvp_stats, resident_bytes),
				   .resident_bytes = 42 };
	struct kvp_pager *pager;

	require_error(kvp_pager_open(&config.known, &pager), -E2BIG, "kvp_config");
	config.future = 0;
	require_ok(kvp_pager_open(&config.known, &pager));
	kvp_pager_close(pager);
	config.known.size = 0;
	require_error(kvp_pager_open(&config.known, &pager), -EINVAL, "kvp_config.size is 0");
	config.known.size = offsetof(struct kvp_config, disk_dir);
	config.known.kernel = "beyond the caller's struct";
	require_ok(kvp_pager_open(&config.known, &pager));
	require_ok(kvp_pager_stats(pager, &stats));
	require(stats.budget_bytes == MIB && stats.resident_bytes == 42);
	ck_assert_str_eq(stats.io_engine, "none");
	kvp_pager_close(pager);
}
END_TEST

static void keep_message(void *context, enum kvp_log_level level, const char *message)
{
	require(level == KVP_LOG_WARNING);
	snprintf(context, KVP_MESSAGE_BYTES, "%s", message);
}

START_TEST(test_a_fallback_is_logged_and_counted)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	char message[KVP_MESSAGE_BYTES] = "";
	struct kvp_pager *pager;

	sandbox_refuse(__NR_io_uring_setup, EPERM);
	require_ok(OPEN(.disk_dir = test_dir(), .kernel = "scalar", .log = keep_message,
			.log_context = message));
	require_ok(kvp_pager_stats(pager, &stats));
	require(strstr(message, "threads") && stats.io_fallbacks == 1);
	ck_assert_str_eq(stats.io_engine, "threads");
	ck_assert_str_eq(stats.kernel, "scalar");
	kvp_pager_close(pager);
}
END_TEST

START_TEST(test_a_path_cannot_forge_a_line_of_the_log)
{
	char message[KVP_MESSAGE_BYTES] = "", socket[256];
	struct kvp_pager *pager;

	snprintf(socket, sizeof(socket), "%s/absent\nforged\033", test_dir());
	require_ok(OPEN(.daemon = socket, .log = keep_message, .log_context = message));
	require_msg(strstr(message, "/absent?forged?"), "it logged: %s", message);
	kvp_pager_close(pager);
}
END_TEST

#define LAYER(...) (&(struct kvp_layer_desc)KVP_INIT(kvp_layer_desc, __VA_ARGS__))

static int create_model(struct rig *rig, uint32_t dtype, uint32_t page_tokens, uint32_t nr_layers,
			const struct kvp_layer_desc *layer)
{
	struct kvp_layer_desc layers[2] = { rig->model.layers[0], *layer };
	struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = dtype, .page_tokens = page_tokens,
			 .nr_layers = nr_layers, .layers = layers, .nr_layer_descs = 2);
	struct kvp_model *model;

	return kvp_model_create(rig->pager, &desc, &model);
}

START_TEST(test_a_bad_geometry_is_refused)
{
	struct rig *rig = rig_open(RIG_CPU, MIB, 0);
	const struct kvp_layer_desc *good = LAYER(.nr_q_heads = 2, .key_dim = 256);

	require_error(create_model(rig, 0, 0, 2, good), -EINVAL, "dtype");
	require_error(create_model(rig, KVP_F32, 24, 2, good), -EINVAL, "24 tokens");
	require_error(create_model(rig, KVP_F32, 0, 0, good), -EINVAL, "1 to 1024 layers");
	require_error(create_model(rig, KVP_F32, 0, 2, LAYER(.key_dim = 8)), -EINVAL,
		      "query heads");
	require_error(create_model(rig, KVP_F32, 0, 2, LAYER(.nr_q_heads = 9, .nr_kv_heads = 2)),
		      -EINVAL, "layer 1: 9 query heads are not a multiple of 2");
	require_error(create_model(rig, KVP_F32, 0, 2, LAYER(.nr_q_heads = 1, .key_dim = 257)),
		      -EINVAL, "head sizes");
	require_error(create_model(rig, KVP_F32, 0, 2,
				   LAYER(.nr_q_heads = 2, .key_dim = 32, .shares_back = 2)),
		      -EINVAL, "to share with");
	require_error(create_model(rig, KVP_F32, 0, 2,
				   LAYER(.nr_q_heads = 2, .key_dim = 16, .shares_back = 1)),
		      -EINVAL, "another shape");
	require_error(create_model(rig, KVP_F32, 256, 2, good), -ENOMEM, "budget of 1.0 MiB");
	require_ok(create_model(rig, KVP_F16, 16, 7, good));
	rig_close(rig);
}
END_TEST

START_TEST(test_calls_out_of_order_are_refused_and_change_nothing)
{
	struct rig *rig = rig_open(_i, MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 40);
	struct kvp_seq *seq = shadow->seq, *child;
	uint32_t data[4 * 2 * 32] = { 0 };
	struct kvp_tensor rows = { .data = data }, odd = { .data = (char *)data + 1 };

	require_error(kvp_step_begin(NULL, 1, NULL), -EINVAL, "sequence is NULL");
	require_error(kvp_step_begin(seq, 0, NULL), -EINVAL, "at least one token");
	require_error(kvp_step_begin(seq, UINT32_MAX, NULL), -EINVAL, "limit");
	require_error(kvp_step_commit(seq), -EINVAL, "no step is open");
	require_error(kvp_seq_append(seq, 0, 1, &rows, &rows), -EINVAL, "outside a step");
	require_error(kvp_seq_truncate(seq, 41), -EINVAL, "40 tokens to 41");
	require_error(kvp_seq_read(seq, 0, 39, 2, &rows, NULL), -ERANGE, "ends before 40");
	require_error(kvp_seq_read(seq, 0, 1, UINT32_MAX, &rows, NULL), -ERANGE, "ends before 40");
	require_error(kvp_seq_advise(seq, 9), -EINVAL, "advice");
	require_error(kvp_seq_create(rig->model.handle,
				     &(struct kvp_seq_options)KVP_INIT(kvp_seq_options, .flags = 8),
				     &child),
		      -EINVAL, "flags");
	require_ok(kvp_step_abort(seq));

	require_ok(shadow_begin(shadow, 2));
	require_error(kvp_step_begin(seq, 1, NULL), -EINVAL, "open already");
	require_error(kvp_seq_fork(seq, &child), -EINVAL, "fork during a step");
	require_error(kvp_seq_truncate(seq, 0), -EINVAL, "truncate during a step");
	require_error(kvp_seq_append(seq, 4, 1, &rows, &rows), -EINVAL, "no layer 4");
	require_error(kvp_seq_append(seq, 0, 3, &rows, &rows), -EINVAL, "has 2 left");
	require_error(kvp_seq_append(seq, 0, 1, &rows, NULL), -EINVAL, "value tensor has no data");
	require_error(kvp_seq_append(seq, 0, 1, &odd, &rows), -EINVAL, "not aligned");
	rows.dtype = 7;
	require_error(kvp_seq_append(seq, 0, 1, &rows, &rows), -EINVAL, "unknown dtype 7");
	for (uint32_t layer = 0; layer < 4; layer++)
		require_ok(shadow_append(shadow, layer, 2));
	require_ok(shadow_commit(shadow));
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_bad_batch_is_refused_whole)
{
	struct rig *rig = rig_open(_i, MIB, 0);
	struct rig_model other_model = rig_default_model();
	struct shadow *shadow = shadow_of_length(&rig->model, 40), *other;
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item items[2] = { probe_item(shadow, 0, 1, false) };

	rig_add_model(rig, &other_model);
	other = shadow_create(&other_model, 0);
	items[1] = items[0];
	require_error(kvp_attend(&call, items, 2), -EINVAL,
		      "item 1: its sequence is in the batch twice");
	require(items[0].status == -EINVAL);
	items[1].seq = other->seq;
	require_error(kvp_attend(&call, items, 2), -EINVAL, "another model");
	require_error(kvp_attend(&call, &items[1], 1), -EINVAL, "layer 0 holds 0 tokens");
	items[1].seq = NULL;
	require_error(kvp_attend(&call, items, 2), -EINVAL, "item 1: the sequence is NULL");
	require_error(kvp_attend(NULL, items, 1), -EINVAL, "kvp_attend_call is NULL");
	call.scale = NAN;
	require_error(kvp_attend(&call, items, 1), -EINVAL, "finite");
	call.scale = 0;
	require_ok(kvp_attend(&call, items, 1));
	require(!items[0].status);
	probe_check(shadow, &call, items);
	probe_free(items);
	shadow_free(shadow);
	shadow_free(other);
	rig_close(rig);
}
END_TEST

Suite *kvp_arguments_suite(void)
{
	Suite *suite = suite_create("arguments");
	TCase *tcase = rig_case(suite, "arguments", NULL);

	tcase_add_test(tcase, test_sizes_are_read_as_people_type_them);
	tcase_add_test(tcase, test_policies_are_refused_with_the_choices);
	tcase_add_test(tcase, test_a_bad_configuration_is_refused);
	tcase_add_test(tcase, test_older_and_newer_structs_work);
	tcase_add_test(tcase, test_a_fallback_is_logged_and_counted);
	tcase_add_test(tcase, test_a_path_cannot_forge_a_line_of_the_log);
	tcase_add_test(tcase, test_a_bad_geometry_is_refused);
	rig_add_test(tcase, test_calls_out_of_order_are_refused_and_change_nothing);
	rig_add_test(tcase, test_a_bad_batch_is_refused_whole);
	return suite;
}
