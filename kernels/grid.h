/* grid.h - the levels that a token's codes stand for, and the rules that choose them. */
#ifndef KVP_KERNELS_GRID_H
#define KVP_KERNELS_GRID_H

#include <math.h>

#include "kernels/floats.h"
#include "kernels/side.h"

#define KVP_F16_NAN 0x7e00

/* The uniform steps with the least squared error on a unit Gaussian. */
#define KVP_GAUSSIAN_STEP_INT4 0.3352f
#define KVP_GAUSSIAN_STEP_INT2 0.9957f

/* Levels low + step * code, for codes up to top. */
struct kvp_grid {
	float low;
	float step;
	float top;
};

/* Sums over some values, each with its nearest code less top / 2. */
struct kvp_match {
	float product; /* of the two */
	float energy; /* the square of the second */
};

KVP_ANYWHERE struct kvp_grid kvp_grid_centred(float step, uint32_t bits)
{
	const float top = (float)kvp_code_top(bits);
	const struct kvp_grid grid = { -0.5f * top * step, step, top };

	return grid;
}

/* The grid of a token's span, which is at @index of the side's steps. */
KVP_ANYWHERE struct kvp_grid kvp_grid_at(const struct kvp_side *side, uint32_t index)
{
	struct kvp_grid grid = { 0, 1, (float)kvp_code_top(side->bits) };

	if (!side->steps) {
		grid.step = 1 / grid.top;
		return grid;
	}
	grid = kvp_grid_centred(kvp_f16_to_float(side->steps[index]), side->bits);
	if (side->lows)
		grid.low = kvp_f16_to_float(side->lows[index]);
	return grid;
}

KVP_ANYWHERE float kvp_grid_inverse(struct kvp_grid grid)
{
	return grid.step > 0 ? 1 / grid.step : 0;
}

/* The nearest. Any value is safe, and NaN gives 0. */
KVP_ANYWHERE int32_t kvp_grid_code(struct kvp_grid grid, float inverse, float value)
{
	return (int32_t)kvp_float_clamp((value - grid.low) * inverse + 0.5f, 0, grid.top);
}

/* The step of a centred grid that clips nothing. */
KVP_ANYWHERE float kvp_whole_step(float peak, uint32_t bits)
{
	return peak / (0.5f * (float)kvp_code_top(bits));
}

/* Whether another step may do better than @whole. */
KVP_ANYWHERE bool kvp_step_is_searched(float whole, uint32_t bits)
{
	return bits < 8 && whole > 0x1p-20f && whole < KVP_F16_MAX;
}

KVP_ANYWHERE float kvp_gaussian_step(float energy, size_t count, uint32_t bits)
{
	return sqrtf(energy / (float)count) *
	       (bits == 4 ? KVP_GAUSSIAN_STEP_INT4 : KVP_GAUSSIAN_STEP_INT2);
}

/*
 * The Gaussian optimum clips a few channels, and suits a token that is like those
 * the scales were fitted to. One with a spike does better from the step that clips none.
 * Each is refitted to its codes by least squares, and the one that explains more wins.
 */
KVP_ANYWHERE uint16_t kvp_better_step(struct kvp_match clipped, struct kvp_match whole)
{
	float clipped_step = clipped.product / clipped.energy;
	float whole_step = whole.product / whole.energy;
	bool clips = clipped_step * clipped.product > whole_step * whole.product;

	return kvp_float_to_f16(clips ? clipped_step : whole_step);
}

/*
 * Least squares shrinks a key, and with it the largest logits, which matter most. This
 * step leaves it its length along itself, for 1% more squared error at int4 and 13% at int2.
 */
KVP_ANYWHERE uint16_t kvp_unshrunk_step(uint16_t fitted, float energy, struct kvp_match match)
{
	float step = energy / match.product;

	return step > 0x1p-14f && step < KVP_F16_MAX ? kvp_float_to_f16(step) : fitted;
}

/* Rounds outwards, as @low was, so that every value is within half a step of a level. */
KVP_ANYWHERE uint16_t kvp_range_step(uint16_t low, float max, bool all_finite, uint32_t bits)
{
	if (!all_finite)
		return KVP_F16_NAN;
	return kvp_f16_above(fabsf(max - kvp_f16_to_float(low)) / (float)kvp_code_top(bits));
}

#endif
