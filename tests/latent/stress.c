/* stress.c - seeded random operations on sequences that project, alone and from several threads. */
#include <pthread.h>

#include "pager/seq.h"
#include "tests/latent/cases.h"

#define NR_ROLES 3
#define NR_THREADS 3
#define MAX_LENGTH 250

struct actor {
	struct shadow *roles[NR_ROLES];
	uint64_t state;
	uint32_t nr_operations;
	bool alone;
};

static uint32_t below(struct actor *actor, uint32_t bound)
{
	return kvp_random_below(&actor->state, bound);
}

static bool has_room(int err)
{
	require_msg(!err || err == -ENOMEM, "%d: %s", err, kvp_error_message());
	return !err;
}

static void replace(struct shadow **role, struct shadow *successor)
{
	if (*role) {
		fixture_check(*role);
		shadow_free(*role);
	}
	*role = successor;
}

static void restart(struct actor *actor, struct shadow **role)
{
	static const char *const parameters[] = {
		"",
		",recent=0,sinks=0",
		",recent=3,sinks=20,quant=int8",
		",kquant=int8,vquant=int4",
	};
	const uint32_t choice = below(actor, ARRAY_SIZE(parameters) + 1);
	struct policy_name name = { "exact" };

	if (choice < ARRAY_SIZE(parameters))
		name = fixture_policy(projections, parameters[choice]);
	replace(role, NULL);
	*role = fixture_create(name.text, below(actor, 4) ? 0 : KVP_SEQ_TRIM_WINDOWS);
	has_room(shadow_grow(*role, 1 + below(actor, 100)));
}

static void truncate_to(struct shadow *shadow, uint32_t nr_tokens)
{
	int err = shadow_truncate(shadow, nr_tokens);

	require_msg(!err || (err == -ERANGE && (shadow->seq->flags & KVP_SEQ_TRIM_WINDOWS)),
		    "%d: %s", err, kvp_error_message());
}

static void end_step(struct actor *actor, struct shadow *shadow)
{
	const uint32_t ending = below(actor, 6), start = shadow->nr_tokens;
	const uint32_t nr_tokens = shadow->step_tokens;

	if (!ending) {
		shadow_abort(shadow);
		return;
	}
	require_ok((ending == 1 ? kvp_step_commit_deferred : kvp_step_commit)(shadow->seq));
	shadow_set_length(shadow, start + nr_tokens);
	if (ending <= 2)
		require_ok(shadow_truncate(shadow, start + below(actor, nr_tokens + 1)));
}

static void take_step(struct actor *actor, uint32_t first, uint32_t nr_roles)
{
	const uint32_t nr_tokens = 1 + below(actor, below(actor, 4) ? 2 : 20);
	struct manner manner = { .has_sinks = !below(actor, 4) };

	manner.first_visible = below(actor, 4) ? 0 : below(actor, 100);
	if (!has_room(fixture_forward(actor->roles + first, nr_roles, nr_tokens, &manner)))
		return;
	for (uint32_t i = first; i < first + nr_roles; i++)
		end_step(actor, actor->roles[i]);
}

static void operate(struct actor *actor)
{
	const uint32_t index = below(actor, NR_ROLES), choice = below(actor, 100);
	struct shadow **role = &actor->roles[index], *shadow = *role, *child;

	if (shadow->nr_tokens > MAX_LENGTH || choice < 5) {
		restart(actor, role);
	} else if (choice < 30) {
		take_step(actor, index, 1 + below(actor, NR_ROLES - index));
	} else if (choice < 50) {
		const uint32_t start = shadow->nr_tokens;

		/* Even where windows are trimmed, the latest step can be taken back. */
		if (has_room(shadow_grow(shadow, 1 + below(actor, 70))) && !below(actor, 4))
			require_ok(shadow_truncate(shadow, start + below(actor, 2)));
	} else if (choice < 58) {
		if (has_room(shadow_fork(shadow, &child)))
			replace(&actor->roles[below(actor, NR_ROLES)], child);
	} else if (choice < 70) {
		truncate_to(shadow, below(actor, shadow->nr_tokens + 1));
	} else if (choice < 83) {
		has_room(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED + below(actor, 3)));
	} else if (choice < 86) {
		require_ok(
			kvp_seq_expect_prompt(shadow->seq, shadow->nr_tokens + below(actor, 100)));
	} else if (choice < 90) {
		has_room(kvp_seq_pin(shadow->seq));
	} else if (choice < 95) {
		kvp_seq_unpin(shadow->seq);
	} else if (actor->alone) {
		has_room(rig_set_budget(scene.rig, (600 + below(actor, 600)) * KIB));
	}
}

static void *act(void *arg)
{
	struct actor *actor = arg;

	for (int i = 1; i < NR_ROLES; i++)
		restart(actor, &actor->roles[i]);
	for (uint32_t i = 0; i < actor->nr_operations; i++) {
		operate(actor);
		if (actor->alone)
			validate_pager(scene.rig->pager);
	}
	for (int i = 0; i < NR_ROLES; i++)
		replace(&actor->roles[i], NULL);
	return NULL;
}

/* Each actor starts with a fork of one prompt. Its file is not the one that they then race for. */
static void cast(int index, uint64_t ram_bytes, struct actor *actors, uint32_t nr_actors)
{
	struct rig_model model = fixture_model(2, KVP_F16);
	struct shadow *prompt;

	model.page_tokens = index % 2 ? 16 : 32;
	model.layers[1].window = 70;
	fixture_open(index, model, ram_bytes, 0);
	fixture_project(24, 17);
	prompt = fixture_create(fixture_policy(projections, "").text, 0);
	projections_free(projections);
	fixture_project(24, 17);
	scene_grow(prompt, 130);
	for (uint32_t i = 0; i < nr_actors; i++) {
		actors[i] = (struct actor){ .state = test_seed(800 + index * NR_THREADS + i),
					    .nr_operations = nr_actors == 1 ? 50 : 30,
					    .alone = nr_actors == 1 };
		require_ok(shadow_fork(prompt, &actors[i].roles[0]));
	}
	scene_page_out(prompt);
	shadow_free(prompt);
}

static void require_nothing_left(void)
{
	struct kvp_stats stats = (settle_pager(scene.rig->pager), rig_stats(scene.rig));

	ck_assert_uint_eq(rig_committed_bytes(scene.rig) + stats.swap_bytes + stats.pinned_bytes +
				  stats.logical_bytes + stats.sequences + stats.tokens_evicted,
			  0);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	struct actor actor;

	cast(_i, MIB, &actor, 1);
	act(&actor);
	require_nothing_left();
}
END_TEST

START_SEEDED_TEST(test_random_operations_from_threads_that_share_latents)
{
	struct actor actors[NR_THREADS];
	pthread_t threads[NR_THREADS];

	cast(_i, 2 * MIB, actors, NR_THREADS);
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_create(&threads[i], NULL, act, &actors[i]));
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_join(threads[i], NULL));
	require_nothing_left();
	ck_assert_uint_le(rig_stats(scene.rig).resident_peak_bytes, 2 * MIB);
}
END_TEST

void add_latent_stress_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_random_operations_keep_every_invariant, SETUP_SCALAR,
			SETUP_DEVICE + 1);
}

void add_latent_thread_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_random_operations_from_threads_that_share_latents, SETUP_CPU,
			SETUP_CPU + 1);
	if (HUNTING_RACES)
		test_add_seeded(tcase, test_random_operations_from_threads_that_share_latents,
				SETUP_DEVICE, SETUP_DEVICE + 1);
}
