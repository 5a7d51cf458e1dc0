/* pauses.c - what others find when a step, a fork or a free lets go of the pager's lock. */
#include "tests/pager/pauses.h"

#include <sched.h>

#include "pager/pace.h"
#include "pager/reclaim.h"
#include "pager/transfer.h"
#include "tests/support/inject.h"
#include "tests/support/shadow.h"

/* Of the default model, which has eight streams. */
#define STINT_TOKENS(page_tokens) (KVP_STINT_PAGES / 8 * (page_tokens))

struct scene {
	struct rig *rig;
	void (*act)(struct scene *scene);
	uint32_t nr_pauses;

	/* For a step that another thread begins. */
	struct shadow *newcomer;
	pthread_t thread;
	_Atomic bool has_begun;
};

static void act_in_pause(void *arg)
{
	struct scene *scene = arg;

	scene->nr_pauses++;
	scene->act(scene);
}

/* As if someone always waited for the lock, so that every stint ends in a pause. */
static void watch_pauses(struct scene *scene, void (*act)(struct scene *scene))
{
	scene->act = act;
	scene->rig->pager->nr_entering++;
	inject_into_naps(act_in_pause, scene);
}

static void stop_watching(struct scene *scene)
{
	inject_into_naps(NULL, NULL);
	scene->rig->pager->nr_entering--;
	require(scene->nr_pauses);
}

static bool sweep(struct rig *rig, enum kvp_reclaim_level deepest)
{
	bool found;

	require_ok(kvp_pager_enter(rig->pager));
	found = kvp_reclaim(rig->pager, GIB, deepest);
	kvp_pager_leave(rig->pager);
	return found;
}

static struct rig_model narrow_model(struct rig *rig, uint32_t window)
{
	struct rig_model model = rig_default_model();

	model.page_tokens = 16;
	for (uint32_t i = 0; i < model.nr_layers; i++) {
		model.layers[i].key_dim = model.layers[i].value_dim = 8;
		model.layers[i].window = window;
	}
	rig_add_model(rig, &model);
	return model;
}

START_TEST(test_a_page_that_fills_during_a_step_can_be_reclaimed_at_once)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, rig->model.page_tokens - 1);

	require_ok(shadow_begin(shadow, 1));
	for (uint32_t layer = 0; layer < rig->model.nr_layers; layer++) {
		require(!sweep(rig, KVP_RECLAIM_BULK));
		require_ok(shadow_append(shadow, layer, 1));
		require(sweep(rig, KVP_RECLAIM_BULK));
	}
	require_ok(shadow_commit(shadow));
	require_ok(shadow_check_read(shadow, 0, 0, shadow->nr_tokens));
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

static void sweep_behind_windows(struct scene *scene)
{
	sweep(scene->rig, KVP_RECLAIM_BEHIND);
}

/* The only pause comes after the last table. */
START_TEST(test_a_fork_that_was_swept_half_made_gives_up_what_is_behind_its_windows)
{
	struct scene scene = { .rig = rig_open(RIG_CPU, 32 * MIB, 0) };
	const struct rig_model model = narrow_model(scene.rig, 64);
	struct shadow *parent = shadow_of_length(&model, STINT_TOKENS(16)), *child;

	watch_pauses(&scene, sweep_behind_windows);
	require_ok(shadow_fork(parent, &child));
	stop_watching(&scene);
	sweep_behind_windows(&scene);
	ck_assert_uint_eq(shadow_stats(child).resident_bytes,
			  shadow_stats(child).page_bytes / (child->nr_tokens / 64));
	require_ok(shadow_check_read(child, 0, 0, child->nr_tokens));
	shadow_free(child);
	shadow_free(parent);
	rig_close(scene.rig);
}
END_TEST

static void require_writeback(struct scene *scene)
{
	struct kvp_pager *pager = scene->rig->pager;
	bool is_stuck;

	pthread_mutex_lock(&pager->lock);
	is_stuck = kvp_writeback_stuck(pager);
	pthread_mutex_unlock(&pager->lock);
	require(!is_stuck);
}

/* A thread that needs room would take such laundry for a full disk. */
START_TEST(test_what_a_free_leaves_to_be_written_is_under_way_in_its_pauses)
{
	struct scene scene = { .rig = rig_open(RIG_CPU, 32 * MIB, 0) };
	const struct rig_model model = narrow_model(scene.rig, 0);
	struct shadow *parent = shadow_of_length(&model, STINT_TOKENS(16) + 16), *child;

	require_ok(shadow_fork(parent, &child));
	require_ok(kvp_seq_advise(parent->seq, KVP_ADVICE_PAGEOUT));
	ck_assert_uint_eq(rig_stats(scene.rig).pages_spilled, 0);
	watch_pauses(&scene, require_writeback);
	shadow_free(child);
	stop_watching(&scene);
	settle_pager(scene.rig->pager);
	ck_assert_uint_ge(rig_stats(scene.rig).pages_spilled, KVP_STINT_PAGES);
	require_ok(shadow_check_read(parent, 0, 0, parent->nr_tokens));
	shadow_free(parent);
	rig_close(scene.rig);
}
END_TEST

static void *begin_long_step(void *arg)
{
	struct scene *scene = arg;

	require_ok(shadow_begin(scene->newcomer, 2 * STINT_TOKENS(32)));
	scene->has_begun = true;
	return NULL;
}

/* Returns once the step has weighed the pressure: it then has begun, or has let go of the lock. */
static void let_newcomer_begin(struct scene *scene)
{
	struct kvp_pager *pager = scene->rig->pager;
	bool is_in_call = false;

	if (scene->nr_pauses > 1)
		return;
	require(!pthread_create(&scene->thread, NULL, begin_long_step, scene));
	while (!is_in_call && !scene->has_begun) {
		sched_yield();
		pthread_mutex_lock(&pager->lock);
		is_in_call = scene->newcomer->seq->busy;
		pthread_mutex_unlock(&pager->lock);
	}
}

/* The step does not fit beside the half of the other sequence that is left in the first pause. */
START_TEST(test_a_step_waits_for_the_room_of_a_free_and_compresses_nothing)
{
	struct scene scene = { .rig = rig_open(RIG_CPU, 30 * MIB, RIG_NO_DISK) };
	struct shadow *leaving = shadow_of_length(&scene.rig->model, 2 * STINT_TOKENS(32));
	uint64_t page_bytes;

	scene.newcomer = shadow_create_lossy(&scene.rig->model, "auto");
	require_ok(shadow_grow(scene.newcomer, 2048));
	page_bytes = shadow_stats(scene.newcomer).page_bytes;
	ck_assert_uint_eq(page_bytes, 2048 * RIG_TOKEN_BYTES);
	watch_pauses(&scene, let_newcomer_begin);
	shadow_free(leaving);
	stop_watching(&scene);
	pthread_join(scene.thread, NULL);
	shadow_abort(scene.newcomer);
	ck_assert_uint_eq(shadow_stats(scene.newcomer).page_bytes, page_bytes);
	require_ok(shadow_check_read(scene.newcomer, 0, 0, 2048));
	shadow_free(scene.newcomer);
	rig_close(scene.rig);
}
END_TEST

void kvp_add_pause_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "pauses");

	tcase_add_test(tcase, test_a_page_that_fills_during_a_step_can_be_reclaimed_at_once);
	tcase_add_test(tcase,
		       test_a_fork_that_was_swept_half_made_gives_up_what_is_behind_its_windows);
	tcase_add_test(tcase, test_what_a_free_leaves_to_be_written_is_under_way_in_its_pauses);
	tcase_add_test(tcase, test_a_step_waits_for_the_room_of_a_free_and_compresses_nothing);
}
