/*
 * survival.h - count how many blocks of each class and age were wanted again, and how many not.
 *
 * It is a life table. A block that still waits, or that the history forgets, counts for
 * the ages that it has been through, and says nothing of later ones.
 */
#ifndef KVP_BLOCKSTORE_REUSE_SURVIVAL_H
#define KVP_BLOCKSTORE_REUSE_SURVIVAL_H

#include "blockstore/reuse/forecast.h"
#include "blockstore/reuse/history.h"

struct kvp_outcomes {
	float reused[KVP_NR_BANDS][KVP_NR_CLASSES];
	float passed[KVP_NR_BANDS][KVP_NR_CLASSES]; /* on to the next band */
};

/* All zeros is an empty table. Its counts are of weights. */
struct kvp_survival {
	uint32_t waiting[KVP_NR_BANDS][KVP_NR_CLASSES];
	/*
	 * The recent drain into the earlier, which are dropped when the two disagree. So does
	 * the time that blocks have waited, for which the recent passed are in debt meanwhile.
	 */
	struct kvp_outcomes recent, earlier;
	/* Sums over recent runs, of their weights and of the squares. */
	float run_weights[KVP_NR_CLASSES], run_squares[KVP_NR_CLASSES];
	float runs_per_weight[KVP_NR_CLASSES];
	float misjudged[KVP_NR_BANDS]; /* runs that did not do as the earlier ones had */
	float distrust; /* their share of recent reuse, from 0 to 1 */
	float drift; /* 1 while all reuse together is rising; then it fades */
	uint32_t faded_at;
	uint64_t nr_requests; /* that it has seen */
};

/* Of one class in one band, in runs, which are independent as blocks are not. */
struct kvp_tally {
	float reused, at_risk;
};

/* The blocks of a run share one fate, so it weighs about as the root of its length. */
unsigned kvp_survival_lightness(uint32_t nr_blocks);
void kvp_survival_note_run(struct kvp_survival *table, unsigned class, uint32_t nr_blocks);

/* Each use that enters leaves once. */
void kvp_survival_enter(struct kvp_survival *table, const struct kvp_use *use, uint32_t now);
void kvp_survival_leave(struct kvp_survival *table, const struct kvp_use *use, bool reused,
			uint32_t now);

/* All leave at once, without reuse. */
void kvp_survival_leave_all(struct kvp_survival *table, uint32_t now);

/* The clock has just reached @now. */
void kvp_survival_tick(struct kvp_survival *table, uint32_t now);

/* Lets old evidence count less, and none that the recent contradicts. */
void kvp_survival_fade(struct kvp_survival *table, uint32_t now);

static inline bool kvp_survival_has_seen(const struct kvp_survival *table, unsigned class)
{
	return table->runs_per_weight[class] > 0;
}

/* As of the last fading. */
struct kvp_tally kvp_survival_tally(const struct kvp_survival *table, unsigned class,
				    unsigned band);

/* Writes the forecast. Without a @table, from the priors alone. */
void kvp_forecast_fit(struct kvp_forecast *forecast, const struct kvp_survival *table);

#endif
