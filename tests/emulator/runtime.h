/*
 * runtime.h - what the parts of the fake CUDA runtime share.
 *
 * One lock covers everything, and queued work runs under it, on the thread that waits.
 */
#ifndef KVP_TESTS_EMULATOR_RUNTIME_H
#define KVP_TESTS_EMULATOR_RUNTIME_H

#include <functional>

#include "tests/emulator/control.h"
#include "tests/emulator/device.h"

namespace emu
{

constexpr int MAX_DEVICES = 2;
/* For calls that fail only after a sticky error. */
constexpr kvp_emu_call NEVER_FAILS = KVP_EMU_NR_CALLS;

struct runtime_state : kvp_emu_settings {
	cudaError_t sticky_error;
	kvp_emu_counts counts;
};

extern runtime_state runtime;

/* Holds the lock. Device memory is closed again when it goes. */
struct locked {
	locked();
	~locked();
	locked(const locked &) = delete;
};

/* Counts a call, and returns the error that it is to fail with. */
cudaError_t admit(kvp_emu_call kind);
/* Whether the call that was just admitted, and returns to @caller, is to do nothing. */
bool is_skipped(kvp_emu_call kind, const void *caller);
/* For cudaGetLastError(). */
cudaError_t remember(cudaError_t error);

/* The frame of every entry point. */
template <typename Body> static inline cudaError_t call(kvp_emu_call kind, Body body)
{
	locked lock;
	cudaError_t error = admit(kind);

	return remember(error ? error : body());
}

/* What releases a resource does so even after a sticky error, so that tests can count leaks. */
template <typename Body> static inline cudaError_t release_call(Body body)
{
	locked lock;
	cudaError_t error = body();

	return remember(runtime.sticky_error ? runtime.sticky_error : error);
}

/* A sticky error drops work, but not the allocator's @bookkeeping. */
void enqueue(cudaStream_t handle, std::function<void()> work, bool bookkeeping = false);
void drain(cudaStream_t handle);
void drain_all();
bool has_context();
int current_device();
int device_of(cudaStream_t handle);

} // namespace emu

#endif
