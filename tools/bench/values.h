/* values.h - the values that servers are raced on, and the caller's buffers for them. */
#ifndef KVP_TOOLS_BENCH_VALUES_H
#define KVP_TOOLS_BENCH_VALUES_H

#include <stdbool.h>
#include <stdint.h>

#define KVP_BENCH_KEY_BYTES 16

/*
 * Values are the same noise, with their key stamped on every 4 KiB and at their end. So making
 * one, and seeing that each page of it has arrived, take a small part of a copy's time.
 */
struct kvp_bench_values {
	uint32_t len_bytes; /* a multiple of 8 */
	uint32_t nr_keys;
	uint32_t nr_buffers;
	uint64_t *buffers; /* [nr_buffers + 1][len_bytes / 8]; the last is for comparisons */

	/* For the next burst. */
	bool in_order; /* or else keys are at random */
	bool thorough; /* compare every byte, not only the stamps */
	uint16_t generation; /* in each stamp, so that an earlier value does not pass */
	uint64_t nr_drawn;
};

/* Destroy them even after an error. */
int kvp_bench_values_init(struct kvp_bench_values *values, uint32_t len_bytes, uint32_t nr_keys,
			  uint32_t nr_buffers);
void kvp_bench_values_destroy(struct kvp_bench_values *values);

void *kvp_bench_values_buffer(const struct kvp_bench_values *values, uint32_t index);

/* Draws a key and writes its @name. Buffer @index then has its value for a put, or has not. */
uint32_t kvp_bench_values_draw(struct kvp_bench_values *values, uint32_t index, bool put,
			       char name[KVP_BENCH_KEY_BYTES]);

/* Fails unless buffer @index has the value of @key. */
int kvp_bench_values_check(const struct kvp_bench_values *values, uint32_t index, uint32_t key);

#endif
