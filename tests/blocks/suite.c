/* suite.c - the block interface. CK_RUN_CASE picks a file. */
#include "tests/blocks/cases.h"

Suite *kvp_blocks_suite(void)
{
	Suite *suite = suite_create("blocks");

	add_block_value_tests(client_case(suite, "values"));
	return suite;
}
