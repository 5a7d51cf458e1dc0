/* outages.c - prefixes beside a daemon that dies, hangs or comes late. */
#include <signal.h>
#include <unistd.h>

#include "pager/pager.h"
#include "tests/prefix/cases.h"

#define SHORT_NS UINT64_C(100000000)
#define WITH_STORE "--disk DISK --disk-size 32M"

static struct rig *open_rig(void)
{
	return rig_open(RIG_CPU, 4 * MIB, RIG_NO_DISK);
}

static void await_daemon(struct rig *rig, struct kvp_namespace *space)
{
	int32_t *prompt = prefix_prompt(99, 33);

	while (prefix_peek(rig, space, prompt, 33) || !rig_stats(rig).daemon_connected)
		usleep(2000);
	free(prompt);
}

START_TEST(test_a_flushed_prefix_survives_kill_9_of_the_daemon)
{
	struct test_daemon *daemon = prefix_use_daemon(WITH_STORE, PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 1025);
	struct rig *rig = open_rig();

	prefix_request(rig, prefix_space(rig, "weights"), prompt, 1024);
	require_ok(kvp_pager_flush(rig->pager));
	daemon_stop(daemon, SIGKILL);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 1025), 0);
	/* Memory still serves. */
	ck_assert_uint_eq(prefix_peek(rig, prefix_space(rig, "weights"), prompt, 1025), 1024);
	rig_close(rig);
	daemon_start(daemon, WITH_STORE);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 1025), 1024);
	free(prompt);
}
END_TEST

START_TEST(test_the_next_request_sends_again_what_a_restart_lost)
{
	struct test_daemon *daemon = prefix_use_daemon("", PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 257);
	struct rig *rig = open_rig();
	struct kvp_namespace *space = prefix_space(rig, "weights");

	prefix_request(rig, space, prompt, 256);
	require_ok(kvp_pager_flush(rig->pager));
	daemon_stop(daemon, SIGKILL);
	daemon_start(daemon, "");
	/* An invalidation that only the new daemon knows of counts too. */
	if (_i) {
		struct rig *other = open_rig();

		require_ok(kvp_namespace_invalidate(prefix_space(other, "weights")));
		rig_close(other);
	}
	await_daemon(rig, space);
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 257), _i ? 0 : 256);
	rig_close(rig);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 257), 256);
	free(prompt);
}
END_TEST

/* The variants: it has noticed the outage or not; the last publication adds a block or not. */
START_TEST(test_a_running_sequence_sends_what_the_daemon_lost_or_missed)
{
	struct test_daemon *daemon = prefix_use_daemon("", PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 289);
	struct rig *rig = open_rig();
	struct shadow *shadow =
		prefix_shadow(&rig->model, prefix_space(rig, "weights"), NULL, prompt);

	prefix_serve(shadow, 96);
	require_ok(kvp_pager_flush(rig->pager));
	daemon_stop(daemon, SIGKILL);
	if (_i) {
		require_ok(shadow_grow(shadow, 160));
		ck_assert_uint_eq(prefix_publish(shadow), 256);
		require_error(kvp_pager_flush(rig->pager), -ENOTCONN, "did not reach the daemon");
		prefix_publish(shadow);
		require_error(kvp_pager_flush(rig->pager), -ENOTCONN, "the daemon at");
		ck_assert_uint_eq(rig_stats(rig).blocks_declined, 5);
	}
	daemon_start(daemon, "");
	if (_i < 2)
		require_ok(shadow_grow(shadow, BLOCK_TOKENS));
	prefix_publish(shadow);
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(prefix_peek_anew(prompt, 289), shadow->nr_tokens);
	shadow_free(shadow);
	rig_close(rig);
	free(prompt);
}
END_TEST

/* The deadline is longer than the test may take. */
START_TEST(test_publishing_never_waits_for_a_hung_daemon)
{
	struct test_daemon *daemon = prefix_use_daemon("", 100 * PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 641);
	struct rig *rig = open_rig();
	struct shadow *shadow = prefix_shadow(&rig->model, prefix_space(rig, "weights"),
					      _i ? "keep" : NULL, prompt);

	prefix_match(shadow, 640);
	daemon_freeze(daemon);
	while (shadow->nr_tokens < 640) {
		require_ok(shadow_grow(shadow, BLOCK_TOKENS));
		ck_assert_uint_eq(prefix_publish(shadow), shadow->nr_tokens);
	}
	shadow_free(shadow);
	daemon_thaw(daemon);
	rig_close(rig);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 641), 640);
	free(prompt);
}
END_TEST

START_TEST(test_a_hung_daemon_costs_one_deadline_and_memory_still_serves)
{
	struct test_daemon *daemon = prefix_use_daemon("", SHORT_NS);
	int32_t *prompt = prefix_prompt(0, 2049);
	struct rig *rig = open_rig();
	struct kvp_namespace *space = prefix_space(rig, "weights");
	uint64_t sent_bytes;

	await_daemon(rig, space);
	daemon_freeze(daemon);
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 1024), 0);
	require(!rig_stats(rig).daemon_connected);
	sent_bytes = rig_stats(rig).daemon_sent_bytes;
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 2048), 1024);
	require_error(kvp_pager_flush(rig->pager), -ENOTCONN, "daemon");
	ck_assert_uint_eq(rig_stats(rig).daemon_sent_bytes, sent_bytes);
	rig_close(rig);
	daemon_thaw(daemon);
	free(prompt);
}
END_TEST

/* The client would wait for longer than the test may take, as for a daemon that only trickles. */
START_TEST(test_a_step_takes_back_the_memory_of_blocks_that_wait_for_the_daemon)
{
	struct test_daemon *daemon = prefix_use_daemon("", 100 * PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 2561);
	struct rig *rig = open_rig();
	struct shadow *ended =
		prefix_shadow(&rig->model, prefix_space(rig, "weights"), NULL, prompt);
	struct shadow *next;

	rig->pager->cache_config.deadline_ns = SHORT_NS / 10;
	daemon_freeze(daemon);
	for (int i = 0; i < 2; i++) {
		require_ok(shadow_grow(ended, 1280));
		prefix_publish(ended);
	}
	shadow_free(ended);
	next = shadow_of_length(&rig->model, 2560);
	probe_all(next);
	daemon_thaw(daemon);
	require_error(kvp_pager_flush(rig->pager), -ENOTCONN, "waited too long");
	ck_assert_uint_eq(rig_stats(rig).blocks_declined, 80);
	require_ok(kvp_pager_flush(rig->pager));
	shadow_free(next);
	rig_close(rig);
	free(prompt);
}
END_TEST

START_TEST(test_an_invalidation_reaches_a_daemon_that_was_down_at_the_time)
{
	struct test_daemon *daemon = prefix_use_daemon(WITH_STORE, PATIENT_NS);
	int32_t *prompt = prefix_prompt(0, 129);
	struct rig *rig = open_rig();
	struct kvp_namespace *space = prefix_space(rig, "weights");

	prefix_request(rig, space, prompt, 128);
	require_ok(kvp_pager_flush(rig->pager));
	daemon_stop(daemon, SIGKILL);
	require_error(kvp_namespace_invalidate(space), -ENOTCONN, "daemon");
	daemon_start(daemon, WITH_STORE);
	await_daemon(rig, space);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 129), 0);
	ck_assert_uint_eq(prefix_peek_anew(prompt, 129), 0);
	rig_close(rig);
	free(prompt);
}
END_TEST

void add_outage_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "prefix-outages", prefix_teardown);

	tcase_add_test(tcase, test_a_flushed_prefix_survives_kill_9_of_the_daemon);
	tcase_add_loop_test(tcase, test_the_next_request_sends_again_what_a_restart_lost, 0, 2);
	tcase_add_loop_test(tcase, test_a_running_sequence_sends_what_the_daemon_lost_or_missed, 0,
			    3);
	tcase_add_loop_test(tcase, test_publishing_never_waits_for_a_hung_daemon, 0, 2);
	tcase_add_test(tcase, test_a_hung_daemon_costs_one_deadline_and_memory_still_serves);
	tcase_add_test(tcase, test_a_step_takes_back_the_memory_of_blocks_that_wait_for_the_daemon);
	tcase_add_test(tcase, test_an_invalidation_reaches_a_daemon_that_was_down_at_the_time);
}
