/* load.c - kvpager load, end to end, when all goes well. */
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/latent/fixture.h"
#include "tests/suites.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/load/geometry.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED
#endif
#endif

/* Both layers of one token of --model tiny. */
#define TINY_TOKEN_BYTES 512

static struct kvp_child child;
static json_t *report;

static void release(void)
{
	json_decref(report);
	report = NULL;
	child = (struct kvp_child){ 0 };
}

static double number(const char *key)
{
	return kvp_json_number(report, key);
}

/* What holds for every run that succeeds. */
static void check_report(void)
{
	double nr_layers, nr_probes;

	json_decref(report);
	report = kvp_child_json(&child);
	nr_layers = kvp_json_number(json_object_get(report, "geometry"), "layers");
	ck_assert(json_is_true(json_object_get(report, "ok")));
	ck_assert_double_eq(number("mismatches"), 0);
	ck_assert_double_gt(number("sequences_audited"), 0);
	nr_probes = json_is_true(json_object_get(report, "recalls")) ? 2 * nr_layers : nr_layers;
	ck_assert_double_eq(number("verified_probes"), number("sequences_audited") * nr_probes);
	ck_assert_double_gt(number("verified"), number("verified_probes"));
	ck_assert_double_le(number("resident_peak_bytes"), number("budget_bytes"));
}

__attribute__((format(printf, 1, 2))) static void load(const char *format, ...)
{
	char line[1024] = "load --json ";
	size_t len = strlen(line);
	va_list args;

	va_start(args, format);
	vsnprintf(line + len, sizeof(line) - len, format, args);
	va_end(args);
	kvp_child_run(&child, 0, line);
	check_report();
}

/*
 * Runs twice as long each time until @key reaches @least, so that a test can wait
 * for an event without assuming how fast the machine is.
 */
static void load_until(const char *key, double least, const char *options)
{
	unsigned int ms = 300;

	do {
		load("%s --seconds %ums", options, ms);
		ms *= 2;
	} while (number(key) < least);
}

static const char *const engines[] = { "auto", "threads" };

START_TEST(test_oversubscribed_load_holds_and_verifies_every_sequence)
{
	load("--model tiny --ram 1M --disk DIR --io-engine %s --sequences 8 --context 1024 "
	     "--seconds 0 --threads 2",
	     engines[_i]);
	ck_assert_double_eq(number("logical_peak_bytes"), 8 * 1025 * TINY_TOKEN_BYTES);
	ck_assert_double_eq(number("budget_bytes"), MIB);
	ck_assert_double_eq(number("sequences_audited"), 8);
	ck_assert_double_eq(number("verified_steps"), 8);
	ck_assert_double_eq(number("tokens_decoded"), 8);
	ck_assert_double_gt(number("pages_spilled"), 0);
	ck_assert_double_gt(number("serving_pages_faulted"), 0);
	ck_assert_double_gt(number("pages_faulted"), number("serving_pages_faulted"));
	ck_assert_double_ge(number("swap_peak_bytes"), number("logical_peak_bytes") - MIB);
	ck_assert_double_gt(number("disk_writes"), 0);
	ck_assert_double_lt(number("disk_writes"), number("pages_spilled"));
	ck_assert(json_is_boolean(json_object_get(report, "direct_io")));
	ck_assert_double_eq(number("compress_ns"), 0);
	if (!strcmp(engines[_i], "threads"))
		ck_assert_str_eq(kvp_json_text(report, "io_engine"), "threads");
	else if (strcmp(kvp_json_text(report, "io_engine"), "io_uring") != 0)
		assert_contains(child.err, "io_uring"); /* a fallback is announced */
}
END_TEST

START_TEST(test_turns_forks_and_truncations_stay_correct_on_disk)
{
	char options[512];

	snprintf(options, sizeof(options),
		 "--model tiny --ram 512K --disk DIR --sequences 12 --context 150 --output 5 "
		 "--context-dist uniform --output-dist exponential --turns 2 --follow-up 20 "
		 "--think 5ms --idle-advice %s --fork-rate 0.5 --truncate-rate 0.3 --chunk 50 "
		 "--verify-rate 0.2 --threads 3 --workers 3",
		 _i ? "pageout" : "cold");
	load_until("sequences_finished", 16, options);
	ck_assert_double_ge(number("turns"), 2 * number("sequences_finished"));
	ck_assert_double_ge(number("sequences_audited"), number("sequences_finished"));
	ck_assert_double_gt(number("forks"), 0);
	ck_assert_double_gt(number("truncations"), 0);
	ck_assert_double_gt(number("pages_copied"), 0);
	ck_assert_double_gt(number("pages_faulted"), 0);
	ck_assert_double_lt(number("serving_seconds"), number("decode_seconds"));
}
END_TEST

START_TEST(test_odd_geometry_with_windows_stays_correct)
{
	char options[512];

	snprintf(
		options, sizeof(options),
		"--model tiny --layers 3 --q-heads 6 --kv-heads 2 --head-dim 21 --value-dim 11 "
		"--dtype bf16 --window 40 --full-every 3 --softcap 5 --page-tokens 16 --context 90 "
		"--output 30 --sequences 4 --fork-rate 0.5 --truncate-rate 0.9 --verify-rate 1 %s",
		_i ? "--trim-windows" : "--audit sample");
	load_until("sequences_finished", 12, options);
	ck_assert_double_eq(number("verified_steps"), number("tokens_decoded"));
	ck_assert_double_gt(number("forks"), 0);
	ck_assert_double_gt(number("truncations"), 0);
}
END_TEST

START_TEST(test_sequence_outlives_the_room_in_its_history)
{
	load_until("sequences_finished", 1,
		   "--model tiny --sequences 1 --context 8 --output 1500 --truncate-rate 0.1");
	ck_assert_double_gt(number("truncations"), 20);
}
END_TEST

START_TEST(test_forks_go_on_when_all_sequences_end_together)
{
	load_until("sequences_started", 40,
		   "--model tiny --sequences 4 --context 64 --output 1 --fork-rate 1 --threads 1");
	ck_assert_double_gt(number("forks"), number("sequences_started") / 2);
}
END_TEST

START_TEST(test_arrivals_start_from_one_sequence)
{
	load("--model tiny --context 64 --arrival-rate 0.0001 --seconds 50ms");
	ck_assert_double_eq(number("sequences_started"), 1);

	load_until("sequences_finished", 20,
		   "--model tiny --context 64 --output 3 --sequences 4 --arrival-rate 500");
	ck_assert_double_le(number("logical_peak_bytes"), 4 * 67 * TINY_TOKEN_BYTES);
	ck_assert_double_ge(kvp_json_number(json_object_get(report, "first_token_ms"), "count"),
			    19);
}
END_TEST

START_TEST(test_threads_are_shared_between_workers_and_attention)
{
	static const int workers[] = { 1, 2, 4 };
	const json_t *step_ms;

	load("--model tiny --ram 1M --disk DIR --sequences 5 --context 1000 --seconds 0.2 "
	     "--threads 4 --workers %d",
	     workers[_i]);
	step_ms = json_object_get(report, "step_ms");
	ck_assert_double_eq(number("workers"), workers[_i]);
	ck_assert_double_ge(kvp_json_number(step_ms, "count") * number("batch"),
			    number("tokens_decoded"));
	ck_assert_double_le(kvp_json_number(step_ms, "p50"), kvp_json_number(step_ms, "p99"));
	ck_assert_double_eq_tol(number("tokens_per_second") * number("serving_seconds"),
				number("tokens_decoded"), number("tokens_decoded") / 1000);
}
END_TEST

START_TEST(test_every_preset_runs)
{
	for (const struct kvp_geometry *preset = kvp_geometry_presets; preset->name; preset++) {
		load("--model %s --layers 2 --sequences 1 --context 40 --seconds 0 --kernel scalar",
		     preset->name);
		ck_assert_str_eq(kvp_json_text(report, "model"), preset->name);
		ck_assert_str_eq(kvp_json_text(report, "kernel"), "scalar");
	}
}
END_TEST

static const char *const lossy_policies[] = {
	"auto:ratio=3",
	"keep:kquant=int8,vquant=int2",
	"streaming:budget=70",
	"h2o:budget=100,quant=int4",
	"tova:budget=50",
	"snapkv:ratio=2",
	"pyramidkv:budget=80",
	"ada-snapkv:budget=128,quant=int8",
	"ada-pyramid:budget=100",
	"scissorhands:budget=64,window=32",
	"cascade:budget=100,sinks=4",
	"fastgen:recovery=0.6",
	"zipcache",
	"kivi",
	"custom:scorer=marks,budget=64",
	"quest:budget=64,dense=1,ratio=2",
	"pyramidinfer:keep=0.5",
};

/* cskv and lorc, which need a file. */
#define NR_PROJECTING_POLICIES 2

/* Every second one has a disk, and too little RAM. */
START_TEST(test_lossy_policy_stays_correct_through_turns_forks_and_truncations)
{
	static const char *const dtypes[] = { "f16", "bf16", "f32" };
	char options[512];

	ck_assert_ptr_null(
		kvp_policy_name(1 + ARRAY_SIZE(lossy_policies) + NR_PROJECTING_POLICIES));
	snprintf(options, sizeof(options),
		 "--policy %s --model tiny --dtype %s --sequences 5 --context 300 --output 8 "
		 "--turns 2 --follow-up 40 --think 1ms --fork-rate 0.5 --truncate-rate 0.3 "
		 "--chunk 128 --verify-rate 0.2 --threads 2 --workers 2 %s",
		 lossy_policies[_i], dtypes[_i % 3],
		 _i % 2 ? "--ram 512K --disk DIR --idle-advice pageout" : "");
	load_until("sequences_finished", 3, options);
	ck_assert_double_gt(number("tokens_evicted") + number("pages_quantized") +
				    number("tokens_archived"),
			    0);
	ck_assert_double_gt(number("truncations") + number("drafts"), 0);
	ck_assert_double_gt(number("verified_policy"), number("sequences_finished"));
	ck_assert_double_eq(number("compressions_failed"), 0);
	ck_assert_double_gt(number("compress_ns"), 0);
	ck_assert_int_eq(number("pages_faulted") > 0, _i % 2);
}
END_TEST

START_TEST(test_a_policy_that_projects_stays_correct_on_disk)
{
	struct rig_model tiny = fixture_model(2, KVP_F16);
	struct projections *made = projections_create(&tiny, "cskv", 32, 24);
	char options[PATH_MAX + 512];

	snprintf(options, sizeof(options),
		 "--policy %s --model tiny --sequences 5 --context 300 --output 8 --turns 2 "
		 "--follow-up 40 --think 1ms --fork-rate 0.5 --truncate-rate 0.3 --chunk 128 "
		 "--verify-rate 0.2 --threads 2 --workers 2 --ram 768K --disk DIR "
		 "--idle-advice pageout",
		 fixture_policy(made, ",quant=int8").text);
	load_until("sequences_finished", 3, options);
	projections_free(made);
	ck_assert_double_gt(number("pages_quantized"), 0);
	ck_assert_double_gt(number("pages_faulted"), 0);
	ck_assert_double_eq(number("tokens_evicted") + number("compressions_failed"), 0);
}
END_TEST

START_TEST(test_recall_loses_no_token_and_refuses_no_truncation)
{
	static const char *const setups[] = {
		"--policy auto:ratio=6,tolerance=0.03 --dtype f32 --ram 2M",
		"--policy auto:tolerance=0.1 --ram 768K --window 300 --full-every 2 --trim-windows",
		"--policy auto:ratio=4,tolerance=0 --dtype f32 --ram 2M",
	};
	char options[512];

	snprintf(options, sizeof(options),
		 "%s --model tiny --disk DIR --sequences 4 --context 900 --output 6 --turns 2 "
		 "--think 1ms --fork-rate 0.5 --truncate-rate 0.4 --chunk 128 --verify-rate 0.3 "
		 "--threads 2 --workers 2",
		 setups[_i]);
	load_until("truncations", 1, options);
	ck_assert_double_eq(number("truncations_refused") + number("tokens_evicted"), 0);
	ck_assert_double_gt(number("tokens_archived"), 0);
	ck_assert_double_gt(number("pages_faulted"), 0);
	ck_assert_int_eq(number("skipped_mass") > 0, _i < 2);
	ck_assert_double_eq_tol(number("refault_bytes_per_token") * number("recall_tokens"),
				number("refault_bytes"), 1 + number("refault_bytes") / 1000);
}
END_TEST

START_TEST(test_refused_truncations_become_speculative_steps)
{
	char options[512];

	snprintf(options, sizeof(options),
		 "--policy h2o:budget=48 --model tiny --context 100 --output 20 --sequences 2 "
		 "--window 70 --full-every 2 --truncate-rate 0.5 --fork-rate 0.5 %s",
		 _i ? "--trim-windows" : "");
	load_until("sequences_finished", 4, options);
	ck_assert_double_gt(number("drafts"), 0);
	ck_assert_double_ge(number("truncations_refused"), number("drafts"));
}
END_TEST

START_TEST(test_lossy_policy_holds_more_than_ram_without_a_disk)
{
	static const char *const policies[] = { "auto", "snapkv:ratio=6", "keep:quant=int2" };

	load("--policy %s --model tiny --ram 2M --sequences 8 --context 1024 --seconds 0 "
	     "--threads 1",
	     policies[_i]);
	ck_assert_double_eq(number("logical_peak_bytes"), 8 * 1025 * TINY_TOKEN_BYTES);
	ck_assert_double_gt(number("compression"), _i == 1 ? 6 : 2.7);
}
END_TEST

START_TEST(test_chunk_larger_than_ram_is_split_under_a_lossy_policy)
{
	load("--policy h2o:budget=64 --model tiny --ram 512K --sequences 1 --context 1500 "
	     "--chunk 2k --seconds 0");
	ck_assert_double_eq(number("tokens_prefilled"), 1500);
	ck_assert_double_gt(number("steps_refused"), 0);
}
END_TEST

START_TEST(test_report_says_what_a_policy_saved)
{
	kvp_child_run(&child, 0,
		      "load --policy streaming:budget=100,quant=int4 --model tiny --context 299 "
		      "--sequences 1 --seconds 0");
	assert_contains(child.out, "times against a dense 16-bit cache");
	assert_contains(child.out, "evicted      800 tokens");
}
END_TEST

START_TEST(test_seed_decides_the_load)
{
	static const int seeds[] = { 5, 5, 6 };
	double tokens[3], errors[3];

	for (int i = 0; i < 3; i++) {
		load("--model tiny --context 200 --context-dist lognormal --seconds 0 --threads 1 "
		     "--seed %d",
		     seeds[i]);
		tokens[i] = number("tokens_prefilled");
		errors[i] = number("worst_error");
	}
	ck_assert(tokens[0] == tokens[1] && errors[0] == errors[1]);
	ck_assert(tokens[0] != tokens[2] && errors[0] != errors[2]);
}
END_TEST

START_TEST(test_path_stays_text_in_both_reports)
{
	child.disk_suffix = "\"\\\n\033\xff";
	load("--model tiny --disk DIR --context 16 --seconds 0");
	assert_contains(kvp_json_text(report, "disk"), "\"\\\n\033\\xff");

	kvp_child_run(&child, 0, "load --model tiny --disk DIR --context 16 --seconds 0");
	assert_contains(child.out, "\"\\\\x0a\\x1b\\xff");
}
END_TEST

START_TEST(test_report_goes_to_stdout_and_progress_to_stderr)
{
	kvp_child_run(&child, 0, "load --model tiny --context 64 --seconds 0");
	assert_contains(child.out, "tokens/s");
	assert_contains(child.out, "p99");
	assert_contains(child.out, "8 of 8 sequences");
	assert_contains(child.out, "result       ok\n");
	assert_contains(child.err, "\ndecode ");
	ck_assert_ptr_null(strchr(child.err, '\r'));

	kvp_child_run(&child, 0, "load --model tiny --context 64 --seconds 0 --quiet");
	ck_assert_str_eq(child.err, "");
}
END_TEST

START_TEST(test_progress_on_a_terminal_is_one_line_and_is_erased)
{
	int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
	char screen[4096] = "";
	size_t len = 0;
	ssize_t got;

	ck_assert(terminal >= 0 && !grantpt(terminal) && !unlockpt(terminal));
	child.stderr_path = ptsname(terminal);
	setenv("TERM", "xterm", 1);
	load("--model tiny --context 64 --seconds 0");
	while ((got = read(terminal, screen + len, sizeof(screen) - 1 - len)) > 0)
		len += got;
	close(terminal);
	assert_contains(screen, "\r\033[Kdecode ");
	ck_assert_ptr_null(strchr(screen, '\n'));
	ck_assert_str_eq(strrchr(screen, '\r'), "\r\033[K");
}
END_TEST

START_TEST(test_signal_ends_the_run_with_a_report)
{
	kvp_child_start(&child, "load --json --model tiny --context 256 --output 1M --seconds 1h");
	kvp_child_await(&child, "decode ");
	ck_assert(!kill(child.pid, _i ? SIGTERM : SIGINT));
	kvp_child_finish(&child, 0);
	check_report();
	ck_assert(json_is_true(json_object_get(report, "interrupted")));
	ck_assert_double_eq(number("sequences_audited"), 8);
}
END_TEST

#ifndef SANITIZED
START_TEST(test_process_stays_near_its_budget_with_twenty_times_as_much_cache)
{
	load("--ram 16M --disk DIR --sequences 4 --context 4096 --seconds 0 --threads 2 "
	     "--workers 2 --audit sample");
	ck_assert_double_gt(number("logical_peak_bytes"), 20 * 16 * MIB);
	ck_assert_uint_le(child.peak_rss_bytes, (16 + 8) * MIB);
	ck_assert_double_eq_tol(number("peak_rss_bytes"), child.peak_rss_bytes, 2 * MIB);
}
END_TEST
#endif

TCase *kvp_load_case(void)
{
	TCase *tcase = tcase_create("load");

	tcase_add_checked_fixture(tcase, NULL, release);
	tcase_add_loop_test(tcase, test_oversubscribed_load_holds_and_verifies_every_sequence, 0,
			    ARRAY_SIZE(engines));
	tcase_add_loop_test(tcase, test_turns_forks_and_truncations_stay_correct_on_disk, 0, 2);
	tcase_add_loop_test(tcase, test_odd_geometry_with_windows_stays_correct, 0, 2);
	tcase_add_test(tcase, test_sequence_outlives_the_room_in_its_history);
	tcase_add_test(tcase, test_forks_go_on_when_all_sequences_end_together);
	tcase_add_test(tcase, test_arrivals_start_from_one_sequence);
	tcase_add_loop_test(tcase, test_threads_are_shared_between_workers_and_attention, 0, 3);
	tcase_add_test(tcase, test_every_preset_runs);
	tcase_add_loop_test(tcase,
			    test_lossy_policy_stays_correct_through_turns_forks_and_truncations, 0,
			    ARRAY_SIZE(lossy_policies));
	tcase_add_test(tcase, test_a_policy_that_projects_stays_correct_on_disk);
	tcase_add_loop_test(tcase, test_recall_loses_no_token_and_refuses_no_truncation, 0, 3);
	tcase_add_loop_test(tcase, test_refused_truncations_become_speculative_steps, 0, 2);
	tcase_add_loop_test(tcase, test_lossy_policy_holds_more_than_ram_without_a_disk, 0, 3);
	tcase_add_test(tcase, test_chunk_larger_than_ram_is_split_under_a_lossy_policy);
	tcase_add_test(tcase, test_report_says_what_a_policy_saved);
	tcase_add_test(tcase, test_seed_decides_the_load);
	tcase_add_test(tcase, test_path_stays_text_in_both_reports);
	tcase_add_test(tcase, test_report_goes_to_stdout_and_progress_to_stderr);
	if (access("/dev/pts/ptmx", F_OK))
		kvp_skip_tests(1, "there are no pseudo-terminals to show progress on");
	else
		tcase_add_test(tcase, test_progress_on_a_terminal_is_one_line_and_is_erased);
	tcase_add_loop_test(tcase, test_signal_ends_the_run_with_a_report, 0, 2);
#ifndef SANITIZED
	tcase_add_test(tcase, test_process_stays_near_its_budget_with_twenty_times_as_much_cache);
#else
	kvp_skip_tests(1, "a sanitizer's own memory would count in peak RSS");
#endif
	return tcase;
}
