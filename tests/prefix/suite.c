/* suite.c - the suite for prefixes, and its requests. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "blockstore/store/store.h"
#include "tests/prefix/cases.h"

static char folder[PATH_MAX / 2], parent[PATH_MAX / 4];
static struct test_daemon attached;

void prefix_use_folder(void)
{
	snprintf(parent, sizeof(parent), "%s", test_dir());
	snprintf(folder, sizeof(folder), "%s/prefix-XXXXXX", parent);
	require(mkdtemp(folder) && !setenv("KVP_TEST_DIR", folder, 1));
}

const char *prefix_store_path(void)
{
	static char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", folder, KVP_STORE_FILE);
	return path;
}

struct test_daemon *prefix_use_daemon(const char *flags, uint64_t deadline_ns)
{
	daemon_prepare(&attached, NULL);
	daemon_start(&attached, flags);
	rig_use_daemon(attached.socket, deadline_ns);
	return &attached;
}

void prefix_teardown(void)
{
	if (*attached.dir) {
		rig_use_daemon(NULL, 0);
		daemon_finish(&attached);
		*attached.dir = '\0';
	}
	if (!*folder)
		return;
	unlink(prefix_store_path());
	require_msg(!rmdir(folder), "the folder holds more than the store");
	setenv("KVP_TEST_DIR", parent, 1);
	*folder = '\0';
}

struct kvp_namespace *prefix_space(const struct rig *rig, const char *weights)
{
	struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { weights, strlen(weights) });
	struct kvp_namespace *space;

	require_ok(kvp_namespace_open(rig->pager, &desc, &space));
	return space;
}

int32_t *prefix_prompt(uint32_t seed, uint32_t nr_tokens)
{
	int32_t *ids = test_alloc(nr_tokens, sizeof(*ids));

	for (uint32_t i = 0; i < nr_tokens; i++)
		ids[i] = (int32_t)((seed + 1) << 16 | i);
	return ids;
}

struct shadow *prefix_shadow(const struct rig_model *model, struct kvp_namespace *space,
			     const char *policy, const int32_t *script)
{
	struct shadow *shadow = shadow_create_lossy(model, policy);

	shadow->script = script;
	require_ok(kvp_seq_set_namespace(shadow->seq, space));
	return shadow;
}

uint32_t prefix_match(struct shadow *shadow, uint32_t nr_tokens)
{
	require_ok(shadow_match(shadow, nr_tokens));
	return shadow->nr_tokens;
}

uint32_t prefix_publish(const struct shadow *shadow)
{
	uint32_t nr_published;

	require_ok(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_UNKNOWN, &nr_published));
	return nr_published;
}

uint32_t prefix_serve(struct shadow *shadow, uint32_t nr_tokens)
{
	uint32_t nr_matched = prefix_match(shadow, nr_tokens);

	while (shadow->nr_tokens < nr_tokens) {
		require_ok(shadow_grow(shadow, kvp_min(nr_tokens - shadow->nr_tokens, 200)));
		prefix_publish(shadow);
	}
	return nr_matched;
}

uint32_t prefix_request(struct rig *rig, struct kvp_namespace *space, const int32_t *prompt,
			uint32_t nr_tokens)
{
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);
	uint32_t nr_matched = prefix_serve(shadow, nr_tokens);

	if (nr_matched)
		probe_all(shadow);
	shadow_free(shadow);
	return nr_matched;
}

uint32_t prefix_peek(struct rig *rig, struct kvp_namespace *space, const int32_t *prompt,
		     uint32_t nr_tokens)
{
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);
	uint32_t nr_matched = prefix_match(shadow, nr_tokens);

	probe_all(shadow);
	shadow_free(shadow);
	return nr_matched;
}

uint32_t prefix_peek_anew(const int32_t *prompt, uint32_t nr_tokens)
{
	struct rig *rig = rig_open(RIG_CPU, 16 * MIB, RIG_NO_DISK);
	uint32_t nr_matched = prefix_peek(rig, prefix_space(rig, "weights"), prompt, nr_tokens);

	rig_close(rig);
	return nr_matched;
}

Suite *kvp_prefix_suite(void)
{
	Suite *suite = suite_create("prefix");

	add_prefix_sharing_tests(suite);
	add_key_tests(suite);
	add_budget_tests(suite);
	add_restart_tests(suite);
	add_prefix_failure_tests(suite);
	add_lossy_prefix_tests(suite);
	add_attached_tests(suite);
	add_outage_tests(suite);
	add_prefix_stress_tests(suite);
	return suite;
}
