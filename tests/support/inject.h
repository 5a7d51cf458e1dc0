/*
 * inject.h - fail the library's Nth allocation or I/O, on whichever thread makes it.
 *
 * faults.mk sends the library's calls here, and no others.
 */
#ifndef KVP_TESTS_SUPPORT_INJECT_H
#define KVP_TESTS_SUPPORT_INJECT_H

#include <stdbool.h>
#include <stdint.h>

enum fault {
	FAULT_NONE,
	FAULT_RESOURCE, /* the heap, a mapping, a thread, a descriptor or a device's memory */
	FAULT_IO, /* a transfer, a sync or a change of a file's size */
	FAULT_SHORT, /* a transfer moves only a part */
	FAULT_ZEROS, /* a read succeeds, with zeros */
};

/* The @nth chance for @fault from now is taken, counting from 1. If @lasts, so is each later one.
 */
void inject_start(enum fault fault, uint32_t nth, bool lasts);
void inject_stop(void);

/* While it is paused, no chance is counted. */
void inject_pause(bool paused);

/* Since the latest start. */
bool inject_has_struck(void);

/* Counts a chance for @fault, and says whether to fail. */
bool inject_strikes(enum fault fault);

/* Has @hook run whenever the library naps on this thread, as between stints. NULL ends that. */
void inject_into_naps(void (*hook)(void *arg), void *arg);

/* What the library holds of each. */
struct holdings {
	int64_t nr_blocks;
	int64_t mapped_bytes;
	int64_t nr_threads;
	int64_t nr_descriptors; /* of the whole process */
};

struct holdings inject_holdings(void);

#endif
