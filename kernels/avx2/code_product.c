/*
 * code_product.c - the two products of attention over quantized sides.
 *
 * Queries and weights are rounded to 16 bits, each row by its own largest, and
 * multiplied with the codes in place. The sums are exact: 256 terms of 255 * 32767
 * fit 31 bits. Scales, steps and offsets all go in before or after.
 *
 * Factors of 8 bits would make int4 a third faster, and err 250 times as much:
 * too much for a check of the output to notice one wrong token.
 */
#include "base/util.h"
#include "kernels/avx2/product.h"

/* Keeps the factor that takes a row to 16 bits finite. */
#define MIN_PEAK 0x1p-100f

/* sums[row][column] = sum over k of left[row][k] * right[k][column], for 16 columns */
struct product {
	const int16_t *left;
	size_t left_pitch; /* constant */
	const uint32_t *right;
	size_t right_pitch; /* from one line of words to the next */
	size_t nr_lines;
};

static inline uint32_t bits_of(enum kvp_code code)
{
	return kvp_code_bits(code, KVP_FORMAT_F32);
}

static inline __m256i extract(const uint32_t *words, size_t pair, uint32_t bits)
{
	__m256i codes = _mm256_loadu_si256((const __m256i *)words);

	if (pair)
		codes = _mm256_srli_epi16(codes, pair * bits);
	if ((pair + 1) * bits < 16)
		codes = _mm256_and_si256(codes, _mm256_set1_epi16(kvp_code_top(bits)));
	return codes;
}

/* With @starts, the sums are set and not added to. */
KVP_TEMPLATE void multiply_line(__m256i (*sums)[2], struct product *p, uint32_t bits,
				size_t nr_rows, bool starts)
{
	const size_t nr_pairs = 16 / bits;

	UNROLLED(pair, nr_pairs) {
		__m256i codes[2] = { extract(p->right, pair, bits),
				     extract(p->right + 8, pair, bits) };

		UNROLLED(r, nr_rows) {
			__m256i factors = kvp_vec_pair(p->left + r * p->left_pitch + 2 * pair);

			if (!starts || pair)
				kvp_vec_accumulate_pairs(sums[r], factors, codes);
			else
				UNROLLED(v, 2)
					sums[r][v] = _mm256_madd_epi16(factors, codes[v]);
		}
	}
	p->left += 32 / bits;
	p->right += p->right_pitch;
}

/* A pass reads one line for each stream. */
KVP_TEMPLATE void multiply_pass(__m256i (*sums)[2], struct product *p,
				struct kvp_prefetch *prefetch, uint32_t bits, size_t nr_rows,
				bool starts)
{
	UNROLLED(stream, KVP_PREFETCH_STREAMS) {
		_mm_prefetch(prefetch->streams[stream] + prefetch->done_bytes, _MM_HINT_T0);
		multiply_line(sums, p, bits, nr_rows, starts && !stream);
	}
	prefetch->done_bytes += prefetch->step_bytes;
}

KVP_TEMPLATE void multiply(__m256i (*sums)[2], struct product p, struct kvp_prefetch *prefetch,
			   uint32_t bits, size_t nr_rows)
{
	const int16_t *end = p.left + p.nr_lines * 32 / bits;

	_Static_assert(KVP_PREFETCH_STREAMS == 2, "whole passes leave at most one line");
	if (p.nr_lines % 2)
		multiply_line(sums, &p, bits, nr_rows, true);
	else
		multiply_pass(sums, &p, prefetch, bits, nr_rows, true);
	while (p.left < end)
		multiply_pass(sums, &p, prefetch, bits, nr_rows, false);
}

/* Rounds 16 floats times @factor to 16 bits. Returns the rounded, summed in eight parts. */
static inline __m256 round_row(int16_t *to, const float *from, __m256 factor)
{
	__m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(from), factor));
	__m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(from + 8), factor));

	kvp_vec_store_shorts(to, low, high);
	return _mm256_cvtepi32_ps(_mm256_add_epi32(low, high));
}

/* What 1 stands for in a row whose largest is @peak. NaN stays, and spoils the row. */
static inline __m256 unit_for(__m256 peak)
{
	return _mm256_mul_ps(_mm256_max_ps(_mm256_set1_ps(MIN_PEAK), peak),
			     _mm256_set1_ps(1.0f / INT16_MAX));
}

/* Under RANGED_32 this runs for every page and row, so it makes as few passes as it can. */
void kvp_avx2_prepare(const struct kvp_codec *page, const float *query, struct kvp_coded_query *out)
{
	const uint32_t dim = page->layout->key_dim;
	const bool rotated = page->sides->keys.scheme == KVP_SCHEME_ROTATED;
	/* Codes count from their middle, so that the rounding of the query averages out. */
	const __m256 middle = _mm256_set1_ps(rotated ? 0 : 0.5f), zero = _mm256_setzero_ps();
	__m256 bases[2] = { zero, zero }, peak = zero, total = zero, unit, factor;
	float scaled[KVP_LAYOUT_MAX_DIM];

	for (size_t c = 0; c < dim; c += GROUP_COLUMNS) {
		UNROLLED(v, 2) {
			__m256 element = _mm256_loadu_ps(query + c + 8 * v);
			__m256 scale = _mm256_loadu_ps(page->channels->key_scale + c + 8 * v);
			__m256 offset = _mm256_loadu_ps(page->channels->key_offset + c + 8 * v);
			__m256 product = _mm256_mul_ps(element, scale);

			bases[v] = _mm256_fmadd_ps(element, _mm256_fmadd_ps(scale, middle, offset),
						   bases[v]);
			peak = kvp_vec_larger(peak,
					      _mm256_andnot_ps(_mm256_set1_ps(-0.0f), product));
			_mm256_storeu_ps(scaled + c + 8 * v, product);
		}
	}
	if (rotated) {
		kvp_coding_avx2.rotate(scaled, dim);
		peak = _mm256_set1_ps(kvp_coding_avx2.peak(scaled, dim));
	}
	unit = unit_for(kvp_vec_peak(peak));
	factor = _mm256_div_ps(_mm256_set1_ps(1), unit);
	for (size_t c = 0; c < dim; c += GROUP_COLUMNS)
		total = _mm256_add_ps(total, round_row(out->elements + c, scaled + c, factor));
	out->unit = _mm256_cvtss_f32(unit);
	out->total = _mm256_cvtss_f32(kvp_vec_sum(total));
	out->base = _mm256_cvtss_f32(kvp_vec_sum(_mm256_add_ps(bases[0], bases[1])));
}

KVP_TEMPLATE void score(const struct kvp_block *block, struct kvp_prefetch *prefetch,
			enum kvp_code code, size_t nr_rows)
{
	const uint32_t bits = bits_of(code);
	const float top = (float)kvp_code_top(bits);
	const struct kvp_side *keys = &block->page.sides->keys;
	const struct kvp_coded_query *queries = block->coded_queries;
	struct product product = {
		.left = queries->elements,
		.left_pitch = sizeof(*queries) / sizeof(int16_t),
		.right = kvp_key_codes(block->page.layout, keys, kvp_tiles_first(block)),
		.right_pitch = KVP_TILE_TOKENS,
		.nr_lines = kvp_key_words(block->page.layout, bits),
	};

	for (size_t slot = kvp_tiles_first(block); slot < block->end_slot;
	     slot += KVP_TILE_TOKENS) {
		__m256i sums[KVP_CODED_BLOCK_ROWS][2];
		float *logits = block->weights + slot;
		__m256 steps[2];

		multiply(sums, product, prefetch, bits, nr_rows);
		product.right += product.nr_lines * KVP_TILE_TOKENS;
		UNROLLED(v, 2)
			steps[v] = keys->steps ? kvp_vec_halves(keys->steps + slot + 8 * v) :
						 _mm256_set1_ps(1 / top);
		UNROLLED(r, nr_rows) {
			UNROLLED(v, 2) {
				__m256 centred = _mm256_fnmadd_ps(_mm256_set1_ps(queries[r].total),
								  _mm256_set1_ps(top / 2),
								  _mm256_cvtepi32_ps(sums[r][v]));
				__m256 step =
					_mm256_mul_ps(steps[v], _mm256_set1_ps(queries[r].unit));

				_mm256_storeu_ps(logits + r * KVP_BLOCK_PITCH + 8 * v,
						 _mm256_fmadd_ps(centred, step,
								 _mm256_set1_ps(queries[r].base)));
			}
		}
	}
}

/*
 * A block's weights with one span's steps folded in. With sum the dot product of a row's
 * elements and a channel's codes, it gains scale * (unit * sum + bias) + offset * mass.
 */
struct coded_weights {
	_Alignas(64) int16_t elements[KVP_CODED_BLOCK_ROWS][KVP_BLOCK_PITCH];
	__m256 units[KVP_CODED_BLOCK_ROWS];
	__m256 biases[KVP_CODED_BLOCK_ROWS];
	__m256 masses[KVP_CODED_BLOCK_ROWS];
};

_Static_assert(KVP_CODED_BLOCK_ROWS <= 4, "a reduction holds all rows");

/* A slot without weight may have a step or a low that is not finite. */
static inline __m256 times_if_seen(__m256 weights, __m256 factors)
{
	return _mm256_and_ps(_mm256_mul_ps(weights, factors),
			     _mm256_cmp_ps(weights, _mm256_setzero_ps(), _CMP_NEQ_UQ));
}

KVP_TEMPLATE void code_rows(const struct kvp_block *block, size_t span, size_t nr_rows,
			    struct coded_weights *out)
{
	const struct kvp_side *values = &block->page.sides->values;
	const size_t first = kvp_tiles_first(block), end = kvp_tiles_end(block);
	const size_t base = span * block->page.layout->page_tokens;
	const __m256 mid = _mm256_set1_ps((float)kvp_code_top(values->bits) / 2);
	const float *weights = block->weights;
	float scaled[KVP_CODED_BLOCK_ROWS][KVP_BLOCK_PITCH];
	__m256 peaks[KVP_CODED_BLOCK_ROWS], sums[KVP_CODED_BLOCK_ROWS];
	__m256 masses, units, factors, biases;

	UNROLLED(r, nr_rows)
		peaks[r] = sums[r] = _mm256_setzero_ps();
	for (size_t slot = first; slot < end; slot += 8) {
		__m256 steps = kvp_vec_halves(values->steps + base + slot);

		UNROLLED(r, nr_rows) {
			__m256 weight = _mm256_loadu_ps(weights + r * KVP_BLOCK_PITCH + slot);
			__m256 product = times_if_seen(weight, steps);

			_mm256_storeu_ps(scaled[r] + slot, product);
			peaks[r] = kvp_vec_larger(peaks[r], product);
			sums[r] = _mm256_add_ps(sums[r], weight);
		}
	}
	masses = kvp_vec_row_sums(sums, nr_rows);
	units = unit_for(kvp_vec_row_peaks(peaks, nr_rows));
	factors = _mm256_div_ps(_mm256_set1_ps(1), units);
	UNROLLED(r, nr_rows)
		sums[r] = _mm256_setzero_ps();
	for (size_t slot = first; slot < end; slot += KVP_TILE_TOKENS)
		UNROLLED(r, nr_rows)
			sums[r] = _mm256_sub_ps(sums[r],
						round_row(out->elements[r] + slot, scaled[r] + slot,
							  kvp_vec_of_row(factors, r)));
	/* Codes count from their middle here too. */
	UNROLLED(r, nr_rows)
		sums[r] = _mm256_mul_ps(sums[r], kvp_vec_of_row(_mm256_mul_ps(mid, units), r));
	for (size_t slot = first; values->lows && slot < end; slot += 8) {
		__m256 middles = _mm256_fmadd_ps(kvp_vec_halves(values->steps + base + slot), mid,
						 kvp_vec_halves(values->lows + base + slot));

		UNROLLED(r, nr_rows) {
			__m256 weight = _mm256_loadu_ps(weights + r * KVP_BLOCK_PITCH + slot);

			sums[r] = _mm256_add_ps(sums[r], times_if_seen(weight, middles));
		}
	}
	biases = kvp_vec_row_sums(sums, nr_rows);
	UNROLLED(r, nr_rows) {
		out->masses[r] = kvp_vec_of_row(masses, r);
		out->units[r] = kvp_vec_of_row(units, r);
		out->biases[r] = kvp_vec_of_row(biases, r);
	}
}

static __attribute__((noinline)) void code_weights(const struct kvp_block *block, size_t span,
						   struct coded_weights *out)
{
	UNROLLED(row, KVP_CODED_BLOCK_ROWS)
		if (block->nr_rows == row + 1)
			code_rows(block, span, row + 1, out);
}

KVP_TEMPLATE void add_channels(float *state, size_t state_pitch, __m256i (*sums)[2],
			       const struct coded_weights *weights, const float *scales,
			       const float *offsets, size_t nr_rows)
{
	UNROLLED(v, 2) {
		__m256 scale = _mm256_loadu_ps(scales + 8 * v);
		__m256 offset = _mm256_loadu_ps(offsets + 8 * v);

		UNROLLED(r, nr_rows) {
			float *at = state + r * state_pitch + 8 * v;
			__m256 sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[r][v]),
						     weights->units[r], weights->biases[r]);
			__m256 old =
				_mm256_fmadd_ps(offset, weights->masses[r], _mm256_load_ps(at));

			_mm256_store_ps(at, _mm256_fmadd_ps(sum, scale, old));
		}
	}
}

KVP_TEMPLATE void gather(const struct kvp_block *block, struct kvp_prefetch *prefetch,
			 enum kvp_code code, size_t nr_rows)
{
	const struct kvp_side *values = &block->page.sides->values;
	const struct kvp_channels *channels = block->page.channels;
	const uint32_t bits = bits_of(code);
	const size_t pitch = block->page.layout->value_pitch, first = kvp_tiles_first(block);
	const size_t span_channels = kvp_span_channels(values->scheme);
	struct coded_weights weights;
	float *state = block->state + (values->scheme == KVP_SCHEME_ROTATED ? pitch : 0);
	struct product product = {
		.left = weights.elements[0] + first,
		.left_pitch = KVP_BLOCK_PITCH,
		.right = kvp_value_codes(block->page.layout, values, first),
		.right_pitch = pitch,
		.nr_lines = (kvp_tiles_end(block) - first) * bits / 32,
	};

	for (size_t c = 0, span = 0; c < pitch; span++) {
		code_weights(block, span, &weights);
		for (size_t end = kvp_min(c + span_channels, pitch); c < end; c += GROUP_COLUMNS) {
			__m256i sums[KVP_CODED_BLOCK_ROWS][2];

			multiply(sums, product, prefetch, bits, nr_rows);
			product.right += GROUP_COLUMNS;
			add_channels(state + c, block->page.layout->state_values + KVP_STATE_EXTRA,
				     sums, &weights, channels->value_scale + c,
				     channels->value_offset + c, nr_rows);
		}
	}
}

DEFINE_TABLE(kvp_avx2_score_codes, score, EACH_CODE);
DEFINE_TABLE(kvp_avx2_gather_codes, gather, EACH_CODE);
