/* stress.c - threads match, publish, fork and invalidate while what is below them changes. */
#include <signal.h>
#include <unistd.h>

#include "pager/pager.h"
#include "tests/prefix/cases.h"

#define NR_THREADS 3
#define NR_REQUESTS 60
#define MAX_TOKENS 400

struct client {
	struct rig *rig;
	struct kvp_namespace *space;
	uint64_t random;
	pthread_t thread;
	_Atomic uint32_t nr_requests;
};

/* A path through a tree with three branches every 50 tokens. An id names its whole path. */
static int32_t *random_prompt(uint64_t *random)
{
	int32_t *ids = test_alloc(MAX_TOKENS, sizeof(*ids));
	uint32_t path = 1;

	for (uint32_t i = 0; i < MAX_TOKENS; i++) {
		if (i % 50 == 0)
			path = path * 3 + kvp_random_below(random, 3);
		ids[i] = (int32_t)(path << 9 | i);
	}
	return ids;
}

static bool has_room(int err)
{
	require_msg(!err || err == -ENOMEM, "%d: %s", err, kvp_error_message());
	return !err;
}

static int unless_unheard(const struct kvp_pager *pager, int err)
{
	bool is_lost = err == -EIO && strstr(kvp_error_message(), "the daemon has restarted");

	return pager->client && (err == -ENOTCONN || is_lost) ? 0 : err;
}

static void disturb(struct client *client)
{
	struct kvp_pager *pager = client->rig->pager;
	uint32_t choice = kvp_random_below(&client->random, 40);

	if (choice == 0)
		require_ok(unless_unheard(pager, kvp_namespace_invalidate(client->space)));
	else if (choice == 1)
		has_room(unless_unheard(pager, kvp_pager_flush(pager)));
	else if (choice < 5)
		has_room(rig_set_budget(client->rig, choice * 512 * KIB));
	else if (choice == 5 && rig_stats(client->rig).store_size_bytes)
		if (has_room(kvp_pager_close_store(pager)))
			has_room(kvp_pager_open_store(pager));
}

static void check_bytes(struct client *client, const struct shadow *shadow)
{
	if (shadow->nr_tokens)
		has_room(shadow_check_read(shadow, kvp_random_below(&client->random, 4), 0,
					   shadow->nr_tokens));
}

static void converse(struct client *client, struct shadow *shadow)
{
	uint32_t nr_tokens = 1 + kvp_random_below(&client->random, MAX_TOKENS);
	struct shadow *child;

	prefix_match(shadow, nr_tokens);
	disturb(client);
	if (has_room(shadow_grow(shadow, nr_tokens - shadow->nr_tokens)))
		require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX,
					   kvp_random_below(&client->random, 8) % 6 % 3, NULL));
	check_bytes(client, shadow);
	if (kvp_random_below(&client->random, 3) || !has_room(shadow_fork(shadow, &child)))
		return;
	require_ok(shadow_truncate(child, kvp_random_below(&client->random, child->nr_tokens + 1)));
	child->script = NULL;
	if (has_room(shadow_grow(child, 40)))
		prefix_publish(child);
	check_bytes(client, child);
	shadow_free(child);
}

static void *run_client(void *arg)
{
	struct client *client = arg;

	for (uint32_t i = 0; i < NR_REQUESTS; i++) {
		struct kvp_seq_options options = KVP_INIT(
			kvp_seq_options, .policy = i % 5 ? NULL : "streaming:budget=100000");
		int32_t *prompt = random_prompt(&client->random);
		struct shadow *shadow = test_alloc(0, sizeof(*shadow));

		*shadow = (struct shadow){ .model = &client->rig->model, .script = prompt };
		if (has_room(kvp_seq_create(shadow->model->handle, &options, &shadow->seq)) &&
		    has_room(kvp_seq_set_namespace(shadow->seq, client->space)))
			converse(client, shadow);
		shadow_free(shadow);
		free(prompt);
		client->nr_requests++;
	}
	return NULL;
}

/* The variants: a disk or none; and, on a device, a host tier or none. */
START_SEEDED_TEST(test_every_match_is_right_whatever_else_goes_on)
{
	uint32_t variant = _i / 2;
	struct rig *rig =
		(prefix_use_folder(),
		 rig_open_tiers(_i % 2 ? RIG_DEFERRED : RIG_CPU, MIB, variant / 2 ? 3 * MIB : 0,
				variant % 2 ? 12 * MIB : RIG_NO_DISK));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct client clients[NR_THREADS];

	for (int i = 0; i < NR_THREADS; i++) {
		clients[i] =
			(struct client){ rig, space, .random = test_seed(_i * NR_THREADS + i) };
		require(!pthread_create(&clients[i].thread, NULL, run_client, &clients[i]));
	}
	for (int i = 0; i < NR_THREADS; i++)
		pthread_join(clients[i].thread, NULL);
	ck_assert_uint_gt(rig_stats(rig).tokens_reused, 0);
	rig_close(rig);
}
END_TEST

/* Each thread has a pager of its own, but for the last two, which share one. */
START_SEEDED_TEST(test_every_match_is_right_while_the_daemon_comes_and_goes)
{
	static const char flags[] = "--disk DISK --disk-size 16M";
	struct test_daemon *daemon = prefix_use_daemon(flags, 500000000);
	struct rig *rigs[] = { rig_open(RIG_CPU, MIB, RIG_NO_DISK),
			       rig_open(_i ? RIG_DEFERRED : RIG_CPU, MIB, 12 * MIB) };
	struct client clients[NR_THREADS];

	for (int i = 0; i < NR_THREADS; i++) {
		clients[i] = (struct client){ rigs[i > 0], prefix_space(rigs[i > 0], "weights"),
					      .random = test_seed(_i * NR_THREADS + i) };
		require(!pthread_create(&clients[i].thread, NULL, run_client, &clients[i]));
	}
	for (uint32_t third = 1; third < 3; third++) {
		while (clients[1].nr_requests < NR_REQUESTS * third / 3)
			usleep(500);
		daemon_stop(daemon, third == 1 ? SIGKILL : SIGTERM);
		daemon_start(daemon, flags);
	}
	for (int i = 0; i < NR_THREADS; i++)
		pthread_join(clients[i].thread, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(rigs); i++) {
		ck_assert_uint_gt(rig_stats(rigs[i]).tokens_reused, 0);
		rig_close(rigs[i]);
	}
}
END_TEST

void add_prefix_stress_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "prefix-stress", prefix_teardown);

	test_add_seeded(tcase, test_every_match_is_right_whatever_else_goes_on, 0, 8);
	test_add_seeded(tcase, test_every_match_is_right_while_the_daemon_comes_and_goes, 0, 2);
}
