/*
 * pyramid.c - PyramidInfer's rules, which judge tokens for a whole layer, by position.
 *
 * A layer's heads hold the same tokens, and those are among the tokens of the layer before.
 */
#include "pager/policy/pyramid.h"

#include <math.h>

/* A layer is not cut down to so few of a prompt's tokens. */
#define FEWEST_TOKENS 64
/* The last protected query counts this much more than the first. */
#define LATEST_GAIN 0.2f
#define BATCH_TOKENS 16
#define BATCH_SHARE 0.9
#define OUT (-1.0f)

uint32_t kvp_pyramid_prompt_end(const struct kvp_seq *seq)
{
	const struct kvp_history *history = &seq->policy->history;
	uint32_t nr_tokens = history->span_end - history->span_start;
	uint32_t nr_unprotected =
		kvp_excess(nr_tokens, (uint32_t)(seq->policy->spec.recent_share * nr_tokens) + 1);

	/* However short the first is, the decode rule must not have it. */
	if (history->span_start && nr_unprotected <= FEWEST_TOKENS)
		return history->span_start;
	return history->span_start + nr_unprotected;
}

static void observe(const struct kvp_sight *sight)
{
	uint32_t first = kvp_pyramid_prompt_end(sight->table->seq), end = sight->history->span_end;
	float *scores = sight->table->ledger->state, gain = 1;
	const float *mean = kvp_sight_mean(sight);

	if (first > sight->history->span_start && end - first > 1)
		gain += LATEST_GAIN * (float)(sight->position - first) / (float)(end - first - 1);
	for (size_t slot = 0; slot < sight->nr_slots; slot++)
		scores[slot] += gain * mean[slot];
}

const struct kvp_scorer_ops kvp_scorer_pyramid = { .observe = observe,
						   .first_observed = kvp_pyramid_prompt_end };

/* From 1 at the first layer down towards @least. */
static double share_at(const struct kvp_model *model, uint32_t layer, double least)
{
	return least + (1 - least) * (1 + cos(M_PI * layer / model->nr_layers)) / 2;
}

/* The tokens that @holder has are in, with the scores that @judge gives them. */
static void open_ballot(const struct kvp_seq *seq, const struct kvp_layer *holder,
			const struct kvp_layer *judge, const struct kvp_ballot *ballot)
{
	const struct kvp_table *table = &seq->tables[holder->first_stream];
	const uint32_t nr_tokens = ballot->end - ballot->first;

	for (uint32_t i = 0; i < nr_tokens; i++)
		ballot->scores[i] = OUT;
	for (uint32_t slot = 0; slot < table->nr_slots; slot++)
		if (table->ledger->positions[slot] - ballot->first < nr_tokens)
			ballot->scores[table->ledger->positions[slot] - ballot->first] = 0;
	for (uint32_t head = 0; head < judge->nr_kv_heads; head++) {
		table = &seq->tables[judge->first_stream + head];
		for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
			uint32_t i = table->ledger->positions[slot] - ballot->first;

			if (i < nr_tokens && ballot->scores[i] >= 0)
				ballot->scores[i] += kvp_policy_score(table, slot);
		}
	}
}

static uint64_t key_of(const struct kvp_ballot *ballot, uint32_t position, uint32_t nr_sinks)
{
	return kvp_rank_key(position < nr_sinks ? INFINITY :
						  ballot->scores[position - ballot->first],
			    position);
}

/* Leaves the keys of the tokens that are in. Returns how many. */
static uint32_t list_candidates(const struct kvp_ballot *ballot, uint32_t nr_sinks)
{
	uint32_t count = 0;

	for (uint32_t position = ballot->first; position < ballot->end; position++)
		if (ballot->scores[position - ballot->first] >= 0)
			ballot->keys[count++] = key_of(ballot, position, nr_sinks);
	return count;
}

/* @nr_kept is not 0. Sinks stay even if they are more. */
static void keep_best(const struct kvp_ballot *ballot, uint32_t nr_sinks, uint32_t nr_kept)
{
	uint32_t count = list_candidates(ballot, nr_sinks);
	uint64_t lowest = count > nr_kept ? kvp_select(ballot->keys, count, count - nr_kept) : 0;

	for (uint32_t position = kvp_max(ballot->first, nr_sinks); position < ballot->end;
	     position++)
		if (key_of(ballot, position, nr_sinks) < lowest)
			ballot->scores[position - ballot->first] = OUT;
}

void kvp_pyramid_pass_on(const struct kvp_seq *seq, uint32_t layer, const struct kvp_ballot *ballot)
{
	const struct kvp_spec *spec = &seq->policy->spec;
	uint32_t nr_kept;

	open_ballot(seq, &seq->model->layers[layer], &seq->model->layers[layer], ballot);
	nr_kept = (uint32_t)(share_at(seq->model, layer, spec->keep) *
			     list_candidates(ballot, spec->sinks));
	if (layer % spec->every == 0 && nr_kept > FEWEST_TOKENS)
		keep_best(ballot, spec->sinks, nr_kept);
}

void kvp_pyramid_commit(struct kvp_seq *seq, uint32_t selected_layer)
{
	struct kvp_history *history = &seq->policy->history;
	uint32_t end = kvp_pyramid_prompt_end(seq);

	if (history->span_start && end == history->span_start)
		return;
	if (history->prompt_first != history->span_start) {
		/* An earlier prompt that no compression has met stays as it is. */
		history->judged_end = kvp_max(history->judged_end, history->prompt_end);
		history->earlier_window = history->local_window;
	}
	history->prompt_first = history->span_start;
	history->prompt_end = kvp_min(end, kvp_step_end(seq));
	history->local_window = history->span_end - end;
	/* Before its end it has no scores, and it may yet be withdrawn. */
	history->uncut_layer =
		kvp_step_end(seq) < history->span_end ? seq->model->nr_layers : selected_layer + 1;
}

static void evict_losers(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables,
			 const struct kvp_ballot *ballot)
{
	for (struct kvp_table *table = tables; table < tables + nr_tables; table++) {
		for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
			uint32_t i = table->ledger->positions[slot] - ballot->first;

			if (i < ballot->end - ballot->first && ballot->scores[i] < 0)
				kvp_pass_evict(pass, table, slot);
		}
	}
}

/* The first layer has every token that is yet to be judged, so the workspace has room. */
static struct kvp_ballot ballot_of(const struct kvp_pass *pass, uint32_t first, uint32_t end)
{
	return (struct kvp_ballot){ first, end, pass->workspace->scores, pass->workspace->keys };
}

/* The decode rule, on the whole batches from @first on that end by @limit. Returns their end. */
static uint32_t cut_batches(struct kvp_pass *pass, struct kvp_table *tables, uint32_t first,
			    uint32_t limit)
{
	const struct kvp_model *model = pass->seq->model;
	const struct kvp_layer *layer = tables->ledger->layer;
	const double share = share_at(model, layer - model->layers, pass->spec->decode);
	const struct kvp_ballot all = ballot_of(
		pass, first, first + kvp_excess(limit, first) / BATCH_TOKENS * BATCH_TOKENS);

	if (all.end == first)
		return first;
	open_ballot(pass->seq, layer > model->layers ? layer - 1 : layer, layer, &all);
	for (uint32_t at = first; at < all.end; at += BATCH_TOKENS)
		keep_best(&(struct kvp_ballot){ at, at + BATCH_TOKENS, all.scores + (at - first),
						all.keys },
			  pass->spec->sinks,
			  kvp_max((uint32_t)(BATCH_TOKENS * BATCH_SHARE * share), 1));
	evict_losers(pass, tables, layer->nr_kv_heads, &all);
	return all.end;
}

void kvp_evict_pyramid(struct kvp_pass *pass, struct kvp_table *tables, uint32_t nr_tables)
{
	const struct kvp_seq *seq = pass->seq;
	struct kvp_history *history = pass->history;
	const uint32_t layer = tables->ledger->layer - seq->model->layers;
	uint32_t judged_end = history->judged_end;

	if (seq->nr_tokens < history->expected_end)
		return;
	if (history->prompt_end > judged_end) {
		struct kvp_ballot prompt =
			ballot_of(pass, history->prompt_first, history->prompt_end);

		cut_batches(pass, tables, judged_end, prompt.first);
		if (layer >= history->uncut_layer) {
			kvp_pyramid_pass_on(seq, layer - 1, &prompt);
			evict_losers(pass, tables, nr_tables, &prompt);
		}
		judged_end = prompt.end;
	}
	judged_end = cut_batches(
		pass, tables, judged_end,
		kvp_excess(seq->nr_tokens, kvp_max(pass->spec->window, history->local_window)));
	if (layer + 1 == seq->model->nr_layers)
		history->judged_end = judged_end;
}
