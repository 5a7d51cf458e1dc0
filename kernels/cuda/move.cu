/*
 * move.cu - quantize and compact, as move.c does.
 *
 * Tokens share value words, but only within a tile of 16 slots. So a block takes one
 * tile of a new page, whatever moves lead into it, with a warp for each slot. It edits
 * the tile in shared memory, as a page of 16 tokens. The page itself, which may be in
 * host memory, is read once and written once, in vectors.
 */
#include "base/util.h"
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/jobs.cuh"

#define TILE_THREADS (KVP_TILE_TOKENS * KVP_WARP_LANES)

namespace
{
/* The token that a slot gets. */
struct arrival {
	void *from; /* NULL: none */
	const struct kvp_scales *from_scales;
	const struct kvp_scales *to_scales;
	struct kvp_coding_error *error; /* optional */
	uint8_t from_format;
	uint8_t from_slot;
};

struct tile {
	char *page;
	uint8_t format;
	uint8_t index;
	arrival arrivals[KVP_TILE_TOKENS];
};
} // namespace

KVP_ANYWHERE struct kvp_layout tile_layout(struct kvp_layout layout)
{
	layout.page_tokens = KVP_TILE_TOKENS;
	return layout;
}

/* Where the page has the vector that is @offset bytes into the tile. */
static __device__ __forceinline__ uint4 *
vector_in_page(const tile &tile, const struct kvp_sides &staged, uint32_t nr_tiles, uint32_t offset)
{
	const uint32_t halves_bytes = KVP_TILE_TOKENS * sizeof(uint16_t);
	const uint32_t values = staged.starts[KVP_PART_VALUES];
	const uint32_t steps = staged.starts[KVP_PART_KEY_STEPS];
	/* A page is rows of tiles: the keys, the values, and each span's steps or lows. */
	const uint32_t row = offset < values ? 0 :
			     offset < steps  ? values :
					       offset - (offset - steps) % halves_bytes;
	const uint32_t len_bytes = offset < values ? values :
				   offset < steps  ? steps - values :
						     halves_bytes;

	return (uint4 *)(tile.page + row * nr_tiles + tile.index * len_bytes + (offset - row));
}

/* Sets @energy and @error of a token that was @before. */
static __device__ __forceinline__ void measure(const kvp_token &before, kvp_token after,
					       float *energy, float *error)
{
	kvp_unrolled(i, KVP_TOKEN_FLOATS)
		after.at[i] -= before.at[i];
	*energy = kvp_token_energy(before);
	*error = kvp_token_energy(after);
}

namespace
{
/* The sides of a warp's token that it coded afresh, as they were. */
struct recoded {
	bool has_key;
	bool has_value;
	kvp_token key;
	kvp_token value;
};
} // namespace

static __device__ __forceinline__ recoded take_token(const struct kvp_layout &layout,
						     const arrival &arrival,
						     const kvp_warp_codec &to, uint32_t slot)
{
	const kvp_warp_codec from =
		kvp_warp_codec_make(layout, arrival.from, arrival.from_format, arrival.from_scales);
	const bool same_scales = from.scales == to.scales;
	recoded was = {};

	was.has_key = !kvp_keys_alike(&from.sides.keys, &to.sides.keys, same_scales);
	was.has_value = !kvp_values_alike(&from.sides.values, &to.sides.values, same_scales);
	if (was.has_key) {
		was.key = kvp_warp_decode_key(from, arrival.from_slot);
		kvp_warp_encode_key(to, slot, was.key);
	} else {
		kvp_warp_copy_key(to, slot, from, arrival.from_slot);
	}
	if (was.has_value) {
		was.value = kvp_warp_decode_value(from, arrival.from_slot);
		kvp_warp_encode_value(to, slot, was.value);
	} else {
		kvp_warp_copy_value(to, slot, from, arrival.from_slot);
	}
	return was;
}

static __device__ __forceinline__ void report(const recoded &was, const kvp_warp_codec &to,
					      uint32_t slot, struct kvp_coding_error *out)
{
	struct kvp_coding_error loss = {};

	if (was.has_key)
		measure(was.key, kvp_warp_decode_key(to, slot), &loss.key_energy, &loss.key_error);
	if (was.has_value)
		measure(was.value, kvp_warp_decode_value(to, slot), &loss.value_energy,
			&loss.value_error);
	if (!kvp_warp_lane())
		*out = loss;
}

static __global__ void __launch_bounds__(TILE_THREADS)
	fill_tiles(const struct kvp_layout layout, KVP_CONSTANT(kvp_jobs<tile>) tiles)
{
	const tile &tile = tiles[blockIdx.x];
	const uint32_t slot = threadIdx.x / KVP_WARP_LANES;
	const arrival arrival = tile.arrivals[slot];
	uint4 *const staged = (uint4 *)kvp_shared_memory();
	const kvp_warp_codec to =
		kvp_warp_codec_make(tile_layout(layout), staged, tile.format, arrival.to_scales);
	const uint32_t nr_vectors = to.sides.starts[KVP_NR_PARTS] / sizeof(uint4);
	const uint32_t nr_tiles = layout.page_tokens / KVP_TILE_TOKENS;
	recoded was = {};

	for (uint32_t i = threadIdx.x; i < nr_vectors; i += TILE_THREADS)
		staged[i] = *vector_in_page(tile, to.sides, nr_tiles, i * sizeof(uint4));
	__syncthreads();
	if (arrival.from)
		was = take_token(layout, arrival, to, slot);
	__syncthreads();
	for (uint32_t i = threadIdx.x; i < nr_vectors; i += TILE_THREADS)
		*vector_in_page(tile, to.sides, nr_tiles, i * sizeof(uint4)) = staged[i];
	if (arrival.error)
		report(was, to, slot, arrival.error);
}

static cudaError_t flush(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			 kvp_job_list<tile> *list)
{
	const struct kvp_layout staged = tile_layout(*layout);
	const uint32_t nr_tiles = list->count;
	uint32_t shared_bytes = 0;
	kvp_jobs<tile> tiles;

	list->count = 0;
	for (uint32_t i = 0; i < nr_tiles; i++) {
		struct kvp_sides sides;

		kvp_sides_init(&sides, &staged, list->jobs[i].format);
		shared_bytes = kvp_max(shared_bytes, sides.starts[KVP_NR_PARTS]);
	}
	if (cudaError_t err = kvp_jobs_pass(queue, list->jobs, nr_tiles, &tiles))
		return err;
	return kvp_launch(fill_tiles, nr_tiles, TILE_THREADS, shared_bytes, queue->stream, *layout,
			  tiles);
}

/* The listed tile that @slot of @page is in. That page's tiles are those from @first on. */
static tile *tile_for(kvp_job_list<tile> *list, uint32_t first, const struct kvp_coded_page *page,
		      uint32_t slot)
{
	const uint8_t index = slot / KVP_TILE_TOKENS;

	for (uint32_t i = first; i < list->count; i++)
		if (list->jobs[i].index == index)
			return &list->jobs[i];
	list->jobs[list->count] = { (char *)page->data, page->format, index, {} };
	return &list->jobs[list->count++];
}

static void add_move(kvp_job_list<tile> *list, uint32_t first, const struct kvp_move *move)
{
	for (uint32_t t = 0; t < move->nr_tokens; t++) {
		const uint32_t slot = move->to_slots[t];

		tile_for(list, first, &move->to, slot)->arrivals[slot % KVP_TILE_TOKENS] = {
			move->from.data,   move->from.scales,
			move->to.scales,   move->errors ? move->errors + slot : nullptr,
			move->from.format, move->from_slots[t],
		};
	}
}

cudaError_t kvp_cuda_move(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			  const struct kvp_move *moves, uint32_t nr_moves)
{
	kvp_job_list<tile> list;

	for (uint32_t i = 0; i < nr_moves;) {
		const uint32_t first = list.count;

		for (const void *page = moves[i].to.data; i < nr_moves && moves[i].to.data == page;
		     i++)
			add_move(&list, first, &moves[i]);
		if (list.count + layout->page_tokens / KVP_TILE_TOKENS <= list.capacity)
			continue;
		if (cudaError_t err = flush(queue, layout, &list))
			return err;
	}
	return list.count ? flush(queue, layout, &list) : cudaSuccess;
}
