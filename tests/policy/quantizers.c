/* quantizers.c - which tokens get how many bits, and how far off that leaves them. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define SEGMENT 160
/* Steps and minima are f16, which moves a decoded element by a few of its last places. */
#define METADATA_ERROR 3e-3

struct range {
	double low, high;
};

static const struct range no_range = { INFINITY, -INFINITY };

static void range_add(struct range *range, double value)
{
	*range = (struct range){ fmin(range->low, value), fmax(range->high, value) };
}

static void require_within_half_step(double got, double written, struct range range, uint8_t bits,
				     double scale)
{
	double bound = scale * (range.high - range.low) / ((1 << bits) - 1) / 2;

	require_msg(fabs(got - written) <= bound + METADATA_ERROR * fmax(1, fabs(written)),
		    "%g reads back as %g at %u bits, more than %g away", written, got, bits, bound);
}

/* These tests evict nothing, and look at KV head 0. */
static float *key_at(uint32_t position)
{
	return stage.script->layers[0][position].keys[0];
}

static float *value_at(uint32_t position)
{
	return stage.script->layers[0][position].values[0];
}

/* Keys of @bits among [@first, @end) are coded over their own range in each channel. */
static void require_keys_by_channel(const struct head *head, uint32_t first, uint32_t end,
				    uint8_t bits)
{
	for (uint32_t c = 0; c < DIM; c++) {
		struct range range = no_range;

		for (uint32_t at = first; at < end; at++)
			if (head->tokens[at].key_bits == bits)
				range_add(&range, key_at(at)[c]);
		for (uint32_t at = first; at < end; at++)
			if (head->tokens[at].key_bits == bits)
				require_within_half_step(head->keys[at][c], key_at(at)[c], range,
							 bits, 1);
	}
}

/* The value is coded over its own range, once its channels are divided by @scales. */
static void require_value_by_token(const struct head *head, uint32_t at, const double *scales)
{
	struct range range = no_range;

	for (uint32_t c = 0; c < DIM; c++)
		range_add(&range, value_at(at)[c] / (scales ? scales[c] : 1));
	for (uint32_t c = 0; c < DIM; c++)
		require_within_half_step(head->values[at][c], value_at(at)[c], range,
					 head->tokens[at].value_bits, scales ? scales[c] : 1);
}

/* Queries ignore this key channel, so that it can be huge without deciding all attention. */
static void mute(uint32_t channel)
{
	for (uint32_t at = 0; at < stage.script->nr_tokens; at++)
		for (uint32_t head = 0; head < GROUP; head++)
			stage.script->layers[0][at].queries[head][channel] = 0;
}

static struct head prefill_and_read(const char *policy)
{
	struct player player = stage_player("%s", policy);

	player_step(&player, stage.script->nr_tokens);
	return player_read(&player, 0, 0);
}

START_TEST(test_kivi_is_within_half_a_step_by_key_channel_and_by_value_token)
{
	const uint8_t bits = _i ? 4 : 2;
	struct head head;

	stage_open(1, 256);
	head = prefill_and_read(_i ? "kivi:quant=int4" : "kivi");
	for (uint32_t at = 0; at < 256; at++) {
		require(head.tokens[at].key_bits == bits);
		require(head.tokens[at].value_bits == (at < 128 ? bits : 16));
		if (at % PAGE_TOKENS == 0)
			require_keys_by_channel(&head, at, at + PAGE_TOKENS, bits);
		if (at < 128)
			require_value_by_token(&head, at, NULL);
	}
	head_free(&head);
}
END_TEST

START_TEST(test_kivi_outlier_channel_leaves_the_other_channels_unchanged)
{
	const uint32_t outlier = 5;
	struct head plain, loud;

	stage_open(1, 256);
	mute(outlier);
	plain = prefill_and_read("kivi");
	for (uint32_t at = 0; at < 256; at++)
		key_at(at)[outlier] *= 64;
	loud = prefill_and_read("kivi");
	for (uint32_t at = 0; at < 256; at++) {
		require(loud.tokens[at].key_bits == 2);
		loud.keys[at][outlier] = plain.keys[at][outlier];
		require(row_distance(loud.keys[at], plain.keys[at]) == 0);
	}
	head_free(&plain);
	head_free(&loud);
}
END_TEST

START_TEST(test_kivi_codes_keys_in_batches_and_values_behind_a_sliding_tail)
{
	const uint32_t residual = 64;
	struct player player;

	stage_open(1, 200);
	player = stage_player("kivi:residual=%u", residual);
	for (uint32_t n = 1; n <= 200; n++) {
		uint32_t keys_end = n - n % residual;
		uint32_t values_end = kvp_excess(n, residual) / PAGE_TOKENS * PAGE_TOKENS;
		struct head head;

		player_step(&player, 1);
		head = player_read(&player, 0, 0);
		for (uint32_t at = 0; at < n; at++)
			require_msg(head.tokens[at].key_bits == (at < keys_end ? 2 : 16) &&
					    head.tokens[at].value_bits ==
						    (at < values_end ? 2 : 16),
				    "position %u of %u has %u and %u bits", at, n,
				    head.tokens[at].key_bits, head.tokens[at].value_bits);
		/* Coding the values later must not code the keys again. */
		if (n == 200)
			require_keys_by_channel(&head, 0, PAGE_TOKENS, 2);
		head_free(&head);
	}
}
END_TEST

/* The 60% of [@first, @end) with the highest @saliency have 4 bits, and the rest 2. */
static void require_split(const struct head *head, const double *saliency, uint32_t first,
			  uint32_t end)
{
	struct kept all = kept_all(end), salient = all;
	uint32_t nr_bits = 0;

	for (uint32_t at = first; at < end; at++) {
		require(head->tokens[at].key_bits == head->tokens[at].value_bits);
		require(head->tokens[at].key_bits == 4 || head->tokens[at].key_bits == 2);
		salient.has[at] = head->tokens[at].key_bits == 4;
		nr_bits += head->tokens[at].key_bits;
	}
	ck_assert_double_eq_tol((double)nr_bits / (end - first), 3.2, 1e-9);
	require_best_kept(&all, &salient, saliency, first, end);
}

START_TEST(test_zipcache_gives_more_bits_to_the_salient)
{
	double saliency[SEGMENT] = { 0 };
	struct player player;
	struct head head;

	stage_open(1, SEGMENT);
	player = stage_player("zipcache:probes=1");
	player_step(&player, SEGMENT);
	dense_add_columns(stage.script, 0, 0, 0, SEGMENT, saliency);
	for (uint32_t at = 0; at < SEGMENT; at++)
		saliency[at] /= SEGMENT - at;
	require_scores(&player, 0, 0, saliency, SEGMENT);
	head = player_read(&player, 0, 0);
	require_split(&head, saliency, 0, SEGMENT);
	head_free(&head);
}
END_TEST

START_TEST(test_zipcache_errors_are_within_half_a_scaled_step)
{
	struct head head;

	stage_open(1, 2 * SEGMENT);
	for (uint32_t at = 0; at < 2 * SEGMENT; at++)
		value_at(at)[3] *= 16;
	head = prefill_and_read("zipcache");
	for (uint8_t bits = 2; bits <= 4; bits += 2) {
		double scales[DIM] = { 0 };
		uint32_t count = 0;

		require_keys_by_channel(&head, 0, head.nr_tokens, bits);
		for (uint32_t at = 0; at < head.nr_tokens; at++)
			for (uint32_t c = 0; c < DIM && head.tokens[at].value_bits == bits; c++)
				scales[c] = fmax(scales[c], sqrt(fabs((double)value_at(at)[c])));
		for (uint32_t at = 0; at < head.nr_tokens; at++) {
			if (head.tokens[at].value_bits != bits)
				continue;
			require_value_by_token(&head, at, scales);
			count++;
		}
		ck_assert_uint_eq(count, 2 * SEGMENT * (bits == 4 ? 6 : 4) / 10);
	}
	head_free(&head);
}
END_TEST

START_TEST(test_zipcache_codes_each_later_segment_once_by_its_last_query)
{
	struct kept all = kept_all(2 * SEGMENT);
	struct head before, after;
	struct player player;

	stage_open(1, 2 * SEGMENT);
	player = stage_player("zipcache");
	player_step(&player, SEGMENT);
	player_decode(&player, SEGMENT - 1);
	before = player_read(&player, 0, 0);
	ck_assert_uint_eq(before.tokens[SEGMENT].key_bits, 16);
	player_step(&player, 1);
	after = player_read(&player, 0, 0);
	ck_assert_mem_eq(after.keys, before.keys, SEGMENT * sizeof(*after.keys));
	ck_assert_mem_eq(after.values, before.values, SEGMENT * sizeof(*after.values));

	require_split(&after, dense_attend(stage.script, 0, 0, 2 * SEGMENT - 1, &all)->mean,
		      SEGMENT, 2 * SEGMENT);
	head_free(&before);
	head_free(&after);
}
END_TEST

START_TEST(test_zipcache_takes_the_salient_share_and_the_segment_as_given)
{
	const uint32_t segment = 64, length = 2 * segment;
	uint32_t nr_salient = 0;
	struct player player;
	struct head head;

	stage_open(1, length);
	player = stage_player("zipcache:salient=0.25,segment=%u", segment);
	player_step(&player, segment);
	player_decode(&player, segment);
	head = player_read(&player, 0, 0);
	for (uint32_t at = 0; at < length; at++) {
		require(head.tokens[at].key_bits <= 4);
		nr_salient += head.tokens[at].key_bits == 4;
	}
	ck_assert_uint_eq(nr_salient, length / 4);
	head_free(&head);
}
END_TEST

START_TEST(test_quant_spares_the_sinks_and_the_newest)
{
	static const struct {
		const char *policy;
		uint32_t sinks, residual;
	} cases[] = { { "keep:quant=int4", 4, 28 },
		      { "h2o:quant=int4,sinks=9,residual=50", 9, 50 } };
	struct rig_model model = stage_model(1);
	struct player player;

	model.dtype = _i ? KVP_F32 : KVP_BF16;
	stage_open_with(model, 200);
	player = stage_player("%s", cases[_i].policy);
	for (player_step(&player, 130); player.nr_tokens < 200; player_step(&player, 1)) {
		struct head head;

		/* A device may be a step behind. */
		if (stage.rig->guest_ops)
			require_ok(kvp_seq_compress(player.seq));
		head = player_read(&player, 0, 0);
		for (uint32_t at = 0; at < head.nr_tokens; at++) {
			uint32_t age = head.nr_tokens - at;

			/* In between, tokens wait for a page's worth to gather. */
			if (at < cases[_i].sinks || age <= cases[_i].residual)
				require(head.tokens[at].key_bits == 16);
			else if (age >= cases[_i].residual + PAGE_TOKENS)
				require(head.tokens[at].key_bits == 4);
		}
		head_free(&head);
	}
	require_faithful(&player);
}
END_TEST

START_TEST(test_page_whose_error_is_too_large_stays_more_precise)
{
	static const struct {
		const char *policy;
		uint8_t bits;
	} cases[] = { { "keep:quant=int2", 2 },
		      { "keep:quant=int2,max_error=0.2", 4 },
		      { "keep:quant=int2,max_error=0.03", 8 },
		      { "keep:quant=int2,max_error=0.0001", 16 } };
	struct head head;

	stage_open(1, 4 + 4 * PAGE_TOKENS + 28);
	head = prefill_and_read(cases[_i].policy);
	for (uint32_t at = 4; at < 4 + 4 * PAGE_TOKENS; at++)
		require(head.tokens[at].key_bits == cases[_i].bits);
	ck_assert_uint_eq(rig_stats(stage.rig).pages_promoted, _i ? 4 * KV_HEADS : 0);
	head_free(&head);
}
END_TEST

/* Two huge keys stretch their page's range in that channel, at the other tokens' cost. */
START_TEST(test_only_the_page_with_the_outlier_is_promoted)
{
	struct head head;

	stage_open(1, 256);
	key_at(40)[7] = 4096;
	key_at(41)[7] = -4096;
	mute(7);
	head = prefill_and_read("kivi:residual=0");
	for (uint32_t at = 0; at < 256; at++)
		require((head.tokens[at].key_bits > 2) == (at / PAGE_TOKENS == 1));
	head_free(&head);
}
END_TEST

void add_quantizer_tests(TCase *tcase)
{
	tcase_add_loop_test(
		tcase, test_kivi_is_within_half_a_step_by_key_channel_and_by_value_token, 0, 2);
	tcase_add_test(tcase, test_kivi_outlier_channel_leaves_the_other_channels_unchanged);
	tcase_add_test(tcase, test_kivi_codes_keys_in_batches_and_values_behind_a_sliding_tail);
	tcase_add_test(tcase, test_zipcache_gives_more_bits_to_the_salient);
	tcase_add_test(tcase, test_zipcache_errors_are_within_half_a_scaled_step);
	tcase_add_test(tcase, test_zipcache_codes_each_later_segment_once_by_its_last_query);
	tcase_add_test(tcase, test_zipcache_takes_the_salient_share_and_the_segment_as_given);
	tcase_add_loop_test(tcase, test_quant_spares_the_sinks_and_the_newest, 0, 2);
	tcase_add_loop_test(tcase, test_page_whose_error_is_too_large_stays_more_precise, 0, 4);
	tcase_add_test(tcase, test_only_the_page_with_the_outlier_is_promoted);
	stage_add_cuda(test_kivi_is_within_half_a_step_by_key_channel_and_by_value_token, 0, 1);
	stage_add_cuda(test_zipcache_errors_are_within_half_a_scaled_step, 0, 1);
	stage_add_cuda(test_only_the_page_with_the_outlier_is_promoted, 0, 1);
}
