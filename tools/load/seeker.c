/* seeker.c - an engine that stores a haystack as one sequence, and decodes its questions. */
#include "tools/load/seeker.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "kernels/page.h"
#include "tools/load/synth.h"

/*
 * Of a chunk's last queries a policy gets as many as see this many tokens together, within
 * bounds. All would take hours, and it needs most at first, when it knows nothing of them.
 */
#define PROMPT_SIGHT (128 * KIB)
#define MIN_PROMPT_QUERIES 2
#define MAX_PROMPT_QUERIES 64
/* By default a chunk takes this share of the budget, and a prompt is at least that many. */
#define CHUNK_SHARE 8

static int open_sequence(struct kvp_seeker *seeker, struct kvp_progress *progress)
{
	const struct kvp_load_config *config = seeker->config;
	struct kvp_config pager_config = kvp_load_pager_config(config);
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = config->policy);
	struct kvp_model *model;
	int err;

	pager_config.log = progress ? kvp_progress_log : NULL;
	pager_config.log_context = progress;
	err = kvp_pager_open(&pager_config, &seeker->pager);
	if (!err)
		err = kvp_geometry_create_model(&config->geometry, seeker->pager, &model);
	if (!err)
		err = kvp_seq_create(model, &options, &seeker->seq);
	return err ? err : kvp_seq_expect_prompt(seeker->seq, config->context);
}

static int choose_chunk(struct kvp_seeker *seeker)
{
	const struct kvp_load_config *config = seeker->config;
	const struct kvp_geometry *geometry = &config->geometry;
	struct kvp_stats stats = KVP_INIT(kvp_stats);
	int err = kvp_pager_stats(seeker->pager, &stats);
	uint64_t nr_fitting = (config->device ? stats.device_budget_bytes : stats.budget_bytes) /
			      (kvp_geometry_token_bytes(geometry) * geometry->nr_layers);
	uint64_t share = kvp_min(nr_fitting, config->context) / CHUNK_SHARE;

	seeker->chunk = config->chunk;
	if (!seeker->chunk)
		seeker->chunk = kvp_clamp(kvp_round_up(share, kvp_geometry_page_tokens(geometry)),
					  1, KVP_LOAD_MAX_CHUNK);
	seeker->token_ids = calloc(seeker->chunk, sizeof(*seeker->token_ids));
	return err || seeker->token_ids ? err : kvp_fail(-ENOMEM, "out of memory");
}

int kvp_seeker_open(struct kvp_seeker *seeker, const struct kvp_load_config *config,
		    const struct kvp_needles *needles, struct kvp_progress *progress)
{
	struct kvp_load_config sizes = *config;
	int err;

	*seeker = (struct kvp_seeker){ .config = config, .needles = needles };
	/* A decode step's tensors are made beforehand, with a layer where a batch has a sequence.
	 */
	sizes.batch = config->geometry.nr_layers;
	sizes.chunk = MAX_PROMPT_QUERIES;
	err = open_sequence(seeker, progress);
	if (!err)
		err = choose_chunk(seeker);
	if (!err)
		err = kvp_tensors_init(&seeker->tensors, &sizes);
	if (!err && seeker->tensors.gpu)
		err = kvp_seq_set_stream(seeker->seq, kvp_accel_stream(seeker->tensors.gpu));
	return err;
}

void kvp_seeker_close(struct kvp_seeker *seeker)
{
	kvp_pager_close(seeker->pager);
	kvp_tensors_destroy(&seeker->tensors);
	free(seeker->token_ids);
}

struct kvp_place kvp_seeker_wrong_place(const struct kvp_haystack *haystack)
{
	return (struct kvp_place){ haystack->geometry->nr_layers - 1,
				   haystack->geometry->nr_kv_heads - 1, haystack->context - 1 };
}

static void put_row(const struct kvp_tensors *tensors, enum kvp_array array, size_t index,
		    size_t head, const struct kvp_row *row, size_t dim)
{
	enum kvp_format format = (enum kvp_format)tensors->arrays[array].dtype;
	char *token = kvp_tensors_host(tensors, array, index);

	kvp_convert(token + head * dim * kvp_format_bytes(format), format, row->at, KVP_FORMAT_F32,
		    dim);
}

static void make_token(struct kvp_seeker *seeker, size_t index, uint32_t layer, uint32_t position)
{
	const struct kvp_haystack *haystack = &seeker->needles->haystack;
	const struct kvp_geometry *geometry = haystack->geometry;
	const struct kvp_place wrong = kvp_seeker_wrong_place(haystack);
	struct kvp_row row;

	for (uint32_t head = 0; head < geometry->nr_kv_heads; head++) {
		struct kvp_place place = { layer, head, position };

		kvp_haystack_key(haystack, place, &row);
		put_row(&seeker->tensors, KVP_ARRAY_KEYS, index, head, &row, geometry->key_dim);
		kvp_haystack_value(haystack, place, &row);
		if (seeker->config->wrong_token && !memcmp(&place, &wrong, sizeof(place)))
			kvp_row_set_norm(&row, -kvp_row_norm(&row, geometry->value_dim),
					 geometry->value_dim);
		put_row(&seeker->tensors, KVP_ARRAY_VALUES, index, head, &row, geometry->value_dim);
	}
}

static void make_queries(struct kvp_seeker *seeker, size_t index, uint32_t layer, uint32_t position)
{
	const struct kvp_geometry *geometry = &seeker->config->geometry;
	struct kvp_row row;

	for (uint32_t head = 0; head < geometry->nr_q_heads; head++) {
		kvp_needles_query(seeker->needles, (struct kvp_place){ layer, head, position },
				  &row);
		put_row(&seeker->tensors, KVP_ARRAY_QUERIES, index, head, &row, geometry->key_dim);
	}
}

static int send_tokens(const struct kvp_tensors *tensors, size_t nr_tokens)
{
	int err = kvp_tensors_send(tensors, KVP_ARRAY_KEYS, nr_tokens);

	return err ? err : kvp_tensors_send(tensors, KVP_ARRAY_VALUES, nr_tokens);
}

static int append(struct kvp_seeker *seeker, uint32_t layer, size_t index, uint32_t nr_tokens)
{
	struct kvp_tensor keys = kvp_tensors_view(&seeker->tensors, KVP_ARRAY_KEYS, index);
	struct kvp_tensor values = kvp_tensors_view(&seeker->tensors, KVP_ARRAY_VALUES, index);

	return kvp_seq_append(seeker->seq, layer, nr_tokens, &keys, &values);
}

static int begin(struct kvp_seeker *seeker, uint32_t nr_tokens)
{
	static const struct kvp_history one_branch;

	for (uint32_t i = 0; i < nr_tokens; i++)
		seeker->token_ids[i] = kvp_synth_token_id(&one_branch, seeker->nr_tokens + i);
	return kvp_step_begin(seeker->seq, nr_tokens, seeker->token_ids);
}

static int append_chunk(struct kvp_seeker *seeker, uint32_t layer, uint32_t end)
{
	int err = 0;

	for (uint32_t first = seeker->nr_tokens, count; !err && first < end; first += count) {
		count = kvp_min(end - first, seeker->tensors.piece_tokens);
		for (uint32_t i = 0; i < count; i++)
			make_token(seeker, i, layer, first + i);
		err = send_tokens(&seeker->tensors, count);
		if (!err)
			err = append(seeker, layer, 0, count);
	}
	return err;
}

static int attend_in_chunk(struct kvp_seeker *seeker, uint32_t layer, uint32_t end,
			   uint32_t nr_queries)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item item =
		KVP_INIT(kvp_attend_item, .nr_queries = nr_queries, .seq = seeker->seq,
			 .queries = kvp_tensors_view(&seeker->tensors, KVP_ARRAY_QUERIES, 0),
			 .output = kvp_tensors_view(&seeker->tensors, KVP_ARRAY_OUTPUTS, 0));
	int err;

	for (uint32_t i = 0; i < nr_queries; i++)
		make_queries(seeker, i, layer, end - nr_queries + i);
	err = kvp_tensors_send(&seeker->tensors, KVP_ARRAY_QUERIES, nr_queries);
	return err ? err : kvp_attend(&call, &item, 1);
}

int kvp_seeker_prefill(struct kvp_seeker *seeker)
{
	const struct kvp_load_config *config = seeker->config;
	uint32_t nr_tokens = kvp_min(seeker->chunk, config->context - seeker->nr_tokens);
	uint32_t nr_queries = 0, end;
	int err = begin(seeker, nr_tokens);

	/* A lossy policy makes room between steps, so a shorter one may fit. */
	while (err == -ENOMEM && config->promise.lossy && nr_tokens > 1) {
		nr_tokens /= 2;
		err = begin(seeker, nr_tokens);
	}
	end = seeker->nr_tokens + nr_tokens;
	if (!err)
		err = kvp_step_observed_queries(seeker->seq, &nr_queries);
	nr_queries = kvp_min(nr_queries, kvp_clamp(PROMPT_SIGHT / (seeker->nr_tokens + 1),
						   MIN_PROMPT_QUERIES, MAX_PROMPT_QUERIES));
	for (uint32_t layer = 0; !err && layer < config->geometry.nr_layers; layer++) {
		err = append_chunk(seeker, layer, end);
		if (!err && nr_queries)
			err = attend_in_chunk(seeker, layer, end, nr_queries);
	}
	if (!err)
		err = kvp_step_commit(seeker->seq);
	if (!err)
		seeker->nr_tokens = end;
	return err ? err : kvp_accel_wait(seeker->tensors.gpu);
}

static int prepare_step(struct kvp_seeker *seeker)
{
	uint32_t nr_layers = seeker->config->geometry.nr_layers;
	int err;

	for (uint32_t layer = 0; layer < nr_layers; layer++) {
		make_token(seeker, layer, layer, seeker->nr_tokens);
		make_queries(seeker, layer, layer, seeker->nr_tokens);
	}
	err = send_tokens(&seeker->tensors, nr_layers);
	if (!err)
		err = kvp_tensors_send(&seeker->tensors, KVP_ARRAY_QUERIES, nr_layers);
	return err ? err : kvp_accel_wait(seeker->tensors.gpu);
}

static int attend_in_step(struct kvp_seeker *seeker, uint32_t layer)
{
	const struct kvp_tensors *tensors = &seeker->tensors;
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item item = KVP_INIT(
		kvp_attend_item, .nr_queries = 1, .seq = seeker->seq,
		.queries = kvp_tensors_view(tensors, KVP_ARRAY_QUERIES, layer),
		.output = kvp_tensors_view(tensors, KVP_ARRAY_KEPT_OUTPUTS, layer),
		.log_sum_exp = kvp_tensors_view(tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS, layer).data);
	uint64_t start_ns = kvp_now_ns();
	int err = kvp_attend(&call, &item, 1);

	if (!err)
		err = kvp_accel_wait(tensors->gpu);
	seeker->attend_ns += kvp_now_ns() - start_ns;
	return err;
}

int kvp_seeker_decode(struct kvp_seeker *seeker)
{
	uint32_t nr_layers = seeker->config->geometry.nr_layers;
	int err = prepare_step(seeker);
	uint64_t start_ns = kvp_now_ns();

	seeker->attend_ns = 0;
	if (!err)
		err = begin(seeker, 1);
	for (uint32_t layer = 0; !err && layer < nr_layers; layer++) {
		err = append(seeker, layer, layer, 1);
		if (!err)
			err = attend_in_step(seeker, layer);
	}
	seeker->step_ns = kvp_now_ns() - start_ns;
	if (!err)
		err = kvp_tensors_fetch(&seeker->tensors, KVP_ARRAY_KEPT_OUTPUTS, nr_layers);
	return err ? err :
		     kvp_tensors_fetch(&seeker->tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS, nr_layers);
}

int kvp_seeker_commit(struct kvp_seeker *seeker)
{
	uint64_t start_ns = kvp_now_ns();
	int err = kvp_step_commit(seeker->seq);

	seeker->nr_tokens += !err;
	if (!err)
		err = kvp_accel_wait(seeker->tensors.gpu);
	seeker->step_ns += kvp_now_ns() - start_ns;
	return err;
}

float kvp_seeker_answer(const struct kvp_seeker *seeker, uint32_t layer, uint32_t q_head,
			struct kvp_row *output)
{
	const float *outputs = kvp_tensors_host(&seeker->tensors, KVP_ARRAY_KEPT_OUTPUTS, layer);
	const float *sums = kvp_tensors_host(&seeker->tensors, KVP_ARRAY_KEPT_LOG_SUM_EXPS, layer);
	size_t dim = seeker->config->geometry.value_dim;

	*output = (struct kvp_row){ 0 };
	memcpy(output->at, outputs + q_head * dim, dim * sizeof(*outputs));
	return sums[q_head];
}
