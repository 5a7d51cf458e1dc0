/* rig.c - a pager and a model to test with, on each kind of backend. */
#include "tests/support/rig.h"

#include <stdio.h>

#include "pager/pager.h"
#include "tests/support/deferred.h"
#include "tests/support/engine.h"
#include "tests/support/reference.h"

#define AMPLE_RAM_BYTES (256 * MIB)

static struct {
	Suite *suite;
	const char *name;
	SFun teardown;
	TCase *twin; /* made when it gets its first test */
} latest_case;
static int nr_skipped;
static bool is_in_twin;
static const char *daemon_socket;
static uint64_t daemon_deadline_ns;
static const char *kernel_name;

TCase *rig_case(Suite *suite, const char *name, SFun teardown)
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, NULL, teardown);
	latest_case.suite = suite;
	latest_case.name = name;
	latest_case.teardown = teardown;
	latest_case.twin = NULL;
	return tcase;
}

static void enter_twin(void)
{
	is_in_twin = true;
}

static void leave_twin(void)
{
	is_in_twin = false;
}

/* The plug-in is loaded only in a test's own process: CUDA does not survive fork(). */
static TCase *twin(void)
{
	static char names[64][32];
	static size_t nr_names;
	const char *plugin = getenv("KVPAGER_CUDA_PLUGIN");

	if (latest_case.twin || !plugin || !*plugin)
		return latest_case.twin;
	if (nr_names == ARRAY_SIZE(names))
		abort();
	snprintf(names[nr_names], sizeof(*names), "%s-cuda", latest_case.name);
	latest_case.twin = test_case(latest_case.suite, names[nr_names]);
	kvp_tag_cuda_case(latest_case.twin, names[nr_names++], "cuda");
	tcase_add_checked_fixture(latest_case.twin, enter_twin, leave_twin);
	tcase_add_checked_fixture(latest_case.twin, NULL, latest_case.teardown);
	return latest_case.twin;
}

void rig_add_cuda(const TTest *test, int first, int end)
{
	if (twin())
		tcase_add_loop_test(twin(), test, first, end);
	else
		nr_skipped += end - first;
}

void rig_tag_cuda(const char *tags)
{
	if (twin())
		tcase_set_tags(twin(), tags);
}

void rig_add_loop(TCase *tcase, const TTest *test, int nr_variants)
{
	tcase_add_loop_test(tcase, test, 0, nr_variants * NR_RIG_KINDS);
	for (int index = RIG_DEFERRED; index < nr_variants * NR_RIG_KINDS; index += NR_RIG_KINDS)
		rig_add_cuda(test, index, index + 1);
}

void rig_add_test(TCase *tcase, const TTest *test)
{
	rig_add_loop(tcase, test, 1);
}

void rig_add_device_test(TCase *tcase, const TTest *test)
{
	tcase_add_loop_test(tcase, test, RIG_DEFERRED, RIG_DEFERRED + 1);
	rig_add_cuda(test, RIG_DEFERRED, RIG_DEFERRED + 1);
}

void rig_report_skips(void)
{
	if (nr_skipped)
		kvp_skip_tests(nr_skipped, "the pager on CUDA: KVPAGER_CUDA_PLUGIN is not set");
}

static void count_message(void *context, enum kvp_log_level level, const char *message)
{
	struct rig *rig = context;

	require(*message);
	rig->nr_logged += level == KVP_LOG_ERROR;
}

struct rig_model rig_default_model(void)
{
	struct rig_model model = { .dtype = KVP_F16, .page_tokens = 32, .nr_layers = 4 };

	for (uint32_t i = 0; i < RIG_MAX_LAYERS; i++)
		model.layers[i] = (struct kvp_layer_desc)KVP_INIT(kvp_layer_desc, .nr_q_heads = 4,
								  .nr_kv_heads = 2, .key_dim = 32,
								  .value_dim = 32);
	return model;
}

void rig_add_model(struct rig *rig, struct rig_model *model)
{
	struct kvp_model_desc desc = KVP_INIT(
		kvp_model_desc, .dtype = model->dtype, .page_tokens = model->page_tokens,
		.nr_layers = model->nr_layers, .layers = model->layers,
		.token_classes = model->token_classes, .nr_token_classes = model->nr_token_classes,
		.weights_id = model->weights_id);

	require_ok(kvp_model_create(rig->pager, &desc, &model->handle));
	model->kind = rig->kind;
	model->guest_ops = rig->guest_ops;
}

/* CUDA's prefill rounds them to the pages' type. Its decode splits each into two such numbers. */
double rig_rounding(const struct rig_model *model, uint32_t nr_rows)
{
	double step = model->kind == RIG_CUDA ? reference_half_step(model->dtype) : 0;

	return nr_rows >= RIG_PREFILL_ROWS ? step : 2 * step * step;
}

uint32_t rig_scaled(const struct rig *rig, uint32_t full, uint32_t emulated)
{
	return rig->kind == RIG_CUDA && engine_is_emulated(&rig->model) ? emulated : full;
}

static const struct kvp_guest_ops *cuda_guest_ops(void)
{
	const struct kvp_plugin *plugin;
	uint32_t device;

	require_ok(kvp_plugin_find("cuda", &plugin, &device));
	return plugin->guest;
}

void rig_use_daemon(const char *socket, uint64_t deadline_ns)
{
	daemon_socket = socket;
	daemon_deadline_ns = deadline_ns;
}

void rig_use_kernel(const char *name)
{
	kernel_name = name;
}

struct rig *rig_open_tiers(enum rig_kind kind, uint64_t top_bytes, uint64_t host_bytes,
			   uint64_t disk_bytes)
{
	struct rig *rig = test_alloc(0, sizeof(*rig));
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = top_bytes, .nr_threads = 3,
					    .log = count_message, .log_context = rig);

	config.kernel = kernel_name;
	config.daemon = daemon_socket;
	config.daemon_deadline_ns = daemon_deadline_ns;
	if (is_in_twin) {
		kind = RIG_CUDA;
		rig->guest_ops = cuda_guest_ops();
	}
	if (kind == RIG_DEFERRED)
		rig->guest_ops = &deferred_guest_ops;
	if (kind >= RIG_DEFERRED) {
		config.device_bytes = top_bytes;
		config.ram_bytes = host_bytes ? host_bytes : AMPLE_RAM_BYTES;
		config.flags = host_bytes ? 0 : KVP_NO_HOST_TIER;
	}
	if (disk_bytes != RIG_NO_DISK) {
		config.disk_dir = test_dir();
		config.disk_bytes = disk_bytes;
	}
	if (kind == RIG_CPU_THREAD_IO)
		config.io_engine = "threads";
	if (kind == RIG_DEFERRED)
		require_ok(kvp_pager_open_on(deferred_open(), &config, &rig->pager));
	else
		require_ok(kvp_pager_open(&config, &rig->pager));
	rig->kind = kind;
	rig->model = rig_default_model();
	rig_add_model(rig, &rig->model);
	return rig;
}

struct rig *rig_open(enum rig_kind kind, uint64_t ram_bytes, uint64_t disk_bytes)
{
	return rig_open_tiers(kind, ram_bytes, 0, disk_bytes);
}

int rig_set_budget(struct rig *rig, uint64_t bytes)
{
	return (rig->pager->host ? kvp_pager_set_device_budget : kvp_pager_set_budget)(rig->pager,
										       bytes);
}

void rig_close(struct rig *rig)
{
	validate_pager(rig->pager);
	kvp_pager_close(rig->pager);
	engine_stop();
	free(rig);
}

void rig_stop_background(struct rig *rig)
{
	pthread_mutex_lock(&rig->pager->lock);
	rig->pager->closing = true;
	pthread_mutex_unlock(&rig->pager->lock);
}

struct kvp_stats rig_tier_stats(const struct rig *rig)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);

	require_ok(kvp_pager_stats(rig->pager, &stats));
	return stats;
}

struct kvp_stats rig_stats(const struct rig *rig)
{
	struct kvp_stats stats = rig_tier_stats(rig);

	if (stats.device_budget_bytes) {
		stats.budget_bytes = stats.device_budget_bytes;
		stats.resident_bytes = stats.device_bytes;
		stats.resident_peak_bytes = stats.device_peak_bytes;
		pthread_mutex_lock(&rig->pager->lock);
		stats.frame_bytes = rig->pager->pool.bytes;
		pthread_mutex_unlock(&rig->pager->lock);
		stats.metadata_bytes = stats.resident_bytes - stats.frame_bytes;
	}
	return stats;
}

uint64_t rig_committed_bytes(const struct rig *rig)
{
	uint64_t bytes;

	pthread_mutex_lock(&rig->pager->lock);
	bytes = rig->pager->committed_bytes;
	pthread_mutex_unlock(&rig->pager->lock);
	return bytes;
}

int rig_swap_fd(const struct rig *rig)
{
	return rig->pager->swap->fd;
}
