/* ranking.c - choose a tier's victim from the ends of one queue per class. */
#include "blockstore/reuse/ranking.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "blockstore/reuse/forecast.h"
#include "blockstore/reuse/queue.h"

/* Steps of worth by which LRU must be wrong. Where all are worth the same, some look worse. */
#define LRU_MARGIN 2
/* How many runs may have been written in turns, and still be put back together. */
#define NR_OPEN_RUNS 32

_Static_assert(sizeof(struct kvp_rank) <= 24, "it is in every entry of an index");
_Static_assert(KVP_NR_CLASSES <= 32, "a class is a bit of the occupied");

struct kvp_ranking {
	const struct kvp_forecast *forecast;
	uint32_t latest; /* time of any stamp: the clock, without a forecast */
	uint32_t occupied; /* a bit for each queue that is not empty */
	struct kvp_rank_queue queues[KVP_CLASS_RECOVERED];
	struct kvp_list recovered; /* the first goes first */
	struct kvp_rank *open_runs[NR_OPEN_RUNS]; /* by time: the block that was recovered last */
};

struct candidate {
	struct kvp_rank *rank;
	uint64_t seniority;
	struct kvp_worth worth;
};

int kvp_ranking_create(const struct kvp_forecast *forecast, struct kvp_ranking **out)
{
	struct kvp_ranking *ranking = calloc(1, sizeof(*ranking));

	if (!ranking)
		return kvp_fail(-ENOMEM, "the system refused memory for a ranking");
	ranking->forecast = forecast;
	for (size_t i = 0; i < ARRAY_SIZE(ranking->queues); i++)
		kvp_list_init(&ranking->queues[i].list);
	kvp_list_init(&ranking->recovered);
	*out = ranking;
	return 0;
}

void kvp_ranking_destroy(struct kvp_ranking *ranking)
{
	free(ranking);
}

uint64_t kvp_ranking_bytes(const struct kvp_ranking *ranking)
{
	return sizeof(*ranking);
}

static uint32_t now_of(const struct kvp_ranking *ranking)
{
	return ranking->forecast ? kvp_forecast_now(ranking->forecast) : ranking->latest;
}

/* A class that this release does not know counts as recovered. */
static bool is_recovered(const struct kvp_rank *rank)
{
	return rank->stamp.class >= KVP_CLASS_RECOVERED;
}

void kvp_ranking_add(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	if (is_recovered(rank)) {
		kvp_list_add_tail(&ranking->recovered, &rank->link);
		return;
	}
	if (!ranking->occupied || (int32_t)(rank->stamp.time - ranking->latest) > 0)
		ranking->latest = rank->stamp.time;
	ranking->occupied |= 1u << rank->stamp.class;
	kvp_rank_queue_add(&ranking->queues[rank->stamp.class], rank, now_of(ranking));
}

/* A run was written from its head on, so each of its blocks is put before the previous one. */
void kvp_ranking_recover(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	struct kvp_rank **open = &ranking->open_runs[rank->stamp.time % NR_OPEN_RUNS];
	struct kvp_rank *previous = *open;

	if (rank->stamp.class == KVP_CLASS_NEVER)
		kvp_list_add(&ranking->recovered, &rank->link);
	else if (previous && previous->stamp.time == rank->stamp.time &&
		 previous->stamp.depth < rank->stamp.depth)
		kvp_list_add_tail(&previous->link, &rank->link);
	else
		kvp_list_add_tail(&ranking->recovered, &rank->link);
	rank->stamp.class = KVP_CLASS_RECOVERED;
	*open = rank;
}

void kvp_ranking_remove(struct kvp_ranking *ranking, struct kvp_rank *rank)
{
	struct kvp_rank_queue *queue;

	if (is_recovered(rank)) {
		if (ranking->open_runs[rank->stamp.time % NR_OPEN_RUNS] == rank)
			ranking->open_runs[rank->stamp.time % NR_OPEN_RUNS] = NULL;
		kvp_list_remove(&rank->link);
		return;
	}
	queue = &ranking->queues[rank->stamp.class];
	kvp_rank_queue_remove(queue, rank);
	if (kvp_rank_queue_empty(queue))
		ranking->occupied &= ~(1u << rank->stamp.class);
}

void kvp_ranking_move(struct kvp_ranking *ranking, struct kvp_rank *from, struct kvp_rank *to)
{
	if (!is_recovered(from)) {
		kvp_rank_queue_move(&ranking->queues[from->stamp.class], from, to, now_of(ranking));
		return;
	}
	kvp_list_add(&from->link, &to->link);
	kvp_ranking_remove(ranking, from);
}

static bool by_age_alone(const struct kvp_ranking *ranking)
{
	return !ranking->forecast || ranking->forecast->by_age_alone;
}

static struct kvp_worth worth_of(const struct kvp_ranking *ranking, unsigned class, uint32_t time,
				 uint32_t now)
{
	if (by_age_alone(ranking))
		return (struct kvp_worth){ 0 };
	return kvp_forecast_worth(ranking->forecast, class, kvp_band_of(time, now));
}

static struct candidate assess(const struct kvp_ranking *ranking, struct kvp_rank *rank,
			       uint32_t now)
{
	return (struct candidate){
		.rank = rank,
		.seniority = kvp_rank_seniority(rank, now),
		.worth = worth_of(ranking, rank->stamp.class, rank->stamp.time, now),
	};
}

/* Worth may rise with age before it falls, so the least is at one end of a class or the other. */
static unsigned find_candidates(struct kvp_ranking *ranking, struct candidate *candidates)
{
	uint32_t now = now_of(ranking);
	unsigned count = 0;

	/* As good as an average block from the moment of the restart, and older than all. */
	if (!kvp_list_empty(&ranking->recovered))
		candidates[count++] = (struct candidate){
			.rank = kvp_list_first(&ranking->recovered, struct kvp_rank, link),
			.seniority = UINT64_MAX,
			.worth = worth_of(ranking, KVP_CLASS_RECOVERED, 0, now),
		};
	for (uint32_t left = ranking->occupied; left; left &= left - 1) {
		struct kvp_rank_queue *queue = &ranking->queues[__builtin_ctz(left)];

		candidates[count++] = assess(ranking, kvp_rank_queue_oldest(queue, now), now);
		if (!by_age_alone(ranking))
			candidates[count++] =
				assess(ranking, kvp_rank_queue_youngest(queue, now), now);
	}
	return count;
}

/* The oldest of those that may be worth as little as @worth; NULL if there is none. */
static struct candidate *oldest_within(struct candidate *candidates, unsigned count, unsigned worth)
{
	struct candidate *oldest = NULL;

	for (unsigned i = 0; i < count; i++)
		if (candidates[i].worth.low <= worth &&
		    (!oldest || candidates[i].seniority > oldest->seniority))
			oldest = &candidates[i];
	return oldest;
}

/* The oldest goes, unless another is surely worth less. */
struct kvp_rank *kvp_ranking_victim(struct kvp_ranking *ranking)
{
	struct candidate candidates[2 * KVP_NR_CLASSES], *victim;
	unsigned count = find_candidates(ranking, candidates), least = UINT8_MAX;

	for (unsigned i = 0; i < count; i++)
		least = kvp_min(least, candidates[i].worth.high);
	victim = oldest_within(candidates, count, UINT8_MAX);
	if (victim && victim->worth.low > least + LRU_MARGIN)
		victim = oldest_within(candidates, count, least);
	return victim ? victim->rank : NULL;
}
