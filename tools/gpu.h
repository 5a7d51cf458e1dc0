/* gpu.h - a stream and memory on the pager's device, for commands that play an engine. */
#ifndef KVP_TOOLS_GPU_H
#define KVP_TOOLS_GPU_H

#include <stdbool.h>
#include <stddef.h>

/* For one thread at a time. Errors are left in kvp_last_error(). */
struct kvp_gpu;

/* @device is as in struct kvp_config. */
int kvp_gpu_open(const char *device, struct kvp_gpu **out);
/* Waits for the stream. NULL is ignored. */
void kvp_gpu_close(struct kvp_gpu *gpu);

const char *kvp_gpu_name(const struct kvp_gpu *gpu);
bool kvp_gpu_is_emulated(const struct kvp_gpu *gpu);
void *kvp_gpu_stream(const struct kvp_gpu *gpu);

enum kvp_gpu_memory {
	KVP_GPU_DEVICE,
	KVP_GPU_PINNED,
};

int kvp_gpu_alloc(struct kvp_gpu *gpu, enum kvp_gpu_memory memory, size_t len_bytes, void **out);
/* NULL is ignored. */
void kvp_gpu_free(struct kvp_gpu *gpu, enum kvp_gpu_memory memory, void *base);

/* Queues a copy of host memory, which is free again on return. It seldom waits. */
int kvp_gpu_send(struct kvp_gpu *gpu, void *to, const void *from, size_t len_bytes);
/* Waits for the stream. */
int kvp_gpu_fetch(struct kvp_gpu *gpu, void *to, const void *from, size_t len_bytes);

/* These two queue work on memory from kvp_gpu_alloc(). */
int kvp_gpu_copy(struct kvp_gpu *gpu, void *to, const void *from, size_t len_bytes);
int kvp_gpu_read(struct kvp_gpu *gpu, const void *from, size_t len_bytes);

/* With NULL there is nothing to wait for. */
int kvp_gpu_wait(struct kvp_gpu *gpu);

#endif
