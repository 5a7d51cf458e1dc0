/* warp.cpp - the operations that the lanes of a warp do together. ptx.cuh gives the layouts. */
#include "base/half.h"
#include "tests/emulator/block.h"
#include "tests/emulator/sanitizers.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace emu
{

#define for_each_lane(lane, lanes) \
	for (uint32_t lane = 0; (lane) < WARP_LANES; (lane)++) \
		if ((lanes) >> (lane)&1)

typedef float floats __attribute__((vector_size(32)));
typedef uint16_t halves __attribute__((vector_size(16)));

static void combine_shuffle(operands *warp, uint32_t lanes)
{
	for_each_lane(lane, lanes) {
		uint32_t from = warp[lane].from_lane;

		warp[lane].result = lanes >> from & 1 ? warp[from].value : UINT64_MAX;
	}
}

uint64_t shuffle(uint32_t mask, uint64_t value, uint32_t from_lane, place at)
{
	operands &mine = my_operands();

	mine.value = value;
	mine.from_lane = from_lane;
	meet(mask, combine_shuffle, at);
	return mine.result;
}

static void combine_ballot(operands *warp, uint32_t lanes)
{
	uint32_t votes = 0;

	for_each_lane(lane, lanes)
		votes |= warp[lane].value << lane;
	for_each_lane(lane, lanes)
		warp[lane].result = votes;
}

uint32_t ballot(uint32_t mask, bool predicate, place at)
{
	operands &mine = my_operands();

	mine.value = predicate;
	meet(mask, combine_ballot, at);
	return mine.result;
}

static void need_whole_warp(uint32_t lanes)
{
	if (lanes != ALL_LANES)
		fault("a matrix operation has only the lanes %#x", lanes);
}

static void combine_load(operands *warp, uint32_t lanes)
{
	uint16_t rows[4][8][8];

	need_whole_warp(lanes);
	for (uint32_t lane = 0; lane < WARP_LANES; lane++)
		__builtin_memcpy(rows[lane / 8][lane % 8], warp[lane].a, sizeof(rows[0][0]));
	for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
		uint32_t g = lane / 4, t = lane % 4;

		for (int m = 0; m < 4; m++)
			warp[lane].a[m] = rows[m][2 * t][g] | (uint32_t)rows[m][2 * t + 1][g] << 16;
	}
}

/* A lane reads its row before the others come, since the operation orders no memory. */
void load_transposed(uint32_t (&out)[4], const void *row, place at)
{
	operands &mine = my_operands();

	need_shared(row, sizeof(mine.a), at);
	note_read(row, sizeof(mine.a));
	__builtin_memcpy(mine.a, row, sizeof(mine.a));
	meet(ALL_LANES, combine_load, at);
	__builtin_memcpy(out, mine.a, sizeof(out));
}

static void combine_transpose(operands *warp, uint32_t lanes)
{
	need_whole_warp(lanes);
	for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
		uint32_t g = lane / 4, t = lane % 4;
		auto element = [=](uint32_t row) {
			return warp[4 * row + g / 2].value >> g % 2 * 16 & 0xffff;
		};

		warp[lane].result = element(2 * t) | element(2 * t + 1) << 16;
	}
}

uint32_t transpose(uint32_t pair, place at)
{
	operands &mine = my_operands();

	mine.value = pair;
	meet(ALL_LANES, combine_transpose, at);
	return mine.result;
}

template <bool bf16> static void widen(floats &out, const void *from)
{
	halves in;

	__builtin_memcpy(&in, from, sizeof(in));
#ifdef __F16C__
	if (!bf16) {
		out = _mm256_cvtph_ps((__m128i)in);
		return;
	}
#endif
	for (int i = 0; i < 8; i++)
		out[i] = bf16 ? kvp_bf16_to_float(in[i]) : kvp_f16_to_float(in[i]);
}

/* One vector is a row of B or of D. */
template <bool bf16> static void combine_multiply(operands *warp, uint32_t lanes)
{
	uint16_t narrow_b[16][8];
	floats a[WARP_LANES], b[16];

	need_whole_warp(lanes);
	for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
		widen<bf16>(a[lane], warp[lane].a);
		for (int i = 0; i < 4; i++)
			narrow_b[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] =
				warp[lane].b[i / 2] >> i % 2 * 16;
	}
	for (int k = 0; k < 16; k++)
		widen<bf16>(b[k], narrow_b[k]);
	for (int row = 0; row < 16; row++) {
		int first_lane = row % 8 * 4, r = row / 8 * 2;
		floats sum = {};

#pragma GCC unroll 16
		for (int k = 0; k < 16; k++)
			sum += a[first_lane + k % 8 / 2][r + k / 8 * 4 + k % 2] * b[k];
		for (int column = 0; column < 8; column++)
			warp[first_lane + column / 2].d[r + column % 2] += sum[column];
	}
}

void multiply(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool bf16, place at)
{
	operands &mine = my_operands();

	__builtin_memcpy(mine.a, a, sizeof(a));
	__builtin_memcpy(mine.b, b, sizeof(b));
	__builtin_memcpy(mine.d, d, sizeof(d));
	meet(ALL_LANES, bf16 ? combine_multiply<true> : combine_multiply<false>, at);
	__builtin_memcpy(d, mine.d, sizeof(d));
}

} // namespace emu
