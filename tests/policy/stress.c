/* stress.c - seeded random operations under mixed policies, alone and from several threads. */
#include <stdio.h>

#include "tests/policy/cases.h"
#include "tests/policy/runner.h"

#define NR_ROLES 3
#define NR_THREADS 4
#define LENGTH 360
#define PROMPT 150

/* Each has a script of its own, which is rewritten wherever tokens are taken back. */
struct role {
	struct player player;
	struct script *script;
};

struct actor {
	struct role roles[NR_ROLES];
	struct runner *runner; /* on a device */
	uint64_t state;
	int nr_operations;
	bool alone;
	bool changes_budgets;
	unsigned int nr_steps;
};

static uint32_t below(struct actor *actor, uint32_t bound)
{
	return kvp_random_below(&actor->state, bound);
}

static void require_room_or_refusal(int err)
{
	require_msg(!err || err == -ENOMEM, "%d: %s", err, kvp_error_message());
}

static void rewrite(struct actor *actor, struct role *role)
{
	script_rewrite(role->script, role->player.nr_tokens, kvp_random(&actor->state));
}

static void retire(struct role *role)
{
	if (!role->script)
		return;
	require_faithful(&role->player);
	kvp_seq_free(role->player.seq);
	script_free(role->script);
}

static int create(struct actor *actor, struct kvp_seq **out)
{
	static const char *const quants[] = { "", ",quant=int8", ",quant=int4", ",quant=int2" };
	uint32_t choice = below(actor, NR_LOSSY_POLICIES + 3), budget = 40 + below(actor, 120);
	const char *recall = below(actor, 2) ? "auto" : "off";
	char policy[128];
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = policy);

	/* It has the most in flight there. */
	if (actor->runner && !below(actor, 3))
		snprintf(policy, sizeof(policy), "auto:ratio=%u,recall=%s", 2 + below(actor, 2),
			 recall);
	else if (choice < NR_LOSSY_POLICIES)
		snprintf(policy, sizeof(policy), "%s%s", stage_policy(choice, budget).text,
			 quants[choice < NR_EVICTORS ? below(actor, ARRAY_SIZE(quants)) : 0]);
	else if (choice > NR_LOSSY_POLICIES)
		snprintf(policy, sizeof(policy), "auto:recall=%s", recall);
	else
		options.policy = "exact";
	return kvp_seq_create(stage.model.handle, &options, out);
}

static void restart(struct actor *actor, struct role *role)
{
	struct kvp_seq *seq;
	int err = create(actor, &seq);

	require(!err || role->script);
	require_room_or_refusal(err);
	if (err)
		return;
	retire(role);
	role->script = script_create(stage.model.nr_layers, LENGTH, kvp_random(&actor->state));
	role->player = (struct player){ .seq = seq, .model = &stage.model, .script = role->script };
}

static void become_fork(struct actor *actor, struct role *role, const struct player *parent)
{
	struct role child = { .player = *parent };
	int err = kvp_seq_fork(parent->seq, &child.player.seq);

	require_room_or_refusal(err);
	if (err)
		return;
	child.script = script_copy(parent->script);
	child.player.script = child.script;
	rewrite(actor, &child);
	retire(role);
	*role = child;
}

static void take_step(struct actor *actor, struct role *role)
{
	uint32_t nr_tokens = 1 + below(actor, below(actor, 3) ? 3 : 130), ending = below(actor, 8);
	struct player *player = &role->player;
	int err;

	if (player->nr_tokens + nr_tokens > LENGTH) {
		restart(actor, role);
		return;
	}
	err = player_forward(player, nr_tokens);
	require_room_or_refusal(err);
	if (err)
		return;
	if (ending > 1) {
		player_commit(player);
		actor->nr_steps++;
		return;
	}
	if (ending) {
		player_abort(player);
	} else {
		player_commit_deferred(player);
		require_ok(
			player_truncate(player, player->nr_tokens - below(actor, nr_tokens + 1)));
		require_room_or_refusal(kvp_seq_compress(player->seq));
	}
	rewrite(actor, role);
}

/* Leaves mail and builds in flight for the next operation, or another thread's. */
static void run_ahead(struct actor *actor, struct role *role)
{
	struct player *player = &role->player;
	int err = 0;

	actor->runner->lag = below(actor, 4);
	for (uint32_t nr_left = 1 + below(actor, rig_scaled(stage.rig, 24, 8));
	     !err && nr_left && player->nr_tokens + 4 <= LENGTH; nr_left--) {
		err = runner_forward(actor->runner, player, 1, 1 + below(actor, 4));
		require_room_or_refusal(err);
		if (err)
			player_abort(player);
		else
			player_commit(player);
		actor->nr_steps += !err;
		runner_sample(actor->runner);
	}
}

static void operate(struct actor *actor)
{
	struct role *role = &actor->roles[below(actor, NR_ROLES)];
	uint32_t choice = below(actor, 100), length;
	struct kvp_seq *seq = role->player.seq;

	if (actor->runner && below(actor, 3) == 0)
		run_ahead(actor, role);
	length = role->player.nr_tokens;
	if (choice < 68) {
		take_step(actor, role);
	} else if (choice < 74) {
		become_fork(actor, role, &actor->roles[below(actor, NR_ROLES)].player);
	} else if (choice < 80) {
		int err = player_truncate(&role->player, below(actor, length + 1));

		require_msg(!err || err == -ERANGE, "%d: %s", err, kvp_error_message());
		rewrite(actor, role);
	} else if (choice < 88) {
		require_room_or_refusal(kvp_seq_advise(seq, KVP_ADVICE_WILLNEED + below(actor, 3)));
	} else if (choice < 91) {
		require_ok(kvp_seq_expect_prompt(seq, length + 1 + below(actor, 200)));
	} else if (choice < 93) {
		require_room_or_refusal(kvp_seq_pin(seq));
	} else if (choice < 97) {
		kvp_seq_unpin(seq);
	} else {
		restart(actor, role);
	}
}

static void change_a_budget(struct actor *actor)
{
	uint64_t kib = 300 + below(actor, 700);

	require_room_or_refusal(below(actor, 2) ?
					kvp_pager_set_budget(stage.rig->pager, 2 * kib * KIB) :
					rig_set_budget(stage.rig, kib * KIB));
}

static void *act(void *arg)
{
	struct actor *actor = arg;

	for (int i = 0; i < actor->nr_operations; i++) {
		if (actor->changes_budgets && i % 4 == 0)
			change_a_budget(actor);
		operate(actor);
		if (actor->alone)
			validate_pager(stage.rig->pager);
	}
	for (int i = 0; i < NR_ROLES; i++)
		retire(&actor->roles[i]);
	if (actor->runner)
		runner_close(actor->runner);
	return NULL;
}

/* One role starts as a fork of @prompt, so that every seed meets evicted and quantized pages. */
static void actor_init(struct actor *actor, const struct player *prompt, uint64_t seed,
		       int nr_operations)
{
	*actor = (struct actor){ .state = seed, .nr_operations = nr_operations };
	if (stage.rig->guest_ops)
		actor->runner = runner_open(stage.rig, 0);
	for (int i = 0; i < NR_ROLES; i++)
		restart(actor, &actor->roles[i]);
	become_fork(actor, &actor->roles[0], prompt);
}

/* Returns the prompt. */
static struct player open_stage_on(struct rig *rig, uint32_t window)
{
	struct rig_model model = stage_model(2);
	struct player prompt;

	model.layers[1].window = window;
	stage_open_on(rig, model, LENGTH);
	prompt = stage_player("h2o:budget=100,quant=int8");
	player_step(&prompt, PROMPT);
	return prompt;
}

/* Each backend with a disk, and then without. */
static struct player open_stage(int index, uint64_t ram_bytes)
{
	uint64_t disk_bytes = index < NR_RIG_KINDS ? 0 : RIG_NO_DISK;

	return open_stage_on(rig_open(index % NR_RIG_KINDS, ram_bytes, disk_bytes),
			     index % 2 ? 100 : 0);
}

static void require_nothing_left(void)
{
	struct kvp_stats stats;

	settle_pager(stage.rig->pager);
	stats = rig_stats(stage.rig);
	ck_assert_uint_eq(stats.swap_bytes + stats.host_tier_bytes + stats.pinned_bytes +
				  stats.logical_bytes,
			  0);
	ck_assert_uint_le(stats.resident_peak_bytes, stats.budget_bytes);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	struct player prompt = open_stage(_i, 512 * KIB);
	struct actor actor;

	actor_init(&actor, &prompt, test_seed(200 + _i), 100);
	kvp_seq_free(prompt.seq);
	actor.alone = true;
	act(&actor);
	ck_assert_uint_gt(actor.nr_steps, 15);
	require_nothing_left();
}
END_TEST

static void act_together(struct player prompt, int first_seed, bool changes_budgets)
{
	struct actor actors[NR_THREADS];
	pthread_t threads[NR_THREADS];

	for (int i = 0; i < NR_THREADS; i++) {
		actor_init(&actors[i], &prompt, test_seed(first_seed + i), 30);
		actors[i].changes_budgets = changes_budgets;
	}
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_create(&threads[i], NULL, act, &actors[i]));
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_join(threads[i], NULL));
	require_faithful(&prompt);
	kvp_seq_free(prompt.seq);
}

START_SEEDED_TEST(test_random_operations_from_threads_that_share_pages)
{
	act_together(open_stage(_i, 900 * KIB), 300 + _i * NR_THREADS, false);
	require_nothing_left();
}
END_TEST

/* Another thread may have lowered a budget to the very bytes that are stored. */
static void raise_both_budgets(void)
{
	require_ok(kvp_pager_set_budget(stage.rig->pager, 2 * MIB));
	require_ok(rig_set_budget(stage.rig, MIB));
}

START_SEEDED_TEST(test_random_operations_on_a_host_tier_while_both_budgets_change)
{
	struct rig *rig = rig_open_tiers(RIG_DEFERRED, MIB, 2 * MIB, _i ? 0 : RIG_NO_DISK);
	struct player prompt = open_stage_on(rig, 100);

	stage.make_room = raise_both_budgets;
	act_together(prompt, 400 + _i * NR_THREADS, true);
	require_ok(rig_set_budget(rig, MIB));
	require_nothing_left();
	ck_assert_uint_gt(rig_tier_stats(rig).pages_onloaded, 0);
	ck_assert_uint_le(rig_tier_stats(rig).resident_peak_bytes, 2 * MIB);
}
END_TEST

void add_stress_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_random_operations_keep_every_invariant, 0, 2 * NR_RIG_KINDS);
	test_add_seeded(tcase, test_random_operations_from_threads_that_share_pages, 0,
			2 * NR_RIG_KINDS);
	test_add_seeded(tcase, test_random_operations_on_a_host_tier_while_both_budgets_change, 0,
			2);
	rig_add_cuda(test_random_operations_keep_every_invariant, RIG_DEFERRED, RIG_DEFERRED + 1);
	rig_add_cuda(test_random_operations_from_threads_that_share_pages, 2 * NR_RIG_KINDS - 1,
		     2 * NR_RIG_KINDS);
}
