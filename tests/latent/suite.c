/* suite.c - the suite for latents, projected or expanded by the engine. CK_RUN_CASE picks a part.
 */
#include "tests/latent/cases.h"

static const struct {
	const char *name;
	void (*add_tests)(TCase *tcase);
} lone_parts[] = {
	{ "projected", add_projected_tests },
	{ "latent-memory", add_latent_memory_tests },
	{ "projection-files", add_projection_file_tests },
	{ "expansion", add_expansion_tests },
	{ "goldfinch", add_goldfinch_tests },
	{ "latent-stress", add_latent_stress_tests },
};

Suite *kvp_latent_suite(void)
{
	Suite *suite = suite_create("latent");

	add_latent_thread_tests(rig_case(suite, "latent-threads", fixture_close));
	if (HUNTING_RACES) {
		kvp_skip_tests(ARRAY_SIZE(lone_parts),
			       "whole files of the latent suite, which give "
			       "TSan no further race to find");
		return suite;
	}
	for (size_t i = 0; i < ARRAY_SIZE(lone_parts); i++)
		lone_parts[i].add_tests(rig_case(suite, lone_parts[i].name, fixture_close));
	return suite;
}
