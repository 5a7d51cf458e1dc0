/* mixed.c - every kind of operation, on every kind of sequence, and values, all in one pager. */
#include "tests/faults/actor.h"
#include "tests/faults/cases.h"
#include "tests/prefix/cases.h"

static const char *const policies[] = {
	"exact",
	"exact",
	"exact",
	"exact",
	"keep:quant=int8",
	"kivi:residual=32",
	"h2o:budget=60,quant=int4",
	"snapkv:budget=50,window=8,stride=8",
	"streaming:budget=40,positions=original",
	"auto:ratio=3,recall=off",
	"auto:recall=off",
	"auto:ratio=3,tolerance=0.2,hot=0",
	"auto:tolerance=0.1",
	"quest:budget=64,dense=0",
	"",
	",recent=0,sinks=0",
	",recent=3,sinks=20,quant=int8",
};

/* An index is a kind of rig with a disk or, after those, a device with a host tier too. */
static void play(int index, uint32_t nr_actors, uint32_t nr_operations)
{
	const uint32_t most_kib = 1200 + 200 * nr_actors;
	struct rig_model model = fixture_model(2, KVP_F16);
	struct troupe troupe = { policies,
				 ARRAY_SIZE(policies),
				 .max_length = 500,
				 .nr_actors = nr_actors,
				 .nr_operations = nr_operations,
				 .first_seed = 900 + 20 * (int)nr_actors + 4 * index,
				 .budget_kib = { most_kib / 2, most_kib } };
	struct kvp_stats stats;

	model.page_tokens = index % 2 ? 16 : 32;
	model.layers[1].window = test_seed(index) % 2 ? 130 : 0;
	prefix_use_folder();
	scene_open_on(rig_open_tiers(kvp_min(index, (int)RIG_DEFERRED), most_kib * KIB,
				     index < NR_RIG_KINDS ? 0 : 3 * MIB, 24 * MIB),
		      model);
	fixture_project(24, 17);
	troupe.space = prefix_space(scene.rig, "weights");
	troupe.prompt = shadow_of_length(&scene.model, 100);
	troupe_play(&troupe);
	stats = rig_stats(scene.rig);
	ck_assert_uint_le(stats.resident_peak_bytes, most_kib * KIB);
	ck_assert_uint_gt(troupe.nr_steps, nr_actors * nr_operations / 20);
	ck_assert_uint_gt(troupe.nr_value_hits, 0);
	ck_assert_uint_gt(stats.tokens_reused, 0);
	ck_assert_uint_gt(stats.pages_faulted + stats.pages_onloaded, 0);
	ck_assert_uint_gt(stats.pages_quantized, 0);
}

START_SEEDED_TEST(test_any_mix_of_operations_keeps_every_invariant)
{
	play(_i, 1, 300);
}
END_TEST

START_SEEDED_TEST(test_any_mix_of_operations_from_threads_gives_right_results)
{
	play(_i, 3, 100);
}
END_TEST

void add_mixed_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_any_mix_of_operations_keeps_every_invariant, 0,
			NR_RIG_KINDS + 1);
}

void add_mixed_thread_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_any_mix_of_operations_from_threads_gives_right_results, 0,
			NR_RIG_KINDS + 1);
}
