/* step.c - the pager's side of a forward pass, as an engine would drive it. */
#include "tools/load/step.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "kernels/page.h"

int kvp_stepper_init(struct kvp_stepper *stepper, struct kvp_load_run *run)
{
	const struct kvp_load_config *config = run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	int err;

	*stepper = (struct kvp_stepper){
		.run = run,
		.token_ids = calloc(config->chunk, sizeof(*stepper->token_ids)),
		.appends = calloc(config->batch, sizeof(*stepper->appends)),
		.items = calloc(config->batch, sizeof(*stepper->items)),
		.query = calloc(geometry->nr_q_heads, geometry->key_dim * sizeof(float)),
	};
	if (stepper->token_ids && stepper->appends && stepper->items && stepper->query)
		err = kvp_tensors_init(&stepper->tensors, config);
	else
		err = kvp_fail(-ENOMEM, "out of memory");
	if (err)
		kvp_stepper_destroy(stepper);
	return err;
}

void kvp_stepper_destroy(struct kvp_stepper *stepper)
{
	kvp_tensors_destroy(&stepper->tensors);
	free(stepper->query);
	free(stepper->items);
	free(stepper->appends);
	free(stepper->token_ids);
	*stepper = (struct kvp_stepper){ 0 };
}

/* Any worker may get a sequence's next step, so its stream changes as it goes. */
static int begin(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t nr_tokens)
{
	struct kvp_accel *gpu = stepper->tensors.gpu;
	int err = gpu ? kvp_seq_set_stream(seq->seq, kvp_accel_stream(gpu)) : 0;

	if (err)
		return err;
	for (uint32_t i = 0; i < nr_tokens; i++)
		stepper->token_ids[i] =
			kvp_synth_token_id(&seq->history, seq->history.nr_tokens + i);
	return kvp_step_begin(seq->seq, nr_tokens, stepper->token_ids);
}

/* For --wrong-token: negates one value of the first prompt's last token, in the last layer. */
static void spoil(const struct kvp_geometry *geometry, const struct kvp_load_seq *seq,
		  const struct kvp_span *part, const struct kvp_piece *piece)
{
	size_t end = (size_t)part->nr_tokens * part->nr_heads * geometry->value_dim;

	if (seq->id || seq->nr_decoded || part->layer != geometry->nr_layers - 1 ||
	    part->first + part->nr_tokens != seq->floor)
		return;
	/* Zeros would be within the error of 2 bits. */
	for (size_t i = end - geometry->value_dim; i < end; i++) {
		if (geometry->dtype == KVP_F32)
			((float *)piece->values.data)[i] *= -1;
		else
			((uint16_t *)piece->values.data)[i] ^= 0x8000;
	}
}

/* The host's copy of the keys and values, from token @first on. */
static struct kvp_piece piece_at(const struct kvp_stepper *stepper, uint32_t first)
{
	const struct kvp_tensors *tensors = &stepper->tensors;

	return (struct kvp_piece){ .keys.data = kvp_tensors_host(tensors, KVP_ARRAY_KEYS, first),
				   .values.data =
					   kvp_tensors_host(tensors, KVP_ARRAY_VALUES, first),
				   .max_tokens = tensors->piece_tokens - first };
}

static struct kvp_span new_tokens(const struct kvp_stepper *stepper, const struct kvp_load_seq *seq,
				  uint32_t layer, uint32_t nr_tokens)
{
	return (struct kvp_span){ .history = &seq->history,
				  .layer = layer,
				  .first = seq->history.nr_tokens,
				  .nr_tokens = nr_tokens,
				  .nr_heads = stepper->run->config->geometry.nr_kv_heads };
}

/* Makes append @index the tokens of @part. A longer one than a token must be alone. */
static void prepare_append(struct kvp_stepper *stepper, uint32_t index,
			   const struct kvp_load_seq *seq, const struct kvp_span *part)
{
	const struct kvp_load_config *config = stepper->run->config;
	struct kvp_piece piece = piece_at(stepper, index);

	kvp_synth_fill(&config->geometry, part, &piece);
	if (config->wrong_token)
		spoil(&config->geometry, seq, part, &piece);
	stepper->appends[index] = (struct kvp_append_item){
		.size = sizeof(struct kvp_append_item),
		.nr_tokens = part->nr_tokens,
		.seq = seq->seq,
		.keys = kvp_tensors_view(&stepper->tensors, KVP_ARRAY_KEYS, index),
		.values = kvp_tensors_view(&stepper->tensors, KVP_ARRAY_VALUES, index),
	};
}

static int append(struct kvp_stepper *stepper, uint32_t layer, uint32_t nr_items)
{
	uint32_t nr_tokens = nr_items * stepper->appends[0].nr_tokens;
	int err = kvp_tensors_send(&stepper->tensors, KVP_ARRAY_KEYS, nr_tokens);

	if (!err)
		err = kvp_tensors_send(&stepper->tensors, KVP_ARRAY_VALUES, nr_tokens);
	return err ? err : kvp_append(layer, stepper->appends, nr_items);
}

static int append_chunk(struct kvp_stepper *stepper, struct kvp_load_seq *seq, uint32_t layer,
			uint32_t nr_tokens)
{
	struct kvp_span part, rest = new_tokens(stepper, seq, layer, nr_tokens);
	struct kvp_piece piece = piece_at(stepper, 0);
	int err = 0;

	while (!err && kvp_span_next(&rest, &piece, &part)) {
		prepare_append(stepper, 0, seq, &part);
		err = append(stepper, layer, 1);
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
	int err = kvp_tensors_send(&stepper->tensors, KVP_ARRAY_QUERIES,
				   (size_t)nr_items * stepper->items[0].nr_queries);

	return err ? err : kvp_attend(&call, stepper->items, nr_items);
}

/* Makes item @index the last @nr_queries of a step of @nr_tokens. A longer one must be alone. */
static struct kvp_attend_item *prepare_item(struct kvp_stepper *stepper, size_t index,
					    const struct kvp_load_seq *seq, uint32_t layer,
					    uint32_t nr_tokens, uint32_t nr_queries)
{
	const struct kvp_load_config *config = stepper->run->config;
	const struct kvp_geometry *geometry = &config->geometry;
	uint32_t first = seq->history.nr_tokens + nr_tokens - nr_queries;
	const struct kvp_tensors *tensors = &stepper->tensors;
	struct kvp_tensor queries = kvp_tensors_view(tensors, KVP_ARRAY_QUERIES, index);

	for (uint32_t i = 0; i < nr_queries; i++) {
		kvp_synth_queries(geometry, &seq->history, layer, first + i, config->skew,
				  stepper->query);
		kvp_convert(kvp_tensors_host(tensors, KVP_ARRAY_QUERIES, index + i),
			    (enum kvp_format)queries.dtype, stepper->query, KVP_FORMAT_F32,
			    (size_t)geometry->nr_q_heads * geometry->key_dim);
	}
	stepper->items[index] = (struct kvp_attend_item){
		.size = sizeof(struct kvp_attend_item),
		.nr_queries = nr_queries,
		.seq = seq->seq,
		.queries = queries,
		.output = kvp_tensors_view(tensors, KVP_ARRAY_OUTPUTS, index),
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
		err = append_chunk(stepper, seq, layer, *nr_tokens);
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

static int wait_for_device(struct kvp_stepper *stepper)
{
	int err = kvp_accel_wait(stepper->tensors.gpu);

	if (err)
		kvp_load_fail(stepper->run, err, "cannot finish a step");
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
	return wait_for_device(stepper);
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
	const struct kvp_tensors *tensors = &stepper->tensors;
	struct kvp_attend_item *item = &stepper->items[index];

	item->output = kvp_tensors_view(tensors, KVP_ARRAY_KEPT_OUTPUTS, index);
	item->log_sum_exp = kvp_tensors_view(tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS, index).data;
	*answer = (struct kvp_answer){ answer->layer, stepper->run->config->skew,
				       kvp_tensors_host(tensors, KVP_ARRAY_KEPT_OUTPUTS, index),
				       kvp_tensors_host(tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS,
							index) };
}

static int fetch_answers(struct kvp_stepper *stepper, const struct kvp_answer *answers,
			 uint32_t count)
{
	int err;

	while (count && answers[count - 1].layer == KVP_NO_LAYER)
		count--;
	if (!count)
		return 0;
	err = kvp_tensors_fetch(&stepper->tensors, KVP_ARRAY_KEPT_OUTPUTS, count);
	return err ? err : kvp_tensors_fetch(&stepper->tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS, count);
}

static int decode_layer(struct kvp_stepper *stepper, struct kvp_load_seq **batch, uint32_t count,
			uint32_t layer, struct kvp_answer *answers)
{
	int err;

	for (uint32_t i = 0; i < count; i++) {
		struct kvp_span token = new_tokens(stepper, batch[i], layer, 1);

		prepare_append(stepper, i, batch[i], &token);
		prepare_item(stepper, i, batch[i], layer, 1, 1);
		if (answers[i].layer == layer)
			keep_answer(stepper, i, &answers[i]);
	}
	err = append(stepper, layer, count);
	return err ? err : attend(stepper, layer, count);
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
	if (!err)
		err = fetch_answers(stepper, answers, count);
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
	return wait_for_device(stepper);
}
