/* guest.c - a stream and memory as an engine has them, for programs that play one. */
#include "pager/cuda/guest.h"

#include <errno.h>
#include <stdlib.h>

#include "kernels/cuda/launch.h"
#include "pager/cuda/device.h"

#define BOUNCE_BYTES MIB

struct kvp_guest {
	struct kvp_device device;
	struct kvp_cuda_queue queue;
	void *bounce; /* page-locked: a copy of other memory may wait for other streams */
	struct cudaDeviceProp properties;
};

static void guest_close(struct kvp_guest *guest)
{
	struct kvp_visit visit;

	kvp_device_enter(&guest->device, &visit);
	if (guest->queue.stream) {
		kvp_insist(cudaStreamSynchronize(guest->queue.stream));
		cudaStreamDestroy(guest->queue.stream);
	}
	kvp_pinned_free(guest->bounce, BOUNCE_BYTES);
	kvp_device_leave(&guest->device, &visit, cudaSuccess, NULL);
	free(guest);
}

static int guest_open(uint32_t index, kvp_error_fn *set_error, struct kvp_guest **out)
{
	struct kvp_device device;
	struct kvp_guest *guest;
	struct kvp_visit visit;
	cudaError_t error;
	int err = kvp_device_find(&device, index, set_error);

	if (err)
		return err;
	guest = calloc(1, sizeof(*guest));
	if (!guest) {
		set_error("out of memory for a guest");
		return -ENOMEM;
	}
	guest->device = device;
	guest->queue.nr_multiprocessors = device.nr_multiprocessors;
	error = kvp_device_enter(&device, &visit);
	if (!error)
		error = cudaGetDeviceProperties(&guest->properties, (int)index);
	if (!error)
		error = cudaStreamCreateWithFlags(&guest->queue.stream, cudaStreamNonBlocking);
	if (!error)
		error = kvp_pinned_alloc(BOUNCE_BYTES, &guest->bounce);
	err = kvp_device_leave(&device, &visit, error, "create a stream");
	if (err)
		guest_close(guest);
	else
		*out = guest;
	return err;
}

static void *guest_stream(struct kvp_guest *guest)
{
	return guest->queue.stream;
}

static const char *guest_device_name(struct kvp_guest *guest)
{
	return guest->properties.name;
}

static int guest_alloc(struct kvp_guest *guest, size_t len_bytes, bool dma, void **out)
{
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&guest->device, &visit);

	len_bytes = kvp_max(len_bytes, 1);
	if (!error)
		error = dma ? cudaHostAlloc(out, len_bytes, cudaHostAllocMapped) :
			      cudaMalloc(out, len_bytes);
	return kvp_device_leave(&guest->device, &visit, error, "allocate a tensor");
}

static void guest_free(struct kvp_guest *guest, void *base, bool dma)
{
	struct kvp_visit visit;

	kvp_device_enter(&guest->device, &visit);
	kvp_insist(cudaStreamSynchronize(guest->queue.stream));
	if (base)
		(dma ? cudaFreeHost : cudaFree)(base);
	kvp_device_leave(&guest->device, &visit, cudaSuccess, NULL);
}

static cudaError_t bounce(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes,
			  enum cudaMemcpyKind kind)
{
	bool uploads = kind == cudaMemcpyHostToDevice;
	cudaError_t error;

	if (uploads)
		memcpy(guest->bounce, from, len_bytes);
	error = cudaMemcpyAsync(uploads ? to : guest->bounce, uploads ? guest->bounce : from,
				len_bytes, kind, guest->queue.stream);
	if (!error)
		error = cudaStreamSynchronize(guest->queue.stream);
	if (!error && !uploads)
		memcpy(to, guest->bounce, len_bytes);
	return error;
}

static int copy_and_wait(struct kvp_guest *guest, char *to, const char *from, size_t len_bytes,
			 enum cudaMemcpyKind kind)
{
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&guest->device, &visit);

	for (size_t done = 0; !error && done < len_bytes; done += BOUNCE_BYTES)
		error = bounce(guest, to + done, from + done,
			       kvp_min(len_bytes - done, BOUNCE_BYTES), kind);
	return kvp_device_leave(&guest->device, &visit, error, "copy a tensor");
}

static int guest_upload(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	return copy_and_wait(guest, to, from, len_bytes, cudaMemcpyHostToDevice);
}

static int guest_download(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	return copy_and_wait(guest, to, from, len_bytes, cudaMemcpyDeviceToHost);
}

static int guest_copy(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes)
{
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&guest->device, &visit);

	if (!error)
		error = cudaMemcpyAsync(to, from, len_bytes, cudaMemcpyDefault,
					guest->queue.stream);
	return kvp_device_leave(&guest->device, &visit, error, "copy a tensor");
}

static int guest_read(struct kvp_guest *guest, const void *from, size_t len_bytes)
{
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&guest->device, &visit);

	if (!error)
		error = kvp_cuda_read(&guest->queue, from, len_bytes);
	return kvp_device_leave(&guest->device, &visit, error, "read a tensor");
}

static int guest_wait(struct kvp_guest *guest)
{
	struct kvp_visit visit;
	cudaError_t error = kvp_device_enter(&guest->device, &visit);

	if (!error)
		error = cudaStreamSynchronize(guest->queue.stream);
	return kvp_device_leave(&guest->device, &visit, error, "finish a stream's work");
}

const struct kvp_guest_ops kvp_cuda_guest_ops = {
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
