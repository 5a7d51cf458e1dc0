/*
 * copy.cu - gather, scatter and read plain bytes.
 *
 * Pieces are cut into chunks, which the warps take in turn, so that long and short
 * ones balance. A warp has a whole chunk in flight. A dozen blocks thus have 384 KiB,
 * which is three times what 64 GB/s deliver in a PCIe round trip of 2 microseconds.
 */
#include "base/util.h"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/token.cuh"

#define LOADS_IN_FLIGHT 8
#define CHUNK_BYTES (LOADS_IN_FLIGHT * KVP_WARP_LANES * sizeof(uint4))
#define BLOCK_WARPS 8
#define BLOCKS_PER_MULTIPROCESSOR 4
/* Keeps a length, and the chunks of a full list, within 32 bits. */
#define MAX_PIECE_BYTES GIB

namespace
{
struct piece {
	char *to;
	const char *from;
	uint32_t len_bytes;
	uint32_t end_chunk; /* counted from the start of the list */
};
} // namespace

/* A warp copies at most LOADS_IN_FLIGHT words a lane. */
template <typename Word>
static __device__ __forceinline__ void copy_round(Word *to, const Word *from, uint32_t count)
{
	Word words[LOADS_IN_FLIGHT] = {};

	kvp_unrolled(i, LOADS_IN_FLIGHT)
		if (from && kvp_channel(i) < count)
			words[i] = from[kvp_channel(i)];
	kvp_unrolled(i, LOADS_IN_FLIGHT)
		if (kvp_channel(i) < count)
			to[kvp_channel(i)] = words[i];
}

/* Copies the bytes [@first, @end) of @piece. */
template <typename Word>
static __device__ __forceinline__ void copy_words(const piece &piece, uint32_t first, uint32_t end)
{
	for (; first < end; first += LOADS_IN_FLIGHT * KVP_WARP_LANES * sizeof(Word))
		copy_round((Word *)(piece.to + first),
			   piece.from ? (const Word *)(piece.from + first) : nullptr,
			   (end - first) / sizeof(Word));
}

/* Both ends are alike in their alignment to a Word. Odd bytes go first and last. */
template <typename Word>
static __device__ __forceinline__ void copy_chunk(const piece &piece, uint32_t first, uint32_t end)
{
	const uint32_t head = kvp_min(first + -(uintptr_t)(piece.to + first) % sizeof(Word), end);
	const uint32_t tail = end - (end - head) % sizeof(Word);
	const uint32_t odd = first + kvp_warp_lane() < head ? first + kvp_warp_lane() :
							      tail + first + kvp_warp_lane() - head;

	copy_words<Word>(piece, head, tail);
	if (odd < end)
		piece.to[odd] = piece.from ? piece.from[odd] : 0;
}

static __device__ __forceinline__ uint32_t piece_with(const kvp_jobs<piece> &pieces, uint32_t chunk)
{
	uint32_t low = 0, high = pieces.count - 1;

	/* Most lists have a chunk for each piece. */
	if (pieces[high].end_chunk == pieces.count)
		return chunk;
	while (low < high) {
		uint32_t middle = (low + high) / 2;

		if (pieces[middle].end_chunk > chunk)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

static __global__ void __launch_bounds__(BLOCK_WARPS *KVP_WARP_LANES)
	copy_pieces(KVP_CONSTANT(kvp_jobs<piece>) pieces)
{
	const uint32_t nr_chunks = pieces[pieces.count - 1].end_chunk;
	const uint32_t nr_warps = gridDim.x * (blockDim.x / KVP_WARP_LANES);

	for (uint32_t chunk = kvp_warp_index(); chunk < nr_chunks; chunk += nr_warps) {
		const piece piece = pieces[piece_with(pieces, chunk)];
		const uint32_t first =
			(kvp_div_up(piece.len_bytes, CHUNK_BYTES) - (piece.end_chunk - chunk)) *
			CHUNK_BYTES;
		const uint32_t end = kvp_min(first + CHUNK_BYTES, piece.len_bytes);
		const uintptr_t skew = piece.from ? (uintptr_t)piece.to ^ (uintptr_t)piece.from : 0;

		if (skew % sizeof(uint4) == 0)
			copy_chunk<uint4>(piece, first, end);
		else if (skew % sizeof(uint32_t) == 0)
			copy_chunk<uint32_t>(piece, first, end);
		else
			copy_words<char>(piece, first, end);
	}
}

static cudaError_t flush(struct kvp_cuda_queue *queue, kvp_job_list<piece> *list,
			 uint32_t max_blocks)
{
	const uint32_t nr_chunks = list->jobs[list->count - 1].end_chunk;
	kvp_jobs<piece> pieces;
	cudaError_t err = kvp_jobs_pass(queue, list->jobs, list->count, &pieces);

	list->count = 0;
	if (err)
		return err;
	return kvp_launch(copy_pieces, kvp_min(kvp_div_up(nr_chunks, BLOCK_WARPS), max_blocks),
			  kvp_min(nr_chunks, BLOCK_WARPS) * KVP_WARP_LANES, 0, queue->stream,
			  pieces);
}

static void add_piece(kvp_job_list<piece> *list, const struct kvp_copy *copy, size_t offset)
{
	const uint32_t len_bytes = kvp_min(copy->len_bytes - offset, MAX_PIECE_BYTES);
	const uint32_t first_chunk = list->count ? list->jobs[list->count - 1].end_chunk : 0;

	list->jobs[list->count++] = {
		(char *)copy->to + offset,
		copy->from ? (const char *)copy->from + offset : nullptr,
		len_bytes,
		first_chunk + (uint32_t)kvp_div_up(len_bytes, CHUNK_BYTES),
	};
}

cudaError_t kvp_cuda_copy(struct kvp_cuda_queue *queue, const struct kvp_copy *copies,
			  uint32_t nr_copies, uint32_t nr_blocks)
{
	kvp_job_list<piece> list;

	if (!nr_blocks)
		nr_blocks = queue->nr_multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
	for (uint32_t i = 0; i < nr_copies; i++) {
		for (size_t offset = 0; offset < copies[i].len_bytes; offset += MAX_PIECE_BYTES) {
			add_piece(&list, &copies[i], offset);
			if (list.count < list.capacity)
				continue;
			if (cudaError_t err = flush(queue, &list, nr_blocks))
				return err;
		}
	}
	return list.count ? flush(queue, &list, nr_blocks) : cudaSuccess;
}

/* A warp for each chunk. */
static __global__ void __launch_bounds__(BLOCK_WARPS *KVP_WARP_LANES)
	read_chunks(const uint4 *from, size_t count)
{
	const size_t first = (size_t)kvp_warp_index() * LOADS_IN_FLIGHT * KVP_WARP_LANES;
	uint4 words[LOADS_IN_FLIGHT] = {};
	uint32_t digest = 0;

	kvp_unrolled(i, LOADS_IN_FLIGHT)
		if (first + kvp_channel(i) < count)
			words[i] = from[first + kvp_channel(i)];
	kvp_unrolled(i, LOADS_IN_FLIGHT)
		digest += words[i].x ^ words[i].y ^ words[i].z ^ words[i].w;
	/* An effect that depends on every byte, or the compiler would drop the loads. */
	if (digest == 0x9e3779b9)
		((volatile char *)kvp_shared_memory())[threadIdx.x] = 1;
}

cudaError_t kvp_cuda_read(struct kvp_cuda_queue *queue, const void *from, size_t len_bytes)
{
	const uint32_t nr_threads = BLOCK_WARPS * KVP_WARP_LANES;

	if (!len_bytes)
		return cudaSuccess;
	return kvp_launch(read_chunks, kvp_div_up(len_bytes, BLOCK_WARPS * CHUNK_BYTES), nr_threads,
			  nr_threads, queue->stream, (const uint4 *)from,
			  len_bytes / sizeof(uint4));
}
