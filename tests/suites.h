/* suites.h - the Check suites. */
#ifndef KVP_TESTS_SUITES_H
#define KVP_TESTS_SUITES_H

#include <check.h>

#ifdef __SANITIZE_THREAD__
#define HUNTING_RACES 1
#else
#define HUNTING_RACES 0
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define IS_SANITIZED 1
#else
#define IS_SANITIZED 0
#endif

/* Check has no skipping. A suite that leaves tests out says how many, and why. */
void kvp_skip_tests(int nr_tests, const char *reason);
/* Marks a case that needs the CUDA plug-in. @tags include "cuda". */
void kvp_tag_cuda_case(TCase *tcase, const char *name, const char *tags);

Suite *kvp_page_suite(void);
Suite *kvp_rope_suite(void);
Suite *kvp_summaries_suite(void);
void kvp_add_backend_suites(SRunner *runner);
Suite *kvp_slots_suite(void);
Suite *kvp_swap_suite(void);
Suite *kvp_reuse_suite(void);
Suite *kvp_store_suite(void);
Suite *kvp_arguments_suite(void);
Suite *kvp_sequence_suite(void);
Suite *kvp_attend_suite(void);
Suite *kvp_reclaim_suite(void);
Suite *kvp_pin_suite(void);
Suite *kvp_failure_suite(void);
Suite *kvp_stress_suite(void);
Suite *kvp_tiers_suite(void);
Suite *kvp_prefix_suite(void);
Suite *kvp_blocks_suite(void);
Suite *kvp_native_suite(void);
Suite *kvp_cuda_suite(void);
Suite *kvp_policy_suite(void);
Suite *kvp_recall_suite(void);
Suite *kvp_latent_suite(void);
Suite *kvp_faults_suite(void);
Suite *kvp_scale_suite(void);
Suite *kvp_tools_suite(void);
Suite *kvp_daemon_suite(void);
Suite *kvp_resp_suite(void);
Suite *kvp_remote_suite(void);

#endif
