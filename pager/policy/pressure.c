/* pressure.c - decide when RAM is short enough to compress sequences, or to wait for that. */
#include "pager/policy/pressure.h"

#include <time.h>

#include "pager/build.h"
#include "pager/policy/relief.h"
#include "pager/recall/twin.h"
#include "pager/swap_space.h"

/* Each refusal in a row may ask others for this share of the budget. */
#define REFUSAL_SHARE 6
/* Pressure is weighed again after demands for this share of the budget, well within its margin. */
#define WEIGHING_SHARE 64
/* Or after one demand for every so many sequences. */
#define SEQUENCES_PER_DEMAND 8

/* Another thread's relief holds the turns of all that were idle. A free is about to give room. */
static bool await_other_relief(struct kvp_pager *pager)
{
	bool waited = pager->relieving || pager->nr_freeing;

	while (pager->relieving || pager->nr_freeing)
		kvp_pager_sleep(pager);
	return waited;
}

/* What its next token will take. A batch begins row by row, and a row in a step cannot give way. */
static uint64_t imminent_bytes(const struct kvp_seq *seq)
{
	uint64_t bytes = 0;

	for (const struct kvp_table *table = seq->tables;
	     table < seq->tables + seq->model->nr_streams; table++)
		if (table->nr_slots % kvp_page_tokens(table) == 0 ||
		    kvp_entry_sharers(table, table->nr_pages - 1) > 1)
			bytes += table->class->frame_bytes;
	return bytes;
}

static void size_up(struct kvp_relief *relief, const struct kvp_demand *demand)
{
	struct kvp_pager *pager = relief->pager;

	relief->demand.page_bytes = demand->page_bytes;
	relief->margin_base_bytes = 0;
	pager->nr_unweighed = pager->unweighed_bytes = 0;
	kvp_for_each_seq(seq, pager) {
		if (!kvp_seq_is_auto(seq))
			continue;
		relief->margin_base_bytes += kvp_seq_page_bytes(seq) / 2 * 3;
		if (seq != relief->own && !seq->busy && !seq->step_tokens &&
		    seq->last_used > pager->idle_horizon)
			relief->demand.page_bytes += imminent_bytes(seq);
	}
	/* A sequence that asks again, perhaps for less, speaks for itself. */
	if (relief->own != pager->refused)
		relief->demand.page_bytes = kvp_max(relief->demand.page_bytes, pager->unmet_bytes);
}

/* Shadow pages take room, and are about to free more. Returns whether there were any. */
static bool finish_builds(const struct kvp_relief *relief)
{
	bool any = relief->own && !relief->own->step_tokens && kvp_builds_pending(relief->own);

	/* Admission, which comes next, says what is still lacking. */
	if (any)
		(void)kvp_builds_finish(relief->own, true);
	return kvp_mail_collect(relief->pager, KVP_COLLECT_BUILDS) || any;
}

/* Whether there is pressure. Sets *@slept if it waited for another thread's relief. */
static bool is_pressed(struct kvp_relief *relief, const struct kvp_demand *demand, bool *slept)
{
	struct kvp_pager *pager = relief->pager;
	uint64_t row_bytes = relief->own ? (uint64_t)relief->own->model->nr_streams *
						   pager->plan.largest_frame_bytes :
					   0;

	/* First by a bound that costs nothing to work out. */
	relief->demand = *demand;
	relief->demand.page_bytes += pager->unmet_bytes + pager->nr_lossy * row_bytes;
	relief->margin_base_bytes = UINT64_MAX;
	if (!kvp_relief_shortfall(relief, KVP_START_SHARE))
		return false;
	*slept |= await_other_relief(pager);
	size_up(relief, demand);
	if (!kvp_relief_shortfall(relief, KVP_START_SHARE))
		return false;
	if (!finish_builds(relief))
		return true;
	*slept = true;
	await_other_relief(pager);
	size_up(relief, demand);
	return kvp_relief_shortfall(relief, KVP_START_SHARE);
}

static uint64_t usable_disk_bytes(const struct kvp_pager *pager)
{
	return pager->spills ? kvp_spill_limit(pager) - kvp_spill_limit(pager) / KVP_START_SHARE :
			       0;
}

/* Weighing looks at every sequence, so among many of them, demands that fit share its cost. */
static bool may_put_off(struct kvp_pager *pager, const struct kvp_demand *demand)
{
	const struct kvp_relief relief = { .pager = pager,
					   .demand = *demand,
					   .disk_bytes = usable_disk_bytes(pager) };

	pager->unweighed_bytes += demand->page_bytes + demand->metadata_bytes;
	return ++pager->nr_unweighed < pager->nr_lossy / SEQUENCES_PER_DEMAND &&
	       pager->unweighed_bytes <
		       kvp_max(pager->budget_bytes, pager->committed_bytes) / WEIGHING_SHARE &&
	       !pager->unmet_bytes && !kvp_relief_shortfall(&relief, 0);
}

bool kvp_pressure_relieve(struct kvp_pager *pager, struct kvp_seq *own,
			  const struct kvp_demand *demand)
{
	struct kvp_relief relief = { .pager = pager, .own = own, .spills = pager->spills };
	bool slept = false;

	if (!pager->nr_lossy || may_put_off(pager, demand))
		return false;
	kvp_list_init(&relief.passes);
	if (pager->spills) {
		if ((!own || kvp_relief_reaches(&relief, own)) &&
		    is_pressed(&relief, demand, &slept))
			slept |= kvp_relieve_by_level(&relief);
		relief.spills = false;
		relief.disk_bytes = usable_disk_bytes(pager);
	}
	if (!is_pressed(&relief, demand, &slept)) {
		pager->unmet_bytes = 0;
		return slept;
	}
	if (kvp_relief_shortfall(&relief, 0))
		slept |= kvp_relieve_by_prompts(&relief);
	if (kvp_relief_shortfall(&relief, KVP_START_SHARE))
		slept |= kvp_relieve_by_level(&relief);
	relief.demand = *demand;
	relief.urgent = true;
	if (kvp_relief_shortfall(&relief, 0)) {
		slept |= await_other_relief(pager);
		slept |= kvp_relieve_by_level(&relief);
	}
	return slept;
}

/* A thread with a step of its own open must not wait: others may be waiting for that one. */
static bool other_threads_may_yield(struct kvp_pager *pager, const struct kvp_seq *own)
{
	bool any = false;

	kvp_for_each_seq(seq, pager) {
		if (seq->step_tokens && pthread_equal(seq->stepper, pthread_self()))
			return false;
		any |= seq != own && seq->policy && seq->policy->spec.preset->is_auto &&
		       (seq->step_tokens || seq->busy);
	}
	return any;
}

bool kvp_pressure_await(struct kvp_seq *own, const struct kvp_demand *demand, uint64_t *patience_ns)
{
	struct kvp_pager *pager = own->pager;
	struct kvp_relief relief = { .pager = pager, .own = own, .demand = *demand };
	uint64_t limit_ns;

	if (!pager->nr_lossy || pager->spills || !*patience_ns ||
	    !kvp_relief_shortfall(&relief, 0) || !other_threads_may_yield(pager, own) ||
	    !kvp_relief_is_possible(&relief))
		return false;
	pager->unmet_bytes = demand->page_bytes + demand->metadata_bytes;
	pager->refused = own;
	limit_ns = kvp_now_ns() + *patience_ns;
	kvp_wait_until(&pager->progress, &pager->lock, limit_ns);
	*patience_ns = kvp_excess(limit_ns, kvp_now_ns());
	return true;
}

void kvp_pressure_note_refusal(struct kvp_seq *seq, const struct kvp_demand *demand)
{
	struct kvp_pager *pager = seq->pager;
	uint64_t bytes = demand->page_bytes + demand->metadata_bytes;

	if (!pager->nr_lossy || pager->spills)
		return;
	/* The rest of its batch will be aborted, and ask again with it. */
	kvp_for_each_seq(other, pager)
		if (other->step_tokens && pthread_equal(other->stepper, pthread_self()))
			bytes += other->step_bytes;
	/* The engine may give up instead, so only refusals in a row add up to much. */
	pager->unmet_bytes =
		kvp_min(bytes, pager->budget_bytes / REFUSAL_SHARE * ++seq->nr_refusals);
	pager->refused = seq;
}

void kvp_pressure_forget(struct kvp_seq *seq)
{
	seq->nr_refusals = 0;
	if (seq->pager->refused == seq) {
		seq->pager->unmet_bytes = 0;
		seq->pager->refused = NULL;
	}
}
