/* suite.c - the store's suite. CK_RUN_CASE picks one file of it. */
#include "tests/store/cases.h"
#include "tests/support/test.h"

Suite *kvp_store_suite(void)
{
	Suite *suite = suite_create("store");

	store_add_values(test_case(suite, "values"));
	store_add_cuts(test_case(suite, "cuts"));
	return suite;
}
