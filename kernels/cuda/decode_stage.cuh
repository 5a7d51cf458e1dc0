/*
 * decode_stage.cuh - bring pages into shared memory, ahead of their use.
 *
 * Chunks keep their order, but for an XOR within each 128 bytes that spreads what a warp
 * reads at once over all banks. What is past a side's width is left as it was, except
 * in float keys, where it would be multiplied.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_STAGE_CUH
#define KVP_KERNELS_CUDA_DECODE_STAGE_CUH

#include "kernels/cuda/decode_task.cuh"

static __device__ __forceinline__ uint32_t float_key_swizzle(uint32_t quarter)
{
	return (quarter & 1) | (quarter & 2) << 1;
}

static __device__ __forceinline__ uint32_t coded_key_swizzle(uint32_t quarter)
{
	return quarter << 1;
}

/* Differs among any eight lines, and in its top bit between neighbours. */
static __device__ __forceinline__ uint32_t value_swizzle(uint32_t line)
{
	return line * 5 % 8;
}

static __device__ __forceinline__ side_path path_of(const struct kvp_side &side)
{
	if (side.code)
		return PATH_CODES;
	return side.type == KVP_FORMAT_F16  ? PATH_F16 :
	       side.type == KVP_FORMAT_BF16 ? PATH_BF16 :
					      PATH_PLAIN;
}

static __device__ __forceinline__ page_entry resolve_page(const struct kvp_layout &layout,
							  const decode_piece &piece, size_t index)
{
	const struct kvp_page_ref ref = piece.pages[index];
	struct kvp_sides sides;
	page_entry entry;

	entry.scales = piece.extras ? piece.extras[index].scales : nullptr;
	entry.shifted = piece.shifts && piece.shifts[index * layout.page_tokens];
	kvp_sides_init(&sides, &layout, ref.format);
	entry.data = (char *)ref.data;
	entry.position = ref.position;
	entry.values_at = sides.starts[KVP_PART_VALUES] / 16;
	entry.key_steps_at = sides.starts[KVP_PART_KEY_STEPS] / 16;
	entry.value_steps_at = sides.starts[KVP_PART_VALUE_STEPS] / 16;
	entry.nr_tokens = ref.nr_tokens;
	entry.format = ref.format;
	entry.keys = entry.shifted ? PATH_PLAIN : path_of(sides.keys);
	entry.values = sides.values.code && sides.values.scheme != KVP_SCHEME_ROTATED ?
			       PATH_PLAIN :
			       path_of(sides.values);
	return entry;
}

static __device__ __forceinline__ bool has_key_steps(const page_entry &entry)
{
	return entry.key_steps_at != entry.value_steps_at;
}

/* Of a side that is quantized. */
static __device__ __forceinline__ uint32_t bits_of(enum kvp_code code)
{
	return 16u >> code;
}

/* How many slots from @slot on go into one stage. */
static __device__ __forceinline__ uint32_t stage_slots(const struct kvp_layout &layout,
						       const page_entry &entry, uint32_t slot)
{
	const bool small = entry.keys == PATH_CODES && entry.values == PATH_CODES;

	return small && slot + STAGE_TOKENS <= layout.page_tokens ? STAGE_TOKENS : KVP_TILE_TOKENS;
}

template <uint32_t DIM>
static __device__ __forceinline__ void fetch_float_keys(const struct kvp_layout &layout,
							const decode_tile<DIM> &tile)
{
	const uint32_t nr_chunks = 2 * layout.key_dim;
	const uint4 *from = (const uint4 *)tile.entry.data +
			    (tile.first_slot / KVP_TILE_TOKENS * nr_chunks + threadIdx.x);

	kvp_unrolled(i, 2 * DIM / KVP_WARP_LANES) {
		const uint32_t first = i * KVP_WARP_LANES;
		uint4 *to = &tile.stage.keys[first +
					     (threadIdx.x ^ float_key_swizzle(first / (DIM / 2)))];

		if (first + threadIdx.x < nr_chunks)
			kvp_copy_async(to, from + first);
		else
			*to = make_uint4(0, 0, 0, 0);
	}
}

template <uint32_t DIM>
static __device__ __forceinline__ void fetch_coded_keys(const struct kvp_layout &layout,
							const decode_tile<DIM> &tile)
{
	const enum kvp_code code = kvp_format_keys(tile.entry.format);
	const uint32_t nr_chunks = 4 * kvp_key_words(&layout, bits_of(code));
	const uint4 *from =
		(const uint4 *)tile.entry.data + tile.first_slot / KVP_TILE_TOKENS * nr_chunks;

	kvp_unrolled(i, DIM / KVP_WARP_LANES) {
		const uint32_t chunk = i * KVP_WARP_LANES + threadIdx.x;
		const uint32_t quarter = (chunk << code) / (DIM / 2);

		if (chunk < nr_chunks)
			kvp_copy_async(&tile.stage.keys[tile.nth * DIM +
							(chunk ^ coded_key_swizzle(quarter))],
				       from + chunk);
	}
}

/* A line is a token of floats, or a word of codes for each channel. @to has WIDTH chunks in one. */
template <uint32_t WIDTH, uint32_t MAX_LINES>
static __device__ __forceinline__ void fetch_lines(uint4 *to, const uint4 *from, uint32_t width,
						   uint32_t nr_lines)
{
	kvp_unrolled(i, MAX_LINES * WIDTH / KVP_WARP_LANES) {
		const uint32_t chunk = i * KVP_WARP_LANES + threadIdx.x;
		const uint32_t line = chunk / WIDTH, column = chunk % WIDTH;

		if (line < nr_lines && column < width)
			kvp_copy_async(&to[chunk ^ value_swizzle(line)],
				       from + (line * width + column));
	}
}

template <uint32_t DIM>
static __device__ __forceinline__ void fetch_values(const struct kvp_layout &layout,
						    const decode_tile<DIM> &tile)
{
	const uint4 *values = (const uint4 *)tile.entry.data + tile.entry.values_at;

	if (tile.entry.values == PATH_CODES) {
		const uint32_t nr_lines = bits_of(kvp_format_values(tile.entry.format)) / 2;
		const uint32_t width = layout.value_pitch / 4;

		fetch_lines<DIM / 4, 4>(tile.stage.values + tile.nth * DIM,
					values + tile.first_slot / KVP_TILE_TOKENS * nr_lines *
							 width,
					width, nr_lines);
	} else if (tile.entry.values != PATH_PLAIN) {
		const uint32_t width = layout.value_pitch / 8;

		fetch_lines<DIM / 8, KVP_TILE_TOKENS>(tile.stage.values,
						      values + tile.first_slot * width, width,
						      KVP_TILE_TOKENS);
	}
}

/* Positions and steps, for @nr_slots from the stage's first tile on. */
TASK_FUNCTION void fetch_token_data(const decode_task<DIM, BANDS> &task,
				    const decode_tile<DIM> &first, uint32_t nr_slots)
{
	const page_entry &entry = first.entry;
	const uint4 *steps = (const uint4 *)entry.data + (first.first_slot / 8 + threadIdx.x);

	if (task.piece.positions && threadIdx.x < nr_slots / 4)
		kvp_copy_async(&first.stage.positions[4 * threadIdx.x],
			       task.piece.positions + piece_slot(task, first) + 4 * threadIdx.x);
	if (threadIdx.x >= nr_slots / 8)
		return;
	if (has_key_steps(entry))
		kvp_copy_async(&first.stage.key_steps[8 * threadIdx.x], steps + entry.key_steps_at);
	if (entry.values == PATH_CODES)
		kvp_copy_async(&first.stage.value_steps[8 * threadIdx.x],
			       steps + entry.value_steps_at);
}

/* Starts the copies of a stage of @nr_slots, given its first tile. Empty tiles are not read. */
TASK_FUNCTION void fetch_stage(const decode_task<DIM, BANDS> &task, decode_tile<DIM> tile,
			       uint32_t nr_slots)
{
	const uint32_t end_slot = tile.first_slot + nr_slots;

	if (tile.first_slot >= tile.entry.nr_tokens)
		return;
	fetch_token_data(task, tile, nr_slots);
	do {
		if (tile.entry.keys == PATH_CODES)
			fetch_coded_keys(task.attn.layout, tile);
		else if (tile.entry.keys != PATH_PLAIN)
			fetch_float_keys(task.attn.layout, tile);
		fetch_values(task.attn.layout, tile);
		tile.nth++;
		tile.first_slot += KVP_TILE_TOKENS;
	} while (tile.first_slot < end_slot && tile.first_slot < tile.entry.nr_tokens);
}

#endif
