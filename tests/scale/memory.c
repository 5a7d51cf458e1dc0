/* memory.c - memory grows no faster than what is stored, and little of it is metadata. */
#include <math.h>
#include <stdio.h>

#include "pager/pager.h"
#include "tests/daemon/common.h"
#include "tests/scale/cases.h"
#include "tests/support/rig.h"
#include "tests/tools/child.h"
#include "tools/bench/chores.h"

#define HEAD_DIM 128
#define NR_HEADS 2
#define CHUNK_TOKENS 64
#define FEW_CLIENTS 4

static struct kvp_stats stats_after(const struct kvp_chore *chore, uint32_t size)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	struct kvp_chore_site site;

	require_ok(
		kvp_chore_open(&site, chore, size, (struct kvp_config){ .disk_dir = test_dir() }));
	require_ok(chore->work(&site));
	require_ok(kvp_pager_stats(site.pager, &stats));
	kvp_chore_close(&site);
	return stats;
}

START_TEST(test_memory_grows_no_faster_than_the_size)
{
	const struct kvp_chore *chore = &kvp_chores[_i];
	struct kvp_stats small = stats_after(chore, chore->size);
	struct kvp_stats large = stats_after(chore, 10 * chore->size);

	/* Arrays keep an eighth to spare. */
	ck_assert_msg(large.metadata_bytes <= small.metadata_bytes * 10 * 9 / 8, "%s: %lu, %lu",
		      chore->name, small.metadata_bytes, large.metadata_bytes);
	if (!chore->ram_bytes_each)
		ck_assert_msg(large.resident_peak_bytes <= 10 * small.resident_peak_bytes, "%s",
			      chore->name);
}
END_TEST

/* All that the pager holds but frames and buffers: descriptors, tables, ids and its maps. */
static double metadata_share(const struct rig *rig)
{
	struct kvp_stats stats = rig_stats(rig);
	const struct kvp_pager *pager = rig->pager;
	uint64_t bytes;

	pthread_mutex_lock(&rig->pager->lock);
	bytes = pager->metadata_bytes + pager->cache_bytes;
	kvp_list_for_each_item(class, &pager->pool.classes, struct kvp_class, link)
		bytes += class->nr_frames * KVP_FRAME_OVERHEAD_BYTES;
	pthread_mutex_unlock(&rig->pager->lock);
	return (double)bytes / (double)stats.logical_bytes;
}

START_TEST(test_metadata_is_under_two_percent_of_f16)
{
	static uint16_t halves[CHUNK_TOKENS * NR_HEADS * HEAD_DIM];
	static const int32_t ids[CHUNK_TOKENS];
	const struct kvp_tensor rows = { halves, (int64_t)NR_HEADS * HEAD_DIM, HEAD_DIM, KVP_F16,
					 KVP_MEMORY_HOST };
	bool spills = _i;
	struct rig *rig = rig_open(RIG_CPU, spills ? 2 * MIB : 64 * MIB, spills ? 0 : RIG_NO_DISK);
	struct rig_model model = rig_default_model();
	struct kvp_seq *seq;
	double most = 0;

	for (uint32_t i = 0; i < model.nr_layers; i++) {
		model.layers[i].nr_q_heads = model.layers[i].nr_kv_heads = NR_HEADS;
		model.layers[i].key_dim = model.layers[i].value_dim = HEAD_DIM;
	}
	rig_add_model(rig, &model);
	require_ok(kvp_seq_create(model.handle, NULL, &seq));
	for (uint32_t length = CHUNK_TOKENS; length <= 4096; length += CHUNK_TOKENS) {
		require_ok(kvp_step_begin(seq, CHUNK_TOKENS, ids));
		for (uint32_t layer = 0; layer < model.nr_layers; layer++)
			require_ok(kvp_seq_append(seq, layer, CHUNK_TOKENS, &rows, &rows));
		require_ok(kvp_step_commit(seq));
		if (length >= 256)
			most = fmax(most, metadata_share(rig));
	}
	if (getenv("KVP_TEST_COSTS"))
		printf("metadata %s: at most %.2f%% from 256 tokens on, %.2f%% at 4096\n",
		       spills ? "with a disk" : "in RAM", 100 * most, 100 * metadata_share(rig));
	ck_assert(most > 0.004 && most < 0.02);
	ck_assert_int_eq(rig_stats(rig).swap_bytes > 12 * MIB, spills);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_client_costs_the_daemon_the_same_among_ten_times_as_many)
{
	struct ops_client clients[1 + 10 * FEW_CLIENTS];
	uint64_t nr_descriptors[ARRAY_SIZE(clients)], resident_bytes[ARRAY_SIZE(clients)];
	const size_t last = ARRAY_SIZE(clients) - 1;

	daemon_start(&ops, "--ram 256M");
	/* The first makes the daemon set up what all of them share. */
	for (size_t i = 0; i <= last; i++) {
		clients[i] = ops_open(NULL);
		if (!i)
			ops_put(clients[i], 0, 1, 1);
		require(ops_get(clients[i], 0, 1, 1) == 1);
		nr_descriptors[i] = daemon_nr_descriptors(&ops);
		resident_bytes[i] = daemon_resident_bytes(&ops);
	}
	/* The daemon plans for three descriptors a connection. */
	ck_assert_uint_ge(nr_descriptors[last], nr_descriptors[0] + last / 2);
	ck_assert_uint_le(nr_descriptors[last], nr_descriptors[0] + 3 * last);
	/* A window for the block, and a thread. */
	if (!IS_SANITIZED)
		ck_assert_uint_le(resident_bytes[last],
				  resident_bytes[0] + 4 * MIB + last * 4 * OPS_BLOCK_BYTES);
	for (size_t i = 0; i <= last; i++)
		ops_close(clients[i]);
}
END_TEST

START_TEST(test_the_benchmark_has_a_row_for_each_chore_that_is_asked_for)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 0, "bench --rounds 1 --working-set 1M --only fork");
	assert_contains(child.out, "scale sequences: fork");
	assert_contains(child.out, "320; ");
	assert_contains(child.out, "scale context: fork, free");
	kvp_child_run(&child, 0, "bench --only cold");
	assert_contains(child.out, "skipped: it needs --disk");
}
END_TEST

void kvp_add_memory_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "memory");

	tcase_add_loop_test(tcase, test_memory_grows_no_faster_than_the_size, 0,
			    (int)kvp_nr_chores);
	tcase_add_loop_test(tcase, test_metadata_is_under_two_percent_of_f16, 0, 2);
	tcase_add_test(tcase, test_the_benchmark_has_a_row_for_each_chore_that_is_asked_for);
	tcase_add_test(ops_case(suite, "clients"),
		       test_a_client_costs_the_daemon_the_same_among_ten_times_as_many);
}
