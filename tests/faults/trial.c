/* trial.c - run an errand again and again, with a fault at each of its chances in turn. */
#include "tests/faults/trial.h"

#include <stdio.h>
#include <unistd.h>

#include "blockstore/store/store.h"
#include "pager/pager.h"
#include "tests/blocks/recount.h"
#include "tests/prefix/cases.h"
#include "tests/support/deferred.h"
#include "tests/support/engine.h"

#define RAM_BYTES (2 * MIB)
#define DISK_BYTES (4 * MIB)

static const struct {
	const char *name;
	int errors[4];
	const char *causes[4]; /* a message has one of them */
} faults[] = {
	[FAULT_RESOURCE] = { "resource",
			     { -ENOMEM, -EMFILE, -EAGAIN },
			     { "refused", "memory", "Too many open files",
			       "cannot start thread" } },
	[FAULT_IO] = { "io",
		       { -EIO, -ENOSPC, -EBADF },
		       { "Input/output error", "No space left", "Bad file descriptor" } },
	[FAULT_SHORT] = { "short", { 0 }, { NULL } },
	[FAULT_ZEROS] = { "zeros", { -EIO, -EBADMSG }, { "damaged", "not a safetensors file" } },
};

static struct {
	struct trial trial;
	uint32_t nth;
	char folder[PATH_MAX / 2];
	const char *socket;
	struct rig rig;
} run;

void trial_start_fault(void)
{
	inject_start(run.trial.fault, run.nth, run.trial.lasts);
}

void trial_end_fault(void)
{
	inject_stop();
	verify_await_faults();
}

bool trial_may_have_stopped_the_store(void)
{
	return run.trial.fault == FAULT_IO && inject_has_struck();
}

void trial_validate(void)
{
	if (!scene.rig)
		return;
	/* This first waits for the publishing of prefixes, which sends batches to a daemon. */
	validate_pager(scene.rig->pager);
	recount_values(scene.rig->pager);
}

void trial_excuse(const char *call, int err)
{
	const char *message = kvp_error_message();
	bool is_fitting = false, is_clear = false;

	if (getenv("KVP_TEST_NTH"))
		fprintf(stderr, "%s gave %d: %s\n", call, err, message);
	for (size_t i = 0; i < ARRAY_SIZE(faults->errors); i++) {
		const char *cause = faults[run.trial.fault].causes[i];

		is_fitting |= err == faults[run.trial.fault].errors[i];
		is_clear |= cause && strstr(message, cause);
	}
	require_msg(inject_has_struck() && is_fitting && is_clear, "%s: %s gave %d: %s", run.folder,
		    call, err, message);
	trial_end_fault();
	trial_validate();
}

static int open_pager(void)
{
	const enum rig_kind kind = run.trial.kind;
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = RAM_BYTES, .nr_threads = 2,
			 .disk_dir = run.folder, .disk_bytes = DISK_BYTES,
			 .io_engine = kind == RIG_CPU_THREAD_IO ? "threads" : NULL);

	config.daemon = run.socket;
	config.daemon_deadline_ns = run.socket ? PATIENT_NS : 0;
	if (kind != RIG_DEFERRED)
		return kvp_pager_open(&config, &run.rig.pager);
	config.device_bytes = MIB;
	config.flags = run.trial.has_host_tier ? 0 : KVP_NO_HOST_TIER;
	return kvp_pager_open_on(deferred_open(), &config, &run.rig.pager);
}

void trial_open(void)
{
	struct rig_model *model = &scene.model;
	struct kvp_model_desc desc = KVP_INIT(
		kvp_model_desc, .dtype = model->dtype, .page_tokens = model->page_tokens,
		.nr_layers = model->nr_layers, .layers = model->layers,
		.token_classes = (const uint8_t[]){ KVP_TOKEN_SPECIAL }, .nr_token_classes = 1);

	attempt(open_pager());
	scene.rig = &run.rig;
	model->kind = run.rig.kind = run.trial.kind;
	model->guest_ops = model->kind == RIG_DEFERRED ? &deferred_guest_ops : NULL;
	attempt(kvp_model_create(run.rig.pager, &desc, &model->handle));
}

void trial_close(void)
{
	trial_validate();
	kvp_pager_close(scene.rig->pager);
	engine_stop();
	scene.rig = NULL;
}

static void require_same_holdings(struct holdings before, struct holdings after)
{
	require_msg(!memcmp(&before, &after, sizeof(before)),
		    "%s leaked %d blocks, %d mapped bytes, %d threads and %d descriptors",
		    run.folder, (int)(after.nr_blocks - before.nr_blocks),
		    (int)(after.mapped_bytes - before.mapped_bytes),
		    (int)(after.nr_threads - before.nr_threads),
		    (int)(after.nr_descriptors - before.nr_descriptors));
}

static bool strikes_at(uint32_t nth)
{
	const struct errand *errand = run.trial.errand;
	const struct holdings before = inject_holdings();
	char store[PATH_MAX];

	run.nth = nth;
	snprintf(run.folder, sizeof(run.folder), "%s/%s-%s-%u-XXXXXX", test_dir(), errand->name,
		 faults[run.trial.fault].name, nth);
	require(mkdtemp(run.folder));
	errand->run(errand);
	inject_stop();
	require_same_holdings(before, inject_holdings());
	snprintf(store, sizeof(store), "%s/" KVP_STORE_FILE, run.folder);
	unlink(store);
	require_msg(!rmdir(run.folder), "%s holds more than the store", run.folder);
	return inject_has_struck();
}

uint32_t trial_sweep(const struct trial *trial)
{
	const uint32_t only = test_setting("KVP_TEST_NTH", 0);
	uint32_t nth = 1;

	run.trial = *trial;
	scene.model = fixture_model(1, KVP_F16);
	scene.model.page_tokens = TRIAL_PAGE_TOKENS;
	fixture_project(24, 17);
	if (trial->errand->is_attached)
		run.socket = prefix_use_daemon("--ram 32M --disk DISK --disk-size 32M", PATIENT_NS)
				     ->socket;
	if (only)
		return strikes_at(only);
	while (strikes_at(nth))
		nth++;
	return nth - 1;
}
