/*
 * cascade.c - the cascading KV cache: rings that accept ever fewer of the tokens offered.
 *
 * Ring 0 holds the newest tokens and each later ring older ones, so in order
 * of position the rings lie end to end. A slot remembers only which it is in.
 */
#include "pager/policy/parts.h"

struct state {
	float mean; /* of its attention, decaying */
	uint32_t ring; /* 1 + its ring; 0 until it is offered */
};

static uint32_t state_words(const struct kvp_spec *spec, uint32_t group)
{
	(void)spec, (void)group;
	return sizeof(struct state) / sizeof(uint32_t);
}

static void observe(const struct kvp_sight *sight)
{
	struct state *restrict states = sight->table->ledger->state;
	float *restrict max = sight->weights;
	float gain = (float)(1 - sight->spec->gamma);

	for (size_t row = 1; row < sight->nr_rows; row++) {
		const float *restrict weights = sight->weights + row * sight->nr_slots;

		for (size_t slot = 0; slot < sight->nr_slots; slot++)
			max[slot] = weights[slot] > max[slot] ? weights[slot] : max[slot];
	}
	for (size_t slot = 0; slot < sight->nr_slots; slot++)
		states[slot].mean += gain * (kvp_weight(max[slot]) - states[slot].mean);
}

const struct kvp_scorer_ops kvp_scorer_cascade = { .observe = observe, .nr_words = state_words };

/* A circular queue of slots, oldest first. */
struct ring {
	uint32_t *slots;
	uint32_t capacity;
	uint32_t first;
	uint32_t count;
};

struct cascade {
	struct kvp_pass *pass;
	struct kvp_table *table;
	struct state *states;
	struct ring rings[KVP_MAX_RINGS];
	uint32_t nr_rings;
};

static uint32_t *ring_at(const struct ring *ring, uint32_t nth)
{
	uint32_t index = ring->first + nth;

	return &ring->slots[index < ring->capacity ? index : index - ring->capacity];
}

/* Returns the oldest token if it had to make way, and otherwise KVP_NO_TOKEN. */
static uint32_t push(struct cascade *cascade, uint32_t level, uint32_t slot)
{
	struct ring *ring = &cascade->rings[level];
	uint32_t oldest = KVP_NO_TOKEN;

	if (ring->count == ring->capacity) {
		oldest = *ring_at(ring, 0);
		ring->first = ring->first + 1 < ring->capacity ? ring->first + 1 : 0;
		ring->count--;
	}
	*ring_at(ring, ring->count++) = slot;
	cascade->states[slot].ring = level + 1;
	return oldest;
}

static void offer(struct cascade *cascade, uint32_t slot, uint32_t number)
{
	for (uint32_t level = 0; level < cascade->nr_rings && slot != KVP_NO_TOKEN; level++) {
		struct ring *ring = &cascade->rings[level];
		uint32_t newest;

		if (number % (1u << level) == 0 || !ring->count) {
			slot = push(cascade, level, slot);
			continue;
		}
		newest = *ring_at(ring, ring->count - 1);
		if (cascade->states[slot].mean >= cascade->states[newest].mean) {
			ring->count--;
			push(cascade, level, slot);
			slot = newest;
		}
		break;
	}
	if (slot != KVP_NO_TOKEN)
		kvp_pass_evict(cascade->pass, cascade->table, slot);
}

static void run_cascade(struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_spec *spec = pass->spec;
	uint32_t room = kvp_excess(pass->budget, spec->sinks);
	struct cascade cascade = { pass, table, table->ledger->state,
				   .nr_rings = kvp_min(spec->rings, room) };
	uint64_t *picks = pass->workspace->picks;
	uint32_t nr_picks = kvp_pass_list(pass, table, picks);
	/* Rings that would start beyond twice the tokens held cannot be reached. */
	uint32_t *storage = (void *)pass->workspace->keys, nr_left = 2 * nr_picks;

	for (uint32_t level = 0; level < cascade.nr_rings; level++) {
		uint32_t capacity = kvp_min(
			room / cascade.nr_rings + (level < room % cascade.nr_rings), nr_left);

		if (!capacity)
			cascade.nr_rings = level;
		cascade.rings[level] = (struct ring){ storage, capacity, 0, 0 };
		storage += capacity;
		nr_left -= capacity;
	}
	for (uint32_t i = 0; i < nr_picks; i++) {
		uint32_t position = kvp_pick_position(picks[i]), slot = kvp_pick_slot(picks[i]);
		uint32_t ring = cascade.states[slot].ring;

		if (position < spec->sinks)
			continue;
		if (!ring) {
			offer(&cascade, slot, position - spec->sinks);
			continue;
		}
		/* A ring overflows here only if the budget has shrunk. */
		slot = ring <= cascade.nr_rings ? push(&cascade, ring - 1, slot) : slot;
		if (slot != KVP_NO_TOKEN)
			kvp_pass_evict(pass, table, slot);
	}
}

void kvp_evict_cascade(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables)
{
	for (uint32_t head = 0; pass->seq->nr_tokens > pass->budget && head < nr_tables; head++)
		run_cascade(pass, &tables[head]);
}
