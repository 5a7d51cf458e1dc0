/* step.c - the pager's side of a forward pass, as an engine would drive it. */
#include "tools/load/step.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

int kvp_stepper_init(struct kvp_stepper *stepper, struct kvp_load_run *run)
{
	const struct kvp_load_config *config = run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	size_t nr_rows = (size_t)config->batch * geometry->nr_q_heads;
	size_t nr_queries = kvp_max(config->batch, config->promise.lossy ? config->chunk : 0);
	size_t nr_query_rows = nr_queries * geometry->nr_q_heads;

	*stepper = (struct kvp_stepper){
		.run = run,
		.token_ids = calloc(config->chunk, sizeof(*stepper->token_ids)),
		.items = calloc(config->batch, sizeof(*stepper->items)),
		.queries = calloc(nr_query_rows, geometry->key_dim * sizeof(float)),
		.outputs = calloc(nr_query_rows, geometry->value_dim * sizeof(float)),
		.kept_outputs = calloc(nr_rows, geometry->value_dim * sizeof(float)),
		.kept_log_sum_exps = calloc(nr_rows, sizeof(float)),
	};
	if (stepper->token_ids && stepper->items && stepper->queries && stepper->outputs &&
	    stepper->kept_outputs && stepper->kept_log_sum_exps &&
	    !kvp_piece_init(&stepper->piece, geometry))
		return 0;
	kvp_stepper_destroy(stepper);
	return -ENOMEM;
}

void kvp_stepper_destroy(struct kvp_stepper *stepper)
{
	kvp_piece_destroy(&stepper->piece);
	free(stepper->kept_log_sum_exps);
	free(stepper->kept_outputs);
	free(stepper->outputs);
	free(stepper->queries);
	free(stepper->items);
	free(stepper->token_ids);
	*stepper = (struct kvp_stepper){ 0 };
}

static int begin(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t nr_tokens)
{
	for (uint32_t i = 0; i < nr_tokens; i++)
		stepper->token_ids[i] =
			kvp_synth_token_id(&seq->history, seq->history.nr_tokens + i);
	return kvp_step_begin(seq->seq, nr_tokens, stepper->token_ids);
}

/* For --wrong-token: zeroes one value of the first prompt's last token, in the last layer. */
static void spoil(const struct kvp_geometry *geometry, const struct kvp_load_seq *seq,
		  const struct kvp_span *part, const struct kvp_piece *piece)
{
	size_t row_bytes = geometry->value_dim * kvp_geometry_element_bytes(geometry);
	size_t last_row = (size_t)part->nr_tokens * part->nr_heads - 1;

	if (!seq->id && !seq->nr_decoded && part->layer == geometry->nr_layers - 1 &&
	    part->first + part->nr_tokens == seq->floor)
		memset((char *)piece->values.data + last_row * row_bytes, 0, row_bytes);
}

static int append(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t layer,
		  uint32_t nr_tokens)
{
	const struct kvp_load_config *config = stepper->run->config;
	const struct kvp_piece *piece = &stepper->piece;
	struct kvp_span part, rest = {
		.history = &seq->history,
		.layer = layer,
		.first = seq->history.nr_tokens,
		.nr_tokens = nr_tokens,
		.nr_heads = config->geometry.nr_kv_heads,
	};
	int err = 0;

	while (!err && kvp_span_next(&rest, piece, &part)) {
		kvp_synth_fill(&config->geometry, &part, piece);
		if (config->wrong_token)
			spoil(&config->geometry, seq, &part, piece);
		err = kvp_seq_append(seq->seq, layer, part.nr_tokens, &piece->keys, &piece->values);
	}
	return err;
}

static int attend(struct kvp_stepper *stepper, uint32_t layer, uint32_t nr_items)
{
	const struct kvp_load_config *config = stepper->run->config;
	struct kvp_attend_call call = {
		.size = sizeof(call),
		.layer = layer,
		.softcap = (float)config->geometry.softcap,
		.nr_threads = config->nr_threads / config->nr_workers,
	};

	return kvp_attend(&call, stepper->items, nr_items);
}

/* Makes item @index the last @nr_queries of a step of @nr_tokens. A longer one must be alone. */
static struct kvp_attend_item *prepare_item(struct kvp_stepper *stepper, size_t index,
					    const struct kvp_load_seq *seq, uint32_t layer,
					    uint32_t nr_tokens, uint32_t nr_queries)
{
	const struct kvp_load_config *config = stepper->run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	uint32_t first = seq->history.nr_tokens + nr_tokens - nr_queries;
	size_t query_floats = (size_t)geometry->nr_q_heads * geometry->key_dim;
	size_t output_floats = (size_t)geometry->nr_q_heads * geometry->value_dim;
	float *queries = stepper->queries + index * query_floats;

	for (uint32_t i = 0; i < nr_queries; i++)
		kvp_synth_queries(geometry, &seq->history, layer, first + i, config->skew,
				  queries + i * query_floats);
	stepper->items[index] = (struct kvp_attend_item){
		.size = sizeof(struct kvp_attend_item),
		.nr_queries = nr_queries,
		.seq = seq->seq,
		.queries = { .data = queries, .dtype = KVP_F32 },
		.output = { .data = stepper->outputs + index * output_floats, .dtype = KVP_F32 },
	};
	return &stepper->items[index];
}

/* A lossy policy makes room between steps, so a shorter one may fit where a long one does not. */
static int begin_chunk(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t *nr_tokens)
{
	int err = begin(stepper, seq, *nr_tokens);

	while (err == -ENOMEM && stepper->run->config->promise.lossy && *nr_tokens > 1) {
		*nr_tokens /= 2;
		err = begin(stepper, seq, *nr_tokens);
	}
	return err;
}

/* May lower *@nr_tokens. Leaves the step open, also on an error. */
static int run_chunk(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t *nr_tokens)
{
	uint32_t nr_layers = stepper->run->config->geometry.nr_layers, nr_queries = 0;
	int err = begin_chunk(stepper, seq, nr_tokens);

	if (!err)
		err = kvp_step_observed_queries(seq->seq, &nr_queries);
	for (uint32_t layer = 0; !err && layer < nr_layers; layer++) {
		err = append(stepper, seq, layer, *nr_tokens);
		if (err || !nr_queries)
			continue;
		prepare_item(stepper, 0, seq, layer, *nr_tokens, nr_queries);
		err = attend(stepper, layer, 1);
	}
	return err;
}

static int give_up(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
		   int err, const char *doing)
{
	kvp_load_fail(stepper->run, err, doing);
	for (uint32_t i = 0; i < count; i++)
		kvp_step_abort(batch[i]->seq);
	return err;
}

int kvp_stepper_prefill(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t *nr_tokens)
{
	int err = kvp_seq_expect_prompt(seq->seq, seq->history.nr_tokens + seq->prompt_left);

	if (!err)
		err = run_chunk(stepper, seq, nr_tokens);
	if (!err)
		err = kvp_step_commit(seq->seq);
	if (err)
		return give_up(stepper, &seq, 1, err, "cannot store a prompt");
	seq->history.nr_tokens += *nr_tokens;
	return 0;
}

int kvp_stepper_speculate(struct kvp_stepper *stepper, struct kvp_load_seq *seq)
{
	uint32_t nr_drafted = seq->nr_drafted;
	int err = run_chunk(stepper, seq, &nr_drafted);
	uint32_t kept = seq->history.nr_tokens + kvp_random_below(&seq->rng, nr_drafted);

	seq->nr_drafted = 0;
	if (!err)
		err = kvp_step_commit_deferred(seq->seq);
	if (err)
		return give_up(stepper, &seq, 1, err, "cannot store a draft");
	seq->history.nr_tokens += nr_drafted;
	err = kvp_seq_truncate(seq->seq, kept);
	if (err)
		return give_up(stepper, &seq, 1, err, "cannot take a draft back");
	kvp_load_seq_branch(seq, kept);
	stepper->run->counts.drafts++;
	/* Compression that lacks room is tried again by the next commit. */
	err = kvp_seq_compress(seq->seq);
	return err && err != -ENOMEM ? give_up(stepper, &seq, 1, err, "cannot compress") : 0;
}

/* A checked layer writes where later layers will not, so keeping it costs the step no copy. */
static void keep_answer(struct kvp_stepper *stepper, size_t index, struct kvp_answer *answer)
{
	const struct kvp_load_config *config = stepper->run->config;
	struct kvp_attend_item *item = &stepper->items[index];
	size_t row = index * config->geometry.nr_q_heads;

	item->output.data = stepper->kept_outputs + row * config->geometry.value_dim;
	item->log_sum_exp = stepper->kept_log_sum_exps + row;
	*answer = (struct kvp_answer){ answer->layer, config->skew, item->output.data,
				       item->log_sum_exp };
}

static int decode_layer(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
			uint32_t layer, struct kvp_answer *answers)
{
	for (uint32_t i = 0; i < count; i++) {
		int err = append(stepper, batch[i], layer, 1);

		if (err)
			return err;
		prepare_item(stepper, i, batch[i], layer, 1, 1);
		if (answers[i].layer == layer)
			keep_answer(stepper, i, &answers[i]);
	}
	return attend(stepper, layer, count);
}

int kvp_stepper_decode(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
		       struct kvp_answer *answers)
{
	uint32_t nr_layers = stepper->run->config->geometry.nr_layers;
	int err = 0;

	for (uint32_t i = 0; !err && i < count; i++)
		err = begin(stepper, batch[i], 1);
	for (uint32_t layer = 0; !err && layer < nr_layers; layer++)
		err = decode_layer(stepper, batch, count, layer, answers);
	if (err)
		return give_up(stepper, batch, count, err, "cannot decode");
	for (uint32_t i = 0; i < count; i++)
		batch[i]->history.nr_tokens++;
	return 0;
}

int kvp_stepper_commit(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		int err = kvp_step_commit(batch[i]->seq);

		if (!err)
			continue;
		for (uint32_t j = i; j < count; j++)
			batch[j]->history.nr_tokens--;
		return give_up(stepper, batch + i, count - i, err, "cannot commit a step");
	}
	return 0;
}
