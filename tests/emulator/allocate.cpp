/* allocate.cpp - the runtime's device memory, pools and pinned memory. */
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <map>

#include "tests/emulator/memory.h"
#include "tests/emulator/runtime.h"

namespace emu
{

/* The driver carves smaller pinned allocations out of larger ones, so they start mid-page. */
constexpr size_t WHOLE_PAGES_BYTES = 1 << 20;
constexpr size_t PAGE_BYTES = 4096;
constexpr size_t SMALL_OFFSET = 512;

struct memory_pool {
	size_t kept_bytes; /* for its next allocations */
	size_t unsettled_bytes; /* whose release is still queued, and which trimming must leave */
	bool is_destroyed;
};

struct allocation {
	size_t len_bytes;
	memory_pool *pool;
};

/* As the host sees it: a block is gone once its release is queued. */
static auto &allocations = *new std::map<void *, allocation>;
static auto &pools = *new std::map<cudaMemPool_t, memory_pool>;
static char *last_handle = (char *)0x1000;

static uint64_t free_bytes()
{
	return runtime.memory_bytes - std::min(runtime.memory_bytes, runtime.counts.device_bytes);
}

static memory_pool &find(cudaMemPool_t handle)
{
	if (!pools.count(handle) || pools[handle].is_destroyed)
		fault("the pool %p does not exist", handle);
	return pools[handle];
}

static char *take(size_t len_bytes, memory_pool *pool)
{
	size_t reused_bytes = pool ? std::min(len_bytes, pool->kept_bytes) : 0;
	char *base = len_bytes - reused_bytes <= free_bytes() ? heap_reserve(len_bytes) : nullptr;

	if (!base)
		return nullptr;
	allocations[base] = { len_bytes, pool };
	runtime.counts.device_bytes += len_bytes - reused_bytes;
	if (pool)
		pool->kept_bytes -= reused_bytes;
	return base;
}

/* After a sticky error, no queued work will use the memory. */
static void trim(memory_pool &pool, size_t keep_bytes)
{
	if (!runtime.sticky_error)
		keep_bytes = std::max(keep_bytes, pool.unsettled_bytes);
	keep_bytes = std::min(keep_bytes, pool.kept_bytes);
	runtime.counts.device_bytes -= pool.kept_bytes - keep_bytes;
	pool.kept_bytes = keep_bytes;
}

/* Returns what is left to do once the work before it has run. */
static std::function<void()> give_back(void *base)
{
	auto entry = allocations.extract(base);

	if (!entry)
		fault("%p is freed, but is no allocation of device memory", base);

	allocation block = entry.mapped();

	if (block.pool) {
		block.pool->kept_bytes += block.len_bytes;
		block.pool->unsettled_bytes += block.len_bytes;
	} else {
		runtime.counts.device_bytes -= block.len_bytes;
	}
	return [=] {
		heap_release((char *)base);
		if (block.pool)
			block.pool->unsettled_bytes -= block.len_bytes;
		if (block.pool && block.pool->is_destroyed)
			trim(*block.pool, 0);
	};
}

static void wait_for_device()
{
	runtime.counts.blocking_calls++;
	drain_all();
}

static void add_pinned(void *base, size_t len_bytes)
{
	runtime.counts.blocking_calls++;
	runtime.counts.pinned_bytes += len_bytes;
	pin(base, len_bytes);
}

static void remove_pinned(void *base)
{
	size_t len_bytes = unpin(base);

	if (!len_bytes)
		fault("%p is not the start of pinned memory", base);
	runtime.counts.pinned_bytes -= len_bytes;
}

} // namespace emu

using namespace emu;

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
	return call(KVP_EMU_ALLOC, [&] {
		char *base = take(size, nullptr);

		runtime.counts.blocking_calls++;
		if (!base)
			return cudaErrorMemoryAllocation;
		heap_commit(base);
		*devPtr = base;
		return cudaSuccess;
	});
}

cudaError_t cudaFree(void *devPtr)
{
	return release_call([&] {
		if (devPtr) {
			wait_for_device();
			give_back(devPtr)();
		}
		return cudaSuccess;
	});
}

cudaError_t cudaMallocFromPoolAsync(void **ptr, size_t size, cudaMemPool_t memPool,
				    cudaStream_t stream)
{
	return call(KVP_EMU_ALLOC, [&] {
		char *base = take(size, &find(memPool));

		if (!base)
			return cudaErrorMemoryAllocation;
		enqueue(
			stream, [=] { heap_commit(base); }, true);
		*ptr = base;
		return cudaSuccess;
	});
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream)
{
	return release_call([&] {
		if (devPtr)
			enqueue(hStream, give_back(devPtr), true);
		return cudaSuccess;
	});
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *memPool, const cudaMemPoolProps *poolProps)
{
	return call(KVP_EMU_ANY, [&] {
		if (poolProps->allocType != cudaMemAllocationTypePinned ||
		    poolProps->location.type != cudaMemLocationTypeDevice ||
		    (unsigned)poolProps->location.id >= MAX_DEVICES)
			return cudaErrorInvalidValue;
		*memPool = (cudaMemPool_t)++last_handle;
		pools[*memPool] = {};
		return cudaSuccess;
	});
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t memPool)
{
	return release_call([&] {
		trim(find(memPool), 0);
		find(memPool).is_destroyed = true;
		return cudaSuccess;
	});
}

/* Whatever its threshold, a pool keeps all that is freed until it is trimmed. */
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr, void *)
{
	return call(KVP_EMU_ANY, [&] {
		find(memPool);
		return cudaSuccess;
	});
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep)
{
	return release_call([&] {
		trim(find(memPool), minBytesToKeep);
		return cudaSuccess;
	});
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
	return call(KVP_EMU_ANY, [&] {
		*free = free_bytes();
		*total = runtime.memory_bytes;
		return cudaSuccess;
	});
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned)
{
	return call(KVP_EMU_HOST_ALLOC, [&] {
		size_t offset = size < WHOLE_PAGES_BYTES ? SMALL_OFFSET : 0;
		void *pages;

		if (!size)
			return cudaErrorInvalidValue;
		if (size > HEAP_BYTES || posix_memalign(&pages, PAGE_BYTES, offset + size))
			return cudaErrorMemoryAllocation;
		*pHost = memset((char *)pages + offset, GARBAGE, size);
		add_pinned(*pHost, size);
		return cudaSuccess;
	});
}

cudaError_t cudaFreeHost(void *ptr)
{
	return release_call([&] {
		if (ptr) {
			wait_for_device();
			remove_pinned(ptr);
			free((char *)ptr - (uintptr_t)ptr % PAGE_BYTES);
		}
		return cudaSuccess;
	});
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned)
{
	return call(KVP_EMU_HOST_ALLOC, [&] {
		if (!size || is_global(ptr))
			return cudaErrorInvalidValue;
		add_pinned(ptr, size);
		return cudaSuccess;
	});
}

/* Unlike cudaFreeHost(), it is not known to wait for work that uses the memory. */
cudaError_t cudaHostUnregister(void *ptr)
{
	return release_call([&] {
		runtime.counts.blocking_calls++;
		remove_pinned(ptr);
		return cudaSuccess;
	});
}
