/* needle_checks.c - verify a seeker's sequence, in time and memory that suit a million tokens. */
#include "tools/load/needle_checks.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "kernels/page.h"

/* Rounding grows with the logits, which are so much larger here than in the ordinary load. */
#define LOGIT_SCALE 4
/* Against the oracle, which works in single precision and drops negligible tokens. */
#define ORACLE_TOLERANCE 2e-3

int kvp_needle_checker_init(struct kvp_needle_checker *checker, const struct kvp_seeker *seeker,
			    struct kvp_verdicts *verdicts)
{
	const struct kvp_geometry *geometry = &seeker->config->geometry;

	*checker = (struct kvp_needle_checker){
		.seeker = seeker,
		.verdicts = verdicts,
		.kept.geometry = geometry,
		.queries = calloc(geometry->nr_q_heads, geometry->key_dim * sizeof(float)),
	};
	if (!checker->queries || kvp_reference_init(&checker->reference, geometry) ||
	    kvp_piece_init(&checker->got, geometry))
		return kvp_fail(-ENOMEM, "out of memory");
	return 0;
}

void kvp_needle_checker_destroy(struct kvp_needle_checker *checker)
{
	kvp_piece_destroy(&checker->got);
	kvp_kept_destroy(&checker->kept);
	kvp_reference_destroy(&checker->reference);
	free(checker->queries);
}

__attribute__((format(printf, 3, 4))) static void
mismatch(struct kvp_needle_checker *checker, enum kvp_check check, const char *format, ...)
{
	char message[256] = "mismatch in ";
	size_t len = strlen(message);
	va_list args;

	va_start(args, format);
	vsnprintf(message + len, sizeof(message) - len, format, args);
	va_end(args);
	kvp_verdicts_fail(checker->verdicts, check, message);
}

static bool is_known_from_seed(const struct kvp_kept_token *token)
{
	return !kvp_bits_are_quantized(token->key_bits) &&
	       !kvp_bits_are_quantized(token->value_bits) && !token->shift;
}

/*
 * Quantized keys are left to the ordinary load, whose bounds suit its own keys alone. How far
 * off a latent token may be, only the file of projections says.
 */
static bool find_wrong_row(const struct kvp_haystack *haystack, const struct kvp_kept *kept,
			   struct kvp_flaw *flaw)
{
	const struct kvp_geometry *geometry = kept->geometry;
	struct kvp_row row;

	for (uint32_t i = 0; i < kept->nr_tokens; i++) {
		const struct kvp_kept_token *token = &kept->tokens[i];
		struct kvp_place place = { kept->layer, kept->head, token->position };

		if (token->flags & KVP_KEPT_LATENT)
			continue;
		*flaw = (struct kvp_flaw){ "value", token->position, "reads back changed" };
		kvp_haystack_value(haystack, place, &row);
		if (!(token->flags & KVP_KEPT_MEAN) && !kvp_loss_is_faithful_value(kept, i, row.at))
			return true;
		if (kvp_bits_are_quantized(token->key_bits) || token->shift)
			continue;
		flaw->what = "key";
		kvp_haystack_key(haystack, place, &row);
		if (memcmp(row.at, kvp_kept_key(kept, i), geometry->key_dim * sizeof(float)) != 0)
			return true;
	}
	return false;
}

static void judge_listing(struct kvp_needle_checker *checker, bool has_rows)
{
	const struct kvp_seeker *seeker = checker->seeker;
	const struct kvp_promise *promise = &seeker->config->promise;
	const struct kvp_kept *kept = &checker->kept;
	struct kvp_flaw flaw;

	if (kvp_loss_find_wrong_listing(kept, seeker->nr_tokens + 1, promise, &flaw) ||
	    kvp_loss_find_wrong_skip(kept, promise, &flaw) ||
	    (has_rows && find_wrong_row(&seeker->needles->haystack, kept, &flaw)))
		mismatch(checker, KVP_CHECK_READ, "layer %u, KV head %u: the %s at position %u %s",
			 kept->layer, kept->head, flaw.what, flaw.position, flaw.how);
	else
		checker->verdicts->made[KVP_CHECK_READ]++;
}

/* Returns whether that was every token which the head attended to. */
static bool refer_to_seed(struct kvp_needle_checker *checker)
{
	const struct kvp_haystack *haystack = &checker->seeker->needles->haystack;
	struct kvp_kept one = checker->kept;
	struct kvp_row key, value;
	bool is_whole = true;

	one.nr_tokens = 1;
	one.keys = key.at;
	one.values = value.at;
	for (uint32_t i = 0; i < checker->kept.nr_tokens; i++, one.tokens++) {
		struct kvp_place place = { one.layer, one.head, one.tokens->position };

		is_whole &= !(one.tokens->flags & KVP_KEPT_MEAN);
		if (one.tokens->flags & KVP_KEPT_SKIPPED)
			continue;
		if (!is_known_from_seed(one.tokens)) {
			is_whole = false;
			continue;
		}
		kvp_haystack_key(haystack, place, &key);
		kvp_haystack_value(haystack, place, &value);
		kvp_reference_add_kept(&checker->reference, &one, 0);
	}
	return is_whole;
}

static void begin_reference(struct kvp_needle_checker *checker, uint32_t layer)
{
	const struct kvp_seeker *seeker = checker->seeker;
	const struct kvp_geometry *geometry = &seeker->config->geometry;
	struct kvp_row query;

	for (uint32_t head = 0; head < geometry->nr_q_heads; head++) {
		kvp_needles_query(seeker->needles,
				  (struct kvp_place){ layer, head, seeker->nr_tokens }, &query);
		memcpy(checker->queries + (size_t)head * geometry->key_dim, query.at,
		       geometry->key_dim * sizeof(float));
	}
	kvp_reference_begin(&checker->reference, checker->queries);
}

static void judge_answers(struct kvp_needle_checker *checker, bool is_whole)
{
	const struct kvp_kept *kept = &checker->kept;
	const uint32_t group = kvp_geometry_group(kept->geometry);
	const struct kvp_reference *reference = &checker->reference;

	for (uint32_t head = kept->head * group; head < (kept->head + 1) * group; head++) {
		struct kvp_row output;
		float sum = kvp_seeker_answer(checker->seeker, kept->layer, head, &output);
		double error = is_whole ? kvp_reference_error(reference, head, output.at, sum) :
					  kvp_reference_excess(reference, head, output.at, sum,
							       KVP_HAYSTACK_VALUE_BOUND);

		error /= LOGIT_SCALE;
		if (error > 1) {
			mismatch(
				checker, KVP_CHECK_STEP,
				"layer %u, query head %u: the decode step at position %u is off by "
				"%.3g times the tolerance",
				kept->layer, head, checker->seeker->nr_tokens, error);
			return;
		}
		kvp_verdicts_note_error(checker->verdicts, error);
	}
	checker->verdicts->made[KVP_CHECK_STEP]++;
}

int kvp_needle_check_step(struct kvp_needle_checker *checker, uint32_t layer, uint32_t kv_head,
			  bool reads_rows)
{
	struct kvp_kept *kept = &checker->kept;
	int err = (reads_rows ? kvp_kept_read : kvp_kept_list)(kept, checker->seeker->seq, layer,
							       kv_head);

	if (err)
		return err;
	judge_listing(checker, reads_rows);
	begin_reference(checker, layer);
	if (reads_rows)
		kvp_reference_add_kept(&checker->reference, kept, 0);
	judge_answers(checker, reads_rows || refer_to_seed(checker));
	return 0;
}

static bool row_matches(const struct kvp_tensor *got, size_t index, const struct kvp_row *row,
			size_t dim, enum kvp_dtype dtype)
{
	size_t row_bytes = dim * kvp_format_bytes((enum kvp_format)dtype);
	float stored[KVP_MAX_HEAD_DIM];

	kvp_convert(stored, (enum kvp_format)dtype, row->at, KVP_FORMAT_F32, dim);
	return !memcmp(stored, (const char *)got->data + index * row_bytes, row_bytes);
}

int kvp_needle_check_bytes(struct kvp_needle_checker *checker, uint32_t layer, uint32_t position)
{
	const struct kvp_haystack *haystack = &checker->seeker->needles->haystack;
	const struct kvp_geometry *geometry = haystack->geometry;
	const struct kvp_piece *got = &checker->got;
	uint32_t nr_tokens = kvp_min(position + 1, got->max_tokens);
	uint32_t first = position + 1 - nr_tokens;
	int err = kvp_seq_read(checker->seeker->seq, layer, first, nr_tokens, &got->keys,
			       &got->values);

	for (size_t i = 0; !err && i < (size_t)nr_tokens * geometry->nr_kv_heads; i++) {
		struct kvp_place place = { layer, i % geometry->nr_kv_heads,
					   first + i / geometry->nr_kv_heads };
		struct kvp_row key, value;

		kvp_haystack_key(haystack, place, &key);
		kvp_haystack_value(haystack, place, &value);
		if (row_matches(&got->keys, i, &key, geometry->key_dim, geometry->dtype) &&
		    row_matches(&got->values, i, &value, geometry->value_dim, geometry->dtype))
			continue;
		mismatch(checker, KVP_CHECK_READ,
			 "layer %u, KV head %u: the token at position %u reads back changed", layer,
			 place.head, place.position);
		return 0;
	}
	checker->verdicts->made[KVP_CHECK_READ] += !err;
	return err;
}

int kvp_needle_check_bounds(struct kvp_needle_checker *checker)
{
	const struct kvp_seeker *seeker = checker->seeker;
	struct kvp_promise promise = seeker->config->promise;
	struct kvp_seq_stats stats = KVP_INIT(kvp_seq_stats);
	struct kvp_stats counters = KVP_INIT(kvp_stats);
	/* On a device, a ratio lags a few steps unless it is waited for. */
	int err = seeker->config->device && promise.lossy ? kvp_seq_compress(seeker->seq) : 0;
	uint64_t max_tokens, max_bytes;

	if (!err || err == -ENOMEM)
		err = kvp_seq_stats(seeker->seq, &stats);
	if (!err)
		err = kvp_pager_stats(seeker->pager, &counters);
	if (err)
		return err;
	/* A compression that found no room leaves its bound for later. */
	if (counters.compressions_failed)
		promise = (struct kvp_promise){ 0 };
	max_tokens = kvp_promise_max_tokens(&promise, &stats);
	max_bytes = kvp_promise_max_footprint(&promise, &seeker->config->geometry, &stats);
	if (stats.nr_tokens != seeker->nr_tokens)
		mismatch(checker, KVP_CHECK_POLICY, "the length: %u tokens, not %u",
			 stats.nr_tokens, seeker->nr_tokens);
	else if (stats.kept_tokens > max_tokens)
		mismatch(checker, KVP_CHECK_POLICY,
			 "the budget: %" PRIu64 " tokens are kept where it allows %" PRIu64,
			 stats.kept_tokens, max_tokens);
	else if (stats.footprint_bytes > max_bytes)
		mismatch(checker, KVP_CHECK_POLICY,
			 "the ratio: %" PRIu64 " bytes are taken where it allows %" PRIu64,
			 stats.footprint_bytes, max_bytes);
	else
		checker->verdicts->made[KVP_CHECK_POLICY]++;
	return 0;
}

void kvp_needle_check_sample(struct kvp_needle_checker *checker, const struct kvp_sample *sample)
{
	const struct kvp_promise *promise = &checker->seeker->config->promise;
	double error = (sample->error + fabs(sample->missed_nats)) / ORACLE_TOLERANCE;
	bool must_be_exact = !promise->lossy || promise->is_exact;

	if (!isfinite(error) || (must_be_exact && error > 1)) {
		mismatch(checker, KVP_CHECK_STEP,
			 "layer %u, query head %u: the decode step at position %u is %.3g from "
			 "exact",
			 sample->place.layer, sample->place.head, sample->place.position,
			 sample->error);
	} else if (must_be_exact) {
		kvp_verdicts_note_error(checker->verdicts, error);
		checker->verdicts->made[KVP_CHECK_STEP]++;
	}
}
