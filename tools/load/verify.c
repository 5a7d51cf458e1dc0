/*
 * verify.c - compare what the pager gives with what the seed says it should.
 *
 * Each check covers another's blind spot. A decode step is the real thing, batched
 * and concurrent, but its skew hides cold tokens. A flat probe weighs them all, but
 * attention ignores their order. Reading back sees order and single bits, but does
 * not go through the kernel.
 *
 * The seed cannot say what a lossy policy has kept. There, attention is compared
 * with what reads back, and what reads back with the seed. A policy that recalls may
 * skip all of its archive for a flat query, so a second probe asks for an exact answer.
 */
#include "tools/load/verify.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"

static uint64_t total(const _Atomic uint64_t counts[KVP_NR_CHECKS])
{
	uint64_t sum = 0;

	for (int check = 0; check < KVP_NR_CHECKS; check++)
		sum += counts[check];
	return sum;
}

uint64_t kvp_verdicts_made(const struct kvp_verdicts *verdicts)
{
	return total(verdicts->made);
}

uint64_t kvp_verdicts_failed(const struct kvp_verdicts *verdicts)
{
	return total(verdicts->failed);
}

void kvp_verdicts_fail(struct kvp_verdicts *verdicts, enum kvp_check check, const char *message)
{
	verdicts->made[check]++;
	verdicts->failed[check]++;
	if (verdicts->complain)
		verdicts->complain(verdicts->context, message);
}

void kvp_verdicts_note_error(struct kvp_verdicts *verdicts, double error)
{
	double worst = verdicts->worst_error;

	while (error > worst)
		if (atomic_compare_exchange_weak(&verdicts->worst_error, &worst, error))
			break;
}

int kvp_verifier_init(struct kvp_verifier *verifier, const struct kvp_geometry *geometry,
		      struct kvp_verdicts *verdicts, uint64_t seed)
{
	*verifier = (struct kvp_verifier){
		.geometry = geometry,
		.verdicts = verdicts,
		.kept.geometry = geometry,
		.queries = calloc(geometry->nr_q_heads, geometry->key_dim * sizeof(float)),
		.output = calloc(geometry->nr_q_heads, geometry->value_dim * sizeof(float)),
		.log_sum_exp = calloc(geometry->nr_q_heads, sizeof(float)),
		.rng = seed,
	};
	if (verifier->queries && verifier->output && verifier->log_sum_exp &&
	    !kvp_reference_init(&verifier->reference, geometry) &&
	    !kvp_piece_init(&verifier->expected, geometry) &&
	    !kvp_piece_init(&verifier->got, geometry))
		return 0;
	kvp_verifier_destroy(verifier);
	return -ENOMEM;
}

void kvp_verifier_destroy(struct kvp_verifier *verifier)
{
	kvp_kept_destroy(&verifier->kept);
	kvp_piece_destroy(&verifier->got);
	kvp_piece_destroy(&verifier->expected);
	kvp_reference_destroy(&verifier->reference);
	free(verifier->log_sum_exp);
	free(verifier->output);
	free(verifier->queries);
	*verifier = (struct kvp_verifier){ 0 };
}

__attribute__((format(printf, 4, 5))) static void mismatch(struct kvp_verifier *verifier,
							   enum kvp_check check,
							   const struct kvp_subject *subject,
							   const char *format, ...)
{
	char message[256];
	va_list args;
	int len;

	len = snprintf(message, sizeof(message), "mismatch in sequence %" PRIu64 ", ", subject->id);
	va_start(args, format);
	vsnprintf(message + len, sizeof(message) - len, format, args);
	va_end(args);
	kvp_verdicts_fail(verifier->verdicts, check, message);
}

/* All that the last token sees in @layer. */
static struct kvp_span visible_span(const struct kvp_geometry *geometry,
				    const struct kvp_history *history, uint32_t layer)
{
	uint32_t first = kvp_geometry_first_visible(geometry, layer, history->nr_tokens - 1);

	return (struct kvp_span){ .history = history,
				  .layer = layer,
				  .first = first,
				  .nr_tokens = history->nr_tokens - first,
				  .nr_heads = geometry->nr_kv_heads };
}

static void report_flaw(struct kvp_verifier *verifier, enum kvp_check check,
			const struct kvp_subject *subject, const struct kvp_flaw *flaw)
{
	mismatch(verifier, check, subject, "layer %u, KV head %u: the %s at position %u %s",
		 verifier->kept.layer, verifier->kept.head, flaw->what, flaw->position, flaw->how);
}

static void refer_to_seed(struct kvp_verifier *verifier, struct kvp_span span)
{
	struct kvp_span part;

	while (kvp_span_next(&span, &verifier->expected, &part)) {
		kvp_synth_fill(verifier->geometry, &part, &verifier->expected);
		kvp_reference_add(&verifier->reference, &part, &verifier->expected);
	}
}

/* Also gives the verdict on what it reads. */
static int refer_to_kept(struct kvp_verifier *verifier, const struct kvp_subject *subject,
			 struct kvp_span span)
{
	struct kvp_kept *kept = &verifier->kept;
	bool flawed = false;
	struct kvp_flaw flaw;

	for (uint32_t i = 0; i < span.nr_heads; i++) {
		int err = kvp_kept_read(kept, subject->seq, span.layer, span.first_head + i);

		if (err)
			return err;
		kvp_reference_add_kept(&verifier->reference, kept, span.first);
		if (flawed)
			continue;
		flawed = kvp_loss_find_flaw(kept, span.history, &subject->promise, &flaw) ||
			 kvp_loss_find_wrong_skip(kept, &subject->promise, &flaw);
		if (flawed)
			report_flaw(verifier, KVP_CHECK_READ, subject, &flaw);
	}
	verifier->verdicts->made[KVP_CHECK_READ] += !flawed;
	return 0;
}

/* Gives the verdict on the query heads of @span, to which the reference has attended. */
static void judge_answer(struct kvp_verifier *verifier, enum kvp_check check,
			 const struct kvp_subject *subject, const struct kvp_answer *answer,
			 const struct kvp_span *span)
{
	const struct kvp_geometry *geometry = verifier->geometry;
	uint32_t group = kvp_geometry_group(geometry);

	for (uint32_t i = 0; i < span->nr_heads * group; i++) {
		uint32_t head = span->first_head * group + i;
		double error = kvp_reference_error(&verifier->reference, head,
						   answer->output + head * geometry->value_dim,
						   answer->log_sum_exp[head]);

		if (error > 1) {
			mismatch(verifier, check, subject,
				 "layer %u, query head %u: %s at position %u is off by %.3g "
				 "times the tolerance",
				 answer->layer, head,
				 check == KVP_CHECK_STEP ? "the decode step" : "the flat probe",
				 subject->history->nr_tokens - 1, error);
			return;
		}
		kvp_verdicts_note_error(verifier->verdicts, error);
	}
	verifier->verdicts->made[check]++;
}

static int compare_answer(struct kvp_verifier *verifier, enum kvp_check check,
			  const struct kvp_subject *subject, const struct kvp_answer *answer,
			  enum kvp_audit_depth depth)
{
	const struct kvp_geometry *geometry = verifier->geometry;
	struct kvp_span span = visible_span(geometry, subject->history, answer->layer);
	uint32_t position = subject->history->nr_tokens - 1;
	int err = 0;

	if (depth == KVP_AUDIT_SAMPLE) {
		span.first_head = kvp_random_below(&verifier->rng, geometry->nr_kv_heads);
		span.nr_heads = 1;
	}
	kvp_synth_queries(geometry, subject->history, answer->layer, position, answer->skew,
			  verifier->queries);
	kvp_reference_begin(&verifier->reference, verifier->queries);
	if (subject->promise.lossy)
		err = refer_to_kept(verifier, subject, span);
	else
		refer_to_seed(verifier, span);
	if (!err)
		judge_answer(verifier, check, subject, answer, &span);
	return err;
}

int kvp_verify_step(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		    const struct kvp_answer *answer)
{
	return compare_answer(verifier, KVP_CHECK_STEP, subject, answer, KVP_AUDIT_SAMPLE);
}

/* Leaves the answer in @verifier. Asking for @page_mass makes a policy that recalls exact. */
static int ask_flatly(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		      uint32_t layer, float *page_mass)
{
	const struct kvp_geometry *geometry = verifier->geometry;
	struct kvp_attend_call call =
		KVP_INIT(kvp_attend_call, .layer = layer, .softcap = (float)geometry->softcap);
	struct kvp_attend_item item = {
		.size = sizeof(item),
		.nr_queries = 1,
		.seq = subject->seq,
		.queries = { .data = verifier->queries, .dtype = KVP_F32 },
		.output = { .data = verifier->output, .dtype = KVP_F32 },
		.log_sum_exp = verifier->log_sum_exp,
	};

	item.page_mass = page_mass;
	kvp_synth_queries(geometry, subject->history, layer, subject->history->nr_tokens - 1, 0,
			  verifier->queries);
	return kvp_attend(&call, &item, 1);
}

static int probe(struct kvp_verifier *verifier, const struct kvp_subject *subject, uint32_t layer,
		 enum kvp_audit_depth depth)
{
	struct kvp_answer answer = { layer, 0, verifier->output, verifier->log_sum_exp };
	int err = ask_flatly(verifier, subject, layer, NULL);

	return err ? err : compare_answer(verifier, KVP_CHECK_PROBE, subject, &answer, depth);
}

/* The first of @nr_rows rows that differs, or @nr_rows. Only floats @may_round. */
static size_t first_difference(const struct kvp_tensor *expected, const struct kvp_tensor *got,
			       size_t nr_rows, size_t row_bytes, bool may_round)
{
	for (size_t row = 0; row < nr_rows; row++) {
		const void *left = (const char *)expected->data + row * row_bytes;
		const void *right = (const char *)got->data + row * row_bytes;

		if (memcmp(left, right, row_bytes) != 0 &&
		    !(may_round && kvp_loss_is_rounding(left, right, row_bytes / sizeof(float))))
			return row;
	}
	return nr_rows;
}

/* Returns whether verifier->got holds @part, and gives a verdict only if not. */
static bool piece_matches(struct kvp_verifier *verifier, const struct kvp_subject *subject,
			  const struct kvp_span *part)
{
	const struct kvp_geometry *geometry = verifier->geometry;
	const struct kvp_piece *expected = &verifier->expected, *got = &verifier->got;
	size_t element_bytes = kvp_geometry_element_bytes(geometry);
	size_t nr_rows = (size_t)part->nr_tokens * part->nr_heads;
	bool may_round = subject->promise.narrows && geometry->dtype == KVP_F32;
	size_t bad_key, bad_value, row;

	kvp_synth_fill(geometry, part, expected);
	bad_key = first_difference(&expected->keys, &got->keys, nr_rows,
				   geometry->key_dim * element_bytes, may_round);
	bad_value = first_difference(&expected->values, &got->values, nr_rows,
				     geometry->value_dim * element_bytes, may_round);
	row = kvp_min(bad_key, bad_value);
	if (row == nr_rows)
		return true;
	mismatch(verifier, KVP_CHECK_READ, subject,
		 "layer %u, KV head %zu: the %s at position %zu reads back changed", part->layer,
		 row % part->nr_heads, row == bad_key ? "key" : "value",
		 part->first + row / part->nr_heads);
	return false;
}

int kvp_verify_bytes(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		     uint32_t layer, enum kvp_audit_depth depth)
{
	struct kvp_span span = visible_span(verifier->geometry, subject->history, layer), part;
	struct kvp_piece *got = &verifier->got;

	if (!subject->trimmed) {
		span.first = 0;
		span.nr_tokens = subject->history->nr_tokens;
	}
	if (depth == KVP_AUDIT_SAMPLE && span.nr_tokens > got->max_tokens) {
		span.first +=
			kvp_random_below(&verifier->rng, span.nr_tokens - got->max_tokens + 1);
		span.nr_tokens = got->max_tokens;
	}
	while (kvp_span_next(&span, got, &part)) {
		int err = kvp_seq_read(subject->seq, layer, part.first, part.nr_tokens, &got->keys,
				       &got->values);

		if (err || !piece_matches(verifier, subject, &part))
			return err;
	}
	verifier->verdicts->made[KVP_CHECK_READ]++;
	return 0;
}

/* The reference takes the archive's rows, which may be rounded, once they have matched. */
static int probe_archive(struct kvp_verifier *verifier, const struct kvp_subject *subject,
			 uint32_t layer)
{
	const struct kvp_geometry *geometry = verifier->geometry;
	struct kvp_span span = visible_span(geometry, subject->history, layer), rest = span, part;
	struct kvp_answer answer = { layer, 0, verifier->output, verifier->log_sum_exp };
	size_t nr_pages =
		kvp_div_up(subject->history->nr_tokens, kvp_geometry_page_tokens(geometry));
	float *page_mass = calloc(nr_pages, geometry->nr_kv_heads * sizeof(*page_mass));
	struct kvp_piece *got = &verifier->got;
	int err = page_mass ? ask_flatly(verifier, subject, layer, page_mass) :
			      kvp_fail(-ENOMEM, "out of memory");

	free(page_mass);
	if (err)
		return err;
	kvp_reference_begin(&verifier->reference, verifier->queries);
	while (kvp_span_next(&rest, got, &part)) {
		err = kvp_seq_read(subject->seq, layer, part.first, part.nr_tokens, &got->keys,
				   &got->values);
		if (err || !piece_matches(verifier, subject, &part))
			return err;
		kvp_reference_add(&verifier->reference, &part, got);
	}
	judge_answer(verifier, KVP_CHECK_PROBE, subject, &answer, &span);
	return 0;
}

int kvp_verify_layer(struct kvp_verifier *verifier, const struct kvp_subject *subject,
		     uint32_t layer, enum kvp_audit_depth depth)
{
	int err = probe(verifier, subject, layer, depth);

	if (err || (subject->promise.lossy && !subject->promise.recalls))
		return err;
	if (subject->promise.recalls && depth == KVP_AUDIT_FULL)
		err = probe_archive(verifier, subject, layer);
	return err ? err : kvp_verify_bytes(verifier, subject, layer, depth);
}

int kvp_verify_tokens(struct kvp_verifier *verifier, const struct kvp_subject *subject)
{
	struct kvp_seq_stats stats = { .size = sizeof(stats) };
	uint32_t nr_tokens = subject->history->nr_tokens;
	int err = kvp_seq_stats(subject->seq, &stats);
	int32_t ids[1024];

	if (err)
		return err;
	if (stats.nr_tokens != nr_tokens) {
		mismatch(verifier, KVP_CHECK_TOKENS, subject, "which has %u tokens, not %u",
			 stats.nr_tokens, nr_tokens);
		return 0;
	}
	for (uint32_t first = 0; first < nr_tokens; first += ARRAY_SIZE(ids)) {
		uint32_t count = kvp_min(nr_tokens - first, ARRAY_SIZE(ids));

		err = kvp_seq_read_tokens(subject->seq, first, count, ids);
		if (err)
			return err;
		for (uint32_t i = 0; i < count; i++) {
			if (ids[i] == kvp_synth_token_id(subject->history, first + i))
				continue;
			mismatch(verifier, KVP_CHECK_TOKENS, subject,
				 "position %u: the token id reads back changed", first + i);
			return 0;
		}
	}
	verifier->verdicts->made[KVP_CHECK_TOKENS]++;
	return 0;
}

int kvp_verify_policy(struct kvp_verifier *verifier, const struct kvp_subject *subject)
{
	struct kvp_seq_stats stats = { .size = sizeof(stats) };
	struct kvp_witness *witness = subject->witness;
	uint64_t max_tokens, max_bytes;
	struct kvp_flaw flaw;
	int err = kvp_seq_stats(subject->seq, &stats);

	if (!err)
		err = kvp_kept_list(&verifier->kept, subject->seq, witness->layer, witness->head);
	if (err)
		return err;
	max_tokens = kvp_promise_max_tokens(&subject->promise, &stats);
	max_bytes = kvp_promise_max_footprint(&subject->promise, verifier->geometry, &stats);
	if (kvp_witness_find_revival(witness, &verifier->kept, stats.nr_tokens, &flaw))
		report_flaw(verifier, KVP_CHECK_POLICY, subject, &flaw);
	else if (stats.kept_tokens > max_tokens)
		mismatch(verifier, KVP_CHECK_POLICY, subject,
			 "whose heads keep %" PRIu64 " tokens where the budget allows %" PRIu64,
			 stats.kept_tokens, max_tokens);
	else if (stats.footprint_bytes > max_bytes)
		mismatch(verifier, KVP_CHECK_POLICY, subject,
			 "which takes %" PRIu64 " bytes where the ratio allows %" PRIu64,
			 stats.footprint_bytes, max_bytes);
	else
		verifier->verdicts->made[KVP_CHECK_POLICY]++;
	return 0;
}
