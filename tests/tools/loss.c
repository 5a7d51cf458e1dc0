/* loss.c - the load's checks notice a lossy policy that loses more than it may, and only that. */
#include "tools/load/verify.h"

#include <math.h>

#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"

#define NR_TOKENS 500
/* An index into the kept tokens, away from the sinks and the newest. */
#define MIDDLE 50

static struct kvp_geometry geometry;
static struct kvp_history history;
static struct kvp_witness witness;
static struct kvp_pager *pager;
static struct kvp_subject subject;
static struct kvp_verdicts verdicts;
static struct kvp_verifier verifier;
static struct kvp_kept *const kept = &verifier.kept;

static void require_no_flaw(void)
{
	struct kvp_flaw flaw;

	require_msg(!kvp_loss_find_flaw(kept, &history, &subject.promise, &flaw), "the %s at %u %s",
		    flaw.what, flaw.position, flaw.how);
}

/* Leaves an intact head in @kept. */
static void store(enum kvp_dtype dtype, const char *policy)
{
	struct kvp_config config = KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = 16 * MIB);
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = policy);
	struct kvp_span part, rest = { &history, .nr_tokens = NR_TOKENS, .nr_heads = 2 };
	struct kvp_piece *piece = &verifier.expected;
	struct kvp_model *model;

	geometry = *kvp_geometry_find("tiny");
	geometry.dtype = dtype;
	geometry.nr_layers = 1;
	geometry.value_dim = geometry.key_dim;
	kvp_history_branch(&history, 0, 1);
	history.nr_tokens = NR_TOKENS;
	subject = (struct kvp_subject){ .history = &history, .witness = &witness };
	require_ok(kvp_promise_read(&subject.promise, policy, false));
	require_ok(kvp_verifier_init(&verifier, &geometry, &verdicts, 1));
	require_ok(kvp_pager_open(&config, &pager));
	require_ok(kvp_geometry_create_model(&geometry, pager, &model));
	require_ok(kvp_seq_create(model, &options, &subject.seq));
	require_ok(kvp_step_begin(subject.seq, NR_TOKENS, NULL));
	while (kvp_span_next(&rest, piece, &part)) {
		kvp_synth_fill(&geometry, &part, piece);
		require_ok(kvp_seq_append(subject.seq, 0, part.nr_tokens, &piece->keys,
					  &piece->values));
	}
	require_ok(kvp_step_commit(subject.seq));
	require_ok(kvp_kept_read(kept, subject.seq, 0, 0));
	require_no_flaw();
}

static void release(void)
{
	kvp_pager_close(pager);
	kvp_verifier_destroy(&verifier);
}

static void require_flaw(const char *what, const char *how)
{
	struct kvp_flaw flaw;

	ck_assert(kvp_loss_find_flaw(kept, &history, &subject.promise, &flaw));
	ck_assert_str_eq(flaw.what, what);
	assert_contains(flaw.how, how);
}

START_TEST(test_least_change_to_an_unquantized_token_is_caught)
{
	store(_i, "streaming:ratio=3,positions=original");
	*kvp_kept_value(kept, MIDDLE) = nextafterf(*kvp_kept_value(kept, MIDDLE), 9);
	require_flaw("value", "reads back changed");
}
END_TEST

START_TEST(test_other_token_in_a_quantized_page_is_caught)
{
	static const char *const policies[] = { "keep:quant=int8", "keep:quant=int4", "kivi" };

	store(KVP_F16, policies[_i]);
	memcpy(kvp_kept_value(kept, MIDDLE), kvp_kept_value(kept, MIDDLE + 1),
	       geometry.value_dim * sizeof(float));
	require_flaw("value", "further off");
	*kvp_kept_key(kept, MIDDLE) = NAN;
	require_flaw("key", "further off");
}
END_TEST

START_TEST(test_coarser_codes_than_declared_are_caught)
{
	store(KVP_F16, "keep:quant=int4");
	kept->tokens[MIDDLE].key_bits = 8;
	require_flaw("key", "further off");
}
END_TEST

START_TEST(test_wrong_list_of_positions_is_caught)
{
	store(KVP_F16, "keep:quant=int8");
	kept->nr_tokens--;
	require_flaw("token", "missing");
	kept->nr_tokens++;
	history.nr_tokens--;
	require_flaw("token", "past the sequence's end");
	kept->tokens[MIDDLE].position--;
	require_flaw("token", "twice");
}
END_TEST

START_TEST(test_wrong_shift_is_caught)
{
	store(KVP_F16, "streaming:budget=100");
	ck_assert_uint_eq(kept->tokens[0].shift, NR_TOKENS - 100);
	history.nr_tokens++;
	require_flaw("key", "not shifted to its rank");
	kept->tokens[0].shift++;
	require_flaw("key", "reads back changed");
}
END_TEST

static void require_policy_failures(uint64_t count)
{
	require_ok(kvp_verify_policy(&verifier, &subject));
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_POLICY], count);
}

START_TEST(test_revived_token_is_caught_unless_it_is_a_new_one)
{
	store(KVP_F16, "streaming:budget=100");
	require_policy_failures(0);
	/* The witness is shown a head without its newest token, which the real one still has. */
	kept->nr_tokens--;
	ck_assert(!kvp_witness_find_revival(&witness, kept, NR_TOKENS, &(struct kvp_flaw){ 0 }));
	require_policy_failures(1);
	kvp_witness_truncate(&witness, NR_TOKENS - 1);
	require_policy_failures(1);
}
END_TEST

START_TEST(test_broken_bound_is_caught)
{
	store(KVP_F16, "streaming:budget=300");
	require_policy_failures(0);
	require_ok(kvp_promise_read(&subject.promise, "streaming:sinks=2,budget=299", false));
	require_policy_failures(1);
	require_ok(kvp_promise_read(&subject.promise, "streaming:ratio=1.2", false));
	require_policy_failures(1);
	require_ok(kvp_promise_read(&subject.promise, "streaming:ratio=2", false));
	require_policy_failures(2);
}
END_TEST

START_TEST(test_a_policy_promises_the_same_however_it_is_spelled)
{
	struct kvp_promise promise;

	require_ok(kvp_promise_read(&promise, "Streaming: Sinks = 2, BUDGET =2048", false));
	ck_assert_uint_eq(promise.budget, 2048);
	ck_assert_uint_eq(promise.nr_protected, 2);
	require_ok(kvp_promise_read(&promise, "auto: ratio= 4 ,Tolerance=0, quant=BF16", true));
	ck_assert(promise.ratio == 4 && promise.is_exact && promise.narrows);
	require_ok(kvp_promise_read(&promise, " Quest : budget=64, dense=1", false));
	ck_assert(promise.recalls && promise.read_budget == 64 && promise.nr_dense_layers == 1);
}
END_TEST

START_TEST(test_answer_that_is_not_over_the_kept_set_is_caught)
{
	struct kvp_answer answer = { 0 };

	store(KVP_F16, "streaming:budget=300,quant=int4");
	require_ok(kvp_verify_layer(&verifier, &subject, 0, KVP_AUDIT_FULL));
	/* The flat probe's answer is still there. */
	answer.output = verifier.output;
	answer.log_sum_exp = verifier.log_sum_exp;
	require_ok(kvp_verify_step(&verifier, &subject, &answer));
	ck_assert_uint_eq(kvp_verdicts_made(&verdicts), 4);
	ck_assert_uint_eq(kvp_verdicts_failed(&verdicts), 0);

	/* As if one more token of average weight had been attended to. */
	for (uint32_t head = 0; head < geometry.nr_q_heads; head++)
		verifier.log_sum_exp[head] += 1.0f / 300;
	require_ok(kvp_verify_step(&verifier, &subject, &answer));
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_STEP], 1);
}
END_TEST

START_TEST(test_archive_that_loses_anything_is_caught)
{
	store(KVP_F16, "quest:budget=64,dense=0");
	ck_assert(kept->tokens[MIDDLE].flags & KVP_KEPT_ARCHIVED);
	kept->nr_tokens--;
	require_flaw("token", "missing");
	kept->tokens[MIDDLE].value_bits = 8;
	require_flaw("token", "lost bits in the archive");
	kept->tokens[MIDDLE].flags = KVP_KEPT_SKIPPED;
	require_flaw("token", "hot, yet skipped");
	subject.promise.recalls = false;
	require_flaw("token", "has no archive");
}
END_TEST

START_TEST(test_skipping_other_than_promised_is_caught)
{
	static const char *const policies[] = { "quest:budget=128,dense=0",
						"quest:budget=32,dense=0", "quest:budget=128",
						"auto:tolerance=0" };

	store(KVP_F16, policies[0]);
	require_ok(kvp_promise_read(&subject.promise, policies[_i], true));
	require_ok(kvp_verify_layer(&verifier, &subject, 0, KVP_AUDIT_FULL));
	ck_assert_uint_eq(verdicts.made[KVP_CHECK_PROBE], 2);
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_PROBE], 0);
	ck_assert_uint_eq(verdicts.failed[KVP_CHECK_READ], _i > 0);
}
END_TEST

TCase *kvp_loss_case(void)
{
	TCase *tcase = tcase_create("loss");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_least_change_to_an_unquantized_token_is_caught, KVP_F32,
			    KVP_BF16 + 1);
	tcase_add_loop_test(tcase, test_other_token_in_a_quantized_page_is_caught, 0, 3);
	tcase_add_test(tcase, test_coarser_codes_than_declared_are_caught);
	tcase_add_test(tcase, test_wrong_list_of_positions_is_caught);
	tcase_add_test(tcase, test_wrong_shift_is_caught);
	tcase_add_test(tcase, test_revived_token_is_caught_unless_it_is_a_new_one);
	tcase_add_test(tcase, test_broken_bound_is_caught);
	tcase_add_test(tcase, test_a_policy_promises_the_same_however_it_is_spelled);
	tcase_add_test(tcase, test_answer_that_is_not_over_the_kept_set_is_caught);
	tcase_add_test(tcase, test_archive_that_loses_anything_is_caught);
	tcase_add_loop_test(tcase, test_skipping_other_than_promised_is_caught, 0, 4);
	return tcase;
}
