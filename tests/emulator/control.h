/*
 * control.h - how tests steer the emulator.
 *
 * The emulated plug-in exports KVP_EMU_SYMBOL, a const struct kvp_emu, and the real
 * one does not. The environment gives the first KVP_EMU_SEED, KVP_EMU_EAGER and
 * KVP_EMU_MULTIPROCESSORS, and sites.cpp reads two more for scripts/mutate_cuda.py.
 * What CUDA leaves undefined ends the process with a message.
 */
#ifndef KVP_TESTS_EMULATOR_CONTROL_H
#define KVP_TESTS_EMULATOR_CONTROL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KVP_EMU_SYMBOL "kvp_emu"

enum kvp_emu_call {
	KVP_EMU_ANY, /* but queries and the calls that only release */
	KVP_EMU_LAUNCH, /* of a kernel or a product */
	KVP_EMU_ALLOC, /* of device memory */
	KVP_EMU_HOST_ALLOC,
	KVP_EMU_COPY,
	KVP_EMU_DEPENDENCY, /* cudaStreamWaitEvent() */
	KVP_EMU_SYNC, /* of an event, a stream or the device */
	KVP_EMU_NR_CALLS,
};

enum kvp_emu_site_kind {
	KVP_EMU_BLOCK_BARRIER,
	KVP_EMU_WARP_BARRIER,
	KVP_EMU_COPY_WAIT,
};

/* A line of a kernel that orders memory. */
struct kvp_emu_site {
	enum kvp_emu_site_kind kind;
	int line;
	const char *file;
};

struct kvp_emu_counts {
	uint64_t calls[KVP_EMU_NR_CALLS];
	uint64_t blocking_calls; /* that may wait for a real device, even if this one was idle */
	uint64_t to_device_bytes, to_host_bytes; /* by the runtime's copies, not by kernels */
	uint64_t failures; /* that fail_call() caused */
	/* What is held now. */
	uint64_t device_bytes, pinned_bytes, nr_streams, nr_events; /* pools count in full */
	int thread_device; /* the caller's; -1 if it has no context */
};

struct kvp_emu_settings {
	/* Work runs when it is queued, the other extreme from running when it is waited for. */
	bool eager;
	bool no_driver, no_cublas;
	int nr_devices; /* at most 2, as at first */
	int major, minor; /* of the compute capability */
	uint32_t nr_multiprocessors;
	uint64_t memory_bytes; /* of all devices together */
	void *capturing_stream; /* NULL for none. Work that is queued on it ends the process. */
};

struct kvp_emu {
	/* Decides the order of blocks, warps and lanes. */
	void (*seed)(uint64_t seed);
	void (*get)(struct kvp_emu_settings *out);
	void (*set)(const struct kvp_emu_settings *settings);

	/*
	 * The @nth such call from now fails and does nothing; 1 is the next, 0 none. With
	 * @sticky, as after a fault in a kernel, queued work is lost and all later calls fail.
	 */
	void (*fail_call)(enum kvp_emu_call call, uint64_t nth, bool sticky);
	/* Ends a sticky error, as no real device would, and cancels failures and skips. */
	void (*recover)(void);

	/* The @nth dependency or synchronization from now succeeds and does nothing. */
	void (*skip_call)(enum kvp_emu_call call, uint64_t nth);
	/* Kernels pass over @site; NULL for none. */
	void (*skip_site)(const struct kvp_emu_site *site);
	/* Stores at most @max of the sites that have run, and returns how many there are. */
	uint32_t (*sites)(struct kvp_emu_site *out, uint32_t max);

	void (*count)(struct kvp_emu_counts *out);
};

#endif
