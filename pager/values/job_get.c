/* job_get.c - get values from RAM, or from the store by way of it. */
#include "pager/values/errand.h"

/* The values that one step copies out. It is a user of each. */
struct harvest {
	struct kvp_value *values[KVP_STEP_ITEMS];
	uint32_t indexes[KVP_STEP_ITEMS];
	uint32_t count;
	uint64_t len_bytes;
};

static bool has_room(const struct harvest *harvest)
{
	return harvest->count < KVP_STEP_ITEMS && harvest->len_bytes < KVP_STEP_BYTES;
}

static void gather(struct harvest *harvest, struct kvp_value *value, uint32_t index)
{
	harvest->values[harvest->count] = value;
	harvest->indexes[harvest->count++] = index;
	harvest->len_bytes += value->len_bytes;
}

static void miss(struct kvp_job *job, uint32_t index)
{
	job->pager->stats.blocks_missed += !job->is_uncounted;
	kvp_job_settle(job, index, -ENOENT, 0);
}

/* ---- On the store's threads ---- */

/* Once the disk has let a job down, its other items do not wait in turn. */
static void give_up(struct kvp_errand *errand, int err)
{
	errand->job->timed_out |= err == -ETIMEDOUT;
	miss(errand->job, errand->index);
	kvp_errand_dismiss(errand);
}

static void read_to_segments_done(struct kvp_store_req *req, int err)
{
	struct kvp_errand *errand = kvp_errand_enter(req);
	struct kvp_pager *pager = errand->pager;

	if (err) {
		give_up(errand, err);
	} else {
		pager->stats.blocks_hit_store += !errand->job->is_uncounted;
		kvp_job_settle(errand->job, errand->index, 0, req->value_bytes);
		kvp_errand_dismiss(errand);
	}
	kvp_errand_release(errand);
	kvp_pager_leave(pager);
}

/* Returns whether it was still among the promotions. */
static bool withdraw(struct kvp_errand *errand)
{
	bool promotes = errand->promotes;

	if (promotes)
		kvp_errands_supersede(kvp_values_of(errand->pager), &errand->req.key);
	return promotes;
}

static void read_to_ram_overdue(struct kvp_store_req *req)
{
	struct kvp_errand *errand = kvp_errand_enter(req);
	struct kvp_pager *pager = errand->pager;

	withdraw(errand);
	give_up(errand, -ETIMEDOUT);
	errand->is_overdue = true;
	kvp_values_of(pager)->nr_overdue++;
	kvp_errands_wake_waiters(kvp_values_of(pager));
	kvp_pager_leave(pager);
}

static void land(struct kvp_errand *errand, bool promotes)
{
	struct kvp_job *job = errand->job;

	if (promotes && errand->generation == job->batch.space->generation) {
		kvp_value_publish(errand->value, job->batch.space, &errand->req.key,
				  errand->req.stamp);
		job->has_added = true;
	}
	kvp_list_add_tail(&job->landed, &errand->link);
	kvp_job_wake(job);
}

static void read_to_ram_done(struct kvp_store_req *req, int err)
{
	struct kvp_errand *errand = kvp_errand_enter(req);
	struct kvp_pager *pager = errand->pager;
	bool promotes = withdraw(errand);

	kvp_value_detach(req, &errand->single);
	kvp_values_of(pager)->nr_overdue -= errand->is_overdue;
	if (errand->job && (err || req->value_bytes != errand->value->len_bytes))
		give_up(errand, err);
	if (errand->job) {
		land(errand, promotes);
	} else {
		kvp_value_put(pager, errand->value);
		kvp_errand_release(errand);
	}
	kvp_pager_leave(pager);
}

/* ---- In a step ---- */

static bool is_own_request(const struct kvp_job *job)
{
	return !(job->batch.flags & (KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK));
}

static bool is_promotable(const struct kvp_job *job, const struct kvp_key *key)
{
	const struct kvp_values *values = kvp_values_of(job->pager);

	return !(job->batch.flags & (KVP_BLOCKS_DIRECT | KVP_BLOCKS_PEEK)) &&
	       job->batch.hint != KVP_REUSE_NEVER && kvp_list_empty(&values->starved) &&
	       !values->nr_claimants && !kvp_index_find(&values->promotions, key);
}

/* Gives the errand a value to read into, if RAM has room. May sleep. */
static bool find_room(struct kvp_errand *errand, struct kvp_job *job, uint64_t len_bytes)
{
	const struct kvp_key *key = &errand->req.key;

	if (!is_promotable(job, key))
		return false;
	errand->value = kvp_value_create(job->pager, len_bytes);
	if (!errand->value)
		return false;
	/* If that slept, the key may have another value by now. */
	if (is_promotable(job, key) && !kvp_value_find(job->pager, key) &&
	    kvp_job_stored_bytes(job, key) == len_bytes &&
	    kvp_value_attach(errand->value, &errand->req, &errand->single))
		return true;
	kvp_value_put(job->pager, errand->value);
	return false;
}

static void start_read(struct kvp_errand *errand, struct kvp_job *job, uint64_t len_bytes)
{
	bool into_ram = find_room(errand, job, len_bytes);

	if (into_ram || is_own_request(job))
		errand->req.stamp = kvp_job_stamp(job, errand->index);
	if (is_own_request(job))
		kvp_cache_touch(job->pager, &errand->req.key, errand->req.stamp);
	if (into_ram) {
		errand->req.done = read_to_ram_done;
		errand->req.overdue = read_to_ram_overdue;
		errand->generation = job->batch.space->generation;
		errand->node.key = errand->req.key;
		errand->promotes = true;
		kvp_index_add(&kvp_values_of(job->pager)->promotions, &errand->node);
	} else {
		errand->req.done = read_to_segments_done;
		errand->req.flags = job->batch.flags & KVP_BLOCKS_DIRECT ? 0 : KVP_STORE_BOUNCE;
		kvp_errand_lend_segments(errand, job);
	}
	kvp_errand_send(errand, job, len_bytes);
}

/* An errand that is overdue may never come back, so it is not waited for. */
static bool disk_is_stuck(const struct kvp_job *job)
{
	const struct kvp_values *values = kvp_values_of(job->pager);

	return !(job->batch.flags & KVP_BLOCKS_DIRECT) &&
	       (job->timed_out || (values->nr_overdue && !values->nr_spare_errands));
}

/* Returns false if the next item has to wait. */
static bool get_stored(struct kvp_job *job)
{
	uint64_t len_bytes = kvp_job_stored_bytes(job, kvp_job_key(job, job->next));
	struct kvp_errand *errand;

	if (!len_bytes || disk_is_stuck(job)) {
		miss(job, job->next);
		return true;
	}
	if (len_bytes > kvp_job_len_bytes(job, job->next)) {
		kvp_job_settle(job, job->next, -ERANGE, len_bytes);
		return true;
	}
	errand = kvp_errand_take(job, KVP_STORE_GET, !(job->batch.flags & KVP_BLOCKS_DIRECT));
	if (errand)
		start_read(errand, job, len_bytes);
	return errand;
}

static bool get_next(struct kvp_job *job, struct harvest *harvest)
{
	struct kvp_pager *pager = job->pager;
	const struct kvp_key *key = kvp_job_key(job, job->next);
	struct kvp_value *value = kvp_value_find(pager, key);

	if (!value)
		return get_stored(job);
	if (value->len_bytes > kvp_job_len_bytes(job, job->next)) {
		kvp_job_settle(job, job->next, -ERANGE, value->len_bytes);
		return true;
	}
	kvp_entry_get(pager, &value->entry);
	if (is_own_request(job))
		kvp_cache_touch(pager, key, kvp_job_stamp(job, job->next));
	pager->stats.blocks_hit_memory += !job->is_uncounted;
	gather(harvest, value, job->next);
	return true;
}

static void gather_landed(struct kvp_job *job, struct harvest *harvest)
{
	while (has_room(harvest) && !kvp_list_empty(&job->landed)) {
		struct kvp_errand *errand = kvp_list_first(&job->landed, struct kvp_errand, link);

		kvp_list_remove(&errand->link);
		job->pager->stats.blocks_hit_store += !job->is_uncounted;
		gather(harvest, errand->value, errand->index);
		kvp_errand_dismiss(errand);
		kvp_errand_release(errand);
	}
}

static void deliver(struct kvp_job *job, const struct harvest *harvest)
{
	kvp_job_unlock(job);
	for (uint32_t i = 0; i < harvest->count; i++)
		kvp_value_copy_out(harvest->values[i],
				   kvp_job_item(job, harvest->indexes[i])->segments);
	kvp_job_relock(job);
	for (uint32_t i = 0; i < harvest->count; i++) {
		kvp_job_settle(job, harvest->indexes[i], 0, harvest->values[i]->len_bytes);
		kvp_value_put(job->pager, harvest->values[i]);
	}
}

/* New reads start before the copying, so that the disk is busy meanwhile. */
bool kvp_job_step_get(struct kvp_job *job)
{
	struct harvest landed, cached;
	uint32_t first = job->next;

	landed.count = cached.count = 0;
	landed.len_bytes = cached.len_bytes = 0;
	gather_landed(job, &landed);
	while (kvp_job_has_item(job) && has_room(&cached) && get_next(job, &cached))
		job->next++;
	if (landed.count)
		deliver(job, &landed);
	if (cached.count)
		deliver(job, &cached);
	return landed.count || job->next > first;
}
