/* pruning.c - steps whose deeper layers are given only some of their tokens. */
#include "pager/policy/pruning.h"

#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/policy/pyramid.h"

struct kvp_pruning {
	uint64_t len_bytes;
	uint64_t nr_pruned; /* summed over the streams */
	uint32_t lowest_pruned; /* a position, or KVP_NO_TOKEN */
	uint32_t layer; /* the latest to be selected for */
	uint32_t nr_tokens;
	uint32_t indices[]; /* of its tokens, within the step */
};

static const struct kvp_pruning *gaps_of(const struct kvp_seq *seq)
{
	const struct kvp_pruning *pruning = seq->policy ? seq->policy->pruning : NULL;

	return pruning && pruning->nr_pruned ? pruning : NULL;
}

/* Of the selected layer. */
static uint32_t nr_appended(const struct kvp_table *table)
{
	return table->nr_tokens + table->seq->policy->pruning->nr_tokens - kvp_step_end(table->seq);
}

void kvp_pruning_renumber(struct kvp_seq *seq, const struct kvp_layer *layer, bool consecutive)
{
	const struct kvp_pruning *pruning = gaps_of(seq);

	if (!pruning || layer != &seq->model->layers[pruning->layer])
		return;
	for (uint32_t head = 0; head < layer->nr_kv_heads; head++) {
		struct kvp_table *table = &seq->tables[layer->first_stream + head];
		const uint32_t count = nr_appended(table), first_slot = table->nr_slots - count;

		for (uint32_t i = 0; i < count; i++)
			table->ledger->positions[first_slot + i] =
				consecutive ? table->nr_tokens - count + i :
					      seq->nr_tokens + pruning->indices[i];
		kvp_ledger_touch(table, first_slot / kvp_page_tokens(table), table->nr_pages);
	}
}

int kvp_pruning_check(const struct kvp_attend_item *item, const struct kvp_layer *layer)
{
	const struct kvp_seq *seq = item->seq;
	const struct kvp_pruning *pruning = gaps_of(seq);
	const uint32_t index = layer - seq->model->layers;
	uint32_t most;

	if (!pruning || !index || index > pruning->layer)
		return 0;
	if (item->first_visible || item->page_mass || item->token_mass)
		return kvp_fail(-ENOTSUP, "a step that is pruned has no first_visible or masses");
	most = index == pruning->layer ? nr_appended(&seq->tables[layer->first_stream]) :
					 kvp_step_end(seq) - kvp_pyramid_prompt_end(seq);
	if (item->nr_queries > most)
		return kvp_fail(
			-EINVAL,
			"cannot attend with %u queries: layer %u is pruned, and can take %u",
			item->nr_queries, index, most);
	return 0;
}

void kvp_pruning_commit(struct kvp_seq *seq)
{
	const struct kvp_pruning *pruning = seq->policy->pruning;
	struct kvp_history *history = &seq->policy->history;

	kvp_pyramid_commit(seq, pruning ? pruning->layer : 0);
	if (!pruning || !pruning->nr_pruned)
		return;
	history->lowest_evicted = kvp_min(history->lowest_evicted, pruning->lowest_pruned);
	history->evicted_at = kvp_step_end(seq);
	history->has_lost = true;
	seq->pager->stats.tokens_evicted += pruning->nr_pruned;
}

void kvp_pruning_end(struct kvp_seq *seq)
{
	struct kvp_pruning *pruning = seq->policy->pruning;

	if (pruning)
		kvp_metadata_free(seq->pager, pruning, pruning->len_bytes);
	seq->policy->pruning = NULL;
}

/* Only the end of a prompt says what matters in it, so its chunks must wait for the commit. */
static bool step_prunes(const struct kvp_seq *seq)
{
	return seq->policy && (seq->policy->spec.preset->traits & KVP_POLICY_PRUNES) &&
	       seq->policy->history.span_start == seq->nr_tokens &&
	       seq->policy->history.span_end == kvp_step_end(seq) &&
	       kvp_pyramid_prompt_end(seq) > seq->nr_tokens;
}

static int check_order(const struct kvp_seq *seq, uint32_t index)
{
	const struct kvp_layer *layer = &seq->model->layers[index];
	const uint32_t next = seq->policy->pruning ? seq->policy->pruning->layer + 1 : 1;

	if (index != next)
		return kvp_fail(-EINVAL, "cannot select for layer %u: layer %u is next", index,
				next);
	if (seq->tables[layer->first_stream].nr_tokens > seq->nr_tokens)
		return kvp_fail(-EINVAL, "cannot select for layer %u: it has been appended to",
				index);
	if (seq->tables[layer->first_stream - 1].ledger->observed_end != kvp_step_end(seq))
		return kvp_fail(-EINVAL,
				"cannot select for layer %u: the step's last queries have not "
				"attended in the layer before",
				index);
	return 0;
}

static int start_pruning(struct kvp_seq *seq)
{
	uint64_t len_bytes = sizeof(struct kvp_pruning) + seq->step_tokens * sizeof(uint32_t);
	struct kvp_demand demand = { .metadata_bytes = kvp_metadata_cost(len_bytes),
				     .from_reserve = true };
	int err = kvp_budget_admit(seq->pager, &demand);
	struct kvp_pruning *pruning = err ? NULL : kvp_metadata_alloc(seq->pager, len_bytes);

	if (!pruning)
		return err ? err : -ENOMEM;
	pruning->len_bytes = len_bytes;
	pruning->lowest_pruned = KVP_NO_TOKEN;
	seq->policy->pruning = pruning;
	return 0;
}

static void admit_survivors(struct kvp_seq *seq, uint32_t index, const struct kvp_ballot *ballot)
{
	const struct kvp_layer *layer = &seq->model->layers[index];
	struct kvp_pruning *pruning = seq->policy->pruning;

	pruning->layer = index;
	pruning->nr_tokens = 0;
	for (uint32_t i = 0; i < seq->step_tokens; i++) {
		if (i >= ballot->end - ballot->first || ballot->scores[i] >= 0)
			pruning->indices[pruning->nr_tokens++] = i;
		else
			pruning->lowest_pruned = kvp_min(pruning->lowest_pruned, ballot->first + i);
	}
	for (uint32_t head = 0; head < layer->nr_kv_heads; head++) {
		seq->tables[layer->first_stream + head].nr_tokens +=
			seq->step_tokens - pruning->nr_tokens;
		pruning->nr_pruned += seq->step_tokens - pruning->nr_tokens;
	}
}

static int select_survivors(struct kvp_seq *seq, uint32_t index)
{
	struct kvp_ballot ballot = { .first = seq->nr_tokens, .end = kvp_pyramid_prompt_end(seq) };
	const uint64_t nr_places = kvp_round_up(ballot.end - ballot.first, 16);
	struct kvp_scratch scratch;
	int err = check_order(seq, index);

	if (!err && !seq->policy->pruning)
		err = start_pruning(seq);
	if (!err)
		err = kvp_scratch_get(seq->pager, nr_places * (sizeof(uint64_t) + sizeof(float)),
				      &scratch);
	if (err)
		return err;
	ballot.keys = scratch.data;
	ballot.scores = (void *)(ballot.keys + nr_places);
	pthread_mutex_unlock(&seq->pager->lock);
	kvp_pyramid_pass_on(seq, index - 1, &ballot);
	pthread_mutex_lock(&seq->pager->lock);
	admit_survivors(seq, index, &ballot);
	kvp_scratch_put(seq->pager, &scratch);
	return 0;
}

static int select_tokens(struct kvp_seq *seq, uint32_t index, uint32_t *indices,
			 uint32_t *nr_tokens)
{
	const struct kvp_pruning *pruning = NULL;
	int err = 0;

	if (index && step_prunes(seq)) {
		if (!seq->policy->pruning || seq->policy->pruning->layer != index)
			err = select_survivors(seq, index);
		pruning = seq->policy->pruning;
	}
	if (err)
		return err;
	*nr_tokens = pruning ? pruning->nr_tokens : seq->step_tokens;
	for (uint32_t i = 0; i < *nr_tokens; i++)
		indices[i] = pruning ? pruning->indices[i] : i;
	return 0;
}

int kvp_step_select(struct kvp_seq *seq, uint32_t index, uint32_t *indices, uint32_t *nr_tokens)
{
	const struct kvp_layer *layer;
	int err;

	if (kvp_abi_require(indices, "indices") || kvp_abi_require(nr_tokens, "nr_tokens"))
		return -EINVAL;
	err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = kvp_model_layer(seq->model, index, &layer);
	if (!err)
		err = seq->step_tokens ? kvp_seq_check_intact(seq) :
					 kvp_fail(-EINVAL, "no step is open");
	return kvp_seq_leave(seq, err ? err : select_tokens(seq, index, indices, nr_tokens));
}
