/* streams.c - work keeps its order whichever streams and threads it comes from. */
#include "tests/cuda/cases.h"

static void *fork_and_decode(void *prompt)
{
	struct shadow *shadow;

	require_ok(shadow_fork(prompt, &shadow));
	for (int step = 0; step < 3; step++)
		require_ok(probe_step(&shadow, 1, 1));
	return shadow;
}

/* The prompt's stores are still queued on a third stream, and each fork copies its last page. */
START_TEST(test_two_threads_decode_on_two_streams)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 0);
	struct shadow *prompt = shadow_of_length(&rig->model, 40);
	pthread_t threads[2];

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, fork_and_decode, prompt));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		void *shadow;

		require(!pthread_join(threads[i], &shadow));
		probe_all(shadow);
		shadow_free(shadow);
	}
	shadow_free(prompt);
	rig_close(rig);
	require_no_leak();
}
END_TEST

START_TEST(test_a_stream_need_not_outlive_the_calls_that_use_it)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 16 * MIB);
	struct shadow *shadow = shadow_create(&rig->model, 0);

	/* Both are prefills, so cuBLAS is left with a stream that is gone. */
	for (int step = 0; step < 2; step++) {
		require_ok(probe_step(&shadow, 1, 20));
		engine_stop();
	}
	shadow->uses_host_tensors = true;
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
	require_no_leak();
}
END_TEST

START_TEST(test_a_stream_that_is_being_captured_is_refused)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 20);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item = probe_item(shadow, 0, 1, true);
	struct kvp_tensor *rows = &item.queries;

	/* No work may reach the stream, so these are never followed. */
	item.queries.memory = item.output.memory = KVP_MEMORY_DEVICE;
	emulator_set(capturing_stream, engine_stream(&rig->model));
	require_error(kvp_attend(&call, &item, 1), -ENOTSUP, "CUDA graph");
	require_ok(shadow_begin(shadow, 1));
	require_error(kvp_seq_append(shadow->seq, 0, 1, rows, rows), -ENOTSUP, "CUDA graph");
	shadow_abort(shadow);
	emulator_set(capturing_stream, NULL);
	probe_all(shadow);
	probe_free(&item);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_thread_that_had_no_device_is_left_without_one)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 16 * MIB, .device = "cuda:1",
					    .device_bytes = 4 * MIB);
	struct rig rig = { .model = rig_default_model(), .kind = RIG_CUDA };
	struct shadow *shadow;

	require_ok(kvp_pager_open(&config, &rig.pager));
	rig_add_model(&rig, &rig.model);
	shadow = shadow_of_length(&rig.model, 20);
	require_ok(probe_step(&shadow, 1, 1));
	ck_assert_int_eq(emulator_counts().thread_device, -1);
	shadow_free(shadow);
	kvp_pager_close(rig.pager);
	ck_assert_int_eq(emulator_counts().thread_device, -1);
	require_no_leak();
}
END_TEST

void add_stream_tests(TCase *tcase)
{
	(void)tcase;
	rig_add_cuda(test_two_threads_decode_on_two_streams, 0, 1);
	rig_add_cuda(test_a_stream_need_not_outlive_the_calls_that_use_it, 0, 1);
	add_emulated(test_a_thread_that_had_no_device_is_left_without_one, 1);
	add_emulated(test_a_stream_that_is_being_captured_is_refused, 1);
}
