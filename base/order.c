/* order.c - sort and select among 64-bit keys. */
#include "base/order.h"

#include "base/random.h"
#include "base/util.h"

static size_t run_end(const uint64_t *keys, size_t first, size_t nr_keys)
{
	size_t end = kvp_min(first + 1, nr_keys);

	while (end < nr_keys && keys[end - 1] <= keys[end])
		end++;
	return end;
}

static void merge(uint64_t *to, const uint64_t *a, const uint64_t *b, const uint64_t *b_end)
{
	const uint64_t *a_end = b;

	while (a < a_end && b < b_end) {
		size_t from_b = *b < *a;

		*to++ = kvp_min(*a, *b);
		a += 1 - from_b;
		b += from_b;
	}
	memcpy(to, a, (a_end - a) * sizeof(*a));
	memcpy(to + (a_end - a), b, (b_end - b) * sizeof(*b));
}

void kvp_sort(uint64_t *keys, uint64_t *spare, size_t nr_keys)
{
	uint64_t *from = keys, *to = spare;

	while (run_end(from, 0, nr_keys) < nr_keys) {
		uint64_t *merged = to;

		for (size_t first = 0, end; first < nr_keys; first = end) {
			size_t middle = run_end(from, first, nr_keys);

			end = run_end(from, middle, nr_keys);
			merge(to + first, from + first, from + middle, from + end);
		}
		to = from;
		from = merged;
	}
	if (from != keys)
		memcpy(keys, from, nr_keys * sizeof(*keys));
}

/* Moves the keys below @bound to the front, without a branch to mispredict. Returns how many. */
static size_t partition(uint64_t *keys, size_t nr_keys, uint64_t bound)
{
	size_t nr_below = 0;

	for (size_t i = 0; i < nr_keys; i++) {
		uint64_t key = keys[i];

		keys[i] = keys[nr_below];
		keys[nr_below] = key;
		nr_below += key < bound;
	}
	return nr_below;
}

uint64_t kvp_select(uint64_t *keys, size_t nr_keys, size_t nth)
{
	uint64_t random = nr_keys, lowest = UINT64_MAX;

	while (nth) {
		uint64_t pivot = keys[kvp_random_below(&random, kvp_min(nr_keys, UINT32_MAX))];
		size_t nr_passed = partition(keys, nr_keys, pivot);

		if (nth < nr_passed) {
			nr_keys = nr_passed;
			continue;
		}
		/* The pivot is the least: pass its equals, or they would stall the search. */
		if (!nr_passed) {
			nr_passed =
				pivot == UINT64_MAX ? nr_keys : partition(keys, nr_keys, pivot + 1);
			if (nth < nr_passed)
				return pivot;
		}
		keys += nr_passed;
		nr_keys -= nr_passed;
		nth -= nr_passed;
	}
	for (size_t i = 0; i < nr_keys; i++)
		lowest = kvp_min(lowest, keys[i]);
	return lowest;
}
