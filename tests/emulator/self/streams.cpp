/* streams.cpp - work that does not wait for what it needs gets a wrong result. */
#include "tests/emulator/self/support.h"

constexpr char UNWRITTEN = (char)0xff;

static cudaStream_t first, second;
static cudaEvent_t event;
static char *byte;

static void set_up()
{
	require_cuda(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
	require_cuda(cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, -1));
	require_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
	byte = device_array<char>(1);
}

static void fill(char value, cudaStream_t stream)
{
	require_cuda(cudaMemsetAsync(byte, value, 1, stream));
}

static char read(cudaStream_t stream)
{
	return download(byte, 1, stream)[0];
}

static void second_follows_first(bool harmed)
{
	kvp_emu.skip_call(KVP_EMU_DEPENDENCY, harmed);
	require_cuda(cudaEventRecord(event, first));
	require_cuda(cudaStreamWaitEvent(second, event, 0));
}

START_TEST(test_read_without_dependency_comes_too_early)
{
	fill(1, first);
	second_follows_first(_i);
	fill(2, first);
	ck_assert_int_eq(read(second), _i ? UNWRITTEN : 1);
}
END_TEST

START_TEST(test_write_without_dependency_comes_too_early)
{
	char *saved = pinned_array<char>(1);

	fill(1, first);
	require_cuda(cudaStreamSynchronize(first));
	require_cuda(cudaMemcpyAsync(saved, byte, 1, cudaMemcpyDeviceToHost, first));
	second_follows_first(_i);
	fill(2, second);
	require_cuda(cudaStreamSynchronize(second));
	require_cuda(cudaStreamSynchronize(first));
	ck_assert_int_eq(*saved, _i ? 2 : 1);
}
END_TEST

START_TEST(test_pinned_buffer_reused_without_waiting_spoils_its_copy)
{
	char *buffer = pinned_array<char>(1);

	*buffer = 1;
	require_cuda(cudaMemcpyAsync(byte, buffer, 1, cudaMemcpyHostToDevice, first));
	kvp_emu.skip_call(KVP_EMU_SYNC, _i);
	require_cuda(cudaStreamSynchronize(first));
	*buffer = 2;
	ck_assert_int_eq(read(first), _i ? 2 : 1);
}
END_TEST

START_TEST(test_query_makes_no_progress)
{
	require_cuda(cudaEventQuery(event));
	fill(1, first);
	require_cuda(cudaEventRecord(event, first));
	fill(2, first);
	ck_assert_int_eq(cudaEventQuery(event), cudaErrorNotReady);
	ck_assert_int_eq(read(second), UNWRITTEN);
	require_cuda(cudaEventSynchronize(event));
	require_cuda(cudaEventQuery(event));
	ck_assert_int_eq(cudaStreamQuery(first), cudaErrorNotReady);
	ck_assert_int_eq(read(second), 1);
}
END_TEST

START_TEST(test_eager_work_runs_at_once)
{
	kvp_emu_settings settings;

	kvp_emu.get(&settings);
	settings.eager = true;
	kvp_emu.set(&settings);
	fill(1, first);
	require_cuda(cudaStreamQuery(first));
	ck_assert_int_eq(read(second), 1);
}
END_TEST

START_TEST(test_only_blocking_streams_follow_the_default_one)
{
	cudaStream_t blocking;

	require_cuda(cudaStreamCreateWithFlags(&blocking, cudaStreamDefault));
	fill(1, nullptr);
	ck_assert_int_eq(read(first), UNWRITTEN);
	ck_assert_int_eq(read(blocking), 1);
	fill(2, blocking);
	fill(3, first);
	ck_assert_int_eq(read(nullptr), 2);
}
END_TEST

START_TEST(test_event_outlives_its_stream)
{
	fill(1, first);
	require_cuda(cudaEventRecord(event, first));
	require_cuda(cudaStreamDestroy(first));
	require_cuda(cudaStreamWaitEvent(second, event, 0));
	ck_assert_int_eq(read(second), 1);
}
END_TEST

static cudaMemPool_t allocate_on_first()
{
	cudaMemPoolProps properties = {};
	cudaMemPool_t pool;

	properties.allocType = cudaMemAllocationTypePinned;
	properties.location.type = cudaMemLocationTypeDevice;
	require_cuda(cudaMemPoolCreate(&pool, &properties));
	require_cuda(cudaMallocFromPoolAsync((void **)&byte, 1, pool, first));
	return pool;
}

START_TEST(test_pool_memory_exists_in_its_streams_order)
{
	allocate_on_first();
	require_death("before its stream has allocated", [] { read(second); });
	fill(1, first);
	second_follows_first(false);
	require_cuda(cudaFreeAsync(byte, first));
	ck_assert_int_eq(read(second), 1);
	require_death("after it was freed", [] { read(first); });
}
END_TEST

START_TEST(test_pool_keeps_freed_memory_until_a_later_trim)
{
	cudaMemPool_t pool = allocate_on_first();
	uint64_t held_bytes = counts().device_bytes;

	require_cuda(cudaFreeAsync(byte, first));
	require_cuda(cudaMallocFromPoolAsync((void **)&byte, 1, pool, first));
	require_cuda(cudaFreeAsync(byte, first));
	require_cuda(cudaMemPoolTrimTo(pool, 0));
	require_cuda(cudaStreamSynchronize(first));
	ck_assert_int_eq(counts().device_bytes, held_bytes);
	require_cuda(cudaMemPoolTrimTo(pool, 0));
	ck_assert_int_eq(counts().device_bytes, held_bytes - 1);
}
END_TEST

void add_stream_tests(Suite *suite)
{
	TCase *tcase = add_case(suite, "streams");

	tcase_add_checked_fixture(tcase, set_up, nullptr);
	/* The first of each pair is unharmed. */
	tcase_add_loop_test(tcase, test_read_without_dependency_comes_too_early, 0, 2);
	tcase_add_loop_test(tcase, test_write_without_dependency_comes_too_early, 0, 2);
	tcase_add_loop_test(tcase, test_pinned_buffer_reused_without_waiting_spoils_its_copy, 0, 2);
	tcase_add_test(tcase, test_query_makes_no_progress);
	tcase_add_test(tcase, test_eager_work_runs_at_once);
	tcase_add_test(tcase, test_only_blocking_streams_follow_the_default_one);
	tcase_add_test(tcase, test_event_outlives_its_stream);
	tcase_add_test(tcase, test_pool_memory_exists_in_its_streams_order);
	tcase_add_test(tcase, test_pool_keeps_freed_memory_until_a_later_trim);
}
