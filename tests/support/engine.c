/* engine.c - call the pager as an engine on a device does. */
#include "tests/support/engine.h"

#include "pager/seq.h"

#define ALIGN_BYTES 256
#define LEAST_SLAB_BYTES (512 * KIB)
#define OUTBOX_BYTES (512 * KIB)
/* NaN in every type. */
#define GARBAGE 0xff

/* A failure that a test has planned for the pager may hit one of the engine's calls. */
#define require_in_two_tries(call) require_ok((call) ? (call) : 0)

struct engine {
	const struct kvp_guest_ops *ops;
	struct kvp_guest *guest;
	/* A tensor has the same offset in all three. Offsets are used again only after a wait. */
	char *device;
	char *pinned;
	char *garbage; /* page-locked too */
	size_t len_bytes;
	size_t used_bytes;
	/* Page-locked, and apart from the slab, which a call that is under way may be using. */
	char *outbox;
	size_t sent_bytes;
};

/* An array of one call. */
struct array {
	void *pointer; /* in the call's arguments, to the void * or float * that names it */
	void *host;
	size_t len_bytes;
	bool is_output;
};

struct arrays {
	struct engine *engine;
	size_t first_byte; /* of the slab; the inputs come first */
	size_t input_bytes;
	size_t output_bytes;
	size_t nr_arrays;
	struct array *list;
};

static pthread_key_t key;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;

static void free_slab(struct engine *engine)
{
	if (!engine->len_bytes)
		return;
	engine->ops->free(engine->guest, engine->device, false);
	engine->ops->free(engine->guest, engine->pinned, true);
	engine->ops->free(engine->guest, engine->garbage, true);
}

static void destroy(void *arg)
{
	struct engine *engine = arg;

	free_slab(engine);
	if (engine->outbox)
		engine->ops->free(engine->guest, engine->outbox, true);
	engine->ops->close(engine->guest);
	free(engine);
}

static void create_key(void)
{
	require(!pthread_key_create(&key, destroy));
}

static struct engine *own_engine(void)
{
	pthread_once(&key_once, create_key);
	return pthread_getspecific(key);
}

void engine_stop(void)
{
	if (own_engine())
		destroy(own_engine());
	pthread_setspecific(key, NULL);
}

static struct engine *engine_for(const struct rig_model *model)
{
	struct engine *engine = own_engine();

	if (engine && engine->ops == model->guest_ops)
		return engine;
	engine_stop();
	engine = test_alloc(0, sizeof(*engine));
	engine->ops = model->guest_ops;
	require_ok(engine->ops->open(0, kvp_error_set, &engine->guest));
	pthread_setspecific(key, engine);
	return engine;
}

void *engine_stream(const struct rig_model *model)
{
	return model->guest_ops->stream(engine_for(model)->guest);
}

bool engine_is_emulated(const struct rig_model *model)
{
	return strcasestr(model->guest_ops->device_name(engine_for(model)->guest), "emulat");
}

void engine_download(const struct rig_model *model, void *to, const void *from, size_t len_bytes)
{
	require_ok(model->guest_ops->download(engine_for(model)->guest, to, from, len_bytes));
}

void engine_send(const struct rig_model *model, void *to, const void *from, size_t len_bytes)
{
	struct engine *engine = engine_for(model);
	char *staged;

	require(len_bytes <= OUTBOX_BYTES);
	if (!engine->outbox)
		require_ok(engine->ops->alloc(engine->guest, OUTBOX_BYTES, true,
					      (void **)&engine->outbox));
	if (engine->sent_bytes + len_bytes > OUTBOX_BYTES) {
		require_ok(engine->ops->wait(engine->guest));
		engine->sent_bytes = 0;
	}
	staged = memcpy(engine->outbox + engine->sent_bytes, from, len_bytes);
	engine->sent_bytes += len_bytes;
	require_ok(engine->ops->copy(engine->guest, to, staged, len_bytes));
}

static void wait_for_stream(struct engine *engine)
{
	require_in_two_tries(engine->ops->wait(engine->guest));
	engine->used_bytes = 0;
}

static void grow_slab(struct engine *engine, size_t len_bytes)
{
	const struct kvp_guest_ops *ops = engine->ops;

	free_slab(engine);
	engine->len_bytes = len_bytes;
	require_ok(ops->alloc(engine->guest, len_bytes, false, (void **)&engine->device));
	require_ok(ops->alloc(engine->guest, len_bytes, true, (void **)&engine->pinned));
	require_ok(ops->alloc(engine->guest, len_bytes, true, (void **)&engine->garbage));
	memset(engine->garbage, GARBAGE, len_bytes);
}

static size_t take(struct engine *engine, size_t len_bytes)
{
	if (engine->used_bytes + len_bytes > engine->len_bytes)
		wait_for_stream(engine);
	if (len_bytes > engine->len_bytes || !engine->len_bytes)
		grow_slab(engine, kvp_max(2 * len_bytes, LEAST_SLAB_BYTES));
	engine->used_bytes += len_bytes;
	return engine->used_bytes - len_bytes;
}

static struct arrays arrays_start(const struct rig_model *model, size_t most)
{
	return (struct arrays){ engine_for(model), .list = test_alloc(most, sizeof(struct array)) };
}

static size_t room_of(const struct array *array)
{
	return kvp_round_up(array->len_bytes + 1, ALIGN_BYTES);
}

static void add_array(struct arrays *arrays, void *pointer, size_t len_bytes, bool is_output)
{
	struct array array = { pointer, .len_bytes = len_bytes, .is_output = is_output };

	memcpy(&array.host, pointer, sizeof(array.host));
	if (!array.host)
		return;
	*(is_output ? &arrays->output_bytes : &arrays->input_bytes) += room_of(&array);
	arrays->list[arrays->nr_arrays++] = array;
}

/* All of its extent is moved, with any gaps. */
static void add_tensor(struct arrays *arrays, const struct rig_model *model,
		       struct kvp_tensor *tensor, const uint32_t shape[3], bool is_output)
{
	size_t nr_elements = (size_t)shape[0] * shape[1] * shape[2];

	if (nr_elements && (tensor->token_stride || tensor->head_stride))
		nr_elements = (shape[0] - 1) * tensor->token_stride +
			      (shape[1] - 1) * tensor->head_stride + shape[2];
	tensor->memory = KVP_MEMORY_DEVICE;
	add_array(arrays, &tensor->data,
		  nr_elements * kvp_format_bytes(tensor->dtype ? tensor->dtype : model->dtype),
		  is_output);
}

static void queue_copy(const struct arrays *arrays, char *to, const char *from, size_t offset,
		       size_t len_bytes)
{
	size_t first = arrays->first_byte + offset;

	if (len_bytes)
		require_in_two_tries(arrays->engine->ops->copy(arrays->engine->guest, to + first,
							       from + first, len_bytes));
}

static void send_arrays(struct arrays *arrays)
{
	struct engine *engine = arrays->engine;
	size_t first_byte = take(engine, arrays->input_bytes + arrays->output_bytes);
	size_t next[2] = { first_byte, first_byte + arrays->input_bytes };

	arrays->first_byte = first_byte;
	for (struct array *array = arrays->list; array < arrays->list + arrays->nr_arrays;
	     array++) {
		char *place = engine->device + next[array->is_output];

		if (!array->is_output)
			memcpy(engine->pinned + next[0], array->host, array->len_bytes);
		memcpy(array->pointer, &place, sizeof(place));
		next[array->is_output] += room_of(array);
	}
	queue_copy(arrays, engine->device, engine->pinned, 0, arrays->input_bytes);
	queue_copy(arrays, engine->device, engine->garbage, arrays->input_bytes,
		   arrays->output_bytes);
}

/* Fails the test if the byte after an output has changed. */
static void fetch_outputs(const struct arrays *arrays)
{
	struct engine *engine = arrays->engine;
	const char *next = engine->pinned + arrays->first_byte + arrays->input_bytes;

	queue_copy(arrays, engine->pinned, engine->device, arrays->input_bytes,
		   arrays->output_bytes);
	wait_for_stream(engine);
	for (struct array *array = arrays->list; array < arrays->list + arrays->nr_arrays;
	     array++) {
		if (!array->is_output)
			continue;
		memcpy(array->host, next, array->len_bytes);
		require((uint8_t)next[array->len_bytes] == GARBAGE);
		next += room_of(array);
	}
}

static void arrays_end(struct arrays *arrays)
{
	queue_copy(arrays, arrays->engine->device, arrays->engine->garbage, 0, arrays->input_bytes);
	if (arrays->output_bytes)
		fetch_outputs(arrays);
	free(arrays->list);
}

static void add_keys_and_values(struct arrays *arrays, const struct rig_model *model,
				uint32_t layer, uint32_t nr_tokens, struct kvp_tensor *keys,
				struct kvp_tensor *values, bool are_outputs)
{
	const struct kvp_layer_desc *desc = &model->layers[layer];

	if (desc->latent_dim) {
		add_tensor(arrays, model, keys, (uint32_t[]){ nr_tokens, 1, desc->latent_dim },
			   are_outputs);
		return;
	}
	add_tensor(arrays, model, keys, (uint32_t[]){ nr_tokens, desc->nr_kv_heads, desc->key_dim },
		   are_outputs);
	add_tensor(arrays, model, values,
		   (uint32_t[]){ nr_tokens, desc->nr_kv_heads, desc->value_dim }, are_outputs);
}

int engine_append(const struct rig_model *model, uint32_t layer,
		  const struct kvp_append_item *items, uint32_t nr_items)
{
	struct kvp_append_item *moved;
	struct arrays arrays;
	int err;

	if (!model->guest_ops)
		return kvp_append(layer, items, nr_items);
	arrays = arrays_start(model, 2 * nr_items);
	moved = memcpy(test_alloc(nr_items, sizeof(*items)), items, nr_items * sizeof(*items));
	for (struct kvp_append_item *item = moved; item < moved + nr_items; item++) {
		require_ok(kvp_seq_set_stream(item->seq, engine_stream(model)));
		add_keys_and_values(&arrays, model, layer, item->nr_tokens, &item->keys,
				    &item->values, false);
	}
	send_arrays(&arrays);
	err = kvp_append(layer, moved, nr_items);
	arrays_end(&arrays);
	free(moved);
	return err;
}

int engine_read(const struct rig_model *model, struct kvp_seq *seq, uint32_t layer, uint32_t first,
		uint32_t nr_tokens, const struct kvp_tensor tensors[2])
{
	struct kvp_tensor keys = tensors[0], values = tensors[1];
	const struct kvp_tensor *any_values = values.data ? &values : NULL;
	struct arrays arrays;
	int err;

	if (!model->guest_ops)
		return kvp_seq_read(seq, layer, first, nr_tokens, &keys, any_values);
	arrays = arrays_start(model, 2);
	require_ok(kvp_seq_set_stream(seq, engine_stream(model)));
	add_keys_and_values(&arrays, model, layer, nr_tokens, &keys, &values, true);
	send_arrays(&arrays);
	err = kvp_seq_read(seq, layer, first, nr_tokens, &keys, any_values);
	arrays_end(&arrays);
	return err;
}

static void add_item(struct arrays *arrays, const struct rig_model *model, uint32_t layer,
		     struct kvp_attend_item *item)
{
	const struct kvp_layer_desc *desc = &model->layers[layer];
	size_t nr_tokens = item->seq->tables[model->handle->layers[layer].first_stream].nr_tokens;
	size_t column_bytes = desc->nr_kv_heads * sizeof(float);

	add_tensor(arrays, model, &item->queries,
		   (uint32_t[]){ item->nr_queries, desc->nr_q_heads, desc->key_dim }, false);
	add_tensor(arrays, model, &item->output,
		   (uint32_t[]){ item->nr_queries, desc->nr_q_heads, desc->value_dim }, true);
	add_array(arrays, &item->log_sum_exp, sizeof(float) * item->nr_queries * desc->nr_q_heads,
		  true);
	add_array(arrays, &item->page_mass,
		  column_bytes * kvp_div_up(nr_tokens, model->page_tokens), true);
	add_array(arrays, &item->token_mass, column_bytes * nr_tokens, true);
}

int engine_attend(const struct rig_model *model, const struct kvp_attend_call *call,
		  struct kvp_attend_item *items, uint32_t nr_items)
{
	struct kvp_attend_item *moved;
	struct arrays arrays;
	int err;

	if (!model->guest_ops)
		return kvp_attend(call, items, nr_items);
	arrays = arrays_start(model, 5 * nr_items);
	moved = memcpy(test_alloc(nr_items, sizeof(*items)), items, nr_items * sizeof(*items));
	for (uint32_t i = 0; i < nr_items; i++) {
		require_ok(kvp_seq_set_stream(moved[i].seq, engine_stream(model)));
		add_item(&arrays, model, call->layer, &moved[i]);
	}
	send_arrays(&arrays);
	err = kvp_attend(call, moved, nr_items);
	arrays_end(&arrays);
	for (uint32_t i = 0; i < nr_items; i++)
		items[i].status = moved[i].status;
	free(moved);
	return err;
}
