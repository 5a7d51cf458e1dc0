/*
 * decode_task.cuh - what one warp holds while it folds a lane's pages into a few rows.
 *
 * Both products have the page on the long side of the matrix operation:
 *
 *	logits [16 tokens][8] = keys [16 tokens][channels] * queries [channels][8]
 *	values [16 channels][8] = values [16 channels][16 tokens] * weights [16 tokens][8]
 *
 * The eight columns are a band of four rows, each as a high and a low 16-bit part, so
 * neither queries nor weights lose much to the page's type. With g and t as in ptx.cuh, a
 * thread gets both parts of row t of each band: for tokens g and g + 8, and for an eighth
 * of the channels. Within a product of keys, it supplies quarter t of the channels.
 *
 * DIM is the width that the kernel was built for. Keys and values may be narrower.
 */
#ifndef KVP_KERNELS_CUDA_DECODE_TASK_CUH
#define KVP_KERNELS_CUDA_DECODE_TASK_CUH

#include "kernels/cuda/codec.cuh"
#include "kernels/cuda/decode_state.cuh"

#define BAND_ROWS 4
/* A tile of quantized keys or values is at most half as large as one of 16-bit floats. */
#define STAGE_TILES 2
#define STAGE_TOKENS (STAGE_TILES * KVP_TILE_TOKENS)
#define NR_STAGES 2
#define NR_ENTRIES 16

/* What the kernel needs of a piece and its unit. Pages count from the unit's first. */
struct decode_piece {
	kvp_decode_state state;
	struct kvp_rows queries;
	const uint32_t *first_visible;
	const struct kvp_page_ref *pages;
	const struct kvp_page_extra *extras;
	const uint32_t *positions;
	const uint32_t *shifts;
	uint32_t position;
	uint32_t first_page;
	uint32_t end_page;
};

/* How a side of a page is read. */
enum side_path : uint8_t {
	PATH_PLAIN, /* a token at a time, in f32, from global memory */
	PATH_F16,
	PATH_BF16,
	PATH_CODES,
};

/* A page, with all that takes a load or a look at its format. */
struct alignas(16) page_entry {
	char *data;
	const struct kvp_scales *scales;
	uint32_t position;
	uint16_t values_at; /* these three count units of 16 bytes */
	uint16_t key_steps_at;
	uint16_t value_steps_at;
	uint16_t nr_tokens;
	uint8_t format;
	side_path keys;
	side_path values;
	bool shifted;
};

/* One or two tiles of a page, in chunks of 16 bytes. See decode_stage.cuh. */
template <uint32_t DIM> struct alignas(128) decode_stage {
	uint4 keys[2 * DIM];
	uint4 values[2 * DIM];
	uint32_t positions[STAGE_TOKENS];
	uint16_t key_steps[STAGE_TOKENS];
	uint16_t value_steps[STAGE_TOKENS];
};

/* A band as the right operand of a product of keys: what each thread loads, two steps at a time. */
template <uint32_t DIM> struct band_operand {
	uint4 fragments[DIM / 32][KVP_WARP_LANES];
};

template <uint32_t DIM> struct alignas(16) value_channels {
	float scales[DIM];
	float offsets[DIM];
};

template <uint32_t DIM, uint32_t BANDS> struct decode_shared {
	decode_stage<DIM> stages[NR_STAGES];
	band_operand<DIM> float_queries[BANDS];
	band_operand<DIM> coded_queries[BANDS];
	value_channels<DIM> channels;
	float token[DIM]; /* for the plain path */
	page_entry entries[NR_ENTRIES];
};

/* The logit of a quantized key is base + step * unit * product. */
struct coded_terms {
	float base;
	float unit;
};

/* A thread's share of one row. */
template <uint32_t DIM> struct decode_row {
	float plain[DIM / 8]; /* [i] is channel 8i + g */
	float4 rotated[DIM / 32]; /* [i] is from channel 32i + 4g on */
	kvp_total total;
	float *logits; /* NULL unless it keeps them */
	uint32_t first_visible;
	uint32_t end_visible;
	float float_unit; /* the logit of a float key is this times the product */
	coded_terms coded;
};

/* What does not change. */
template <uint32_t DIM, uint32_t BANDS> struct decode_scope {
	const struct kvp_attn &attn;
	const decode_piece &piece;
	uint32_t lane;
	uint32_t first_row;

	__device__ decode_shared<DIM, BANDS> &shared() const
	{
		return *(decode_shared<DIM, BANDS> *)kvp_shared_memory();
	}
};

template <uint32_t DIM, uint32_t BANDS> struct decode_task : decode_scope<DIM, BANDS> {
	/* What the operands in shared memory were made for. */
	side_path float_path;
	const struct kvp_scales *key_scales;
	const struct kvp_scales *value_scales;
	decode_row<DIM> rows[BANDS];
};

/* One tile of a stage. */
template <uint32_t DIM> struct decode_tile {
	const page_entry &entry;
	decode_stage<DIM> &stage;
	uint32_t nth; /* in the stage */
	uint32_t page;
	uint32_t first_slot;
};

/* A float for each of a thread's rows and its two tokens. */
template <uint32_t BANDS> struct tile_floats {
	float at[BANDS][2];
};

#define TASK_FUNCTION template <uint32_t DIM, uint32_t BANDS> static __device__ __forceinline__
/* For what few tiles need. Inlined, its set-up is hoisted into every stage, and takes registers. */
#define RARE_FUNCTION static __device__ __noinline__

static __device__ __forceinline__ uint32_t thread_g()
{
	return kvp_warp_lane() / 4;
}

static __device__ __forceinline__ uint32_t thread_t()
{
	return kvp_warp_lane() % 4;
}

/* Over the eight threads that share a row. */
static __device__ __forceinline__ float row_sum(float value)
{
	kvp_unrolled(stage, 3)
		value += __shfl_xor_sync(KVP_WHOLE_WARP, value, 4 << stage);
	return value;
}

static __device__ __forceinline__ float row_max(float value)
{
	kvp_unrolled(stage, 3)
		value = fmaxf(value, __shfl_xor_sync(KVP_WHOLE_WARP, value, 4 << stage));
	return value;
}

TASK_FUNCTION bool has_row(const decode_scope<DIM, BANDS> &task, uint32_t band)
{
	return task.first_row + band * BAND_ROWS + thread_t() < task.piece.state.nr_rows;
}

/* Threads beyond the unit's last row repeat it, and store nothing. */
TASK_FUNCTION uint32_t row_index(const decode_scope<DIM, BANDS> &task, uint32_t band)
{
	return has_row(task, band) ? task.first_row + band * BAND_ROWS + thread_t() :
				     task.piece.state.nr_rows - 1;
}

/* Where a slot is among those of the piece. */
TASK_FUNCTION size_t piece_slot(const decode_scope<DIM, BANDS> &task, uint32_t page, uint32_t slot)
{
	return (size_t)(page - task.piece.first_page) * task.attn.layout.page_tokens + slot;
}

#endif
