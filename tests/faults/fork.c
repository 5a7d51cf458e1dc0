/* fork.c - the host process forks while the pager is in use. */
#include <sys/wait.h>
#include <unistd.h>

#include "pager/pager.h"
#include "tests/blocks/client.h"
#include "tests/faults/cases.h"
#include "tests/prefix/cases.h"

#define PROMPT_TOKENS 1200
#define VALUE_BYTES (32 * KIB)

#define require_refused(call) require_error(call, -ECHILD, "fork()")

struct inheritance {
	struct rig *rig;
	struct kvp_namespace *space;
	struct kvp_block_queue *queue;
	struct parcel *parcel;
	struct shadow *shadow;
	const struct kvp_mapping *mapping;
};

static float score_nothing(void *context, const struct kvp_arrival *arrival)
{
	(void)context;
	(void)arrival;
	return 0;
}

static void call_on_pager(const struct inheritance *had)
{
	struct kvp_pager *pager = had->rig->pager;
	struct kvp_scorer scorer =
		KVP_INIT(kvp_scorer, .name = "none", .first_score = score_nothing);
	struct kvp_model_desc model = KVP_INIT(kvp_model_desc, .dtype = KVP_F16, .nr_layers = 1,
					       .layers = had->rig->model.layers);
	struct kvp_namespace_desc space = KVP_INIT(kvp_namespace_desc, .weights = { "w", 1 });
	struct kvp_block_batch *batch = &had->parcel->batch;

	require_refused(kvp_pager_set_budget(pager, MIB));
	require_refused(kvp_pager_set_device_budget(pager, MIB));
	require_refused(kvp_pager_stats(pager, &(struct kvp_stats)KVP_INIT(kvp_stats)));
	require_refused(kvp_pager_add_scorer(pager, &scorer));
	require_refused(kvp_model_create(pager, &model, &(struct kvp_model *){ NULL }));
	require_refused(kvp_namespace_open(pager, &space, &(struct kvp_namespace *){ NULL }));
	require_refused(kvp_namespace_invalidate(had->space));
	require_refused(kvp_pager_open_store(pager));
	require_refused(kvp_pager_close_store(pager));
	require_refused(kvp_pager_flush(pager));
	require_refused(kvp_blocks_run(batch));
	require_refused(kvp_block_queue_create(pager, &(struct kvp_block_queue *){ NULL }));
	require_refused(kvp_block_queue_submit(had->queue, batch));
	require_refused(kvp_block_queue_reap(had->queue, &batch, 1, -1));
}

static void call_on_sequence(const struct inheritance *had)
{
	struct kvp_seq *seq = had->shadow->seq, *other;
	const struct kvp_mapping *mapping;
	uint32_t count;

	require_refused(kvp_seq_create(had->rig->model.handle, NULL, &other));
	require_refused(kvp_seq_fork(seq, &other));
	require_refused(kvp_seq_truncate(seq, 0));
	require_refused(kvp_seq_set_stream(seq, NULL));
	require_refused(kvp_seq_stats(seq, &(struct kvp_seq_stats)KVP_INIT(kvp_seq_stats)));
	require_refused(kvp_seq_advise(seq, KVP_ADVICE_PAGEOUT));
	require_refused(kvp_seq_pin(seq));
	require_refused(kvp_step_begin(seq, 1, NULL));
	require_refused(shadow_append(had->shadow, 0, 0));
	require_refused(probe_layer(&had->shadow, 1, 0, 1));
	require_refused(kvp_step_commit(seq));
	require_refused(kvp_step_commit_deferred(seq));
	require_refused(kvp_step_abort(seq));
	require_refused(kvp_step_observed_queries(seq, &count));
	require_refused(kvp_step_select(seq, 1, &count, &count));
	require_refused(kvp_seq_compress(seq));
	require_refused(kvp_seq_expect_prompt(seq, 0));
	require_refused(shadow_check_read(had->shadow, 0, 0, 1));
	require_refused(kvp_seq_read_head(seq, 0, 0, 0, NULL, NULL, NULL, &count));
	require_refused(kvp_seq_read_tokens(seq, 0, 1, &(int32_t){ 0 }));
	require_refused(kvp_seq_map(seq, 0, &mapping));
	require_refused(kvp_seq_set_namespace(seq, had->space));
	require_refused(kvp_seq_set_media(seq, 0, NULL));
	require_refused(shadow_match(had->shadow, PROMPT_TOKENS));
	require_refused(kvp_seq_publish(seq, UINT32_MAX, KVP_REUSE_UNKNOWN, NULL));
}

/* As a child's exit handlers and finalizers would. */
static void free_everything(const struct inheritance *had)
{
	kvp_seq_unmap(had->shadow->seq, had->mapping);
	kvp_seq_unpin(had->shadow->seq);
	kvp_seq_free(had->shadow->seq);
	kvp_block_queue_free(had->queue);
	kvp_namespace_close(had->space);
	kvp_model_free(had->rig->model.handle);
	kvp_pager_close(had->rig->pager);
}

static void use_own_pager(void)
{
	struct rig *rig = rig_open(RIG_CPU, 256 * KIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 300);

	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}

/* The child inherits a lock that nobody will release. The last index is attached to a daemon. */
START_TEST(test_a_child_is_refused_every_call_and_can_open_a_pager_of_its_own)
{
	int32_t *prompt = prefix_prompt(0, PROMPT_TOKENS);
	struct inheritance had;
	pid_t child;
	int status;

	prefix_use_folder();
	if (_i == RIG_DEFERRED)
		prefix_use_daemon("--ram 32M", PATIENT_NS);
	had.rig = rig_open(_i % RIG_DEFERRED, MIB, 12 * MIB);
	had.space = prefix_space(had.rig, "weights");
	had.parcel = parcel_fill(parcel_create(had.space, KVP_BLOCK_PUT, 0, 2, VALUE_BYTES), 1);
	had.shadow = prefix_shadow(&had.rig->model, had.space, NULL, prompt);
	require_ok(kvp_block_queue_create(had.rig->pager, &had.queue));
	prefix_serve(had.shadow, PROMPT_TOKENS);
	/* The mapping leaves no room to write the prefix through. */
	require_ok(kvp_pager_flush(had.rig->pager));
	require_ok(kvp_seq_map(had.shadow->seq, 0, &had.mapping));
	require_ok(kvp_block_queue_submit(had.queue, &had.parcel->batch));
	pthread_mutex_lock(&had.rig->pager->lock);
	child = fork();
	if (!child) {
		call_on_pager(&had);
		call_on_sequence(&had);
		free_everything(&had);
		use_own_pager();
		_exit(0);
	}
	pthread_mutex_unlock(&had.rig->pager->lock);
	require(waitpid(child, &status, 0) == child && !status);
	client_land(had.queue);
	require_ok(kvp_pager_flush(had.rig->pager));
	ck_assert_uint_eq(get_range(had.space, 0, 0, 2, 1, VALUE_BYTES), 2);
	kvp_seq_unmap(had.shadow->seq, had.mapping);
	probe_all(had.shadow);
	shadow_free(had.shadow);
	parcel_free(had.parcel);
	rig_close(had.rig);
	free(prompt);
}
END_TEST

void add_fork_tests(TCase *tcase)
{
	if (IS_SANITIZED)
		kvp_skip_tests(
			NR_RIG_KINDS,
			"fork(): a child that inherits a sanitizer's locked allocator hangs");
	else
		tcase_add_loop_test(
			tcase, test_a_child_is_refused_every_call_and_can_open_a_pager_of_its_own,
			0, NR_RIG_KINDS);
}
