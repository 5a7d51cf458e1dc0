/*
 * step.c - a forward pass as a transaction.
 *
 * Begin makes every descriptor that the step can need. That reserves their
 * room, so appends allocate nothing but frames, and abort is a truncation.
 */
#include "pager/step.h"

#include "pager/budget.h"
#include "pager/cache/lineage.h"
#include "pager/pin.h"
#include "pager/policy/compress.h"
#include "pager/policy/pressure.h"
#include "pager/recall/twin.h"
#include "pager/reclaim.h"

#define MAX_RELIEFS 3
/* An engine may hand open steps between threads, so we could be waiting for our own. */
#define PATIENCE_NS UINT64_C(5000000000)

/* Only this sequence's own fork could share an unshared page, and none comes during a step. */
static bool needs_spare(const struct kvp_table *table)
{
	if (kvp_next_step_twins(table))
		return table->nr_tokens % kvp_page_tokens(table) &&
		       table->pages[table->nr_pages - 1]->refs > 2;
	return table->nr_slots % kvp_page_tokens(table) &&
	       table->pages[table->nr_pages - 1]->refs > 1;
}

/* A twin starts with its archived page. */
static uint32_t first_slot(const struct kvp_table *table)
{
	bool starts_twin = table->seq->recall && table->nr_tokens % kvp_page_tokens(table) == 0;

	return starts_twin ? kvp_ledger_slots(table) : table->nr_slots;
}

static uint32_t pages_for(const struct kvp_table *table, uint32_t length)
{
	return kvp_div_up((uint64_t)first_slot(table) + length - table->nr_tokens,
			  kvp_page_tokens(table));
}

static uint32_t token_capacity(const struct kvp_seq *seq, uint32_t length, bool has_ids)
{
	return has_ids || seq->token_ids ? kvp_array_capacity(seq->token_capacity, length) : 0;
}

uint64_t kvp_seq_token_growth(const struct kvp_seq *seq, uint32_t length, bool has_ids)
{
	return kvp_excess(kvp_metadata_cost(token_capacity(seq, length, has_ids) * sizeof(int32_t)),
			  kvp_metadata_cost(seq->token_capacity * sizeof(int32_t)));
}

static void add_table_demand(const struct kvp_table *table, uint32_t length,
			     struct kvp_demand *demand)
{
	uint32_t nr_pages = pages_for(table, length);
	uint64_t nr_added = nr_pages - table->nr_pages, nr_created = nr_added + needs_spare(table);

	demand->page_bytes += nr_created * table->class->frame_bytes;
	demand->archived_bytes += table->seq->owner ? nr_created * table->class->frame_bytes : 0;
	demand->pinned_bytes += table->seq->pinned ? nr_added * table->class->frame_bytes : 0;
	demand->metadata_bytes += nr_created * kvp_metadata_cost(sizeof(struct kvp_page)) +
				  kvp_table_growth(table, nr_pages);
}

static void add_archive_demand(const struct kvp_table *hot, uint32_t length,
			       struct kvp_demand *demand)
{
	const struct kvp_table *archived = kvp_archive_table(hot);

	if (kvp_next_step_twins(hot))
		demand->metadata_bytes += kvp_table_growth(archived, pages_for(archived, length));
	else
		add_table_demand(archived, length, demand);
}

static struct kvp_demand step_demand(const struct kvp_seq *seq, uint32_t length, bool has_ids)
{
	struct kvp_demand demand = { .metadata_bytes = kvp_seq_token_growth(seq, length, has_ids),
				     .for_cache = seq->hidden,
				     .from_reserve = seq->outer };

	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		add_table_demand(&seq->tables[i], length, &demand);
		if (seq->recall)
			add_archive_demand(&seq->tables[i], length, &demand);
	}
	/* Looked for, not set aside: RAM must not fill so far that nothing can be compressed. */
	if (seq->policy && !seq->outer && !seq->pager->spills)
		demand.metadata_bytes += kvp_compress_excess_scratch(seq, length - seq->nr_tokens);
	return demand;
}

static int reserve_pages(struct kvp_table *table, uint32_t length)
{
	if (needs_spare(table)) {
		table->spare = kvp_page_create(table->seq->pager, table->class, table->seq->owner);
		if (!table->spare)
			return -ENOMEM;
	}
	table->nr_slots = first_slot(table);
	return kvp_table_extend(table, pages_for(table, length));
}

static int reserve_archived(struct kvp_table *hot, uint32_t length)
{
	struct kvp_table *archived = kvp_archive_table(hot);

	hot->twins = kvp_next_step_twins(hot);
	if (!hot->twins)
		return reserve_pages(archived, length);
	return kvp_table_resize(archived,
				kvp_table_capacity(archived, pages_for(archived, length)));
}

int kvp_seq_record_tokens(struct kvp_seq *seq, uint32_t length, const int32_t *token_ids)
{
	uint32_t nr_known = seq->token_ids ? seq->nr_tokens : 0;
	int err = kvp_seq_resize_tokens(seq, token_capacity(seq, length, token_ids));

	for (uint32_t i = nr_known; !err && seq->token_ids && i < length; i++)
		seq->token_ids[i] = token_ids && i >= seq->nr_tokens ?
					    token_ids[i - seq->nr_tokens] :
					    KVP_TOKEN_UNKNOWN;
	return err;
}

static struct kvp_demand demand_after_relief(struct kvp_seq *seq, uint32_t length, bool has_ids)
{
	struct kvp_demand demand = step_demand(seq, length, has_ids);
	uint64_t patience_ns = PATIENCE_NS;

	do {
		/* Another thread may take the room that a relief has made. */
		for (int i = 0; i < MAX_RELIEFS && kvp_pressure_relieve(seq->pager, seq, &demand);
		     i++)
			demand = step_demand(seq, length, has_ids);
	} while (kvp_pressure_await(seq, &demand, &patience_ns));
	return demand;
}

static bool is_resident(const struct kvp_seq *seq)
{
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		const struct kvp_table *table = &seq->tables[i];

		if (table->mapped_from > table->first_page &&
		    table->mapped_from > kvp_table_first_visible(table,
								 seq->model->streams[i].window,
								 seq->nr_tokens))
			return false;
	}
	return true;
}

static int reserve(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids,
		   const struct kvp_demand *demand)
{
	uint32_t length = seq->nr_tokens + nr_tokens;
	int err = kvp_budget_admit(seq->pager, demand);

	for (uint32_t i = 0; !err && seq->recall && i < seq->model->nr_streams; i++)
		err = reserve_archived(&seq->tables[i], length);
	for (uint32_t i = 0; !err && i < seq->model->nr_streams; i++)
		err = reserve_pages(&seq->tables[i], length);
	if (!err)
		err = kvp_seq_record_tokens(seq, length, token_ids);
	if (err) {
		kvp_seq_set_length(seq, seq->nr_tokens);
		return err;
	}
	seq->step_tokens = nr_tokens;
	kvp_seq_in_order(seq)->step_tokens = nr_tokens;
	seq->stepper = pthread_self();
	seq->step_bytes = demand->page_bytes + demand->metadata_bytes;
	seq->stays_resident = is_resident(seq);
	if (seq->policy)
		kvp_policy_begin(seq);
	kvp_pin_recount(seq);
	return 0;
}

int kvp_step_reserve(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids)
{
	struct kvp_demand demand = step_demand(seq, seq->nr_tokens + nr_tokens, token_ids);

	return reserve(seq, nr_tokens, token_ids, &demand);
}

static int begin(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids)
{
	struct kvp_demand demand;
	int err;

	if (!seq->nr_tokens)
		kvp_lineage_begin(seq);
	demand = demand_after_relief(seq, seq->nr_tokens + nr_tokens, token_ids);
	err = reserve(seq, nr_tokens, token_ids, &demand);
	if (err) {
		kvp_pressure_note_refusal(seq, &demand);
		seq->pager->stats.steps_refused++;
		return err;
	}
	kvp_pressure_forget(seq);
	kvp_reclaim_note_run(seq);
	return 0;
}

int kvp_step_begin(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	if (seq->step_tokens)
		err = kvp_fail(-EINVAL, "a step is open already; commit or abort it first");
	else if (!nr_tokens)
		err = kvp_fail(-EINVAL, "a step needs at least one token");
	else if (nr_tokens > KVP_MAX_TOKENS - seq->nr_tokens)
		err = kvp_fail(-EINVAL, "%u tokens after %u pass the limit of %u for a sequence",
			       nr_tokens, seq->nr_tokens, KVP_MAX_TOKENS);
	else
		err = kvp_seq_check_unmapped(seq, "begin a step");
	return kvp_seq_leave(seq, err ? err : begin(seq, nr_tokens, token_ids));
}

static int check_complete(const struct kvp_seq *seq)
{
	int err = kvp_seq_check_intact(seq);

	if (!seq->step_tokens)
		return kvp_fail(-EINVAL, "no step is open");
	for (uint32_t i = 0; !err && i < seq->model->nr_streams; i++) {
		uint32_t nr_appended = seq->tables[i].nr_tokens - seq->nr_tokens;

		if (nr_appended != seq->step_tokens)
			err = kvp_fail(-EINVAL,
				       "cannot commit: layer %u has %u of the step's %u tokens",
				       seq->model->streams[i].layer, nr_appended, seq->step_tokens);
	}
	return err ? err : kvp_seq_check_unmapped(seq, "commit");
}

/* What the step's first query saw stays, so that the step can be truncated away. */
static void trim_windows(struct kvp_seq *seq)
{
	for (uint32_t i = 0; i < seq->model->nr_streams; i++) {
		uint32_t first_page = kvp_stream_first_page(seq->model, i, seq->nr_tokens);

		kvp_lineage_trim(seq, first_page);
		kvp_table_trim(&seq->tables[i], first_page);
	}
}

void kvp_step_finish(struct kvp_seq *seq)
{
	if ((seq->flags & KVP_SEQ_TRIM_WINDOWS) && !kvp_seq_in_order(seq)->policy)
		trim_windows(kvp_seq_in_order(seq));
	if (seq->policy)
		kvp_policy_commit(seq);
	if (seq->recall && seq->recall->is_active)
		seq->pager->stats.recall_tokens += seq->step_tokens;
	kvp_seq_set_length(seq, seq->nr_tokens + seq->step_tokens);
	kvp_reclaim_note_use(seq);
}

static int end_step(struct kvp_seq *seq, bool compress)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	err = check_complete(seq);
	if (!err)
		kvp_step_finish(seq);
	/* A failure is counted and logged, and the next step tries again. */
	if (!err && compress)
		(void)kvp_compress_if_due(seq);
	return kvp_seq_leave(seq, err);
}

int kvp_step_commit(struct kvp_seq *seq)
{
	return end_step(seq, true);
}

int kvp_step_commit_deferred(struct kvp_seq *seq)
{
	return end_step(seq, false);
}

int kvp_step_abort(struct kvp_seq *seq)
{
	int err = kvp_seq_enter(seq);

	if (err)
		return err;
	if (seq->step_tokens)
		err = kvp_seq_check_unmapped(seq, "abort");
	if (seq->step_tokens && !err)
		kvp_seq_set_length(seq, seq->nr_tokens);
	return kvp_seq_leave(seq, err);
}
