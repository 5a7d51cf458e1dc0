/* errands.c - short uses of the whole library, which a fault may strike anywhere.
 */
#include <unistd.h>

#include "tests/blocks/client.h"
#include "tests/faults/trial.h"

#define PAGE_TOKENS TRIAL_PAGE_TOKENS
#define PROMPT_BLOCKS 2
#define NR_VALUES 2
#define RECONNECT_POLL_US 10000
/* Of a slab, and of pages of their own. The last ones go straight to the store. */
static const uint64_t value_lengths[] = { 300, 20000, 12288 };

static struct kvp_namespace *space;
static int32_t prompt[(PROMPT_BLOCKS + 1) * PAGE_TOKENS];
static uint32_t version, salt;

static struct shadow *create(const char *policy)
{
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = policy);
	struct shadow *shadow = test_alloc(0, sizeof(*shadow));
	struct policy_name name;

	if (*policy == ',') {
		name = fixture_policy(projections, policy);
		options.policy = name.text;
	}
	*shadow = (struct shadow){ .model = &scene.model, .ids = test_alloc(0, sizeof(int32_t)) };
	attempt(kvp_seq_create(scene.model.handle, &options, &shadow->seq));
	return shadow;
}

static void retire(struct shadow *shadow)
{
	verify_tokens(shadow);
	shadow_free(shadow);
}

/* Two queries are enough to have a prefill's rows, and are quick to check. */
static int attend(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t layer,
		  uint32_t nr_queries, void *unused)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);

	(void)unused;
	return manner_attend(shadows, nr_shadows, call, kvp_min(nr_queries, 2),
			     &(struct manner){ 0 }, verify_item);
}

static void step(struct shadow *const *shadows, uint32_t nr_shadows, uint32_t nr_tokens)
{
	attempt(probe_forward(shadows, nr_shadows, nr_tokens, attend, NULL));
	probe_commit(shadows, nr_shadows);
	trial_validate();
}

static void open_space(void)
{
	struct kvp_namespace_desc desc = KVP_INIT(kvp_namespace_desc, .weights = { "weights", 7 },
						  .salt = { &salt, sizeof(salt) });

	attempt(kvp_namespace_open(scene.rig->pager, &desc, &space));
}

static float score_all_alike(void *context, const struct kvp_arrival *arrival)
{
	(void)context;
	(void)arrival;
	return 1;
}

static void open_everything(const struct errand *errand)
{
	struct kvp_scorer scorer =
		KVP_INIT(kvp_scorer, .name = "alike", .first_score = score_all_alike);
	struct kvp_block_queue *queue;

	trial_start_fault();
	trial_open();
	attempt(kvp_pager_add_scorer(scene.rig->pager, &scorer));
	open_space();
	attempt(kvp_block_queue_create(scene.rig->pager, &queue));
	retire(create(errand->policy));
	trial_close();
}

static int list_head(const struct shadow *shadow)
{
	struct kvp_kept_token *tokens = test_alloc(shadow->nr_tokens, sizeof(*tokens));
	float *keys = test_alloc(shadow->nr_tokens, scene.model.layers->key_dim * sizeof(*keys));
	uint32_t count;
	int err =
		kvp_seq_read_head(shadow->seq, 0, 0, shadow->nr_tokens, tokens, keys, NULL, &count);

	require(err || count == shadow->nr_tokens || verify_may_forget(shadow));
	free(tokens);
	free(keys);
	return err;
}

static void page_out(const struct shadow *shadow)
{
	attempt(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
}

static void use_sequences(const struct errand *errand)
{
	const uint32_t length = 4 * PAGE_TOKENS + 1 + test_seed(0) % PAGE_TOKENS;
	const struct kvp_mapping *mapping;
	struct shadow *pair[2];

	trial_open();
	trial_start_fault();
	pair[0] = create(errand->policy);
	step(pair, 1, length);
	attempt(shadow_fork(pair[0], &pair[1]));
	page_out(pair[0]);
	page_out(pair[1]);
	step(pair, 2, 1);
	page_out(pair[0]);
	attempt(list_head(pair[0]));
	retire(pair[0]);
	if (!verify_may_forget(pair[1]))
		require_ok(shadow_truncate(pair[1], length - PAGE_TOKENS));
	page_out(pair[1]);
	attempt(kvp_seq_advise(pair[1]->seq, KVP_ADVICE_WILLNEED));
	step(&pair[1], 1, PAGE_TOKENS);
	attempt(kvp_seq_compress(pair[1]->seq));
	attempt(rig_set_budget(scene.rig, 700 * KIB));
	page_out(pair[1]);
	if (!strcmp(errand->policy, "exact")) {
		attempt(shadow_check_read(pair[1], 0, 0, length));
		page_out(pair[1]);
		attempt(kvp_seq_map(pair[1]->seq, 0, &mapping));
		kvp_seq_unmap(pair[1]->seq, mapping);
		page_out(pair[1]);
	}
	attempt(kvp_seq_pin(pair[1]->seq));
	retire(pair[1]);
	trial_close();
}

/* More than RAM holds, so that steps reclaim, and attention streams. */
static void outgrow_ram(const struct errand *errand)
{
	struct shadow *shadow;

	trial_open();
	require_ok(rig_set_budget(scene.rig, 96 * KIB));
	shadow = create(errand->policy);
	trial_start_fault();
	for (int i = 0; i < 2; i++)
		step(&shadow, 1, 110 + test_seed(0) % PAGE_TOKENS);
	ck_assert_uint_lt(shadow_stats(shadow).resident_bytes, shadow_stats(shadow).page_bytes);
	retire(shadow);
	trial_close();
}

/* Empties the cache in memory. A store that has stopped writing says so as it closes. */
static void reopen_store(void)
{
	int err = kvp_pager_close_store(scene.rig->pager);

	if (err)
		trial_excuse("kvp_pager_close_store()", err);
	attempt(kvp_pager_open_store(scene.rig->pager));
}

static void make_durable(void (*write)(void))
{
	int err;

	write();
	err = (kvp_error_set("%s", ""), kvp_pager_flush(scene.rig->pager));
	if (!err)
		return;
	trial_excuse("kvp_pager_flush()", err);
	if (trial_may_have_stopped_the_store())
		reopen_store();
	write();
	require_ok(kvp_pager_flush(scene.rig->pager));
}

static void restart(void)
{
	trial_close();
	trial_open();
	open_space();
}

/* Once the fault is over, all that is written reaches the store. */
static void recover_with(void (*write)(void))
{
	trial_end_fault();
	if (trial_may_have_stopped_the_store())
		reopen_store();
	make_durable(write);
	require_ok(kvp_pager_close_store(scene.rig->pager));
	require_ok(kvp_pager_open_store(scene.rig->pager));
}

/* Returns the blocks that matched. */
static uint32_t serve(const char *policy)
{
	const uint32_t length = PROMPT_BLOCKS * PAGE_TOKENS + 3;
	struct shadow *shadow = create(policy);
	uint32_t nr_matched;

	for (size_t i = 0; i < ARRAY_SIZE(prompt); i++)
		prompt[i] = (int32_t)(test_seed((int)i) >> 33);
	shadow->script = prompt;
	attempt(kvp_seq_set_namespace(shadow->seq, space));
	attempt(kvp_seq_set_media(shadow->seq, 5, &(struct kvp_bytes){ "image", 5 }));
	attempt(shadow_match(shadow, length));
	nr_matched = shadow->nr_tokens;
	step(&shadow, 1, length - nr_matched);
	attempt(kvp_seq_publish(shadow->seq, UINT32_MAX, KVP_REUSE_UNKNOWN, NULL));
	retire(shadow);
	return nr_matched / PAGE_TOKENS;
}

static void serve_exactly(void)
{
	serve("exact");
}

static void share_prefixes(const struct errand *errand)
{
	trial_open();
	open_space();
	trial_start_fault();
	make_durable(serve_exactly);
	serve(errand->policy);
	reopen_store();
	serve(errand->policy);
	serve_exactly();
	recover_with(serve_exactly);
	require(serve("exact") == PROMPT_BLOCKS);
	trial_close();
}

static int run_queued(struct kvp_block_batch *batch)
{
	struct kvp_block_queue *queue;
	int err = kvp_block_queue_create(scene.rig->pager, &queue);

	if (err)
		return err;
	err = kvp_block_queue_submit(queue, batch);
	require(err || kvp_block_queue_reap(queue, &batch, 1, -1) == 1);
	kvp_block_queue_free(queue);
	return err;
}

/* For the values of each length, in a way of their own. Returns how many a get found. */
static uint32_t run_all(enum kvp_block_op op)
{
	uint32_t nr_hits = 0;

	for (size_t i = 0; i < ARRAY_SIZE(value_lengths); i++) {
		struct parcel *parcel =
			parcel_create(space, op, i * NR_VALUES, NR_VALUES, value_lengths[i]);

		parcel_fill(parcel, op == KVP_BLOCK_PUT ? version : ~version);
		parcel->batch.flags = i == 2 ? KVP_BLOCKS_DIRECT : 0;
		attempt((i == 1 ? run_queued : kvp_blocks_run)(&parcel->batch));
		require(op == KVP_BLOCK_GET || parcel->batch.nr_leading == NR_VALUES ||
			inject_has_struck());
		nr_hits += op == KVP_BLOCK_GET ? parcel_check(parcel, version) : 0;
		parcel_free(parcel);
	}
	return nr_hits;
}

static void put_next_version(void)
{
	version++;
	run_all(KVP_BLOCK_PUT);
}

static void replace_values(const struct errand *errand)
{
	(void)errand;
	trial_open();
	open_space();
	put_next_version();
	trial_start_fault();
	make_durable(put_next_version);
	run_all(KVP_BLOCK_GET);
	restart();
	run_all(KVP_BLOCK_GET);
	recover_with(put_next_version);
	require(run_all(KVP_BLOCK_GET) == NR_VALUES * ARRAY_SIZE(value_lengths));
	trial_close();
}

/* A fault may cost the connection, which the pager makes again in its own time. */
static void use_daemon(const struct errand *errand)
{
	struct shadow *shadow;

	salt++;
	trial_start_fault();
	trial_open();
	open_space();
	put_next_version();
	run_all(KVP_BLOCK_GET);
	serve_exactly();
	require(!kvp_pager_flush(scene.rig->pager) || inject_has_struck());
	serve(errand->policy);
	shadow = create("exact");
	step(&shadow, 1, PAGE_TOKENS);
	page_out(shadow);
	step(&shadow, 1, 1);
	retire(shadow);
	trial_end_fault();
	for (put_next_version(); run_all(KVP_BLOCK_GET) < NR_VALUES * ARRAY_SIZE(value_lengths);
	     put_next_version())
		usleep(RECONNECT_POLL_US);
	trial_close();
}

static void delete_all(void)
{
	run_all(KVP_BLOCK_DELETE);
}

static void invalidate(void)
{
	int err = (kvp_error_set("%s", ""), kvp_namespace_invalidate(space));

	if (!err)
		return;
	trial_excuse("kvp_namespace_invalidate()", err);
	if (trial_may_have_stopped_the_store())
		reopen_store();
	require_ok(kvp_namespace_invalidate(space));
}

static void end_values(const struct errand *errand)
{
	trial_open();
	open_space();
	make_durable(put_next_version);
	trial_start_fault();
	if (!strcmp(errand->name, "delete"))
		make_durable(delete_all);
	else
		invalidate();
	require(!run_all(KVP_BLOCK_GET));
	reopen_store();
	require(!run_all(KVP_BLOCK_GET));
	trial_close();
}

const struct errand errands[] = {
	{ "open", open_everything, ",recent=0", false },
	{ "exact", use_sequences, "exact", false },
	{ "lossy", use_sequences, "h2o:budget=40,quant=int4", false },
	{ "recalling", use_sequences, "auto:ratio=4,hot=0,tolerance=0.1", false },
	{ "latent", use_sequences, ",recent=3,quant=int8", false },
	{ "outgrow", outgrow_ram, "exact", false },
	{ "prefix", share_prefixes, "keep:quant=int8", false },
	{ "values", replace_values, NULL, false },
	{ "delete", end_values, NULL, false },
	{ "invalidate", end_values, NULL, false },
	{ "auto", use_sequences, "auto:ratio=4,recall=off", false },
	{ "quest", use_sequences, "quest:budget=32,dense=0,ratio=2", false },
	{ "kivi", use_sequences, "kivi:residual=16", false },
	{ "zipcache", use_sequences, "zipcache", false },
	{ "snapkv", use_sequences, "ada-snapkv:budget=40,window=2,stride=8", false },
	{ "fastgen", use_sequences, "fastgen:recovery=0.5", false },
	{ "cascade", use_sequences, "cascade:budget=40,positions=original", false },
	{ "recalled-prefix", share_prefixes, "auto:ratio=4,hot=0", false },
	{ "latent-prefix", share_prefixes, ",recent=0", false },
	{ "attached", use_daemon, "keep:quant=int8", true },
};

const int nr_errands = ARRAY_SIZE(errands);
