/* compress.c - run policies on their sequences, in rounds, until they meet their targets. */
#include "pager/policy/compress.h"

#include "pager/budget.h"
#include "pager/build.h"
#include "pager/compact.h"
#include "pager/latent/latent.h"
#include "pager/pin.h"
#include "pager/policy/parts.h"
#include "pager/policy/pressure.h"
#include "pager/recall/twin.h"
#include "pager/repack.h"
#include "pager/scratch.h"

#define MAX_ROUNDS 12
/* Each time that the staging is filled from a device costs a wait. */
#define DEVICE_STAGING_BYTES (4 * MIB)

#define for_each_pass(pass, passes) kvp_list_for_each_item(pass, passes, struct kvp_pass, link)

struct sizes {
	uint64_t nr_slots;
	uint64_t staging_bytes;
	uint32_t nr_streams;
};

static void measure(const struct kvp_seq *seq, struct sizes *sizes)
{
	const struct kvp_model *model = seq->model;
	bool spans_layer = kvp_spec_spans_layer(&seq->policy->spec);

	for (const struct kvp_layer *layer = model->layers;
	     layer < model->layers + model->nr_layers; layer++) {
		uint64_t nr_slots = 0;

		for (uint32_t head = 0; head < layer->nr_kv_heads; head++) {
			/* A round can leave a page in part empty for each format. */
			uint64_t own = kvp_ledger_slots(&seq->tables[layer->first_stream + head]) +
				       KVP_MAX_RUNGS * model->page_tokens;

			nr_slots = spans_layer ? nr_slots + own : kvp_max(nr_slots, own);
		}
		sizes->nr_slots = kvp_max(sizes->nr_slots, kvp_round_up(nr_slots, 64));
		sizes->staging_bytes =
			kvp_max(sizes->staging_bytes, kvp_staging_bytes(&layer->layout));
	}
	sizes->nr_streams = kvp_max(sizes->nr_streams, model->nr_streams);
}

static uint64_t workspace_bytes(const struct sizes *sizes)
{
	return sizes->nr_slots * (2 * sizeof(uint64_t) + sizeof(float) + 1) + sizes->staging_bytes;
}

uint64_t kvp_compress_excess_scratch(const struct kvp_seq *seq, uint32_t nr_added)
{
	struct sizes sizes = { 0 };
	uint64_t nr_heads = kvp_spec_spans_layer(&seq->policy->spec) ? seq->model->max_kv_heads : 1;
	uint64_t weights_bytes;

	measure(seq, &sizes);
	sizes.nr_slots += nr_heads * nr_added;
	/* One query's weights, with their records, cannot be split either. */
	weights_bytes = sizes.nr_slots / nr_heads * seq->model->max_group * (sizeof(float) + 1);
	return kvp_excess(kvp_max(workspace_bytes(&sizes), weights_bytes),
			  seq->pager->plan.scratch_bytes);
}

static struct kvp_workspace workspace_at(uint64_t *memory, const struct sizes *sizes)
{
	float *scores = (void *)(memory + 2 * sizes->nr_slots);
	uint8_t *wishes = (void *)(scores + sizes->nr_slots);

	return (struct kvp_workspace){ memory, memory + sizes->nr_slots, scores,
				       wishes, wishes + sizes->nr_slots, sizes->staging_bytes };
}

/* No query will see them again. Unless the policy evicts, the latest step can still be undone. */
static void drop_behind_window(struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_seq *seq = pass->seq;
	struct kvp_history *history = pass->history;
	bool evicts = pass->spec->preset->traits & KVP_POLICY_EVICTS;
	bool undoable = !evicts || (pass->spec->preset->is_auto && kvp_trims_windows(seq));
	uint32_t length = undoable ? history->step_start : seq->nr_tokens;
	uint32_t start = kvp_window_start(seq->model->streams[table - seq->tables].window, length);

	/* Tokens leave for latent pages in order, and are trimmed there. */
	if (!start || seq->latent || !(evicts || kvp_trims_windows(seq)))
		return;
	for (uint32_t slot = 0; slot < table->nr_slots; slot++) {
		if (table->ledger->positions[slot] >= start)
			continue;
		history->lowest_evicted =
			kvp_min(history->lowest_evicted, table->ledger->positions[slot]);
		history->evicted_at = kvp_max(history->evicted_at, length);
		kvp_ledger_punch(table, slot);
	}
}

static int repack_table(struct kvp_pass *pass, struct kvp_table *table)
{
	const struct kvp_workspace *workspace = pass->workspace;
	const struct kvp_preset *preset = pass->spec->preset;
	struct kvp_repack repack = {
		.recoder = { table, &pass->spec->ladder, kvp_pass_staging(pass, table),
			     .sharers_follow = pass->sharers_follow, .lags = pass->lags },
		.wishes = preset->wish && preset->wish(pass, table) ? workspace->wishes : NULL,
		.spare_share = pass->spare_share,
		.picks = workspace->picks,
		.spare = workspace->keys,
	};
	int err = kvp_repack(&repack);

	pass->changed |= repack.changed;
	return err;
}

/* Called without the lock. */
static int finish_builds(const struct kvp_pass *pass)
{
	struct kvp_pager *pager = pass->seq->pager;
	int err;

	if (pass->lags || pager->backend->host_memory)
		return 0;
	pthread_mutex_lock(&pager->lock);
	err = kvp_builds_finish(pass->seq, true);
	pthread_mutex_unlock(&pager->lock);
	return err;
}

/* A layer is judged as a whole, when its first table comes up. */
static int compress_stream(struct kvp_pass *pass, uint32_t index)
{
	const struct kvp_model *model = pass->seq->model;
	uint32_t nr_heads = model->streams[index].head ?
				    0 :
				    model->layers[model->streams[index].layer].nr_kv_heads;
	struct kvp_table *table = &pass->seq->tables[index];

	for (uint32_t head = 0; head < nr_heads; head++)
		drop_behind_window(pass, &table[head]);
	if (nr_heads && pass->spec->preset->evict)
		pass->spec->preset->evict(pass, table, nr_heads);
	kvp_pass_settle_shifts(pass, table);
	return repack_table(pass, table);
}

/* Once only: the tables that came later may have freed what it lacked. */
static bool may_retry(const struct kvp_pass *pass)
{
	return pass->err == -ENOMEM && pass->changed && pass->round == KVP_TIGHT_ROUND;
}

static bool needs_round(struct kvp_pass *pass, uint32_t round)
{
	pass->round = pass->first_round + round;
	if (pass->postponed || kvp_builds_pending(pass->seq))
		return false;
	if (pass->round >= MAX_ROUNDS || (pass->err && !may_retry(pass)))
		return false;
	return pass->spec->preset->is_auto ? kvp_auto_needs_round(pass) :
					     kvp_budget_needs_round(pass);
}

static void note_error(struct kvp_pass *pass, struct kvp_first_error *failure, int err)
{
	pass->err = err ? err : pass->err;
	kvp_first_error_note(failure, err);
}

/* Called without the lock. */
static void run_round(struct kvp_list *passes, struct kvp_workspace *workspace, uint32_t nr_streams,
		      struct kvp_first_error *failure)
{
	for_each_pass(pass, passes) {
		pass->workspace = workspace;
		if (pass->active && pass->spec->preset->prepare) {
			pass->err = pass->spec->preset->prepare(pass);
			kvp_first_error_note(failure, pass->err);
			pass->active = !pass->err && !pass->postponed;
		}
	}
	/* A table that fails does not hold up the others, which may free the room it lacked. */
	for (uint32_t index = 0; index < nr_streams; index++) {
		for_each_pass(pass, passes) {
			uint32_t nr_own = pass->seq->model->nr_streams;

			if (!pass->active || index >= nr_own)
				continue;
			note_error(pass, failure, compress_stream(pass, index));
			/* Its sharers are about to leave the same pages. */
			if (pass->sharers_follow || index == nr_own - 1)
				note_error(pass, failure, finish_builds(pass));
		}
	}
}

/* Returns whether there was a round to run. */
static bool try_round(struct kvp_pager *pager, struct kvp_list *passes, uint32_t round,
		      struct kvp_first_error *failure)
{
	struct kvp_workspace workspace;
	struct kvp_scratch scratch;
	struct sizes sizes = { 0 };
	int err;

	for_each_pass(pass, passes) {
		pass->active = pass->active && needs_round(pass, round);
		if (pass->active)
			measure(pass->seq, &sizes);
	}
	if (!sizes.nr_streams)
		return false;
	if (!pager->backend->host_memory)
		sizes.staging_bytes +=
			kvp_min(kvp_excess(pager->plan.scratch_bytes / 2, workspace_bytes(&sizes)),
				DEVICE_STAGING_BYTES) /
			64 * 64;
	err = kvp_scratch_get(pager, workspace_bytes(&sizes), &scratch);
	kvp_first_error_note(failure, err);
	if (err)
		return false;
	workspace = workspace_at(scratch.data, &sizes);
	pthread_mutex_unlock(&pager->lock);
	run_round(passes, &workspace, sizes.nr_streams, failure);
	pthread_mutex_lock(&pager->lock);
	kvp_scratch_put(pager, &scratch);
	return true;
}

struct kvp_pass *kvp_compress_enlist(struct kvp_seq *seq, struct kvp_list *passes)
{
	struct kvp_policy *policy = seq->policy;
	uint64_t ratio_bytes = kvp_ratio_bytes(seq);

	policy->pass = (struct kvp_pass){
		.seq = seq,
		.spec = &policy->spec,
		.history = &policy->history,
		.target_bytes = ratio_bytes,
		.ratio_bytes = ratio_bytes,
		.budget = policy->spec.budget,
		.may_evict = true,
		.active = true,
	};
	kvp_list_add_tail(passes, &policy->pass.link);
	return &policy->pass;
}

/* Before any scratch is taken. A pass that lags goes on where the last one had to stop. */
static int catch_up(struct kvp_pass *pass)
{
	struct kvp_seq *seq = pass->seq;
	struct kvp_mail *mail = kvp_seq_mail(seq);
	int err;

	if (!mail)
		return 0;
	pass->changed = kvp_builds_pending(seq);
	/* Without a scorer the news is only the queries' power, which is not worth a wait. */
	err = kvp_mail_read(seq, !pass->lags && pass->spec->scorer);
	if (!err)
		err = kvp_builds_finish(seq, !pass->lags);
	pass->first_round = pass->lags && pass->spec->preset->is_auto ? mail->next_round : 0;
	return err;
}

/* Also before any scratch is taken. The new latents are then quantized in a pass of their own. */
static int fold_latents(struct kvp_seq *seq, struct kvp_list *passes)
{
	int err = kvp_latent_fold(seq);

	if (seq->latent->policy &&
	    seq->latent->policy->history.compressed_at != seq->latent->nr_tokens)
		kvp_compress_enlist(seq->latent, passes);
	return err;
}

/* Returns whether there is more to do, once mail has come. */
static bool leave_off(const struct kvp_pass *pass)
{
	struct kvp_mail *mail = kvp_seq_mail(pass->seq);
	bool unfinished = pass->postponed || kvp_builds_pending(pass->seq);

	if (mail)
		mail->next_round = unfinished ? pass->round : 0;
	return unfinished;
}

static void freeze_twin_tails(struct kvp_list *passes, bool frozen)
{
	for_each_pass(pass, passes)
		if (pass->seq->recall)
			kvp_twin_freeze_tails(pass->seq, frozen);
}

int kvp_compress(struct kvp_pager *pager, struct kvp_list *passes)
{
	struct kvp_first_error failure = { 0 };
	uint64_t start_ns = kvp_now_ns();
	bool changed = false;

	for_each_pass(pass, passes) {
		note_error(pass, &failure, catch_up(pass));
		if (pass->seq->latent)
			kvp_first_error_note(&failure, fold_latents(pass->seq, passes));
	}
	freeze_twin_tails(passes, true);
	for (uint32_t round = 0; try_round(pager, passes, round, &failure);)
		round++;
	freeze_twin_tails(passes, false);
	for_each_pass(pass, passes) {
		/* Pressure has a target of its own, and leaves a ratio still to be met. */
		if (!leave_off(pass) && !failure.err && pass->target_bytes == pass->ratio_bytes)
			pass->history->compressed_at = pass->seq->nr_tokens;
		*(pass->seq->recall ? &pager->stats.tokens_archived :
				      &pager->stats.tokens_evicted) += pass->nr_evicted;
		pass->history->has_lost |= pass->changed || kvp_builds_pending(pass->seq) ||
					   pass->history->lowest_evicted != KVP_NO_TOKEN;
		changed |= pass->changed;
		kvp_pin_recount(pass->seq);
	}
	for_each_pass(pass, passes)
		if (pass->seq->recall)
			kvp_first_error_note(&failure, kvp_recall_settle(pass->seq));
	if (changed)
		kvp_compact_fine(pager);
	pager->stats.compress_ns += kvp_now_ns() - start_ns;
	/* Once is enough to say that something is wrong; the counter says how often. */
	if (failure.err && !pager->stats.compressions_failed++) {
		pthread_mutex_unlock(&pager->lock);
		kvp_pager_log(pager, KVP_LOG_WARNING, "a sequence could not be compressed: %s",
			      failure.message);
		pthread_mutex_lock(&pager->lock);
	}
	return kvp_first_error_raise(&failure);
}

static int compress_alone(struct kvp_seq *seq, bool lags)
{
	struct kvp_policy *policy = seq->policy;
	struct kvp_list passes;

	if (policy->history.compressed_at == seq->nr_tokens && !kvp_builds_pending(seq))
		return 0;
	/* By rank, distances must stay within the budget even while the prompt goes on. */
	if (seq->nr_tokens < policy->history.expected_end &&
	    policy->spec.positions != KVP_POSITIONS_RANK)
		return seq->recall ? kvp_recall_settle(seq) : 0;
	kvp_list_init(&passes);
	kvp_compress_enlist(seq, &passes)->lags = lags;
	return kvp_compress(seq->pager, &passes);
}

int kvp_compress_if_due(struct kvp_seq *seq)
{
	bool ends_step;
	int err;

	if (!seq->policy)
		return 0;
	ends_step = seq->policy->history.deferred;
	seq->policy->history.deferred = false;
	err = compress_alone(seq, ends_step && seq->policy->spec.preset->may_lag &&
					  kvp_policy_is_hurried(seq));
	if (seq->pager->unmet_bytes && !err)
		kvp_pressure_relieve(seq->pager, seq, &(struct kvp_demand){ 0 });
	return err;
}

int kvp_seq_compress(struct kvp_seq *seq)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = kvp_seq_check_between_steps(seq, "compress");
	return kvp_seq_leave(seq, err ? err : kvp_compress_if_due(seq));
}
