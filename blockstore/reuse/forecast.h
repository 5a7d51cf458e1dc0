/* forecast.h - what a block is worth, by its class and age. Rankings see only this. */
#ifndef KVP_BLOCKSTORE_REUSE_FORECAST_H
#define KVP_BLOCKSTORE_REUSE_FORECAST_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/util.h"
#include "blockstore/reuse/learner.h"

#define KVP_NR_TURNS 5 /* 1, 2, up to 4, up to 8, and later */
#define KVP_NR_GROWTHS 3 /* whether a request added few, some or many blocks */
#define KVP_NR_POPULARITIES 6 /* by requests: as turns, but with one more step */

/* Stores keep these numbers, but only KVP_CLASS_NEVER means anything after a restart. */
enum kvp_class {
	/* A conversation's own blocks: [turn][growth]. */
	KVP_CLASS_TURN = 0,
	/* Blocks that conversations share: [popularity]. */
	KVP_CLASS_SHARED = KVP_CLASS_TURN + KVP_NR_TURNS * KVP_NR_GROWTHS,
	/* Values outside any prefix: [popularity]. */
	KVP_CLASS_SINGLE = KVP_CLASS_SHARED + KVP_NR_POPULARITIES,
	/* A request's last block, in traffic whose next turns leave that out. */
	KVP_CLASS_TAIL = KVP_CLASS_SINGLE + KVP_NR_POPULARITIES,
	/* Hinted: in a first turn, and later. */
	KVP_CLASS_LIKELY,
	KVP_CLASS_LIKELY_AGAIN,
	KVP_CLASS_NEVER,
	/* From before a restart. The learner gives it to no block, and forecasts the mean. */
	KVP_CLASS_RECOVERED,
	KVP_NR_CLASSES,
};

static inline bool kvp_class_is_shared(unsigned class)
{
	return class >= KVP_CLASS_SHARED && class < KVP_CLASS_SINGLE;
}

static inline bool kvp_class_is_single(unsigned class)
{
	return class >= KVP_CLASS_SINGLE && class < KVP_CLASS_TAIL;
}

/* Its blocks have been wanted by one request only. */
static inline bool kvp_class_is_first(unsigned class)
{
	return class < KVP_CLASS_TURN + KVP_NR_GROWTHS || class == KVP_CLASS_SINGLE ||
	       class == KVP_CLASS_LIKELY;
}

/*
 * Ages fall into bands. The first 2 * KVP_OCTAVE_BANDS are one request wide; from there
 * on, the width doubles every KVP_OCTAVE_BANDS. The last takes all greater ages.
 */
#define KVP_OCTAVE_SHIFT 1
#define KVP_OCTAVE_BANDS (1u << KVP_OCTAVE_SHIFT)
#define KVP_NR_BANDS ((30 - KVP_OCTAVE_SHIFT) * KVP_OCTAVE_BANDS)

/* The logarithm of a band's width. */
static inline unsigned kvp_band_level(unsigned band)
{
	return (unsigned)kvp_excess(band / KVP_OCTAVE_BANDS, 1);
}

/*
 * A band that is 2^level wide holds the times of one aligned stretch of that length,
 * so all its blocks move on to the next together, when @now enters a new stretch.
 */
static inline unsigned kvp_band_of(uint32_t time, uint32_t now)
{
	uint64_t age = (uint32_t)(now - time), steps;
	unsigned level = (unsigned)kvp_excess(63 - __builtin_clzll(age | 1), KVP_OCTAVE_SHIFT);

	steps = (age + (time & ((UINT64_C(1) << level) - 1))) >> level;
	return (unsigned)kvp_min(level * KVP_OCTAVE_BANDS + steps, KVP_NR_BANDS - 1);
}

/* Worth is the logarithm of the hits expected per request of waiting. Its steps in a doubling: */
#define KVP_WORTH_OCTAVE 6

/* The bounds that the evidence puts on a worth. */
struct kvp_worth {
	uint8_t low, high;
};

/* Only the learner writes, and nothing depends on the order in which its writes are seen. */
struct kvp_forecast {
	_Atomic uint32_t now;
	bool by_age_alone; /* never changes */
	_Atomic uint16_t worth[KVP_NR_CLASSES][KVP_NR_BANDS]; /* high << 8 | low */
};

static inline uint32_t kvp_forecast_now(const struct kvp_forecast *forecast)
{
	return atomic_load_explicit(&forecast->now, memory_order_relaxed);
}

static inline struct kvp_worth kvp_forecast_worth(const struct kvp_forecast *forecast,
						  unsigned class, unsigned band)
{
	uint16_t both = atomic_load_explicit(&forecast->worth[class][band], memory_order_relaxed);

	return (struct kvp_worth){ .low = both & UINT8_MAX, .high = both >> 8 };
}

static inline void kvp_forecast_set_worth(struct kvp_forecast *forecast, unsigned class,
					  unsigned band, struct kvp_worth worth)
{
	atomic_store_explicit(&forecast->worth[class][band], worth.high << 8 | worth.low,
			      memory_order_relaxed);
}

#endif
