/*
 * store.cu - copy tokens between callers' rows and pages, bit for bit as page.c does.
 *
 * A block takes one tile of a page, and a thread one channel of its 16 tokens. So
 * a warp moves a run of each row, and a key's tile is transposed in registers.
 */
#include "base/util.h"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/token.cuh"

#define MAX_THREADS (2 * KVP_LAYOUT_MAX_DIM)

namespace
{
/* The bits of one channel's elements, by slot of the tile. */
struct column {
	uint32_t at[KVP_TILE_TOKENS];
};

/* Where a column's slots [first, end) are. @data is the first of them. */
struct place {
	char *data;
	int64_t step; /* in elements */
	enum kvp_format type;
	uint32_t first;
	uint32_t end;
};

/* What a thread moves. */
struct route {
	place page;
	place rows; /* without slots in a value's padding, or if the caller has no such rows */
};
} // namespace

template <typename Element>
static __device__ __forceinline__ void read_elements(const place &from, column &out)
{
	kvp_unrolled(t, KVP_TILE_TOKENS)
		if (t >= from.first && t < from.end)
			out.at[t] = ((const Element *)from.data)[(t - from.first) * from.step];
}

template <typename Element>
static __device__ __forceinline__ void write_elements(const place &to, const column &bits)
{
	kvp_unrolled(t, KVP_TILE_TOKENS)
		if (t >= to.first && t < to.end)
			((Element *)to.data)[(t - to.first) * to.step] = bits.at[t];
}

/* The hardware's conversions would lose the sign and payload that the CPU's keep in a NaN. */
static __device__ __forceinline__ uint32_t convert(uint32_t bits, enum kvp_format from,
						   enum kvp_format to)
{
	const float value = from == KVP_FORMAT_F32 ? kvp_float_from_bits(bits) :
			    from == KVP_FORMAT_F16 ? kvp_f16_to_float(bits) :
						     kvp_bf16_to_float(bits);

	return to == KVP_FORMAT_F32 ? kvp_float_bits(value) :
	       to == KVP_FORMAT_F16 ? kvp_float_to_f16(value) :
				      kvp_float_to_bf16(value);
}

/* As elements of @type. The slots that @from lacks are 0. */
static __device__ __forceinline__ column read_column(const place &from, enum kvp_format type)
{
	column bits = {};

	if (from.type == KVP_FORMAT_F32)
		read_elements<uint32_t>(from, bits);
	else
		read_elements<uint16_t>(from, bits);
	if (from.type != type)
		kvp_unrolled(t, KVP_TILE_TOKENS)
			bits.at[t] = convert(bits.at[t], from.type, type);
	return bits;
}

static __device__ __forceinline__ void write_vectors(const place &to, const column &bits)
{
	if (to.type == KVP_FORMAT_F32) {
		kvp_unrolled(i, KVP_TILE_TOKENS / 4)
			((uint4 *)to.data)[i] = { bits.at[4 * i], bits.at[4 * i + 1],
						  bits.at[4 * i + 2], bits.at[4 * i + 3] };
		return;
	}

	const auto pair = [&](uint32_t t) { return bits.at[t] | bits.at[t + 1] << 16; };

	kvp_unrolled(i, KVP_TILE_TOKENS / 8)
		((uint4 *)to.data)[i] = { pair(8 * i), pair(8 * i + 2), pair(8 * i + 4),
					  pair(8 * i + 6) };
}

static __device__ __forceinline__ void write_column(const place &to, const column &bits)
{
	if (to.step == 1 && to.end - to.first == KVP_TILE_TOKENS &&
	    (uintptr_t)to.data % sizeof(uint4) == 0)
		write_vectors(to, bits);
	else if (to.type == KVP_FORMAT_F32)
		write_elements<uint32_t>(to, bits);
	else
		write_elements<uint16_t>(to, bits);
}

/* Of the tile from @slot on. Threads take a key's channels, and then a value's. */
static __device__ __forceinline__ route route_of(const struct kvp_layout &layout,
						 const struct kvp_page_io &io, uint32_t slot)
{
	const bool is_key = threadIdx.x < layout.key_dim;
	const uint32_t channel = is_key ? threadIdx.x : threadIdx.x - layout.key_dim;
	const uint32_t first = kvp_excess(io.first_slot, slot);
	const uint32_t end =
		kvp_clamp(kvp_excess(io.first_slot + io.nr_slots, slot), first, KVP_TILE_TOKENS);
	const struct kvp_rows rows = is_key ? io.keys : io.values;
	char *const values = (char *)io.page + kvp_value_offset(&layout, io.format);
	route route = {};

	route.page = { (char *)(is_key ? kvp_key_at(&layout, io.page, io.format, slot + first) :
					 kvp_value_at(&layout, values, io.format, slot + first)),
		       is_key ? 1 : layout.value_pitch, io.format, first, end };
	route.page.data += channel * (is_key ? KVP_TILE_TOKENS : 1) * kvp_format_bytes(io.format);
	route.rows.type = io.format;
	if (rows.data && first < end && (is_key || channel < layout.value_dim))
		route.rows = { (char *)kvp_rows_at(rows, slot + first - io.first_slot, 0).data +
				       channel * kvp_format_bytes(rows.format),
			       rows.token_stride, rows.format, first, end };
	return route;
}

KVP_ANYWHERE uint32_t tiles_of(const struct kvp_layout &layout, const struct kvp_page_io &io,
			       bool stores)
{
	if (stores && !io.first_slot)
		return layout.page_tokens / KVP_TILE_TOKENS;
	if (!io.nr_slots)
		return 0;
	return kvp_div_up(io.first_slot % KVP_TILE_TOKENS + io.nr_slots, KVP_TILE_TOKENS);
}

/* The grid is [ios][tiles]. */
static __global__ void __launch_bounds__(MAX_THREADS)
	copy_tiles(const struct kvp_layout layout, KVP_CONSTANT(kvp_jobs<struct kvp_page_io>) ios,
		   bool stores)
{
	const struct kvp_page_io io = ios[blockIdx.x];

	if (blockIdx.y >= tiles_of(layout, io, stores) ||
	    threadIdx.x >= layout.key_dim + layout.value_pitch)
		return;

	route route = route_of(layout, io,
			       (io.first_slot / KVP_TILE_TOKENS + blockIdx.y) * KVP_TILE_TOKENS);

	if (stores && !io.first_slot)
		route.page.end = KVP_TILE_TOKENS;
	else if (!route.rows.data)
		return;

	const place from = stores ? route.rows : route.page, to = stores ? route.page : route.rows;

	write_column(to, read_column(from, to.type));
}

static cudaError_t launch_some(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			       const struct kvp_page_io *ios, uint32_t nr_ios, bool stores)
{
	kvp_jobs<struct kvp_page_io> jobs;
	uint32_t nr_tiles = 0;

	for (uint32_t i = 0; i < nr_ios; i++)
		nr_tiles = kvp_max(nr_tiles, tiles_of(*layout, ios[i], stores));
	if (!nr_tiles)
		return cudaSuccess;
	if (cudaError_t err = kvp_jobs_pass(queue, ios, nr_ios, &jobs))
		return err;
	return kvp_launch(copy_tiles, dim3(nr_ios, nr_tiles),
			  kvp_round_up(layout->key_dim + layout->value_pitch, KVP_WARP_LANES), 0,
			  queue->stream, *layout, jobs, stores);
}

static cudaError_t launch_all(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			      const struct kvp_page_io *ios, uint32_t nr_ios, bool stores)
{
	const uint32_t most = KVP_CUDA_UPLOAD_BYTES / sizeof(*ios);
	cudaError_t err = cudaSuccess;

	for (uint32_t i = 0; !err && i < nr_ios; i += most)
		err = launch_some(queue, layout, ios + i, kvp_min(most, nr_ios - i), stores);
	return err;
}

cudaError_t kvp_cuda_store(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			   const struct kvp_page_io *ios, uint32_t nr_ios)
{
	return launch_all(queue, layout, ios, nr_ios, true);
}

cudaError_t kvp_cuda_load(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			  const struct kvp_page_io *ios, uint32_t nr_ios)
{
	return launch_all(queue, layout, ios, nr_ios, false);
}
