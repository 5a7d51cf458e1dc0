/* mixed.c - every kind of operation, on every kind of sequence, and values, all in one pager. */
#include "tests/faults/actor.h"
#include "tests/faults/cases.h"
#include "tests/prefix/cases.h"

#define SMALL_DISK_BYTES (160 * KIB)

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

static const struct setting {
	uint64_t disk_bytes;
	uint64_t host_bytes;
	enum rig_kind kind;
	enum fault fault;
} settings[] = {
	{ 24 * MIB, 0, RIG_CPU, FAULT_NONE },
	{ 24 * MIB, 3 * MIB, RIG_DEFERRED, FAULT_NONE },
	{ RIG_NO_DISK, 0, RIG_CPU, FAULT_NONE },
	/* These are for one actor, whose operations suffer faults or have no cache to use. */
	{ 24 * MIB, 0, RIG_CPU_THREAD_IO, FAULT_RESOURCE },
	{ 24 * MIB, 0, RIG_CPU, FAULT_IO },
	{ 24 * MIB, 0, RIG_DEFERRED, FAULT_RESOURCE },
	{ SMALL_DISK_BYTES, 0, RIG_CPU_THREAD_IO, FAULT_NONE },
};

#define NR_THREADED_SETTINGS 3

static void play(int index, uint32_t nr_actors, uint32_t nr_operations)
{
	const struct setting *setting = &settings[index];
	const uint32_t most_kib = 700 + 300 * nr_actors;
	struct rig_model model = fixture_model(2, KVP_F16);
	struct troupe troupe = { policies,
				 ARRAY_SIZE(policies),
				 .max_length = 500,
				 .nr_actors = nr_actors,
				 .nr_operations = nr_operations,
				 .first_seed = 700 + 40 * (int)nr_actors + 4 * index,
				 .budget_kib = { most_kib / 2, most_kib },
				 .may_fill_disk = setting->disk_bytes == SMALL_DISK_BYTES,
				 .fault = setting->fault };
	struct kvp_stats stats;

	model.page_tokens = test_seed(index) % 2 ? 16 : 32;
	model.layers[1].window = test_seed(index) / 2 % 2 ? 130 : 0;
	prefix_use_folder();
	scene_open_on(rig_open_tiers(setting->kind, most_kib * KIB, setting->host_bytes,
				     setting->disk_bytes),
		      model);
	fixture_project(24, 17);
	/* A store stops writing at its first failed commit, and needs more of a disk. */
	if (setting->fault != FAULT_IO && !troupe.may_fill_disk)
		troupe.space = prefix_space(scene.rig, "weights");
	troupe.prompt = shadow_of_length(&scene.model, 100);
	troupe_play(&troupe);
	stats = rig_stats(scene.rig);
	ck_assert_uint_le(stats.resident_peak_bytes, most_kib * KIB);
	/* The default seeds are known to reach all this. Another may never get to some of it. */
	if (test_round || test_setting("KVP_TEST_SEED", 0))
		return;
	ck_assert_uint_gt(troupe.nr_steps, nr_actors * nr_operations / 30);
	ck_assert(!troupe.space || stats.tokens_reused);
	ck_assert(!stats.store_size_bytes || troupe.nr_value_hits);
	ck_assert(setting->disk_bytes == RIG_NO_DISK || stats.pages_faulted + stats.pages_onloaded);
	ck_assert(!setting->fault || troupe.nr_refusals);
	ck_assert_uint_gt(stats.pages_quantized, 0);
}

START_SEEDED_TEST(test_any_mix_of_operations_keeps_every_invariant)
{
	play(_i, 1, 250);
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
			ARRAY_SIZE(settings));
}

void add_mixed_thread_tests(TCase *tcase)
{
	test_add_seeded(tcase, test_any_mix_of_operations_from_threads_gives_right_results, 0,
			NR_THREADED_SETTINGS);
}
