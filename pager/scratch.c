/* scratch.c - working memory for one round of attention or compression. */
#include "pager/scratch.h"

#include <stdlib.h>

#include "pager/budget.h"
#include "pager/host_tier.h"

/* Takes as much as the allowance has, but for the excess that is given, and admits the rest. */
static int charge_scratch(struct kvp_pager *pager, uint64_t *used_bytes,
			  struct kvp_scratch *scratch)
{
	struct kvp_demand demand = { .from_reserve = true, .holds_scratch = true };
	uint64_t allowed_bytes;
	int err;

	for (;; kvp_pager_sleep(pager)) {
		allowed_bytes = kvp_min(scratch->len_bytes - scratch->excess_bytes,
					pager->plan.scratch_bytes);
		if (!allowed_bytes || *used_bytes + allowed_bytes <= pager->plan.scratch_bytes)
			break;
	}
	*used_bytes += allowed_bytes;
	demand.metadata_bytes = scratch->excess_bytes = scratch->len_bytes - allowed_bytes;
	err = scratch->excess_bytes ? kvp_budget_admit(pager, &demand) : 0;
	pager->metadata_bytes += scratch->excess_bytes;
	return err;
}

static void discharge_scratch(struct kvp_pager *pager, uint64_t *used_bytes,
			      const struct kvp_scratch *scratch)
{
	*used_bytes -= scratch->len_bytes - scratch->excess_bytes;
	pager->metadata_bytes -= scratch->excess_bytes;
	pthread_cond_broadcast(&pager->progress);
}

/* RAM has an allowance of its own. Its holder may wait for a device's, but not the other way. */
static uint64_t *host_count(struct kvp_pager *pager)
{
	return pager->host ? &pager->host->scratch_bytes : &pager->scratch_bytes;
}

/* On the device if there is an @order. */
static int get(struct kvp_pager *pager, struct kvp_order *order, struct kvp_scratch scratch,
	       struct kvp_scratch *out)
{
	const uint64_t len_bytes = scratch.len_bytes;
	uint64_t *used_bytes = order ? &pager->scratch_bytes : host_count(pager);
	int err = charge_scratch(pager, used_bytes, &scratch);

	if (!err && order)
		err = pager->backend->ops->scratch_alloc(pager->backend, order, len_bytes,
							 &scratch.data);
	else if (!err && !(scratch.data = aligned_alloc(64, len_bytes)))
		err = kvp_system_refused(len_bytes);
	if (err) {
		discharge_scratch(pager, used_bytes, &scratch);
		return err;
	}
	kvp_budget_note_peak(pager);
	*out = scratch;
	return 0;
}

int kvp_scratch_get(struct kvp_pager *pager, uint64_t len_bytes, struct kvp_scratch *out)
{
	return get(pager, NULL, (struct kvp_scratch){ .len_bytes = len_bytes }, out);
}

int kvp_scratch_overdraw(struct kvp_pager *pager, uint64_t len_bytes, struct kvp_scratch *out)
{
	return get(pager, NULL, (struct kvp_scratch){ NULL, len_bytes, len_bytes }, out);
}

void kvp_scratch_put(struct kvp_pager *pager, const struct kvp_scratch *scratch)
{
	free(scratch->data);
	discharge_scratch(pager, host_count(pager), scratch);
}

int kvp_state_get(struct kvp_pager *pager, struct kvp_order *order, uint64_t len_bytes,
		  struct kvp_scratch *out)
{
	return get(pager, pager->backend->host_memory ? NULL : order,
		   (struct kvp_scratch){ .len_bytes = len_bytes }, out);
}

int kvp_state_overdraw(struct kvp_pager *pager, struct kvp_order *order, uint64_t len_bytes,
		       struct kvp_scratch *out)
{
	return get(pager, pager->backend->host_memory ? NULL : order,
		   (struct kvp_scratch){ NULL, len_bytes, len_bytes }, out);
}

void kvp_state_put(struct kvp_pager *pager, struct kvp_order *order,
		   const struct kvp_scratch *scratch)
{
	if (pager->backend->host_memory)
		free(scratch->data);
	else
		pager->backend->ops->scratch_free(pager->backend, order, scratch->data);
	discharge_scratch(pager, &pager->scratch_bytes, scratch);
}
