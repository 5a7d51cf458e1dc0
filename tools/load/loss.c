/*
 * loss.c - judge whether a head has lost no more than its policy may.
 *
 * A float must come back as it was written, or as its rounding to 16 bits. A code
 * must be near what was written; another token's row is about 1.2 away.
 */
#include "tools/load/loss.h"

#include <math.h>

#include "base/half.h"
#include "base/util.h"
#include "tools/load/synth.h"

/* For turning a key in single precision. */
#define SHIFT_TOLERANCE 2e-5
/* The pages that a query sees only in part, at either end, are read beside a budget. */
#define UNJUDGED_PAGES 2

/*
 * Bounds on a row's RMS error, by its bits: about twice the worst seen over all presets
 * and skews. Keys get more, since a heavy hitter's mark coarsens its other channels.
 */
static const double key_bounds[16] = { [8] = 0.07, [4] = 0.9, [2] = 4 };
static const double value_bounds[16] = { [8] = 0.04, [4] = 0.4, [2] = 1 };

struct row {
	uint32_t dim;
	uint8_t bits;
	uint32_t shift;
	const double *bounds;
	const float *written;
	const float *got;
};

static float unchanged(float value)
{
	return value;
}

static float as_bf16(float value)
{
	return kvp_bf16_to_float(kvp_float_to_bf16(value));
}

static float as_f16(float value)
{
	return kvp_f16_to_float(kvp_float_to_f16(value));
}

/* The RMS distance from what was written, once that is stored by @store and shifted. */
static double distance(const struct row *row, float (*store)(float))
{
	uint32_t nr_pairs = row->shift ? row->dim / 2 : 0;
	double expected[KVP_MAX_HEAD_DIM], sum = 0;

	for (uint32_t i = 0; i < row->dim; i++)
		expected[i] = store(row->written[i]);
	for (uint32_t i = 0; i < nr_pairs; i++) {
		double angle = (double)kvp_geometry_rope_frequency(row->dim, i) * row->shift;
		double x = store(row->written[i]), y = store(row->written[i + nr_pairs]);

		expected[i] = x * cos(angle) - y * sin(angle);
		expected[i + nr_pairs] = x * sin(angle) + y * cos(angle);
	}
	for (uint32_t i = 0; i < row->dim; i++)
		sum += (row->got[i] - expected[i]) * (row->got[i] - expected[i]);
	return sqrt(sum / row->dim);
}

/* Written so that NaN fails. */
static bool is_faithful(const struct row *row, enum kvp_dtype dtype)
{
	double slack = row->shift ? SHIFT_TOLERANCE : 0;

	if (kvp_bits_are_quantized(row->bits))
		return distance(row, unchanged) <= row->bounds[row->bits];
	if (dtype == KVP_F32 && row->bits == 16)
		return distance(row, as_bf16) <= slack || distance(row, as_f16) <= slack;
	return distance(row, unchanged) <= slack;
}

bool kvp_loss_is_faithful_value(const struct kvp_kept *kept, uint32_t index, const float *written)
{
	const struct row row = { kept->geometry->value_dim,
				 kept->tokens[index].value_bits,
				 0,
				 value_bounds,
				 written,
				 kvp_kept_value(kept, index) };

	return is_faithful(&row, kept->geometry->dtype);
}

bool kvp_loss_is_rounding(const float *written, const float *got, uint32_t dim)
{
	const struct row row = { .dim = dim, .written = written, .got = got };

	return distance(&row, as_bf16) == 0 || distance(&row, as_f16) == 0 ||
	       distance(&row, unchanged) == 0;
}

static bool report(struct kvp_flaw *flaw, const char *what, uint32_t position, const char *how)
{
	*flaw = (struct kvp_flaw){ what, position, how };
	return true;
}

static bool find_wrong_row(const struct kvp_kept *kept, const struct kvp_history *history,
			   uint32_t index, struct kvp_flaw *flaw)
{
	const struct kvp_geometry *geometry = kept->geometry;
	const struct kvp_kept_token *token = &kept->tokens[index];
	struct kvp_span span = { history, kept->layer, token->position, 1, kept->head, 1 };
	float key[KVP_MAX_HEAD_DIM], value[KVP_MAX_HEAD_DIM];
	const struct row rows[] = {
		{ geometry->key_dim, token->key_bits, token->shift, key_bounds, key,
		  kvp_kept_key(kept, index) },
		{ geometry->value_dim, token->value_bits, 0, value_bounds, value,
		  kvp_kept_value(kept, index) },
	};

	/* Only the file of projections says how far off it may be. */
	if (token->flags & KVP_KEPT_LATENT)
		return false;
	kvp_synth_token(geometry, &span, key, value);
	for (int i = 0; i < (token->flags & KVP_KEPT_MEAN ? 1 : 2); i++)
		if (!is_faithful(&rows[i], geometry->dtype))
			return report(flaw, i ? "value" : "key", token->position,
				      kvp_bits_are_quantized(rows[i].bits) ?
					      "is further off than its bits explain" :
					      "reads back changed");
	return false;
}

/* Positions by cache rank close every gap up to the newest token. Otherwise nothing shifts. */
static bool find_wrong_shift(const struct kvp_kept *kept, uint32_t nr_seen, struct kvp_flaw *flaw)
{
	bool by_rank = false;

	for (uint32_t i = 0; i < kept->nr_tokens; i++)
		by_rank |= kept->tokens[i].shift != 0;
	for (uint32_t i = 0; by_rank && i < kept->nr_tokens; i++)
		if (kept->tokens[i].position + kept->tokens[i].shift !=
		    nr_seen - kept->nr_tokens + i)
			return report(flaw, "key", kept->tokens[i].position,
				      "is not shifted to its rank");
	return false;
}

/* Returns what is wrong with how @token is held, or NULL. */
static const char *judge_holding(const struct kvp_kept_token *token,
				 const struct kvp_promise *promise, enum kvp_dtype dtype)
{
	bool is_archived = token->flags & KVP_KEPT_ARCHIVED;
	uint32_t least_bits = dtype == KVP_F32 && !promise->narrows ? 32 : 16;

	if ((token->flags & KVP_KEPT_LATENT) && !promise->projects)
		return "is latent under a policy that does not project";
	if ((token->flags & ~KVP_KEPT_LATENT) && !promise->recalls)
		return "is archived by a policy that has no archive";
	if ((token->flags & KVP_KEPT_MEAN) && !(token->flags & KVP_KEPT_SKIPPED))
		return "was read, yet has a stand-in";
	if ((token->flags & KVP_KEPT_SKIPPED) && !is_archived)
		return "is hot, yet skipped";
	if ((is_archived || promise->is_exact) &&
	    (token->key_bits < least_bits || token->value_bits < least_bits))
		return "has lost bits in the archive";
	return NULL;
}

bool kvp_loss_find_wrong_listing(const struct kvp_kept *kept, uint32_t nr_seen,
				 const struct kvp_promise *promise, struct kvp_flaw *flaw)
{
	uint32_t owed = kvp_geometry_first_visible(kept->geometry, kept->layer, nr_seen - 1);

	for (uint32_t i = 0; i < kept->nr_tokens; i++) {
		const char *how = judge_holding(&kept->tokens[i], promise, kept->geometry->dtype);
		uint32_t position = kept->tokens[i].position;

		if (position >= nr_seen)
			return report(flaw, "token", position, "is past the sequence's end");
		if (i && position <= kept->tokens[i - 1].position)
			return report(flaw, "token", position, "is listed twice or out of order");
		if (how)
			return report(flaw, "token", position, how);
		owed += position == owed;
	}
	if (!promise->evicts && owed < nr_seen)
		return report(flaw, "token", owed, "is missing");
	return false;
}

bool kvp_loss_find_flaw(const struct kvp_kept *kept, const struct kvp_history *history,
			const struct kvp_promise *promise, struct kvp_flaw *flaw)
{
	if (kvp_loss_find_wrong_listing(kept, history->nr_tokens, promise, flaw))
		return true;
	for (uint32_t i = 0; i < kept->nr_tokens; i++)
		if (find_wrong_row(kept, history, i, flaw))
			return true;
	return find_wrong_shift(kept, history->nr_tokens, flaw);
}

bool kvp_loss_find_wrong_skip(const struct kvp_kept *kept, const struct kvp_promise *promise,
			      struct kvp_flaw *flaw)
{
	uint64_t page_tokens = kvp_geometry_page_tokens(kept->geometry);
	uint64_t max_read =
		kvp_round_up(promise->read_budget, page_tokens) + UNJUDGED_PAGES * page_tokens;
	bool may_skip = !promise->is_exact && kept->layer >= promise->nr_dense_layers;
	uint32_t first, nr_read = 0;

	if (!kept->nr_tokens)
		return false;
	first = kvp_geometry_first_visible(kept->geometry, kept->layer,
					   kept->tokens[kept->nr_tokens - 1].position);
	for (uint32_t i = 0; i < kept->nr_tokens; i++) {
		const struct kvp_kept_token *token = &kept->tokens[i];

		if (token->position < first)
			continue;
		if (!may_skip && (token->flags & KVP_KEPT_SKIPPED))
			return report(flaw, "token", token->position,
				      "was skipped where attention must be exact");
		nr_read += token->flags == KVP_KEPT_ARCHIVED;
		if (may_skip && promise->read_budget && nr_read > max_read)
			return report(flaw, "token", token->position, "was read beyond the budget");
	}
	return false;
}
