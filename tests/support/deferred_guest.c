/* deferred_guest.c - an engine's stream and memory on the deferred backend's device. */
#include "tests/support/deferred_device.h"

struct kvp_guest {
	struct queue queue;
};

static int guest_open(uint32_t device, kvp_error_fn *set_error, struct kvp_guest **out)
{
	(void)device, (void)set_error;
	*out = test_alloc(0, sizeof(**out));
	queue_open(&(*out)->queue);
	return 0;
}

static void guest_close(struct kvp_guest *guest)
{
	queue_close(&guest->queue);
	free(guest);
}

static void *guest_stream(struct kvp_guest *guest)
{
	return &guest->queue;
}

static const char *guest_device_name(struct kvp_guest *guest)
{
	(void)guest;
	return "deferred emulation";
}

static int guest_wait(struct kvp_guest *guest)
{
	queue_drain(&guest->queue);
	return 0;
}

static int guest_alloc(struct kvp_guest *guest, size_t len_bytes, bool dma, void **out)
{
	*out = device_alloc(dma ? MEMORY_DMA : MEMORY_GUEST, len_bytes, guest);
	return 0;
}

static void guest_free(struct kvp_guest *guest, void *base, bool dma)
{
	guest_wait(guest);
	device_free(dma ? MEMORY_DMA : MEMORY_GUEST, base, 0);
}

static int guest_upload(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	device_lock();
	guest_wait(guest);
	memcpy(device_reach(to, len_bytes), from, len_bytes);
	device_unlock();
	return 0;
}

static int guest_download(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	device_lock();
	guest_wait(guest);
	memcpy(to, device_reach(from, len_bytes), len_bytes);
	device_unlock();
	return 0;
}

static int guest_copy(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	struct work *work = copy_work(&(struct kvp_copy){ to, from, len_bytes }, 1);

	device_lock();
	kvp_list_add_tail(&guest->queue.works, &work->link);
	device_unlock();
	return 0;
}

/* A read has no effect but to fail where there is no memory. */
static int guest_read(struct kvp_guest *guest, const void *from, size_t len_bytes)
{
	(void)guest;
	device_reach(from, len_bytes);
	return 0;
}

const struct kvp_guest_ops deferred_guest_ops = {
	.open = guest_open,
	.close = guest_close,
	.stream = guest_stream,
	.device_name = guest_device_name,
	.alloc = guest_alloc,
	.free = guest_free,
	.upload = guest_upload,
	.download = guest_download,
	.copy = guest_copy,
	.read = guest_read,
	.wait = guest_wait,
};
