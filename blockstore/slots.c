/* slots.c - allocate space in the swap file. */
#include "blockstore/slots.h"

#include <assert.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

/* Once some hole will do, a search for a better one ends after this many units. */
#define SEARCH_UNITS (UINT64_C(1) << 16)

void kvp_slots_destroy(struct kvp_slots *slots)
{
	free(slots->used);
}

uint64_t kvp_slots_map_bytes(uint64_t nr_units)
{
	return kvp_div_up(nr_units, 64) * sizeof(uint64_t);
}

int kvp_slots_grow(struct kvp_slots *slots, uint64_t nr_units)
{
	uint64_t old_bytes = kvp_slots_map_bytes(slots->nr_units);
	uint64_t new_bytes = kvp_slots_map_bytes(nr_units);
	uint64_t *used = realloc(slots->used, new_bytes);

	if (!used)
		return kvp_fail(-ENOMEM, "out of memory for the swap map");
	memset((char *)used + old_bytes, 0, new_bytes - old_bytes);
	slots->used = used;
	slots->nr_units = nr_units;
	return 0;
}

/* The first unit in [@unit, @end) that is in use or free, as @used says; else @end. */
static uint64_t find(const struct kvp_slots *slots, uint64_t unit, uint64_t end, bool used)
{
	for (; unit < end; unit = (unit | 63) + 1) {
		uint64_t word = used ? slots->used[unit / 64] : ~slots->used[unit / 64];

		word >>= unit % 64;
		if (word)
			return kvp_min(unit + __builtin_ctzll(word), end);
	}
	return end;
}

static void flip(struct kvp_slots *slots, uint64_t unit, uint64_t nr_units)
{
	while (nr_units) {
		uint64_t nr_bits = kvp_min(nr_units, 64 - unit % 64);

		slots->used[unit / 64] ^= UINT64_MAX >> (64 - nr_bits) << unit % 64;
		unit += nr_bits;
		nr_units -= nr_bits;
	}
}

struct search {
	uint64_t slot_units;
	uint64_t wanted_units;
	uint64_t patience_units;
	uint64_t best_unit;
	uint64_t best_units;
};

/* Looks at the holes that start in [@unit, @end). */
static void search_holes(const struct kvp_slots *slots, struct search *search, uint64_t unit,
			 uint64_t end)
{
	while (unit < end && search->best_units < search->wanted_units) {
		uint64_t limit = end, hole, hole_end;

		if (search->best_units >= search->slot_units)
			limit = kvp_min(end, unit + search->patience_units);
		hole = find(slots, unit, limit, false);
		hole_end = hole;
		if (hole < limit)
			hole_end =
				find(slots, hole,
				     kvp_min(hole + search->wanted_units, slots->nr_units), true);
		if (search->best_units >= search->slot_units)
			search->patience_units =
				kvp_excess(search->patience_units, hole_end - unit);
		if (hole == limit)
			return;
		if (hole_end - hole > search->best_units) {
			search->best_unit = hole;
			search->best_units = hole_end - hole;
		}
		unit = hole_end;
	}
}

uint32_t kvp_slots_alloc(struct kvp_slots *slots, uint32_t slot_units, uint32_t nr_slots,
			 uint64_t *first_unit)
{
	struct search search = {
		.slot_units = slot_units,
		.wanted_units = (uint64_t)slot_units * nr_slots,
		.patience_units = SEARCH_UNITS,
	};
	uint64_t nr_units;

	if (slots->nr_units - slots->nr_used < slot_units)
		return 0;
	search_holes(slots, &search, slots->rover, slots->nr_units);
	search_holes(slots, &search, 0, slots->rover);
	nr_units = search.best_units / slot_units * slot_units;
	if (!nr_units)
		return 0;
	flip(slots, search.best_unit, nr_units);
	slots->nr_used += nr_units;
	slots->rover = search.best_unit + nr_units;
	*first_unit = search.best_unit;
	return nr_units / slot_units;
}

void kvp_slots_free(struct kvp_slots *slots, uint64_t first_unit, uint64_t nr_units)
{
	assert(find(slots, first_unit, first_unit + nr_units, false) == first_unit + nr_units);
	flip(slots, first_unit, nr_units);
	slots->nr_used -= nr_units;
}
