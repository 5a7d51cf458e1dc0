/* cases.h - the parts of the faults suite. */
#ifndef KVP_TESTS_FAULTS_CASES_H
#define KVP_TESTS_FAULTS_CASES_H

#include "tests/support/test.h"

void add_mixed_tests(TCase *tcase);
void add_mixed_thread_tests(TCase *tcase);
void add_sweep_tests(TCase *tcase);
void add_fork_tests(TCase *tcase);
void add_host_tests(TCase *tcase);

#endif
