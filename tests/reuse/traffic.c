/* traffic.c - grow a forest of blocks, and request paths in it. */
#include "tests/reuse/traffic.h"

#include <math.h>

#include "tests/support/test.h"

#define NO_BLOCK UINT32_MAX
#define NR_SYSTEM_PROMPTS 12
#define NR_ITEMS 4000

const char *const traffic_names[NR_TRAFFIC_KINDS] = {
	"chat", "agents",   "documents", "recency",	"uniform", "scans",
	"loop", "branches", "zipf-keys", "recent-keys", "twice",
};

/* A conversation, or a prompt that may return. */
struct thread {
	uint32_t tip;
	uint32_t turn;
	bool waits;
};

struct maker {
	struct kvp_trace *trace;
	uint64_t random;
	uint32_t *parents; /* [nr_distinct] */
	uint64_t max_distinct, max_blocks;

	/* Of the present kind. */
	uint32_t now, end;
	struct thread *agenda; /* [end], by the time at which each is due */
	uint32_t items[NR_ITEMS]; /* the tips of prompts, made when first asked for */
};

static bool chance(struct maker *maker, double probability)
{
	return kvp_random_unit(&maker->random) < probability;
}

static uint32_t between(struct maker *maker, uint32_t low, uint32_t high)
{
	return low + kvp_random_below(&maker->random, high - low + 1);
}

/* Uniform in the logarithm, which is Zipf's law. */
static uint32_t skewed(struct maker *maker, uint32_t low, uint32_t high)
{
	return (uint32_t)(low * pow((high + 1.0) / low, kvp_random_unit(&maker->random)));
}

static uint32_t exponential(struct maker *maker, double mean)
{
	return 1 + (uint32_t)(-mean * log(1 - kvp_random_unit(&maker->random)));
}

static uint32_t *make_room(uint32_t *array, uint64_t *max_len, uint64_t len)
{
	if (len <= *max_len)
		return array;
	*max_len = 2 * len;
	array = realloc(array, *max_len * sizeof(*array));
	require(array);
	return array;
}

static uint32_t grow(struct maker *maker, uint32_t tip, uint32_t nr_blocks)
{
	struct kvp_trace *trace = maker->trace;

	maker->parents =
		make_room(maker->parents, &maker->max_distinct, trace->nr_distinct + nr_blocks);
	for (; nr_blocks; nr_blocks--) {
		maker->parents[trace->nr_distinct] = tip;
		tip = trace->nr_distinct++;
	}
	return tip;
}

static void request(struct maker *maker, uint32_t tip)
{
	struct kvp_trace *trace = maker->trace;
	uint32_t len = 0;

	for (uint32_t id = tip; id != NO_BLOCK; id = maker->parents[id])
		len++;
	trace->blocks = make_room(trace->blocks, &maker->max_blocks, trace->nr_blocks + len);
	trace->requests[trace->nr_requests++] =
		(struct kvp_trace_request){ .first_block = trace->nr_blocks, .nr_blocks = len };
	for (uint32_t id = tip, depth = len; depth--; id = maker->parents[id])
		trace->blocks[trace->nr_blocks + depth] = id;
	trace->nr_blocks += len;
	trace->max_request_blocks = kvp_max(trace->max_request_blocks, len);
}

static uint32_t item(struct maker *maker, uint32_t index, uint32_t min_blocks, uint32_t max_blocks)
{
	if (maker->items[index] == NO_BLOCK)
		maker->items[index] = grow(maker, NO_BLOCK, skewed(maker, min_blocks, max_blocks));
	return maker->items[index];
}

static uint32_t system_prompt(struct maker *maker)
{
	return item(maker, skewed(maker, 1, NR_SYSTEM_PROMPTS) - 1, 2, 8);
}

static void come_back(struct maker *maker, uint32_t tip, uint32_t turn, uint32_t delay)
{
	uint64_t due = (uint64_t)maker->now + delay;

	while (due < maker->end && maker->agenda[due].waits)
		due++;
	if (due < maker->end)
		maker->agenda[due] = (struct thread){ tip, turn + 1, true };
}

static uint32_t chat(struct maker *maker, struct thread due)
{
	uint32_t tip = due.waits ? grow(maker, due.tip, between(maker, 1, 3)) :
				   grow(maker, system_prompt(maker), skewed(maker, 1, 30));

	if (chance(maker, due.waits ? 0.7 : 0.3))
		come_back(maker, tip, due.turn, exponential(maker, 80) + skewed(maker, 20, 600));
	return tip;
}

static uint32_t agent(struct maker *maker, struct thread due)
{
	uint32_t tip = grow(maker, due.waits ? due.tip : system_prompt(maker), skewed(maker, 1, 4));

	if (due.turn < 24 && chance(maker, 0.92))
		come_back(maker, tip, due.turn,
			  chance(maker, 0.1) ? exponential(maker, 400) : between(maker, 10, 40));
	return tip;
}

static uint32_t recent(struct maker *maker, struct thread due, uint32_t max_blocks)
{
	uint32_t tip = due.waits ? due.tip : grow(maker, NO_BLOCK, skewed(maker, 1, max_blocks));

	if (chance(maker, 0.7))
		come_back(maker, tip, due.turn, exponential(maker, 150));
	return tip;
}

static uint32_t branch(struct maker *maker, struct thread due)
{
	uint32_t tip = due.waits ? grow(maker, due.tip, between(maker, 1, 4)) :
				   grow(maker, NO_BLOCK, between(maker, 4, 20));

	for (int child = 0; child < 3 && due.turn < 5; child++)
		if (chance(maker, 0.3))
			come_back(maker, tip, due.turn, exponential(maker, 100));
	return tip;
}

static uint32_t twice(struct maker *maker, struct thread due)
{
	uint32_t tip = due.waits ? due.tip : grow(maker, NO_BLOCK, between(maker, 4, 20));

	if (!due.waits)
		come_back(maker, tip, 0, exponential(maker, 100));
	return tip;
}

static uint32_t next_tip(struct maker *maker, enum traffic_kind kind)
{
	struct thread due = maker->agenda[maker->now];

	switch (kind) {
	case TRAFFIC_CHAT:
		return chat(maker, due);
	case TRAFFIC_AGENTS:
		return agent(maker, due);
	case TRAFFIC_DOCUMENTS:
		return grow(maker, item(maker, skewed(maker, 1, NR_ITEMS) - 1, 4, 40),
			    between(maker, 1, 2));
	case TRAFFIC_UNIFORM:
		return item(maker, between(maker, 0, 299), 4, 20);
	case TRAFFIC_SCANS:
		if (!due.waits && maker->now / 300 % 2)
			return grow(maker, NO_BLOCK, skewed(maker, 1, 30));
		return recent(maker, due, 30);
	case TRAFFIC_LOOP:
		return item(maker, maker->now % 200, 4, 20);
	case TRAFFIC_BRANCHES:
		return branch(maker, due);
	case TRAFFIC_ZIPF_KEYS:
		return item(maker, skewed(maker, 1, NR_ITEMS) - 1, 1, 1);
	case TRAFFIC_RECENT_KEYS:
		return recent(maker, due, 1);
	case TRAFFIC_TWICE:
		return twice(maker, due);
	default:
		return recent(maker, due, 30);
	}
}

void traffic_make(struct kvp_trace *trace, const enum traffic_kind *kinds, int nr_kinds,
		  uint32_t nr_requests, uint64_t seed)
{
	struct maker maker = { .trace = trace, .random = seed, .end = nr_requests };

	*trace = (struct kvp_trace){ .block_tokens = KVP_TRACE_BLOCK_TOKENS };
	trace->requests = test_alloc((size_t)nr_kinds * nr_requests, sizeof(*trace->requests));
	maker.parents = make_room(NULL, &maker.max_distinct, 1);
	for (int i = 0; i < nr_kinds; i++) {
		maker.agenda = test_alloc(nr_requests, sizeof(*maker.agenda));
		memset(maker.items, 0xff, sizeof(maker.items));
		for (maker.now = 0; maker.now < nr_requests; maker.now++)
			request(&maker, next_tip(&maker, kinds[i]));
		free(maker.agenda);
	}
	free(maker.parents);
}

void traffic_make_keys(struct kvp_trace *trace, uint32_t nr_keys, uint32_t nr_requests,
		       uint64_t seed)
{
	struct maker maker = { .trace = trace, .random = seed };
	uint32_t *tips = test_alloc(nr_keys, sizeof(*tips));

	*trace = (struct kvp_trace){ .block_tokens = KVP_TRACE_BLOCK_TOKENS };
	trace->requests = test_alloc(nr_requests, sizeof(*trace->requests));
	maker.parents = make_room(NULL, &maker.max_distinct, 1);
	memset(tips, 0xff, nr_keys * sizeof(*tips));
	for (uint32_t i = 0; i < nr_requests; i++) {
		uint32_t *tip = &tips[skewed(&maker, 1, nr_keys) - 1];

		if (*tip == NO_BLOCK)
			*tip = grow(&maker, NO_BLOCK, 1);
		request(&maker, *tip);
	}
	free(maker.parents);
	free(tips);
}

void traffic_free(struct kvp_trace *trace)
{
	free(trace->requests);
	free(trace->blocks);
}
