/* verify.c - hold a sequence to its shadow, as far as its policy promises. */
#include "tests/faults/verify.h"

#include "pager/policy/policy.h"
#include "tests/support/inject.h"

bool verify_may_forget(const struct shadow *shadow)
{
	const struct kvp_seq *seq = shadow->seq;

	return seq->policy && !seq->recall &&
	       (seq->policy->spec.preset->traits & KVP_POLICY_EVICTS);
}

void verify_await_faults(void)
{
	if (scene.rig && inject_has_struck())
		settle_pager(scene.rig->pager);
}

static void pause_faults(void)
{
	inject_pause(true);
	verify_await_faults();
}

static void verify_ids(const struct shadow *shadow)
{
	int32_t *ids = test_alloc(shadow->nr_tokens, sizeof(*ids));

	require(shadow_stats(shadow).nr_tokens == shadow->nr_tokens);
	require_ok(kvp_seq_read_tokens(shadow->seq, 0, shadow->nr_tokens, ids));
	require(!memcmp(ids, shadow->ids, shadow->nr_tokens * sizeof(*ids)));
	free(ids);
}

static void verify_listings(const struct shadow *shadow, uint32_t layer)
{
	const struct kvp_layer_desc *desc = &shadow->model->layers[layer];

	for (uint32_t head = 0; head < desc->nr_kv_heads; head++) {
		struct listing listing = listing_read(shadow, layer, head);

		require(listing.nr_tokens == shadow->nr_tokens || desc->window ||
			verify_may_forget(shadow));
		listing_free(&listing);
	}
	if (shadow->seq->recall && !desc->window)
		require_ok(shadow_check_read(shadow, layer, 0, shadow->nr_tokens));
}

void verify_tokens(const struct shadow *shadow)
{
	pause_faults();
	verify_ids(shadow);
	if (shadow->seq->latent || !shadow->seq->policy)
		fixture_check(shadow);
	else
		for (uint32_t layer = 0; layer < shadow->model->nr_layers; layer++)
			verify_listings(shadow, layer);
	inject_pause(false);
}

void verify_item(const struct shadow *shadow, const struct kvp_attend_call *call,
		 const struct kvp_attend_item *item, struct manner *manner)
{
	pause_faults();
	if (shadow->seq->latent)
		fixture_check_item(shadow, call, item, manner);
	else if (shadow->seq->policy)
		listing_check(shadow, call, item, !shadow->seq->recall, &manner->tally);
	else
		probe_check(shadow, call, item);
	inject_pause(false);
}
