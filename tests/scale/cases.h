/* cases.h - the parts of the scale suite. */
#ifndef KVP_TESTS_SCALE_CASES_H
#define KVP_TESTS_SCALE_CASES_H

#include "tests/support/test.h"

void kvp_add_work_tests(Suite *suite);
void kvp_add_memory_tests(Suite *suite);
void kvp_add_stint_tests(Suite *suite);
void kvp_add_limit_tests(Suite *suite);

#endif
