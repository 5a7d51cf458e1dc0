/* stress.c - seeded random operations against shadows, alone and from several threads. */
#include "pager/host_tier.h"
#include "tests/support/probe.h"

#define NR_SHADOWS 4
#define NR_THREADS 4
#define MAX_TOKENS 700

struct actor {
	struct rig *rig;
	struct shadow *shadows[NR_SHADOWS];
	uint64_t state;
	int nr_operations;
	bool alone;
	bool may_fragment; /* two page sizes share a swap file that cannot grow */
	bool has_host_tier;
	unsigned int nr_steps;
};

static uint32_t below(struct actor *actor, uint32_t bound)
{
	return kvp_random_below(&actor->state, bound);
}

/* Room may be refused when it is asked for. */
static bool granted(int err)
{
	require_msg(!err || err == -ENOMEM || err == -ENOSPC, "%d: %s", err, kvp_error_message());
	return !err;
}

/* Later it may not, with the one exception that B2 makes. */
static bool append(const struct actor *actor, struct shadow *shadow, uint32_t layer,
		   uint32_t nr_tokens)
{
	int err = shadow_append(shadow, layer, nr_tokens);

	require_msg(!err || (err == -ENOSPC && actor->may_fragment), "%d: %s", err,
		    kvp_error_message());
	return !err;
}

static void take_step(struct actor *actor, struct shadow *shadow)
{
	const struct rig_model *model = shadow->model;
	uint32_t nr_tokens = below(actor, 3) ? 1 + below(actor, 3) : 1 + below(actor, 200);
	uint32_t nr_layers = below(actor, 6) ? model->nr_layers : below(actor, model->nr_layers);

	if (shadow->nr_tokens + nr_tokens > MAX_TOKENS || !granted(shadow_begin(shadow, nr_tokens)))
		return;
	for (uint32_t layer = 0; layer < nr_layers; layer++) {
		uint32_t first_part = below(actor, nr_tokens);

		if (!model->layers[layer].shares_back &&
		    (!append(actor, shadow, layer, first_part) ||
		     !append(actor, shadow, layer, nr_tokens - first_part))) {
			shadow_abort(shadow);
			return;
		}
		require_ok(probe_layer(&shadow, 1, layer, kvp_min(nr_tokens, 2)));
		if (actor->alone)
			validate_pager(actor->rig->pager);
	}
	if (nr_layers < model->nr_layers)
		shadow_abort(shadow);
	else
		require_ok(shadow_commit(shadow));
	actor->nr_steps++;
}

static void map_briefly(struct actor *actor, struct shadow *shadow)
{
	const struct kvp_mapping *mapping;

	if (granted(kvp_seq_map(shadow->seq, below(actor, shadow->model->nr_layers), &mapping)))
		kvp_seq_unmap(shadow->seq, mapping);
}

static void operate(struct actor *actor)
{
	struct shadow **slot = &actor->shadows[below(actor, NR_SHADOWS)], *shadow = *slot, *child;
	struct shadow *other = actor->shadows[below(actor, NR_SHADOWS)];
	uint32_t choice = below(actor, 100), first = below(actor, shadow->nr_tokens + 1);

	shadow->uses_host_tensors = choice % 4 == 0;
	if (choice < 50) {
		take_step(actor, shadow);
	} else if (choice < 60) {
		if (other->model == shadow->model && granted(shadow_fork(other, &child))) {
			shadow_free(shadow);
			*slot = child;
		}
	} else if (choice < 68) {
		require_ok(shadow_truncate(shadow, first));
	} else if (choice < 78) {
		granted(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED + below(actor, 3)));
	} else if (choice < 86) {
		require_ok(shadow_check_read(shadow, below(actor, shadow->model->nr_layers), first,
					     below(actor, shadow->nr_tokens - first + 1)));
	} else if (choice < 89) {
		granted(kvp_seq_pin(shadow->seq));
	} else if (choice < 94) {
		kvp_seq_unpin(shadow->seq);
	} else if (choice < 97 && actor->alone) {
		map_briefly(actor, shadow);
	} else if (actor->has_host_tier && below(actor, 2)) {
		granted(kvp_pager_set_budget(actor->rig->pager, (200 + below(actor, 1000)) * KIB));
	} else {
		granted(rig_set_budget(actor->rig, (400 + below(actor, 1200)) * KIB));
	}
}

static void *act(void *arg)
{
	struct actor *actor = arg;

	for (int i = 0; i < actor->nr_operations; i++) {
		operate(actor);
		if (actor->alone)
			validate_pager(actor->rig->pager);
	}
	for (int i = 0; i < NR_SHADOWS; i++) {
		probe_all(actor->shadows[i]);
		shadow_free(actor->shadows[i]);
	}
	return NULL;
}

/* A window and a shared stream, and perhaps two more page sizes. */
static struct rig_model second_model(struct rig *rig, bool other_sizes)
{
	struct rig_model model = rig_default_model();

	if (other_sizes) {
		model.page_tokens = 16;
		model.layers[0].key_dim = model.layers[2].key_dim = 8;
	}
	model.nr_layers = 3;
	model.layers[1].window = 70;
	model.layers[2].shares_back = 2;
	rig_add_model(rig, &model);
	return model;
}

static void actor_init(struct actor *actor, struct rig *rig, const struct rig_model *second,
		       uint64_t seed, int nr_operations)
{
	*actor = (struct actor){ .rig = rig,
				 .state = seed,
				 .nr_operations = nr_operations,
				 .has_host_tier =
					 rig->pager->host && rig->pager->host->stores_pages };
	for (int i = 0; i < NR_SHADOWS; i++)
		actor->shadows[i] = shadow_create(i % 2 ? second : &rig->model, 0);
}

static void require_nothing_left(struct rig *rig)
{
	settle_pager(rig->pager);
	ck_assert_uint_eq(rig_stats(rig).swap_bytes + rig_stats(rig).host_tier_bytes +
				  rig_stats(rig).pinned_bytes,
			  0);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 1600 * KIB);
	rig_close(rig);
}

static const struct setup {
	uint64_t disk_bytes;
	bool mixed_sizes;
} setups[] = { { 0, true }, { RIG_NO_DISK, true }, { 512 * KIB, false }, { 512 * KIB, true } };

static void act_alone(struct rig *rig, const struct setup *setup, uint64_t seed)
{
	struct rig_model second = second_model(rig, setup->mixed_sizes);
	struct actor actor;

	actor_init(&actor, rig, &second, seed, rig_scaled(rig, 400, 100));
	actor.alone = true;
	actor.may_fragment = setup->mixed_sizes && setup->disk_bytes == 512 * KIB;
	act(&actor);
	ck_assert_uint_gt(actor.nr_steps, actor.nr_operations * 3 / 40);
	require_nothing_left(rig);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	const struct setup *setup = &setups[_i / NR_RIG_KINDS];

	act_alone(rig_open(_i % NR_RIG_KINDS, 512 * KIB, setup->disk_bytes), setup, test_seed(_i));
}
END_TEST

START_SEEDED_TEST(test_random_operations_on_three_tiers_keep_every_invariant)
{
	act_alone(rig_open_tiers(RIG_DEFERRED, 400 * KIB, 400 * KIB, setups[_i].disk_bytes),
		  &setups[_i], test_seed(50 + _i));
}
END_TEST

static void act_together(struct rig *rig, int first_seed)
{
	struct rig_model second = second_model(rig, true);
	struct shadow *prompt = shadow_of_length(&rig->model, 333);
	struct actor actors[NR_THREADS];
	pthread_t threads[NR_THREADS];

	for (int i = 0; i < NR_THREADS; i++) {
		actor_init(&actors[i], rig, &second, test_seed(first_seed + i),
			   rig_scaled(rig, 150, 25));
		shadow_free(actors[i].shadows[0]);
		require_ok(shadow_fork(prompt, &actors[i].shadows[0]));
	}
	for (int i = 0; i < NR_THREADS; i++)
		require(!pthread_create(&threads[i], NULL, act, &actors[i]));
	probe_all(prompt);
	for (int i = 0; i < NR_THREADS; i++)
		pthread_join(threads[i], NULL);
	probe_all(prompt);
	shadow_free(prompt);
	require_nothing_left(rig);
}

START_SEEDED_TEST(test_random_operations_from_threads_that_share_pages)
{
	act_together(rig_open(_i, 512 * KIB, 0), 100 + _i * NR_THREADS);
}
END_TEST

START_SEEDED_TEST(test_random_operations_from_threads_on_three_tiers)
{
	act_together(rig_open_tiers(_i, 512 * KIB, 640 * KIB, 0), 200 + _i * NR_THREADS);
}
END_TEST

/* Forks of one prompt, all at once: each batch copies shared pages and reads 4 times RAM. */
static void *decode_batch(void *prompt)
{
	struct shadow *batch[2];

	for (int i = 0; i < 2; i++)
		require_ok(shadow_fork(prompt, &batch[i]));
	for (int step = 0; step < 3; step++)
		require_ok(probe_step(batch, 2, step ? 1 : 3));
	for (int i = 0; i < 2; i++)
		shadow_free(batch[i]);
	return NULL;
}

START_TEST(test_concurrent_batches_that_need_more_than_all_frames_finish)
{
	struct rig *rig = rig_open(_i, 320 * KIB, 0);
	struct shadow *prompt = shadow_of_length(&rig->model, 650);
	pthread_t threads[8];
	size_t nr_threads = rig_scaled(rig, ARRAY_SIZE(threads), 2);

	for (size_t i = 0; i < nr_threads; i++)
		require(!pthread_create(&threads[i], NULL, decode_batch, prompt));
	for (size_t i = 0; i < nr_threads; i++)
		pthread_join(threads[i], NULL);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 320 * KIB);
	shadow_free(prompt);
	require_nothing_left(rig);
}
END_TEST

static void *attend_repeatedly(void *pair)
{
	for (uint32_t i = 0; i < 20; i++)
		require_ok(probe_layer(pair, 2, i % 4, 1));
	return NULL;
}

START_TEST(test_batches_that_overlap_in_opposite_orders_take_turns)
{
	struct rig *rig = rig_open(_i, 320 * KIB, 0);
	struct shadow *shadows[3] = { shadow_of_length(&rig->model, 300),
				      shadow_of_length(&rig->model, 300) };
	pthread_t thread;

	shadows[2] = shadows[0];
	/* A sequence has one stream at a time, and each thread has its own. */
	shadows[0]->uses_host_tensors = shadows[1]->uses_host_tensors = true;
	require(!pthread_create(&thread, NULL, attend_repeatedly, shadows));
	attend_repeatedly(shadows + 1);
	pthread_join(thread, NULL);
	shadow_free(shadows[0]);
	shadow_free(shadows[1]);
	require_nothing_left(rig);
}
END_TEST

struct shrinker {
	struct kvp_pager *pager;
	pthread_t thread;
	bool started;
};

static void *shrink(void *pager)
{
	require_ok(kvp_pager_set_budget(pager, 512 * KIB));
	return NULL;
}

/* An executor that lets the budget drop in the middle of the first wave. */
static void run_while_shrinking(void *context, void (*work)(void *), void *arg, uint32_t nr_threads)
{
	struct shrinker *shrinker = context;
	struct kvp_stats stats = KVP_INIT(kvp_stats);

	(void)nr_threads;
	if (!shrinker->started)
		require(!pthread_create(&shrinker->thread, NULL, shrink, shrinker->pager));
	shrinker->started = true;
	do {
		require_ok(kvp_pager_stats(shrinker->pager, &stats));
	} while (stats.budget_bytes != 512 * KIB);
	work(arg);
}

START_TEST(test_the_budget_drops_below_the_scratch_of_a_running_prefill)
{
	struct rig *rig = rig_open(_i, 256 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 10000);
	struct shrinker shrinker = { .pager = rig->pager };
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .executor = run_while_shrinking,
					       .executor_context = &shrinker);
	struct kvp_attend_item item = probe_item(shadow, 0, 8, true);

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_attend(&call, &item, 1));
	require(shrinker.started && !pthread_join(shrinker.thread, NULL));
	ck_assert_uint_le(rig_stats(rig).resident_bytes, 512 * KIB);
	probe_check(shadow, &call, &item);
	probe_free(&item);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

/* As rig_add_loop(). */
static void add_seeded(TCase *tcase, const TTest *test, int nr_variants)
{
	test_add_seeded(tcase, test, 0, nr_variants * NR_RIG_KINDS);
	for (int index = RIG_DEFERRED; index < nr_variants * NR_RIG_KINDS; index += NR_RIG_KINDS)
		rig_add_cuda(test, index, index + 1);
}

Suite *kvp_stress_suite(void)
{
	Suite *suite = suite_create("stress");
	TCase *tcase = rig_case(suite, "stress", NULL);

	add_seeded(tcase, test_random_operations_keep_every_invariant, ARRAY_SIZE(setups));
	add_seeded(tcase, test_random_operations_from_threads_that_share_pages, 1);
	rig_add_test(tcase, test_concurrent_batches_that_need_more_than_all_frames_finish);
	rig_add_test(tcase, test_batches_that_overlap_in_opposite_orders_take_turns);
	test_add_seeded(tcase, test_random_operations_on_three_tiers_keep_every_invariant, 0,
			ARRAY_SIZE(setups));
	rig_add_cuda(test_random_operations_on_three_tiers_keep_every_invariant, 0,
		     ARRAY_SIZE(setups));
	test_add_seeded(tcase, test_random_operations_from_threads_on_three_tiers, RIG_DEFERRED,
			RIG_DEFERRED + 1);
	rig_add_cuda(test_random_operations_from_threads_on_three_tiers, RIG_DEFERRED,
		     RIG_DEFERRED + 1);
	/* A device has no use for an executor. */
	tcase_add_loop_test(tcase, test_the_budget_drops_below_the_scratch_of_a_running_prefill, 0,
			    RIG_DEFERRED);
	return suite;
}
