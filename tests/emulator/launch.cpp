/* launch.cpp - the launches that a device accepts. */
#include <vector>

#include "tests/emulator/block.h"
#include "tests/emulator/runtime.h"

namespace emu
{

constexpr uint32_t MAX_BLOCK_Z = 64;
constexpr uint32_t MAX_GRID_YZ = 65535;

static bool is_shape_valid(dim3 grid, dim3 block)
{
	uint64_t nr_threads = (uint64_t)block.x * block.y * block.z;

	return nr_threads && nr_threads <= MAX_THREADS && block.z <= MAX_BLOCK_Z && grid.x &&
	       grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= MAX_GRID_YZ &&
	       grid.z <= MAX_GRID_YZ;
}

cudaError_t launch(const bound_kernel &kernel, dim3 grid, dim3 block, size_t shared_bytes,
		   cudaStream_t stream)
{
	return call(KVP_EMU_LAUNCH, [&] {
		const char *first = (const char *)kernel.arguments;

		if (!is_shape_valid(grid, block))
			return cudaErrorInvalidConfiguration;
		if (kernel.len_bytes > MAX_ARGUMENT_BYTES || shared_bytes > MAX_SHARED_BYTES)
			return cudaErrorInvalidValue;
		if (device_of(stream) != current_device())
			return cudaErrorInvalidResourceHandle;
		enqueue(stream, [=, copy = std::vector(first, first + kernel.len_bytes)] {
			run_grid({ kernel.function, kernel.call, copy.data(), copy.size() }, grid,
				 block, shared_bytes);
		});
		return cudaSuccess;
	});
}

} // namespace emu
