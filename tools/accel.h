/* accel.h - a stream and memory on the pager's device, for commands that play an engine. */
#ifndef KVP_TOOLS_ACCEL_H
#define KVP_TOOLS_ACCEL_H

#include <stdbool.h>
#include <stddef.h>

/* For one thread at a time. Errors are left in kvp_last_error(). */
struct kvp_accel;

/* @device is as in struct kvp_config. */
int kvp_accel_open(const char *device, struct kvp_accel **out);
/* Waits for the stream. NULL is ignored. */
void kvp_accel_close(struct kvp_accel *gpu);

const char *kvp_accel_name(const struct kvp_accel *gpu);
bool kvp_accel_is_emulated(const struct kvp_accel *gpu);
void *kvp_accel_stream(const struct kvp_accel *gpu);

enum kvp_accel_memory {
	KVP_ACCEL_DEVICE,
	KVP_ACCEL_PINNED,
};

int kvp_accel_alloc(struct kvp_accel *gpu, enum kvp_accel_memory memory, size_t len_bytes,
		    void **out);
/* NULL is ignored. */
void kvp_accel_free(struct kvp_accel *gpu, enum kvp_accel_memory memory, void *base);

/* Queues a copy of host memory, which is free again on return. It seldom waits. */
int kvp_accel_send(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes);
/* Waits for the stream. */
int kvp_accel_fetch(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes);

/* These two queue work on memory from kvp_accel_alloc(). */
int kvp_accel_copy(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes);
int kvp_accel_read(struct kvp_accel *gpu, const void *from, size_t len_bytes);

/* With NULL there is nothing to wait for. */
int kvp_accel_wait(struct kvp_accel *gpu);

#endif
