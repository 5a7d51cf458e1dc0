/* model.c - what each key of a store must hold now, and may hold after a crash. */
#include "tests/store/model.h"

#include <inttypes.h>

#define MAX_BATCH 24
#define MIN_SIZE_REGIONS 16
#define MAX_SIZE_REGIONS 28

#define expect(model, condition, id, what) \
	require_msg(condition, "seed %#" PRIx64 ": key %u %s", (model)->seed, id, what)

struct step {
	struct call *call;
	struct value value;
	bool had_power; /* a flush, when it was answered */
};

static uint32_t below(struct model *model, uint32_t bound)
{
	return kvp_random_below(&model->random, bound);
}

/* Few keys may be long, so that there are many records, yet a bound on their sum. */
static struct value value_of(const struct model *model, uint32_t id, uint32_t version)
{
	uint64_t random = model->seed ^ ((uint64_t)id << 32 | version);
	uint32_t nr_long = model->pressure == PRESSURE_SIZE ? 12 : 1;
	uint32_t max_bytes = id < nr_long ? model->max_value_bytes : id < 6 * nr_long ? 8192 : 200;
	uint32_t len_bytes = 1 + kvp_random_below(&random, max_bytes);

	if (max_bytes > DISK_PAGE && kvp_random_below(&random, 2))
		len_bytes = kvp_round_up(len_bytes, DISK_PAGE);
	return (struct value){ id, version, len_bytes };
}

static bool may_evict(const struct model *model, struct kvp_store *store, struct kvp_stored *entry)
{
	bool is_victim = kvp_ranking_victim(store->ranking) == &entry->rank;
	uint64_t capacity_bytes = kvp_store_capacity(store);

	if (model->pressure == PRESSURE_MEMORY)
		return is_victim && (store->nr_free_cells < 2 || kvp_store_is_cramped(store));
	if (model->pressure == PRESSURE_NONE)
		return false;
	/* A long value makes its room first, and starts with the value that it replaces. */
	if (store->used_bytes <= capacity_bytes || !is_victim)
		return store->used_bytes + model->max_value_bytes > capacity_bytes &&
		       (is_victim || kvp_index_find(&store->latest, &entry->node.key));
	return true;
}

static void note_drop(void *context, struct kvp_store *store, struct kvp_stored *entry,
		      bool evicted)
{
	struct model *model = context;
	uint32_t id;

	memcpy(&id, entry->node.key.bytes + sizeof(struct kvp_key) - sizeof(id), sizeof(id));
	if (!disk_faults(model->shelf->disk))
		expect(model, evicted ? may_evict(model, store, entry) : model->is_damaged, id,
		       evicted ? "was evicted without need" : "was found damaged");
	model->keys[id].dropped = true;
	model->nr_evicted += evicted;
}

struct model *model_create(uint64_t seed, enum pressure pressure)
{
	static const uint32_t nr_keys[] = { 200, 240, MODEL_MAX_KEYS };
	struct model *model = test_alloc(1, sizeof(*model));
	uint32_t region_bytes = (seed % 2 + 1) * KVP_DISK_MIN_REGION_BYTES;

	*model = (struct model){
		.shelf = shelf_create(IN_MEMORY, MIB / 2),
		.seed = seed,
		.random = seed,
		.pressure = pressure,
		.nr_keys = nr_keys[pressure],
		.max_value_bytes = 2 * region_bytes,
	};
	model->shelf->disk->random = ~seed;
	model->shelf->tuning = (struct kvp_store_tuning){ region_bytes, note_drop, model };
	for (uint32_t id = 0; id < model->nr_keys; id++)
		model->keys[id] = (struct model_key){ .oldest = 1, .may_be_absent = true };
	model_choose_size(model);
	return model;
}

void model_destroy(struct model *model)
{
	shelf_destroy(model->shelf);
	free(model);
}

void model_choose_size(struct model *model)
{
	struct kvp_store_config *config = &model->shelf->config;
	uint64_t nr_regions = MIN_SIZE_REGIONS + below(model, MAX_SIZE_REGIONS - MIN_SIZE_REGIONS);

	config->size_bytes = KVP_DISK_HEAD_BYTES + nr_regions * model->shelf->tuning.region_bytes;
	config->memory_bytes = model->pressure == PRESSURE_MEMORY ?
				       KVP_STORE_MIN_MEMORY_BYTES + below(model, 3) * 32 * KIB :
				       (256 * KIB) << below(model, 4);
}

static enum kvp_store_op choose_op(struct model *model)
{
	uint32_t dice = below(model, 1000);

	if (dice < 2)
		return KVP_STORE_INVALIDATE;
	if (dice < 30)
		return KVP_STORE_FLUSH;
	if (dice < 120)
		return KVP_STORE_DELETE;
	return dice < 270 ? KVP_STORE_GET : KVP_STORE_PUT;
}

static struct step start_step(struct model *model, uint32_t *versions)
{
	enum kvp_store_op op = choose_op(model);
	uint32_t id = below(model, below(model, 3) ? model->nr_keys : model->nr_keys / 8);
	struct step step = { .value.id = id };

	versions[id] += op == KVP_STORE_PUT;
	if (op == KVP_STORE_PUT || op == KVP_STORE_GET)
		step.value = value_of(model, id, versions[id]);
	step.call = call_create(op, step.value);
	step.call->req.flags = below(model, 2) ? KVP_STORE_BOUNCE : 0;
	call_submit(model->shelf, step.call);
	return step;
}

static void end_key(struct model_key *key)
{
	key->version = 0;
	key->may_be_absent = true;
}

static void check_get(struct model *model, const struct step *step, bool had_faults)
{
	const struct model_key *key = &model->keys[step->value.id];
	uint32_t id = step->value.id;

	if (step->call->err) {
		expect(model, step->call->err != -ERANGE, id, "has another length");
		expect(model,
		       !key->version || key->dropped || (had_faults && step->call->err == -EIO), id,
		       "is lost");
		return;
	}
	/* It may have been served by a put that went on to fail. */
	expect(model, key->version || had_faults, id, "is there after its end");
	expect(model,
	       step->call->req.value_bytes == step->value.len_bytes &&
		       value_matches(step->value, step->call->whole.iov_base),
	       id, "has wrong bytes");
}

static void follow(struct model *model, const struct step *step, bool had_faults)
{
	struct model_key *key = &model->keys[step->value.id];
	enum kvp_store_op op = step->call->req.op;
	int err = step->call->err;

	if (op == KVP_STORE_GET) {
		check_get(model, step, had_faults);
		return;
	}
	require_msg(!err || (had_faults && (op == KVP_STORE_PUT || op == KVP_STORE_FLUSH)),
		    "seed %#" PRIx64 ": %s", model->seed, step->call->message);
	if (op == KVP_STORE_PUT)
		key->version = key->latest = step->value.version;
	if (op == KVP_STORE_DELETE || (op == KVP_STORE_PUT && err))
		end_key(key);
	for (uint32_t id = step->value.id % NR_SPACES;
	     op == KVP_STORE_INVALIDATE && id < model->nr_keys; id += NR_SPACES)
		end_key(&model->keys[id]);
	if (op != KVP_STORE_FLUSH || err || !step->had_power)
		return;
	model->nr_flushes++;
	for (key = model->keys; key < model->keys + model->nr_keys; key++) {
		key->oldest = key->version ? key->version : key->latest + 1;
		key->may_be_absent = !key->version;
	}
}

/* Called with the store's lock, when no request is under way. */
static void compare(struct model *model, uint32_t id)
{
	struct model_key *key = &model->keys[id];
	struct kvp_key name = key_of(id);
	struct kvp_stored *entry = kvp_store_find(model->shelf->store, &name);

	if (entry && kvp_stored_is_visible(entry)) {
		expect(model, key->version, id, "is there after its end");
	} else {
		expect(model, !key->version || key->dropped, id, "is lost");
		key->version = 0;
	}
	key->may_be_absent |= key->dropped;
	key->dropped = false;
}

void model_step(struct model *model)
{
	struct kvp_store *store = model->shelf->store;
	uint32_t nr_steps = 1 + below(model, MAX_BATCH), versions[MODEL_MAX_KEYS] = { 0 };
	struct step steps[MAX_BATCH];
	bool had_faults;

	for (uint32_t id = 0; id < model->nr_keys; id++)
		versions[id] = model->keys[id].latest;
	for (uint32_t i = 0; i < nr_steps; i++) {
		steps[i] = start_step(model, versions);
		if (!below(model, 8))
			sched_yield();
	}
	for (uint32_t i = 0; i < nr_steps; i++) {
		call_wait(steps[i].call);
		steps[i].had_power = !disk_is_cut(model->shelf->disk);
	}
	had_faults = disk_faults(model->shelf->disk);
	if (model->pressure == PRESSURE_MEMORY && !below(model, 16))
		kvp_store_limit_memory(store,
				       KVP_STORE_MIN_MEMORY_BYTES + below(model, 3) * 32 * KIB);
	pthread_mutex_lock(&store->lock);
	for (uint32_t i = 0; i < nr_steps; i++) {
		follow(model, &steps[i], had_faults);
		call_free(steps[i].call);
	}
	for (uint32_t id = 0; id < model->nr_keys; id++)
		compare(model, id);
	pthread_mutex_unlock(&store->lock);
}

/* The version that @call has read, if it is one that was ever put. */
static uint32_t identify(const struct model *model, uint32_t id, const struct call *call)
{
	for (uint32_t version = model->keys[id].latest; version; version--) {
		struct value value = value_of(model, id, version);

		if (value.len_bytes == call->req.value_bytes &&
		    value_matches(value, call->whole.iov_base))
			return version;
	}
	return 0;
}

static void take_on(struct model *model, uint32_t id, const struct call *call)
{
	struct model_key *key = &model->keys[id];

	if (!call || call->err) {
		expect(model, key->may_be_absent || key->dropped || model->is_damaged, id,
		       "was flushed, and is lost");
		end_key(key);
		/* What this opening dropped is still on the disk. */
		if (!key->dropped)
			key->oldest = key->latest + 1;
	} else {
		uint32_t version = identify(model, id, call);

		expect(model, version, id, "has wrong bytes");
		expect(model, version >= key->oldest, id, "has come back");
		/* Later versions never reached the disk, and their numbers are free again. */
		key->version = key->latest = version;
		key->oldest = call->req.value_bytes < sizeof(uint32_t) ? key->oldest : version;
		key->may_be_absent = false;
		model->nr_verified++;
	}
	key->dropped = false;
}

void model_verify(struct model *model)
{
	struct call *calls[MODEL_MAX_KEYS] = { 0 };

	for (uint32_t id = 0; id < model->nr_keys; id++) {
		struct value room = { id, 0, shelf_probe(model->shelf, id) };

		if (room.len_bytes)
			calls[id] = call_submit(model->shelf, call_create(KVP_STORE_GET, room));
	}
	for (uint32_t id = 0; id < model->nr_keys; id++)
		if (calls[id])
			call_wait(calls[id]);
	pthread_mutex_lock(&model->shelf->store->lock);
	for (uint32_t id = 0; id < model->nr_keys; id++) {
		take_on(model, id, calls[id]);
		if (calls[id])
			call_free(calls[id]);
	}
	pthread_mutex_unlock(&model->shelf->store->lock);
	/* Or the next crash would bring the damaged ones back, to be dropped again. */
	if (model->is_damaged)
		require_ok(shelf_do(model->shelf, KVP_STORE_FLUSH, 0));
	model->is_damaged = false;
	shelf_validate(model->shelf);
}
