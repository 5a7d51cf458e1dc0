/* page.c - store and load, bit for bit against the plain C of kernels/page.c. */
#include "tests/backend/cases.h"
#include "tests/backend/rows.h"

#define NR_SEEDS 4
#define CALLS_PER_SEED 24
#define MAX_IOS 600
#define FRAME_ALIGN_BYTES 128

/* Each page has a head of its own in the tensors. */
struct call {
	struct kvp_layout layout;
	enum kvp_format format;
	struct buffer frames;
	size_t frame_bytes;
	struct tensor keys;
	struct tensor values;
	uint32_t nr_ios;
	struct kvp_page_io ios[MAX_IOS];
	struct kvp_page_io mirrors[MAX_IOS]; /* the same, in the test's memory */
};

/* Any bits must survive a copy. A conversion need not keep those of a NaN. */
static void scramble(const struct buffer *buffer, enum kvp_format format, bool any_bits,
		     uint64_t *state)
{
	size_t size = kvp_format_bytes(format);

	for (char *at = buffer->host; at < (char *)buffer->host + buffer->len_bytes; at += size) {
		uint64_t bits = kvp_random(state);
		float value;

		if (!(bits >> 61))
			bits |= 0x7f807c00 & (bits >> 32 | bits >> 29);
		kvp_convert(&value, KVP_FORMAT_F32, &bits, format, 1);
		if (value != value && !any_bits)
			bits = 0;
		memcpy(at, &bits, size);
	}
	buffer_send(buffer);
}

static void choose_ios(struct call *call, uint64_t *state)
{
	uint32_t size = call->layout.page_tokens;

	for (uint32_t i = 0; i < call->nr_ios; i++) {
		uint32_t first = PICK(state, 0, kvp_random_below(state, size));
		uint32_t count =
			PICK(state, 1, size - first, 1 + kvp_random_below(state, size - first));

		call->ios[i] =
			(struct kvp_page_io){ (char *)call->frames.at + i * call->frame_bytes,
					      call->format,
					      first,
					      count,
					      kvp_rows_at(call->keys.rows, 0, i),
					      kvp_rows_at(call->values.rows, 0, i) };
		call->mirrors[i] = call->ios[i];
		call->mirrors[i].page = (char *)call->frames.host + i * call->frame_bytes;
		call->mirrors[i].keys = kvp_rows_at(call->keys.host, 0, i);
		call->mirrors[i].values = kvp_rows_at(call->values.host, 0, i);
	}
}

/* Call 0 has more pages than a launch's parameters hold, and the next nine every pair of types. */
static struct call *call_make(int index, uint64_t *state)
{
	struct call *call = test_alloc(0, sizeof(*call));
	struct tensor shape = { .rows.on_device = random_on_device(state) };

	call->layout = index ? random_layout(state) : kvp_layout_make(16, 8, 8);
	call->nr_ios = index ? 1 + kvp_random_below(state, 3) : MAX_IOS;
	call->format = KVP_FORMAT_F32 + index % NR_TYPES;
	call->frame_bytes =
		kvp_round_up(kvp_page_bytes(&call->layout, call->format) + 1, FRAME_ALIGN_BYTES);
	call->frames = buffer_make(IN_FRAMES, call->nr_ios * call->frame_bytes);
	shape.rows.format = KVP_FORMAT_F32 + index / NR_TYPES % NR_TYPES;
	shape.nr_tokens = call->layout.page_tokens;
	shape.nr_heads = call->nr_ios;
	shape.dim = call->layout.key_dim;
	call->keys = tensor_make(shape, state);
	shape.dim = call->layout.value_dim;
	call->values = tensor_make(shape, state);
	choose_ios(call, state);
	describe_layout(&call->layout, "call %d, %u %s pages, %s rows%s", index, call->nr_ios,
			type_name(call->format), type_name(shape.rows.format),
			shape.rows.on_device ? " on the device" : "");
	scramble(&call->frames, call->format, call->format == shape.rows.format, state);
	return call;
}

static void call_free(struct call *call)
{
	buffer_free(&call->frames);
	buffer_free(&call->keys.buffer);
	buffer_free(&call->values.buffer);
	free(call);
}

static void *snapshot(const struct buffer *buffer)
{
	return memcpy(test_alloc(buffer->len_bytes, 1), buffer->host, buffer->len_bytes);
}

/* Frees @expected. */
static void expect_bytes(const struct buffer *buffer, uint8_t *expected, const char *name)
{
	const uint8_t *got = buffer->host;

	buffer_fetch(buffer);
	for (size_t i = 0; i < buffer->len_bytes; i++)
		expect_msg(got[i] == expected[i], "byte %zu of the %s is %#x, expected %#x", i,
			   name, got[i], expected[i]);
	free(expected);
}

START_TEST(test_store_writes_the_same_bytes_as_plain_c)
{
	uint64_t state = test_seed(_i);

	for (int i = !!_i; i < (int)kvp_max(effort(CALLS_PER_SEED), 10); i++) {
		struct call *call = call_make(i, &state);
		const struct kvp_rows rows = call->keys.rows;
		struct kvp_order order = target_order(rows.on_device);
		char *expected = snapshot(&call->frames);

		scramble(&call->keys.buffer, rows.format, rows.format == call->format, &state);
		scramble(&call->values.buffer, rows.format, rows.format == call->format, &state);
		for (uint32_t io = 0; io < call->nr_ios; io++) {
			call->mirrors[io].page = expected + io * call->frame_bytes;
			kvp_page_store(&call->layout, &call->mirrors[io]);
		}
		require_ok(target.ops->store(target.backend, &order, &call->layout, call->ios,
					     call->nr_ios));
		/* The caller may use its rows again at once, in the order of its stream. */
		memset(call->ios, POISON, sizeof(call->ios));
		tensor_poison(&call->keys);
		tensor_poison(&call->values);
		target_wait(&order);
		expect_bytes(&call->frames, (uint8_t *)expected, "frames");
		call_free(call);
	}
}
END_TEST

START_TEST(test_load_writes_the_same_bytes_as_plain_c)
{
	uint64_t state = test_seed(10 + _i);

	for (int i = !!_i; i < (int)kvp_max(effort(CALLS_PER_SEED), 10); i++) {
		struct call *call = call_make(i, &state);
		struct kvp_order order = target_order(call->keys.rows.on_device);
		uint32_t skipped = kvp_random_below(&state, 6);
		void *keys, *values;

		for (uint32_t io = 0; io < call->nr_ios; io++) {
			if (skipped == 0)
				call->ios[io].keys.data = call->mirrors[io].keys.data = NULL;
			if (skipped == 1)
				call->ios[io].values.data = call->mirrors[io].values.data = NULL;
			kvp_page_load(&call->layout, &call->mirrors[io]);
		}
		keys = snapshot(&call->keys.buffer);
		values = snapshot(&call->values.buffer);
		tensor_poison(&call->keys);
		tensor_poison(&call->values);
		require_ok(target.ops->load(target.backend, &order, &call->layout, call->ios,
					    call->nr_ios));
		if (!call->keys.rows.on_device)
			target_wait(&order);
		expect_bytes(&call->keys.buffer, keys, "keys");
		expect_bytes(&call->values.buffer, values, "values");
		target_wait(&order);
		call_free(call);
	}
}
END_TEST

START_TEST(test_any_bits_come_back_as_they_were_stored)
{
	uint64_t state = test_seed(20 + _i);
	struct call *call = call_make(NR_TYPES * NR_TYPES + _i * (NR_TYPES + 1), &state);
	struct kvp_order order = target_order(call->keys.rows.on_device);
	const struct tensor *tensors[] = { &call->keys, &call->values };
	void *stored[2];

	call->ios[0].first_slot = 0;
	call->ios[0].nr_slots = call->layout.page_tokens;
	for (int i = 0; i < 2; i++) {
		scramble(&tensors[i]->buffer, call->format, true, &state);
		stored[i] = snapshot(&tensors[i]->buffer);
	}
	require_ok(target.ops->store(target.backend, &order, &call->layout, call->ios, 1));
	for (int i = 0; i < 2; i++) {
		for (uint32_t t = 0; t < call->layout.page_tokens; t++)
			memset(kvp_rows_at(tensors[i]->host, t, 0).data, 0,
			       tensors[i]->dim * kvp_format_bytes(call->format));
		buffer_send(&tensors[i]->buffer);
	}
	require_ok(target.ops->load(target.backend, &order, &call->layout, call->ios, 1));
	target_wait(&order);
	expect_bytes(&call->keys.buffer, stored[0], "keys");
	expect_bytes(&call->values.buffer, stored[1], "values");
	call_free(call);
}
END_TEST

void add_round_trip_tests(struct group *group)
{
	add_loop_test(group, test_any_bits_come_back_as_they_were_stored, NR_TYPES);
}

void add_page_tests(struct group *group)
{
	add_loop_test(group, test_store_writes_the_same_bytes_as_plain_c, NR_SEEDS);
	add_loop_test(group, test_load_writes_the_same_bytes_as_plain_c, NR_SEEDS);
	add_round_trip_tests(group);
}
