/* prefill_finish.cu - normalize a prefill's outputs, weights and masses. */
#include "kernels/cuda/prefill_state.cuh"

#define LOADS_IN_FLIGHT 8
#define SPAN_SLOTS (KVP_TOKEN_FLOATS * KVP_WARP_LANES)
#define MAX_MASS_THREADS 1024
/* Rows that a thread adds up, if its block has the threads for that. */
#define MASS_ROWS 64

/* Also adds the sink to the row's total. */
static __global__ void __launch_bounds__(KVP_PREFILL_ROW_WARPS *KVP_WARP_LANES)
	finish_rows(KVP_CONSTANT(kvp_prefill_batch) batch)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_layout &layout = batch.attn.layout;
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const uint32_t row = kvp_warp_index();
	const uint32_t query = row / batch.attn.group, head = row % batch.attn.group;

	if (row >= plan.nr_rows)
		return;

	kvp_row_total *const total = kvp_area<kvp_row_total>(plan, unit, KVP_AREA_TOTALS, row);
	const kvp_row_total tokens = *total;
	const float sink = unit.sink_logits ? unit.sink_logits[head] * KVP_LOG2_E : -INFINITY;
	const float max = fmaxf(tokens.max, sink), share = kvp_exp2(tokens.max - max);
	const float sum = kvp_exp2(sink - max) + share * tokens.sum, factor = share / sum;
	kvp_token output = kvp_token_read(
		kvp_area<float>(plan, unit, KVP_AREA_OUTPUTS, (size_t)row * layout.value_pitch),
		KVP_FORMAT_F32, layout.value_dim, 1);

	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		output.at[i] = sum == 0 ? 0 : output.at[i] * factor;
	kvp_token_write(kvp_rows_at(unit.output, query, head).data, unit.output.format,
			layout.value_dim, 1, output);
	__syncwarp();
	if (kvp_warp_lane())
		return;
	*total = { max, sum };
	if (unit.log_sum_exp)
		unit.log_sum_exp[(size_t)query * unit.log_sum_exp_pitch + head] =
			(max + log2f(sum)) / KVP_LOG2_E;
}

/* Even in a row of NaN, the slots that it does not see stay 0. */
static __device__ __forceinline__ float weight_of(float kept, kvp_row_total total)
{
	const float weight = kvp_exp2(kept - total.max) * (1 / total.sum);

	return kept == -INFINITY ? 0 : weight;
}

/* A warp for each of the @nr_spans spans of each row. */
static __global__ void __launch_bounds__(KVP_PREFILL_ROW_WARPS *KVP_WARP_LANES)
	settle_weights(KVP_CONSTANT(kvp_prefill_batch) batch, uint32_t nr_spans)
{
	const kvp_prefill_plan &plan = batch.plan;
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const uint32_t nr_slots = kvp_unit_pages(&unit) * batch.attn.layout.page_tokens;
	const size_t row = kvp_warp_index() / nr_spans;
	const uint32_t first = kvp_warp_index() % nr_spans * SPAN_SLOTS;

	if (row >= plan.nr_rows || first >= nr_slots || !unit.keeps_weights || !unit.weights)
		return;

	const kvp_row_total total = *kvp_area<kvp_row_total>(plan, unit, KVP_AREA_TOTALS, row);
	kvp_token span = kvp_token_read(
		kvp_area<float>(plan, unit, KVP_AREA_KEPT, row * plan.kept_pitch + first),
		KVP_FORMAT_F32, nr_slots - first, 1);

	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		span.at[i] = weight_of(span.at[i], total);
	kvp_token_write(unit.weights + row * nr_slots + first, KVP_FORMAT_F32, nr_slots - first, 1,
			span);
}

/* Over the rows @first, @first + @step and so on. */
static __device__ __forceinline__ float column_mass(const kvp_prefill_plan &plan,
						    const struct kvp_attn_unit &unit, size_t column,
						    uint32_t first, uint32_t step)
{
	float mass = 0;

	for (size_t row = first; row < plan.nr_rows; row += LOADS_IN_FLIGHT * step) {
		kvp_row_total totals[LOADS_IN_FLIGHT];
		float kept[LOADS_IN_FLIGHT];

		kvp_unrolled(i, LOADS_IN_FLIGHT) {
			const size_t at = kvp_min(row + i * step, plan.nr_rows - 1);

			totals[i] = *kvp_area<kvp_row_total>(plan, unit, KVP_AREA_TOTALS, at);
			kept[i] = *kvp_area<float>(plan, unit, KVP_AREA_KEPT,
						   at * plan.kept_pitch + column);
		}
		kvp_unrolled(i, LOADS_IN_FLIGHT)
			if (row + i * step < plan.nr_rows)
				mass += weight_of(kept[i], totals[i]);
	}
	return mass;
}

static __device__ __forceinline__ float sum_of(const float *values, uint32_t count, uint32_t step)
{
	float sum = 0;

	for (uint32_t i = 0; i < count; i++)
		sum += values[i * step];
	return sum;
}

/* A block for each page, with threads by [share of the rows][column]. Sums have a fixed order. */
static __global__ void __launch_bounds__(MAX_MASS_THREADS)
	sum_masses(KVP_CONSTANT(kvp_prefill_batch) batch, uint32_t nr_columns)
{
	const struct kvp_attn_unit &unit = batch.units[blockIdx.y];
	const uint32_t page = unit.first_page + blockIdx.x, column = threadIdx.x % nr_columns;
	const uint32_t nr_shares = blockDim.x / nr_columns;
	const size_t slot = (size_t)page * nr_columns + column;
	float *const masses = (float *)kvp_shared_memory();

	if (page >= unit.end_page)
		return;
	masses[threadIdx.x] = column_mass(batch.plan, unit, blockIdx.x * nr_columns + column,
					  threadIdx.x / nr_columns, nr_shares);
	__syncthreads();
	if (threadIdx.x < nr_columns) {
		masses[column] = sum_of(masses + column, nr_shares, nr_columns);
		if (unit.token_mass && slot < unit.position + unit.nr_queries)
			unit.token_mass[slot] += masses[column];
	}
	__syncthreads();
	if (!threadIdx.x && unit.page_mass)
		unit.page_mass[page] += sum_of(masses, nr_columns, 1);
}

static cudaError_t settle_masses(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch,
				 uint32_t nr_pages)
{
	const uint32_t nr_columns = batch.attn.layout.page_tokens / batch.plan.kept_slots;
	const uint32_t nr_threads = nr_columns * kvp_min(kvp_div_up(batch.plan.nr_rows, MASS_ROWS),
							 MAX_MASS_THREADS / nr_columns);

	return kvp_launch(sum_masses, dim3(nr_pages, batch.nr_units), nr_threads,
			  nr_threads * sizeof(float), queue->stream, batch, nr_columns);
}

cudaError_t kvp_prefill_settle(struct kvp_cuda_queue *queue, const kvp_prefill_batch &batch)
{
	const uint32_t nr_rows = batch.plan.nr_rows;
	uint32_t nr_weighed_pages = 0, nr_mass_pages = 0, nr_spans;
	cudaError_t err = kvp_launch_rows(queue, finish_rows, nr_rows, batch.nr_units, batch);

	for (const struct kvp_attn_unit *unit = batch.units; unit < batch.units + batch.nr_units;
	     unit++) {
		if (unit->keeps_weights)
			nr_weighed_pages = kvp_max(nr_weighed_pages, kvp_unit_pages(unit));
		if (kvp_unit_wants_mass(unit))
			nr_mass_pages = kvp_max(nr_mass_pages, kvp_unit_pages(unit));
	}
	nr_spans = kvp_div_up(nr_weighed_pages * batch.attn.layout.page_tokens, SPAN_SLOTS);
	if (!err && nr_spans)
		err = kvp_launch_rows(queue, settle_weights, nr_rows * nr_spans, batch.nr_units,
				      batch, nr_spans);
	if (!err && nr_mass_pages)
		err = settle_masses(queue, batch, nr_mass_pages);
	return err;
}
