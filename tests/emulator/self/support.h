/* support.h - helpers for the emulator's own tests. */
#ifndef KVP_TESTS_EMULATOR_SELF_SUPPORT_H
#define KVP_TESTS_EMULATOR_SELF_SUPPORT_H

#include <check.h>
#include <cuda_runtime.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/control.h"
#include "tests/emulator/sanitizers.h"

extern "C" const struct kvp_emu kvp_emu;

#define require_cuda(call) ck_assert_int_eq(call, cudaSuccess)

void add_order_tests(Suite *suite);
void add_misuse_tests(Suite *suite);
void add_stream_tests(Suite *suite);
void add_runtime_tests(Suite *suite);

TCase *add_case(Suite *suite, const char *name);
/* Adds @test if this build @can run it, and counts it as skipped if not. */
void add_test_if(bool can, const char *reason, TCase *tcase, const TTest *test, int nr_loops = 1);

struct outcome {
	bool failed;
	std::string errors;
};

/* In a process of its own. */
outcome run_apart(const std::function<void()> &body);
void require_death(const char *cause, const std::function<void()> &body);

static inline kvp_emu_counts counts()
{
	kvp_emu_counts now;

	kvp_emu.count(&now);
	return now;
}

template <typename T> static inline T *device_array(size_t count)
{
	void *base;

	require_cuda(cudaMalloc(&base, count * sizeof(T)));
	return (T *)base;
}

template <typename T> static inline T *pinned_array(size_t count)
{
	void *base;

	require_cuda(cudaHostAlloc(&base, count * sizeof(T), cudaHostAllocMapped));
	return (T *)base;
}

template <typename T>
static inline std::vector<T> download(const T *from, size_t count, cudaStream_t stream = nullptr)
{
	std::vector<T> values(count);

	require_cuda(cudaMemcpyAsync(values.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost,
				     stream));
	return values;
}

template <typename T> static inline T *upload(const std::vector<T> &values)
{
	T *to = device_array<T>(values.size());

	require_cuda(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(T),
				     cudaMemcpyHostToDevice, nullptr));
	return to;
}

#endif
