/* backing_store.c - the pager's own store behind its prefix blocks. */
#include "pager/cache/lineage.h"
#include "pager/cache/relay.h"
#include "pager/cache/storage.h"

static int open_unless_manual(struct kvp_pager *pager)
{
	return pager->swap && !pager->cache_config.manual_store ? kvp_storage_open(pager) : 0;
}

static bool get(struct kvp_pager *pager)
{
	return kvp_storage_get(pager);
}

/* Nobody else can change an open store. */
static void refresh(struct kvp_namespace *space)
{
	(void)space;
}

static uint64_t patience_ns(const struct kvp_pager *pager)
{
	(void)pager;
	return 0;
}

static int flush(struct kvp_pager *pager)
{
	int err;

	if (!kvp_storage_get(pager))
		return 0;
	err = kvp_storage_run(pager, KVP_STORE_FLUSH, NULL);
	kvp_storage_put(pager);
	return err;
}

static int invalidate(struct kvp_namespace *space)
{
	struct kvp_pager *pager = space->pager;
	struct kvp_store *store = kvp_storage_get(pager);
	int err = 0;

	kvp_namespace_expire(space);
	if (store) {
		err = kvp_storage_run(pager, KVP_STORE_INVALIDATE, &space->id);
		if (!err)
			err = kvp_storage_run(pager, KVP_STORE_FLUSH, NULL);
		kvp_storage_put(pager);
	} else if (pager->swap && !space->owes_tombstone) {
		kvp_namespace_get(space)->owes_tombstone = true;
	}
	return err;
}

static void announce(const struct kvp_chain *prompt, const struct kvp_stamp *stamps, bool *has)
{
	for (uint32_t i = 0; i < prompt->nr_blocks; i++)
		has[i] = kvp_store_probe(prompt->space->pager->cache->store, &prompt->keys[i],
					 stamps ? &stamps[i] : NULL);
}

static int survey(const struct kvp_chain *chain, bool *has)
{
	announce(chain, NULL, has);
	return 0;
}

static bool confirm(const struct kvp_lineage *lineage, uint32_t index, struct kvp_stamp stamp)
{
	return kvp_store_probe(lineage->space->pager->cache->store, &lineage->links[index].key,
			       &stamp);
}

static void finish(struct kvp_store_req *req, int err)
{
	struct kvp_relay_slot *slot = container_of(req, struct kvp_relay_slot, req);
	struct kvp_pager *pager = slot->relay->pager;

	pthread_mutex_lock(&pager->lock);
	kvp_relay_settle(slot, err, req->value_bytes);
	kvp_relay_put(slot->relay);
	kvp_storage_put(pager);
	kvp_pager_leave(pager);
}

static void give_up(struct kvp_store_req *req)
{
	struct kvp_relay_slot *slot = container_of(req, struct kvp_relay_slot, req);
	struct kvp_pager *pager = slot->relay->pager;

	pthread_mutex_lock(&pager->lock);
	slot->err = -ETIMEDOUT;
	kvp_pager_leave(pager);
}

/* An overdue request may outlast the relay's owner. */
static void submit(struct kvp_relay_slot *slot)
{
	struct kvp_pager *pager = slot->relay->pager;

	slot->req = (struct kvp_store_req){
		.op = slot->order.op == KVP_BLOCK_GET ? KVP_STORE_GET : KVP_STORE_PUT,
		.flags = KVP_STORE_IMMUTABLE,
		.space = slot->order.space->id,
		.key = *slot->order.key,
		.stamp = slot->order.stamp,
		.segments = &slot->buffer,
		.nr_segments = 1,
		.done = finish,
		.overdue = give_up,
	};
	slot->relay->refs++;
	kvp_storage_hold(pager);
	kvp_store_submit(pager->cache->store, &slot->req);
}

static void await(struct kvp_relay_slot *slot)
{
	kvp_pager_sleep(slot->relay->pager);
}

const struct kvp_backing kvp_store_backing = {
	.name = "store",
	.open = open_unless_manual,
	.close = kvp_storage_close,
	.get = get,
	.refresh = refresh,
	.patience_ns = patience_ns,
	.flush = flush,
	.invalidate = invalidate,
	.announce = announce,
	.survey = survey,
	.confirm = confirm,
	.submit = submit,
	.await = await,
};
