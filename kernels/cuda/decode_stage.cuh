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

/* At the full width, all offsets are constants. */
template <uint32_t DIM>
static __device__ __forceinline__ void fetch_float_keys(const struct kvp_layout &layout,
							const decode_tile<DIM> &tile)
{
	const uint32_t nr_chunks = 2 * layout.key_dim;
	const uint4 *from = (const uint4 *)tile.entry.data +
			    (tile.first_slot / KVP_TILE_TOKENS * nr_chunks + kvp_warp_lane());
	const auto place = [&](uint32_t first) {
		return tile.stage.keys + first +
		       (kvp_warp_lane() ^ float_key_swizzle(first / (DIM / 2)));
	};

	if (layout.key_dim == DIM) {
		kvp_unrolled(i, 2 * DIM / KVP_WARP_LANES)
			kvp_copy_async(place(i * KVP_WARP_LANES), from + i * KVP_WARP_LANES);
		return;
	}
#pragma unroll 1
	for (uint32_t first = 0; first < 2 * DIM; first += KVP_WARP_LANES) {
		if (first + kvp_warp_lane() < nr_chunks)
			kvp_copy_async(place(first), from + first);
		else
			*place(first) = make_uint4(0, 0, 0, 0);
	}
}

template <uint32_t DIM>
static __device__ __forceinline__ void
fetch_coded_keys(const struct kvp_layout &layout, const decode_tile<DIM> &first, bool both_tiles)
{
	const enum kvp_code code = kvp_format_keys(first.entry.format);
	const uint32_t nr_chunks = 4 * kvp_key_words(&layout, bits_of(code));
	const uint4 *from =
		(const uint4 *)first.entry.data + first.first_slot / KVP_TILE_TOKENS * nr_chunks;

#pragma unroll 1
	for (uint32_t chunk = kvp_warp_lane(); chunk < nr_chunks; chunk += KVP_WARP_LANES) {
		uint4 *to =
			&first.stage.keys[chunk ^ coded_key_swizzle((chunk << code) / (DIM / 2))];

		kvp_copy_async(to, from + chunk);
		if (both_tiles)
			kvp_copy_async(to + DIM, from + chunk + nr_chunks);
	}
}

/* A line is a token's values. */
template <uint32_t DIM>
static __device__ __forceinline__ void fetch_float_values(const struct kvp_layout &layout,
							  const decode_tile<DIM> &tile)
{
	constexpr uint32_t full_width = DIM / 8, lines_at_once = KVP_WARP_LANES / full_width;
	const uint32_t width = layout.value_pitch / 8;
	const uint32_t line = kvp_warp_lane() / full_width, column = kvp_warp_lane() % full_width;
	const uint4 *from = (const uint4 *)tile.entry.data +
			    (tile.entry.values_at + (tile.first_slot + line) * width + column);
	const auto place = [&](uint32_t first) {
		return tile.stage.values + first * full_width +
		       (kvp_warp_lane() ^ value_swizzle(first + line));
	};

	if (width == full_width) {
		kvp_unrolled(i, KVP_TILE_TOKENS / lines_at_once)
			kvp_copy_async(place(i * lines_at_once), from + i * KVP_WARP_LANES);
		return;
	}
#pragma unroll 1
	for (uint32_t first = 0; first < KVP_TILE_TOKENS; first += lines_at_once)
		if (column < width)
			kvp_copy_async(place(first), from + first * width);
}

/* A line is a word of each channel. */
template <uint32_t DIM>
static __device__ __forceinline__ void
fetch_coded_values(const struct kvp_layout &layout, const decode_tile<DIM> &first, bool both_tiles)
{
	const uint32_t nr_lines = bits_of(kvp_format_values(first.entry.format)) / 2;
	const uint32_t width = layout.value_pitch / 4, nr_chunks = nr_lines * width;
	const uint4 *from =
		(const uint4 *)first.entry.data +
		(first.entry.values_at + first.first_slot / KVP_TILE_TOKENS * nr_chunks);

#pragma unroll 1
	for (uint32_t chunk = kvp_warp_lane(); chunk < nr_lines * (DIM / 4);
	     chunk += KVP_WARP_LANES) {
		const uint32_t line = chunk / (DIM / 4), column = chunk % (DIM / 4);
		uint4 *to = &first.stage.values[chunk ^ value_swizzle(line)];

		if (column >= width)
			continue;
		kvp_copy_async(to, from + (line * width + column));
		if (both_tiles)
			kvp_copy_async(to + DIM, from + (line * width + column + nr_chunks));
	}
}

/* Positions and steps, for @nr_slots from the stage's first tile on. Codes imply positions. */
TASK_FUNCTION void fetch_token_data(const decode_task<DIM, BANDS> &task,
				    const decode_tile<DIM> &first, uint32_t nr_slots)
{
	const page_entry &entry = first.entry;
	const uint4 *steps = (const uint4 *)entry.data + (first.first_slot / 8 + kvp_warp_lane());

	if (kvp_warp_lane() < nr_slots / 4)
		kvp_copy_async(&first.stage.positions[4 * kvp_warp_lane()],
			       task.piece.positions +
				       piece_slot(task, first.page, first.first_slot) +
				       4 * kvp_warp_lane());
	if (kvp_warp_lane() >= nr_slots / 8)
		return;
	if (has_key_steps(entry))
		kvp_copy_async(&first.stage.key_steps[8 * kvp_warp_lane()],
			       steps + entry.key_steps_at);
	if (entry.values == PATH_CODES)
		kvp_copy_async(&first.stage.value_steps[8 * kvp_warp_lane()],
			       steps + entry.value_steps_at);
}

/* Starts the copies of a stage of @nr_slots, given its first tile. Empty tiles are not read. */
TASK_FUNCTION void fetch_stage(const decode_task<DIM, BANDS> &task, const decode_tile<DIM> &first,
			       uint32_t nr_slots)
{
	const page_entry &entry = first.entry;
	const bool both_tiles =
		nr_slots == STAGE_TOKENS && first.first_slot + KVP_TILE_TOKENS < entry.nr_tokens;

	if (first.first_slot >= entry.nr_tokens)
		return;
	if (entry.keys == PATH_CODES)
		fetch_coded_keys(task.attn.layout, first, both_tiles);
	else if (entry.keys != PATH_PLAIN)
		fetch_float_keys(task.attn.layout, first);
	if (entry.values == PATH_CODES)
		fetch_coded_values(task.attn.layout, first, both_tiles);
	else if (entry.values != PATH_PLAIN)
		fetch_float_values(task.attn.layout, first);
	if (task.piece.positions)
		fetch_token_data(task, first, nr_slots);
}

#endif
