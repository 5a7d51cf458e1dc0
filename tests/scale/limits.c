/* limits.c - the limits of docs/limits.md: the value itself is taken, and one more is refused. */
#include <math.h>

#include "pager/pager.h"
#include "tests/daemon/common.h"
#include "tests/scale/cases.h"
#include "tests/support/rig.h"

/* Runs @call with @variable at @limit, and then one above. */
#define require_limit(variable, limit, call, err, cause) \
	do { \
		(variable) = (limit); \
		require_ok(call); \
		(variable) = (limit) + 1; \
		require_error(call, err, cause); \
		(variable) = (limit); \
	} while (0)

/* Valid until the next call. */
static const char *letters(size_t count)
{
	static char text[8192];

	memset(text, 'a', count);
	text[count] = '\0';
	return text;
}

static int try_pager(struct kvp_config config)
{
	struct kvp_pager *pager;
	int err;

	config.size = sizeof(config);
	err = kvp_pager_open(&config, &pager);
	if (!err)
		kvp_pager_close(pager);
	return err;
}

START_TEST(test_limits_of_a_pager)
{
	struct rig *rig = rig_open(RIG_CPU, 64 * MIB, RIG_NO_DISK);
	uint64_t bytes;

	require_limit(bytes, UINT64_C(1) << 50, kvp_pager_set_budget(rig->pager, bytes), -EINVAL,
		      "outside the limits of 64.0 KiB to 1.0 PiB");
	rig_close(rig);
	require_ok(try_pager((struct kvp_config){ .ram_bytes = 64 * KIB, .nr_threads = 1 }));
	require_error(try_pager((struct kvp_config){ .ram_bytes = 64 * KIB - 1 }), -EINVAL,
		      "outside the limits");
	require_error(try_pager((struct kvp_config){ .nr_threads = 1025 }), -EINVAL,
		      "limit of 1024");
	require_error(try_pager((struct kvp_config){ .daemon = ops.socket,
						     .daemon_password = letters(513) }),
		      -EINVAL, "512");
	require_error(try_pager((struct kvp_config){ .daemon = letters(PATH_MAX) }), -EINVAL,
		      "socket is too long");
}
END_TEST

static int try_model(struct kvp_pager *pager, struct kvp_model_desc desc, size_t id_bytes)
{
	struct kvp_model *model;
	int err;

	desc.weights_id = letters(id_bytes);
	err = kvp_model_create(pager, &desc, &model);
	if (!err)
		kvp_model_free(model);
	return err;
}

#define require_model_limit(variable, limit, cause) \
	require_limit(variable, limit, try_model(rig->pager, desc, id_bytes), -EINVAL, cause)

START_TEST(test_limits_of_a_model)
{
	struct rig *rig = rig_open(RIG_CPU, GIB, RIG_NO_DISK);
	struct kvp_layer_desc layer =
		KVP_INIT(kvp_layer_desc, .nr_q_heads = 1, .nr_kv_heads = 1, .key_dim = 64);
	struct kvp_model_desc desc = KVP_INIT(kvp_model_desc, .dtype = KVP_F16, .nr_layers = 1,
					      .layers = &layer, .nr_layer_descs = 1);
	size_t id_bytes = 1;

	require_model_limit(layer.latent_dim, 512, "2 to 512 values, not 513");
	layer.latent_dim = 0;
	require_model_limit(id_bytes, 127, "longer than 127 bytes");
	require_model_limit(desc.nr_layers, 1024, "1 to 1024 layers, not 1025");
	require_model_limit(layer.nr_q_heads, 1024, "1 to 1024 query heads, not 1025");
	require_model_limit(layer.key_dim, 256, "from 1 to 256");
	require_model_limit(layer.value_dim, 256, "from 1 to 256");
	require_model_limit(desc.page_tokens, 256, "up to 256");
	desc.page_tokens += 16;
	require_error(try_model(rig->pager, desc, 1), -EINVAL, "up to 256");
	rig_close(rig);
}
END_TEST

START_TEST(test_limits_of_a_models_arrays)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, RIG_NO_DISK);
	float frequencies[5] = { 1, 1, 1, 1, 1 };
	uint8_t classes[3] = { 0 };
	struct kvp_layer_desc layer = KVP_INIT(kvp_layer_desc, .nr_q_heads = 1, .nr_kv_heads = 1,
					       .key_dim = 8, .rope_frequencies = frequencies);
	struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = KVP_F16, .nr_layers = 1, .layers = &layer,
			 .token_classes = classes, .nr_token_classes = ARRAY_SIZE(classes));
	size_t id_bytes = 1;

	require_model_limit(layer.nr_rope_pairs, 4, "1 to 4 pairs");
	require_model_limit(classes[2], KVP_TOKEN_PUNCTUATION, "token 2 has the unknown class 3");
	frequencies[3] = INFINITY;
	require_error(try_model(rig->pager, desc, 1), -EINVAL, "frequency 3 is not finite");
	desc.nr_token_classes = UINT64_C(1) << 31;
	require_error(try_model(rig->pager, desc, 1), -EINVAL, "below 2^31");
	rig_close(rig);
}
END_TEST

START_TEST(test_limits_of_sequences)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, _i ? 0 : RIG_NO_DISK);
	const struct kvp_namespace_desc names =
		KVP_INIT(kvp_namespace_desc, .weights = { "limits", 6 });
	const struct kvp_prompt prompt =
		KVP_INIT(kvp_prompt, .nr_tokens = KVP_MAX_TOKENS + 1, .token_ids = &(int32_t){ 0 });
	struct kvp_namespace *space;
	struct kvp_seq *seq, *last;
	uint32_t count;

	require_ok(kvp_seq_create(rig->model.handle, NULL, &seq));
	require_error(kvp_step_begin(seq, KVP_MAX_TOKENS + 1, NULL), -EINVAL,
		      "limit of 1073741824");
	/* Within the limit, what cannot fit is refused before any of it is made. */
	require_error(kvp_step_begin(seq, KVP_MAX_TOKENS, NULL), -ENOMEM, "budget of 4.0 MiB");
	ck_assert_uint_eq(rig_stats(rig).swap_file_bytes, 0);
	require_limit(count, KVP_MAX_TOKENS, kvp_seq_expect_prompt(seq, count), -EINVAL,
		      "limit is 1073741824");
	if (!_i) {
		require_ok(kvp_namespace_open(rig->pager, &names, &space));
		require_ok(kvp_seq_set_namespace(seq, space));
		require_error(kvp_seq_match(seq, &prompt, &count), -EINVAL, "limit of 1073741824");
	}

	/* Real ones would take gigabytes. */
	rig->pager->stats.sequences += KVP_MAX_SEQUENCES - 2;
	require_ok(kvp_seq_fork(seq, &last));
	require_error(kvp_seq_fork(seq, &last), -ENOMEM, "at most 4194304 sequences");
	require_error(kvp_seq_create(rig->model.handle, NULL, &last), -ENOMEM,
		      "at most 4194304 sequences");
	rig->pager->stats.sequences -= KVP_MAX_SEQUENCES - 2;
	rig_close(rig);
}
END_TEST

static const struct {
	const char *prefix;
	uint32_t limit;
} policy_limits[] = {
	{ "h2o:budget=", KVP_MAX_TOKENS },   { "auto:ratio=", 1000000 },
	{ "snapkv:ratio=2,window=", 4096 },  { "snapkv:ratio=2,width=", 255 },
	{ "quest:budget=256,dense=", 1024 }, { "cascade:budget=4096,rings=", 16 },
};

static float score_alike(void *context, const struct kvp_arrival *arrival)
{
	(void)context, (void)arrival;
	return 1;
}

START_TEST(test_limits_of_policies)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, RIG_NO_DISK);
	struct kvp_scorer scorer = KVP_INIT(kvp_scorer, .first_score = score_alike);
	uint32_t value;

	for (size_t i = 0; i < ARRAY_SIZE(policy_limits); i++)
		require_limit(value, policy_limits[i].limit,
			      kvp_policy_check(ops_format("%s%u", policy_limits[i].prefix, value)),
			      -EINVAL, ops_format("to %u, not", policy_limits[i].limit));
	scorer.name = letters(32);
	require_error(kvp_pager_add_scorer(rig->pager, &scorer), -EINVAL, "1 to 31");
	scorer.name = letters(31);
	require_ok(kvp_pager_add_scorer(rig->pager, &scorer));
	rig_close(rig);
}
END_TEST

/* @head, and then @count numbers, each after @before and again after @between. */
static void configure_many(const char *head, const char *before, const char *between, int count)
{
	static char text[16384];
	size_t len = snprintf(text, sizeof(text), "%s", head);

	for (int i = 0; i < count; i++) {
		len += snprintf(text + len, sizeof(text) - len, "%s%d", before, 1000 + i);
		if (between)
			len += snprintf(text + len, sizeof(text) - len, "%s%d", between, 1000 + i);
	}
	ops_configure(text);
}

START_TEST(test_limits_of_the_daemons_settings)
{
	int excess = _i, status = excess ? 2 : 0;
	char *comment = test_alloc(MIB + 1, 1);

	configure_many("ram = 8G\nmax-connections = 256", "\n[tenant t",
		       "]\nusers = ", 256 + excess);
	ops_run("--check", status, excess ? "at most 256 tenants" : "[tenant t1255]");
	configure_many("[tenant a]\nusers = 7", ", ", NULL, 63 + excess);
	ops_run("--check", status, excess ? "at most 64 users" : "1062");
	ops_configure(ops_format("[tenant %s]\nusers = 7", letters(64 + excess)));
	ops_run("--check", status, excess ? "at most 64 bytes" : letters(64));
	ops_configure(ops_format("password = %s", letters(512 + excess)));
	ops_run("--check", status, excess ? "at most 512 bytes" : "ram = ");
	ops_configure(ops_format("max-connections = %d", (1 << 20) + excess));
	ops_run("--check", status, excess ? "1048576" : "max-connections = ");
	memset(comment, '\n', MIB + excess);
	ops_configure(comment);
	ops_run("--check", status, excess ? "larger than 1 MiB" : "ram = ");
	free(comment);
}
END_TEST

static const struct {
	const char *line, *complaint;
} command_limits[] = {
	{ "load --sequences 65537", "65536" },
	{ "load --batch 257", "256" },
	{ "load --chunk 8193", "8192" },
	{ "load --context 65M", "67108864" },
	{ "load --needles 4097", "4096" },
	{ "load --daemon DIR --clients 1025", "1024" },
	{ "load --daemon DIR --threads 65", "64" },
	{ "load --daemon DIR --block-bytes 65M", "67108864" },
	{ "load --trace DIR --threads 257", "256" },
	{ "load --trace DIR --block-bytes 257M", "268435456" },
};

START_TEST(test_limits_of_the_command)
{
	char line[512] = "replay DIR --capacity-blocks 1";
	struct kvp_child child;

	for (size_t i = 0; i < ARRAY_SIZE(command_limits); i++) {
		child = (struct kvp_child){ 0 };
		kvp_child_run(&child, 2, command_limits[i].line);
		assert_contains(child.err, command_limits[i].complaint);
	}
	for (int i = 2; i <= 65; i++)
		snprintf(line + strlen(line), sizeof(line) - strlen(line), ",%d", i);
	child = (struct kvp_child){ 0 };
	kvp_child_run(&child, 2, line);
	assert_contains(child.err, "more than 64 capacities");
}
END_TEST

void kvp_add_limit_tests(Suite *suite)
{
	TCase *tcase = ops_case(suite, "limits");

	tcase_add_test(tcase, test_limits_of_a_pager);
	tcase_add_test(tcase, test_limits_of_a_model);
	tcase_add_test(tcase, test_limits_of_a_models_arrays);
	tcase_add_loop_test(tcase, test_limits_of_sequences, 0, 2);
	tcase_add_test(tcase, test_limits_of_policies);
	tcase_add_loop_test(tcase, test_limits_of_the_daemons_settings, 0, 2);
	tcase_add_test(tcase, test_limits_of_the_command);
}
