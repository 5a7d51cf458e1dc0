/* suite.c - the store's suite. CK_RUN_CASE picks one file of it. */
#include "tests/store/cases.h"
#include "tests/support/test.h"

Suite *kvp_store_suite(void)
{
	Suite *suite = suite_create("store");

	store_add_values(test_case(suite, "values"));
	store_add_faults(test_case(suite, "faults"));
	store_add_scarcity(test_case(suite, "scarcity"));
	store_add_file(test_case(suite, "file"));
	store_add_threads(test_case(suite, "threads"));
	store_add_cuts(test_case(suite, "cuts"));
	store_add_fixture(test_case(suite, "fixture"));
	if (HUNTING_RACES)
		kvp_skip_tests(2,
			       "the store's file on space, and its longest value, which are slow "
			       "under TSan and give it no further race to find");
	else
		store_add_space(test_case(suite, "space"));
	return suite;
}
