/* values.c - the values that servers are raced on, and the caller's buffers for them. */
#include "tools/bench/values.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "tools/bench/memory.h"

#define PAGE_WORDS 512

static uint32_t nr_words(const struct kvp_bench_values *values)
{
	return values->len_bytes / sizeof(uint64_t);
}

int kvp_bench_values_init(struct kvp_bench_values *values, uint32_t len_bytes, uint32_t nr_keys,
			  uint32_t nr_buffers)
{
	*values = (struct kvp_bench_values){
		.len_bytes = len_bytes,
		.nr_keys = nr_keys,
		.nr_buffers = nr_buffers,
		.buffers = kvp_huge_alloc((uint64_t)(nr_buffers + 1) * len_bytes),
	};
	if (!values->buffers)
		return -ENOMEM;
	for (uint64_t i = 0; i < (uint64_t)(nr_buffers + 1) * nr_words(values); i++)
		values->buffers[i] = kvp_mix64(i % nr_words(values));
	return 0;
}

void kvp_bench_values_destroy(struct kvp_bench_values *values)
{
	free(values->buffers);
	values->buffers = NULL;
}

void *kvp_bench_values_buffer(const struct kvp_bench_values *values, uint32_t index)
{
	return values->buffers + (uint64_t)index * nr_words(values);
}

static uint64_t stamp_of(const struct kvp_bench_values *values, uint32_t key, uint32_t word)
{
	return ((uint64_t)key << 32 | word) + ((uint64_t)values->generation << 20);
}

static void stamp(const struct kvp_bench_values *values, uint64_t *words, uint32_t key)
{
	uint32_t last = nr_words(values) - 1;

	for (uint32_t i = 0; i < last; i += PAGE_WORDS)
		words[i] = stamp_of(values, key, i);
	words[last] = stamp_of(values, key, last);
}

uint32_t kvp_bench_values_draw(struct kvp_bench_values *values, uint32_t index, bool put,
			       char name[KVP_BENCH_KEY_BYTES])
{
	uint64_t *words = kvp_bench_values_buffer(values, index), count = values->nr_drawn++;
	uint32_t key = (values->in_order ? count : kvp_mix64(count)) % values->nr_keys;

	for (uint32_t i = 0; i < KVP_BENCH_KEY_BYTES; i++)
		name[i] = (char)('a' + ((uint64_t)key >> 4 * i & 15));
	if (put)
		stamp(values, words, key);
	else if (values->thorough)
		memset(words, 0xff, values->len_bytes);
	else
		words[0] = UINT64_MAX;
	return key;
}

int kvp_bench_values_check(const struct kvp_bench_values *values, uint32_t index, uint32_t key)
{
	const uint64_t *words = kvp_bench_values_buffer(values, index);
	uint64_t *expected = kvp_bench_values_buffer(values, values->nr_buffers);
	uint32_t last = nr_words(values) - 1;
	uint64_t differences = words[last] ^ stamp_of(values, key, last);

	for (uint32_t i = 0; i < last; i += PAGE_WORDS)
		differences |= words[i] ^ stamp_of(values, key, i);
	if (values->thorough) {
		stamp(values, expected, key);
		differences |= memcmp(words, expected, values->len_bytes) != 0;
	}
	return differences ? kvp_fail(-EIO, "value %u came back with other bytes", key) : 0;
}
