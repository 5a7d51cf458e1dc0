/* suite.c - the suite for policies that recall. CK_RUN_CASE picks a part. */
#include "tests/recall/cases.h"

static const struct {
	const char *name;
	void (*add_tests)(TCase *tcase);
} lone_parts[] = {
	{ "recall-attention", add_recall_attention_tests },
	{ "recall-choice", add_recall_choice_tests },
	{ "recall-memory", add_recall_memory_tests },
	{ "recall-failures", add_recall_failure_tests },
	{ "recall-stress", add_recall_stress_tests },
};

Suite *kvp_recall_suite(void)
{
	Suite *suite = suite_create("recall");

	add_recall_thread_tests(rig_case(suite, "recall-threads", scene_close));
	if (HUNTING_RACES) {
		kvp_skip_tests(ARRAY_SIZE(lone_parts),
			       "whole files of the recall suite, which give "
			       "TSan no further race to find");
		return suite;
	}
	for (size_t i = 0; i < ARRAY_SIZE(lone_parts); i++)
		lone_parts[i].add_tests(rig_case(suite, lone_parts[i].name, scene_close));
	return suite;
}
