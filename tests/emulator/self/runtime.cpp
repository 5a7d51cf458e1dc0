/* runtime.cpp - the fake runtime's failures, counts and matrix products. */
#include <cublas_api.h>

#include "tests/emulator/self/support.h"

START_TEST(test_only_the_chosen_call_fails)
{
	void *block;

	kvp_emu.fail_call(KVP_EMU_ALLOC, 2, false);
	download(device_array<char>(8), 8);
	ck_assert_int_eq(cudaMalloc(&block, 8), cudaErrorMemoryAllocation);
	require_cuda(cudaMalloc(&block, 8));
	ck_assert_int_eq(cudaGetLastError(), cudaErrorMemoryAllocation);
	require_cuda(cudaGetLastError());
	ck_assert_int_eq(counts().failures, 1);
	ck_assert_int_eq(counts().device_bytes, 16);
}
END_TEST

START_TEST(test_sticky_error_stays_and_loses_queued_work)
{
	char *byte = upload(std::vector<char>{ 1 });

	require_cuda(cudaDeviceSynchronize());
	require_cuda(cudaMemsetAsync(byte, 2, 1, nullptr));
	kvp_emu.fail_call(KVP_EMU_ANY, 1, true);
	ck_assert_int_eq(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
	ck_assert_int_eq(cudaGetLastError(), cudaErrorIllegalAddress);
	ck_assert_int_eq(cudaStreamQuery(nullptr), cudaErrorIllegalAddress);
	kvp_emu.recover();
	ck_assert_int_eq(download(byte, 1)[0], 1);
}
END_TEST

START_TEST(test_device_memory_runs_out_and_is_reused)
{
	constexpr size_t limit_bytes = 3 << 20;
	kvp_emu_settings settings;
	char *first = device_array<char>(1);

	kvp_emu.get(&settings);
	settings.memory_bytes = limit_bytes;
	kvp_emu.set(&settings);
	for (size_t i = 1; i <= 20; i++) {
		char *block = device_array<char>(limit_bytes - 1000 * i);
		void *more;

		ck_assert_int_lt(block - first, 6 * limit_bytes);
		ck_assert_int_eq(cudaMalloc(&more, 1000 * i), cudaErrorMemoryAllocation);
		require_cuda(cudaFree(block));
	}
}
END_TEST

START_TEST(test_pageable_copies_count_as_blocking)
{
	char *device = device_array<char>(8), *pinned = pinned_array<char>(8);
	uint64_t before = counts().blocking_calls;

	require_cuda(cudaMemcpyAsync(device, pinned, 5, cudaMemcpyDefault, nullptr));
	ck_assert_int_eq(counts().blocking_calls, before);
	download(device, 3);
	ck_assert_int_eq(counts().blocking_calls, before + 1);
	ck_assert_int_eq(counts().to_device_bytes, 5);
	ck_assert_int_eq(counts().to_host_bytes, 3);
}
END_TEST

/* A has the columns (1 2) (3 4) (5 6) and B is (1 10 100) as a column, or both are transposed. */
START_TEST(test_products_are_column_major)
{
	cublasOperation_t operation = _i ? CUBLAS_OP_T : CUBLAS_OP_N;
	float *a = upload(_i ? std::vector<float>{ 1, 3, 5, 2, 4, 6 } :
			       std::vector<float>{ 1, 2, 3, 4, 5, 6 });
	float *b = upload(std::vector<float>{ 1, 10, 100, 0, 0, 1 });
	float *c = device_array<float>(4);
	cublasHandle_t handle;
	auto multiply = [&](int a_pitch, float alpha, float beta) {
		return cublasGemmStridedBatchedEx(handle, operation, operation, 2, 1, 3, &alpha, a,
						  CUDA_R_32F, a_pitch, 0, b, CUDA_R_32F, _i ? 1 : 3,
						  3, &beta, c, CUDA_R_32F, 2, 2, 2,
						  CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
	};

	ck_assert_int_eq(cublasCreate_v2(&handle), CUBLAS_STATUS_SUCCESS);
	ck_assert_int_eq(multiply(1 + _i, 1, 0), CUBLAS_STATUS_INVALID_VALUE);
	ck_assert_int_eq(multiply(2 + _i, 1, 0), CUBLAS_STATUS_SUCCESS);
	ck_assert(download(c, 4) == std::vector<float>({ 531, 642, 5, 6 }));
	ck_assert_int_eq(multiply(2 + _i, 3, -1), CUBLAS_STATUS_SUCCESS);
	ck_assert(download(c, 4) == std::vector<float>({ 1062, 1284, 10, 12 }));
	ck_assert_int_eq(cublasDestroy_v2(handle), CUBLAS_STATUS_SUCCESS);
}
END_TEST

void add_runtime_tests(Suite *suite)
{
	TCase *tcase = add_case(suite, "runtime");

	tcase_add_test(tcase, test_only_the_chosen_call_fails);
	tcase_add_test(tcase, test_sticky_error_stays_and_loses_queued_work);
	tcase_add_test(tcase, test_device_memory_runs_out_and_is_reused);
	tcase_add_test(tcase, test_pageable_copies_count_as_blocking);
	tcase_add_loop_test(tcase, test_products_are_column_major, 0, 2);
}
