/* stress.c - seeded random operations on sequences that project, alone and from several threads. */
#include "tests/faults/actor.h"
#include "tests/latent/cases.h"

#define NR_THREADS 3

static const char *const policies[] = {
	"",	 ",recent=0,sinks=0", ",recent=3,sinks=20,quant=int8", ",kquant=int8,vquant=int4",
	"exact",
};

/* The prompt's file is not the one that the actors then race for. */
static struct troupe cast(int index, uint64_t ram_bytes, uint32_t nr_actors, uint32_t nr_operations)
{
	struct rig_model model = fixture_model(2, KVP_F16);
	struct troupe troupe = { policies,
				 ARRAY_SIZE(policies),
				 .max_length = 250,
				 .nr_actors = nr_actors,
				 .nr_operations = nr_operations,
				 .first_seed = 800 + index * NR_THREADS };

	model.page_tokens = index % 2 ? 16 : 32;
	model.layers[1].window = 70;
	fixture_open(index, model, ram_bytes, 0);
	fixture_project(24, 17);
	troupe.prompt = fixture_create(fixture_policy(projections, "").text, 0);
	projections_free(projections);
	fixture_project(24, 17);
	scene_grow(troupe.prompt, 130);
	scene_page_out(troupe.prompt);
	return troupe;
}

static void play(struct troupe *troupe)
{
	struct kvp_stats stats;

	troupe_play(troupe);
	stats = rig_stats(scene.rig);
	ck_assert_uint_eq(rig_committed_bytes(scene.rig) + stats.swap_bytes + stats.tokens_evicted,
			  0);
}

START_SEEDED_TEST(test_random_operations_keep_every_invariant)
{
	struct troupe troupe = cast(_i, MIB, 1, 50);

	troupe.budget_kib[0] = 600;
	troupe.budget_kib[1] = 1200;
	play(&troupe);
}
END_TEST

START_SEEDED_TEST(test_random_operations_from_threads_that_share_latents)
{
	struct troupe troupe = cast(_i, 2 * MIB, NR_THREADS, 30);

	play(&troupe);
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
