/* cases.h - the parts of the recall suite. */
#ifndef KVP_TESTS_RECALL_CASES_H
#define KVP_TESTS_RECALL_CASES_H

#include "tests/recall/scene.h"

void add_recall_attention_tests(TCase *tcase);
void add_recall_choice_tests(TCase *tcase);
void add_recall_memory_tests(TCase *tcase);
void add_recall_failure_tests(TCase *tcase);
void add_recall_stress_tests(TCase *tcase);
void add_recall_thread_tests(TCase *tcase);

#endif
