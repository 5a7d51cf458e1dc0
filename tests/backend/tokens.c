/* tokens.c - seeded tokens, and pages of any format that hold them. */
#include "tests/backend/tokens.h"

#include <math.h>
#include <stdio.h>

#include "tests/support/reference.h"

float *random_floats(uint64_t *state, size_t count, float amplitude, enum kvp_format format)
{
	float *values = test_alloc(count, sizeof(*values));

	reference_fill(values, count, kvp_random(state), amplitude, format);
	return values;
}

float random_gaussian(uint64_t *state)
{
	float radius = sqrtf(-2 * logf((float)(1 - kvp_random_unit(state))));

	return radius * cosf((float)(2 * M_PI * kvp_random_unit(state)));
}

struct kvp_layout random_layout(uint64_t *state)
{
	uint32_t any_dim = 1 + kvp_random_below(state, 256);
	uint32_t key_dim = PICK(state, 1, 64, 80, 128, 256, any_dim, any_dim);
	uint32_t value_dim = PICK(state, key_dim, key_dim, 257 - any_dim);

	return kvp_layout_make(PICK(state, 16, 32, 32, 32, 48, 256), key_dim, value_dim);
}

uint8_t random_format(uint64_t *state)
{
	enum kvp_code keys = kvp_random_below(state, KVP_NR_CODES);
	enum kvp_code values = PICK(state, keys, kvp_random_below(state, KVP_NR_CODES));
	enum kvp_format type = random_type(state);

	return kvp_format_make(type, keys, values, kvp_random_below(state, NR_SCHEMES));
}

uint8_t nth_format(uint32_t index)
{
	uint32_t codes = 1 + (index - NR_TYPES) / NR_SCHEMES;

	if (index < NR_TYPES)
		return KVP_FORMAT_F32 + index;
	return kvp_format_make(KVP_FORMAT_F32 + (index + codes) % NR_TYPES, codes % KVP_NR_CODES,
			       codes / KVP_NR_CODES, index % NR_SCHEMES);
}

const char *type_name(enum kvp_format type)
{
	static const char *const names[] = { "none", "f32", "f16", "bf16" };

	return names[type];
}

struct format_name format_name(uint8_t format)
{
	static const char *const codes[] = { "float", "int8", "int4", "int2" };
	static const char *const schemes[] = { "rotated", "ranged", "ranged32" };
	struct format_name name;

	snprintf(name.text, sizeof(name.text), "%s/k=%s/v=%s/%s",
		 type_name(kvp_format_type(format)), codes[kvp_format_keys(format)],
		 codes[kvp_format_values(format)], schemes[kvp_format_scheme(format)]);
	if (!kvp_format_is_quantized(format))
		*strchr(name.text, '/') = 0;
	return name;
}

struct tokens tokens_make(struct kvp_layout layout)
{
	return (struct tokens){ layout,
				test_alloc(layout.page_tokens * layout.key_dim, sizeof(float)),
				test_alloc(layout.page_tokens * layout.value_dim, sizeof(float)) };
}

static void fill_channels(float *tokens, uint32_t nr_tokens, uint32_t dim, uint64_t *state)
{
	for (uint32_t c = 0; c < dim; c++) {
		float offset = 0.5f * random_gaussian(state);
		float spread = 0.25f + (float)kvp_random_unit(state);

		for (uint32_t t = 0; t < nr_tokens; t++)
			tokens[t * dim + c] = offset + spread * random_gaussian(state);
	}
}

struct tokens tokens_random(struct kvp_layout layout, uint64_t *state)
{
	struct tokens tokens = tokens_make(layout);

	fill_channels(tokens.keys, layout.page_tokens, layout.key_dim, state);
	fill_channels(tokens.values, layout.page_tokens, layout.value_dim, state);
	return tokens;
}

void tokens_free(struct tokens *tokens)
{
	free(tokens->keys);
	free(tokens->values);
}

struct kvp_scales *tokens_fit(const struct tokens *tokens, enum kvp_scheme scheme,
			      const float *query_power)
{
	struct kvp_scales *scales = test_alloc(kvp_scales_bytes(&tokens->layout, scheme) - 1, 1);

	kvp_scales_fit(scales, &tokens->layout, scheme, tokens->keys, tokens->values,
		       tokens->layout.page_tokens, query_power);
	scales->len_bytes = kvp_scales_bytes(&tokens->layout, scheme);
	return scales;
}

void scales_free(struct kvp_scales *scales)
{
	if (scales)
		target_forget(scales->copy);
	free(scales);
}

struct kvp_coded_page page_make(const struct kvp_layout *layout, uint8_t format,
				const struct kvp_scales *scales)
{
	return (struct kvp_coded_page){ test_alloc(kvp_coded_page_bytes(layout, format) - 1, 1),
					kvp_format_is_quantized(format) ? scales : NULL, format };
}

void move_on_cpu(const struct kvp_layout *layout, const struct kvp_move *moves, uint32_t nr_moves)
{
	for (uint32_t i = 0; i < nr_moves; i++)
		kvp_page_move(target.kernel, layout, &moves[i]);
}

/* Moves into one page share its buffers, which belong to the first of them. */
void move_on_target(const struct kvp_layout *layout, const struct kvp_move *moves,
		    uint32_t nr_moves)
{
	struct {
		struct buffer from, to, errors;
	} *buffers = test_alloc(nr_moves, sizeof(*buffers));
	struct kvp_move *placed = test_alloc(nr_moves, sizeof(*placed));
	struct kvp_order order = target_order(false);
	size_t error_bytes = layout->page_tokens * sizeof(*moves->errors);

	for (uint32_t i = 0, first = 0; i < nr_moves; i++) {
		const struct kvp_move *move = &moves[i];

		if (!i || move->to.data != moves[first].to.data) {
			first = i;
			buffers[i].to = buffer_of(IN_FRAMES, move->to.data,
						  kvp_coded_page_bytes(layout, move->to.format));
			buffers[i].errors = buffer_of(IN_DMA, move->errors, error_bytes);
		}
		buffers[i].from = buffer_of(IN_FRAMES, move->from.data,
					    kvp_coded_page_bytes(layout, move->from.format));
		placed[i] = *move;
		placed[i].from.data = buffers[i].from.at;
		placed[i].to.data = buffers[first].to.at;
		placed[i].errors = buffers[first].errors.at;
	}
	require_ok(target.ops->move(target.backend, &order, layout, placed, nr_moves));
	free(placed);
	target_wait(&order);
	for (uint32_t i = 0; i < nr_moves; i++) {
		buffer_fetch(&buffers[i].to);
		buffer_fetch(&buffers[i].errors);
		buffer_release(&buffers[i].from);
		buffer_release(&buffers[i].to);
		buffer_release(&buffers[i].errors);
	}
	free(buffers);
}

static void move_all(move_fn *mover, const struct kvp_layout *layout, struct kvp_coded_page to,
		     struct kvp_coded_page from, struct kvp_coding_error *errors)
{
	struct kvp_move move = { from, to, layout->page_tokens, .errors = errors };

	for (uint32_t t = 0; t < layout->page_tokens; t++)
		move.from_slots[t] = move.to_slots[t] = t;
	mover(layout, &move, 1);
}

static struct kvp_page_io io_of(const struct tokens *tokens, void *page)
{
	return (struct kvp_page_io){
		.page = page,
		.format = KVP_FORMAT_F32,
		.nr_slots = tokens->layout.page_tokens,
		.keys = { tokens->keys, tokens->layout.key_dim, 0, KVP_FORMAT_F32, false },
		.values = { tokens->values, tokens->layout.value_dim, 0, KVP_FORMAT_F32, false },
	};
}

struct kvp_coded_page tokens_encode(move_fn *mover, const struct tokens *tokens, uint8_t format,
				    const struct kvp_scales *scales,
				    struct kvp_coding_error *errors)
{
	struct kvp_coded_page plain = page_make(&tokens->layout, KVP_FORMAT_F32, NULL);
	struct kvp_coded_page page = page_make(&tokens->layout, format, scales);
	struct kvp_page_io io = io_of(tokens, plain.data);

	kvp_page_store(&tokens->layout, &io);
	move_all(mover, &tokens->layout, page, plain, errors);
	free(plain.data);
	return page;
}

struct tokens tokens_decode(move_fn *mover, struct kvp_layout layout, struct kvp_coded_page page)
{
	struct kvp_coded_page plain = page_make(&layout, KVP_FORMAT_F32, NULL);
	struct tokens tokens = tokens_make(layout);
	struct kvp_page_io io = io_of(&tokens, plain.data);

	move_all(mover, &layout, plain, page, NULL);
	kvp_page_load(&layout, &io);
	free(plain.data);
	return tokens;
}

double distance(const float *a, const float *b, size_t count)
{
	double sum = 0;

	for (size_t i = 0; i < count; i++)
		sum += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
	return sum;
}
