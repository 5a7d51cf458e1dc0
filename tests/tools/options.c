/* options.c - what the command line turns into. */
#include <stdlib.h>

#include "base/util.h"
#include "cli/text.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/load/config.h"
#include "tools/load/distribution.h"

#define PARSE(...) parse((char *[]){ "load", __VA_ARGS__, NULL })

static struct kvp_load_config parse(char **argv)
{
	struct kvp_load_config config;
	int argc = 0, status;

	while (argv[argc])
		argc++;
	ck_assert(kvp_load_config_parse(&config, argc, argv, &status));
	return config;
}

START_TEST(test_values_are_read_in_both_spellings_with_units)
{
	struct kvp_load_config config =
		PARSE("--ram=1.5GiB", "--context", "4k", "--seconds=250ms", "--think", "2m",
		      "--seed", "18446744073709551615", "--fork-rate=.25", "--disk=a=b",
		      "--output-dist", "LogNormal", "--json", "--turns=2", "--turns=3");

	ck_assert_uint_eq(config.ram_bytes, 1536 * MIB);
	ck_assert_uint_eq(config.context, 4096);
	ck_assert_double_eq(config.seconds, 0.25);
	ck_assert_double_eq(config.think_seconds, 120);
	ck_assert_uint_eq(config.seed, UINT64_MAX);
	ck_assert_double_eq(config.fork_rate, 0.25);
	ck_assert_str_eq(config.disk_dir, "a=b");
	ck_assert_int_eq(config.output_dist, KVP_DIST_LOGNORMAL);
	ck_assert(config.json);
	ck_assert_uint_eq(config.nr_turns, 3);
}
END_TEST

START_TEST(test_default_model_is_smollm2_in_f16)
{
	struct kvp_load_config config = PARSE("--quiet");

	ck_assert_str_eq(kvp_geometry_describe(&config.geometry).text,
			 "30 layers, 9/3 heads of 64, f16");
	ck_assert_uint_eq(kvp_geometry_token_bytes(&config.geometry), 768);
}
END_TEST

START_TEST(test_geometry_options_override_the_preset_in_any_order)
{
	struct kvp_load_config config =
		PARSE("--window=0", "--dtype=f32", "--model=Gemma-2-2B", "--head-dim=80");

	ck_assert_str_eq(kvp_geometry_describe(&config.geometry).text,
			 "26 layers, 8/4 heads of 80, f32, cap 50");
}
END_TEST

START_TEST(test_gemma_alternates_windows)
{
	const struct kvp_geometry *gemma = kvp_geometry_find("gemma-2-2b");

	ck_assert_uint_eq(kvp_geometry_first_visible(gemma, 0, 4095), 0);
	ck_assert_uint_eq(kvp_geometry_first_visible(gemma, 0, 4096), 1);
	ck_assert_uint_eq(kvp_geometry_first_visible(gemma, 1, 9000), 0);
	ck_assert_uint_eq(kvp_geometry_first_visible(gemma, 2, 9000), 4905);
}
END_TEST

START_TEST(test_workers_follow_threads_and_batches)
{
	ck_assert_uint_eq(PARSE("--threads=2", "--sequences=64").nr_workers, 2);
	ck_assert_uint_eq(PARSE("--threads=8", "--sequences=8", "--batch=4").nr_workers, 2);
	ck_assert_uint_eq(PARSE("--threads=4", "--workers=4", "--sequences=8").batch, 2);
}
END_TEST

static const struct {
	const char *text, *printed, *in_json;
} escapes[] = {
	{ "plain \"é€😀\"", "plain \"é€😀\"", "plain \"é€😀\"" },
	{ "a\033[2J\n", "a\\x1b[2J\\x0a", "a\033[2J\n" },
	{ "\xc2\x9b", "\\xc2\\x9b", "\xc2\x9b" },
	{ "\xff-\xe2\x82", "\\xff-\\xe2\\x82", "\\xff-\\xe2\\x82" },
	{ "\xc0\xaf", "\\xc0\\xaf", "\\xc0\\xaf" },
	{ "\xed\xa0\x80", "\\xed\\xa0\\x80", "\\xed\\xa0\\x80" },
	{ "\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80", "\\xf4\\x90\\x80\\x80" },
};

START_TEST(test_any_bytes_become_harmless_text)
{
	json_t *string = kvp_text_json(escapes[_i].text);
	char printed[64];
	FILE *out = fmemopen(printed, sizeof(printed), "w");

	kvp_text_print(out, escapes[_i].text);
	fclose(out);
	ck_assert_str_eq(printed, escapes[_i].printed);
	ck_assert_pstr_eq(json_string_value(string), escapes[_i].in_json);
	json_decref(string);
}
END_TEST

START_TEST(test_help_and_version_go_to_stdout)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 0, "--version");
	ck_assert_str_eq(child.out, "kvpager " KVP_VERSION "\n");
	kvp_child_run(&child, 0, "--help");
	assert_contains(child.out, "  load ");
	kvp_child_run(&child, 0, "load --context 77 --help");
	assert_contains(child.out, "--context TOKENS        mean prompt length (default 1024)");
	assert_contains(child.out, "llama-3-8b");
	ck_assert_str_eq(child.err, "");
}
END_TEST

static const struct {
	const char *line, *complaint;
} misuses[] = {
	{ "", "Usage: kvpager COMMAND" },
	{ "lode", "unknown command 'lode'" },
	{ "load extra", "unexpected argument 'extra'" },
	{ "load --rams 1M", "unknown option '--rams'; choose from --ram --disk" },
	{ "load --json --ram", "--ram needs a value" },
	{ "load --disk --json", "--disk needs a value" },
	{ "load --disk=", "--disk needs a value" },
	{ "load --json=yes", "--json takes no value" },
	{ "load --ram lots", "expected a size" },
	{ "load --ram 0", "the least is 1" },
	{ "load --sequences -1", "the least is 1" },
	{ "load --sequences 2.5", "expected a whole number" },
	{ "load --context 99999999999999999999", "the most is" },
	{ "load --seconds nan", "expected seconds" },
	{ "load --seconds 1e999", "expected seconds" },
	{ "load --seed -1", "expected a whole number" },
	{ "load --seed 18446744073709551616", "expected a whole number" },
	{ "load --fork-rate 1.5", "the most is 1" },
	{ "load --dtype int3", "choose from f32, f16, bf16" },
	{ "load --model gpt5\033", "'gpt5\\x1b': choose from smollm2-135m, " },
	{ "load --policy lucky", "exact" },
	{ "load --policy h2o:window=3", "recent" },
	{ "load --policy custom:scorer=lucky", "marks" },
	{ "load --kernel mmx", "scalar" },
	{ "load --disk DIR --io-engine aio", "io_uring" },
	{ "load --disk /dev/null/swap --json", "/dev/null/swap" },
	{ "load --disk-size 1G", "--disk-size needs --disk" },
	{ "load --kv-heads 4", "multiple of --kv-heads" },
	{ "load --page-tokens 24", "16" },
	{ "load --softcap 1e-50", "--softcap must be" },
	{ "load --threads 2 --workers 3", "cannot exceed --threads" },
};

START_TEST(test_bad_usage_exits_2_and_says_why)
{
	struct kvp_child child = { 0 };

	kvp_child_run(&child, 2, misuses[_i].line);
	assert_contains(child.err, misuses[_i].complaint);
	ck_assert_str_eq(child.out, "");
}
END_TEST

TCase *kvp_options_case(void)
{
	TCase *tcase = tcase_create("options");

	tcase_add_test(tcase, test_values_are_read_in_both_spellings_with_units);
	tcase_add_test(tcase, test_default_model_is_smollm2_in_f16);
	tcase_add_test(tcase, test_geometry_options_override_the_preset_in_any_order);
	tcase_add_test(tcase, test_gemma_alternates_windows);
	tcase_add_test(tcase, test_workers_follow_threads_and_batches);
	tcase_add_loop_test(tcase, test_any_bytes_become_harmless_text, 0, ARRAY_SIZE(escapes));
	tcase_add_test(tcase, test_help_and_version_go_to_stdout);
	tcase_add_loop_test(tcase, test_bad_usage_exits_2_and_says_why, 0, ARRAY_SIZE(misuses));
	return tcase;
}
