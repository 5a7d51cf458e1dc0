/* update.c - attention over one page in plain C, for every CPU. */
#include <math.h>

#include "kernels/kernel.h"

/* Fills the block's weights with the logits of its visible slots. */
static void score(const struct kvp_block *block)
{
	const struct kvp_layout *layout = block->layout;
	float key[KVP_LAYOUT_MAX_DIM];
	struct kvp_page_io io = {
		.page = block->page->data,
		.format = block->page->format,
		.nr_slots = 1,
		.keys = { .data = key, .format = KVP_FORMAT_F32 },
	};

	for (io.first_slot = block->first_slot; io.first_slot < block->end_slot; io.first_slot++) {
		kvp_page_load(layout, &io);
		for (uint32_t r = 0; r < block->nr_rows; r++) {
			const float *query = block->queries + r * KVP_BLOCK_PITCH;
			float logit = 0;

			for (uint32_t d = 0; d < layout->key_dim; d++)
				logit += query[d] * key[d];
			if (block->softcap)
				logit = block->softcap * tanhf(logit / block->softcap);
			block->weights[r * KVP_BLOCK_PITCH + io.first_slot] = logit;
		}
	}
}

/* Turns one row's logits into weights, moving its state to the new maximum. */
static void weigh(const struct kvp_block *block, float *weights, float *state)
{
	float *extra = state + block->layout->value_pitch;
	float max = extra[KVP_STATE_MAX];
	float shrink, sum = 0;

	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++)
		max = fmaxf(max, weights[slot]);
	for (uint32_t slot = block->first_slot; slot < block->end_slot; slot++) {
		weights[slot] = exp2f(weights[slot] - max);
		sum += weights[slot];
	}
	shrink = exp2f(extra[KVP_STATE_MAX] - max);
	for (uint32_t d = 0; d < block->layout->value_dim; d++)
		state[d] *= shrink;
	extra[KVP_STATE_SUMS] = extra[KVP_STATE_SUMS] * shrink + sum;
	extra[KVP_STATE_MAX] = max;
}

static void update(const struct kvp_block *block)
{
	const struct kvp_layout *layout = block->layout;
	size_t state_floats = layout->value_pitch + KVP_STATE_EXTRA;
	float value[KVP_LAYOUT_MAX_DIM];
	struct kvp_page_io io = {
		.page = block->page->data,
		.format = block->page->format,
		.nr_slots = 1,
		.values = { .data = value, .format = KVP_FORMAT_F32 },
	};

	score(block);
	for (uint32_t r = 0; r < block->nr_rows; r++)
		weigh(block, block->weights + r * KVP_BLOCK_PITCH, block->state + r * state_floats);
	for (io.first_slot = block->first_slot; io.first_slot < block->end_slot; io.first_slot++) {
		kvp_page_load(layout, &io);
		for (uint32_t r = 0; r < block->nr_rows; r++) {
			float weight = block->weights[r * KVP_BLOCK_PITCH + io.first_slot];
			float *state = block->state + r * state_floats;

			for (uint32_t d = 0; d < layout->value_dim; d++)
				state[d] += weight * value[d];
		}
	}
}

const struct kvp_kernel kvp_kernel_scalar = { .name = "scalar", .update = update };
