/* suite.c - the block interface. CK_RUN_CASE picks a file. */
#include "tests/blocks/cases.h"

Suite *kvp_blocks_suite(void)
{
	Suite *suite = suite_create("blocks");

	add_block_value_tests(client_case(suite, "values"));
	add_block_storage_tests(client_case(suite, "storage"));
	add_block_disk_fault_tests(client_case(suite, "faults"));
	add_block_memory_tests(client_case(suite, "memory"));
	add_block_backlog_tests(client_case(suite, "backlog"));
	add_block_reuse_tests(client_case(suite, "reuse"));
	add_block_queue_tests(client_case(suite, "queues"));
	add_block_argument_tests(client_case(suite, "arguments"));
	add_block_stress_tests(client_case(suite, "stress"));
	add_block_handover_tests(client_case(suite, "handover"));
	return suite;
}
