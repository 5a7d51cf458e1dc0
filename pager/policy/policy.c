/* policy.c - the life of a lossy sequence's state. */
#include <string.h>

#include "pager/budget.h"
#include "pager/policy/parts.h"
#include "pager/policy/pruning.h"

static struct kvp_history no_history(struct kvp_pager *pager)
{
	return (struct kvp_history){ .family = ++pager->nr_families,
				     .lowest_evicted = KVP_NO_TOKEN };
}

/* False if the system refused memory for a class. */
static bool add_users(struct kvp_model *model, const struct kvp_spec *spec, int delta)
{
	for (const struct kvp_layer *layer = model->layers;
	     layer < model->layers + model->nr_layers; layer++) {
		for (uint32_t rung = 0; rung <= spec->ladder.nr_rungs; rung++) {
			uint8_t format = rung < spec->ladder.nr_rungs ? spec->ladder.formats[rung] :
									spec->keys_only_format;
			struct kvp_class *class =
				format ? kvp_layer_class(model->pager, layer, format, true) : NULL;

			if (format && !class)
				return false;
			if (class)
				class->nr_users += delta;
		}
	}
	model->nr_lossy += delta;
	model->pager->nr_lossy += delta;
	kvp_budget_plan(model->pager);
	return true;
}

int kvp_policy_enrol(struct kvp_model *model, const struct kvp_spec *spec)
{
	/* Once every class exists, counting cannot fail halfway. */
	if (!add_users(model, spec, 0))
		return kvp_fail(-ENOMEM, "the system refused memory for a size class");
	add_users(model, spec, 1);
	return 0;
}

void kvp_policy_withdraw(struct kvp_model *model, const struct kvp_spec *spec)
{
	add_users(model, spec, -1);
}

static uint32_t power_bytes(const struct kvp_spec *spec, const struct kvp_layer *layer)
{
	bool rotates = spec->ladder.nr_rungs > 1 &&
		       kvp_format_scheme(kvp_spec_last_format(spec)) == KVP_SCHEME_ROTATED;
	bool sketches = spec->recalls && spec->tolerance;

	return rotates || sketches ? layer->layout.key_dim * sizeof(float) : 0;
}

static uint32_t head_bytes(const struct kvp_spec *spec, const struct kvp_layer *layer)
{
	return power_bytes(spec, layer) + (spec->scorer && spec->scorer->head_bytes ?
						   spec->scorer->head_bytes(&layer->layout) :
						   0);
}

static const struct kvp_layer *layer_of(const struct kvp_model *model, uint32_t stream)
{
	return &model->layers[model->streams[stream].layer];
}

uint64_t kvp_policy_bytes(const struct kvp_model *model, const struct kvp_spec *spec)
{
	uint64_t bytes = sizeof(struct kvp_policy) + model->nr_streams * sizeof(struct kvp_ledger);

	for (uint32_t i = 0; i < model->nr_streams; i++)
		bytes += head_bytes(spec, layer_of(model, i));
	return bytes;
}

static uint32_t state_words(const struct kvp_spec *spec, const struct kvp_layer *layer)
{
	if (spec->scorer && spec->scorer->nr_words)
		return spec->scorer->nr_words(spec, layer->nr_q_heads / layer->nr_kv_heads);
	return spec->scorer != NULL;
}

int kvp_policy_attach(struct kvp_seq *seq, const struct kvp_spec *spec)
{
	const struct kvp_model *model = seq->model;
	struct kvp_policy *policy = kvp_metadata_alloc(seq->pager, kvp_policy_bytes(model, spec));
	char *heads;

	if (!policy)
		return -ENOMEM;
	policy->spec = *spec;
	policy->history = no_history(seq->pager);
	policy->len_bytes = kvp_policy_bytes(model, spec);
	heads = (char *)&policy->ledgers[model->nr_streams];
	for (uint32_t i = 0; i < model->nr_streams; i++) {
		const struct kvp_layer *layer = layer_of(model, i);
		struct kvp_table *table = &seq->tables[i];

		policy->ledgers[i] = (struct kvp_ledger){
			.layer = layer,
			.query_power = power_bytes(spec, layer) ? (void *)heads : NULL,
			.head_state = heads + power_bytes(spec, layer),
			.head_bytes = head_bytes(spec, layer),
			.nr_words = state_words(spec, layer),
			.has_shifts = spec->positions == KVP_POSITIONS_RANK && layer->rope,
		};
		heads += head_bytes(spec, layer);
		table->ledger = &policy->ledgers[i];
		table->format = spec->ladder.formats[0];
		table->class = kvp_layer_class(seq->pager, layer, table->format, true);
	}
	seq->policy = policy;
	return 0;
}

void kvp_policy_detach(struct kvp_seq *seq)
{
	kvp_policy_withdraw(seq->model, &seq->policy->spec);
	kvp_metadata_free(seq->pager, seq->policy, seq->policy->len_bytes);
	seq->policy = NULL;
}

void kvp_policy_begin(struct kvp_seq *seq)
{
	struct kvp_history *history = &seq->policy->history;

	if (history->expected_end <= seq->nr_tokens) {
		history->expected_end = 0;
		history->span_start = seq->nr_tokens;
	}
	history->span_end = kvp_max(history->expected_end, kvp_step_end(seq));
}

void kvp_policy_commit(struct kvp_seq *seq)
{
	struct kvp_history *history = &seq->policy->history;

	history->step_start = seq->nr_tokens;
	history->span_tokens = kvp_step_end(seq) - history->span_start;
	history->deferred = true;
	if (seq->policy->spec.preset->traits & KVP_POLICY_PRUNES)
		kvp_pruning_commit(seq);
}

int kvp_seq_expect_prompt(struct kvp_seq *seq, uint32_t end_tokens)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = kvp_seq_check_between_steps(seq, "announce a prompt");
	if (!err && end_tokens && (end_tokens < seq->nr_tokens || end_tokens > KVP_MAX_TOKENS))
		err = kvp_fail(-EINVAL,
			       "a prompt cannot end at %u tokens: the sequence has %u, and the "
			       "limit is %u",
			       end_tokens, seq->nr_tokens, KVP_MAX_TOKENS);
	if (!err && seq->policy && end_tokens != seq->policy->history.expected_end) {
		seq->policy->history.expected_end = end_tokens;
		seq->policy->history.span_start = seq->nr_tokens;
	}
	return kvp_seq_leave(seq, err);
}

int kvp_policy_check_truncation(const struct kvp_seq *seq, uint32_t nr_tokens)
{
	const struct kvp_history *history = &seq->policy->history;

	if (nr_tokens < history->evicted_at && nr_tokens > history->lowest_evicted)
		return kvp_fail(-ERANGE,
				"cannot truncate to %u tokens: that would revive tokens that were "
				"evicted at a length of %u; only lengths up to %u or from %u on "
				"are possible",
				nr_tokens, history->evicted_at, history->lowest_evicted,
				history->evicted_at);
	return 0;
}

void kvp_policy_truncate(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_history *history = &seq->policy->history;
	bool whole = nr_tokens <= history->lowest_evicted;

	for (struct kvp_table *table = seq->tables; table < seq->tables + seq->model->nr_streams;
	     table++) {
		struct kvp_ledger *ledger = table->ledger;

		if (whole && ledger->shifts) {
			memset(ledger->shifts, 0,
			       kvp_ledger_slots(table) * sizeof(*ledger->shifts));
			kvp_ledger_touch(table, 0, table->nr_pages);
		}
		if (!nr_tokens)
			ledger->nr_words = state_words(&seq->policy->spec, ledger->layer);
	}
	if (whole) {
		history->lowest_evicted = KVP_NO_TOKEN;
		history->evicted_at = 0;
	}
	history->expected_end = 0;
	history->classified_at = kvp_min(history->classified_at, nr_tokens);
	history->judged_end = kvp_min(history->judged_end, nr_tokens);
	if (nr_tokens <= history->prompt_first) {
		history->local_window = history->earlier_window;
		history->prompt_end = 0;
	}
	history->prompt_first = kvp_min(history->prompt_first, nr_tokens);
	history->prompt_end = kvp_min(history->prompt_end, nr_tokens);
	history->step_start = kvp_min(history->step_start, nr_tokens);
	history->compressed_at = kvp_min(history->compressed_at, nr_tokens);
	history->squeezed_at = kvp_min(history->squeezed_at, nr_tokens);
	if (!nr_tokens)
		*history = no_history(seq->pager);
}

float kvp_policy_score(const struct kvp_table *table, uint32_t slot)
{
	const struct kvp_scorer_ops *scorer = table->seq->policy->spec.scorer;

	if (scorer && scorer->score)
		return scorer->score(table, slot);
	return scorer ? *(const float *)kvp_ledger_state(table->ledger, slot) : 0;
}
