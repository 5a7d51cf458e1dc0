/* cases.h - the parts of the policy suite. */
#ifndef KVP_TESTS_POLICY_CASES_H
#define KVP_TESTS_POLICY_CASES_H

#include "tests/policy/stage.h"

void add_spec_tests(TCase *tcase);
void add_baseline_tests(TCase *tcase);
void add_scissorhands_tests(TCase *tcase);
void add_snapkv_tests(TCase *tcase);
void add_cascade_tests(TCase *tcase);
void add_fastgen_tests(TCase *tcase);
void add_pyramid_tests(TCase *tcase);
void add_quantizer_tests(TCase *tcase);
void add_position_tests(TCase *tcase);
void add_scorer_tests(TCase *tcase);
void add_bound_tests(TCase *tcase);
void add_attention_tests(TCase *tcase);
void add_lifecycle_tests(TCase *tcase);
void add_extreme_tests(TCase *tcase);
void add_auto_tests(TCase *tcase);
void add_pressure_tests(TCase *tcase);
void add_lag_tests(TCase *tcase);
void add_inflight_tests(TCase *tcase);
void add_stress_tests(TCase *tcase);

#endif
