/* stress.c - seeded random operations on sequences that recall, alone and from several threads. */
#include "pager/pager.h"
#include "tests/faults/actor.h"
#include "tests/recall/cases.h"

#define NR_THREADS 3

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

/* Each kind of rig with a disk, and then a device with a host tier. */
static struct troupe cast(int index, uint64_t ram_bytes)
{
	struct rig_model model = rig_default_model();
	struct troupe troupe = { policies, ARRAY_SIZE(policies), .max_length = 600 };

	model.nr_layers = 2;
	model.page_tokens = index % 2 ? 16 : 32;
	model.layers[1].window = index % 3 == 1 ? 0 : 130;
	scene_open_on(index < NR_RIG_KINDS ? rig_open(index, ram_bytes, 0) :
					     rig_open_tiers(RIG_DEFERRED, ram_bytes, 4 * MIB, 0),
		      model);
	empty_metadata_bytes = metadata_bytes();
	troupe.prompt = shadow_create_lossy(&scene.model, COLD_AUTO ",tolerance=0.15");
	scene_grow(troupe.prompt, 300);
	return troupe;
}

static void play(struct troupe *troupe)
{
	struct kvp_stats stats;

	troupe_play(troupe);
	stats = rig_stats(scene.rig);
	ck_assert_uint_eq(metadata_bytes(), empty_metadata_bytes);
	ck_assert(troupe->tally.nr_recalled && troupe->tally.nr_skipped && stats.pages_refaulted);
	ck_assert_uint_eq(stats.swap_bytes + stats.host_tier_bytes + stats.tokens_evicted, 0);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	struct troupe troupe = cast(_i, MIB);

	troupe.nr_actors = 1;
	troupe.nr_operations = rig_scaled(scene.rig, 150, 40);
	troupe.first_seed = 600 + _i;
	troupe.budget_kib[0] = 700;
	troupe.budget_kib[1] = 1500;
	play(&troupe);
}
END_TEST

START_SEEDED_TEST(test_random_operations_from_threads_that_share_an_archive)
{
	struct troupe troupe = cast(_i, 2 * MIB);

	troupe.nr_actors = NR_THREADS;
	troupe.nr_operations = 30;
	troupe.first_seed = 700 + _i * NR_THREADS;
	play(&troupe);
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
