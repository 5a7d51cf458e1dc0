/* suite.c - the faults suite. */
#include "tests/support/test.h"

Suite *kvp_faults_suite(void)
{
	return suite_create("faults");
}
