/*
 * device.h - borrow a GPU on any thread, and put its errors into words.
 *
 * The plug-in has a CUDA runtime of its own, so its last error is not the
 * engine's. The thread's context and capture mode are shared, and are put back.
 */
#ifndef KVP_PAGER_CUDA_DEVICE_H
#define KVP_PAGER_CUDA_DEVICE_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "base/util.h"
#include "pager/plugin.h"

/*
 * Lies between any two arenas, on the device and in RAM. Transfers join copies that
 * touch, and the runtime refuses a copy that runs from one allocation into the next.
 */
#define KVP_GAP_BYTES 256

struct kvp_device {
	uint32_t index;
	uint32_t nr_multiprocessors;
	kvp_error_fn *set_error;
	CUcontext context; /* the primary one, which the engine uses too */
	CUresult (*get_context)(CUcontext *out);
	CUresult (*set_context)(CUcontext context);
};

/* What a thread had before it entered. */
struct kvp_visit {
	CUcontext context;
	enum cudaStreamCaptureMode capture_mode;
	bool has_switched;
	bool has_relaxed;
};

/* -ENODEV, with the cause, unless the kernels can run there. There is nothing to close. */
int kvp_device_find(struct kvp_device *device, uint32_t index, kvp_error_fn *set_error);

/* Fails only if the next call would too. kvp_device_leave() must follow even then. */
cudaError_t kvp_device_enter(const struct kvp_device *device, struct kvp_visit *visit);

/* Returns @error as 0 or a negative errno. Sets a message unless @failed_to is NULL. */
int kvp_device_leave(const struct kvp_device *device, struct kvp_visit *visit, cudaError_t error,
		     const char *failed_to);

static inline cudaError_t kvp_first_failure(cudaError_t first, cudaError_t second)
{
	return first ? first : second;
}

/* For a wait that guards the release of memory, where nobody can be told of a failure. */
#define kvp_insist(call) \
	do { \
		if (call) { \
			cudaGetLastError(); \
			(void)(call); \
		} \
	} while (0)

/* Extends @copy by @next if that carries on where it ends, on both sides. */
static inline bool kvp_copy_join(struct kvp_copy *copy, const struct kvp_copy *next)
{
	bool joins = copy->from && (const char *)copy->from + copy->len_bytes == next->from &&
		     (char *)copy->to + copy->len_bytes == next->to;

	copy->len_bytes += joins ? next->len_bytes : 0;
	return joins;
}

/* Its waiters sleep. */
cudaError_t kvp_event_create(cudaEvent_t *out);

/* Even when this fails the work has ended, unless the device is lost. */
cudaError_t kvp_event_wait(cudaEvent_t event);

/* Page-locked memory that kernels reach at the host's address, and that suits direct I/O. */
cudaError_t kvp_pinned_alloc(size_t len_bytes, void **out);
/* NULL is ignored. */
void kvp_pinned_free(void *base, size_t len_bytes);

#endif
