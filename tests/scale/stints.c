/* stints.c - work on a long sequence gives up the pager's lock, and others may use that. */
#include "pager/pace.h"
#include "tests/scale/cases.h"
#include "tests/support/probe.h"
#include "tools/bench/chores.h"

/* In each of two tables. */
#define NR_PAGES (2 * KVP_STINT_PAGES)
#define NR_TOKENS (NR_PAGES * KVP_CHORE_PAGE_TOKENS)

static uint64_t take_stints(struct kvp_pager *pager)
{
	uint64_t nr_stints;

	pthread_mutex_lock(&pager->lock);
	nr_stints = pager->nr_stints;
	pager->nr_stints = 0;
	pthread_mutex_unlock(&pager->lock);
	return nr_stints;
}

START_TEST(test_fork_truncate_and_free_work_in_stints)
{
	const struct kvp_chore chore = { .policy = _i ? "quest:budget=256,dense=0" : NULL,
					 .has_disk = _i };
	struct kvp_chore_site site;
	struct kvp_seq *child;

	require_ok(kvp_chore_open(&site, &chore, NR_TOKENS,
				  (struct kvp_config){ .disk_dir = test_dir() }));
	require_ok(kvp_chore_add_seq(&site, NR_TOKENS));
	take_stints(site.pager);
	require_ok(kvp_seq_fork(site.seqs[0], &child));
	ck_assert_uint_ge(take_stints(site.pager), 2);
	kvp_seq_free(child);
	ck_assert_uint_ge(take_stints(site.pager), 3);
	require_ok(kvp_seq_truncate(site.seqs[0], 100));
	if (!chore.policy)
		ck_assert_uint_ge(take_stints(site.pager), 3);
	validate_pager(site.pager);
	kvp_chore_close(&site);
}
END_TEST

struct neighbour {
	struct shadow *shadow;
	_Atomic bool must_end;
};

static void *decode_beside(void *arg)
{
	struct neighbour *neighbour = arg;

	while (!neighbour->must_end) {
		require_ok(probe_step(&neighbour->shadow, 1, 1));
		if (neighbour->shadow->nr_tokens == 300)
			require_ok(shadow_truncate(neighbour->shadow, 200));
	}
	return NULL;
}

/* The neighbour's faults reclaim from the parent and from the half-made child. */
START_TEST(test_others_run_between_stints)
{
	struct rig *rig = rig_open(RIG_CPU, 2 * MIB, 0);
	struct rig_model model = rig_default_model();
	struct neighbour neighbour = { .shadow = shadow_of_length(&rig->model, 200) };
	struct shadow *parent, *child;
	pthread_t thread;

	model.page_tokens = 16;
	for (uint32_t i = 0; i < model.nr_layers; i++)
		model.layers[i].key_dim = model.layers[i].value_dim = 8;
	rig_add_model(rig, &model);
	parent = shadow_of_length(&model, 2 * KVP_STINT_PAGES / 8 * 16 + 100);
	/* As if someone always waited, so that every stint ends in a pause. */
	rig->pager->nr_entering++;
	require(!pthread_create(&thread, NULL, decode_beside, &neighbour));
	for (int i = 0; i < 8; i++) {
		require_ok(shadow_fork(parent, &child));
		require_ok(shadow_check_read(child, i % model.nr_layers, 4000, 64));
		if (i % 2)
			require_ok(shadow_truncate(child, 50));
		require_ok(shadow_grow(child, 1));
		shadow_free(child);
	}
	neighbour.must_end = true;
	pthread_join(thread, NULL);
	rig->pager->nr_entering--;
	ck_assert_uint_ge(take_stints(rig->pager), 8 * 4);
	require_ok(shadow_check_read(parent, 0, 0, parent->nr_tokens));
	probe_all(neighbour.shadow);
	shadow_free(parent);
	shadow_free(neighbour.shadow);
	rig_close(rig);
}
END_TEST

void kvp_add_stint_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "stints");

	tcase_add_test(tcase, test_others_run_between_stints);
	if (HUNTING_RACES)
		kvp_skip_tests(2, "counts of stints, which give TSan no race to find");
	else
		tcase_add_loop_test(tcase, test_fork_truncate_and_free_work_in_stints, 0, 2);
}
