/* suite.c - what only the CUDA plug-in can get wrong. CK_RUN_CASE picks a part. */
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/cuda/cases.h"

static bool is_on_gpu;
static int nr_skipped;

const struct kvp_emu *emulator(void)
{
	static const struct kvp_emu *control;
	void *plugin;

	if (control)
		return control;
	plugin = dlopen(getenv("KVPAGER_CUDA_PLUGIN"), RTLD_NOW | RTLD_NODELETE);
	if (plugin) {
		control = dlsym(plugin, KVP_EMU_SYMBOL);
		dlclose(plugin);
	}
	return control;
}

struct kvp_emu_counts emulator_counts(void)
{
	struct kvp_emu_counts counts = { 0 };

	if (emulator())
		emulator()->count(&counts);
	return counts;
}

void require_no_leak(void)
{
	struct kvp_emu_counts counts = emulator_counts();

	require_msg(!counts.device_bytes && !counts.pinned_bytes && !counts.nr_streams &&
			    !counts.nr_events,
		    "left: %zu bytes on the device, %zu pinned, %zu streams, %zu events",
		    (size_t)counts.device_bytes, (size_t)counts.pinned_bytes,
		    (size_t)counts.nr_streams, (size_t)counts.nr_events);
}

struct rig *open_small_rig(uint32_t nr_layers, uint64_t device_bytes, uint64_t host_bytes)
{
	struct rig *rig = rig_open_tiers(RIG_CUDA, device_bytes, host_bytes, RIG_NO_DISK);

	kvp_model_free(rig->model.handle);
	rig->model.nr_layers = nr_layers;
	rig_add_model(rig, &rig->model);
	return rig;
}

/* A child looks, so that the process that forks the tests never loads CUDA. */
static bool names_real_plugin(void)
{
	const char *plugin = getenv("KVPAGER_CUDA_PLUGIN");
	pid_t child;
	int status;

	if (!plugin || !*plugin)
		return false;
	child = fork();
	if (!child)
		_exit(emulator() ? EXIT_FAILURE : EXIT_SUCCESS);
	return child > 0 && waitpid(child, &status, 0) == child && !status;
}

void add_emulated(const TTest *test, int nr_loops)
{
	if (is_on_gpu)
		nr_skipped += nr_loops;
	else
		rig_add_cuda(test, 0, nr_loops);
}

Suite *kvp_cuda_suite(void)
{
	Suite *suite = suite_create("plugin");

	is_on_gpu = names_real_plugin();
	add_loading_tests(rig_case(suite, "loading", NULL));
	add_failure_tests(rig_case(suite, "failures", NULL));
	add_resident_tests(rig_case(suite, "resident", NULL));
	add_tensor_tests(rig_case(suite, "tensors", NULL));
	rig_tag_cuda("cuda eager races");
	add_stream_tests(rig_case(suite, "streams", NULL));
	rig_tag_cuda("cuda eager races");
	add_closing_tests(rig_case(suite, "closing", NULL));
	rig_tag_cuda("cuda races");
	if (nr_skipped)
		kvp_skip_tests(nr_skipped, "plugin: a real GPU cannot be made to fail on cue");
	return suite;
}
