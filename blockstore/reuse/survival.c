/* survival.c - keep the life table as requests come. */
#include "blockstore/reuse/survival.h"

#include <math.h>

/* Evidence on an age halves in this many times that age, and no sooner than in MIN_HALF_LIFE. */
#define HALF_LIFE_AGES 8
#define MIN_HALF_LIFE 2048
#define RUN_MEMORY 256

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
		table->reused[band][use->class] += (float)weight;
	else if (band)
		table->passed[band][use->class] += (float)weight / 2;
}

/* The bands of every level whose stretch has ended move up by one. */
void kvp_survival_tick(struct kvp_survival *table, uint32_t now)
{
	unsigned level = __builtin_ctz(now | 1u << 31);

	for (unsigned band = kvp_min((level + 2) * KVP_OCTAVE_BANDS, KVP_NR_BANDS - 1); band--;) {
		for (unsigned class = 0; class < KVP_NR_CLASSES; class ++) {
			uint32_t weight = table->waiting[band][class];

			table->passed[band][class] += (float)(int32_t)weight;
			table->waiting[band + 1][class] += weight;
			table->waiting[band][class] = 0;
		}
	}
}

static float fade(float count, float kept)
{
	return count > 0x1p-10f ? count * kept : 0; /* denormals are slow */
}

void kvp_survival_fade(struct kvp_survival *table, uint32_t now)
{
	float elapsed = (float)(now - table->faded_at);

	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		float age = exp2f((float)band / KVP_OCTAVE_BANDS + KVP_OCTAVE_SHIFT - 1);
		float kept = exp2f(-elapsed / fmaxf(age * HALF_LIFE_AGES, MIN_HALF_LIFE));

		for (unsigned class = 0; class < KVP_NR_CLASSES; class ++) {
			table->reused[band][class] = fade(table->reused[band][class], kept);
			table->passed[band][class] = fade(table->passed[band][class], kept);
		}
	}
	table->faded_at = now;
}
