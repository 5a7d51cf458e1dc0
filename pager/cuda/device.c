/* device.c - borrow a GPU on any thread, and put its errors into words. */
#include "pager/cuda/device.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/pages.h"

#define OLDEST_MAJOR 8
#define CONTEXT_CALLS_VERSION 4000

cudaError_t kvp_device_enter(const struct kvp_device *device, struct kvp_visit *visit)
{
	cudaError_t error;

	*visit = (struct kvp_visit){ .capture_mode = cudaStreamCaptureModeRelaxed };
	if (device->get_context(&visit->context))
		return cudaErrorDeviceUninitialized;
	visit->has_switched = !visit->context || visit->context != device->context;
	error = visit->has_switched ? cudaSetDevice((int)device->index) : cudaSuccess;
	if (error)
		return error;
	/*
	 * Otherwise our waits would break a graph that any other thread is capturing. On a
	 * thread without a context, this call would create one on device 0.
	 */
	error = cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
	visit->has_relaxed = !error;
	return error;
}

static int report(const struct kvp_device *device, cudaError_t error, const char *failed_to)
{
	if (error == cudaErrorStreamCaptureUnsupported || error == cudaErrorStreamCaptureImplicit) {
		device->set_error("the sequence's stream is being captured; a pager's calls cannot "
				  "be part of a CUDA graph");
		return -ENOTSUP;
	}
	if (failed_to)
		device->set_error("cuda:%u failed to %s: %s (%s)", device->index, failed_to,
				  cudaGetErrorString(error), cudaGetErrorName(error));
	return error == cudaErrorMemoryAllocation ? -ENOMEM : -EIO;
}

int kvp_device_leave(const struct kvp_device *device, struct kvp_visit *visit, cudaError_t error,
		     const char *failed_to)
{
	if (visit->has_relaxed)
		cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
	/* By context: cudaSetDevice(0) would create one for a thread that had none. */
	if (visit->has_switched)
		device->set_context(visit->context);
	if (!error)
		return 0;
	/* Or the next launch would report it again. */
	cudaGetLastError();
	return report(device, error, failed_to);
}

static int refuse(const struct kvp_device *device, cudaError_t error)
{
	bool lacks_driver = error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary;

	cudaGetLastError();
	if (lacks_driver)
		device->set_error("cuda:%u needs an NVIDIA driver for CUDA %d or later: %s (%s)",
				  device->index, CUDART_VERSION / 1000, cudaGetErrorString(error),
				  cudaGetErrorName(error));
	else
		device->set_error("cuda:%u is not available: %s (%s)", device->index,
				  cudaGetErrorString(error), cudaGetErrorName(error));
	return -ENODEV;
}

static int check_features(struct kvp_device *device)
{
	int major, minor, has_pools, shares_addresses, nr_multiprocessors;
	const struct {
		enum cudaDeviceAttr attribute;
		int *value;
	} questions[] = {
		{ cudaDevAttrComputeCapabilityMajor, &major },
		{ cudaDevAttrComputeCapabilityMinor, &minor },
		{ cudaDevAttrMemoryPoolsSupported, &has_pools },
		{ cudaDevAttrCanUseHostPointerForRegisteredMem, &shares_addresses },
		{ cudaDevAttrMultiProcessorCount, &nr_multiprocessors },
	};

	for (size_t i = 0; i < ARRAY_SIZE(questions); i++) {
		cudaError_t error = cudaDeviceGetAttribute(
			questions[i].value, questions[i].attribute, (int)device->index);

		if (error)
			return refuse(device, error);
	}
	device->nr_multiprocessors = nr_multiprocessors;
	if (major < OLDEST_MAJOR)
		device->set_error("cuda:%u has compute capability %d.%d; kvpager needs %d.0",
				  device->index, major, minor, OLDEST_MAJOR);
	else if (!has_pools || !shares_addresses)
		device->set_error("cuda:%u has no %s", device->index,
				  has_pools ? "direct access to page-locked memory" :
					      "stream-ordered allocator");
	else
		return 0;
	return -ENODEV;
}

static cudaError_t find_driver_call(const char *name, void *out)
{
	enum cudaDriverEntryPointQueryResult result;
	void *address = NULL;
	cudaError_t error = cudaGetDriverEntryPointByVersion(name, &address, CONTEXT_CALLS_VERSION,
							     cudaEnableDefault, &result);

	memcpy(out, &address, sizeof(address));
	return error || address ? error : cudaErrorSymbolNotFound;
}

static cudaError_t find_context(struct kvp_device *device)
{
	cudaError_t error = find_driver_call("cuCtxGetCurrent", &device->get_context);
	struct kvp_visit visit;

	if (!error)
		error = find_driver_call("cuCtxSetCurrent", &device->set_context);
	if (error)
		return error;
	error = kvp_device_enter(device, &visit);
	if (!error && device->get_context(&device->context))
		error = cudaErrorDeviceUninitialized;
	kvp_device_leave(device, &visit, error, NULL);
	return error;
}

int kvp_device_find(struct kvp_device *device, uint32_t index, kvp_error_fn *set_error)
{
	int nr_devices, err;
	cudaError_t error = cudaGetDeviceCount(&nr_devices);

	*device = (struct kvp_device){ .index = index, .set_error = set_error };
	if (error)
		return refuse(device, error);
	if (index >= (uint32_t)nr_devices) {
		set_error("there is no cuda:%u; this process sees %d GPU%s", index, nr_devices,
			  nr_devices == 1 ? "" : "s");
		return -ENODEV;
	}
	err = check_features(device);
	if (err)
		return err;
	error = find_context(device);
	return error ? refuse(device, error) : 0;
}

cudaError_t kvp_event_create(cudaEvent_t *out)
{
	return cudaEventCreateWithFlags(out, cudaEventDisableTiming | cudaEventBlockingSync);
}

cudaError_t kvp_event_wait(cudaEvent_t event)
{
	cudaError_t error = cudaEventSynchronize(event);

	/* The caller is about to reuse the memory that the work refers to. */
	if (error)
		cudaEventSynchronize(event);
	return error;
}

/* cudaHostAlloc() promises neither the alignment nor a mapping that direct I/O accepts. */
cudaError_t kvp_pinned_alloc(size_t len_bytes, void **out)
{
	void *base = kvp_pages_map(len_bytes + KVP_GAP_BYTES);
	cudaError_t error;

	if (!base)
		return cudaErrorMemoryAllocation;
	error = cudaHostRegister(base, len_bytes, cudaHostRegisterMapped);
	if (error)
		munmap(base, len_bytes + KVP_GAP_BYTES);
	else
		*out = base;
	return error;
}

void kvp_pinned_free(void *base, size_t len_bytes)
{
	if (!base)
		return;
	cudaHostUnregister(base);
	munmap(base, len_bytes + KVP_GAP_BYTES);
}
