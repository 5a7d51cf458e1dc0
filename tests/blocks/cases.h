/* cases.h - the cases of the blocks suite, one for each file. */
#ifndef KVP_TESTS_BLOCKS_CASES_H
#define KVP_TESTS_BLOCKS_CASES_H

#include "tests/blocks/client.h"

void add_block_value_tests(TCase *tcase);
void add_block_storage_tests(TCase *tcase);
void add_block_disk_fault_tests(TCase *tcase);
void add_block_memory_tests(TCase *tcase);
void add_block_backlog_tests(TCase *tcase);
void add_block_reuse_tests(TCase *tcase);
void add_block_queue_tests(TCase *tcase);
void add_block_argument_tests(TCase *tcase);
void add_block_stress_tests(TCase *tcase);
void add_block_handover_tests(TCase *tcase);

#endif
