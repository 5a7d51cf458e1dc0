/* accel.c - a stream and memory on the pager's device, for commands that play an engine. */
#include "tools/accel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "pager/plugin.h"

/* Holds what a decode step of a large batch sends, so that its layers need no wait. */
#define STAGING_BYTES (4 * MIB)
#define STAGING_ALIGN_BYTES 256

struct kvp_accel {
	const struct kvp_guest_ops *ops;
	struct kvp_guest *guest;
	void *staging; /* pinned */
	size_t staged_bytes; /* that queued copies may still read */
};

int kvp_accel_open(const char *device, struct kvp_accel **out)
{
	const struct kvp_plugin *plugin;
	struct kvp_accel *gpu;
	uint32_t number;
	int err = kvp_plugin_find(device, &plugin, &number);

	if (err)
		return err;
	gpu = calloc(1, sizeof(*gpu));
	if (!gpu)
		return kvp_fail(-ENOMEM, "out of memory for a stream");
	gpu->ops = plugin->guest;
	err = gpu->ops->open(number, kvp_error_set, &gpu->guest);
	if (err)
		goto free_gpu;
	err = kvp_accel_alloc(gpu, KVP_ACCEL_PINNED, STAGING_BYTES, &gpu->staging);
	if (err)
		goto close_guest;
	*out = gpu;
	return 0;

close_guest:
	gpu->ops->close(gpu->guest);
free_gpu:
	free(gpu);
	return err;
}

void kvp_accel_close(struct kvp_accel *gpu)
{
	if (!gpu)
		return;
	kvp_accel_free(gpu, KVP_ACCEL_PINNED, gpu->staging);
	gpu->ops->close(gpu->guest);
	free(gpu);
}

const char *kvp_accel_name(const struct kvp_accel *gpu)
{
	return gpu->ops->device_name(gpu->guest);
}

bool kvp_accel_is_emulated(const struct kvp_accel *gpu)
{
	return strcasestr(kvp_accel_name(gpu), "emulat");
}

void *kvp_accel_stream(const struct kvp_accel *gpu)
{
	return gpu->ops->stream(gpu->guest);
}

int kvp_accel_alloc(struct kvp_accel *gpu, enum kvp_accel_memory memory, size_t len_bytes,
		    void **out)
{
	return gpu->ops->alloc(gpu->guest, len_bytes, memory == KVP_ACCEL_PINNED, out);
}

void kvp_accel_free(struct kvp_accel *gpu, enum kvp_accel_memory memory, void *base)
{
	if (base)
		gpu->ops->free(gpu->guest, base, memory == KVP_ACCEL_PINNED);
}

int kvp_accel_send(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes)
{
	char *staged;
	int err;

	if (len_bytes > STAGING_BYTES)
		return gpu->ops->upload(gpu->guest, to, from, len_bytes);
	err = len_bytes > STAGING_BYTES - gpu->staged_bytes ? kvp_accel_wait(gpu) : 0;
	if (err)
		return err;
	staged = memcpy((char *)gpu->staging + gpu->staged_bytes, from, len_bytes);
	gpu->staged_bytes += kvp_round_up(len_bytes, STAGING_ALIGN_BYTES);
	return kvp_accel_copy(gpu, to, staged, len_bytes);
}

int kvp_accel_fetch(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes)
{
	return gpu->ops->download(gpu->guest, to, from, len_bytes);
}

int kvp_accel_copy(struct kvp_accel *gpu, void *to, const void *from, size_t len_bytes)
{
	return gpu->ops->copy(gpu->guest, to, from, len_bytes);
}

int kvp_accel_read(struct kvp_accel *gpu, const void *from, size_t len_bytes)
{
	return gpu->ops->read(gpu->guest, from, len_bytes);
}

int kvp_accel_wait(struct kvp_accel *gpu)
{
	if (!gpu)
		return 0;
	gpu->staged_bytes = 0;
	return gpu->ops->wait(gpu->guest);
}
