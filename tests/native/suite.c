/* suite.c - the native protocol. CK_RUN_CASE picks a file. */
#include "tests/native/fixture.h"

Suite *kvp_native_suite(void)
{
	Suite *suite = suite_create("native");

	add_native_wire_tests(test_case(suite, "wire"));
	add_native_block_tests(test_case(suite, "batches"));
	add_native_memory_tests(test_case(suite, "windows"));
	add_native_outage_tests(test_case(suite, "outages"));
	add_native_tenant_tests(test_case(suite, "tenants"));
	add_native_rogue_tests(test_case(suite, "rogues"));
	add_native_liar_tests(test_case(suite, "liars"));
	return suite;
}
