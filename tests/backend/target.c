/* target.c - the backend under test, and memory that it can reach. */
#include "tests/backend/target.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/support/deferred.h"

/* The CPU rounds queries and weights to 16-bit integers for quantized pages. */
static const struct tolerance cpu_tolerance = { .output = 2e-5, .mass = 1e-4, .edited = 1e-3 };

/* Sums in another order, and fused, can tip a code that lies halfway. */
static const struct tolerance cuda_tolerance = {
	.output = 2e-5,
	.mass = 1e-4,
	.edited = 2e-5,
	.rounding = 0x1p-16,
	.narrow_rows = 32,
	.energy = 1e-5,
	.coding = 0.01,
};

#define SLOW_EFFORT 0.25
#define GPU_EFFORT 3

struct target target;

void describe_layout(const struct kvp_layout *layout, const char *format, ...)
{
	int len = snprintf(target.case_text, sizeof(target.case_text),
			   "page_tokens %u, key_dim %u, value_dim %u, ", layout->page_tokens,
			   layout->key_dim, layout->value_dim);
	va_list args;

	va_start(args, format);
	vsnprintf(target.case_text + len, sizeof(target.case_text) - len, format, args);
	va_end(args);
}

static void start(struct kvp_backend *backend, const char *kernel, double effort)
{
	target = (struct target){ backend, backend->ops, .tolerance = &cpu_tolerance,
				  .effort = effort };
	require_ok(kvp_kernel_find(kernel, &target.kernel));
}

static void open_cpu(const char *kernel)
{
	struct kvp_backend *backend;

	require_ok(kvp_backend_open_cpu(kernel, &backend));
	start(backend, kernel, 1);
}

void target_open_scalar(void)
{
	open_cpu("scalar");
}

void target_open_avx2(void)
{
	open_cpu("avx2");
}

static void open_guest(const struct kvp_guest_ops *ops, uint32_t device)
{
	target.guest_ops = ops;
	require_ok(ops->open(device, kvp_error_set, &target.guest));
}

void target_open_deferred(void)
{
	start(deferred_open(), NULL, SLOW_EFFORT);
	open_guest(&deferred_guest_ops, 0);
}

void target_open_cuda(void)
{
	const struct kvp_plugin *plugin;
	struct kvp_backend *backend;
	uint32_t device;

	require_ok(kvp_plugin_find("cuda", &plugin, &device));
	require_ok(plugin->open(device, kvp_error_set, &backend));
	/* The device rounds its transforms as this kernel does, so their steps agree. */
	start(backend, "scalar", GPU_EFFORT);
	target.tolerance = &cuda_tolerance;
	target.is_cuda = true;
	open_guest(plugin->guest, device);
	if (strcasestr(target.guest_ops->device_name(target.guest), "emulat"))
		target.effort = SLOW_EFFORT;
}

void target_close(void)
{
	if (target.guest)
		target.guest_ops->close(target.guest);
	target.ops->destroy(target.backend);
}

int effort(int count)
{
	return (int)ceil(count * target.effort);
}

struct kvp_order target_order(bool on_device)
{
	if (on_device)
		return (struct kvp_order){ KVP_QUEUE_CALLER,
					   .stream = target.guest_ops->stream(target.guest) };
	return (struct kvp_order){ .queue = KVP_QUEUE_COMPUTE };
}

void target_wait(const struct kvp_order *order)
{
	expect_msg(!target.ops->wait(target.backend, order->fence), "%s", kvp_error_message());
}

void target_forget(void *copy)
{
	if (copy)
		target.ops->forget(target.backend, copy);
}

struct buffer buffer_of(enum place place, void *host, size_t len_bytes)
{
	struct buffer buffer = { host, host, len_bytes, place };

	if (!host || target.backend->host_memory)
		buffer.place = IN_HOST;
	if (buffer.place == IN_DMA)
		require_ok(target.ops->dma_alloc(target.backend, len_bytes, &buffer.at));
	else if (buffer.place == IN_FRAMES)
		require_ok(target.ops->alloc(target.backend, len_bytes, &buffer.at));
	else if (buffer.place == IN_GUEST)
		require_ok(target.guest_ops->alloc(target.guest, len_bytes, false, &buffer.at));
	/* An arena is ready for the backend's own work at once, but not for the guest's. */
	if (buffer.place == IN_FRAMES && target.is_cuda)
		require_ok(target.ops->wait(target.backend, KVP_FENCE_ALL));
	buffer_send(&buffer);
	return buffer;
}

struct buffer buffer_make(enum place place, size_t len_bytes)
{
	return buffer_of(place, memset(test_alloc(len_bytes - 1, 1), POISON, len_bytes), len_bytes);
}

/* NULL if only the guest can reach them. Tests of other hooks thus do not depend on copy(). */
static void *bytes_of(const struct buffer *buffer)
{
	if (buffer->place == IN_DMA)
		return buffer->at;
	return target.is_cuda || buffer->place == IN_GUEST ?
		       NULL :
		       deferred_resolve(target.backend, buffer->at);
}

void buffer_send(const struct buffer *buffer)
{
	if (buffer->place == IN_HOST)
		return;
	if (bytes_of(buffer))
		memcpy(bytes_of(buffer), buffer->host, buffer->len_bytes);
	else
		require_ok(target.guest_ops->upload(target.guest, buffer->at, buffer->host,
						    buffer->len_bytes));
}

void buffer_fetch(const struct buffer *buffer)
{
	if (buffer->place == IN_HOST)
		return;
	if (bytes_of(buffer))
		memcpy(buffer->host, bytes_of(buffer), buffer->len_bytes);
	else
		require_ok(target.guest_ops->download(target.guest, buffer->host, buffer->at,
						      buffer->len_bytes));
}

void buffer_release(struct buffer *buffer)
{
	if (buffer->place == IN_DMA)
		target.ops->dma_free(target.backend, buffer->at, buffer->len_bytes);
	else if (buffer->place == IN_FRAMES)
		target.ops->free(target.backend, buffer->at, buffer->len_bytes, 0);
	else if (buffer->place == IN_GUEST)
		target.guest_ops->free(target.guest, buffer->at, false);
	*buffer = (struct buffer){ 0 };
}

void buffer_free(struct buffer *buffer)
{
	void *host = buffer->host;

	buffer_release(buffer);
	free(host);
}
