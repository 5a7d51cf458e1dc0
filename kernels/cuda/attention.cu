/* attention.cu - send each unit to the kernels for decode or to those for prefill. */
#include "kernels/cuda/decode.h"
#include "kernels/cuda/prefill.h"

uint32_t kvp_cuda_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t /* nr_threads */)
{
	struct kvp_attn_unit whole = *unit;

	whole.nr_lanes = 1;
	return kvp_prefill_suits(attn, &whole) ? 1 : kvp_decode_lanes(attn, unit);
}

size_t kvp_cuda_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit)
{
	return kvp_prefill_suits(attn, unit) ? kvp_prefill_state_bytes(attn, unit) :
					       kvp_decode_state_bytes(attn, unit);
}

static const struct kvp_attn_unit *unit_of(const struct kvp_attn_unit *unit)
{
	return unit;
}

static const struct kvp_attn_unit *unit_of(const struct kvp_attn_piece *piece)
{
	return piece->unit;
}

template <typename Item>
using run_fn = cudaError_t(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			   const Item *items, uint32_t nr_items);

/* Runs the items of one kind together, however they are mixed with the others. */
template <typename Item>
static cudaError_t run_kind(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			    const Item *items, uint32_t nr_items, bool prefill, run_fn<Item> *run)
{
	Item batch[KVP_DECODE_BATCH];
	cudaError_t err = cudaSuccess;

	for (uint32_t next = 0; next < nr_items && !err;) {
		uint32_t count = 0;

		for (; next < nr_items && count < KVP_DECODE_BATCH; next++)
			if (kvp_prefill_suits(attn, unit_of(&items[next])) == prefill)
				batch[count++] = items[next];
		if (count)
			err = run(queue, attn, batch, count);
	}
	return err;
}

cudaError_t kvp_cuda_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				const struct kvp_attn_piece *pieces, uint32_t nr_pieces)
{
	cudaError_t err = run_kind(queue, attn, pieces, nr_pieces, false, kvp_decode_accumulate);

	return err ? err : run_kind(queue, attn, pieces, nr_pieces, true, kvp_prefill_accumulate);
}

cudaError_t kvp_cuda_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			    const struct kvp_attn_unit *units, uint32_t nr_units)
{
	cudaError_t err = run_kind(queue, attn, units, nr_units, false, kvp_decode_finish);

	return err ? err : run_kind(queue, attn, units, nr_units, true, kvp_prefill_finish);
}
