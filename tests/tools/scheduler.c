/* scheduler.c - the order in which the load hands out work, on a scripted clock. */
#include "tools/load/scheduler.h"

#include "base/random.h"
#include "tests/tools/cases.h"

static struct kvp_load_config config;
static struct kvp_scheduler scheduler;
static struct kvp_gate gate;
static uint64_t now_ns;

static uint64_t scripted_wall_ns(void *context)
{
	return *(const uint64_t *)context;
}

/* Leaves the initial sequences decoding, in order of their ids. */
static void start(struct kvp_load_config wanted)
{
	const struct kvp_gate_hooks hooks = { .wall_ns = scripted_wall_ns, .context = &now_ns };
	struct kvp_load_seq *seq;

	config = wanted;
	now_ns = 0;
	ck_assert_int_eq(kvp_scheduler_init(&scheduler, &config), 0);
	while ((seq = kvp_scheduler_take_initial(&scheduler))) {
		seq->stage = KVP_STAGE_DECODE;
		kvp_scheduler_put(&scheduler, &seq, 1);
	}
	kvp_gate_init(&gate, &hooks);
	kvp_scheduler_start(&scheduler, &gate);
}

static void finish(void)
{
	kvp_gate_destroy(&gate);
	kvp_scheduler_destroy(&scheduler);
}

static struct kvp_load_seq *take_one(void)
{
	struct kvp_load_seq *batch[KVP_LOAD_MAX_BATCH];

	ck_assert_uint_eq(kvp_scheduler_take(&scheduler, batch), 1);
	return batch[0];
}

START_TEST(test_each_initial_sequence_gets_a_step_despite_the_deadline)
{
	struct kvp_load_seq *batch[4];
	uint32_t count, stepped = 0, nr_batches = 0;

	start((struct kvp_load_config){ .nr_sequences = 10, .batch = 4, .seconds = 0 });
	for (; (count = kvp_scheduler_take(&scheduler, batch)); nr_batches++) {
		for (uint32_t i = 0; i < count; i++)
			stepped |= 1u << batch[i]->id;
		kvp_scheduler_put(&scheduler, batch, count);
	}
	ck_assert_uint_eq(stepped, (1u << 10) - 1);
	ck_assert_uint_eq(nr_batches, 3);
}
END_TEST

START_TEST(test_thinkers_wake_in_order_and_not_early)
{
	struct kvp_load_seq *batch[100], *runner;
	uint64_t rng = 1, last_ns = 0;

	start((struct kvp_load_config){ .nr_sequences = 100, .batch = 100, .seconds = 1000 });
	ck_assert_uint_eq(kvp_scheduler_take(&scheduler, batch), 100);
	runner = batch[0];
	for (size_t i = 1; i < 100; i++) {
		batch[i]->stage = KVP_STAGE_THINK;
		batch[i]->due_ns = 1000 + kvp_random_below(&rng, 1000);
	}
	now_ns = 999;
	kvp_scheduler_put(&scheduler, batch, 100);
	ck_assert_ptr_eq(take_one(), runner);

	now_ns = 2000;
	kvp_scheduler_put(&scheduler, &runner, 1);
	for (size_t i = 1; i < 100; i++) {
		struct kvp_load_seq *seq = take_one();

		ck_assert_int_eq(seq->stage, KVP_STAGE_THINK);
		ck_assert_uint_ge(seq->due_ns, last_ns);
		last_ns = seq->due_ns;
	}
	ck_assert_ptr_eq(take_one(), runner);
}
END_TEST

START_TEST(test_arrivals_keep_their_rate_while_they_wait_for_room)
{
	struct kvp_load_seq *seq;

	start((struct kvp_load_config){
		.nr_sequences = 1, .batch = 1, .seconds = 1000, .arrivals_per_second = 200 });
	seq = take_one();
	now_ns = UINT64_C(1000000000000);
	for (int i = 0; i < 2000; i++) {
		seq->stage = KVP_STAGE_VACANT;
		kvp_scheduler_put(&scheduler, &seq, 1);
		seq = take_one();
	}
	ck_assert_uint_eq(seq->id, 2000);
	ck_assert_double_eq_tol((double)seq->asked_ns / 1e9, 10, 1);

	kvp_scheduler_put(&scheduler, &seq, 1);
	kvp_scheduler_stop(&scheduler);
	ck_assert_uint_eq(kvp_scheduler_take(&scheduler, &seq), 0);
}
END_TEST

TCase *kvp_scheduler_case(void)
{
	TCase *tcase = tcase_create("scheduler");

	tcase_add_checked_fixture(tcase, NULL, finish);
	tcase_add_test(tcase, test_each_initial_sequence_gets_a_step_despite_the_deadline);
	tcase_add_test(tcase, test_thinkers_wake_in_order_and_not_early);
	tcase_add_test(tcase, test_arrivals_keep_their_rate_while_they_wait_for_room);
	return tcase;
}
