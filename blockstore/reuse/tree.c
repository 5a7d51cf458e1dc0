/* tree.c - a treap of ranks, without parent pointers or recursion. */
#include "blockstore/reuse/tree.h"

#include <assert.h>

#include "base/random.h"

enum {
	BEFORE,
	AFTER
};

static uint64_t priority_of(const struct kvp_rank *rank)
{
	return kvp_mix64((uintptr_t)rank);
}

static uint64_t place_of(const struct kvp_rank *rank)
{
	return (uint64_t)rank->stamp.time << 32 | (uint32_t) ~(uint32_t)rank->stamp.depth;
}

/* On which side of @other @rank belongs. */
static int side_of(const struct kvp_rank *rank, const struct kvp_rank *other)
{
	uint64_t place = place_of(rank), other_place = place_of(other);

	return place != other_place ? place > other_place : (uintptr_t)rank > (uintptr_t)other;
}

void kvp_tree_add(struct kvp_rank **root, struct kvp_rank *rank)
{
	struct kvp_rank **ends[] = { &rank->children[BEFORE], &rank->children[AFTER] };
	uint64_t priority = priority_of(rank);
	struct kvp_rank **link = root;

	while (*link && priority_of(*link) > priority)
		link = &(*link)->children[side_of(rank, *link)];
	/* What hangs there is split into the new node's two children. */
	for (struct kvp_rank *at = *link; at;) {
		int side = side_of(rank, at);

		*ends[!side] = at;
		ends[!side] = &at->children[side];
		at = at->children[side];
	}
	*ends[BEFORE] = *ends[AFTER] = NULL;
	*link = rank;
}

void kvp_tree_remove(struct kvp_rank **root, struct kvp_rank *rank)
{
	struct kvp_rank *halves[] = { rank->children[BEFORE], rank->children[AFTER] };
	struct kvp_rank **link = root;

	while (*link != rank) {
		assert(*link); /* or its stamp has changed while it was ranked */
		link = &(*link)->children[side_of(rank, *link)];
	}
	while (halves[BEFORE] && halves[AFTER]) {
		int side = priority_of(halves[AFTER]) > priority_of(halves[BEFORE]);

		*link = halves[side];
		link = &halves[side]->children[!side];
		halves[side] = *link;
	}
	*link = halves[BEFORE] ? halves[BEFORE] : halves[AFTER];
}

/* The first with @time or a later one, or NULL. */
static struct kvp_rank *first_from(struct kvp_rank *at, uint32_t time)
{
	struct kvp_rank *found = NULL;

	for (; at; at = at->children[at->stamp.time < time])
		if (at->stamp.time >= time)
			found = at;
	return found;
}

/* The last with @time or an earlier one, or NULL. */
static struct kvp_rank *last_until(struct kvp_rank *at, uint32_t time)
{
	struct kvp_rank *found = NULL;

	for (; at; at = at->children[at->stamp.time <= time])
		if (at->stamp.time <= time)
			found = at;
	return found;
}

struct kvp_rank *kvp_tree_oldest(struct kvp_rank *root, uint32_t now)
{
	struct kvp_rank *before_wrap = first_from(root, now + 1);

	return before_wrap ? before_wrap : first_from(root, 0);
}

struct kvp_rank *kvp_tree_youngest(struct kvp_rank *root, uint32_t now)
{
	struct kvp_rank *last = last_until(root, now);

	if (!last)
		last = last_until(root, UINT32_MAX);
	assert(last);
	return first_from(root, last->stamp.time);
}
