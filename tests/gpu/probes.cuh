/*
 * probes.cuh - one warp's use of each PTX wrapper, and what it should give.
 *
 * What is expected comes from whole matrices and from the strides of the PTX manual's
 * fragments, and shares no code with the model.
 */
#ifndef KVP_TESTS_GPU_PROBES_CUH
#define KVP_TESTS_GPU_PROBES_CUH

#include "base/half.h"
#include "base/random.h"
#include "kernels/cuda/ptx.cuh"

constexpr int NR_LANES = 32;
constexpr uint32_t WHOLE_WARP = 0xffffffff;

struct inputs {
	uint4 a[NR_LANES];
	uint2 b[NR_LANES];
	float4 d[NR_LANES];
};

struct outputs {
	uint32_t of[NR_LANES][4];
};

static inline uint16_t half_at(const void *halves, int index)
{
	uint16_t bits;

	memcpy(&bits, (const char *)halves + 2 * index, sizeof(bits));
	return bits;
}

static inline void set_half(void *halves, int index, uint16_t bits)
{
	memcpy((char *)halves + 2 * index, &bits, sizeof(bits));
}

/* Two groups, of which the first is read while the second may be in flight. */
static __global__ void probe_copy(const inputs *in, outputs *out)
{
	uint4 *staged = (uint4 *)kvp_shared_memory();
	uint32_t *mine = out->of[threadIdx.x];

	kvp_copy_async(&staged[threadIdx.x], &in->a[threadIdx.x]);
	kvp_copy_commit();
	kvp_copy_async(&staged[NR_LANES + threadIdx.x], &in->d[threadIdx.x]);
	kvp_copy_commit();
	kvp_copy_wait<1>();
	mine[0] = staged[threadIdx.x].x;
	mine[1] = staged[threadIdx.x].w;
	kvp_copy_wait<0>();
	__syncwarp();
	mine[2] = staged[2 * NR_LANES - 1 - threadIdx.x].y;
	mine[3] = kvp_shared_address(&staged[threadIdx.x]) % 128;
}

static void expect_copy(const inputs &in, int lane, uint32_t *out)
{
	out[0] = in.a[lane].x;
	out[1] = in.a[lane].w;
	out[2] = kvp_float_bits(in.d[NR_LANES - 1 - lane].y);
	out[3] = 16 * lane % 128;
}

/* Rows lie backwards, so that only their lanes' addresses can find them. */
static __global__ void probe_load(const inputs *in, outputs *out)
{
	uint4 *row = (uint4 *)kvp_shared_memory() + NR_LANES - 1 - threadIdx.x;

	*row = in->a[threadIdx.x];
	__syncwarp();
	kvp_load_transposed(out->of[threadIdx.x], row);
}

/* A matrix is 64 halves in rows, and lane l gets the halves 2l and 2l + 1. */
static int source_of(int index)
{
	return index % 8 * 8 + index / 8;
}

static void expect_load(const inputs &in, int lane, uint32_t *out)
{
	for (int i = 0; i < 8; i++)
		set_half(out, i, half_at(in.a, i / 2 * 64 + source_of(2 * lane + i % 2)));
}

static __global__ void probe_transpose(const inputs *in, outputs *out)
{
	out->of[threadIdx.x][0] = kvp_transpose(((const uint32_t *)in->a)[threadIdx.x]);
}

static void expect_transpose(const inputs &in, int lane, uint32_t *out)
{
	for (int i = 0; i < 2; i++)
		set_half(out, i, half_at(in.a, source_of(2 * lane + i)));
}

template <bool bf16> static __global__ void probe_mma(const inputs *in, outputs *out)
{
	uint4 left = in->a[threadIdx.x];
	float4 sums = in->d[threadIdx.x];
	uint32_t a[4] = { left.x, left.y, left.z, left.w };
	uint32_t b[2] = { in->b[threadIdx.x].x, in->b[threadIdx.x].y };
	float d[4] = { sums.x, sums.y, sums.z, sums.w };

	if (bf16)
		kvp_mma_bf16(d, a, b);
	else
		kvp_mma_f16(d, a, b);
	for (int i = 0; i < 4; i++)
		out->of[threadIdx.x][i] = kvp_float_bits(d[i]);
}

/* Each bit of a lane's number and of an element's adds its stride to the place in the matrix. */
static int place_of(int lane, int element, const int (&strides)[8])
{
	int place = 0;

	for (int bit = 0; bit < 8; bit++)
		place += ((element * NR_LANES + lane) >> bit & 1) * strides[bit];
	return place;
}

template <bool bf16> static void expect_mma(const inputs &in, int lane, uint32_t *out)
{
	/* Places in A and D are 16 column + row, and in B 8 row + column. */
	static const int wide[8] = { 32, 64, 1, 2, 4, 16, 8, 128 };
	static const int narrow[8] = { 16, 32, 1, 2, 4, 8, 64, 0 };
	auto widen = bf16 ? kvp_bf16_to_float : kvp_f16_to_float;
	double a[16 * 16], b[16 * 8];

	for (int i = 0; i < 16 * 16; i++)
		a[place_of(i / 8, i % 8, wide)] = widen(half_at(in.a, i));
	for (int i = 0; i < 16 * 8; i++)
		b[place_of(i / 4, i % 4, narrow)] = widen(half_at(in.b, i));
	for (int i = 0; i < 4; i++) {
		int row = place_of(lane, i, wide) % 16, column = place_of(lane, i, wide) / 16;
		double sum = ((const float *)&in.d[lane])[i];

		for (int k = 0; k < 16; k++)
			sum += a[16 * k + row] * b[8 * k + column];
		out[i] = kvp_float_bits(sum);
	}
}

/* The last two are 0: one is a denormal, and the other the weight of a masked token. */
static __global__ void probe_exp2(const inputs *in, outputs *out)
{
	float x = in->d[threadIdx.x].x;
	float powers[4] = { x, 30 * x, x * x * -0.5f - 127, -INFINITY };

	for (int i = 0; i < 4; i++)
		out->of[threadIdx.x][i] = kvp_float_bits(kvp_exp2(powers[i]));
}

static void expect_exp2(const inputs &in, int lane, uint32_t *out)
{
	out[0] = kvp_float_bits(pow(2, (double)in.d[lane].x));
	out[1] = kvp_float_bits(pow(2, (double)(30 * in.d[lane].x)));
}

static __global__ void probe_and_or(const inputs *in, outputs *out)
{
	uint4 words = in->a[threadIdx.x];

	out->of[threadIdx.x][0] = kvp_and_or(words.x, words.y, words.z);
	out->of[threadIdx.x][1] = kvp_and_or(words.w, 0x000f000f, 0x64006400);
}

static void expect_and_or(const inputs &in, int lane, uint32_t *out)
{
	out[0] = (in.a[lane].x & in.a[lane].y) | in.a[lane].z;
	for (int i = 0; i < 2; i++)
		set_half(out, 2 + i, kvp_float_to_f16(1024 + half_at(&in.a[lane].w, i) % 16));
}

static __global__ void probe_shuffles(const inputs *in, outputs *out)
{
	uint32_t value = in->b[threadIdx.x].x, *mine = out->of[threadIdx.x];

	mine[0] = __shfl_sync(WHOLE_WARP, value, 3 * threadIdx.x);
	mine[1] = __shfl_xor_sync(WHOLE_WARP, value, 5);
	mine[2] = __any_sync(WHOLE_WARP, threadIdx.x == 7) != 0;
	mine[3] = __all_sync(WHOLE_WARP, threadIdx.x != 7) != 0;
}

static void expect_shuffles(const inputs &in, int lane, uint32_t *out)
{
	out[0] = in.b[3 * lane % NR_LANES].x;
	out[1] = in.b[lane ^ 5].x;
	out[2] = 1;
}

static __global__ void probe_bits(const inputs *in, outputs *out)
{
	uint2 words = in->b[threadIdx.x];
	uint32_t *mine = out->of[threadIdx.x];

	mine[0] = __ballot_sync(WHOLE_WARP, words.x % 2);
	mine[1] = __ffs(6u << threadIdx.x);
	mine[2] = __funnelshift_r(words.x, words.y, threadIdx.x + 32);
	mine[3] = __clz(threadIdx.x);
}

static void expect_bits(const inputs &in, int lane, uint32_t *out)
{
	for (int i = 0; i < NR_LANES; i++)
		out[0] += in.b[i].x % 2 << i;
	out[1] = lane < 31 ? lane + 2 : 0;
	out[2] = (in.b[lane].y * 0x100000000ull + in.b[lane].x) / (1ull << lane);
	for (out[3] = 32; lane; lane /= 2)
		out[3]--;
}

static __global__ void probe_halves(const inputs *in, outputs *out)
{
	const __half2 *pairs = (const __half2 *)&in->a[threadIdx.x];
	__half2 *mine = (__half2 *)out->of[threadIdx.x];
	float4 floats = in->d[threadIdx.x];

	mine[0] = __hsub2(pairs[0], pairs[1]);
	mine[2] = __floats2half2_rn(floats.x, floats.y);
	*(__nv_bfloat162 *)&mine[3] = __floats2bfloat162_rn(floats.x, floats.y);
}

static void expect_halves(const inputs &in, int lane, uint32_t *out)
{
	auto value = [&](int i) { return (double)kvp_f16_to_float(half_at(&in.a[lane], i)); };

	for (int i = 0; i < 2; i++) {
		float single = i ? in.d[lane].y : in.d[lane].x;

		set_half(out, i, kvp_float_to_f16(value(i) - value(2 + i)));
		set_half(out, 4 + i, kvp_float_to_f16(single));
		set_half(out, 6 + i, kvp_float_to_bf16(single));
	}
}

#endif
