/* suite.c - the suite for kvpagerd's RESP port. */
#include "tests/resp/client.h"

Suite *kvp_resp_suite(void)
{
	Suite *suite = suite_create("resp");

	resp_add_command_tests(suite);
	resp_add_parser_tests(suite);
	resp_add_storage_tests(suite);
	resp_add_pressure_tests(suite);
	resp_add_tenant_tests(suite);
	resp_add_program_tests(suite);
	resp_add_oracle_tests(suite);
	return suite;
}
