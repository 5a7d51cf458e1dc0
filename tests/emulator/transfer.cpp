/* transfer.cpp - the runtime's copies and fills. */
#include <string.h>

#include <vector>

#include "tests/emulator/memory.h"
#include "tests/emulator/runtime.h"

namespace emu
{

static void need_direction(const void *to, const void *from, cudaMemcpyKind kind)
{
	bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
	bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;

	if (kind != cudaMemcpyDefault &&
	    (to_device != is_device(to) || from_device != is_device(from)))
		fault("the copy from %p to %p does not go in the direction %d", from, to, kind);
}

/* As with the driver, pageable memory is read or written before the call returns. */
static void queue_copy(void *to, const void *from, size_t len_bytes, cudaStream_t stream)
{
	bool is_staged = !is_global(from), is_awaited = !is_global(to);
	std::vector<char> staged;

	if (is_device(to) && !is_device(from))
		runtime.counts.to_device_bytes += len_bytes;
	if (is_device(from) && !is_device(to))
		runtime.counts.to_host_bytes += len_bytes;
	if (is_staged || is_awaited)
		runtime.counts.blocking_calls++;
	if (is_staged)
		staged.assign((const char *)from, (const char *)from + len_bytes);
	enqueue(stream, [=, bytes = std::move(staged)] {
		if (!is_staged)
			need_reachable(from, len_bytes, "a copy");
		if (!is_awaited)
			need_reachable(to, len_bytes, "a copy");
		memcpy(to, is_staged ? bytes.data() : from, len_bytes);
	});
	if (is_awaited)
		drain(stream);
}

} // namespace emu

using namespace emu;

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
			    cudaStream_t stream)
{
	return call(KVP_EMU_COPY, [&] {
		if (count) {
			need_direction(dst, src, kind);
			queue_copy(dst, src, count, stream);
		}
		return cudaSuccess;
	});
}

/* The copies of a batch have no order, so they run backwards. */
cudaError_t cudaMemcpyBatchAsync(void *const *dsts, const void *const *srcs, const size_t *sizes,
				 size_t count, cudaMemcpyAttributes *attrs, size_t *attrsIdxs,
				 size_t numAttrs, cudaStream_t stream)
{
	return call(KVP_EMU_COPY, [&] {
		if (!stream || stream == cudaStreamLegacy || !numAttrs || numAttrs > count ||
		    attrsIdxs[0] || attrs->srcAccessOrder == cudaMemcpySrcAccessOrderInvalid)
			return cudaErrorInvalidValue;
		for (size_t i = count; i--;)
			queue_copy(dsts[i], srcs[i], sizes[i], stream);
		return cudaSuccess;
	});
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
	return call(KVP_EMU_COPY, [&] {
		if (count && !is_global(devPtr))
			return cudaErrorInvalidValue;
		enqueue(stream, [=] {
			need_reachable(devPtr, count, "a fill");
			if (count)
				memset(devPtr, value, count);
		});
		return cudaSuccess;
	});
}
