/* rig.h - a pager and a model to test with, on each kind of backend. */
#ifndef KVP_TESTS_SUPPORT_RIG_H
#define KVP_TESTS_SUPPORT_RIG_H

#include "pager/kvpager.h"
#include "pager/plugin.h"
#include "tests/support/test.h"
#include "tests/support/validate.h"

/* The loop index of a test that was added with rig_add_test(). */
enum rig_kind {
	RIG_CPU,
	RIG_CPU_THREAD_IO,
	RIG_DEFERRED,
	NR_RIG_KINDS,
	RIG_CUDA, /* not an index: see rig_case() */
};

/*
 * A case that has a twin, NAME-cuda, in which every rig is on the plug-in that
 * KVPAGER_CUDA_PLUGIN names, whichever kind is asked for. @teardown may be NULL.
 */
TCase *rig_case(Suite *suite, const char *name, SFun teardown);

/* Adds the indexes [@first, @end) to the twin of the latest case, and to it alone. */
void rig_add_cuda(const TTest *test, int first, int end);
/* Gives that twin these tags in place of "cuda". */
void rig_tag_cuda(const char *tags);

/* These add to both. An index is variant * NR_RIG_KINDS + kind; the twin has RIG_DEFERRED's. */
void rig_add_loop(TCase *tcase, const TTest *test, int nr_variants);
void rig_add_test(TCase *tcase, const TTest *test);
void rig_add_device_test(TCase *tcase, const TTest *test);

/* Once all suites are made. */
void rig_report_skips(void);

#define RIG_MAX_LAYERS 8
#define RIG_NO_DISK UINT64_MAX

/* The default model: 4 layers of 2 KV heads, in f16. */
#define RIG_PAGE_BYTES (4 * KIB)
#define RIG_TOKEN_BYTES KIB

/* Fewer query rows for a KV head than this never go to CUDA's prefill. */
#define RIG_PREFILL_ROWS 32

struct rig_model {
	struct kvp_model *handle;
	uint32_t dtype;
	uint32_t page_tokens;
	uint32_t nr_layers;
	struct kvp_layer_desc layers[RIG_MAX_LAYERS]; /* with no default left open */
	const uint8_t *token_classes;
	uint32_t nr_token_classes;
	const char *weights_id;

	/* The rig's, once it is added. */
	enum rig_kind kind;
	const struct kvp_guest_ops *guest_ops;
};

struct rig {
	struct kvp_pager *pager;
	struct rig_model model;
	enum rig_kind kind;
	const struct kvp_guest_ops *guest_ops; /* NULL if tensors can only be in host memory */
	_Atomic unsigned int nr_logged;
};

/* @disk_bytes 0 is the default size. The rig has the default model. */
struct rig *rig_open(enum rig_kind kind, uint64_t ram_bytes, uint64_t disk_bytes);

/* On a device, those @ram_bytes are the device's, and there is no host tier. Here there is one. */
struct rig *rig_open_tiers(enum rig_kind kind, uint64_t top_bytes, uint64_t host_bytes,
			   uint64_t disk_bytes);

/* Rigs that are opened from now on attach to this daemon, or with NULL to none. It is kept. */
void rig_use_daemon(const char *socket, uint64_t deadline_ns);

/* Likewise for the CPU's kernel. NULL is the fastest. */
void rig_use_kernel(const char *name);

/* Of the top tier. */
int rig_set_budget(struct rig *rig, uint64_t bytes);

/* Validates first. Whatever is left is freed with the pager. */
void rig_close(struct rig *rig);

/* From now on only direct reclaim frees a frame. Do not settle the pager afterwards. */
void rig_stop_background(struct rig *rig);

struct rig_model rig_default_model(void);
void rig_add_model(struct rig *rig, struct rig_model *model);

/* How far, relative, queries and weights may be rounded when a KV head has @nr_rows of them. */
double rig_rounding(const struct rig_model *model, uint32_t nr_rows);

/* @full, but under the CUDA emulator, which is slow. */
uint32_t rig_scaled(const struct rig *rig, uint32_t full, uint32_t emulated);

/* As the pager gives them, and with the top tier's figures in place of RAM's. */
struct kvp_stats rig_tier_stats(const struct rig *rig);
struct kvp_stats rig_stats(const struct rig *rig);
uint64_t rig_committed_bytes(const struct rig *rig);
int rig_swap_fd(const struct rig *rig);

#endif
