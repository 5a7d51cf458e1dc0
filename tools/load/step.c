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

	*stepper = (struct kvp_stepper){
		.run = run,
		.token_ids = calloc(config->chunk, sizeof(*stepper->token_ids)),
		.items = calloc(config->batch, sizeof(*stepper->items)),
		.queries = calloc(nr_rows, geometry->key_dim * sizeof(float)),
		.outputs = calloc(nr_rows, geometry->value_dim * sizeof(float)),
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

static int commit(struct kvp_load_seq *seq, uint32_t nr_tokens)
{
	int err = kvp_step_commit(seq->seq);

	if (!err)
		seq->history.nr_tokens += nr_tokens;
	return err;
}

int kvp_stepper_prefill(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t nr_tokens)
{
	uint32_t nr_layers = stepper->run->config->geometry.nr_layers;
	int err = begin(stepper, seq, nr_tokens);

	for (uint32_t layer = 0; !err && layer < nr_layers; layer++)
		err = append(stepper, seq, layer, nr_tokens);
	if (!err)
		err = commit(seq, nr_tokens);
	if (err) {
		kvp_load_fail(stepper->run, err, "cannot store a prompt");
		kvp_step_abort(seq->seq);
	}
	return err;
}

/* A checked layer writes where later layers will not, so keeping it costs the step no copy. */
static void prepare_item(struct kvp_stepper *stepper, size_t index, struct kvp_load_seq *seq,
			 uint32_t layer, struct kvp_answer *answer)
{
	const struct kvp_load_config *config = stepper->run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	struct kvp_attend_item *item = &stepper->items[index];
	size_t row = index * geometry->nr_q_heads;

	*item = (struct kvp_attend_item){
		.size = sizeof(*item),
		.nr_queries = 1,
		.seq = seq->seq,
		.queries = { .data = stepper->queries + row * geometry->key_dim, .dtype = KVP_F32 },
		.output = { .data = stepper->outputs + row * geometry->value_dim,
			    .dtype = KVP_F32 },
	};
	kvp_synth_queries(geometry, &seq->history, layer, seq->history.nr_tokens, config->skew,
			  item->queries.data);
	if (answer->layer != layer)
		return;
	item->output.data = stepper->kept_outputs + row * geometry->value_dim;
	item->log_sum_exp = stepper->kept_log_sum_exps + row;
	*answer = (struct kvp_answer){ layer, config->skew, item->output.data, item->log_sum_exp };
}

static int decode_layer(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
			uint32_t layer, struct kvp_answer *answers)
{
	const struct kvp_load_config *config = stepper->run->config;
	struct kvp_attend_call call = {
		.size = sizeof(call),
		.layer = layer,
		.softcap = (float)config->geometry.softcap,
		.nr_threads = config->nr_threads / config->nr_workers,
	};

	for (uint32_t i = 0; i < count; i++) {
		int err = append(stepper, batch[i], layer, 1);

		if (err)
			return err;
		prepare_item(stepper, i, batch[i], layer, &answers[i]);
	}
	return kvp_attend(&call, stepper->items, count);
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
	for (uint32_t i = 0; !err && i < count; i++)
		err = commit(batch[i], 1);
	if (!err)
		return 0;
	kvp_load_fail(stepper->run, err, "cannot decode");
	for (uint32_t i = 0; i < count; i++)
		kvp_step_abort(batch[i]->seq);
	return err;
}
