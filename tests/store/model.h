/* model.h - what each key of a store must hold now, and may hold after a crash. */
#ifndef KVP_TESTS_STORE_MODEL_H
#define KVP_TESTS_STORE_MODEL_H

#include "tests/store/shelf.h"

#define MODEL_MAX_KEYS 600

/* Which values the store may give up by itself. */
enum pressure {
	PRESSURE_NONE, /* none: all fit, though only through cleaning */
	PRESSURE_SIZE, /* the ranking's victim, when it is full */
	PRESSURE_MEMORY, /* the ranking's victim, when it has no free cell */
	NR_PRESSURES,
};

struct model_key {
	uint32_t version; /* that it holds. 0: none */
	uint32_t latest; /* that was put */
	uint32_t oldest; /* that a crash may leave; so may any later one */
	bool may_be_absent; /* after a crash */
	bool dropped; /* by the store, since the model last looked. The store's lock guards it */
};

struct model {
	struct shelf *shelf;
	uint64_t seed, random;
	enum pressure pressure;
	uint32_t nr_keys, max_value_bytes;
	bool is_damaged; /* so values may be lost, though none may be wrong or come back */
	uint64_t nr_flushes, nr_verified, nr_evicted;
	struct model_key keys[MODEL_MAX_KEYS];
};

/* With an empty disk of small regions. The store is not open yet. */
struct model *model_create(uint64_t seed, enum pressure pressure);
void model_destroy(struct model *model);

/* For the next opening. */
void model_choose_size(struct model *model);

/* Runs a few random requests at once, and checks their answers. */
void model_step(struct model *model);

/* After a crash and an opening: reads every key, and takes on what it finds. */
void model_verify(struct model *model);

#endif
