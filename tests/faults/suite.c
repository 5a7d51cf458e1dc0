/* suite.c - the suite for random operations and for faults. CK_RUN_CASE picks a part. */
#include "tests/faults/cases.h"
#include "tests/latent/fixture.h"
#include "tests/prefix/cases.h"

static void tear_down(void)
{
	fixture_close();
	prefix_teardown();
}

static TCase *faults_case(Suite *suite, const char *name)
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, NULL, tear_down);
	return tcase;
}

Suite *kvp_faults_suite(void)
{
	Suite *suite = suite_create("faults");

	add_mixed_thread_tests(faults_case(suite, "mixed-threads"));
	if (HUNTING_RACES) {
		kvp_skip_tests(
			4,
			"whole cases of the faults suite, which give TSan no further race to find");
		return suite;
	}
	add_mixed_tests(faults_case(suite, "mixed"));
	add_sweep_tests(faults_case(suite, "sweeps"));
	add_host_tests(faults_case(suite, "host"));
	add_fork_tests(faults_case(suite, "fork"));
	return suite;
}
