/* device.h - what kernels compiled for the CPU ask of the emulator. */
#ifndef KVP_TESTS_EMULATOR_DEVICE_H
#define KVP_TESTS_EMULATOR_DEVICE_H

#include <cuda_runtime_api.h>
#include <stdint.h>

namespace emu
{

constexpr uint32_t WARP_LANES = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

/* As a default argument, where the caller is. */
struct place {
	const char *file;
	int line;

	place(const char *in_file = __builtin_FILE(), int at_line = __builtin_LINE())
	    : file(in_file), line(at_line)
	{
	}
};

/* A kernel with its arguments. */
struct bound_kernel {
	const void *function;
	void (*call)(const void *function, const void *arguments);
	const void *arguments;
	size_t len_bytes;
};

cudaError_t launch(const bound_kernel &kernel, dim3 grid, dim3 block, size_t shared_bytes,
		   cudaStream_t stream);

/* These do not change while a thread runs, so the compiler may keep them. */
__attribute__((const)) uint32_t thread_index(int axis);
__attribute__((const)) uint32_t block_index(int axis);
__attribute__((const)) uint32_t block_size(int axis);
__attribute__((const)) uint32_t grid_size(int axis);
__attribute__((const)) uint32_t lane_index();
__attribute__((const)) char *shared_memory();
uint32_t shared_address(const void *pointer);

void sync_block(place at);
void sync_warp(uint32_t mask, place at);

/* A lane outside @mask, or one that has exited, gives garbage. */
uint64_t shuffle(uint32_t mask, uint64_t value, uint32_t from_lane, place at);
uint32_t ballot(uint32_t mask, bool predicate, place at);

void load_transposed(uint32_t (&out)[4], const void *row, place at);
uint32_t transpose(uint32_t pair, place at);
void multiply(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool bf16, place at);

void copy_async(void *to, const void *from, place at);
void copy_commit();
void copy_wait(uint32_t nr_left, place at);

[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

} // namespace emu

#endif
