/* suite.c - the scale suite. */
#include "tests/support/test.h"

Suite *kvp_scale_suite(void)
{
	return suite_create("scale");
}
