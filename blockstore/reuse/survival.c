/* survival.c - keep the life table as requests come. */
#include "blockstore/reuse/survival.h"

#include <math.h>
#include <string.h>

/* Evidence on an age halves in this many times that age, and no sooner than in MIN_HALF_LIFE. */
#define HALF_LIFE_AGES 8
#define MIN_HALF_LIFE 2048
/* Recent evidence becomes earlier evidence this many times as fast. */
#define RECENT_HASTE 64
/* Under full distrust, the earlier fades this many times as fast again. */
#define DISTRUST_HASTE 128
/* The standard deviations between recent and earlier outcomes that show a change of traffic. */
#define SURPRISE 3.0f
#define LEAST_SURPRISE_RATIO 1.5f
/* Likewise for more reuse in all classes and bands, when evicting young blocks is riskiest. */
#define DRIFT 2.6f
#define LEAST_DRIFT_RATIO 1.1f /* heavy traffic makes any trifle significant */
#define DRIFT_HALF_LIFE 256
#define RUN_MEMORY 256
/* Less counts as none, since denormals are slow. */
#define LEAST_COUNT 0x1p-10f

static unsigned weight_of(unsigned lightness)
{
	return 1u << (KVP_USE_MAX_LIGHTNESS - lightness);
}

unsigned kvp_survival_lightness(uint32_t nr_blocks)
{
	return (nr_blocks > 2) + (nr_blocks > 8) + (nr_blocks > 32);
}

void kvp_survival_note_run(struct kvp_survival *table, unsigned class, uint32_t nr_blocks)
{
	float weight = (float)nr_blocks * (float)weight_of(kvp_survival_lightness(nr_blocks));

	table->run_weights[class] += weight - table->run_weights[class] / RUN_MEMORY;
	table->run_squares[class] += weight * weight - table->run_squares[class] / RUN_MEMORY;
	table->runs_per_weight[class] = table->run_weights[class] / table->run_squares[class];
}

/* A block that waits has been at risk for the part of its band's stretch that has gone by. */
static float progress_of(unsigned band, uint32_t now)
{
	uint32_t stretch = 1u << kvp_band_level(band);

	return (float)((now & (stretch - 1)) + 1) / (float)stretch;
}

static float passing(const struct kvp_survival *table, unsigned class, unsigned band, uint32_t now)
{
	return (float)table->waiting[band][class] * progress_of(band, now);
}

void kvp_survival_enter(struct kvp_survival *table, const struct kvp_use *use, uint32_t now)
{
	table->waiting[kvp_band_of(use->time, now)][use->class] += weight_of(use->lightness);
}

void kvp_survival_leave(struct kvp_survival *table, const struct kvp_use *use, bool reused,
			uint32_t now)
{
	unsigned band = kvp_band_of(use->time, now);
	uint32_t *waiting = &table->waiting[band][use->class];
	uint32_t weight = kvp_min(weight_of(use->lightness), *waiting);

	*waiting -= weight;
	if (reused)
		table->recent.reused[band][use->class] += (float)weight;
	else if (band)
		table->recent.passed[band][use->class] += (float)weight * progress_of(band, now);
}

void kvp_survival_leave_all(struct kvp_survival *table, uint32_t now)
{
	for (unsigned band = 1; band < KVP_NR_BANDS; band++)
		for (unsigned class = 0; class < KVP_NR_CLASSES; ++class)
			table->recent.passed[band][class] += passing(table, class, band, now);
	memset(table->waiting, 0, sizeof(table->waiting));
}

/* The bands of every level whose stretch has ended move up by one. */
void kvp_survival_tick(struct kvp_survival *table, uint32_t now)
{
	unsigned level = __builtin_ctz(now | 1u << 31);
	unsigned top = kvp_min((level + 2) * KVP_OCTAVE_BANDS, KVP_NR_BANDS - 1);

	table->nr_requests++;
	for (unsigned band = 0; band < top; band++)
		for (unsigned class = 0; class < KVP_NR_CLASSES; ++class)
			table->recent.passed[band][class] +=
				(float)(int32_t)table->waiting[band][class];
	for (unsigned class = 0; class < KVP_NR_CLASSES; ++class)
		table->waiting[top][class] += table->waiting[top - 1][class];
	memmove(table->waiting[1], table->waiting[0], (top - 1) * sizeof(table->waiting[0]));
	memset(table->waiting[0], 0, sizeof(table->waiting[0]));
}

static struct kvp_tally recent_tally(const struct kvp_survival *table, unsigned class,
				     unsigned band)
{
	float reused = table->recent.reused[band][class], scale = table->runs_per_weight[class];
	float passed =
		table->recent.passed[band][class] + passing(table, class, band, table->faded_at);

	return (struct kvp_tally){ reused * scale, (reused + (passed > 0 ? passed : 0)) * scale };
}

static struct kvp_tally earlier_tally(const struct kvp_survival *table, unsigned class,
				      unsigned band)
{
	float reused = table->earlier.reused[band][class], scale = table->runs_per_weight[class];

	return (struct kvp_tally){ reused * scale,
				   (reused + table->earlier.passed[band][class]) * scale };
}

struct kvp_tally kvp_survival_tally(const struct kvp_survival *table, unsigned class, unsigned band)
{
	struct kvp_tally recent = recent_tally(table, class, band);
	struct kvp_tally earlier = earlier_tally(table, class, band);

	return (struct kvp_tally){ recent.reused + earlier.reused,
				   recent.at_risk + earlier.at_risk };
}

/* Recent reuse, and what the earlier would give, both scaled down for the earlier's own noise. */
struct comparison {
	float seen, due;
	float error; /* in runs */
};

static struct comparison compare(struct kvp_tally recent, struct kvp_tally earlier)
{
	float share, due;

	if (earlier.at_risk < 1)
		return (struct comparison){ 0 };
	share = recent.at_risk / earlier.at_risk;
	due = earlier.reused * share;
	return (struct comparison){ recent.reused / (1 + share), due / (1 + share),
				    fabsf(recent.reused - due) };
}

static void add(struct comparison *sum, struct comparison more)
{
	sum->seen += more.seen;
	sum->due += more.due;
}

/* The root of a count of rare events has a standard deviation of a half. */
static float deviations_of(struct comparison comparison)
{
	return 2 * (sqrtf(comparison.seen) - sqrtf(comparison.due));
}

static bool is_surprise(struct comparison comparison)
{
	return fabsf(deviations_of(comparison)) > SURPRISE &&
	       (comparison.seen > comparison.due * LEAST_SURPRISE_RATIO ||
		comparison.due > comparison.seen * LEAST_SURPRISE_RATIO);
}

/* What is @pending drains too, or the earlier would get reuse without the waiting beside it. */
static void drain(float *recent, float pending, float *earlier, float recent_kept,
		  float earlier_kept)
{
	float all = *recent + pending, drained = all > LEAST_COUNT ? all * (1 - recent_kept) : all;

	*recent -= drained;
	*earlier = (*earlier > LEAST_COUNT ? *earlier * earlier_kept : 0) + (all > 0 ? drained : 0);
}

/*
 * Returns the band's recent reuse. A change may show in one class, or only in all together,
 * or only in all bands: @overall gets what has not shown here.
 */
static float fade_band(struct kvp_survival *table, unsigned band, float half_lives,
		       struct comparison *overall)
{
	float recent_kept = exp2f(-half_lives * RECENT_HASTE);
	/* After a change, classes that the new traffic lacks are never contradicted. */
	float earlier_kept = exp2f(-half_lives * (1 + table->distrust * DISTRUST_HASTE));
	float misjudged = table->misjudged[band] * recent_kept, reused = 0;
	struct comparison together = { 0 };

	for (unsigned class = 0; class < KVP_NR_CLASSES; ++class) {
		struct kvp_tally recent;
		struct comparison own;
		float kept = earlier_kept;

		if (!kvp_survival_has_seen(table, class))
			continue;
		recent = recent_tally(table, class, band);
		own = compare(recent, earlier_tally(table, class, band));
		reused += recent.reused;
		if (is_surprise(own)) {
			misjudged += own.error;
			kept = 0;
		} else {
			add(&together, own);
		}
		drain(&table->recent.reused[band][class], 0, &table->earlier.reused[band][class],
		      recent_kept, kept);
		drain(&table->recent.passed[band][class],
		      passing(table, class, band, table->faded_at),
		      &table->earlier.passed[band][class], recent_kept, kept);
	}
	if (is_surprise(together))
		misjudged = fmaxf(misjudged, fabsf(together.seen - together.due));
	else
		add(overall, together);
	table->misjudged[band] = misjudged > LEAST_COUNT ? misjudged : 0;
	return reused;
}

void kvp_survival_fade(struct kvp_survival *table, uint32_t now)
{
	float elapsed = (float)(now - table->faded_at), reused = 0, misjudged = 0;
	struct comparison overall = { 0 };

	table->faded_at = now;
	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		float age = exp2f((float)band / KVP_OCTAVE_BANDS + KVP_OCTAVE_SHIFT - 1);

		reused += fade_band(table, band,
				    elapsed / fmaxf(age * HALF_LIFE_AGES, MIN_HALF_LIFE), &overall);
		misjudged += table->misjudged[band];
	}
	if (deviations_of(overall) > DRIFT && overall.seen > overall.due * LEAST_DRIFT_RATIO)
		table->drift = 1;
	else
		table->drift *= exp2f(-elapsed / DRIFT_HALF_LIFE);
	if (table->drift < LEAST_COUNT)
		table->drift = 0;
	table->distrust = misjudged / (misjudged + reused + 1);
}
