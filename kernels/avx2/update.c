/* update.c - attention over one page with AVX2: the softmax between the two products. */
#include <math.h>

#include "kernels/avx2/product.h"
#include "kernels/turn_tile.h"
#include "kernels/turn_token.h"

/* A maximum goes this far above the logit that raised it, so that it seldom moves again. */
#define HEADROOM 4

static void cap_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	__m256 cap = _mm256_set1_ps(block->softcap);
	__m256 inverse = _mm256_set1_ps(1 / block->softcap);

	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *logits = block->weights + r * KVP_BLOCK_PITCH;

		for (uint32_t slot = first; slot < end; slot += 8) {
			__m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(logits + slot), inverse);

			_mm256_storeu_ps(logits + slot, _mm256_mul_ps(cap, kvp_vec_tanh(scaled)));
		}
	}
}

static void mask_logits(const struct kvp_block *block, uint32_t first, uint32_t end)
{
	const __m256i first_seen = _mm256_set1_epi32(block->first_slot);
	const __m256i last_seen = _mm256_set1_epi32(block->end_slot - 1);
	const size_t nr_rows = block->nr_rows;
	float *weights = block->weights;

	for (uint32_t slot = first; slot < end; slot += 8) {
		__m256i slots = _mm256_add_epi32(_mm256_set1_epi32(slot),
						 _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
		/* Only the signs count. */
		__m256i hidden = _mm256_or_si256(_mm256_sub_epi32(slots, first_seen),
						 _mm256_sub_epi32(last_seen, slots));

		if (block->holes)
			hidden = _mm256_or_si256(
				hidden, _mm256_loadu_si256((const __m256i *)(block->holes + slot)));
		for (size_t r = 0; r < nr_rows; r++) {
			float *at = weights + r * KVP_BLOCK_PITCH + slot;

			_mm256_storeu_ps(at, _mm256_blendv_ps(_mm256_loadu_ps(at),
							      _mm256_set1_ps(-INFINITY),
							      _mm256_castsi256_ps(hidden)));
		}
	}
}

/* The sums follow the values, so one pass shrinks both. */
static void raise_max(float *state, size_t state_values, __m256 top)
{
	float *old_max = state + state_values + KVP_STATE_MAX;
	__m256 max = _mm256_add_ps(kvp_vec_max(top), _mm256_set1_ps(HEADROOM));
	__m256 shrink = kvp_vec_exp2(_mm256_sub_ps(_mm256_broadcast_ss(old_max), max));

	for (float *at = state; at < old_max; at += 8)
		_mm256_store_ps(at, _mm256_mul_ps(_mm256_load_ps(at), shrink));
	*old_max = _mm256_cvtss_f32(max);
}

/* Turns logits, whole tiles of them, into weights. Rows go side by side, to hide latency. */
KVP_TEMPLATE void weigh_rows(const struct kvp_block *block, size_t first, size_t end,
			     size_t nr_rows)
{
	const size_t state_values = block->page.layout->state_values;
	const size_t state_pitch = state_values + KVP_STATE_EXTRA;
	float *const weights = block->weights, *const extra = block->state + state_values;
	float *const kept = block->kept;
	const size_t kept_pitch = block->kept_pitch;
	__m256 tops[KVP_BLOCK_ROWS], sums[KVP_BLOCK_ROWS];
	int risen[KVP_BLOCK_ROWS], any_risen = 0;

	UNROLLED(r, nr_rows)
		tops[r] = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);
	for (size_t slot = first; slot < end; slot += 8)
		UNROLLED(r, nr_rows)
			tops[r] = _mm256_max_ps(
				_mm256_loadu_ps(weights + r * KVP_BLOCK_PITCH + slot), tops[r]);
	UNROLLED(r, nr_rows) {
		__m256 max = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);

		any_risen |= risen[r] = _mm256_movemask_ps(_mm256_cmp_ps(tops[r], max, _CMP_GT_OQ));
		sums[r] = _mm256_setzero_ps();
	}
	/* Rare after the first pages, so the horizontal maximum is off the usual path. */
	if (__builtin_expect(any_risen, 0))
		UNROLLED(r, nr_rows)
			if (risen[r])
				raise_max(block->state + r * state_pitch, state_values, tops[r]);

	for (size_t slot = first; slot < end; slot += 8) {
		UNROLLED(r, nr_rows) {
			float *at = weights + r * KVP_BLOCK_PITCH + slot;
			__m256 max = _mm256_broadcast_ss(extra + r * state_pitch + KVP_STATE_MAX);
			__m256 weight = kvp_vec_exp2(_mm256_sub_ps(_mm256_loadu_ps(at), max));

			_mm256_storeu_ps(at, weight);
			if (kept)
				_mm256_storeu_ps(kept + r * kept_pitch + slot, weight);
			sums[r] = _mm256_add_ps(sums[r], weight);
		}
	}
	UNROLLED(r, nr_rows) {
		float *total = extra + r * state_pitch + KVP_STATE_SUMS;

		_mm256_store_ps(total, _mm256_add_ps(_mm256_load_ps(total), sums[r]));
	}
}

static void weigh(const struct kvp_block *block)
{
	const size_t first = kvp_tiles_first(block), end = kvp_tiles_end(block);

	if (block->softcap)
		cap_logits(block, first, end);
	if (block->holes || end - first != block->end_slot - block->first_slot)
		mask_logits(block, first, end);
	UNROLLED(row, KVP_BLOCK_ROWS)
		if (block->nr_rows == row + 1)
			weigh_rows(block, first, end, row + 1);
}

/* The products fetch as much as they read, which leaves out steps, holes and a larger page. */
static void prefetch_rest(const struct kvp_block *block, size_t done_bytes)
{
	UNROLLED(stream, KVP_PREFETCH_STREAMS)
		for (size_t at = done_bytes; at < block->ahead[stream].len_bytes; at += LINE_BYTES)
			_mm_prefetch(block->ahead[stream].start + at, _MM_HINT_T0);
}

static kvp_step_fn *scorer_for(const struct kvp_block *block)
{
	const struct kvp_side *keys = &block->page.sides->keys;

	return keys->code ? kvp_avx2_score_codes[keys->code][block->nr_rows - 1] :
			    kvp_avx2_score_floats[keys->type][block->nr_rows - 1];
}

static kvp_step_fn *gatherer_for(const struct kvp_block *block)
{
	const struct kvp_side *values = &block->page.sides->values;
	const kvp_steps *floats =
		block->holes ? kvp_avx2_gather_around_holes : kvp_avx2_gather_floats;

	return values->code ? kvp_avx2_gather_codes[values->code][block->nr_rows - 1] :
			      floats[values->type][block->nr_rows - 1];
}

static void score(const struct kvp_block *block)
{
	scorer_for(block)(block, 0);
}

static void update(const struct kvp_block *block)
{
	size_t done_bytes = block->scored ? 0 : scorer_for(block)(block, 0);

	weigh(block);
	done_bytes = gatherer_for(block)(block, done_bytes);
	if (block->ahead)
		prefetch_rest(block, done_bytes);
}

const struct kvp_kernel kvp_kernel_avx2 = {
	.name = "avx2",
	.coding = &kvp_coding_avx2,
	.prepare = kvp_avx2_prepare,
	.turn = kvp_turn_tile,
	.score = score,
	.update = update,
	.estimate = kvp_avx2_estimate,
	.multiply = kvp_multiply_avx2,
	.turn_token = kvp_turn_token,
};
