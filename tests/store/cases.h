/* cases.h - the parts of the store's suite, a file each. */
#ifndef KVP_TESTS_STORE_CASES_H
#define KVP_TESTS_STORE_CASES_H

#include "tests/suites.h"

void store_add_values(TCase *tcase);
void store_add_space(TCase *tcase);
void store_add_faults(TCase *tcase);
void store_add_scarcity(TCase *tcase);
void store_add_file(TCase *tcase);
void store_add_threads(TCase *tcase);
void store_add_fixture(TCase *tcase);
void store_add_cuts(TCase *tcase);

#endif
