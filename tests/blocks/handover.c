/* handover.c - batches of every kind, while the store is closed and opened and the budget moves. */
#include <stdatomic.h>
#include <unistd.h>

#include "pager/pager.h"
#include "tests/blocks/cases.h"

#define RAM_BYTES (4 * MIB)
#define NR_USERS 3
#define NR_KEYS 200
#define MAX_ITEMS 80

struct user {
	struct client *client;
	pthread_t thread;
	uint64_t random;
	uint32_t index;
	atomic_uint nr_hits;
	atomic_bool stopping;
};

/* A change that finds the store closed does not reach it, so a key has only one content. */
static struct parcel *random_parcel(struct user *user)
{
	static const uint32_t ops[] = { KVP_BLOCK_PUT, KVP_BLOCK_PUT,	KVP_BLOCK_GET,
					KVP_BLOCK_GET, KVP_BLOCK_PROBE, KVP_BLOCK_DELETE };
	static const uint32_t lengths[NR_USERS] = { 100, 5000, 32 * KIB };
	uint32_t op = ops[kvp_random_below(&user->random, ARRAY_SIZE(ops))];
	uint32_t first = kvp_random_below(&user->random, NR_KEYS - MAX_ITEMS);
	struct parcel *parcel =
		parcel_create(user->client->space, op, user->index * NR_KEYS + first,
			      1 + kvp_random_below(&user->random, MAX_ITEMS), lengths[user->index]);

	parcel->batch.flags = kvp_random_below(&user->random, 2 * KVP_BLOCKS_DIRECT);
	return parcel_fill(parcel, op == KVP_BLOCK_PUT);
}

static void *use(void *arg)
{
	struct user *user = arg;
	struct kvp_block_queue *queue;

	require_ok(kvp_block_queue_create(user->client->pager, &queue));
	while (!user->stopping) {
		struct parcel *parcels[3];
		struct kvp_block_batch *batch;

		for (size_t i = 0; i < ARRAY_SIZE(parcels); i++) {
			parcels[i] = random_parcel(user);
			require_ok(i == 1 ? kvp_blocks_run(&parcels[i]->batch) :
					    kvp_block_queue_submit(queue, &parcels[i]->batch));
		}
		while (kvp_block_queue_reap(queue, &batch, 1, -1) == 1)
			continue;
		for (size_t i = 0; i < ARRAY_SIZE(parcels); i++) {
			if (parcels[i]->batch.op == KVP_BLOCK_GET)
				user->nr_hits += parcel_check(parcels[i], 1);
			parcel_free(parcels[i]);
		}
	}
	kvp_block_queue_free(queue);
	return NULL;
}

static void hand_over(struct client *client, uint64_t *random)
{
	require_ok(kvp_pager_close_store(client->pager));
	require_ok(kvp_pager_set_budget(client->pager,
					RAM_BYTES / 2 + kvp_random_below(random, RAM_BYTES / 2)));
	require_ok(kvp_pager_open_store(client->pager));
	require_ok(kvp_random_below(random, 4) ? kvp_pager_flush(client->pager) :
						 kvp_namespace_invalidate(client->space));
}

START_TEST(test_batches_go_on_while_the_store_changes_hands)
{
	const char *rounds = getenv("KVP_TEST_BLOCK_ROUNDS");
	struct client client = client_open(_i, RAM_BYTES, 8 * MIB);
	uint64_t nr_rounds = rounds ? strtoul(rounds, NULL, 10) : 6, random = test_seed(_i);
	struct user users[NR_USERS];

	for (uint32_t i = 0; i < NR_USERS; i++) {
		users[i] = (struct user){ &client, .random = kvp_random(&random), .index = i };
		require(!pthread_create(&users[i].thread, NULL, use, &users[i]));
	}
	for (uint64_t round = 0; round < nr_rounds; round++) {
		struct user *user = &users[round % NR_USERS];

		for (uint32_t nr_hits = user->nr_hits; user->nr_hits == nr_hits;)
			usleep(500);
		hand_over(&client, &random);
	}
	for (uint32_t i = 0; i < NR_USERS; i++) {
		users[i].stopping = true;
		require(!pthread_join(users[i].thread, NULL));
	}
	require(client_stats(&client).resident_peak_bytes <= RAM_BYTES);
	client_close(&client);
}
END_TEST

void add_block_handover_tests(TCase *tcase)
{
	add_with_store(tcase, test_batches_go_on_while_the_store_changes_hands);
}
