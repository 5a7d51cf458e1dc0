/* order.cu - a kernel that lacks a barrier or a wait is found out, and one that has them is not. */
#include <algorithm>
#include <numeric>
#include <set>

#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/self/support.h"

constexpr int NR_THREADS = 64;
constexpr int NR_WORDS = 4 * NR_THREADS;
constexpr int NR_SEEDS = 20;

static __global__ void reverse_block(const int *in, int *out)
{
	__shared__ int words[NR_WORDS];

	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		words[i] = in[i];
	__syncthreads();
	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		out[i] = words[NR_WORDS - 1 - i];
}

static __global__ void reverse_warps(const int *in, int *out)
{
	int *words = (int *)kvp_shared_memory();

	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		words[i] = in[i];
	__syncwarp();
	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		out[NR_WORDS - 1 - (i ^ 31)] = words[i ^ 31];
}

/* The copy is in the older of two groups, so a wait that leaves both is too lax. */
template <int nr_left> static __global__ void reverse_staged(const int *in, int *out)
{
	int *words = (int *)kvp_shared_memory();
	int first = 4 * threadIdx.x;

	kvp_copy_async(words + first, in + first);
	kvp_copy_commit();
	kvp_copy_commit();
	kvp_copy_wait<nr_left>();
	for (int i = first; i < first + 4; i++)
		out[NR_WORDS - 1 - i] = words[i];
}

/* The shuffle lines the lanes up here, but on a device it orders no memory. */
static __global__ void reverse_after_shuffle(const int *in, int *out)
{
	int *words = (int *)kvp_shared_memory();
	int flip;

	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		words[i] = in[i];
	flip = __shfl_sync(~0u, threadIdx.x % 32, 31);
	__syncwarp();
	for (int i = threadIdx.x; i < NR_WORDS; i += NR_THREADS)
		out[NR_WORDS - 1 - (i ^ flip)] = words[i ^ flip];
}

typedef void reverser(const int *in, int *out);

static const struct {
	reverser *kernel;
	kvp_emu_site_kind kind;
} kernels[] = {
	{ reverse_block, KVP_EMU_BLOCK_BARRIER },
	{ reverse_warps, KVP_EMU_WARP_BARRIER },
	{ reverse_after_shuffle, KVP_EMU_WARP_BARRIER },
	{ reverse_staged<1>, KVP_EMU_COPY_WAIT },
};

static int count_right_seeds(reverser *kernel)
{
	std::vector<int> in(NR_WORDS);
	int nr_right = 0;

	std::iota(in.begin(), in.end(), 1);
	for (int seed = 0; seed < NR_SEEDS; seed++) {
		int *out = device_array<int>(NR_WORDS);

		kvp_emu.seed(seed);
		require_cuda(kvp_launch(kernel, 1, NR_THREADS, sizeof(int) * NR_WORDS, 0,
					upload(in), out));
		nr_right += std::equal(in.rbegin(), in.rend(), download(out, NR_WORDS).begin());
	}
	return nr_right;
}

static void run_whole_then_harm(int index)
{
	kvp_emu_site site;

	ck_assert_int_eq(count_right_seeds(kernels[index].kernel), NR_SEEDS);
	ck_assert_int_eq(kvp_emu.sites(&site, 1), 1);
	ck_assert_int_eq(site.kind, kernels[index].kind);
	kvp_emu.skip_site(&site);
}

START_TEST(test_removed_barrier_spoils_the_result)
{
	run_whole_then_harm(_i);
	ck_assert_int_eq(count_right_seeds(kernels[_i].kernel), 0);
}
END_TEST

START_TEST(test_removed_barrier_is_a_race)
{
	require_death("data race", [=] {
		run_whole_then_harm(_i);
		count_right_seeds(kernels[_i].kernel);
	});
	ck_assert_int_eq(count_right_seeds(kernels[_i].kernel), NR_SEEDS);
}
END_TEST

START_TEST(test_missing_copy_wait_spoils_the_result)
{
	run_whole_then_harm(3);
	ck_assert_int_eq(count_right_seeds(reverse_staged<1>), 0);
}
END_TEST

START_TEST(test_lax_copy_wait_spoils_the_result)
{
	ck_assert_int_eq(count_right_seeds(reverse_staged<0>), NR_SEEDS);
	ck_assert_int_eq(count_right_seeds(reverse_staged<2>), 0);
}
END_TEST

static __global__ void record_turns(int *nr_turns, int *turns)
{
	int block = blockIdx.y * gridDim.x + blockIdx.x;

	turns[atomicAdd(nr_turns, 1)] = block * NR_THREADS + threadIdx.y * blockDim.x + threadIdx.x;
}

static std::vector<int> turns_of(uint64_t seed)
{
	int *turns = device_array<int>(6 * NR_THREADS);

	kvp_emu.seed(seed);
	require_cuda(kvp_launch(record_turns, dim3(3, 2), dim3(16, 4), 0, 0,
				upload(std::vector{ 0 }), turns));
	return download(turns, 6 * NR_THREADS);
}

START_TEST(test_seed_decides_the_order_of_blocks_warps_and_lanes)
{
	std::set<int> blocks, warps, lanes;

	for (int seed = 0; seed < NR_SEEDS; seed++) {
		std::vector<int> turns = turns_of(seed);

		ck_assert(turns == turns_of(seed));
		blocks.insert(turns[0] / NR_THREADS);
		warps.insert(turns[0] % NR_THREADS / 32);
		lanes.insert(turns[0] % 32);
		std::sort(turns.begin(), turns.end());
		for (int i = 0; i < 6 * NR_THREADS; i++)
			ck_assert_int_eq(turns[i], i);
	}
	ck_assert(blocks.size() > 2 && warps.size() == 2 && lanes.size() > 2);
}
END_TEST

static __global__ void count_survivors(int *out)
{
	if (threadIdx.x % 3)
		return;
	out[threadIdx.x] = __builtin_popcount(__ballot_sync(~0u, true));
	atomicAdd(&out[1], 100);
	__syncthreads();
	out[threadIdx.x] += out[1];
}

START_TEST(test_nobody_waits_for_a_thread_that_exited)
{
	int *out = device_array<int>(40);

	for (int seed = 0; seed < NR_SEEDS; seed++) {
		kvp_emu.seed(seed);
		require_cuda(cudaMemsetAsync(out, 0, 40 * sizeof(int), nullptr));
		require_cuda(kvp_launch(count_survivors, 1, 40, 0, 0, out));
		ck_assert_int_eq(download(out, 40)[0], 1411);
		ck_assert_int_eq(download(out, 40)[39], 1403);
	}
}
END_TEST

void add_order_tests(Suite *suite)
{
	TCase *tcase = add_case(suite, "order");

	add_test_if(!emu::HAS_TSAN, "TSan reports the race first", tcase,
		    test_removed_barrier_spoils_the_result, 2);
	add_test_if(emu::HAS_TSAN, "needs TSan", tcase, test_removed_barrier_is_a_race, 3);
	tcase_add_test(tcase, test_missing_copy_wait_spoils_the_result);
	tcase_add_test(tcase, test_lax_copy_wait_spoils_the_result);
	tcase_add_test(tcase, test_seed_decides_the_order_of_blocks_warps_and_lanes);
	tcase_add_test(tcase, test_nobody_waits_for_a_thread_that_exited);
}
