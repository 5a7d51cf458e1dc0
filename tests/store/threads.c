/* threads.c - many callers at once, while the store cleans and its memory comes and goes. */
#include <unistd.h>

#include "tests/store/cases.h"
#include "tests/store/shelf.h"

#define NR_CALLERS 4
#define KEYS_EACH 150
#define NR_SHARED 8
#define FIRST_SHARED (NR_CALLERS * KEYS_EACH)

struct caller {
	struct shelf *shelf;
	pthread_t thread;
	uint32_t index; /* its namespace too */
	uint32_t nr_steps, nr_hits;
	struct value values[KEYS_EACH];
};

/* Anyone puts, reads and deletes these, so their content is fixed. */
static void use_shared(struct caller *caller, uint64_t *random)
{
	struct value value = { FIRST_SHARED + kvp_random_below(random, NR_SHARED), 1, 70000 };
	struct call *call =
		call_create(kvp_random_below(random, 4) ? KVP_STORE_PUT : KVP_STORE_DELETE, value);

	call->req.flags = KVP_STORE_IMMUTABLE;
	call_submit(caller->shelf, call);
	shelf_get(caller->shelf, value);
	require_ok(call_finish(call));
}

static void take_step(struct caller *caller, uint64_t *random)
{
	struct value *value = &caller->values[kvp_random_below(random, KEYS_EACH)];
	uint32_t dice = kvp_random_below(random, 200);
	struct shelf *shelf = caller->shelf;

	value->id = (value - caller->values) * NR_CALLERS + caller->index;
	if (dice < 1) {
		require_ok(shelf_do(shelf, KVP_STORE_INVALIDATE, caller->index));
		for (uint32_t i = 0; i < KEYS_EACH; i++)
			caller->values[i].len_bytes = 0;
	} else if (dice < 3) {
		require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	} else if (dice < 8) {
		kvp_store_limit_memory(shelf->store, (128 * KIB) << kvp_random_below(random, 5));
	} else if (dice < 20) {
		use_shared(caller, random);
	} else if (dice < 110) {
		value->version++;
		value->len_bytes = 1 + kvp_random_below(random, dice % 8 ? 3000 : 60000);
		require_ok(shelf_put(shelf, *value));
	} else if (value->len_bytes) {
		int err = shelf_get(shelf, *value);

		require(!err || err == -ENOENT);
		caller->nr_hits += !err;
	} else {
		require(!shelf_probe(shelf, value->id));
	}
}

static void *run_caller(void *arg)
{
	struct caller *caller = arg;
	uint64_t random = test_seed(caller->index);

	for (uint32_t i = 0; i < caller->nr_steps; i++)
		take_step(caller, &random);
	return NULL;
}

START_TEST(test_concurrent_callers_read_only_their_latest_values)
{
	struct shelf *shelf = shelf_start(_i, 3 * MIB / 2);
	struct caller callers[NR_CALLERS];

	for (uint32_t i = 0; i < NR_CALLERS; i++) {
		callers[i] =
			(struct caller){ shelf, .index = i, .nr_steps = shelf->disk ? 1000 : 300 };
		if (getenv("KVP_TEST_CUTS"))
			callers[i].nr_steps *= 10;
		require(!pthread_create(&callers[i].thread, NULL, run_caller, &callers[i]));
	}
	for (uint32_t i = 0; i < NR_CALLERS; i++)
		require(!pthread_join(callers[i].thread, NULL) && callers[i].nr_hits);
	require(shelf_stats(shelf).evictions && !shelf_stats(shelf).checksum_errors);
	shelf_validate(shelf);
	shelf_reopen(shelf);
	shelf_destroy(shelf);
}
END_TEST

struct guarded {
	struct kvp_store_req req;
	struct kvp_store *store;
	pthread_mutex_t lock;
	uint32_t nr_left;
};

static void submit_again(struct kvp_store_req *req, int err)
{
	struct guarded *guarded = container_of(req, struct guarded, req);

	require_ok(err);
	pthread_mutex_lock(&guarded->lock);
	if (--guarded->nr_left)
		kvp_store_submit(guarded->store, req);
	pthread_mutex_unlock(&guarded->lock);
}

START_TEST(test_callbacks_may_submit_and_may_wait_for_a_callers_lock)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct guarded guarded = {
		{ .op = KVP_STORE_DELETE, .done = submit_again },
		shelf->store,
		PTHREAD_MUTEX_INITIALIZER,
		100,
	};

	shelf_put_many(shelf, (struct value){ 0, 1, 10 }, 3000);
	pthread_mutex_lock(&guarded.lock);
	kvp_store_submit(shelf->store, &guarded.req);
	usleep(10000);
	kvp_store_limit_memory(shelf->store, KVP_STORE_MIN_MEMORY_BYTES);
	pthread_mutex_unlock(&guarded.lock);
	require_ok(shelf_close(shelf));
	require(!guarded.nr_left);
	shelf_destroy(shelf);
}
END_TEST

void store_add_threads(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_concurrent_callers_read_only_their_latest_values, 0,
			    NR_BACKINGS);
	tcase_add_test(tcase, test_callbacks_may_submit_and_may_wait_for_a_callers_lock);
}
