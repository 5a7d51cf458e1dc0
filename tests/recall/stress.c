/* stress.c - seeded random operations on sequences that recall, alone and from several threads. */
#include <pthread.h>

#include "pager/pager.h"
#include "tests/recall/cases.h"

#define NR_ROLES 3
#define NR_THREADS 3
#define MAX_LENGTH 600

struct actor {
	struct shadow *roles[NR_ROLES];
	uint64_t state;
	uint32_t nr_operations;
	bool alone;
	struct tally tally;
};

static uint64_t empty_metadata_bytes;

/* Less the swap file's map, which never shrinks. */
static uint64_t metadata_bytes(void)
{
	struct kvp_pager *pager = scene.rig->pager;
	uint64_t bytes;

	pthread_mutex_lock(&pager->lock);
	bytes = pager->metadata_bytes - kvp_slots_map_bytes(pager->slots.nr_units);
	pthread_mutex_unlock(&pager->lock);
	return bytes;
}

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
		require_ok(shadow_check_read(*role, 0, 0, (*role)->nr_tokens));
		shadow_free(*role);
	}
	*role = successor;
}

static void restart(struct actor *actor, struct shadow **role)
{
	static const char *const policies[] = {
		"auto:ratio=3,tolerance=0.2,hot=0",
		"auto:ratio=2,tolerance=0.1",
		"auto:ratio=1,tolerance=0.05,quant=none",
		"auto:ratio=4,tolerance=0",
		"auto:tolerance=0.1",
		"quest:budget=64,dense=1",
		"quest:budget=32,dense=0,ratio=2",
		"exact",
	};

	replace(role, NULL);
	*role = shadow_create_with(&scene.model, below(actor, 4) ? 0 : KVP_SEQ_TRIM_WINDOWS,
				   policies[below(actor, ARRAY_SIZE(policies))]);
	has_room(shadow_grow(*role, 100 + below(actor, 200)));
}

static void truncate_to(struct shadow *shadow, uint32_t nr_tokens)
{
	int err = shadow_truncate(shadow, nr_tokens);

	require_msg(!err || (err == -ERANGE && strstr(kvp_error_message(), "trimmed")), "%d: %s",
		    err, kvp_error_message());
}

static void end_step(struct actor *actor, struct shadow *shadow)
{
	uint32_t ending = below(actor, 8), start = shadow->nr_tokens,
		 nr_tokens = shadow->step_tokens;

	if (ending > 1) {
		require_ok(shadow_commit(shadow));
	} else if (ending) {
		shadow_abort(shadow);
	} else {
		require_ok(kvp_step_commit_deferred(shadow->seq));
		shadow_set_length(shadow, start + nr_tokens);
		require_ok(shadow_truncate(shadow, start + below(actor, nr_tokens + 1)));
		if (below(actor, 2))
			has_room(kvp_seq_compress(shadow->seq));
	}
}

static void take_step(struct actor *actor, uint32_t first, uint32_t nr_roles)
{
	struct manner manner = { .sharpness = 3, .tally = actor->tally };
	uint32_t nr_tokens = 1 + below(actor, below(actor, 4) ? 2 : 40);

	manner.softcap = below(actor, 4) ? 0 : 15;
	manner.has_sinks = !below(actor, 4);
	manner.first_visible = below(actor, 4) ? 0 : below(actor, 200);
	if (!has_room(listing_forward(actor->roles + first, nr_roles, nr_tokens, &manner)))
		return;
	for (uint32_t i = first; i < first + nr_roles; i++)
		end_step(actor, actor->roles[i]);
	actor->tally = manner.tally;
}

static void operate(struct actor *actor)
{
	uint32_t index = below(actor, NR_ROLES), choice = below(actor, 100);
	struct shadow **role = &actor->roles[index], *shadow = *role, *child;

	if (shadow->nr_tokens > MAX_LENGTH || choice < 6) {
		restart(actor, role);
	} else if (choice < 46) {
		take_step(actor, index, 1 + below(actor, NR_ROLES - index));
	} else if (choice < 58) {
		has_room(shadow_grow(shadow, 1 + below(actor, 150)));
	} else if (choice < 66) {
		if (has_room(shadow_fork(shadow, &child)))
			replace(&actor->roles[below(actor, NR_ROLES)], child);
	} else if (choice < 75) {
		truncate_to(shadow, below(actor, shadow->nr_tokens + 1));
	} else if (choice < 80) {
		if (shadow->nr_tokens)
			has_room(listing_attend(role, 1, 0, 1, &(struct manner){ .sharpness = 3 }));
	} else if (choice < 88) {
		has_room(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED + below(actor, 3)));
	} else if (choice < 91) {
		require_ok(
			kvp_seq_expect_prompt(shadow->seq, shadow->nr_tokens + below(actor, 200)));
	} else if (choice < 93) {
		has_room(kvp_seq_pin(shadow->seq));
	} else if (choice < 96) {
		kvp_seq_unpin(shadow->seq);
	} else if (actor->alone) {
		has_room(rig_set_budget(scene.rig, (700 + below(actor, 800)) * KIB));
	}
}

static void *act(void *arg)
{
	struct actor *actor = arg;

	for (uint32_t i = 0; i < actor->nr_operations; i++) {
		operate(actor);
		if (actor->alone)
			validate_pager(scene.rig->pager);
	}
	for (int i = 0; i < NR_ROLES; i++)
		replace(&actor->roles[i], NULL);
	return NULL;
}

/* One role starts as a fork of @prompt, so that all share its archive and its summaries. */
static void actor_init(struct actor *actor, struct shadow *prompt, uint64_t seed,
		       uint32_t nr_operations)
{
	*actor = (struct actor){ .state = seed, .nr_operations = nr_operations };
	require_ok(shadow_fork(prompt, &actor->roles[0]));
	for (int i = 1; i < NR_ROLES; i++)
		restart(actor, &actor->roles[i]);
}

/* Each kind of rig with a disk, and then a device with a host tier. Returns the prompt. */
static struct shadow *open_scene(int index, uint64_t ram_bytes)
{
	struct rig_model model = rig_default_model();
	struct shadow *prompt;

	model.nr_layers = 2;
	model.page_tokens = index % 2 ? 16 : 32;
	model.layers[1].window = index % 3 == 1 ? 0 : 130;
	scene_open_on(index < NR_RIG_KINDS ? rig_open(index, ram_bytes, 0) :
					     rig_open_tiers(RIG_DEFERRED, ram_bytes, 4 * MIB, 0),
		      model);
	empty_metadata_bytes = metadata_bytes();
	prompt = shadow_create_lossy(&scene.model, COLD_AUTO ",tolerance=0.15");
	scene_grow(prompt, 300);
	return prompt;
}

static void require_nothing_left(struct tally tally)
{
	struct kvp_stats stats;

	settle_pager(scene.rig->pager);
	stats = rig_stats(scene.rig);
	ck_assert_uint_eq(metadata_bytes(), empty_metadata_bytes);
	ck_assert(tally.nr_recalled && tally.nr_skipped && stats.pages_refaulted);
	ck_assert_uint_eq(stats.swap_bytes + stats.host_tier_bytes + stats.pinned_bytes +
				  stats.logical_bytes + stats.sequences + stats.tokens_evicted,
			  0);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	struct shadow *prompt = open_scene(_i, MIB);
	struct actor actor;

	actor_init(&actor, prompt, test_seed(600 + _i), rig_scaled(scene.rig, 150, 40));
	actor.alone = true;
	act(&actor);
	replace(&prompt, NULL);
	require_nothing_left(actor.tally);
}
END_TEST

START_SEEDED_TEST(test_random_operations_from_threads_that_share_an_archive)
{
	struct shadow *prompt = open_scene(_i, 2 * MIB);
	struct actor actors[NR_THREADS];
	pthread_t threads[NR_THREADS];
	struct tally tally = { 0 };

	for (int i = 0; i < NR_THREADS; i++)
		actor_init(&actors[i], prompt, test_seed(700 + _i * NR_THREADS + i), 30);
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_create(&threads[i], NULL, act, &actors[i]));
	for (int i = 0; i < NR_THREADS; i++) {
		require(!pthread_join(threads[i], NULL));
		tally.nr_recalled += actors[i].tally.nr_recalled;
		tally.nr_skipped += actors[i].tally.nr_skipped;
	}
	replace(&prompt, NULL);
	require_nothing_left(tally);
	ck_assert_uint_le(rig_stats(scene.rig).resident_peak_bytes, 2 * MIB);
}
END_TEST

void add_recall_stress_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_random_operations_keep_every_invariant, 0, NR_RIG_KINDS + 1);
	rig_add_cuda(test_random_operations_keep_every_invariant, NR_RIG_KINDS, NR_RIG_KINDS + 1);
}

void add_recall_thread_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_random_operations_from_threads_that_share_an_archive, 0,
			NR_RIG_KINDS + 1);
}
