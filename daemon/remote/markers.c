/* markers.c - tell the servers of invalidations, and hear of other daemons'. */
#include "daemon/remote/markers.h"

#include "daemon/remote/tier.h"

static uint32_t sample_stripe(uint32_t first, uint32_t sample, uint32_t nr_samples)
{
	return (first + sample % nr_samples * KVP_NR_STRIPES / nr_samples) % KVP_NR_STRIPES;
}

void kvp_markers_survey(struct kvp_courier *courier, struct kvp_shared_space *const *spaces,
			uint32_t nr_spaces, uint32_t first, uint32_t nr_samples, uint64_t *numbers)
{
	uint8_t bytes[KVP_COURIER_CALLS][KVP_MARKER_BYTES + 1];

	for (uint32_t i = 0; i < nr_spaces * nr_samples; i++) {
		struct kvp_server_key key =
			kvp_marker_key(&courier->remote->stripes, &spaces[i / nr_samples]->scope,
				       sample_stripe(first, i, nr_samples));

		kvp_call_read(kvp_courier_add(courier), &key, 0, bytes[i], sizeof(*bytes));
	}
	kvp_courier_run(courier);
	memset(numbers, 0, nr_spaces * sizeof(*numbers));
	for (uint32_t i = 0; i < nr_spaces * nr_samples; i++) {
		struct kvp_marker marker;

		if (courier->calls[i].outcome == KVP_CALL_DONE &&
		    kvp_marker_decode(bytes[i], courier->calls[i].result,
				      &spaces[i / nr_samples]->scope,
				      sample_stripe(first, i, nr_samples), &marker))
			numbers[i / nr_samples] = kvp_max(numbers[i / nr_samples], marker.epoch);
	}
}

/*
 * For up to a round of stripes. A full server takes no marker, but still deletes one. That ends
 * the blocks, though the stripe stays owed, since other daemons have yet to learn the epoch.
 */
static void settle_round(struct kvp_courier *courier, const struct kvp_key *scope,
			 struct kvp_epoch *epoch, uint32_t first)
{
	uint8_t bytes[KVP_ROUND_BLOCKS][KVP_MARKER_BYTES];
	const struct kvp_call *call = courier->calls;

	for (uint32_t stripe = first; stripe < first + KVP_ROUND_BLOCKS; stripe++) {
		struct kvp_server_key key =
			kvp_marker_key(&courier->remote->stripes, scope, stripe);

		if (!kvp_epoch_owes(epoch, stripe))
			continue;
		kvp_marker_encode(bytes[stripe - first], scope, stripe, epoch->number);
		kvp_call_on_key(kvp_courier_add(courier), "DEL", &key);
		kvp_call_write(kvp_courier_add(courier), "SET", &key, bytes[stripe - first],
			       sizeof(*bytes));
	}
	kvp_courier_run(courier);
	for (uint32_t stripe = first; stripe < first + KVP_ROUND_BLOCKS; stripe++) {
		if (!kvp_epoch_owes(epoch, stripe))
			continue;
		if (call[1].outcome == KVP_CALL_DONE)
			epoch->owed[stripe / 8] &= ~(1u << stripe % 8);
		call += 2;
	}
}

uint32_t kvp_markers_settle(struct kvp_courier *courier, struct kvp_shared_space *space)
{
	uint32_t nr_owed;
	struct kvp_epoch epoch;

	pthread_mutex_lock(&space->settling);
	epoch = kvp_space_epoch(space);
	nr_owed = kvp_epoch_nr_owed(&epoch);
	for (uint32_t first = 0; nr_owed && first < KVP_NR_STRIPES; first += KVP_ROUND_BLOCKS)
		settle_round(courier, &space->scope, &epoch, first);
	if (kvp_epoch_nr_owed(&epoch) < nr_owed)
		kvp_space_repay(space, &epoch);
	pthread_mutex_unlock(&space->settling);
	return kvp_epoch_nr_owed(&epoch);
}
