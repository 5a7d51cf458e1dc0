/* learner.c - stamp blocks with the time of their latest use. */
#include "blockstore/reuse/learner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

struct kvp_learner {
	uint32_t now;
};

int kvp_replacement_parse(const char *name, enum kvp_replacement *out)
{
	if (!name || !strcmp(name, "learned"))
		*out = KVP_REPLACE_LEARNED;
	else if (!strcmp(name, "lru"))
		*out = KVP_REPLACE_LRU;
	else
		return kvp_fail(-EINVAL,
				"replacement must be \"learned\" or \"lru\", not \"%.64s\"", name);
	return 0;
}

int kvp_learner_create(enum kvp_replacement replacement, struct kvp_learner **out)
{
	(void)replacement;
	*out = calloc(1, sizeof(**out));
	return *out ? 0 : kvp_fail(-ENOMEM, "no memory for the learner");
}

void kvp_learner_destroy(struct kvp_learner *learner)
{
	free(learner);
}

const struct kvp_forecast *kvp_learner_forecast(const struct kvp_learner *learner)
{
	(void)learner;
	return NULL;
}

uint64_t kvp_learner_bytes(const struct kvp_learner *learner)
{
	return sizeof(*learner);
}

uint64_t kvp_learner_ideal_bytes(const struct kvp_learner *learner, uint64_t nr_blocks,
				 uint64_t limit_bytes)
{
	(void)nr_blocks;
	(void)limit_bytes;
	return sizeof(*learner);
}

int kvp_learner_resize(struct kvp_learner *learner, uint64_t len_bytes)
{
	(void)learner;
	(void)len_bytes;
	return 0;
}

void kvp_learner_request(struct kvp_learner *learner, const uint64_t *blocks, uint32_t nr_blocks,
			 enum kvp_hint hint, struct kvp_stamp *stamps)
{
	kvp_learner_admit(learner, NULL, blocks, nr_blocks, hint, stamps);
}

void kvp_learner_admit(struct kvp_learner *learner, const uint64_t *parent, const uint64_t *blocks,
		       uint32_t nr_blocks, enum kvp_hint hint, struct kvp_stamp *stamps)
{
	(void)parent;
	(void)blocks;
	(void)hint;
	learner->now++;
	for (uint32_t i = 0; i < nr_blocks; i++)
		stamps[i] = (struct kvp_stamp){ .time = learner->now, .depth = i };
}
