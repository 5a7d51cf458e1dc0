/*
 * projections.c - a file of projections is refused with its cause, or gives its own numbers.
 *
 * An input is the header, a NUL and the tensors. The true checksum takes the place of PLACEHOLDER,
 * so that changed shapes and offsets get past it.
 */
#include "pager/latent/projections.h"

#include <endian.h>
#include <jansson.h>
#include <math.h>
#include <sodium.h>

#include "tests/fuzz/harness/fuzz.h"

#define WIDTH 4
#define NR_TENSORS 6
#define PLACEHOLDER "@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@"

static const char *const names[NR_TENSORS] = {
	"layers.0.keys.down",	"layers.0.keys.up",   "layers.0.keys.offset",
	"layers.0.values.down", "layers.0.values.up", "layers.0.values.offset",
};

static struct kvp_pager *pager;
static struct kvp_model *model;
static struct kvp_spec spec;

static void find_tensors(const char *header, struct input data, struct input *tensors)
{
	json_t *root = json_loads(header, 0, NULL);

	for (int i = 0; i < NR_TENSORS; i++) {
		json_t *offsets = json_object_get(json_object_get(root, names[i]), "data_offsets");
		size_t first = json_integer_value(json_array_get(offsets, 0));
		struct input rest = data;

		take_bytes(&rest, first);
		tensors[i] =
			take_bytes(&rest, json_integer_value(json_array_get(offsets, 1)) - first);
	}
	json_decref(root);
}

static void seal(char *header, const struct input *tensors)
{
	char *place = strstr(header, PLACEHOLDER), text[sizeof(PLACEHOLDER)];
	uint8_t digest[sizeof(text) / 2];
	crypto_generichash_state state;

	crypto_generichash_init(&state, NULL, 0, sizeof(digest));
	for (int i = 0; i < NR_TENSORS; i++)
		crypto_generichash_update(&state, tensors[i].at, tensors[i].len_bytes);
	crypto_generichash_final(&state, digest, sizeof(digest));
	if (place)
		memcpy(place, sodium_bin2hex(text, sizeof(text), digest, sizeof(digest)),
		       sizeof(text) - 1);
}

static void check(const struct kvp_projections *projections, float *block,
		  const struct input *tensors)
{
	for (int half = 0; half < KVP_NR_HALVES; half++, tensors += 3) {
		const struct kvp_projection *projection = &projections->layers[0].halves[half];
		const struct kvp_matrices matrices = kvp_matrices_in(block, projection);

		require(projection->width == WIDTH && projection->rank &&
			projection->rank <= WIDTH);
		require(projections->layers[1].halves[half].start == projection->start);
		require(tensors[0].len_bytes == sizeof(float) * WIDTH * projection->rank);
		require(!memcmp(matrices.down, tensors[0].at, tensors[0].len_bytes));
		require(!memcmp(matrices.up, tensors[1].at, tensors[1].len_bytes));
		require(!memcmp(matrices.up_bias, tensors[2].at, tensors[2].len_bytes));
	}
	for (size_t i = 0; i < projections->len_bytes / sizeof(*block); i++)
		require(isfinite(block[i]));
}

static int load(const struct kvp_safetensors *file, const struct input *tensors)
{
	struct kvp_projections *projections =
		allocate(sizeof(*projections) + 2 * sizeof(*projections->layers));
	float *block = NULL;
	int err;

	projections->method = spec.preset;
	err = kvp_projection_file_survey(file, model, projections);
	if (!err) {
		block = allocate(projections->len_bytes);
		err = kvp_projection_file_read(file, model, projections, block);
	}
	if (!err)
		check(projections, block, tensors);
	free(block);
	free(projections);
	return err;
}

static void run(struct input input)
{
	/* So far, the header's length is off. */
	int8_t skew = (int8_t)take_number(&input, 1);
	char *header = take_text(&input);
	uint64_t len_bytes = htole64(strlen(header) + skew);
	struct input tensors[NR_TENSORS];
	struct kvp_safetensors file;
	struct stream bytes;
	int err;

	find_tensors(header, input, tensors);
	seal(header, tensors);
	stream_open(&bytes);
	fwrite(&len_bytes, sizeof(len_bytes), 1, bytes.out);
	fputs(header, bytes.out);
	fwrite(input.at, 1, input.len_bytes, bytes.out);
	fflush(bytes.out);
	err = kvp_safetensors_open(as_file(bytes.bytes, bytes.len_bytes), &file);
	if (!err) {
		/* The tensors of a header that is longer or shorter lie elsewhere. */
		err = skew ? 0 : load(&file, tensors);
		kvp_safetensors_close(&file);
	}
	require(!err || err == -EBADMSG || err == -EINVAL || err == -ENOTSUP);
	require_cause(err);
	stream_close(&bytes);
	free(header);
}

static void add_file(int rank)
{
	const int shapes[3][2] = { { WIDTH, rank }, { rank, WIDTH }, { 1, WIDTH } };
	struct stream seed;
	int nr_floats = 0;

	stream_open(&seed);
	fprintf(seed.out,
		"%c{\"__metadata__\":{\"format\":\"kvpager-projections\",\"version\":\"1\","
		"\"method\":"
		"\"lorc\",\"weights\":\"w\",\"rope\":\"no\",\"checksum\":\"" PLACEHOLDER "\"}",
		0);
	for (int i = 0; i < NR_TENSORS; i++) {
		const int *shape = shapes[i % 3];

		fprintf(seed.out,
			",\"%s\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[%d,%d]}",
			names[i], shape[0], shape[1], 4 * nr_floats,
			4 * (nr_floats + shape[0] * shape[1]));
		nr_floats += shape[0] * shape[1];
	}
	fwrite("}", 1, 2, seed.out);
	for (int i = 0; i < nr_floats; i++)
		fwrite(&(float){ (float)i / 3 }, sizeof(float), 1, seed.out);
	stream_add_as_seed(&seed);
}

static void start(void)
{
	const struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = 16 * MIB, .nr_threads = 1);
	const struct kvp_layer_desc layers[] = {
		KVP_INIT(kvp_layer_desc, .nr_q_heads = 1, .key_dim = WIDTH),
		KVP_INIT(kvp_layer_desc, .nr_q_heads = 1, .key_dim = WIDTH, .shares_back = 1),
	};
	const struct kvp_model_desc desc =
		KVP_INIT(kvp_model_desc, .dtype = KVP_F32, .layers = layers, .nr_layers = 2,
			 .weights_id = "w");

	require_ok(kvp_pager_open(&config, &pager));
	require_ok(kvp_model_create(pager, &desc, &model));
	require_ok(kvp_spec_parse("lorc:projections=unused", &spec));
	add_file(1);
	add_file(WIDTH);
}

const struct target projections_target = {
	.name = "projections",
	.quick_runs = 2000,
	.max_bytes = 2048,
	.words = TEXTS("2147483647", "9223372036854775807", "-1", "[]", "null", "\x7f\x7f\x7f\x7f",
		       "\xff\xff\xff\x7f"),
	.start = start,
	.run = run,
};
