/* seq.c - create, fork, truncate and free sequences. */
#include "pager/seq.h"

#include <string.h>

#include "pager/abi.h"
#include "pager/budget.h"
#include "pager/cache/lineage.h"
#include "pager/latent/projections.h"
#include "pager/pace.h"
#include "pager/pin.h"
#include "pager/policy/policy.h"
#include "pager/policy/pressure.h"
#include "pager/policy/pruning.h"
#include "pager/recall/recall.h"

/* Free frames worth keeping, since new memory costs page faults. */
#define CUSHION_BYTES (64 * MIB)

int kvp_seq_enter(struct kvp_seq *seq)
{
	int err = kvp_abi_require(seq, "the sequence");

	if (!err)
		err = kvp_pager_enter(seq->pager);
	if (err)
		return err;
	while (seq->busy)
		kvp_pager_sleep(seq->pager);
	seq->busy = true;
	return 0;
}

int kvp_seq_leave(struct kvp_seq *seq, int err)
{
	seq->busy = false;
	kvp_pager_leave(seq->pager);
	return err;
}

int kvp_seq_check_item(const struct kvp_seq *seq, uint32_t index, bool well_formed,
		       const struct kvp_model **model)
{
	if (!well_formed)
		return kvp_fail(-EINVAL, "item %u: its size or reserved field is wrong", index);
	if (!seq)
		return kvp_fail(-EINVAL, "item %u: the sequence is NULL", index);
	if (*model && seq->model != *model)
		return kvp_fail(-EINVAL, "item %u: its sequence belongs to another model", index);
	*model = seq->model;
	return 0;
}

int kvp_seq_check_in_batch(const struct kvp_seq *seq, const struct kvp_seq *first)
{
	if (seq->busy)
		return kvp_fail(-EINVAL, "its sequence is in the batch twice");
	if (seq->stream != first->stream)
		return kvp_fail(-EINVAL, "its sequence has another stream than the first");
	return 0;
}

int kvp_seq_check_unmapped(const struct kvp_seq *seq, const char *action)
{
	if (!kvp_list_empty(&seq->mappings))
		return kvp_fail(-EBUSY, "cannot %s while a layer is mapped; unmap it first",
				action);
	return 0;
}

int kvp_seq_check_intact(const struct kvp_seq *seq)
{
	if (seq->step_failed)
		return kvp_fail(-EINVAL, "an append of this step failed; abort the step");
	return 0;
}

int kvp_seq_check_between_steps(const struct kvp_seq *seq, const char *action)
{
	if (seq->step_tokens)
		return kvp_fail(-EINVAL, "cannot %s during a step; commit or abort it first",
				action);
	return 0;
}

int kvp_seq_resize_tokens(struct kvp_seq *seq, uint32_t capacity)
{
	int err = kvp_metadata_resize(seq->pager, &seq->token_ids,
				      seq->token_capacity * sizeof(*seq->token_ids),
				      capacity * sizeof(*seq->token_ids));

	if (!err)
		seq->token_capacity = capacity;
	return err;
}

static bool is_counted(const struct kvp_seq *seq)
{
	return !seq->hidden && !seq->model->is_inner;
}

static void set_logical_length(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_stats *stats = &seq->pager->stats;

	if (is_counted(seq))
		stats->logical_bytes +=
			((uint64_t)nr_tokens - seq->nr_tokens) * seq->model->token_bytes;
	stats->logical_peak_bytes = kvp_max(stats->logical_peak_bytes, stats->logical_bytes);
	seq->nr_tokens = nr_tokens;
}

void kvp_seq_set_length(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_pager *pager = seq->pager;

	kvp_lineage_truncate(seq, nr_tokens);
	if (seq->recall)
		kvp_recall_set_length(seq, nr_tokens);
	if (seq->latent && nr_tokens < seq->latent->nr_tokens)
		kvp_seq_set_length(seq->latent, nr_tokens);
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		kvp_table_close_window(&seq->tables[i]);
		kvp_table_truncate(&seq->tables[i], nr_tokens);
	}
	if (nr_tokens < seq->nr_tokens + seq->step_tokens)
		kvp_mail_truncate(seq, nr_tokens);
	if (seq->policy)
		kvp_pruning_end(seq);
	if (seq->policy && nr_tokens < seq->nr_tokens)
		kvp_policy_truncate(seq, nr_tokens);
	if (seq->token_ids)
		kvp_seq_resize_tokens(
			seq, nr_tokens ? kvp_array_capacity(seq->token_capacity, nr_tokens) : 0);
	set_logical_length(seq, nr_tokens);
	seq->step_tokens = 0;
	seq->step_failed = false;
	kvp_pin_recount(seq);
	while (pager->pool.free_bytes > CUSHION_BYTES + pager->plan.window_bytes &&
	       kvp_pool_release_one(&pager->pool, NULL))
		;
}

/* The same in stints, so it may sleep. A ledger would be walked anew in each, so it gets one. */
static void shorten(struct kvp_seq *seq, uint32_t nr_tokens)
{
	const struct kvp_model *model = seq->model;
	uint32_t stint_tokens = kvp_div_up(KVP_STINT_PAGES, model->nr_streams) * model->page_tokens;
	uint64_t nr_done = 0;

	while (!seq->policy && seq->nr_tokens - nr_tokens > stint_tokens) {
		kvp_seq_set_length(seq, seq->nr_tokens - stint_tokens);
		kvp_pace(seq->pager, &nr_done, KVP_STINT_PAGES);
	}
	kvp_seq_set_length(seq, nr_tokens);
}

static int seq_init(struct kvp_model *model, const struct kvp_spec *spec, struct kvp_seq **out)
{
	struct kvp_pager *pager = model->pager;
	struct kvp_seq *seq;

	if (pager->stats.sequences == KVP_MAX_SEQUENCES)
		return kvp_fail(-ENOMEM, "a pager holds at most %u sequences", KVP_MAX_SEQUENCES);
	seq = kvp_metadata_alloc(pager, kvp_seq_bytes(model));
	if (!seq)
		return -ENOMEM;
	seq->pager = pager;
	seq->model = model;
	seq->last_used = pager->clock;
	kvp_list_init(&seq->mappings);
	kvp_list_init(&seq->lru_link);
	kvp_list_init(&seq->bulky_link);
	kvp_list_init(&seq->trailing_link);
	kvp_list_init(&seq->prefetch_link);
	for (uint32_t i = 0; i < model->nr_streams; i++)
		kvp_table_init(&seq->tables[i], seq, model->streams[i].class);
	for (uint32_t i = 0; !pager->backend->host_memory && i < model->nr_streams; i++)
		seq->tables[i].mirror = (struct kvp_mirror *)(seq->tables + model->nr_streams) + i;
	if (kvp_seq_mail(seq))
		kvp_mail_init(kvp_seq_mail(seq));
	if (spec && kvp_policy_attach(seq, spec)) {
		kvp_metadata_free(pager, seq, kvp_seq_bytes(model));
		return -ENOMEM;
	}
	kvp_list_add_tail(&pager->sequences, &seq->link);
	pager->stats.sequences += is_counted(seq);
	model->refs++;
	*out = seq;
	return 0;
}

int kvp_seq_create_hidden(struct kvp_model *model, struct kvp_seq **out)
{
	int err = seq_init(model, NULL, out);

	if (!err) {
		(*out)->hidden = true;
		(*out)->last_used = 0;
		model->pager->stats.sequences--;
	}
	return err;
}

static uint32_t ids_to_inherit(const struct kvp_seq *parent)
{
	return parent && parent->token_ids ? parent->nr_tokens : 0;
}

static struct kvp_demand seq_demand(const struct kvp_model *model, const struct kvp_spec *spec,
				    const struct kvp_seq *parent)
{
	uint64_t bytes = kvp_metadata_cost(kvp_seq_bytes(model)) +
			 kvp_metadata_cost(ids_to_inherit(parent) * sizeof(int32_t)) +
			 (parent ? kvp_lineage_bytes(parent) : 0) +
			 (spec ? kvp_metadata_cost(kvp_policy_bytes(model, spec)) : 0) +
			 (spec && spec->recalls ? kvp_recall_bytes(model, parent) : 0);

	for (uint32_t i = 0; parent && i < model->nr_streams; i++)
		bytes += kvp_table_cost(&parent->tables[i], parent->tables[i].nr_pages);
	return (struct kvp_demand){ .metadata_bytes = bytes };
}

/* @spec is NULL for "exact". Also admits what it will take over from @parent, if any. May sleep. */
static int seq_alloc(struct kvp_model *model, const struct kvp_spec *spec, struct kvp_seq *parent,
		     struct kvp_seq **out)
{
	struct kvp_demand demand = seq_demand(model, spec, parent);
	int err = spec ? kvp_policy_enrol(model, spec) : 0;

	if (err)
		return err;
	if (kvp_pressure_relieve(model->pager, parent, &demand))
		demand = seq_demand(model, spec, parent);
	err = kvp_budget_admit(model->pager, &demand);
	if (!err)
		err = seq_init(model, spec, out);
	if (err && spec)
		kvp_policy_withdraw(model, spec);
	if (err || !spec || !spec->recalls)
		return err;
	err = kvp_recall_attach(*out);
	if (err)
		kvp_seq_destroy(*out);
	return err;
}

void kvp_seq_destroy(struct kvp_seq *seq)
{
	struct kvp_pager *pager = seq->pager;
	struct kvp_model *model = seq->model;

	kvp_pin_unmap_all(seq);
	kvp_pressure_forget(seq);
	kvp_seq_set_length(seq, 0);
	if (seq->recall)
		kvp_recall_detach(seq);
	if (seq->latent)
		kvp_seq_destroy(seq->latent);
	if (seq->policy)
		kvp_policy_detach(seq);
	kvp_lineage_detach(seq);
	kvp_list_remove(&seq->prefetch_link);
	kvp_list_remove(&seq->link);
	pager->stats.sequences -= is_counted(seq);
	kvp_metadata_free(pager, seq, kvp_seq_bytes(model));
	kvp_model_put(model);
}

static int add_inner(struct kvp_seq *seq)
{
	const struct kvp_spec *outer = &seq->policy->spec;
	const struct kvp_spec spec = kvp_spec_for_latents(outer);
	int err = seq_alloc(outer->projections->models[spec.ladder.formats[0]],
			    spec.ladder.nr_rungs > 1 ? &spec : NULL, NULL, &seq->latent);

	if (!err)
		seq->latent->outer = seq;
	return err;
}

static int create_seq(struct kvp_model *model, struct kvp_spec *spec, uint32_t flags,
		      struct kvp_seq **out)
{
	struct kvp_seq *seq;
	int err = kvp_spec_bind(spec, model);

	if (!err && (spec->preset->traits & KVP_POLICY_PROJECTS))
		err = kvp_projections_get(model, spec);
	if (!err)
		err = seq_alloc(model, spec->preset->traits ? spec : NULL, NULL, &seq);
	if (err)
		return err;
	seq->flags = flags;
	err = spec->projections ? add_inner(seq) : 0;
	if (err)
		kvp_seq_destroy(seq);
	else
		*out = seq;
	return err;
}

int kvp_seq_create(struct kvp_model *model, const struct kvp_seq_options *given,
		   struct kvp_seq **out)
{
	struct kvp_seq_options options = { 0 };
	struct kvp_spec spec;
	int err = 0;

	if (kvp_abi_require(model, "the model") || kvp_abi_require(out, "out"))
		return -EINVAL;
	if (given)
		err = kvp_abi_import(&options, sizeof(options), given, "kvp_seq_options");
	if (!err && (options.flags & ~KVP_SEQ_TRIM_WINDOWS))
		err = kvp_fail(-EINVAL, "the sequence flags %#x include unknown ones",
			       options.flags);
	if (!err)
		err = kvp_spec_parse(options.policy, &spec);
	if (!err)
		err = kvp_pager_enter(model->pager);
	if (err)
		return err;
	err = create_seq(model, &spec, options.flags, out);
	kvp_pager_leave(model->pager);
	return err;
}

/* Drops the bulk of its pages. Only reclaim may find it meanwhile, since its parts disagree. */
static void empty_out(struct kvp_seq *seq)
{
	kvp_list_remove(&seq->link);
	kvp_list_remove(&seq->prefetch_link);
	kvp_pin_unmap_all(seq);
	if (seq->policy)
		kvp_lineage_truncate(seq, 0);
	if (seq->recall)
		shorten(seq->recall->archive, 0);
	if (seq->latent)
		empty_out(seq->latent);
	shorten(seq, 0);
}

void kvp_seq_free(struct kvp_seq *seq)
{
	struct kvp_pager *pager;

	if (!seq || kvp_seq_enter(seq))
		return;
	pager = seq->pager;
	kvp_pressure_forget(seq);
	pager->nr_freeing++;
	empty_out(seq);
	pager->nr_freeing--;
	kvp_seq_destroy(seq);
	kvp_pager_leave(pager);
}

/* May sleep, so it comes after all that a fork allocates. */
static void share_tables(struct kvp_seq *child, const struct kvp_seq *parent)
{
	uint64_t nr_done = 0;

	child->busy = true;
	/* Beams are forked anew at every step, and still run at their parent's pace. */
	child->has_run = parent->has_run;
	child->last_used = parent->last_used;
	if (parent->recall)
		share_tables(child->recall->archive, parent->recall->archive);
	for (uint32_t i = 0; i < parent->model->nr_streams; i++) {
		kvp_table_share(&child->tables[i], &parent->tables[i]);
		kvp_pace(child->pager, &nr_done, parent->tables[i].nr_pages);
	}
	child->busy = false;
}

static int fork_seq(struct kvp_seq *parent, struct kvp_seq **out)
{
	uint32_t nr_ids = ids_to_inherit(parent);
	struct kvp_seq *child;
	int err;

	err = seq_alloc(parent->model, parent->policy ? &parent->policy->spec : NULL, parent,
			&child);
	if (err)
		return err;
	err = kvp_seq_resize_tokens(child, nr_ids);
	for (uint32_t i = 0; !err && i < parent->model->nr_streams; i++)
		err = kvp_table_fit(&child->tables[i], &parent->tables[i]);
	if (!err && parent->recall)
		err = kvp_recall_share(child, parent);
	if (!err)
		err = kvp_lineage_fork(child, parent);
	if (err) {
		kvp_seq_destroy(child);
		return err;
	}
	share_tables(child, parent);
	if (nr_ids)
		memcpy(child->token_ids, parent->token_ids, nr_ids * sizeof(*child->token_ids));
	set_logical_length(child, parent->nr_tokens);
	/* A sweep between the stints saw no window in a child without a length. */
	child->may_trail = true;
	kvp_seq_update_lru(child);
	child->flags = parent->flags;
	child->stream = parent->stream;
	if (parent->policy)
		child->policy->history = parent->policy->history;
	*out = child;
	return 0;
}

/* The child is whole only once it has its inner sequence, so nobody may compress it till then. */
static int fork_with_latents(struct kvp_seq *parent, struct kvp_seq **out)
{
	struct kvp_seq *child;
	int err = fork_seq(parent, &child);

	if (err)
		return err;
	child->busy = true;
	err = parent->latent ? fork_seq(parent->latent, &child->latent) : 0;
	child->busy = false;
	if (err) {
		kvp_seq_destroy(child);
		return err;
	}
	if (child->latent)
		child->latent->outer = child;
	*out = child;
	return 0;
}

int kvp_seq_fork(struct kvp_seq *seq, struct kvp_seq **out)
{
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = kvp_seq_check_between_steps(seq, "fork");
	/* The child would miss what the mail has to say. */
	if (!err)
		err = kvp_mail_catch_up(seq, true);
	return kvp_seq_leave(seq, err ? err : fork_with_latents(seq, out));
}

int kvp_seq_set_stream(struct kvp_seq *seq, void *stream)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	seq->stream = stream;
	return kvp_seq_leave(seq, 0);
}

static int check_truncation(struct kvp_seq *seq, uint32_t nr_tokens)
{
	const struct kvp_model *model;
	int err = kvp_seq_check_between_steps(seq, "truncate");

	if (!err)
		err = kvp_seq_check_unmapped(seq, "truncate");
	if (!err && nr_tokens > seq->nr_tokens)
		err = kvp_fail(-EINVAL, "cannot truncate a sequence of %u tokens to %u",
			       seq->nr_tokens, nr_tokens);
	if (!err && seq->latent) {
		seq = seq->latent;
		nr_tokens = kvp_min(nr_tokens, seq->nr_tokens);
	}
	if (!err && seq->policy && !seq->recall)
		return kvp_policy_check_truncation(seq, nr_tokens);
	seq = kvp_seq_in_order(seq);
	model = seq->model;
	for (uint32_t i = 0; !err && nr_tokens && i < model->nr_streams; i++)
		if (kvp_stream_first_page(model, i, nr_tokens) < seq->tables[i].first_page)
			err = kvp_fail(-ERANGE,
				       "cannot truncate to %u tokens: layer %u would see tokens "
				       "before %u, which were trimmed",
				       nr_tokens, model->streams[i].layer,
				       seq->tables[i].first_page * model->page_tokens);
	return err;
}

int kvp_seq_truncate(struct kvp_seq *seq, uint32_t nr_tokens)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = check_truncation(seq, nr_tokens);
	if (!err)
		shorten(seq, nr_tokens);
	return kvp_seq_leave(seq, err);
}
