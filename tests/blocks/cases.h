/* cases.h - the cases of the blocks suite, one for each file. */
#ifndef KVP_TESTS_BLOCKS_CASES_H
#define KVP_TESTS_BLOCKS_CASES_H

#include "tests/blocks/client.h"

void add_block_value_tests(TCase *tcase);

#endif
