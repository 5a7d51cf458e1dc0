/* lookup.c - ask the servers what they have of some blocks. */
#include "daemon/remote/lookup.h"

#include "daemon/remote/tier.h"

enum {
	MARKER,
	HEADER,
	LENGTH,
	CALLS_PER_BLOCK
};

struct answer {
	const struct kvp_call *calls;
	struct kvp_marker marker;
	uint8_t marker_bytes[KVP_MARKER_BYTES + 1]; /* so that a longer string shows */
	uint8_t header_bytes[KVP_HEADER_BYTES];
	bool has_marker;
};

static void ask(struct kvp_courier *courier, const struct kvp_key *scope,
		const struct kvp_key *block, struct answer *answer)
{
	const struct kvp_stripes *stripes = &courier->remote->stripes;
	struct kvp_server_key marker = kvp_marker_key(stripes, scope, kvp_stripe_of(block));
	struct kvp_server_key key = kvp_block_key(stripes, block);

	answer->calls = &courier->calls[courier->nr_calls];
	kvp_call_read(kvp_courier_add(courier), &marker, 0, answer->marker_bytes,
		      sizeof(answer->marker_bytes));
	kvp_call_read(kvp_courier_add(courier), &key, 0, answer->header_bytes, KVP_HEADER_BYTES);
	kvp_call_on_key(kvp_courier_add(courier), "STRLEN", &key);
}

static enum kvp_presence judge_block(struct kvp_remote *remote, const struct answer *answer,
				     struct kvp_finding *finding)
{
	const struct kvp_call *header = &answer->calls[HEADER], *length = &answer->calls[LENGTH];
	bool is_intact = header->result == KVP_HEADER_BYTES &&
			 kvp_header_decode(answer->header_bytes, length->result, &finding->block,
					   &finding->header);

	if (is_intact &&
	    !memcmp(&finding->header.token, &answer->marker.token, sizeof(struct kvp_token)))
		return KVP_PRESENT;
	/* With only one of the two, it came or went between them. */
	kvp_count(&remote->counters.checksum_errors,
		  header->outcome == KVP_CALL_WRONG_TYPE ||
			  (!is_intact && header->result && length->result));
	finding->header = (struct kvp_header){ .token = answer->marker.token };
	return KVP_ABSENT;
}

static enum kvp_presence judge(struct kvp_remote *remote, const struct kvp_epoch *epoch,
			       const struct answer *answer, struct kvp_finding *finding)
{
	const struct kvp_call *marker = &answer->calls[MARKER];

	for (int i = 0; i < CALLS_PER_BLOCK; i++)
		if (answer->calls[i].outcome == KVP_CALL_FAILED)
			return KVP_UNREACHABLE;
	if (kvp_epoch_owes(epoch, kvp_stripe_of(&finding->block)))
		return KVP_UNREACHABLE;
	if (marker->outcome == KVP_CALL_DONE && !marker->result)
		return KVP_UNMARKED;
	if (!answer->has_marker || answer->marker.epoch != epoch->number)
		return KVP_MISMARKED;
	return judge_block(remote, answer, finding);
}

bool kvp_lookup_run(struct kvp_lookup *lookup, struct kvp_courier *courier,
		    struct kvp_shared_space *space)
{
	struct answer answers[KVP_ROUND_BLOCKS];
	const uint32_t count = lookup->count;
	struct kvp_epoch epoch;
	uint64_t latest = 0;
	bool waited;

	for (uint32_t i = 0; i < count; i++)
		ask(courier, &space->scope, &lookup->findings[i].block, &answers[i]);
	waited = kvp_courier_run(courier);
	for (uint32_t i = 0; i < count; i++) {
		struct answer *answer = &answers[i];

		answer->has_marker =
			answer->calls[MARKER].outcome == KVP_CALL_DONE &&
			kvp_marker_decode(answer->marker_bytes, answer->calls[MARKER].result,
					  &space->scope, kvp_stripe_of(&lookup->findings[i].block),
					  &answer->marker);
		latest = kvp_max(latest, answer->has_marker ? answer->marker.epoch : 0);
	}
	kvp_space_adopt(space, latest);
	epoch = kvp_space_epoch(space);
	lookup->epoch = epoch.number;
	for (uint32_t i = 0; i < count; i++)
		lookup->findings[i].presence =
			judge(courier->remote, &epoch, &answers[i], &lookup->findings[i]);
	return waited;
}
