/*
 * sequence.c - the whole life of a sequence, as an engine sees it.
 *
 *	cc sequence.c $(pkg-config --cflags --libs kvpager) -o sequence
 *	./sequence kv-store	# computes the prompt: 4 MB of KV, in 3 MiB of RAM
 *	./sequence kv-store	# finds it on disk, and gives the same answer
 */
#include <stdio.h>
#include <stdlib.h>

#include <kvpager.h>

#define LAYERS 4
#define Q_HEADS 8
#define KV_HEADS 2
#define DIM 64
#define PROMPT_TOKENS 1000
#define CHUNK_TOKENS 64

static float keys[CHUNK_TOKENS][KV_HEADS][DIM], values[CHUNK_TOKENS][KV_HEADS][DIM];
static float queries[CHUNK_TOKENS][Q_HEADS][DIM], output[CHUNK_TOKENS][Q_HEADS][DIM];

/* An engine would abort the step instead, and on -ENOMEM preempt another sequence and retry. */
static void check(int err)
{
	if (err) {
		fprintf(stderr, "sequence: %s\n", kvp_last_error());
		exit(1);
	}
}

/* Stands for the model's projections and RoPE. */
static void project(uint32_t layer, const int32_t *ids, uint32_t nr_tokens)
{
	for (uint32_t token = 0; token < nr_tokens; token++)
		for (uint32_t head = 0; head < Q_HEADS; head++)
			for (uint32_t i = 0; i < DIM; i++) {
				float x = (float)((ids[token] * (i + 1) + head + layer) % 17) / 17;

				queries[token][head][i] = x - 0.5f;
				keys[token][head % KV_HEADS][i] = 0.5f - x;
				values[token][head % KV_HEADS][i] = x;
			}
}

/* A forward pass is one step, whether of a prompt's chunk or of one new token. */
static void forward(struct kvp_seq *seq, const int32_t *ids, uint32_t nr_tokens)
{
	struct kvp_tensor k = { .data = keys }, v = { .data = values };
	struct kvp_attend_item item = KVP_INIT(kvp_attend_item, .seq = seq, .nr_queries = nr_tokens,
					       .queries.data = queries, .output.data = output);

	check(kvp_step_begin(seq, nr_tokens, ids));
	for (uint32_t layer = 0; layer < LAYERS; layer++) {
		struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);

		project(layer, ids, nr_tokens);
		check(kvp_seq_append(seq, layer, nr_tokens, &k, &v));
		check(kvp_attend(&call, &item, 1));
	}
	check(kvp_step_commit(seq));
}

/* Computes what the cache lacks of the prompt, and offers it to later sequences. */
static void prefill(struct kvp_seq *seq)
{
	static int32_t ids[PROMPT_TOKENS];
	struct kvp_prompt prompt =
		KVP_INIT(kvp_prompt, .nr_tokens = PROMPT_TOKENS, .token_ids = ids);
	uint32_t done;

	for (int32_t i = 0; i < PROMPT_TOKENS; i++)
		ids[i] = i * 31 % 1009;
	check(kvp_seq_match(seq, &prompt, &done));
	printf("reused %u of %d tokens\n", done, PROMPT_TOKENS);
	check(kvp_seq_expect_prompt(seq, PROMPT_TOKENS));
	for (; done < PROMPT_TOKENS; done += CHUNK_TOKENS)
		forward(seq, ids + done,
			PROMPT_TOKENS - done < CHUNK_TOKENS ? PROMPT_TOKENS - done : CHUNK_TOKENS);
	check(kvp_seq_publish(seq, PROMPT_TOKENS, KVP_REUSE_UNKNOWN, NULL));
}

static void decode(struct kvp_seq *seq, int32_t first_id, int32_t nr_tokens)
{
	for (int32_t id = first_id; id < first_id + nr_tokens; id++)
		forward(seq, &id, 1);
}

int main(int argc, char **argv)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = 3 << 20, .disk_bytes = 64 << 20,
			 .disk_dir = argc > 1 ? argv[1] : "kv-store");
	struct kvp_layer_desc layer = KVP_INIT(kvp_layer_desc, .nr_q_heads = Q_HEADS,
					       .nr_kv_heads = KV_HEADS, .key_dim = DIM);
	struct kvp_model_desc shape = KVP_INIT(kvp_model_desc, .dtype = KVP_F32, .layers = &layer,
					       .nr_layers = LAYERS, .nr_layer_descs = 1);
	/* A real engine gives a digest of its weights. */
	struct kvp_namespace_desc identity = KVP_INIT(kvp_namespace_desc, .weights = { "toy", 3 });
	struct kvp_pager *pager;
	struct kvp_model *model;
	struct kvp_namespace *space;
	struct kvp_seq *seq, *sample;

	check(kvp_pager_open(&config, &pager));
	check(kvp_model_create(pager, &shape, &model));
	check(kvp_namespace_open(pager, &identity, &space));
	check(kvp_seq_create(model, NULL, &seq));
	check(kvp_seq_set_namespace(seq, space));
	prefill(seq);

	/* A second sample shares the prompt's pages, and goes its own way. */
	check(kvp_seq_fork(seq, &sample));
	decode(sample, 500, 8);
	kvp_seq_free(sample);

	/* Of eight draft tokens, five are accepted. */
	decode(seq, 100, 8);
	check(kvp_seq_truncate(seq, PROMPT_TOKENS + 5));

	/* The user takes a while to reply. */
	check(kvp_seq_advise(seq, KVP_ADVICE_PAGEOUT));
	check(kvp_seq_advise(seq, KVP_ADVICE_WILLNEED));
	decode(seq, 200, 8);
	printf("answer %.4f\n", output[0][0][0]);

	kvp_seq_free(seq);
	kvp_namespace_close(space);
	kvp_model_free(model);
	kvp_pager_close(pager);
	return 0;
}
