/* safetensors.h - read f32 tensors and metadata from a safetensors file, without any lock. */
#ifndef KVP_PAGER_LATENT_SAFETENSORS_H
#define KVP_PAGER_LATENT_SAFETENSORS_H

#include <stdint.h>

struct kvp_safetensors {
	int fd;
	struct json_t *header;
	uint64_t data_offset_bytes;
	uint64_t data_bytes;
};

/* A vector counts as one row. */
struct kvp_stored_matrix {
	uint32_t nr_rows;
	uint32_t nr_columns;
	uint64_t offset_bytes; /* in the file */
};

/* What is wrong with the file's contents is -EBADMSG. Messages leave out its name. */
int kvp_safetensors_open(const char *path, struct kvp_safetensors *out);
void kvp_safetensors_close(const struct kvp_safetensors *file);

/* "" if it is absent. Valid until the file is closed. */
const char *kvp_safetensors_metadata(const struct kvp_safetensors *file, const char *key);

uint64_t kvp_safetensors_count(const struct kvp_safetensors *file);

/* -ENOENT if there is no tensor of that name. */
int kvp_safetensors_find(const struct kvp_safetensors *file, const char *name,
			 struct kvp_stored_matrix *out);
int kvp_safetensors_read(const struct kvp_safetensors *file, const struct kvp_stored_matrix *matrix,
			 float *to);

#endif
