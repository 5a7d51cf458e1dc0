/* measures.c - the load's draws, percentiles and clock. */
#include <math.h>
#include <sched.h>

#include "base/util.h"
#include "tests/tools/cases.h"
#include "tools/load/distribution.h"
#include "tools/load/gate.h"
#include "tools/load/histogram.h"

START_TEST(test_lengths_have_their_mean_and_shape)
{
	/* The share of draws at or below half the mean, from each shape's formula. */
	static const double short_share[] = { 0, 0.25, 0.393, 0.423 };
	const int nr_draws = 40000, mean = 1000;
	double sum = 0, nr_short = 0;
	uint32_t least = UINT32_MAX, most = 0;
	uint64_t rng = 1;

	for (int i = 0; i < nr_draws; i++) {
		uint32_t length = kvp_draw_length(&rng, _i, mean);

		sum += length;
		nr_short += length <= (uint32_t)mean / 2;
		least = kvp_min(least, length);
		most = kvp_max(most, length);
	}
	ck_assert_double_eq_tol(sum / nr_draws, mean, 0.03 * mean);
	ck_assert_double_eq_tol(nr_short / nr_draws, short_share[_i], 0.01);
	ck_assert_uint_ge(least, 1);
	ck_assert_uint_le(most, KVP_LENGTH_TAIL * mean);
}
END_TEST

START_TEST(test_percentiles_are_within_one_percent)
{
	static const double percents[] = { 1, 50, 90, 99, 99.9 };
	static struct kvp_histogram histogram;

	ck_assert_uint_eq(kvp_histogram_percentile(&histogram, 50), 0);
	for (uint64_t i = 10000; i; i--)
		kvp_histogram_add(&histogram, i * i * i);
	for (size_t i = 0; i < ARRAY_SIZE(percents); i++) {
		double exact = pow(100 * percents[i], 3);

		ck_assert_double_eq_tol(kvp_histogram_percentile(&histogram, percents[i]), exact,
					exact / 100);
	}
	kvp_histogram_add(&histogram, 0);
	kvp_histogram_add(&histogram, UINT64_MAX);
	ck_assert_uint_eq(kvp_histogram_percentile(&histogram, 0), 0);
	ck_assert_uint_eq(kvp_histogram_percentile(&histogram, 100), UINT64_MAX);
}
END_TEST

struct stage {
	struct kvp_gate gate;
	_Atomic uint64_t wall_ns;
	_Atomic int nr_pauses, nr_resumes;
	_Atomic int nr_serving, nr_verifying, nr_overlaps;
};

static uint64_t scripted_wall_ns(void *context)
{
	return ((struct stage *)context)->wall_ns;
}

static void count_pause(void *context, bool paused)
{
	struct stage *stage = context;

	stage->nr_pauses += paused;
	stage->nr_resumes += !paused;
}

static void open_gate(struct stage *stage)
{
	const struct kvp_gate_hooks hooks = { scripted_wall_ns, count_pause, stage };

	kvp_gate_init(&stage->gate, &hooks);
}

static void *verify_for_a_million_ns(void *arg)
{
	struct stage *stage = arg;

	kvp_gate_enter(&stage->gate);
	kvp_gate_pause(&stage->gate);
	stage->wall_ns += 1000000;
	kvp_gate_resume(&stage->gate);
	kvp_gate_leave(&stage->gate);
	return NULL;
}

static bool somebody_waits_to_verify(struct kvp_gate *gate)
{
	bool waits;

	pthread_mutex_lock(&gate->lock);
	waits = gate->nr_verifying;
	pthread_mutex_unlock(&gate->lock);
	return waits;
}

START_TEST(test_clock_leaves_out_verification_and_waiting_for_it)
{
	struct stage stage = { .wall_ns = 777 };
	pthread_t other;

	open_gate(&stage);
	stage.wall_ns += 5;
	kvp_gate_enter(&stage.gate);
	stage.wall_ns += 100;
	ck_assert_uint_eq(kvp_gate_clock_ns(&stage.gate), 105);

	ck_assert(!pthread_create(&other, NULL, verify_for_a_million_ns, &stage));
	while (!somebody_waits_to_verify(&stage.gate))
		sched_yield();
	/* One of two workers still serves. */
	stage.wall_ns += 40;
	ck_assert_int_eq(stage.nr_pauses, 0);
	kvp_gate_leave(&stage.gate);
	pthread_join(other, NULL);

	stage.wall_ns += 1000;
	ck_assert_uint_eq(kvp_gate_clock_ns(&stage.gate), 105 + 40 / 2 + 1000);
	ck_assert_int_eq(stage.nr_pauses, 1);
	ck_assert_int_eq(stage.nr_resumes, 1);
	kvp_gate_destroy(&stage.gate);
}
END_TEST

static void work_as(struct stage *stage, _Atomic int *own, const _Atomic int *other)
{
	++*own;
	sched_yield();
	stage->nr_overlaps += *other;
	--*own;
}

static void *serve_and_verify(void *arg)
{
	struct stage *stage = arg;

	for (int i = 0; i < 100; i++) {
		kvp_gate_enter(&stage->gate);
		work_as(stage, &stage->nr_serving, &stage->nr_verifying);
		if (i % 3 == 0) {
			kvp_gate_pause(&stage->gate);
			work_as(stage, &stage->nr_verifying, &stage->nr_serving);
			kvp_gate_resume(&stage->gate);
		}
		kvp_gate_leave(&stage->gate);
	}
	return NULL;
}

START_TEST(test_nobody_serves_during_verification)
{
	struct stage stage = { 0 };
	pthread_t threads[4];

	open_gate(&stage);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ck_assert(!pthread_create(&threads[i], NULL, serve_and_verify, &stage));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	ck_assert_int_eq(stage.nr_overlaps, 0);
	ck_assert_int_ge(stage.nr_pauses, 34);
	ck_assert_int_eq(stage.nr_resumes, stage.nr_pauses);
	kvp_gate_destroy(&stage.gate);
}
END_TEST

TCase *kvp_measures_case(void)
{
	TCase *tcase = tcase_create("measures");

	tcase_add_loop_test(tcase, test_lengths_have_their_mean_and_shape, KVP_DIST_FIXED,
			    KVP_DIST_LOGNORMAL + 1);
	tcase_add_test(tcase, test_percentiles_are_within_one_percent);
	tcase_add_test(tcase, test_clock_leaves_out_verification_and_waiting_for_it);
	tcase_add_test(tcase, test_nobody_serves_during_verification);
	return tcase;
}
