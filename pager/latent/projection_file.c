/* projection_file.c - check a file of projections against a model, and read it. */
#include <math.h>
#include <sodium.h>
#include <stdio.h>

#include "kernels/floats.h"
#include "pager/abi.h"
#include "pager/latent/projections.h"

#define FORMAT "kvpager-projections"
#define VERSION "1"
#define CHECKSUM_BYTES 32

/* In the order of the checksum. */
enum part {
	DOWN,
	UP,
	OFFSET,
	NR_PARTS,
};

static const char *const half_names[] = { "keys", "values" };
static const char *const part_names[] = { "down", "up", "offset" };

static bool says(const struct kvp_safetensors *file, const char *key, const char *value)
{
	return !strcmp(kvp_safetensors_metadata(file, key), value);
}

static int check_format(const struct kvp_safetensors *file, const char *policy)
{
	const char *version = kvp_safetensors_metadata(file, "version");

	if (!says(file, "format", FORMAT) || !*version)
		return kvp_fail(-EBADMSG, "it holds no projections; `python -m kvpager calibrate` "
					  "writes such a file");
	if (!says(file, "version", VERSION))
		return kvp_fail(-ENOTSUP, "it has version %.16s, and this release reads version %s",
				version, VERSION);
	if (!says(file, "method", policy))
		return kvp_fail(-EINVAL, "it was made by the method \"%.16s\", not by \"%s\"",
				kvp_safetensors_metadata(file, "method"), policy);
	return 0;
}

/* Puts that before the message. */
static int for_another_model(const struct kvp_safetensors *file)
{
	return kvp_fail(-EINVAL, "it was made for another model (%.96s): %s",
			kvp_safetensors_metadata(file, "model"), kvp_error_message());
}

static int check_origin(const struct kvp_safetensors *file, const struct kvp_model *model)
{
	uint64_t nr_layers = 0, nr_stored = kvp_safetensors_count(file);

	for (uint32_t i = 0; i < model->nr_layers; i++)
		nr_layers += model->layers[i].appends;
	if (nr_stored != nr_layers * KVP_NR_HALVES * NR_PARTS)
		kvp_error_set("it has %u tensors, but this one's %u layers need %d each",
			      (uint32_t)nr_stored, (uint32_t)nr_layers, KVP_NR_HALVES * NR_PARTS);
	else if (*model->weights_id && !says(file, "weights", model->weights_id))
		kvp_error_set("its weights are %.64s, and this one's are %s",
			      kvp_safetensors_metadata(file, "weights"), model->weights_id);
	else if (!says(file, "rope", kvp_model_has_rope(model) ? "yes" : "no"))
		kvp_error_set(kvp_model_has_rope(model) ?
				      "it has no RoPE, and this one has" :
				      "it has RoPE, and this one describes none");
	else
		return 0;
	return for_another_model(file);
}

static uint32_t width_of(const struct kvp_layer *layer, enum kvp_half half)
{
	return layer->nr_kv_heads *
	       (half == KVP_KEYS ? layer->layout.key_dim : layer->layout.value_dim);
}

static int find_parts(const struct kvp_safetensors *file, const struct kvp_model *model,
		      uint32_t layer, enum kvp_half half, struct kvp_stored_matrix parts[NR_PARTS])
{
	const uint32_t width = width_of(&model->layers[layer], half);
	const struct kvp_stored_matrix *down = &parts[DOWN];
	char name[64];

	for (enum part part = DOWN; part < NR_PARTS; part++) {
		int err;

		snprintf(name, sizeof(name), "layers.%u.%s.%s", layer, half_names[half],
			 part_names[part]);
		err = kvp_safetensors_find(file, name, &parts[part]);
		if (err)
			return err == -ENOENT ? for_another_model(file) : err;
	}
	if (parts[UP].nr_rows != down->nr_columns || parts[UP].nr_columns != down->nr_rows ||
	    parts[OFFSET].nr_rows != 1 || parts[OFFSET].nr_columns != down->nr_rows ||
	    down->nr_columns > down->nr_rows)
		return kvp_fail(-EBADMSG, "the shapes for layer %u's %s do not fit together", layer,
				half_names[half]);
	if (down->nr_rows == width)
		return 0;
	kvp_error_set("its layer %u has %s of %u channels, and this one's has %u", layer,
		      half_names[half], down->nr_rows, width);
	return for_another_model(file);
}

static int survey_layer(const struct kvp_safetensors *file, const struct kvp_model *model,
			uint32_t index, struct kvp_projections *projections)
{
	struct kvp_layer_projection *layer = &projections->layers[index];
	struct kvp_stored_matrix parts[NR_PARTS];

	for (enum kvp_half half = KVP_KEYS; half < KVP_NR_HALVES; half++) {
		int err = find_parts(file, model, index, half, parts);

		if (err)
			return err;
		layer->halves[half].width = parts[DOWN].nr_rows;
		layer->halves[half].rank = parts[DOWN].nr_columns;
		layer->nr_slices = kvp_max(layer->nr_slices,
					   kvp_div_up(parts[DOWN].nr_columns, KVP_LAYOUT_MAX_DIM));
	}
	for (enum kvp_half half = KVP_KEYS; half < KVP_NR_HALVES; half++) {
		struct kvp_projection *projection = &layer->halves[half];

		projection->rank = kvp_round_up(projection->rank, layer->nr_slices);
		projection->start = projections->len_bytes / sizeof(float);
		projections->len_bytes += kvp_projection_floats(projection) * sizeof(float);
	}
	return 0;
}

int kvp_projection_file_survey(const struct kvp_safetensors *file, const struct kvp_model *model,
			       struct kvp_projections *projections)
{
	int err = check_format(file, projections->method->name);

	if (!err)
		err = check_origin(file, model);
	for (uint32_t i = 0; !err && i < model->nr_layers; i++) {
		if (model->layers[i].appends)
			err = survey_layer(file, model, i, projections);
		else
			projections->layers[i] = projections->layers[kvp_layer_source(model, i)];
	}
	return err;
}

struct reader {
	crypto_generichash_state checksum;
	const struct kvp_safetensors *file;
	bool is_finite;
};

static int read_part(struct reader *reader, const struct kvp_stored_matrix *part, float *to)
{
	const size_t nr_floats = (size_t)part->nr_rows * part->nr_columns;
	int err = kvp_safetensors_read(reader->file, part, to);

	crypto_generichash_update(&reader->checksum, (void *)to, nr_floats * sizeof(*to));
	reader->is_finite &= isfinite(kvp_floats_peak(to, nr_floats)) != 0;
	return err;
}

/* Rows of @nr_columns move apart to the projection's rank, the last first. */
static void pad_rows(float *down, const struct kvp_projection *projection, size_t nr_columns)
{
	const size_t rank = projection->rank;

	for (size_t row = projection->width; rank > nr_columns && row--;) {
		memmove(down + row * rank, down + row * nr_columns, nr_columns * sizeof(*down));
		memset(down + row * rank + nr_columns, 0, (rank - nr_columns) * sizeof(*down));
	}
}

static int read_projection(struct reader *reader, const struct kvp_stored_matrix parts[NR_PARTS],
			   const struct kvp_projection *projection, float *block)
{
	const struct kvp_matrices to = kvp_matrices_in(block, projection);
	float *const places[NR_PARTS] = { to.down, to.up, to.up_bias };
	int err = 0;

	for (enum part part = DOWN; !err && part < NR_PARTS; part++)
		err = read_part(reader, &parts[part], places[part]);
	pad_rows(to.down, projection, parts[DOWN].nr_columns);
	for (size_t row = 0; row < projection->width; row++)
		for (size_t i = 0; i < projection->rank; i++)
			to.down_bias[i] -= to.up_bias[row] * to.down[row * projection->rank + i];
	reader->is_finite &= isfinite(kvp_floats_peak(to.down_bias, projection->rank)) != 0;
	return err;
}

static int check_contents(struct reader *reader)
{
	unsigned char digest[CHECKSUM_BYTES];
	char text[2 * CHECKSUM_BYTES + 1];

	crypto_generichash_final(&reader->checksum, digest, sizeof(digest));
	if (!says(reader->file, "checksum",
		  sodium_bin2hex(text, sizeof(text), digest, sizeof(digest))))
		return kvp_fail(-EBADMSG, "it is damaged: its tensors do not match its checksum");
	if (!reader->is_finite)
		return kvp_fail(-EBADMSG, "its numbers, or their products, are not finite");
	return 0;
}

int kvp_projection_file_read(const struct kvp_safetensors *file, const struct kvp_model *model,
			     const struct kvp_projections *projections, float *block)
{
	struct reader reader = { .file = file, .is_finite = true };
	struct kvp_stored_matrix parts[NR_PARTS];
	int err = 0;

	crypto_generichash_init(&reader.checksum, NULL, 0, CHECKSUM_BYTES);
	for (uint32_t i = 0; i < model->nr_layers; i++) {
		for (enum kvp_half half = KVP_KEYS;
		     !err && model->layers[i].appends && half < KVP_NR_HALVES; half++) {
			err = find_parts(file, model, i, half, parts);
			if (!err)
				err = read_projection(&reader, parts,
						      &projections->layers[i].halves[half], block);
		}
	}
	return err ? err : check_contents(&reader);
}
