/* daemon.c - kvpagerd against Redis, each behind a unix socket. */
#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/resp_client.h"

#define BURST_BYTES (64 * MIB)
/* For each request of a pipeline, which makes bursts of small values about as long as others. */
#define BURST_REQUESTS 4096
#define TRIAL_BURSTS 3
/* A small value's key and bookkeeping are most of it. */
#define MIN_FOOTPRINT_BYTES 512
#define CLIENT_RAM_BYTES (256 * MIB)
/* A stalled machine should make a row slow, not fail it. */
#define DEADLINE_NS UINT64_C(30000000000)

struct shape {
	const char *name;
	uint32_t depth;
	uint32_t nr_lines;
};

/* The rows that share a pair of filled servers. The last shape has the most in flight. */
struct group {
	bool native;
	uint32_t len_bytes;
	struct shape shapes[2];
};

static const struct group groups[] = {
	{ true, 64 * KIB, { { "64K singly", 1, 1 }, { "64K x16", 16, 1 } } },
	{ true, 2 * MIB, { { "2M singly", 1, 1 }, { "2M x8", 8, 1 } } },
	{ false, 64 * KIB, { { "64K singly", 1, 1 }, { "64K x16", 16, 1 } } },
	{ false, 2 * MIB, { { "2M singly", 1, 1 }, { "2M x8", 8, 1 } } },
	{ false, 64, { { "64B singly", 1, 50 }, { "64B x16", 16, 50 } } },
};

static const char *const pipelining_names[] = { "batch", "window", "MGET" };

struct race {
	const struct group *group;
	struct kvp_bench_servers servers;
	struct kvp_bench_values values;
	struct kvp_pager *pager; /* for a native group */
	struct kvp_namespace *space;
};

/* One contender of one row. */
struct side {
	struct race *race;
	const struct kvp_bench_server *server; /* NULL: the daemon, by the block interface */
	struct kvp_resp_client client; /* its depth and direction hold without a server too */
	bool wide;
	uint64_t nr_requests; /* in a burst */
};

static int run_batch(struct race *race, bool puts, uint32_t nr_items)
{
	struct kvp_bench_values *values = &race->values;
	struct kvp_block_item items[KVP_BENCH_MAX_DEPTH];
	struct kvp_segment segments[KVP_BENCH_MAX_DEPTH];
	char names[KVP_BENCH_MAX_DEPTH][KVP_BENCH_KEY_BYTES];
	uint32_t keys[KVP_BENCH_MAX_DEPTH];
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = puts ? KVP_BLOCK_PUT : KVP_BLOCK_GET,
			 .space = race->space, .items = items, .nr_items = nr_items);
	int err;

	for (uint32_t i = 0; i < nr_items; i++) {
		keys[i] = kvp_bench_values_draw(values, i, puts, names[i]);
		segments[i] = (struct kvp_segment){ kvp_bench_values_buffer(values, i),
						    values->len_bytes };
		items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = { names[i], KVP_BENCH_KEY_BYTES },
			.segments = &segments[i], .nr_segments = 1);
	}
	err = kvp_blocks_run(&batch);
	if (!err && batch.nr_leading < nr_items)
		return kvp_fail(-EIO, "the daemon failed a %s: %s", puts ? "put" : "get",
				kvp_strerror(items[batch.nr_leading].status));
	for (uint32_t i = 0; !err && !puts && i < nr_items; i++)
		err = kvp_bench_values_check(values, i, keys[i]);
	return err;
}

static int run_native(struct side *side)
{
	uint32_t depth = side->client.depth;
	int err = 0;

	for (uint64_t done = 0; !err && done < side->nr_requests; done += depth)
		err = run_batch(side->race, side->client.puts,
				kvp_min(side->nr_requests - done, depth));
	return err;
}

static int burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct side *side = context;
	uint64_t start_ns = kvp_now_ns();
	int err = side->server ? kvp_resp_client_run(&side->client, side->nr_requests) :
				 run_native(side);

	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = side->nr_requests * side->race->values.len_bytes;
	return err ? err : kvp_bench_check_interrupt();
}

/* Or opens it again. It leaves @side->wide false if the kernel refuses that. */
static int side_open(struct side *side)
{
	int err;

	if (!side->server)
		return 0;
	kvp_resp_client_close(&side->client);
	err = kvp_resp_client_open(&side->client, side->server);
	if (!err && side->wide)
		side->wide = kvp_resp_client_widen(&side->client, side->server);
	return err;
}

static struct side make_side(struct race *race, const struct shape *shape, bool ours, bool puts)
{
	const struct kvp_bench_values *values = &race->values;
	uint64_t nr_requests = kvp_min(BURST_BYTES / values->len_bytes, values->nr_keys);
	const struct kvp_bench_server *daemon = race->group->native ? NULL : &race->servers.daemon;

	return (struct side){
		.race = race,
		.server = ours ? daemon : &race->servers.redis,
		.client = { &race->values, shape->nr_lines, shape->depth, .puts = puts },
		.nr_requests = kvp_min(nr_requests, BURST_REQUESTS * shape->depth),
	};
}

/* Lowers *@best_ns to the time of the side's quickest burst. */
static int try_out(struct side *side, uint64_t *best_ns)
{
	uint64_t bytes, elapsed_ns;
	int err = 0;

	for (int i = 0; !err && i < TRIAL_BURSTS; i++) {
		err = burst(side, &bytes, &elapsed_ns);
		*best_ns = kvp_min(*best_ns, elapsed_ns);
	}
	return err;
}

/* Opens the side with the way of pipelining, and for Redis the buffers, that suit it best. */
static int tune(struct side *side, bool may_widen)
{
	struct kvp_resp_client *client = &side->client;
	uint32_t nr_ways = client->puts ? KVP_PIPELINE_MGET : KVP_NR_PIPELININGS;
	enum kvp_pipelining best_way = KVP_PIPELINE_BATCH;
	uint64_t best_ns = UINT64_MAX;
	bool best_wide = false;
	int err = 0;

	if (client->depth == 1)
		nr_ways = 1;
	for (uint32_t i = 0; !err && side->server && i < nr_ways * (1 + may_widen); i++) {
		uint64_t before_ns = best_ns;

		client->pipelining = i % nr_ways;
		side->wide = i >= nr_ways;
		err = side_open(side);
		if (!err)
			err = try_out(side, &best_ns);
		if (best_ns == before_ns)
			continue;
		best_way = client->pipelining;
		best_wide = side->wide;
	}
	client->pipelining = best_way;
	side->wide = best_wide;
	return err ? err : side_open(side);
}

/* Untimed: gets that compare every byte. */
static int verify(struct side *side)
{
	uint64_t bytes, elapsed_ns;
	int err;

	side->client.puts = false;
	side->race->values.thorough = true;
	err = burst(side, &bytes, &elapsed_ns);
	side->race->values.thorough = false;
	return err;
}

static void annotate(struct kvp_bench_row *row, const struct side *redis)
{
	const struct kvp_resp_client *client = &redis->client;
	double thousands_per_gb = 1e6 / client->values->len_bytes;

	if (client->nr_lines > 1)
		snprintf(row->note, sizeof(row->note), "%u clients: %.0fk/s against %.0fk/s",
			 client->nr_lines, row->ours_gb_s * thousands_per_gb,
			 row->baseline_gb_s * thousands_per_gb);
	else
		snprintf(row->note, sizeof(row->note), "%s: %s%s%s buffers", row->baseline,
			 client->depth > 1 ? pipelining_names[client->pipelining] : "",
			 client->depth > 1 ? ", " : "", redis->wide ? "wide" : "default");
}

static int fill(struct race *race, bool ours)
{
	struct side side = make_side(race, &race->group->shapes[1], ours, true);
	uint64_t bytes, elapsed_ns;
	int err = side_open(&side);

	side.nr_requests = race->values.nr_keys;
	race->values.in_order = true;
	if (!err)
		err = burst(&side, &bytes, &elapsed_ns);
	race->values.in_order = false;
	kvp_resp_client_close(&side.client);
	return err;
}

/* Every key gets a value that it has not had, on both servers. */
static int renew(struct race *race)
{
	int err;

	race->values.generation++;
	err = fill(race, true);
	return err ? err : fill(race, false);
}

static int measure(struct kvp_bench *bench, struct kvp_bench_row row, struct race *race,
		   const struct shape *shape, bool puts)
{
	struct side ours = make_side(race, shape, true, puts);
	struct side redis = make_side(race, shape, false, puts);
	int err = tune(&ours, false);

	if (!err)
		err = tune(&redis, !puts && shape->nr_lines == 1);
	if (!err)
		err = kvp_bench_compare(bench, row, (struct kvp_contender){ burst, &ours },
					(struct kvp_contender){ burst, &redis });
	if (!err)
		annotate(&bench->rows[bench->nr_rows - 1], &redis);
	/* The timed sets wrote what was there, so a server that dropped them would pass. */
	if (!err && puts)
		err = renew(race);
	if (!err)
		err = verify(&ours);
	if (!err)
		err = verify(&redis);
	kvp_resp_client_close(&ours.client);
	kvp_resp_client_close(&redis.client);
	return err;
}

static int attach(struct race *race)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .nr_threads = 1, .ram_bytes = CLIENT_RAM_BYTES,
			 .daemon = race->servers.native, .daemon_deadline_ns = DEADLINE_NS);
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "bench", 5 });
	int err = kvp_pager_open(&config, &race->pager);

	return err ? err : kvp_namespace_open(race->pager, &desc, &race->space);
}

static int race_open(struct race *race, uint64_t set_bytes)
{
	const struct group *group = race->group;
	uint32_t nr_buffers = group->shapes[1].depth * group->shapes[1].nr_lines;
	uint64_t nr_keys = set_bytes / kvp_max(group->len_bytes, MIN_FOOTPRINT_BYTES);
	int err = kvp_bench_values_init(&race->values, group->len_bytes,
					kvp_max(nr_keys, nr_buffers), nr_buffers);

	if (!err)
		err = kvp_bench_servers_start(&race->servers, 2 * set_bytes + 256 * MIB);
	if (!err && group->native)
		err = attach(race);
	return err ? err : renew(race);
}

static void race_close(struct race *race)
{
	kvp_pager_close(race->pager);
	kvp_bench_servers_stop(&race->servers);
	kvp_bench_values_destroy(&race->values);
}

static int run_group(struct kvp_bench *bench, const struct group *group)
{
	struct race race = { .group = group };
	const char *obstacle = kvp_bench_servers_find(&race.servers);
	const size_t nr_shapes = ARRAY_SIZE(group->shapes);
	struct kvp_first_error failure = { 0 };

	for (size_t i = 0; !failure.err && i < (group->native ? 1 : 2) * nr_shapes; i++) {
		const struct shape *shape = &group->shapes[i % nr_shapes];
		bool puts = i >= nr_shapes, alone = shape->depth * shape->nr_lines == 1;
		struct kvp_bench_row row = {
			.baseline = obstacle ? "Redis" : race.servers.redis_name,
			.target = group->native ? 2 : 1,
			.call_bytes = alone ? group->len_bytes : 0,
		};

		snprintf(row.name, sizeof(row.name), "daemon %s%s %s", group->native ? "" : "RESP ",
			 puts ? "set" : "get", shape->name);
		if (!kvp_bench_wants(bench, &row) || kvp_bench_skip(bench, row, obstacle))
			continue;
		if (!race.values.buffers)
			kvp_first_error_note(&failure,
					     race_open(&race, bench->config.working_set_bytes));
		if (!failure.err)
			kvp_first_error_note(&failure, measure(bench, row, &race, shape, puts));
	}
	race_close(&race);
	return kvp_first_error_raise(&failure);
}

int kvp_bench_daemon(struct kvp_bench *bench)
{
	int err = 0;

	for (size_t i = 0; !err && i < ARRAY_SIZE(groups); i++)
		err = run_group(bench, &groups[i]);
	return err;
}
