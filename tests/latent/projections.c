/* projections.c - seeded projections for a model, their file, and what they make of a token. */
#include "tests/latent/projections.h"

#include <math.h>
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/reference.h"

#define CHECKSUM_BYTES 32
#define MAX_HEADER_BYTES 8192

/* Columns of a cosine transform, which are orthonormal, with seeded signs and lengths. */
static struct projection make_projection(uint32_t width, uint32_t rank, uint64_t seed)
{
	struct projection made = { width, rank, test_alloc(width * rank, sizeof(float)),
				   test_alloc(width * rank, sizeof(float)),
				   test_alloc(width, sizeof(float)) };
	float signs[MAX_WIDTH], lengths[MAX_WIDTH];

	require(width && width <= MAX_WIDTH);
	reference_fill(made.offset, width, seed, 0.5f, KVP_FORMAT_F32);
	reference_fill(signs, width, seed + 1, 1, KVP_FORMAT_F32);
	reference_fill(lengths, width, seed + 2, 0.3f, KVP_FORMAT_F32);
	for (uint32_t j = 0; j < rank; j++) {
		const uint32_t wave = kvp_min(seed, width - rank) + j;
		const double norm = sqrt((wave ? 2.0 : 1.0) / width), length = 1.0 + lengths[j];

		for (uint32_t i = 0; i < width; i++) {
			double entry =
				copysign(norm, signs[i]) * cos(M_PI * (i + 0.5) * wave / width);

			made.down[i * rank + j] = (float)(entry * length);
			made.up[j * width + i] = (float)(entry / length);
		}
	}
	return made;
}

struct projections *projections_create(const struct rig_model *model, const char *method,
				       uint32_t key_rank, uint32_t value_rank)
{
	struct projections *made = test_alloc(0, sizeof(*made));
	int fd;

	made->method = method;
	made->nr_layers = model->nr_layers;
	for (uint32_t layer = 0; layer < model->nr_layers; layer++) {
		const struct kvp_layer_desc *desc = &model->layers[layer];

		made->has_rope |= desc->nr_rope_pairs > 0;
		for (uint32_t side = 0; !desc->shares_back && side < 2; side++) {
			uint32_t width =
				desc->nr_kv_heads * (side ? desc->value_dim : desc->key_dim);
			uint32_t rank = kvp_excess(side ? value_rank : key_rank, layer);

			made->of[layer][side] = make_projection(width, kvp_clamp(rank, 1, width),
								10 * (2 * layer + side));
		}
	}
	snprintf(made->path, sizeof(made->path), "%s/projections,XXXXXX", test_dir());
	fd = mkstemp(made->path);
	require(fd >= 0 && !close(fd));
	projections_write(made, NULL, NULL);
	return made;
}

void projections_free(struct projections *projections)
{
	for (uint32_t i = 0; i < 2 * projections->nr_layers; i++) {
		free(projections->of[i / 2][i % 2].down);
		free(projections->of[i / 2][i % 2].up);
		free(projections->of[i / 2][i % 2].offset);
	}
	unlink(projections->path);
	free(projections);
}

struct tensor {
	const char *name;
	const float *data;
	uint32_t nr_rows; /* 0 in a vector */
	uint32_t nr_columns;
	size_t len_bytes;
};

/* Indexed in the checksum's order. */
static struct tensor tensor_at(const struct projections *projections, uint32_t index)
{
	const struct projection *of = &projections->of[index / 6][index / 3 % 2];
	const size_t matrix_bytes = sizeof(float) * of->width * of->rank;

	return (struct tensor[]){
		{ "down", of->down, of->width, of->rank, matrix_bytes },
		{ "up", of->up, of->rank, of->width, matrix_bytes },
		{ "offset", of->offset, 0, of->width, sizeof(float) * of->width },
	}[index % 3];
}

static void print_metadata(FILE *out, const struct projections *projections)
{
	unsigned char digest[CHECKSUM_BYTES];
	char hex[2 * CHECKSUM_BYTES + 1];
	crypto_generichash_state state;

	require(sodium_init() >= 0 && !crypto_generichash_init(&state, NULL, 0, sizeof(digest)));
	for (uint32_t i = 0; i < 6 * projections->nr_layers; i++) {
		struct tensor tensor = tensor_at(projections, i);

		if (tensor.len_bytes)
			crypto_generichash_update(&state, (const void *)tensor.data,
						  tensor.len_bytes);
	}
	require(!crypto_generichash_final(&state, digest, sizeof(digest)));
	fprintf(out,
		"\"__metadata__\":{\"format\":\"kvpager-projections\",\"version\":\"1\","
		"\"method\":\"%s\",\"model\":\"tiny\",\"weights\":\"" PROJECTIONS_WEIGHTS "\","
		"\"rope\":\"%s\",\"checksum\":\"%s\"}",
		projections->method, projections->has_rope ? "yes" : "no",
		sodium_bin2hex(hex, sizeof(hex), digest, sizeof(digest)));
}

/* The data is in the reverse of the checksum's order, and no padding aligns it. */
static void print_header(char header[MAX_HEADER_BYTES], const struct projections *projections)
{
	FILE *out = fmemopen(header, MAX_HEADER_BYTES, "w");
	size_t offset = 0;

	require(out);
	fputc('{', out);
	print_metadata(out, projections);
	for (uint32_t i = 6 * projections->nr_layers; i--;) {
		struct tensor tensor = tensor_at(projections, i);

		if (!tensor.len_bytes)
			continue;
		fprintf(out, ",\"layers.%u.%s.%s\":{\"dtype\":\"F32\",\"shape\":[", i / 6,
			i / 3 % 2 ? "values" : "keys", tensor.name);
		if (tensor.nr_rows)
			fprintf(out, "%u,", tensor.nr_rows);
		fprintf(out, "%u],\"data_offsets\":[%zu,%zu]}", tensor.nr_columns, offset,
			offset + tensor.len_bytes);
		offset += tensor.len_bytes;
	}
	require(fputc('}', out) != EOF && !fclose(out));
}

size_t projections_write(const struct projections *projections, const char *from, const char *to)
{
	char original[MAX_HEADER_BYTES], header[2 * MAX_HEADER_BYTES];
	FILE *out = fopen(projections->path, "r+");
	uint64_t header_bytes;
	const char *found;
	long len_bytes;

	print_header(original, projections);
	found = strstr(original, from ? from : "");
	require_msg(out && found, "no %s in %s", from, original);
	header_bytes = snprintf(header, sizeof(header), "%.*s%s%s", (int)(found - original),
				original, from ? to : "", found + (from ? strlen(from) : 0));
	fwrite(&header_bytes, sizeof(header_bytes), 1, out);
	fputs(header, out);
	for (uint32_t i = 6 * projections->nr_layers; i--;) {
		struct tensor tensor = tensor_at(projections, i);

		if (tensor.len_bytes)
			fwrite(tensor.data, 1, tensor.len_bytes, out);
	}
	len_bytes = ftell(out);
	require(!fflush(out) && !ftruncate(fileno(out), len_bytes) && !fclose(out));
	return len_bytes;
}

double projection_apply(const struct projection *projection, float *row)
{
	float latent[MAX_WIDTH];
	double power = 0;

	for (uint32_t i = 0; i < projection->width; i++)
		row[i] -= projection->offset[i];
	reference_multiply(latent, row, projection->down, projection->width, projection->rank);
	reference_multiply(row, latent, projection->up, projection->rank, projection->width);
	for (uint32_t i = 0; i < projection->width; i++)
		row[i] += projection->offset[i];
	for (uint32_t j = 0; j < projection->rank; j++)
		power += (double)latent[j] * latent[j];
	return sqrt(power);
}
