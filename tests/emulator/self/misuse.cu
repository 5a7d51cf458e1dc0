/* misuse.cu - what a device leaves undefined ends the process. Each case also runs unharmed. */
#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/self/support.h"

template <typename Kernel, typename... Args>
static void run(Kernel kernel, size_t shared_bytes, Args... args)
{
	require_cuda(kvp_launch(kernel, 1, 64, shared_bytes, nullptr, args...));
	require_cuda(cudaDeviceSynchronize());
}

static void require_caught(const char *cause, void (*body)(bool harmed))
{
	require_death(cause, [=] { body(true); });
	body(false);
}

static __global__ void shuffle_apart(bool apart)
{
	if (apart && threadIdx.x % 2)
		__shfl_sync(~0u, 1, 0);
	else
		__shfl_sync(~0u, 2, 0);
}

static __global__ void sync_apart(bool apart)
{
	if (apart && threadIdx.x < 32) {
		__syncthreads();
		return;
	}
	__syncthreads();
}

static __global__ void wait_apart(uint32_t mask)
{
	if (threadIdx.x < 16)
		__syncwarp(mask);
	__syncthreads();
}

static __global__ void transpose_some(uint32_t nr_threads)
{
	if (threadIdx.x < nr_threads)
		kvp_transpose(0);
}

START_TEST(test_divergence_is_caught)
{
	require_caught("diverged", [](bool harmed) { run(shuffle_apart, 0, harmed); });
	require_caught("diverged", [](bool harmed) { run(sync_apart, 0, harmed); });
	require_caught("diverged", [](bool harmed) { run(wait_apart, 0, harmed ? ~0u : 0xffff); });
	require_caught("own mask", [](bool harmed) { run(wait_apart, 0, harmed ? 0xff : 0xffff); });
	require_caught("only the lanes", [](bool harmed) { run(transpose_some, 0, 32 - harmed); });
}
END_TEST

static __global__ void stage(const char *from, int to)
{
	if (!threadIdx.x)
		kvp_copy_async(kvp_shared_memory() + to, from);
	kvp_copy_commit();
	kvp_copy_wait<0>();
}

static __global__ void load_rows(const char *global)
{
	uint32_t rows[4];

	kvp_load_transposed(rows, global ? global : kvp_shared_memory());
}

START_TEST(test_wrappers_check_alignment_and_address_space)
{
	static char *device = device_array<char>(32), *pinned = pinned_array<char>(32);
	alignas(16) static const char host[16] = {};

	require_caught("not aligned", [](bool harmed) { run(stage, 32, device + 8 * harmed, 0); });
	require_caught("not aligned", [](bool harmed) { run(stage, 32, device, 8 * harmed); });
	require_caught("not in shared", [](bool harmed) { run(stage, 32 - harmed, device, 16); });
	require_caught("not in global",
		       [](bool harmed) { run(stage, 32, harmed ? host : pinned, 0); });
	require_caught("not in shared",
		       [](bool harmed) { run(load_rows, 16, harmed ? device : nullptr); });
}
END_TEST

static __global__ void store_shared(int index)
{
	if (!threadIdx.x)
		kvp_shared_memory()[index] = 1;
}

static __global__ void store(char *to)
{
	if (!threadIdx.x)
		*to = 1;
}

static void overrun_block(bool harmed)
{
	char *block = device_array<char>(100);

	run(store, 0, block + 99 + harmed);
	require_cuda(cudaFree(block));
}

/* The large blocks push the first out of quarantine. */
static void use_freed_block(bool harmed)
{
	char *block = device_array<char>(100);

	if (harmed)
		require_cuda(cudaFree(block));
	run(store, 0, block);
	for (int i = 0; i < 2; i++)
		require_cuda(cudaFree(device_array<char>(5 << 20)));
}

START_TEST(test_stray_stores_are_caught)
{
	const char *poisoned = emu::HAS_ASAN ? "use-after-poison" : nullptr;

	require_caught(poisoned ?: "wrote outside",
		       [](bool harmed) { run(store_shared, 128, 127 + harmed); });
	require_caught(emu::HAS_ASAN ? "AddressSanitizer" : "wrote outside", overrun_block);
	require_caught(poisoned ?: "after it was freed", use_freed_block);
}
END_TEST

START_TEST(test_kernel_cannot_reach_pageable_memory)
{
	require_caught("not in device or pinned memory", [](bool harmed) {
		std::vector<char> host(1);

		run(store, 0, harmed ? host.data() : pinned_array<char>(1));
	});
}
END_TEST

START_TEST(test_host_cannot_read_device_memory)
{
	require_caught("SEGV", [](bool harmed) {
		char *block = device_array<char>(1);

		run(store, 0, block);
		ck_assert_int_eq(harmed ? *block : download(block, 1)[0], 1);
	});
}
END_TEST

static __global__ void read_fresh(float *out)
{
	__shared__ float fixed[64];
	float *dynamic = (float *)kvp_shared_memory();

	out[threadIdx.x] = ((volatile float *)fixed)[threadIdx.x];
	out[64 + threadIdx.x] = dynamic[threadIdx.x];
	fixed[threadIdx.x] = dynamic[threadIdx.x] = 1;
}

START_TEST(test_fresh_memory_is_nan)
{
	float *out = device_array<float>(3 * 64);

	for (int launch = 0; launch < 2; launch++) {
		require_cuda(cudaMemsetAsync(out, 0, sizeof(float) * 2 * 64, nullptr));
		run(read_fresh, sizeof(float) * 64, out);
		for (float value : download(out, 3 * 64))
			ck_assert_float_nan(value);
	}
}
END_TEST

static void copy_in_direction(bool harmed)
{
	require_cuda(cudaMemcpyAsync(device_array<char>(8), pinned_array<char>(8), 8,
				     harmed ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, 0));
}

static void copy_length(bool harmed)
{
	download(device_array<char>(8), 8 + harmed);
}

static void use_stream(bool harmed)
{
	cudaStream_t stream;

	require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
	if (harmed)
		require_cuda(cudaStreamDestroy(stream));
	require_cuda(cudaStreamSynchronize(stream));
}

START_TEST(test_runtime_checks_its_arguments)
{
	require_caught("direction", copy_in_direction);
	require_caught("not in allocated", copy_length);
	require_caught("does not exist", use_stream);
}
END_TEST

struct large {
	char bytes[32768];
};

static __global__ void take_large(KVP_CONSTANT(large))
{
}

START_TEST(test_launch_limits_are_a_devices)
{
	auto launch = [](dim3 grid, dim3 block, size_t shared_bytes) {
		return kvp_launch(sync_apart, grid, block, shared_bytes, nullptr, false);
	};

	require_cuda(launch(dim3(1, 65535), 1024, 48 << 10));
	ck_assert_int_eq(launch(dim3(1, 65536), 1, 0), cudaErrorInvalidConfiguration);
	ck_assert_int_eq(launch(0, 1, 0), cudaErrorInvalidConfiguration);
	ck_assert_int_eq(launch(1, dim3(33, 32), 0), cudaErrorInvalidConfiguration);
	ck_assert_int_eq(launch(1, 1, 49 << 10), cudaErrorInvalidValue);
	ck_assert_int_eq(kvp_launch(take_large, 1, 1, 0, nullptr, large{}), cudaErrorInvalidValue);
}
END_TEST

void add_misuse_tests(Suite *suite)
{
	TCase *tcase = add_case(suite, "misuse");

	tcase_add_test(tcase, test_divergence_is_caught);
	tcase_add_test(tcase, test_wrappers_check_alignment_and_address_space);
	tcase_add_test(tcase, test_stray_stores_are_caught);
	add_test_if(emu::HAS_ASAN, "needs ASan", tcase, test_kernel_cannot_reach_pageable_memory);
	tcase_add_test(tcase, test_host_cannot_read_device_memory);
	tcase_add_test(tcase, test_fresh_memory_is_nan);
	tcase_add_test(tcase, test_runtime_checks_its_arguments);
	tcase_add_test(tcase, test_launch_limits_are_a_devices);
}
