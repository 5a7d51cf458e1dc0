/* suite.c - the suite for growth with size, and for limits. */
#include "tests/scale/cases.h"

Suite *kvp_scale_suite(void)
{
	Suite *suite = suite_create("scale");

	kvp_add_stint_tests(suite);
	if (HUNTING_RACES) {
		kvp_skip_tests(3,
			       "whole files of the scale suite, which give TSan no race to find");
		return suite;
	}
	kvp_add_work_tests(suite);
	kvp_add_memory_tests(suite);
	kvp_add_limit_tests(suite);
	return suite;
}
