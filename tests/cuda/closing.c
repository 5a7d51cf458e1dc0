/* closing.c - what is freed or closed while work is queued still waits for that work. */
#include "pager/plugin.h"
#include "tests/cuda/cases.h"

#define LEN_BYTES 4096
#define MARK 0x5a

/* The guest owns @from and @to, which are page-locked, so that they outlive the backend. */
struct scene {
	const struct kvp_plugin *plugin;
	struct kvp_guest *guest;
	struct kvp_backend *backend;
	void *from, *to, *frame;
};

static struct scene open_scene(void)
{
	struct scene scene;
	uint32_t device;

	require_ok(kvp_plugin_find("cuda", &scene.plugin, &device));
	require_ok(scene.plugin->guest->open(device, kvp_error_set, &scene.guest));
	require_ok(scene.plugin->guest->alloc(scene.guest, LEN_BYTES, true, &scene.from));
	require_ok(scene.plugin->guest->alloc(scene.guest, LEN_BYTES, true, &scene.to));
	require_ok(scene.plugin->open(device, kvp_error_set, &scene.backend));
	require_ok(scene.backend->ops->alloc(scene.backend, LEN_BYTES, &scene.frame));
	memset(scene.from, MARK, LEN_BYTES);
	memset(scene.to, 0, LEN_BYTES);
	return scene;
}

static void copy(struct scene *scene, struct kvp_order *order, void *to, const void *from)
{
	require_ok(scene->backend->ops->copy(scene->backend, order,
					     &(struct kvp_copy){ to, from, LEN_BYTES }, 1));
}

static void free_frame(struct scene *scene, uint64_t fence)
{
	scene->backend->ops->free(scene->backend, scene->frame, LEN_BYTES, fence);
}

static void require_arrived(const struct scene *scene)
{
	require(!memcmp(scene->to, scene->from, LEN_BYTES));
}

static void close_guest(struct scene *scene)
{
	scene->plugin->guest->free(scene->guest, scene->from, true);
	scene->plugin->guest->free(scene->guest, scene->to, true);
	scene->plugin->guest->close(scene->guest);
}

/* The last copy, on the backend's own stream, is behind the release of the frame. */
START_TEST(test_a_frame_outlives_the_work_on_a_callers_stream)
{
	struct scene scene = open_scene();
	struct kvp_order order = { KVP_QUEUE_CALLER,
				   .stream = scene.plugin->guest->stream(scene.guest) };

	copy(&scene, &order, scene.frame, scene.from);
	copy(&scene, &order, scene.to, scene.frame);
	free_frame(&scene, order.fence);
	order.queue = KVP_QUEUE_COMPUTE;
	copy(&scene, &order, scene.from, scene.to);
	require_ok(scene.backend->ops->wait(scene.backend, order.fence));
	require(*(char *)scene.from == MARK);
	require_arrived(&scene);
	scene.backend->ops->destroy(scene.backend);
	close_guest(&scene);
	require_no_leak();
}
END_TEST

START_TEST(test_a_backend_ends_its_transfers_before_it_goes)
{
	struct scene scene = open_scene();
	struct kvp_order order = { .queue = KVP_QUEUE_COMPUTE };
	void *source;

	require_ok(scene.plugin->guest->alloc(scene.guest, LEN_BYTES, false, &source));
	copy(&scene, &order, source, scene.from);
	free_frame(&scene, 0);
	require_ok(scene.backend->ops->start_transfer(
		scene.backend, KVP_TO_HOST, order.fence,
		&(struct kvp_copy){ scene.to, source, LEN_BYTES }, 1));
	scene.backend->ops->destroy(scene.backend);
	require_arrived(&scene);
	scene.plugin->guest->free(scene.guest, source, false);
	close_guest(&scene);
}
END_TEST

START_TEST(test_a_guest_ends_its_work_before_it_goes)
{
	struct scene scene = open_scene();
	struct kvp_guest *other;

	require_ok(scene.plugin->guest->open(0, kvp_error_set, &other));
	require_ok(scene.plugin->guest->copy(other, scene.to, scene.from, LEN_BYTES));
	scene.plugin->guest->close(other);
	require_arrived(&scene);
	free_frame(&scene, 0);
	scene.backend->ops->destroy(scene.backend);
	close_guest(&scene);
}
END_TEST

START_TEST(test_the_device_has_its_memory_back_after_a_full_wait_and_after_closing)
{
	struct scene scene = open_scene();
	uint64_t held_bytes = emulator_counts().device_bytes;

	free_frame(&scene, 0);
	require_ok(scene.backend->ops->wait(scene.backend, KVP_FENCE_ALL));
	ck_assert_uint_le(emulator_counts().device_bytes, held_bytes - LEN_BYTES);
	scene.backend->ops->destroy(scene.backend);
	ck_assert_uint_eq(emulator_counts().device_bytes, 0);
	close_guest(&scene);
}
END_TEST

void add_closing_tests(TCase *tcase)
{
	(void)tcase;
	rig_add_cuda(test_a_frame_outlives_the_work_on_a_callers_stream, 0, 1);
	rig_add_cuda(test_a_backend_ends_its_transfers_before_it_goes, 0, 1);
	rig_add_cuda(test_a_guest_ends_its_work_before_it_goes, 0, 1);
	add_emulated(test_the_device_has_its_memory_back_after_a_full_wait_and_after_closing, 1);
}
