/* verify.c - the load's checks notice what a broken pager would do, and only that. */
#include "tools/load/verify.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/load/report.h"

#define NR_TOKENS 16384
#define PAGE_TOKENS 32
#define Q_HEADS 4
#define KV_HEADS 2
#define DIM 32
/* A page far from the sinks and from the end. */
#define COLD (100 * PAGE_TOKENS)

/* One layer, built in full so that a test can tamper with it before it is stored. */
static struct kvp_geometry geometry;
static struct kvp_history history;
static struct kvp_piece layer;
static size_t token_bytes; /* of keys or of values */

static struct kvp_pager *pager;
static struct kvp_subject subject;
static struct kvp_verdicts verdicts;
static struct kvp_verifier verifier;
static char complaint[256];

static void keep_complaint(void *context, const char *message)
{
	snprintf(context, sizeof(complaint), "%s", message);
}

static char *at(const struct kvp_tensor *tensor, uint32_t position)
{
	return (char *)tensor->data + position * token_bytes;
}

/* Overwrites the tokens from @to on with those that @source has from @from on. */
static void generate(const struct kvp_history *source, uint32_t from, uint32_t nr_tokens,
		     uint32_t to)
{
	struct kvp_span span = { source, 0, from, nr_tokens, 0, KV_HEADS };
	struct kvp_piece piece = { .keys.data = at(&layer.keys, to),
				   .values.data = at(&layer.values, to) };

	kvp_synth_fill(&geometry, &span, &piece);
}

static void prepare(enum kvp_dtype dtype)
{
	geometry = (struct kvp_geometry){ .dtype = dtype,
					  .nr_layers = 1,
					  .nr_q_heads = Q_HEADS,
					  .nr_kv_heads = KV_HEADS,
					  .key_dim = DIM,
					  .value_dim = DIM };
	token_bytes = kvp_geometry_token_bytes(&geometry) / 2;
	layer.keys.data = malloc(NR_TOKENS * token_bytes);
	layer.values.data = malloc(NR_TOKENS * token_bytes);
	ck_assert(layer.keys.data && layer.values.data);
	kvp_history_branch(&history, 0, 1);
	history.nr_tokens = NR_TOKENS;
	generate(&history, 0, NR_TOKENS, 0);
	verdicts = (struct kvp_verdicts){ .complain = keep_complaint, .context = complaint };
	ck_assert_int_eq(kvp_verifier_init(&verifier, &geometry, &verdicts, 1), 0);
}

static void store(void)
{
	struct kvp_config config = KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = 64 * MIB);
	static int32_t ids[NR_TOKENS];
	struct kvp_model *model;

	for (uint32_t i = 0; i < NR_TOKENS; i++)
		ids[i] = kvp_synth_token_id(&history, i);
	subject = (struct kvp_subject){ .id = 7, .history = &history };
	ck_assert_int_eq(kvp_pager_open(&config, &pager), 0);
	ck_assert_int_eq(kvp_geometry_create_model(&geometry, pager, &model), 0);
	ck_assert_int_eq(kvp_seq_create(model, NULL, &subject.seq), 0);
	ck_assert_int_eq(kvp_step_begin(subject.seq, NR_TOKENS, ids), 0);
	ck_assert_int_eq(kvp_seq_append(subject.seq, 0, NR_TOKENS, &layer.keys, &layer.values), 0);
	ck_assert_int_eq(kvp_step_commit(subject.seq), 0);
}

static void release(void)
{
	kvp_pager_close(pager);
	kvp_verifier_destroy(&verifier);
	kvp_piece_destroy(&layer);
}

static void audit(void)
{
	ck_assert_int_eq(kvp_verify_layer(&verifier, &subject, 0, KVP_AUDIT_FULL), 0);
	ck_assert_int_eq(kvp_verify_tokens(&verifier, &subject), 0);
	ck_assert_uint_eq(kvp_verdicts_made(&verdicts), 3);
}

static void store_and_expect(bool probe_fails, bool read_fails)
{
	store();
	audit();
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_PROBE], probe_fails);
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_READ], read_fails);
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_TOKENS], 0);
}

START_TEST(test_intact_sequence_passes_with_room_to_spare)
{
	prepare(_i);
	store_and_expect(false, false);
	ck_assert_double_gt(verdicts.worst_error, 0);
	ck_assert_double_lt(verdicts.worst_error, 0.5);
}
END_TEST

START_TEST(test_one_wrong_value_is_caught)
{
	prepare(_i);
	memcpy(at(&layer.values, COLD) + token_bytes / 2, at(&layer.values, 9), token_bytes / 2);
	store_and_expect(true, true);
	assert_contains(complaint, "sequence 7, layer 0, KV head 1: the value at position 3200");
}
END_TEST

START_TEST(test_one_wrong_key_is_caught)
{
	prepare(_i);
	memcpy(at(&layer.keys, COLD), at(&layer.keys, 9), token_bytes / 2);
	store_and_expect(true, true);
	assert_contains(complaint, "KV head 0: the key at position 3200");
}
END_TEST

START_TEST(test_page_of_another_sequence_is_caught)
{
	struct kvp_history other = { 0 };

	prepare(KVP_F16);
	kvp_history_branch(&other, 0, 2);
	generate(&other, COLD, PAGE_TOKENS, COLD);
	store_and_expect(true, true);
}
END_TEST

START_TEST(test_token_from_before_a_truncation_is_caught)
{
	struct kvp_history before;

	prepare(KVP_F16);
	before = history;
	kvp_history_branch(&history, COLD + 5, 2);
	history.nr_tokens = NR_TOKENS;
	/* The first five tokens here are common to both; only the sixth is stale. */
	generate(&history, 0, NR_TOKENS, 0);
	generate(&before, COLD, 6, COLD);
	store_and_expect(true, true);
	assert_contains(complaint, "position 3205");
}
END_TEST

START_TEST(test_swapped_pages_are_caught_by_reading_back)
{
	prepare(KVP_F16);
	generate(&history, 2 * COLD, PAGE_TOKENS, COLD);
	generate(&history, COLD, PAGE_TOKENS, 2 * COLD);
	store_and_expect(false, true);
}
END_TEST

START_TEST(test_one_flipped_bit_is_caught_by_reading_back)
{
	prepare(KVP_F32);
	*at(&layer.values, NR_TOKENS - 1) ^= 1;
	store_and_expect(false, true);
}
END_TEST

START_TEST(test_stored_nan_is_caught)
{
	prepare(KVP_F32);
	((float *)layer.values.data)[COLD * KV_HEADS * DIM] = NAN;
	store_and_expect(true, true);
}
END_TEST

START_TEST(test_wrong_token_id_or_length_is_caught)
{
	prepare(KVP_F16);
	store();
	kvp_history_branch(&history, NR_TOKENS - 1, 2);
	ck_assert_int_eq(kvp_verify_tokens(&verifier, &subject), 0);
	assert_contains(complaint, "16384 tokens, not 16383");
	history.nr_tokens++;
	ck_assert_int_eq(kvp_verify_tokens(&verifier, &subject), 0);
	assert_contains(complaint, "position 16383: the token id");
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_TOKENS], 2);
}
END_TEST

static float output[Q_HEADS][DIM], log_sum_exp[Q_HEADS];
static float token_mass[KV_HEADS][NR_TOKENS];

static struct kvp_answer attend(double skew)
{
	struct kvp_attend_call call = { .size = sizeof(call) };
	float queries[Q_HEADS * DIM];
	struct kvp_attend_item item = {
		.size = sizeof(item),
		.nr_queries = 1,
		.seq = subject.seq,
		.queries = { .data = queries, .dtype = KVP_F32 },
		.output = { .data = output, .dtype = KVP_F32 },
		.log_sum_exp = log_sum_exp,
		.token_mass = &token_mass[0][0],
	};

	kvp_synth_queries(&geometry, &history, 0, NR_TOKENS - 1, skew, queries);
	ck_assert_int_eq(kvp_attend(&call, &item, 1), 0);
	return (struct kvp_answer){ 0, skew, &output[0][0], log_sum_exp };
}

START_TEST(test_step_with_a_slightly_wrong_or_nan_answer_is_caught)
{
	const float flaw = _i % 2 ? NAN : 1e-3f;
	struct kvp_answer answer;

	prepare(KVP_BF16);
	store();
	answer = attend(1);
	ck_assert_int_eq(kvp_verify_step(&verifier, &subject, &answer), 0);
	ck_assert_uint_eq(kvp_verdicts_failed(&verdicts), 0);

	/* Whichever KV head is picked, its last query head is flawed. */
	for (int head = 1; head < Q_HEADS; head += 2)
		*(_i / 2 ? &log_sum_exp[head] : &output[head][DIM - 1]) += flaw;
	ck_assert_int_eq(kvp_verify_step(&verifier, &subject, &answer), 0);
	ck_assert_uint_eq(verdicts.made[KVP_CHECK_STEP], 2);
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_STEP], 1);
}
END_TEST

static int heavier_first(const void *a, const void *b)
{
	return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static double share(const float *mass, size_t nr_tokens)
{
	double sum = 0;

	for (size_t i = 0; i < nr_tokens; i++)
		sum += mass[i];
	return sum * KV_HEADS / Q_HEADS;
}

START_TEST(test_attention_goes_to_sinks_and_heavy_hitters)
{
	const size_t nr_heavy = NR_TOKENS / KVP_SYNTH_HEAVY_ONE_IN;

	prepare(KVP_F16);
	store();
	for (int skew = 0; skew <= 1; skew++) {
		attend(skew);
		for (int head = 0; head < KV_HEADS; head++) {
			float *rest = token_mass[head] + KVP_SYNTH_SINKS;
			double sinks = share(token_mass[head], KVP_SYNTH_SINKS), heavy;

			qsort(rest, NR_TOKENS - KVP_SYNTH_SINKS, sizeof(*rest), heavier_first);
			heavy = share(rest, nr_heavy);
			if (skew)
				ck_assert_msg(sinks > 0.15 && heavy > 0.3 && sinks + heavy > 0.7,
					      "sinks %g, heavy hitters %g", sinks, heavy);
			else
				ck_assert_msg(sinks < 0.002 && heavy < 0.12,
					      "sinks %g, top tokens %g", sinks, heavy);
		}
	}
}
END_TEST

START_TEST(test_run_that_verified_nothing_has_failed)
{
	static struct kvp_load_run run;

	prepare(KVP_F16);
	ck_assert_pstr_eq(kvp_report_failure(&run), "nothing was verified");
	run.verdicts.made[KVP_CHECK_PROBE] = 1;
	ck_assert_ptr_null(kvp_report_failure(&run));
}
END_TEST

TCase *kvp_verify_case(void)
{
	TCase *tcase = tcase_create("verify");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_intact_sequence_passes_with_room_to_spare, KVP_F32,
			    KVP_BF16 + 1);
	tcase_add_loop_test(tcase, test_one_wrong_value_is_caught, KVP_F32, KVP_BF16 + 1);
	tcase_add_loop_test(tcase, test_one_wrong_key_is_caught, KVP_F32, KVP_BF16 + 1);
	tcase_add_test(tcase, test_page_of_another_sequence_is_caught);
	tcase_add_test(tcase, test_token_from_before_a_truncation_is_caught);
	tcase_add_test(tcase, test_swapped_pages_are_caught_by_reading_back);
	tcase_add_test(tcase, test_one_flipped_bit_is_caught_by_reading_back);
	tcase_add_test(tcase, test_stored_nan_is_caught);
	tcase_add_test(tcase, test_wrong_token_id_or_length_is_caught);
	tcase_add_loop_test(tcase, test_step_with_a_slightly_wrong_or_nan_answer_is_caught, 0, 4);
	tcase_add_test(tcase, test_attention_goes_to_sinks_and_heavy_hitters);
	tcase_add_test(tcase, test_run_that_verified_nothing_has_failed);
	return tcase;
}
