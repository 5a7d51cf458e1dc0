/* job_delete.c - end values in every tier. */
#include "pager/values/errand.h"

static void delete_done(struct kvp_store_req *req, int err)
{
	struct kvp_errand *errand = kvp_errand_enter(req);
	struct kvp_pager *pager = errand->pager;

	/* The next flush reports a store that has failed. */
	(void)err;
	kvp_errand_release(errand);
	kvp_pager_leave(pager);
}

/* The store hears even of a key that it has evicted, whose value a restart could bring back. */
static bool delete_next(struct kvp_job *job)
{
	if (job->store) {
		struct kvp_errand *errand = kvp_errand_take(job, KVP_STORE_DELETE, false);

		if (!errand)
			return false;
		errand->req.done = delete_done;
		kvp_store_submit(job->store, &errand->req);
	}
	kvp_values_forget(job->pager, kvp_job_key(job, job->next));
	kvp_job_settle(job, job->next, 0, 0);
	return true;
}

bool kvp_job_step_delete(struct kvp_job *job)
{
	uint32_t first = job->next;

	while (kvp_job_has_item(job) && delete_next(job))
		job->next++;
	return job->next > first;
}
