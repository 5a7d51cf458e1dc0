/* runtime.cpp - the lock, the errors, and the tests' control over both. */
#include "tests/emulator/runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <mutex>

#include "tests/emulator/block.h"
#include "tests/emulator/memory.h"

namespace emu
{

static uint64_t setting(const char *name, uint64_t otherwise)
{
	const char *text = getenv(name);

	return text ? strtoull(text, nullptr, 0) : otherwise;
}

static runtime_state first_state()
{
	runtime_state state = {};

	seed_order(setting("KVP_EMU_SEED", 1));
	state.eager = setting("KVP_EMU_EAGER", 0);
	state.nr_multiprocessors = setting("KVP_EMU_MULTIPROCESSORS", 4);
	state.nr_devices = MAX_DEVICES;
	state.major = 8;
	state.memory_bytes = (uint64_t)4 << 30;
	return state;
}

runtime_state runtime = first_state();
static thread_local cudaError_t last_error;
static std::mutex mutex;

/* Each is the count of calls at which it happens. */
static struct {
	uint64_t fail_at, skip_at;
	bool sticky;
} plans[KVP_EMU_NR_CALLS];

void fault(const char *format, ...)
{
	char message[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	fprintf(stderr, "CUDA emulator: %s\n", message);
	abort();
}

locked::locked()
{
	mutex.lock();
}

locked::~locked()
{
	heap_close();
	mutex.unlock();
}

static bool count_to_failure(kvp_emu_call kind)
{
	if (++runtime.counts.calls[kind] != plans[kind].fail_at)
		return false;
	runtime.counts.failures++;
	if (plans[kind].sticky)
		runtime.sticky_error = cudaErrorIllegalAddress;
	return true;
}

cudaError_t admit(kvp_emu_call kind)
{
	bool fails = kind != NEVER_FAILS && count_to_failure(KVP_EMU_ANY);

	if (kind != NEVER_FAILS && kind != KVP_EMU_ANY && count_to_failure(kind))
		fails = true;
	if (runtime.no_driver)
		return cudaErrorInsufficientDriver;
	if (runtime.sticky_error || !fails)
		return runtime.sticky_error;
	if (kind == KVP_EMU_ALLOC || kind == KVP_EMU_HOST_ALLOC)
		return cudaErrorMemoryAllocation;
	return kind == KVP_EMU_LAUNCH ? cudaErrorLaunchOutOfResources : cudaErrorUnknown;
}

bool is_skipped(kvp_emu_call kind, const void *caller)
{
	return runtime.counts.calls[kind] == plans[kind].skip_at || is_caller_skipped(caller);
}

cudaError_t remember(cudaError_t error)
{
	if (error && error != cudaErrorNotReady)
		last_error = error;
	return error;
}

static void plan_failure(kvp_emu_call kind, uint64_t nth, bool sticky)
{
	plans[kind].fail_at = nth ? runtime.counts.calls[kind] + nth : 0;
	plans[kind].sticky = sticky;
}

static void plan_skip(kvp_emu_call kind, uint64_t nth)
{
	plans[kind].skip_at = nth ? runtime.counts.calls[kind] + nth : 0;
}

static void recover()
{
	if (runtime.sticky_error)
		drain_all();
	runtime.sticky_error = last_error = cudaSuccess;
	for (auto &plan : plans)
		plan = {};
	skip_site(nullptr);
}

static void get(kvp_emu_settings *out)
{
	*out = runtime;
}

static void set(const kvp_emu_settings *settings)
{
	if (settings->nr_devices > MAX_DEVICES)
		fault("there can be at most %d devices", MAX_DEVICES);
	(kvp_emu_settings &)runtime = *settings;
}

static void count(kvp_emu_counts *out)
{
	*out = runtime.counts;
	out->thread_device = has_context() ? current_device() : -1;
}

template <auto function, typename... Args> static auto under_lock(Args... args)
{
	locked lock;

	return function(args...);
}

} // namespace emu

using namespace emu;

extern "C" const struct kvp_emu kvp_emu = {
	under_lock<seed_order>,	  under_lock<get>,	  under_lock<set>,
	under_lock<plan_failure>, under_lock<recover>,	  under_lock<plan_skip>,
	under_lock<skip_site>,	  under_lock<list_sites>, under_lock<count>,
};

cudaError_t cudaGetLastError()
{
	cudaError_t error = call(NEVER_FAILS, [] { return last_error; });

	last_error = cudaSuccess;
	return error;
}

struct error_text {
	cudaError_t error;
	const char *name, *meaning;
};

#define ERROR_TEXT(error, meaning) \
	{ \
		error, #error, meaning \
	}

static const error_text &text_of(cudaError_t error)
{
	static const error_text texts[] = {
		ERROR_TEXT(cudaErrorUnknown, "unknown error"),
		ERROR_TEXT(cudaSuccess, "no error"),
		ERROR_TEXT(cudaErrorInvalidValue, "invalid argument"),
		ERROR_TEXT(cudaErrorMemoryAllocation, "out of memory"),
		ERROR_TEXT(cudaErrorInvalidConfiguration, "invalid configuration argument"),
		ERROR_TEXT(cudaErrorInsufficientDriver,
			   "CUDA driver version is insufficient for CUDA runtime version"),
		ERROR_TEXT(cudaErrorNoDevice, "no CUDA-capable device is detected"),
		ERROR_TEXT(cudaErrorInvalidDevice, "invalid device ordinal"),
		ERROR_TEXT(cudaErrorInvalidResourceHandle, "invalid resource handle"),
		ERROR_TEXT(cudaErrorNotReady, "device not ready"),
		ERROR_TEXT(cudaErrorNotSupported, "operation not supported"),
		ERROR_TEXT(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
		ERROR_TEXT(cudaErrorLaunchOutOfResources,
			   "too many resources requested for launch"),
	};

	for (const error_text &text : texts)
		if (text.error == error)
			return text;
	return texts[0];
}

const char *cudaGetErrorName(cudaError_t error)
{
	return text_of(error).name;
}

const char *cudaGetErrorString(cudaError_t error)
{
	return text_of(error).meaning;
}
