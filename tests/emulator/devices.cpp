/* devices.cpp - what the fake devices say of themselves, and which one a thread has chosen. */
#include <cuda.h>
#include <string.h>

#include <utility>

#include "tests/emulator/runtime.h"

struct CUctx_st {
	int device;
};

namespace emu
{

static CUctx_st contexts[MAX_DEVICES] = { { 0 }, { 1 } };
static thread_local CUcontext current_context;
static thread_local cudaStreamCaptureMode capture_mode;

bool has_context()
{
	return current_context;
}

int current_device()
{
	return current_context ? current_context->device : 0;
}

static CUresult get_context(CUcontext *out)
{
	*out = current_context;
	return CUDA_SUCCESS;
}

static CUresult set_context(CUcontext context)
{
	current_context = context;
	return CUDA_SUCCESS;
}

static int attribute_of(cudaDeviceAttr attribute)
{
	switch (attribute) {
	case cudaDevAttrMultiProcessorCount:
		return runtime.nr_multiprocessors;
	case cudaDevAttrComputeCapabilityMajor:
		return runtime.major;
	case cudaDevAttrComputeCapabilityMinor:
		return runtime.minor;
	case cudaDevAttrMemoryPoolsSupported:
	case cudaDevAttrCanUseHostPointerForRegisteredMem:
		return 1;
	default:
		fault("the device attribute %d is not modelled", attribute);
	}
}

template <typename Body> static cudaError_t device_call(int device, kvp_emu_call kind, Body body)
{
	return call(kind, [&] {
		if (device < 0 || device >= runtime.nr_devices)
			return cudaErrorInvalidDevice;
		body();
		return cudaSuccess;
	});
}

} // namespace emu

using namespace emu;

cudaError_t cudaGetDeviceCount(int *count)
{
	return call(KVP_EMU_ANY, [&] {
		*count = runtime.nr_devices;
		return *count ? cudaSuccess : cudaErrorNoDevice;
	});
}

/* A thread can still choose its device after a sticky error. */
cudaError_t cudaSetDevice(int device)
{
	locked lock;

	if (runtime.no_driver)
		return remember(cudaErrorInsufficientDriver);
	if (device < 0 || device >= runtime.nr_devices)
		return remember(cudaErrorInvalidDevice);
	current_context = &contexts[device];
	return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device)
{
	return device_call(device, KVP_EMU_ANY, [&] { *value = attribute_of(attr); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
	return device_call(device, KVP_EMU_ANY, [&] {
		*prop = {};
		memcpy(prop->name, "emulator", sizeof("emulator"));
	});
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
	return device_call(current_device(), KVP_EMU_ANY, [&] {
		if (leastPriority)
			*leastPriority = 0;
		if (greatestPriority)
			*greatestPriority = -5;
	});
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr, unsigned,
					     unsigned long long,
					     cudaDriverEntryPointQueryResult *driverStatus)
{
	return call(KVP_EMU_ANY, [&] {
		if (strcmp(symbol, "cuCtxGetCurrent") == 0)
			*funcPtr = (void *)get_context;
		else if (strcmp(symbol, "cuCtxSetCurrent") == 0)
			*funcPtr = (void *)set_context;
		else
			fault("the driver's %s is not modelled", symbol);
		if (driverStatus)
			*driverStatus = cudaDriverEntryPointSuccess;
		return cudaSuccess;
	});
}

/* As with the real runtime, a thread without a context gets the first device's. */
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
	current_context = &contexts[current_device()];
	std::swap(*mode, capture_mode);
	return cudaSuccess;
}
