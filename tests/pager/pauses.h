/* pauses.h - a case of the reclaim suite. */
#ifndef KVP_TESTS_PAGER_PAUSES_H
#define KVP_TESTS_PAGER_PAUSES_H

#include "tests/support/test.h"

void kvp_add_pause_tests(Suite *suite);

#endif
