/*
 * plugin.h - a device backend that is loaded at run time.
 *
 * A plug-in shares internal structs with the library, so both must come from
 * the same release. It stays loaded once it has been.
 */
#ifndef KVP_PAGER_PLUGIN_H
#define KVP_PAGER_PLUGIN_H

#include "pager/backend.h"

/* Goes up when this file or backend.h changes, or a struct that they pass. */
#define KVP_PLUGIN_ABI 2
#define KVP_PLUGIN_SYMBOL "kvp_plugin"

/* A plug-in has no access to the library's error message but this. */
typedef void kvp_error_fn(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A stream on a device, as an engine has one. */
struct kvp_guest;

/*
 * Lets the load generator, the benchmarks and the tests play an engine without
 * linking a device's runtime. Each guest is for one thread at a time.
 */
struct kvp_guest_ops {
	int (*open)(uint32_t device, kvp_error_fn *set_error, struct kvp_guest **out);
	void (*close)(struct kvp_guest *guest);
	/* For kvp_seq_set_stream(). */
	void *(*stream)(struct kvp_guest *guest);
	const char *(*device_name)(struct kvp_guest *guest);

	/* Device memory or, if @dma, page-locked host memory. Freeing waits for the stream. */
	int (*alloc)(struct kvp_guest *guest, size_t len_bytes, bool dma, void **out);
	void (*free)(struct kvp_guest *guest, void *base, bool dma);
	/* Between any host memory and the device. Both wait for the stream, and for no other. */
	int (*upload)(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes);
	int (*download)(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes);
	/* These two only queue: one copy between memory from alloc(), and a plain read of it. */
	int (*copy)(struct kvp_guest *guest, void *to, const void *from, size_t len_bytes);
	int (*read)(struct kvp_guest *guest, const void *from, size_t len_bytes);
	int (*wait)(struct kvp_guest *guest);
};

struct kvp_plugin {
	uint32_t abi;
	const char *version; /* KVP_VERSION */
	/* -ENODEV, with the cause, if there is no driver or no such device. */
	int (*open)(uint32_t device, kvp_error_fn *set_error, struct kvp_backend **out);
	const struct kvp_guest_ops *guest;
};

/* Loads the plug-in for @name, which is "cuda" or "cuda:N". -ENODEV says why it is missing. */
int kvp_plugin_find(const char *name, const struct kvp_plugin **out, uint32_t *device);

#endif
