/* fuzz.h - what a target is, and what it is written with. */
#ifndef KVP_TESTS_FUZZ_HARNESS_FUZZ_H
#define KVP_TESTS_FUZZ_HARNESS_FUZZ_H

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

/* What is left of an input. Past its end it reads as zeros. */
struct input {
	const uint8_t *at;
	size_t len_bytes;
};

struct target {
	const char *name;
	uint32_t quick_runs; /* of make test-fuzz */
	uint32_t max_bytes;
	const char *const *seeds; /* optional, as is the next; both end with NULL */
	const char *const *words;
	void (*start)(void); /* optional. It may call add_seed() */
	void (*run)(struct input input);
};

#define TEXTS(...) \
	(const char *const[]) \
	{ \
		__VA_ARGS__, NULL \
	}

extern const struct target address_target, client_target, epoch_target, folder_target, http_target,
	native_target, options_target, policy_target, projections_target, remote_target,
	resp_scan_target, resp_target, settings_target, size_target, store_target, text_target,
	times_target, trace_target, url_target;

/* ---- entry.c ---- */

void add_seed(const void *bytes, size_t len_bytes);

__attribute__((format(printf, 3, 4), noreturn)) void fail_at(const char *file, int line,
							     const char *format, ...);

#define require_msg(condition, ...) \
	((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define require(condition) require_msg(condition, "%s", #condition)
#define require_ok(call) require_msg(!(call), "%s: %s", #call, kvp_error_message())

/* Each run starts without a message, and a call that fails must leave one. */
#define require_cause(err) require_msg(!(err) || *kvp_error_message(), "an error has no message")

/* ---- input.c ---- */

struct input take_bytes(struct input *input, size_t len_bytes);
/* Little-endian, of up to 8 bytes. */
uint64_t take_number(struct input *input, size_t len_bytes);
/* Up to the next NUL, in memory of just that size, which the caller frees. */
char *take_text(struct input *input);

/* Of just that size, so that ASan sees a step past the end. */
void *allocate(size_t len_bytes);

/* Puts the bytes in the process's one file in memory, and returns that file's path. */
const char *as_file(const void *bytes, size_t len_bytes);

/* Bytes that are gathered with stdio. Flushing @out brings the other two up to date. */
struct stream {
	FILE *out;
	char *bytes;
	size_t len_bytes;
};

void stream_open(struct stream *stream);
void stream_close(struct stream *stream);
/* Also closes it. */
void stream_add_as_seed(struct stream *stream);

/* ---- fence.c ---- */

/* The socket that the library's client gets at its next attempt to connect, or -1 for none. */
extern int fence_dialled_fd;

#endif
