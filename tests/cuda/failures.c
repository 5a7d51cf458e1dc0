/* failures.c - whichever call into CUDA fails, the error has its cause and nothing is lost. */
#include "tests/cuda/cases.h"

#define NR_HEADS 2
#define DIM 32
#define LOSSY_TOKENS 80
#define LOSSY_POLICY "keep:quant=int8"

struct scenario {
	struct rig *rig;
	struct shadow *parent;
	struct shadow *child;
	struct shadow *lossy;
};

static int prefill(struct scenario *s)
{
	return probe_step(&s->parent, 1, 40);
}

static int fork_and_decode(struct scenario *s)
{
	if (!s->child)
		require_ok(shadow_fork(s->parent, &s->child));
	return probe_step((struct shadow *[]){ s->child, s->parent }, 2, 1);
}

static int spill(struct scenario *s)
{
	int err = kvp_seq_advise(s->parent->seq, KVP_ADVICE_PAGEOUT);

	return err ? err : kvp_seq_advise(s->child->seq, KVP_ADVICE_PAGEOUT);
}

static int fault_in(struct scenario *s)
{
	return probe_step(&s->child, 1, 2);
}

static int read_back(struct scenario *s)
{
	return shadow_check_read(s->parent, 0, 0, s->parent->nr_tokens);
}

static int compress(struct scenario *s)
{
	return kvp_seq_compress(s->lossy->seq);
}

struct tally {
	enum kvp_emu_call kind;
	uint64_t nth;
	uint64_t nr_errors;
};

/* Runs @stage with its nth call failing, and again if that made it fail. */
static void survive(struct scenario *s, int (*stage)(struct scenario *s), struct tally *tally)
{
	uint64_t nr_failures = emulator_counts().failures;
	const char *message;
	int err;

	emulator()->fail_call(tally->kind, tally->nth, false);
	err = stage(s);
	emulator()->fail_call(tally->kind, 0, false);
	if (!err)
		return;
	message = kvp_error_message();
	require_msg(emulator_counts().failures > nr_failures && (err == -EIO || err == -ENOMEM) &&
			    (strstr(message, "cudaError") || strstr(message, "CUBLAS_STATUS")),
		    "call %d gave %d: %s", (int)tally->nth, err, message);
	tally->nr_errors++;
	validate_pager(s->rig->pager);
	err = stage(s);
	require_msg(!err, "after call %d, the retry gave %d: %s", (int)tally->nth, err,
		    kvp_error_message());
}

static void play_exact(struct scenario *s, struct tally *tally)
{
	static int (*const stages[])(struct scenario * s) = { prefill, fork_and_decode, spill,
							      fault_in, read_back };

	for (size_t i = 0; i < ARRAY_SIZE(stages); i++)
		survive(s, stages[i], tally);
	probe_all(s->parent);
	probe_all(s->child);
}

struct kept {
	struct kvp_kept_token tokens[LOSSY_TOKENS];
	float keys[LOSSY_TOKENS][DIM];
	float values[LOSSY_TOKENS][DIM];
};

static void read_kept(const struct shadow *shadow, uint32_t head, struct kept *out)
{
	uint32_t nr_tokens;

	require_ok(kvp_seq_read_head(shadow->seq, 0, head, LOSSY_TOKENS, out->tokens, *out->keys,
				     *out->values, &nr_tokens));
	require(nr_tokens == LOSSY_TOKENS && out->tokens[LOSSY_TOKENS / 4].key_bits == 8);
}

/* The same tokens each time. Without a @tally, nothing fails. */
static void compress_and_read(struct scenario *s, struct tally *tally, struct kept out[NR_HEADS])
{
	s->lossy = shadow_create_lossy(&s->rig->model, LOSSY_POLICY);
	require_ok(shadow_begin(s->lossy, LOSSY_TOKENS));
	for (int i = 0; i < LOSSY_TOKENS; i++)
		s->lossy->ids[i] = i;
	require_ok(shadow_append(s->lossy, 0, LOSSY_TOKENS));
	require_ok(kvp_step_commit_deferred(s->lossy->seq));
	if (tally)
		survive(s, compress, tally);
	else
		require_ok(compress(s));
	for (uint32_t head = 0; head < NR_HEADS; head++)
		read_kept(s->lossy, head, &out[head]);
	shadow_free(s->lossy);
}

/* A compression that failed and was repeated ends as one that never failed. */
static void play_lossy(struct scenario *s, struct tally *tally)
{
	static struct kept got[NR_HEADS], expected[NR_HEADS];

	compress_and_read(s, tally, got);
	if (tally->nth == 1)
		compress_and_read(s, NULL, expected);
	ck_assert_mem_eq(got, expected, sizeof(got));
}

/* Returns whether any stage made so many calls. */
static bool play(void (*script)(struct scenario *s, struct tally *tally), bool on_host,
		 struct tally *tally)
{
	uint64_t nr_failures = emulator_counts().failures;
	struct scenario s = { .rig = open_small_rig(1, 4 * MIB, 16 * MIB) };

	s.parent = shadow_create(&s.rig->model, 0);
	/* The engine gets its stream and its memory. */
	require_ok(shadow_check_read(s.parent, 0, 0, 0));
	s.parent->uses_host_tensors = on_host;
	script(&s, tally);
	shadow_free(s.parent);
	if (s.child)
		shadow_free(s.child);
	rig_close(s.rig);
	require_no_leak();
	return emulator_counts().failures > nr_failures;
}

START_TEST(test_each_call_in_turn_fails_and_nothing_is_lost)
{
	struct tally tally = { KVP_EMU_ANY, .nth = 1 };

	while (play(_i < 2 ? play_exact : play_lossy, _i == 1, &tally))
		tally.nth++;
	ck_assert_uint_gt(tally.nth, 10);
	/* The rest hit the engine's calls, or work that nobody waited for and that was redone. */
	ck_assert_uint_gt(tally.nr_errors, emulator_counts().failures / 2);
}
END_TEST

START_TEST(test_a_device_that_fills_up_below_the_budget_loses_nothing)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 0);
	struct shadow *victim = shadow_of_length(&rig->model, 1500);
	struct shadow *shadow = shadow_of_length(&rig->model, 100);
	int err;

	probe_all(shadow);
	emulator_set(memory_bytes, emulator_counts().device_bytes + 256 * KIB);
	while (!(err = shadow_grow(shadow, 256)))
		;
	require_error(err, -ENOMEM, "cudaErrorMemoryAllocation");
	ck_assert_uint_lt(rig_stats(rig).resident_bytes, 2 * MIB);
	validate_pager(rig->pager);
	require_ok(shadow_check_read(shadow, 0, 0, 100));
	shadow_free(victim);
	require_ok(shadow_grow(shadow, 256));
	emulator_set(memory_bytes, GIB);
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
	require_no_leak();
}
END_TEST

START_TEST(test_after_a_sticky_error_every_call_says_so_and_the_pager_closes)
{
	struct rig *rig = open_small_rig(1, 256 * KIB, 16 * MIB);
	struct shadow *shadow = shadow_of_length(&rig->model, 1500);

	shadow->uses_host_tensors = true;
	engine_stop();
	emulator()->fail_call(KVP_EMU_ANY, 1 + 7 * _i, true);
	for (int attempt = 0; attempt < 2; attempt++) {
		require_error(probe_step(&shadow, 1, 1), -EIO, "cudaErrorIllegalAddress");
		ck_assert_uint_eq(shadow_stats(shadow).nr_tokens, 1500);
	}
	require_error(shadow_check_read(shadow, 0, 0, 1500), -EIO, "cudaErrorIllegalAddress");
	shadow_free(shadow);
	rig_close(rig);
	/* Lets the frees run that were queued on the lost device. */
	emulator()->recover();
	require_no_leak();
}
END_TEST

void add_failure_tests(TCase *tcase)
{
	(void)tcase;
	add_emulated(test_each_call_in_turn_fails_and_nothing_is_lost, 3);
	add_emulated(test_a_device_that_fills_up_below_the_budget_loses_nothing, 1);
	add_emulated(test_after_a_sticky_error_every_call_says_so_and_the_pager_closes, 4);
}
