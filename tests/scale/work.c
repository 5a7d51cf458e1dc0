/*
 * work.c - at ten times the size, no operation takes more instructions for each unit of its work.
 *
 * Callgrind counts the calling thread's, so the machine's speed and load do not matter.
 */
#include "tests/scale/cases.h"

#if !IS_SANITIZED && __has_include(<valgrind/callgrind.h>)
#include <limits.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#include "pager/policy/relief.h"
#include "pager/reclaim.h"
#include "tests/support/rig.h"
#include "tools/bench/chores.h"

/* A part that is linear in the size fails this once it is a ninth of the rest at the smaller. */
#define MOST_GROWTH 2.0
#define COUNTS_VARIABLE "KVP_TEST_COUNTS"
#define NR_VICTIMS 64
#define NR_STEPS 160

/* Many sequences have only a last page, and the one with full pages is the last in line. */
static int queue_behind_tails(struct kvp_chore_site *site)
{
	struct kvp_seq *victim;

	while (site->nr_seqs < site->size)
		require_ok(kvp_chore_add_seq(site, KVP_CHORE_PAGE_TOKENS / 2));
	require_ok(kvp_chore_add_seq(site, NR_VICTIMS * KVP_CHORE_PAGE_TOKENS));
	victim = site->seqs[site->size];
	/* Its pages are then clean, and go without a write. */
	require_ok(kvp_seq_advise(victim, KVP_ADVICE_PAGEOUT));
	require_ok(kvp_seq_pin(victim));
	kvp_seq_unpin(victim);
	pthread_mutex_lock(&site->pager->lock);
	/* As if they all took turns, so that none is idle. */
	site->pager->idle_horizon = 0;
	require(kvp_reclaim(site->pager, 1, KVP_RECLAIM_BULK));
	pthread_mutex_unlock(&site->pager->lock);
	return 0;
}

static int reclaim_page_by_page(struct kvp_chore_site *site)
{
	pthread_mutex_lock(&site->pager->lock);
	for (int i = 0; i < NR_VICTIMS; i++)
		require(kvp_reclaim(site->pager, 1, KVP_RECLAIM_BULK));
	pthread_mutex_unlock(&site->pager->lock);
	require(site->seqs[0]->nr_mapped == site->model->nr_streams);
	site->work_bytes = NR_VICTIMS;
	return 0;
}

static bool is_pressed(struct kvp_pager *pager)
{
	const struct kvp_relief relief = { .pager = pager, .margin_base_bytes = UINT64_MAX };
	bool pressed;

	pthread_mutex_lock(&pager->lock);
	pressed = kvp_relief_shortfall(&relief, 2 * KVP_START_SHARE);
	pthread_mutex_unlock(&pager->lock);
	return pressed;
}

/* RAM is nearly full of sequences that are too short to be compressed, so the pressure lasts. */
static int fill_to_the_brim(struct kvp_chore_site *site)
{
	uint64_t ram_bytes = site->pager->budget_bytes;

	while (site->nr_seqs < site->size)
		require_ok(kvp_chore_add_seq(site, KVP_CHORE_PAGE_TOKENS / 2));
	while (!is_pressed(site->pager)) {
		ram_bytes -= ram_bytes / 256;
		require_ok(kvp_pager_set_budget(site->pager, ram_bytes));
	}
	return 0;
}

static int begin_and_abort(struct kvp_chore_site *site)
{
	for (uint32_t i = 0; i < NR_STEPS; i++) {
		require_ok(kvp_step_begin(site->seqs[i % site->nr_seqs], 1, NULL));
		require_ok(kvp_step_abort(site->seqs[i % site->nr_seqs]));
	}
	site->work_bytes = NR_STEPS;
	return 0;
}

/* States that ordinary traffic only passes through. */
static const struct kvp_chore corners[] = {
	{ "begin: lasting pressure", fill_to_the_brim, begin_and_abort, "auto", 32,
	  .ram_bytes_each = 16384 },
	{ "reclaim: past tails", queue_behind_tails, reclaim_page_by_page, .size = 16,
	  .has_disk = true },
	{ "reclaim: past windows", queue_behind_tails, reclaim_page_by_page, .size = 16,
	  .window = 4096, .has_disk = true },
	{ "reclaim: past archives", queue_behind_tails, reclaim_page_by_page, "auto", 16,
	  .has_disk = true },
};

static int look_at_all_for_each(struct kvp_chore_site *site)
{
	volatile uint32_t nr_tokens;

	for (uint32_t i = 0; i < site->size * site->size; i++)
		nr_tokens = site->token_ids[i % site->size];
	(void)nr_tokens;
	site->work_bytes = site->size;
	return 0;
}

static const struct kvp_chore quadratic = { "quadratic", NULL, look_at_all_for_each, .size = 32 };

/* Of the work since the last count. Callgrind numbers its files from 1. */
static double take_count(void)
{
	static int nr_dumps;
	char path[PATH_MAX], line[256];
	double count = 0;
	FILE *file;

	CALLGRIND_DUMP_STATS;
	snprintf(path, sizeof(path), "%s.%d", getenv(COUNTS_VARIABLE), ++nr_dumps);
	file = fopen(path, "re");
	require(file && !unlink(path));
	while (!count && fgets(line, sizeof(line), file))
		if (!strncmp(line, "totals:", strlen("totals:")))
			count = strtod(line + strlen("totals:"), NULL);
	fclose(file);
	require(count > 0);
	return count;
}

/* These take little time under callgrind, and wait for no disk. KVP_TEST_LONG runs the others too.
 */
static const char *const quick_names[] = {
	"sequences: decode",   "sequences: fork",  "context: trim", "context: truncate",
	"context: fork, free", "context: compact", "context: read", "context: match",
};

struct trial {
	struct kvp_chore_site small, large;
};

static bool is_wanted(const struct kvp_chore *chore)
{
	for (size_t i = 0; i < ARRAY_SIZE(quick_names); i++)
		if (!strcmp(chore->name, quick_names[i]))
			return true;
	return getenv("KVP_TEST_LONG");
}

static void open_site(struct kvp_chore_site *site, const struct kvp_chore *chore, uint32_t size)
{
	/* Valgrind runs no other thread while one waits in io_uring, and is slow at FMA. */
	const struct kvp_config config = { .disk_dir = test_dir(),
					   .io_engine = "threads",
					   .kernel = "scalar" };

	require_ok(kvp_chore_open(site, chore, size, config));
	settle_pager(site->pager);
	/* So that all reclaim is the caller's, and is counted. */
	rig_stop_background(&(struct rig){ .pager = site->pager });
}

static void prepare(struct trial *trial, const struct kvp_chore *chore)
{
	open_site(&trial->small, chore, chore->size);
	open_site(&trial->large, chore, 10 * chore->size);
}

static double instructions_per_byte(struct kvp_chore_site *site)
{
	int err;

	CALLGRIND_TOGGLE_COLLECT;
	err = site->chore->work(site);
	CALLGRIND_TOGGLE_COLLECT;
	require_ok(err);
	return take_count() / (double)site->work_bytes;
}

static bool scales(struct trial *trial)
{
	const struct kvp_chore *chore = trial->small.chore;
	double small = instructions_per_byte(&trial->small);
	double growth = instructions_per_byte(&trial->large) / small;

	if (getenv("KVP_TEST_COSTS") || (growth > MOST_GROWTH && chore != &quadratic))
		printf("%-26s %5.2f times the instructions for each unit at %u as at %u\n",
		       chore->name, growth, trial->large.size, trial->small.size);
	fflush(stdout);
	return growth <= MOST_GROWTH;
}

static void rerun_under_callgrind(void)
{
	char program[PATH_MAX], counts[PATH_MAX], option[PATH_MAX + 32];
	int status;
	pid_t pid;

	require(realpath("/proc/self/exe", program));
	snprintf(counts, sizeof(counts), "%s/counts-%d", test_dir(), getpid());
	snprintf(option, sizeof(option), "--callgrind-out-file=%s", counts);
	setenv(COUNTS_VARIABLE, counts, 1);
	setenv("CK_RUN_SUITE", "scale", 1);
	setenv("CK_RUN_CASE", "work", 1);
	setenv("CK_FORK", "no", 1);
	setenv("CK_VERBOSITY", "minimal", 1);
	pid = fork();
	if (!pid) {
		execlp("valgrind", "valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no",
		       "--collect-atstart=no", "--read-inline-info=no", "--vgdb=no", option,
		       program, NULL);
		_exit(127);
	}
	require(pid > 0 && waitpid(pid, &status, 0) == pid);
	unlink(counts);
	ck_assert_msg(!status, "the run under valgrind ended with %#x; its output is above",
		      status);
}

START_TEST(test_instructions_grow_no_faster_than_the_work)
{
	static struct trial trials[64];
	uint32_t nr_trials = 0, nr_failed = 0;

	if (!getenv(COUNTS_VARIABLE)) {
		rerun_under_callgrind();
		return;
	}
	/* All are prepared first, since counting makes everything ten times slower still. */
	require(1 + ARRAY_SIZE(corners) + kvp_nr_chores <= ARRAY_SIZE(trials));
	prepare(&trials[nr_trials++], &quadratic);
	for (size_t i = 0; i < ARRAY_SIZE(corners); i++)
		prepare(&trials[nr_trials++], &corners[i]);
	for (uint32_t i = 0; i < kvp_nr_chores; i++)
		if (is_wanted(&kvp_chores[i]))
			prepare(&trials[nr_trials++], &kvp_chores[i]);
	ck_assert_uint_ge(nr_trials, 1 + ARRAY_SIZE(corners) + ARRAY_SIZE(quick_names));
	CALLGRIND_START_INSTRUMENTATION;
	ck_assert(!scales(&trials[0]));
	for (uint32_t i = 1; i < nr_trials; i++)
		nr_failed += !scales(&trials[i]);
	CALLGRIND_STOP_INSTRUMENTATION;
	for (uint32_t i = 0; i < nr_trials; i++) {
		kvp_chore_close(&trials[i].small);
		kvp_chore_close(&trials[i].large);
	}
	ck_assert_uint_eq(nr_failed, 0);
}
END_TEST

void kvp_add_work_tests(Suite *suite)
{
	tcase_add_test(test_case(suite, "work"), test_instructions_grow_no_faster_than_the_work);
}
#else
void kvp_add_work_tests(Suite *suite)
{
	(void)suite;
	kvp_skip_tests(1, "counting instructions takes valgrind, and a build without sanitizers");
}
#endif
