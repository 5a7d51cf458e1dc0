/* tensors.c - tensors in the memory that the pager is not in. */
#include "tests/cuda/cases.h"

START_TEST(test_a_pager_without_a_device_refuses_device_tensors)
{
	struct rig *rig = rig_open(RIG_CPU, MIB, RIG_NO_DISK);
	struct shadow *shadow = shadow_of_length(&rig->model, 20);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item = probe_item(shadow, 0, 1, false);
	struct kvp_tensor *rows = &item.output;

	rows->memory = KVP_MEMORY_DEVICE;
	require_error(kvp_attend(&call, &item, 1), -EINVAL, "output tensor is on a device");
	require_error(kvp_seq_read(shadow->seq, 0, 0, 1, rows, NULL), -EINVAL, "on a device");
	require_ok(shadow_begin(shadow, 1));
	require_error(kvp_seq_append(shadow->seq, 0, 1, rows, rows), -EINVAL, "on a device");
	rows->memory = 2;
	require_error(kvp_seq_append(shadow->seq, 0, 1, rows, rows), -EINVAL, "unknown memory 2");
	shadow_abort(shadow);
	probe_all(shadow);
	probe_free(&item);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

/* Otherwise it may be done before anyone would have to wait. */
static bool runs_work_late(void)
{
	struct kvp_emu_settings settings = { .eager = true };

	if (emulator())
		emulator()->get(&settings);
	return !settings.eager;
}

START_TEST(test_host_tensors_give_the_bits_of_device_tensors_and_only_outputs_wait)
{
	static const uint32_t nr_queries[] = { 1, 70 };
	static const float sink_logits[] = { 1, -2, 3, 0 };
	struct rig *rig = open_small_rig(1, 16 * MIB, 0);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .sink_logits = sink_logits);
	struct shadow *shadow = shadow_create(&rig->model, 0);
	size_t rows_bytes = sizeof(float) * nr_queries[_i] * 4;
	struct kvp_attend_item items[2];
	uint64_t nr_syncs[2];

	shadow->uses_host_tensors = true;
	require_ok(shadow_grow(shadow, 100));
	ck_assert_uint_eq(rig_stats(rig).host_syncs, 0);
	for (int i = 0; i < 2; i++) {
		items[i] = probe_item(shadow, 0, nr_queries[_i], true);
		require_ok(probe_attend(shadow, &call, &items[i], 1));
		probe_check(shadow, &call, &items[i]);
		nr_syncs[i] = rig_stats(rig).host_syncs;
		shadow->uses_host_tensors = false;
	}
	ck_assert_uint_gt(nr_syncs[0], 0);
	ck_assert_uint_eq(nr_syncs[1], nr_syncs[0]);
	ck_assert_mem_eq(items[0].output.data, items[1].output.data, rows_bytes * 32);
	ck_assert_mem_eq(items[0].log_sum_exp, items[1].log_sum_exp, rows_bytes);
	probe_free(&items[0]);
	probe_free(&items[1]);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

/* 9 MiB go in at once, and the first of them come out through the outbox in parts. */
START_TEST(test_host_tensors_larger_than_the_staging_memory_arrive_whole)
{
	struct rig *rig = rig_open(RIG_CUDA, 32 * MIB, RIG_NO_DISK);
	struct rig_model model = rig_default_model();
	struct shadow *shadow;

	model.dtype = KVP_F32;
	model.nr_layers = 1;
	model.layers[0].key_dim = 255;
	model.layers[0].value_dim = 256;
	rig_add_model(rig, &model);
	shadow = shadow_create(&model, 0);
	shadow->uses_host_tensors = true;
	require_ok(shadow_grow(shadow, 2304));
	if (runs_work_late())
		ck_assert_uint_gt(rig_stats(rig).host_syncs, 0);
	require_ok(shadow_check_read(shadow, 0, 0, 600));
	require_ok(shadow_check_read(shadow, 0, 2200, 104));
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

void add_tensor_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_pager_without_a_device_refuses_device_tensors);
	rig_add_cuda(test_host_tensors_give_the_bits_of_device_tensors_and_only_outputs_wait, 0, 2);
	rig_add_cuda(test_host_tensors_larger_than_the_staging_memory_arrive_whole, 0, 1);
}
