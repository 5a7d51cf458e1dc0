/* stage.h - the pager, model and script of one test, which end with it. */
#ifndef KVP_TESTS_POLICY_STAGE_H
#define KVP_TESTS_POLICY_STAGE_H

#include "tests/policy/kept.h"

extern struct stage {
	struct rig *rig;
	struct rig_model model;
	struct script *script;
	/* If set, attention may lack scratch, and is tried again after this. */
	void (*make_room)(void);
} stage;

/* RIG_CPU, but in a stage_deferred_case(). */
extern enum rig_kind stage_kind;

/* The rig's default shape with token classes, to be changed at will and then added to a rig. */
struct rig_model stage_model(uint32_t nr_layers);

/* Gives every layer RoPE on its first @nr_pairs pairs. */
void stage_add_rope(struct rig_model *model, uint32_t nr_pairs, bool interleaved);

/* Takes @rig over. */
void stage_open_on(struct rig *rig, struct rig_model model, uint32_t nr_tokens);

/* On stage_kind, with RAM to spare and no disk. */
void stage_open_with(struct rig_model model, uint32_t nr_tokens);
void stage_open(uint32_t nr_layers, uint32_t nr_tokens);

#define stage_player(...) player_start(&stage.model, stage.script, __VA_ARGS__)

/* A case whose tests have their pager validated and closed for them. */
TCase *stage_case(Suite *suite, const char *name);
/* The same, but what would be on the CPU is on the deferred backend, with device tensors. */
TCase *stage_deferred_case(Suite *suite, const char *name);
/* rig_add_cuda(), for tests that are added to both kinds of case. */
void stage_add_cuda(const TTest *test, int first, int end);

/* Every policy that takes a budget, ready for ",budget=N" or ",ratio=R". */
#define NR_EVICTORS 10
extern const char *const evictors[NR_EVICTORS];

/* Those that do not, with parameters at which they lose something in a short sequence. */
#define NR_OTHER_POLICIES 6
#define NR_LOSSY_POLICIES (NR_EVICTORS + NR_OTHER_POLICIES)

struct policy_text {
	char text[96];
};

/* Number @index of both kinds together. An evictor gets @budget. */
struct policy_text stage_policy(int index, uint32_t budget);
struct player stage_lossy_player(int index, uint32_t budget);

#endif
