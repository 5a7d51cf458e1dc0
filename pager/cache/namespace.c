/* namespace.c - open, close and invalidate namespaces. */
#include <stdio.h>
#include <stdlib.h>

#include "pager/abi.h"
#include "pager/cache/backing.h"
#include "pager/cache/keys.h"
#include "pager/cache/share.h"
#include "pager/hosting.h"

#define NAMESPACE_BYTES kvp_metadata_cost(sizeof(struct kvp_namespace))

static struct kvp_namespace *find(struct kvp_pager *pager, const struct kvp_key *key)
{
	struct kvp_index_node *node = kvp_index_find(&pager->cache->namespaces, key);

	return node ? container_of(node, struct kvp_namespace, node) : NULL;
}

/* Its memory is charged. */
static struct kvp_namespace *create(struct kvp_pager *pager, const struct kvp_key *key,
				    const struct kvp_space_id *id)
{
	struct kvp_namespace *space = calloc(1, sizeof(*space));

	if (!space)
		return NULL;
	space->node.key = *key;
	space->pager = pager;
	space->id = *id;
	for (size_t i = 0; i < sizeof(*id); i++)
		snprintf(space->id_text + 2 * i, 3, "%02x", ((const uint8_t *)id)[i]);
	kvp_list_init(&space->entries);
	kvp_list_add_tail(&pager->cache->spaces, &space->link);
	kvp_index_add(&pager->cache->namespaces, &space->node);
	return space;
}

void kvp_namespace_destroy(struct kvp_namespace *space)
{
	kvp_index_remove(&space->pager->cache->namespaces, &space->node);
	kvp_list_remove(&space->link);
	kvp_cache_uncharge(space->pager, NAMESPACE_BYTES);
	free(space);
}

void kvp_namespace_put(struct kvp_namespace *space)
{
	if (!--space->refs)
		kvp_namespace_destroy(space);
}

static int open_namespace(struct kvp_pager *pager, const struct kvp_key *key,
			  const struct kvp_space_id *id, struct kvp_namespace **out)
{
	struct kvp_namespace *space;
	int err = kvp_cache_start(pager);

	if (!err)
		err = pager->cache->backing->open(pager);
	if (err)
		return err;
	kvp_cache_maintain(pager);
	err = kvp_cache_charge(pager, NAMESPACE_BYTES);
	if (err)
		return err;
	space = find(pager, key);
	if (space || !(space = create(pager, key, id)))
		kvp_cache_uncharge(pager, NAMESPACE_BYTES);
	if (!space)
		return kvp_system_refused(sizeof(*space));
	*out = kvp_namespace_get(space);
	return 0;
}

int kvp_namespace_open_key(struct kvp_pager *pager, const struct kvp_key *key,
			   const struct kvp_space_id *id, struct kvp_namespace **out)
{
	int err = kvp_pager_enter(pager);

	if (err)
		return err;
	err = open_namespace(pager, key, id, out);
	kvp_pager_leave(pager);
	return err;
}

int kvp_namespace_open(struct kvp_pager *pager, const struct kvp_namespace_desc *given,
		       struct kvp_namespace **out)
{
	struct kvp_namespace_desc desc;
	struct kvp_space_id id;
	struct kvp_key key;
	int err = kvp_abi_require(out, "out");

	if (!err)
		err = kvp_abi_import(&desc, sizeof(desc), given, "kvp_namespace_desc");
	if (!err)
		err = kvp_key_of_namespace(&desc, &key, &id);
	return err ? err : kvp_namespace_open_key(pager, &key, &id, out);
}

const struct kvp_key *kvp_namespace_key(const struct kvp_namespace *space)
{
	return &space->node.key;
}

struct kvp_namespace *kvp_namespace_hold(struct kvp_namespace *space)
{
	pthread_mutex_lock(&space->pager->lock);
	kvp_namespace_get(space);
	pthread_mutex_unlock(&space->pager->lock);
	return space;
}

void kvp_namespace_close(struct kvp_namespace *space)
{
	struct kvp_pager *pager = space ? space->pager : NULL;

	if (!pager || kvp_pager_enter(pager))
		return;
	kvp_namespace_put(space);
	kvp_pager_leave(pager);
}

const char *kvp_namespace_id(const struct kvp_namespace *space)
{
	return space ? space->id_text : "";
}

void kvp_namespace_expire(struct kvp_namespace *space)
{
	space->generation++;
	kvp_list_splice(&space->pager->cache->stale, &space->entries);
}

int kvp_namespace_invalidate(struct kvp_namespace *space)
{
	struct kvp_pager *pager;
	int err = kvp_abi_require(space, "the namespace");

	if (!err)
		err = kvp_pager_enter(space->pager);
	if (err)
		return err;
	pager = space->pager;
	err = pager->cache->backing->invalidate(space);
	kvp_pager_leave(pager);
	return err;
}
