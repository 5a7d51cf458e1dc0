/*
 * suite.c - the same cases for every backend.
 *
 * CK_RUN_SUITE=backend-NAME picks a backend, and CK_RUN_CASE one kind of work.
 */
#include "tests/backend/cases.h"
#include "tests/backend/target.h"

struct variant {
	const char *suite;
	void (*open)(void);
	const char *kernel; /* of a CPU backend */
	bool is_cuda;
};

static const struct {
	const char *name;
	void (*add_tests)(struct group *group);
	const char *cuda_tags; /* for the runs of make test-cuda */
	enum {
		ON_ANY,
		ON_DEVICES,
		ON_CPUS
	} runs;
} groups[] = {
	{ "copy", add_copy_tests, "cuda eager", ON_ANY },
	{ "device", add_device_tests, "cuda eager races", ON_DEVICES },
	{ "store", add_page_tests, "cuda", ON_ANY },
	{ "move", add_move_tests, "cuda", ON_ANY },
	{ "quant", add_quant_tests, "cuda", ON_ANY },
	{ "decode", add_decode_tests, "cuda", ON_ANY },
	{ "prefill", add_prefill_tests, "cuda", ON_ANY },
	{ "batch", add_batch_tests, "cuda", ON_ANY },
	{ "tiles", add_tile_tests, "cuda", ON_ANY },
	{ "small", add_small_tests, "cuda eager races", ON_DEVICES },
	{ "lanes", add_lane_tests, "cuda races", ON_ANY },
	{ "algebra", add_algebra_tests, "cuda", ON_ANY },
	{ "widening", add_widening_tests, NULL, ON_CPUS },
	{ "sharing", add_sharing_tests, NULL, ON_CPUS },
};

void add_loop_test(struct group *group, const TTest *test, int nr_loops)
{
	group->nr_tests += nr_loops;
	if (group->tcase)
		tcase_add_loop_test(group->tcase, test, 0, nr_loops);
}

/* The plug-in is loaded only in a test's own process: CUDA does not survive fork(). */
static const char *why_missing(const struct variant *variant)
{
	const char *plugin = getenv("KVPAGER_CUDA_PLUGIN");
	const struct kvp_kernel *kernel;

	if (variant->is_cuda && (!plugin || !*plugin))
		return "backend-cuda: KVPAGER_CUDA_PLUGIN is not set";
	if (HUNTING_RACES && variant->kernel && !strcmp(variant->kernel, "scalar") &&
	    !kvp_kernel_find("avx2", &kernel))
		return "backend-scalar under TSan: its threads meet as those of backend-avx2 do";
	if (variant->kernel && kvp_kernel_find(variant->kernel, &kernel))
		return kvp_error_message();
	return NULL;
}

static void add_suite(SRunner *runner, const struct variant *variant)
{
	const char *missing = why_missing(variant);
	Suite *suite = suite_create(variant->suite);
	struct group group = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(groups); i++) {
		if (groups[i].runs == (variant->kernel ? ON_DEVICES : ON_CPUS))
			continue;
		if (!missing) {
			group.tcase = test_case(suite, groups[i].name);
			tcase_add_checked_fixture(group.tcase, variant->open, target_close);
			if (variant->is_cuda)
				kvp_tag_cuda_case(group.tcase, groups[i].name, groups[i].cuda_tags);
		}
		groups[i].add_tests(&group);
	}
	if (missing)
		kvp_skip_tests(group.nr_tests, missing);
	srunner_add_suite(runner, suite);
}

void kvp_add_backend_suites(SRunner *runner)
{
	static const struct variant variants[] = {
		{ "backend-scalar", target_open_scalar, "scalar", false },
		{ "backend-avx2", target_open_avx2, "avx2", false },
		{ "backend-deferred", target_open_deferred, NULL, false },
		{ "backend-cuda", target_open_cuda, NULL, true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(variants); i++)
		add_suite(runner, &variants[i]);
}
