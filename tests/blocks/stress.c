/*
 * stress.c - threads use the same keys at random, while the budget and the sequences change.
 *
 * A key has one writer, which numbers its puts and deletes. A get must give a miss, or a version
 * no older than the last that had ended when it began. Contested keys are put by all threads,
 * and in the end RAM and the store must agree on each.
 */
#include <stdatomic.h>
#include <unistd.h>

#include "tests/blocks/cases.h"
#include "tests/support/shadow.h"

#define NR_USERS 4
#define NR_OWNED 256
#define NR_CONTESTED 8
#define NR_KEYS (NR_OWNED + NR_CONTESTED)
#define MAX_ITEMS 6
#define MAX_BYTES (200 * KIB)
#define RAM_BYTES (6 * MIB)

struct history {
	_Atomic uint32_t begun;
	_Atomic uint32_t ended;
	_Atomic uint32_t invalidated; /* this version and all before it */
};

struct world {
	struct client client;
	struct history keys[NR_KEYS];
	_Atomic uint32_t nr_users_left;
	_Atomic uint64_t nr_hits;
	uint32_t nr_rounds;
	bool store_comes_and_goes; /* it misses what is put meanwhile, so any version will do */
};

struct user {
	struct world *world;
	uint32_t index;
	uint64_t random;
	struct kvp_block_queue *queue; /* every other user has one */
	struct parcel *parcel;
	pthread_t thread;
};

static uint64_t length_of(uint64_t key, uint32_t version)
{
	static const uint32_t limits[] = { 100, 2500, 20000, MAX_BYTES - sizeof(version) };
	uint64_t hash = kvp_mix64(key << 32 | version);

	return sizeof(version) + hash / 4 % limits[hash % 4];
}

/* A value begins with its version. */
static void write_version(struct kvp_segment *segment, uint64_t key, uint32_t version)
{
	segment->len_bytes = length_of(key, version);
	memcpy(segment->data, &version, sizeof(version));
	pattern_fill((char *)segment->data + sizeof(version), segment->len_bytes - sizeof(version),
		     key, version);
}

/* 0 for a miss. */
static uint32_t read_version(const struct parcel *parcel, uint32_t i)
{
	const struct kvp_block_item *item = &parcel->batch.items[i];
	const char *data = parcel->segments[i].data;
	uint32_t version;

	if (item->status == -ENOENT)
		return 0;
	memcpy(&version, data, sizeof(version));
	require(!item->status && item->value_bytes == length_of(parcel->keys[i], version));
	require(pattern_is(data + sizeof(version), item->value_bytes - sizeof(version),
			   parcel->keys[i], version));
	return version;
}

static void run(struct user *user, enum kvp_block_op op, uint32_t nr_items)
{
	static const uint32_t flags[] = { 0, 0, 0, 0, KVP_BLOCKS_PEEK, KVP_BLOCKS_DIRECT };
	struct kvp_block_batch *batch = &user->parcel->batch;

	batch->op = op;
	batch->nr_items = nr_items;
	batch->flags = flags[kvp_random_below(&user->random, ARRAY_SIZE(flags))];
	batch->hint = kvp_random_below(&user->random, 8) ? KVP_REUSE_UNKNOWN : KVP_REUSE_NEVER;
	if (user->queue) {
		require_ok(kvp_block_queue_submit(user->queue, batch));
		require(kvp_block_queue_reap(user->queue, &batch, 1, -1) == 1);
	} else {
		require_ok(kvp_blocks_run(batch));
	}
}

static void write_some(struct user *user, enum kvp_block_op op, uint32_t nr_items)
{
	struct parcel *parcel = user->parcel;
	struct history *keys = user->world->keys;

	for (uint32_t i = 0; i < nr_items; i++) {
		uint64_t key = kvp_random_below(&user->random, NR_OWNED / NR_USERS) * NR_USERS +
			       user->index;

		if (!kvp_random_below(&user->random, 4))
			key = NR_OWNED + kvp_random_below(&user->random, NR_CONTESTED);
		parcel->keys[i] = key;
		write_version(&parcel->segments[i], key, ++keys[key].begun);
	}
	run(user, op, nr_items);
	for (uint32_t i = 0; i < nr_items; i++) {
		struct history *history = &keys[parcel->keys[i]];
		int status = parcel->batch.items[i].status;

		require(!status || (op == KVP_BLOCK_PUT && (!has_store(&user->world->client) ||
							    user->world->store_comes_and_goes)));
		if (parcel->keys[i] < NR_OWNED)
			history->ended = history->begun;
	}
}

static void read_some(struct user *user, uint32_t nr_items)
{
	struct parcel *parcel = user->parcel;
	struct history *keys = user->world->keys;
	uint32_t oldest[MAX_ITEMS];

	for (uint32_t i = 0; i < nr_items; i++) {
		uint64_t key = parcel->keys[i] = kvp_random_below(&user->random, NR_KEYS);

		parcel->segments[i].len_bytes = MAX_BYTES;
		oldest[i] = kvp_max(keys[key].ended, keys[key].invalidated + 1);
		oldest[i] *= !user->world->store_comes_and_goes;
	}
	run(user, KVP_BLOCK_GET, nr_items);
	for (uint32_t i = 0; i < nr_items; i++) {
		uint32_t version = read_version(parcel, i);

		require_msg(!version || (version >= oldest[i] &&
					 version <= keys[parcel->keys[i]].begun),
			    "key %u has version %u, not %u or later", (uint32_t)parcel->keys[i],
			    version, oldest[i]);
		user->world->nr_hits += version != 0;
	}
}

static void *use(void *arg)
{
	struct user *user = arg;

	for (uint32_t round = 0; round < user->world->nr_rounds; round++) {
		uint32_t choice = kvp_random_below(&user->random, 16);
		uint32_t nr_items = 1 + kvp_random_below(&user->random, MAX_ITEMS);

		if (choice < 7)
			write_some(user, choice ? KVP_BLOCK_PUT : KVP_BLOCK_DELETE, nr_items);
		else
			read_some(user, nr_items);
	}
	user->world->nr_users_left--;
	return NULL;
}

static void invalidate(struct world *world)
{
	uint32_t ended[NR_OWNED];

	for (uint32_t key = 0; key < NR_OWNED; key++)
		ended[key] = world->keys[key].ended;
	require_ok(kvp_namespace_invalidate(world->client.space));
	for (uint32_t key = 0; key < NR_OWNED; key++)
		world->keys[key].invalidated = ended[key];
}

/* At its own pace, by the users' hits. The sequence always fits, so it is never refused. */
static void disturb(struct world *world, uint64_t random)
{
	struct client *client = &world->client;

	for (uint32_t round = 1; world->nr_users_left; round++) {
		uint64_t nr_hits = world->nr_hits;
		struct shadow *shadow = shadow_create(&client->rig->model, 0);

		require_ok(shadow_grow(shadow, 1 + kvp_random_below(&random, 1000)));
		require_ok(kvp_pager_set_budget(
			client->pager, RAM_BYTES / 2 + kvp_random_below(&random, RAM_BYTES / 2)));
		require_ok(shadow_check_read(shadow, 0, 0, shadow->nr_tokens));
		shadow_free(shadow);
		if (world->store_comes_and_goes)
			require_ok((round % 3 ? kvp_pager_open_store :
						kvp_pager_close_store)(client->pager));
		if (round % 3 == 0)
			require_ok(kvp_pager_flush(client->pager));
		if (round % 5 == 0)
			invalidate(world);
		while (world->nr_users_left && world->nr_hits < nr_hits + 100)
			usleep(500);
	}
}

static void read_all(struct user *user, uint32_t *versions)
{
	for (uint32_t key = 0; key < NR_KEYS; key++) {
		user->parcel->keys[0] = key;
		user->parcel->segments[0].len_bytes = MAX_BYTES;
		user->parcel->batch.space = user->world->client.space;
		user->parcel->batch.op = KVP_BLOCK_GET;
		user->parcel->batch.nr_items = 1;
		user->parcel->batch.flags = KVP_BLOCKS_PEEK;
		require_ok(kvp_blocks_run(&user->parcel->batch));
		versions[key] = read_version(user->parcel, 0);
	}
}

static void check_tiers_agree(struct user *user)
{
	uint32_t before[NR_KEYS], after[NR_KEYS];

	read_all(user, before);
	require_ok(kvp_pager_flush(user->world->client.pager));
	client_restart(&user->world->client);
	read_all(user, after);
	for (uint32_t key = 0; key < NR_KEYS; key++) {
		require(key >= NR_OWNED || !before[key] ||
			before[key] == user->world->keys[key].ended);
		require_msg(!after[key] || after[key] == before[key], "key %u: version %u, then %u",
			    key, before[key], after[key]);
	}
}

static void stress(enum place place, bool store_comes_and_goes)
{
	const char *rounds = getenv("KVP_TEST_BLOCK_ROUNDS");
	struct world *world = test_alloc(0, sizeof(*world));
	struct user users[NR_USERS];

	world->client = client_open(place, RAM_BYTES, 32 * MIB);
	world->nr_rounds = rounds ? strtoul(rounds, NULL, 10) : 400;
	world->nr_users_left = NR_USERS;
	world->store_comes_and_goes = store_comes_and_goes;
	for (uint32_t i = 0; i < NR_USERS; i++) {
		users[i] = (struct user){ .world = world,
					  .index = i,
					  .random = test_seed(8 * place + i) };
		users[i].parcel =
			parcel_create(world->client.space, KVP_BLOCK_GET, 0, MAX_ITEMS, MAX_BYTES);
		if (i % 2)
			require_ok(kvp_block_queue_create(world->client.pager, &users[i].queue));
		require(!pthread_create(&users[i].thread, NULL, use, &users[i]));
	}
	disturb(world, test_seed(8 * place + NR_USERS));
	for (uint32_t i = 0; i < NR_USERS; i++)
		pthread_join(users[i].thread, NULL);
	require(world->nr_hits > world->nr_rounds);
	require(client_stats(&world->client).resident_peak_bytes <= RAM_BYTES);
	require(!client_stats(&world->client).pages_spilled);
	if (!store_comes_and_goes)
		check_tiers_agree(users);
	client_close(&world->client);
	for (uint32_t i = 0; i < NR_USERS; i++)
		parcel_free(users[i].parcel);
	free(world);
}

START_SEEDED_TEST(test_concurrent_users_never_see_an_ended_value)
{
	stress(_i, false);
}
END_TEST

START_SEEDED_TEST(test_the_store_can_be_closed_and_opened_under_concurrent_users)
{
	stress(PLACE_URING, true);
}
END_TEST

void add_block_stress_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_concurrent_users_never_see_an_ended_value, 0, NR_PLACES);
	test_add_seeded(tcase, test_the_store_can_be_closed_and_opened_under_concurrent_users, 0,
			1);
}
