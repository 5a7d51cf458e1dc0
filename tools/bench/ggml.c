/* ggml.c - ggml's attention as a contender, in the decoder's shape. */
#include "tools/bench/ggml.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"
#include "kernels/kernel.h"
#include "tools/bench/decoder.h"
#include "tools/bench/memory.h"

#define GROUP (KVP_DECODER_Q_HEADS / KVP_DECODER_KV_HEADS)
/* Rows of noise that are quantized; the rest are copies. */
#define NOISE_ROWS 1024
/* Ample for a sequence's graph, queries and output, but for logits. */
#define SPARE_BYTES (256 * KIB)
/* Likewise for one computation's work. ggml aborts if either is short. */
#define WORK_BYTES (16 * MIB)

struct arena {
	size_t len_bytes;
	void *base;
	bool no_data;
};

/* Contexts, tensors and graphs are opaque. Each member is the function ggml_<member>. */
struct api {
	void (*cpu_init)(void);
	int (*cpu_has_avx2)(void);
	void *(*init)(struct arena arena);
	void (*reset)(void *context);
	void (*free)(void *context);
	size_t (*row_size)(int type, int64_t nr_elements);
	void *(*new_tensor_3d)(void *context, int type, int64_t dim, int64_t nr_rows,
			       int64_t nr_heads);
	void *(*get_data)(const void *tensor);
	size_t (*quantize_chunk)(int type, const float *from, void *to, int64_t start,
				 int64_t nr_rows, int64_t dim, const float *importance);
	void *(*flash_attn_ext)(void *context, void *queries, void *keys, void *values, void *mask,
				float scale, float max_bias, float softcap);
	void *(*mul_mat)(void *context, void *left, void *right);
	void *(*soft_max_ext_inplace)(void *context, void *logits, void *mask, float scale,
				      float max_bias);
	void *(*new_graph)(void *context);
	void (*build_forward_expand)(void *graph, void *tensor);
	int (*graph_compute_with_ctx)(void *context, void *graph, int nr_threads);
};

struct kvp_ggml {
	struct api api;
	struct kvp_ggml_spec spec;
	void *memory;
	void *tensors; /* a context in that memory */
	void *work; /* another, emptied before each computation */
	uint32_t nr_seqs;
	uint32_t next_seq;
	float noise[NOISE_ROWS * KVP_DECODER_DIM];
	void *graphs[]; /* [nr_seqs] */
};

#define FIND(name) (*(void **)&api->name = dlsym(library, "ggml_" #name))

/* The library stays loaded: its OpenMP runtime cannot be unloaded safely. */
static int load(const char *dir, struct api *api)
{
	const struct kvp_kernel *avx2;
	char path[PATH_MAX];
	void *library;

	snprintf(path, sizeof(path), "%s/libggml-cpu.so", dir);
	library = dlopen(path, RTLD_NOW);
	if (!library ||
	    !(FIND(cpu_init) && FIND(cpu_has_avx2) && FIND(init) && FIND(reset) && FIND(free) &&
	      FIND(row_size) && FIND(new_tensor_3d) && FIND(get_data) && FIND(quantize_chunk) &&
	      FIND(flash_attn_ext) && FIND(mul_mat) && FIND(soft_max_ext_inplace) &&
	      FIND(new_graph) && FIND(build_forward_expand) && FIND(graph_compute_with_ctx)))
		return kvp_fail(-EINVAL, "cannot load ggml: %s", dlerror());
	api->cpu_init();
	if (!api->cpu_has_avx2() && !kvp_kernel_find("avx2", &avx2))
		return kvp_fail(-EINVAL,
				"the ggml in %s was built without AVX2 and is no fair peer; build "
				"it with GGML_NATIVE=ON",
				dir);
	return 0;
}

/* Head-major, which is ggml's fastest: [head][token][dim], or [head][dim][token] if @transposed. */
static void *new_side(const struct kvp_ggml *ggml, bool transposed)
{
	const struct api *api = &ggml->api;
	const struct kvp_ggml_spec *spec = &ggml->spec;
	size_t row_bytes = api->row_size(spec->type, KVP_DECODER_DIM);
	size_t nr_rows = (size_t)spec->nr_tokens * KVP_DECODER_KV_HEADS;
	void *tensor = api->new_tensor_3d(
		ggml->tensors, spec->type, transposed ? spec->nr_tokens : KVP_DECODER_DIM,
		transposed ? KVP_DECODER_DIM : spec->nr_tokens, KVP_DECODER_KV_HEADS);
	char *data = api->get_data(tensor);

	api->quantize_chunk(spec->type, ggml->noise, data, 0, kvp_min(NOISE_ROWS, nr_rows),
			    KVP_DECODER_DIM, NULL);
	for (size_t row = NOISE_ROWS; row < nr_rows; row += NOISE_ROWS)
		memcpy(data + row * row_bytes, data,
		       kvp_min(NOISE_ROWS, nr_rows - row) * row_bytes);
	return tensor;
}

static void *new_attention(const struct kvp_ggml *ggml, void *queries)
{
	const struct api *api = &ggml->api;
	const float scale = 1 / sqrtf(KVP_DECODER_DIM);
	void *keys = new_side(ggml, false), *values = new_side(ggml, ggml->spec.by_matmul);
	void *context = ggml->tensors, *logits;

	if (!ggml->spec.by_matmul)
		return api->flash_attn_ext(context, queries, keys, values, NULL, scale, 0, 0);
	logits = api->mul_mat(context, keys, queries);
	return api->mul_mat(context, values,
			    api->soft_max_ext_inplace(context, logits, NULL, scale, 0));
}

/* A group's query heads are the rows of one head, as if they were tokens. */
static void *new_graph(struct kvp_ggml *ggml, uint64_t *state)
{
	const struct api *api = &ggml->api;
	void *queries = api->new_tensor_3d(ggml->tensors, KVP_GGML_F32, KVP_DECODER_DIM, GROUP,
					   KVP_DECODER_KV_HEADS);
	void *graph = api->new_graph(ggml->tensors);

	kvp_decoder_noise(api->get_data(queries), KVP_F32, KVP_DECODER_Q_HEADS * KVP_DECODER_DIM,
			  state);
	api->build_forward_expand(graph, new_attention(ggml, queries));
	return graph;
}

int kvp_ggml_open(const char *dir, const struct kvp_ggml_spec *spec, struct kvp_ggml **out)
{
	const size_t spare_bytes =
		SPARE_BYTES +
		(spec->by_matmul ? sizeof(float) * KVP_DECODER_Q_HEADS * spec->nr_tokens : 0);
	struct kvp_ggml *ggml;
	struct arena arena = { 0 };
	struct api api;
	uint64_t seq_bytes, nr_seqs, state = 0;
	int err = load(dir, &api);

	if (err)
		return err;
	seq_bytes = 2 * api.row_size(spec->type, KVP_DECODER_DIM) * KVP_DECODER_KV_HEADS *
		    spec->nr_tokens;
	nr_seqs = kvp_div_up(spec->total_bytes, seq_bytes);
	arena.len_bytes = nr_seqs * (seq_bytes + spare_bytes);
	/* Huge pages, as ours have. */
	arena.base = kvp_huge_alloc(arena.len_bytes);
	ggml = calloc(1, sizeof(*ggml) + nr_seqs * sizeof(*ggml->graphs));
	if (!ggml || !arena.base) {
		free(ggml);
		free(arena.base);
		return kvp_fail(-ENOMEM, "out of memory for ggml's KV");
	}
	ggml->api = api;
	ggml->spec = *spec;
	ggml->memory = arena.base;
	ggml->tensors = api.init(arena);
	ggml->work = api.init((struct arena){ .len_bytes = WORK_BYTES + spare_bytes });
	kvp_decoder_noise(ggml->noise, KVP_F32, ARRAY_SIZE(ggml->noise), &state);
	while (ggml->nr_seqs < nr_seqs)
		ggml->graphs[ggml->nr_seqs++] = new_graph(ggml, &state);
	*out = ggml;
	return 0;
}

void kvp_ggml_close(struct kvp_ggml *ggml)
{
	if (!ggml)
		return;
	ggml->api.free(ggml->work);
	ggml->api.free(ggml->tensors);
	free(ggml->memory);
	free(ggml);
}

int kvp_ggml_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_ggml *ggml = context;
	void *graph = ggml->graphs[ggml->next_seq++ % ggml->nr_seqs];
	uint64_t start_ns;
	int status;

	ggml->api.reset(ggml->work);
	start_ns = ggml->spec.clock_ns();
	status = ggml->api.graph_compute_with_ctx(ggml->work, graph, ggml->spec.nr_threads);
	*elapsed_ns = ggml->spec.clock_ns() - start_ns;
	*bytes = ggml->spec.nr_tokens * KVP_DECODER_TOKEN_BYTES;
	return status ? kvp_fail(-EIO, "ggml failed with status %d", status) : 0;
}
