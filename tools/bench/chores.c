/* chores.c - the public operations, each as a piece of work that can be set at any size. */
#include "tools/bench/chores.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"

#define NR_LAYERS 2
#define HEAD_DIM 32
#define TOKEN_BYTES ((uint64_t)NR_LAYERS * 2 * HEAD_DIM * sizeof(uint16_t))
#define PAGE_TOKENS KVP_CHORE_PAGE_TOKENS
#define CHUNK_TOKENS 256
#define SHORT_TOKENS 40
/* Above the floor of a lossy policy. */
#define LOSSY_TOKENS 136
#define DECODED_TOKENS 32
#define BLOCK_BYTES 1024
#define BASE_RAM_BYTES (256 * KIB)

/* ---- Steps ---- */

static struct kvp_tensor noise(void)
{
	static uint16_t halves[CHUNK_TOKENS * HEAD_DIM];

	/* Between a half and one, of either sign. */
	for (size_t i = 0; !halves[ARRAY_SIZE(halves) - 1]; i++)
		halves[i] = 0x3800 | (kvp_mix64(i) & 0x83ff);
	return (struct kvp_tensor){ halves, HEAD_DIM, HEAD_DIM, KVP_F16, KVP_MEMORY_HOST };
}

static int attend(struct kvp_seq *seq, uint32_t layer)
{
	float output[HEAD_DIM];
	const struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = 1, .seq = seq, .queries = noise(),
			 .output = { output, HEAD_DIM, HEAD_DIM, KVP_F32, KVP_MEMORY_HOST });

	return kvp_attend(&call, &item, 1);
}

static int step(struct kvp_seq *seq, uint32_t nr_tokens, const int32_t *token_ids, bool attends)
{
	const struct kvp_tensor rows = noise();
	int err = kvp_step_begin(seq, nr_tokens, token_ids);

	for (uint32_t layer = 0; !err && layer < NR_LAYERS; layer++) {
		err = kvp_seq_append(seq, layer, nr_tokens, &rows, &rows);
		if (!err && attends)
			err = attend(seq, layer);
	}
	return err ? err : kvp_step_commit(seq);
}

static int create_seq(struct kvp_chore_site *site, struct kvp_seq **out)
{
	const struct kvp_seq_options options = KVP_INIT(
		kvp_seq_options, .flags = site->chore->seq_flags, .policy = site->chore->policy);
	int err = kvp_seq_create(site->model, &options, out);

	return err || !site->space ? err : kvp_seq_set_namespace(*out, site->space);
}

int kvp_chore_add_seq(struct kvp_chore_site *site, uint32_t nr_tokens)
{
	struct kvp_seq **seq = &site->seqs[site->nr_seqs];
	int err = create_seq(site, seq);

	if (!err)
		err = kvp_seq_expect_prompt(*seq, nr_tokens);
	for (uint32_t done = 0; !err && done < nr_tokens; done += CHUNK_TOKENS)
		err = step(*seq, kvp_min(nr_tokens - done, CHUNK_TOKENS),
			   site->token_ids + (site->space ? site->nr_seqs : 0) + done,
			   site->chore->policy && nr_tokens - done <= CHUNK_TOKENS);
	site->nr_seqs++;
	site->work_bytes += nr_tokens * TOKEN_BYTES;
	return err;
}

static int open_space(struct kvp_chore_site *site)
{
	const struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { "chores", 6 });

	return kvp_namespace_open(site->pager, &desc, &site->space);
}

/* ---- Many sequences ---- */

static int add_many(struct kvp_chore_site *site)
{
	int err = 0;

	while (!err && site->nr_seqs < site->size)
		err = kvp_chore_add_seq(site, site->chore->policy ? LOSSY_TOKENS : SHORT_TOKENS);
	return err;
}

static int decode_each(struct kvp_chore_site *site)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < 2 * site->nr_seqs; i++)
		err = step(site->seqs[i % site->nr_seqs], 1, NULL, true);
	site->work_bytes += TOKEN_BYTES * 2 * site->nr_seqs * SHORT_TOKENS;
	return err;
}

/* As beam search does. */
static int replace_by_forks(struct kvp_chore_site *site)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < site->nr_seqs; i++) {
		struct kvp_seq *parent = site->seqs[i];

		err = kvp_seq_fork(parent, &site->seqs[i]);
		if (!err)
			err = step(site->seqs[i], 1, NULL, false);
		if (!err)
			kvp_seq_free(parent);
	}
	site->work_bytes += TOKEN_BYTES * site->nr_seqs * SHORT_TOKENS;
	return err;
}

static int rest_all(struct kvp_chore_site *site)
{
	int err = add_many(site);

	for (uint32_t i = 0; !err && i < site->nr_seqs; i++)
		err = kvp_seq_advise(site->seqs[i], KVP_ADVICE_COLD);
	return err;
}

static int publish_each(struct kvp_chore_site *site)
{
	int err = open_space(site);

	for (uint32_t i = 0; !err && i < site->size; i++) {
		err = kvp_chore_add_seq(site, SHORT_TOKENS);
		if (!err)
			err = kvp_seq_publish(site->seqs[i], SHORT_TOKENS, KVP_REUSE_UNKNOWN, NULL);
		kvp_seq_free(site->seqs[i]);
	}
	return err;
}

/* ---- A long context ---- */

static int add_long(struct kvp_chore_site *site)
{
	return kvp_chore_add_seq(site, site->size);
}

/* Counts the tokens that the queries see, which a window keeps constant. */
static int decode_long(struct kvp_chore_site *site)
{
	int err = 0;

	for (int i = 0; !err && i < DECODED_TOKENS; i++)
		err = step(site->seqs[0], 1, NULL, true);
	site->work_bytes += TOKEN_BYTES * DECODED_TOKENS *
			    (site->chore->window ? site->chore->window : site->size);
	return err;
}

/* None of this should notice the context. */
static int draft_and_take_back(struct kvp_chore_site *site)
{
	struct kvp_seq_stats stats = KVP_INIT(kvp_seq_stats);
	struct kvp_seq *seq = site->seqs[0];
	int err = 0;

	for (uint32_t i = 0; !err && i < DECODED_TOKENS; i++) {
		err = step(seq, 8, site->token_ids, false);
		if (!err)
			err = kvp_seq_stats(seq, &stats);
		if (!err)
			err = kvp_seq_truncate(seq, stats.nr_tokens - 5);
		if (!err)
			err = kvp_seq_publish(seq, stats.nr_tokens, KVP_REUSE_UNKNOWN, NULL);
	}
	site->work_bytes += TOKEN_BYTES * DECODED_TOKENS * 8;
	return err;
}

static int fork_and_free(struct kvp_chore_site *site)
{
	int err = kvp_seq_fork(site->seqs[0], &site->seqs[1]);

	kvp_seq_free(site->seqs[0]);
	kvp_seq_free(site->seqs[1]);
	site->work_bytes += TOKEN_BYTES * site->size;
	return err;
}

static int page_out_and_map(struct kvp_chore_site *site)
{
	const struct kvp_mapping *mapping;
	int err = kvp_seq_advise(site->seqs[0], KVP_ADVICE_PAGEOUT);

	if (!err)
		err = kvp_seq_pin(site->seqs[0]);
	if (!err)
		err = kvp_seq_map(site->seqs[0], 0, &mapping);
	if (!err)
		kvp_seq_unmap(site->seqs[0], mapping);
	site->work_bytes += TOKEN_BYTES * site->size;
	return err;
}

static int read_back(struct kvp_chore_site *site)
{
	uint16_t halves[PAGE_TOKENS * HEAD_DIM];
	const struct kvp_tensor rows = { halves, HEAD_DIM, HEAD_DIM, KVP_F16, KVP_MEMORY_HOST };
	int err = 0;

	for (uint32_t first = 0; !err && first + PAGE_TOKENS <= site->size; first += PAGE_TOKENS)
		err = kvp_seq_read(site->seqs[0], 0, first, PAGE_TOKENS, &rows, &rows);
	site->work_bytes += TOKEN_BYTES / NR_LAYERS * site->size;
	return err;
}

static int publish_long(struct kvp_chore_site *site)
{
	int err = open_space(site);

	if (!err)
		err = add_long(site);
	return err ? err : kvp_seq_publish(site->seqs[0], site->size, KVP_REUSE_UNKNOWN, NULL);
}

static int publish_and_match(struct kvp_chore_site *site)
{
	const struct kvp_prompt prompt =
		KVP_INIT(kvp_prompt, .nr_tokens = site->size, .token_ids = site->token_ids);
	uint32_t nr_matched = 0;
	int err = publish_long(site);

	kvp_seq_free(site->seqs[0]);
	if (!err)
		err = create_seq(site, &site->seqs[0]);
	if (!err)
		err = kvp_seq_match(site->seqs[0], &prompt, &nr_matched);
	if (!err && nr_matched + PAGE_TOKENS < site->size)
		err = kvp_fail(-EIO, "only %u of %u tokens were matched", nr_matched, site->size);
	return err;
}

/* Every other page of RAM is free, so that giving arenas back takes compaction. */
static int fragment(struct kvp_chore_site *site)
{
	int err = kvp_chore_add_seq(site, 0);

	if (!err)
		err = kvp_chore_add_seq(site, 0);
	for (uint32_t i = 0; !err && i < 2 * site->size / PAGE_TOKENS; i++)
		err = step(site->seqs[i % 2], PAGE_TOKENS, NULL, false);
	kvp_seq_free(site->seqs[1]);
	return err;
}

static int shrink_budget(struct kvp_chore_site *site)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	int err = kvp_pager_set_budget(site->pager,
				       BASE_RAM_BYTES + TOKEN_BYTES * site->size * 3 / 2);

	if (!err)
		err = kvp_pager_stats(site->pager, &stats);
	/* How many have to move depends on whether the arenas change their size. */
	site->work_bytes += stats.pages_migrated * PAGE_TOKENS * TOKEN_BYTES / NR_LAYERS;
	return err || site->work_bytes ? err : kvp_fail(-EIO, "no page was moved");
}

/* ---- Many blocks ---- */

static int run_blocks(struct kvp_chore_site *site, enum kvp_block_op op, uint32_t first_key)
{
	char value[BLOCK_BYTES] = { 0 };
	const struct kvp_segment segment = { value, sizeof(value) };
	uint32_t key = first_key;
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = { &key, sizeof(key) },
					      .segments = &segment, .nr_segments = 1);
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = op, .space = site->space,
						.items = &item, .nr_items = 1);
	int err = 0;

	for (; !err && key < first_key + site->size; key++) {
		err = kvp_blocks_run(&batch);
		/* A cache that is too small for all of them may decline any. */
		if (!err && item.status && !site->chore->ram_bytes_each)
			err = kvp_fail(item.status, "block %u has the status %d", key, item.status);
	}
	site->work_bytes += (uint64_t)BLOCK_BYTES * site->size;
	return err;
}

static int put_all(struct kvp_chore_site *site)
{
	int err = open_space(site);

	return err ? err : run_blocks(site, KVP_BLOCK_PUT, 0);
}

static int put_others(struct kvp_chore_site *site)
{
	return run_blocks(site, KVP_BLOCK_PUT, site->size);
}

static int look_up_and_delete(struct kvp_chore_site *site)
{
	int err = run_blocks(site, KVP_BLOCK_PROBE, 0);

	if (!err)
		err = run_blocks(site, KVP_BLOCK_GET, 0);
	return err ? err : run_blocks(site, KVP_BLOCK_DELETE, 0);
}

static int invalidate_and_refill(struct kvp_chore_site *site)
{
	int err = kvp_namespace_invalidate(site->space);

	return err ? err : run_blocks(site, KVP_BLOCK_PUT, 0);
}

/* ---- The list ---- */

#define NR_SEQS 32
#define NR_TOKENS 2048
#define NR_BLOCKS 512

const struct kvp_chore kvp_chores[] = {
	{ "sequences: create", NULL, add_many, .size = NR_SEQS },
	{ "sequences: decode", add_many, decode_each, .size = NR_SEQS },
	{ "sequences: fork", add_many, replace_by_forks, .size = NR_SEQS },
	{ "sequences: publish", NULL, publish_each, .size = NR_SEQS, .ram_bytes_each = 4096 },
	{ "sequences: spilled", add_many, decode_each, .size = NR_SEQS, .ram_bytes_each = 4096,
	  .has_disk = true },
	{ "sequences: cold", rest_all, decode_each, .size = NR_SEQS, .ram_bytes_each = 4096,
	  .has_disk = true },
	{ "sequences: pressed", add_many, decode_each, "auto", NR_SEQS / 2,
	  .ram_bytes_each = 32768 },
	{ "sequences: archived", add_many, decode_each, "auto", NR_SEQS / 2,
	  .ram_bytes_each = 24576, .has_disk = true },
	{ "context: prefill", NULL, add_long, .size = NR_TOKENS },
	{ "context: spill", NULL, add_long, .size = NR_TOKENS, .ram_bytes_each = 32,
	  .has_disk = true },
	{ "context: decode", add_long, decode_long, .size = NR_TOKENS / 4 },
	{ "context: window", add_long, decode_long, .size = NR_TOKENS, .ram_bytes_each = 32,
	  .window = 64, .has_disk = true },
	{ "context: trim", add_long, decode_long, .size = NR_TOKENS, .window = 64,
	  .seq_flags = KVP_SEQ_TRIM_WINDOWS },
	{ "context: truncate", publish_long, draft_and_take_back, .size = NR_TOKENS },
	{ "context: fork, free", add_long, fork_and_free, .size = NR_TOKENS },
	{ "context: advise, pin", add_long, page_out_and_map, .size = NR_TOKENS, .has_disk = true },
	{ "context: read", add_long, read_back, .size = NR_TOKENS },
	{ "context: match", NULL, publish_and_match, .size = NR_TOKENS },
	{ "context: compact", fragment, shrink_budget, .size = NR_TOKENS, .ram_bytes_each = 768 },
	{ "context: compress", NULL, add_long, "auto:ratio=4", .size = NR_TOKENS / 2 },
	{ "context: lossy", add_long, decode_long, "auto:ratio=4", .size = NR_TOKENS / 2 },
	{ "context: archived", add_long, decode_long, "auto:ratio=4", NR_TOKENS / 2,
	  .has_disk = true },
	{ "blocks: put", NULL, put_all, .size = NR_BLOCKS },
	{ "blocks: get, delete", put_all, look_up_and_delete, .size = NR_BLOCKS },
	{ "blocks: evict", put_all, put_others, .size = NR_BLOCKS, .ram_bytes_each = 512 },
	{ "blocks: invalidate", put_all, invalidate_and_refill, .size = NR_BLOCKS },
};
const uint32_t kvp_nr_chores = ARRAY_SIZE(kvp_chores);

int kvp_chore_open(struct kvp_chore_site *site, const struct kvp_chore *chore, uint32_t size,
		   struct kvp_config config)
{
	const struct kvp_layer_desc layer =
		KVP_INIT(kvp_layer_desc, .nr_q_heads = 1, .nr_kv_heads = 1, .key_dim = HEAD_DIM,
			 .window = chore->window);
	const struct kvp_model_desc model =
		KVP_INIT(kvp_model_desc, .dtype = KVP_F16, .page_tokens = PAGE_TOKENS,
			 .nr_layers = NR_LAYERS, .layers = &layer, .nr_layer_descs = 1);
	int err;

	*site = (struct kvp_chore_site){
		.chore = chore,
		.size = size,
		.seqs = calloc(size + 1, sizeof(void *)),
		.token_ids = calloc(size + CHUNK_TOKENS, sizeof(*site->token_ids)),
	};
	if (!site->seqs || !site->token_ids)
		return kvp_fail(-ENOMEM, "out of memory for a chore of size %u", size);
	for (uint32_t i = 0; i < size + CHUNK_TOKENS; i++)
		site->token_ids[i] = (int32_t)i;
	config.size = sizeof(config);
	config.nr_threads = 1;
	config.disk_dir = chore->has_disk ? config.disk_dir : NULL;
	config.ram_bytes = chore->ram_bytes_each ?
				   BASE_RAM_BYTES + (uint64_t)chore->ram_bytes_each * size :
				   4 * GIB;
	err = kvp_pager_open(&config, &site->pager);
	if (!err)
		err = kvp_model_create(site->pager, &model, &site->model);
	if (!err && chore->prepare)
		err = chore->prepare(site);
	site->work_bytes = 0;
	return err;
}

void kvp_chore_close(struct kvp_chore_site *site)
{
	kvp_pager_close(site->pager);
	free(site->token_ids);
	free(site->seqs);
}
