/* attention_finish.c - merge a unit's lanes into its outputs. */
#include <float.h>
#include <math.h>
#include <stdatomic.h>

#include "base/util.h"
#include "kernels/attention_state.h"
#include "kernels/floats.h"

struct job {
	const struct kvp_attn *attn;
	const struct kvp_attn_unit *units;
	uint32_t nr_units;
	atomic_uint next_unit;
};

/* A finished row's softmax denominator: sum * 2^max. */
struct total {
	float max;
	float sum;
};

static void add_scaled(float *restrict to, const float *restrict from, float factor, size_t count)
{
	for (size_t i = 0; i < count; i++)
		to[i] += factor * from[i];
}

/* Sets @output to the row's unnormalized one. */
static struct total merge_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
				size_t row, float *restrict output)
{
	uint32_t pitch = attn->layout.state_values;
	/* A lane's state is set up by its first page. */
	uint32_t nr_lanes = unit->end_page > unit->first_page ? unit->nr_lanes : 0;
	float sink =
		unit->sink_logits ? unit->sink_logits[row % attn->group] * KVP_LOG2_E : -INFINITY;
	struct total total = { .max = fmaxf(sink, -FLT_MAX) };

	for (uint32_t lane = 0; lane < nr_lanes; lane++)
		total.max = fmaxf(total.max,
				  kvp_row_state(attn, unit, lane, row)[pitch + KVP_STATE_MAX]);
	memset(output, 0, pitch * sizeof(*output));
	total.sum = exp2f(sink - total.max);
	for (uint32_t lane = 0; lane < nr_lanes; lane++) {
		const float *state = kvp_row_state(attn, unit, lane, row);
		float share = exp2f(state[pitch + KVP_STATE_MAX] - total.max);

		for (uint32_t i = KVP_STATE_SUMS; i < KVP_STATE_MAX; i++)
			total.sum += share * state[pitch + i];
		add_scaled(output, state, share, pitch);
	}
	return total;
}

/* Even in a row of NaN, the slots that it does not see stay 0. */
KVP_WIDE_LOOPS static void normalize_weights(float *weights, float factor, size_t count)
{
	if (isfinite(factor))
		kvp_floats_scale(weights, weights, factor, count);
	else
		for (size_t i = 0; i < count; i++)
			weights[i] = weights[i] != 0 ? NAN : 0;
}

static void add_mass(const struct kvp_attn *attn, const struct kvp_attn_unit *unit, uint32_t page,
		     float sum, const float *weights, float factor)
{
	uint32_t page_tokens = attn->layout.page_tokens;
	size_t slot = (size_t)page * page_tokens;

	if (sum == 0)
		return;
	if (unit->page_mass)
		unit->page_mass[page] += factor * sum;
	if (unit->token_mass)
		add_scaled(
			unit->token_mass + slot, weights, factor,
			kvp_min(page_tokens, kvp_excess(unit->position + unit->nr_queries, slot)));
}

static void settle_records(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			   size_t row, struct total total)
{
	const float *records = kvp_row_records(attn, unit, row);
	float *weights = kvp_row_weights(attn, unit, row);
	const size_t nr_pages = kvp_unit_pages(unit), pitch = kvp_weight_floats(attn, unit);

	/* The maximum seldom moves, so long runs of pages share a factor. */
	for (size_t first = 0, end; first < nr_pages; first = end) {
		float max = records[first * KVP_RECORD_FLOATS + KVP_RECORD_MAX];
		float factor = exp2f(max - total.max) / total.sum;

		end = first + 1;
		while (end < nr_pages && records[end * KVP_RECORD_FLOATS + KVP_RECORD_MAX] == max)
			end++;
		if (unit->keeps_weights)
			normalize_weights(weights + first * pitch, factor, (end - first) * pitch);
		for (size_t i = first; i < end && kvp_unit_wants_mass(unit); i++)
			add_mass(attn, unit, unit->first_page + i,
				 records[i * KVP_RECORD_FLOATS + KVP_RECORD_SUM],
				 weights + i * pitch, factor);
	}
}

static void finish_row(const struct kvp_attn *attn, const struct kvp_attn_unit *unit, size_t row)
{
	uint32_t query = row / attn->group, head = row % attn->group;
	float output[2 * KVP_LAYOUT_MAX_DIM];
	struct total total = merge_lanes(attn, unit, row, output);

	if (attn->layout.state_values > attn->layout.value_pitch) {
		float *rotated = output + attn->layout.value_pitch;

		kvp_coding_scalar.rotate(rotated, attn->layout.value_dim);
		add_scaled(output, rotated, 1, attn->layout.value_dim);
	}
	if (total.sum != 0)
		kvp_floats_scale(output, output, 1 / total.sum, attn->layout.value_dim);
	else
		memset(output, 0, attn->layout.value_dim * sizeof(*output));
	kvp_convert(kvp_rows_at(unit->output, query, head).data, unit->output.format, output,
		    KVP_FORMAT_F32, attn->layout.value_dim);
	if (unit->log_sum_exp)
		unit->log_sum_exp[(size_t)query * unit->log_sum_exp_pitch + head] =
			(total.max + log2f(total.sum)) / KVP_LOG2_E;
	if (kvp_record_floats(unit))
		settle_records(attn, unit, row, total);
}

static void finish_units(void *arg)
{
	struct job *job = arg;
	uint32_t index;

	while ((index = atomic_fetch_add(&job->next_unit, 1)) < job->nr_units)
		for (size_t row = 0; row < kvp_unit_rows(job->attn, &job->units[index]); row++)
			finish_row(job->attn, &job->units[index], row);
}

void kvp_attn_finish(const struct kvp_attn *attn, const struct kvp_executor *executor,
		     const struct kvp_attn_unit *units, uint32_t nr_units)
{
	struct job job = { .attn = attn, .units = units, .nr_units = nr_units };
	uint64_t work = 0;

	/* A byte of state costs about as much here as a multiply-add does in a kernel. */
	for (uint32_t i = 0; i < nr_units; i++)
		work += kvp_attn_state_bytes(attn, &units[i]);
	kvp_execute(executor, finish_units, &job, kvp_min(nr_units, work / KVP_THREAD_WORK));
}

float *kvp_attn_weights(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t query)
{
	size_t row = (size_t)query * attn->group;

	if (unit->weights)
		return unit->weights + row * kvp_unit_pages(unit) * attn->layout.page_tokens;
	return kvp_row_weights(attn, unit, row);
}
