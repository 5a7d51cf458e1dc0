/* update.c - attention over one page in plain C, for every CPU. */
#include <math.h>

#include "kernels/turn_tile.h"
#include "kernels/turn_token.h"

static bool is_hole(const struct kvp_block *block, uint32_t slot)
{
	return block->holes && block->holes[slot] < 0;
}

static void score(const struct kvp_block *block)
{
	float key[KVP_LAYOUT_MAX_DIM];

	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++) {
		kvp_key_decode(&block->page, slot, key);
		for (uint32_t r = 0; r < block->nr_rows; r++)
			block->weights[r * KVP_BLOCK_PITCH + slot] =
				kvp_floats_dot(block->queries + r * KVP_BLOCK_PITCH, key,
					       block->page.layout->key_dim);
	}
}

/* Turns one row's logits into weights, moving its state to the new maximum. */
static void weigh(const struct kvp_block *block, float *weights, float *state)
{
	float *extra = state + block->page.layout->state_values;
	float max = extra[KVP_STATE_MAX];
	float shrink, sum = 0;

	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++) {
		if (is_hole(block, slot))
			weights[slot] = -INFINITY;
		else if (block->softcap)
			weights[slot] = block->softcap * tanhf(weights[slot] / block->softcap);
		max = fmaxf(max, weights[slot]);
	}
	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++) {
		weights[slot] = exp2f(weights[slot] - max);
		sum += weights[slot];
	}
	shrink = exp2f(extra[KVP_STATE_MAX] - max);
	kvp_floats_scale(state, state, shrink, extra + KVP_STATE_MAX - state);
	extra[KVP_STATE_SUMS] += sum;
	extra[KVP_STATE_MAX] = max;
}

static void update(const struct kvp_block *block)
{
	const struct kvp_layout *layout = block->page.layout;
	size_t state_floats = layout->state_values + KVP_STATE_EXTRA;
	float value[KVP_LAYOUT_MAX_DIM];

	if (!block->scored)
		score(block);
	for (uint32_t r = 0; r < block->nr_rows; r++) {
		float *weights = block->weights + r * KVP_BLOCK_PITCH;

		weigh(block, weights, block->state + r * state_floats);
		if (block->kept)
			memcpy(block->kept + r * block->kept_pitch + block->first_slot,
			       weights + block->first_slot,
			       (block->end_slot - block->first_slot) * sizeof(float));
	}
	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++) {
		if (is_hole(block, slot))
			continue;
		kvp_value_decode(&block->page, slot, value);
		for (uint32_t r = 0; r < block->nr_rows; r++) {
			float weight = block->weights[r * KVP_BLOCK_PITCH + slot];
			float *state = block->state + r * state_floats;

			for (uint32_t d = 0; d < layout->value_dim; d++)
				state[d] += weight * value[d];
		}
	}
}

const struct kvp_kernel kvp_kernel_scalar = {
	.name = "scalar",
	.coding = &kvp_coding_scalar,
	.turn = kvp_turn_tile,
	.score = score,
	.update = update,
	.estimate = kvp_scalar_estimate,
	.multiply = kvp_multiply_scalar,
	.turn_token = kvp_turn_token,
};
