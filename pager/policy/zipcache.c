/* zipcache.c - two precisions, split by the attention that a few probe queries pay. */
#include <math.h>

#include "base/random.h"
#include "pager/policy/parts.h"

struct state {
	float sum;
	float nr_probes; /* that could see it */
};

static uint32_t state_words(const struct kvp_spec *spec, uint32_t group)
{
	(void)spec, (void)group;
	return sizeof(struct state) / sizeof(uint32_t);
}

/* Whether a head with so many unclassified tokens, after a span of that length, codes them. */
static bool is_due(const struct kvp_seq *seq, uint32_t nr_fresh, uint32_t span_tokens)
{
	const struct kvp_spec *spec = &seq->policy->spec;

	return nr_fresh >= (uint64_t)spec->segment + spec->sinks + spec->residual ||
	       span_tokens >= 2 * seq->model->page_tokens;
}

/* In decode, only the query that completes a segment has a say. */
static uint32_t first_observed(const struct kvp_seq *seq)
{
	const struct kvp_history *history = &seq->policy->history;
	uint32_t nr_new = kvp_excess(kvp_step_end(seq), history->classified_at);

	return history->span_end - history->span_start > 1 || nr_new >= seq->policy->spec.segment ?
		       0 :
		       KVP_NO_TOKEN;
}

/* Half of the probes are the prompt's last queries; the others are drawn from the rest. */
static bool is_probe(const struct kvp_sight *sight)
{
	double half = sight->spec->probes / 2;
	uint32_t end = sight->history->span_end;
	uint64_t random = sight->position;

	return end - sight->position <= ceil(half * (end - sight->history->span_start)) ||
	       kvp_random_unit(&random) < half / (1 - half);
}

static void observe(const struct kvp_sight *sight)
{
	const struct kvp_ledger *ledger = sight->table->ledger;
	float keep = sight->history->span_end - sight->history->span_start > 1 ? 1 : 0;
	struct state *states = ledger->state;
	const float *mean;

	if (!is_probe(sight))
		return;
	mean = kvp_sight_mean(sight);
	for (size_t slot = 0; slot < sight->nr_slots; slot++) {
		states[slot].sum = keep * states[slot].sum + mean[slot];
		states[slot].nr_probes = keep * states[slot].nr_probes +
					 (float)(ledger->positions[slot] <= sight->position);
	}
}

static float saliency(const struct kvp_table *table, uint32_t slot)
{
	const struct state *state = kvp_ledger_state(table->ledger, slot);

	return state->nr_probes ? state->sum / state->nr_probes : 0;
}

const struct kvp_scorer_ops kvp_scorer_saliency = {
	.observe = observe,
	.nr_words = state_words,
	.first_observed = first_observed,
	.score = saliency,
};

static uint64_t key_of(const struct kvp_table *table, uint64_t pick)
{
	return kvp_rank_key(saliency(table, kvp_pick_slot(pick)), kvp_pick_position(pick));
}

bool kvp_wish_salient(struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_spec *spec = pass->spec;
	const struct kvp_workspace *workspace = pass->workspace;
	uint8_t plain = kvp_spec_last_format(spec), *wishes;
	uint8_t salient =
		kvp_format_make(table->format, spec->kquant, spec->vquant, KVP_SCHEME_RANGED);
	uint32_t nr_picks, nr_salient;
	uint64_t least_key;

	if (plain == table->format ||
	    !is_due(pass->seq, kvp_count_fresh(table), pass->history->span_tokens))
		return false;
	pass->history->classified_at = pass->seq->nr_tokens;
	nr_picks = kvp_list_quantizable(pass, table, spec->sinks);
	nr_salient = (uint32_t)nearbyint(spec->salient * nr_picks);
	for (uint32_t i = 0; i < nr_picks; i++)
		workspace->keys[i] = key_of(table, workspace->picks[i]);
	least_key = nr_salient ? kvp_select(workspace->keys, nr_picks, nr_picks - nr_salient) :
				 UINT64_MAX;
	wishes = kvp_pass_wishes(pass, table);
	for (uint32_t i = 0; i < nr_picks; i++)
		wishes[kvp_pick_slot(workspace->picks[i])] =
			key_of(table, workspace->picks[i]) >= least_key ? salient : plain;
	return true;
}
