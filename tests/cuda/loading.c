/* loading.c - asking for a device that is missing says why. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/cuda/cases.h"

static int open_and_close(const char *device)
{
	struct kvp_config config =
		KVP_INIT(kvp_config, .ram_bytes = 16 * MIB, .device = device, .device_bytes = MIB);
	struct kvp_pager *pager;
	int err = kvp_pager_open(&config, &pager);

	if (!err)
		kvp_pager_close(pager);
	return err;
}

static int open_with_plugin(const char *path)
{
	require(!setenv("KVPAGER_CUDA_PLUGIN", path, 1));
	return open_and_close("cuda");
}

START_TEST(test_a_bad_device_name_is_refused_with_the_choices)
{
	static const char *const names[] = { "",	"gpu",	   "CUDA",    "cuda:",	   "cuda0",
					     "cuda:-1", "cuda:1x", "cuda: 1", "cuda:12345" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		require_error(open_and_close(names[i]), -EINVAL, "choose cuda or cuda:N");
}
END_TEST

START_TEST(test_a_missing_or_foreign_plugin_is_named)
{
	require_error(open_with_plugin("/dev/null/plugin.so"), -ENODEV, "/dev/null/plugin.so");
	require(strstr(kvp_error_message(), "make cuda"));
	require_error(open_with_plugin("libm.so.6"), -ENODEV, "libm.so.6 is not a kvpager plug-in");
}
END_TEST

START_TEST(test_a_plugin_of_another_release_is_refused)
{
	char path[PATH_MAX];
	FILE *compiler;
	int err;

	snprintf(path, sizeof(path), "%s/plugin-%d.so", test_dir(), getpid());
	require(!setenv("KVP_TEST_PLUGIN", path, 1));
	compiler = popen("cc -shared -fPIC -x c - -o \"$KVP_TEST_PLUGIN\"", "w");
	require(compiler);
	fprintf(compiler,
		"struct { int abi; char *version, *rest[2]; } kvp_plugin = { %d, \"%s\" };",
		KVP_PLUGIN_ABI + _i, _i ? KVP_VERSION : "0.0.1");
	require(!pclose(compiler));
	err = open_with_plugin(path);
	unlink(path);
	require_error(err, -ENODEV, "was not built for kvpager " KVP_VERSION);
}
END_TEST

START_TEST(test_a_device_that_is_not_there_is_named)
{
	require_error(open_and_close("cuda:999"), -ENODEV, "there is no cuda:999");
	require_ok(open_and_close("cuda:0"));
	require_no_leak();
}
END_TEST

START_TEST(test_no_driver_no_gpu_and_an_old_gpu_are_told_apart)
{
	emulator_set(major, 7);
	require_error(open_and_close("cuda"), -ENODEV, "compute capability 7.0; kvpager needs 8.0");
	emulator_set(nr_devices, 0);
	require_error(open_and_close("cuda"), -ENODEV, "cudaErrorNoDevice");
	emulator_set(no_driver, true);
	require_error(open_and_close("cuda"), -ENODEV, "needs an NVIDIA driver");
}
END_TEST

START_TEST(test_opening_fails_cleanly_at_each_call)
{
	uint64_t nth = 1;

	for (;; nth++) {
		int err;

		emulator()->fail_call(KVP_EMU_ANY, nth, false);
		err = open_and_close("cuda");
		require_no_leak();
		if (emulator_counts().failures < nth) {
			require_ok(err);
			break;
		}
		/* Closing has no way to fail. */
		require_msg(!err || strstr(kvp_error_message(), "cudaError"), "call %d: %s",
			    (int)nth, kvp_error_message());
		require(!err || err == -ENODEV || err == -ENOMEM || err == -EIO);
	}
	ck_assert_uint_gt(nth, 20);
}
END_TEST

START_TEST(test_without_cublas_a_prefill_says_so_and_decode_works)
{
	struct rig *rig = open_small_rig(1, 4 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 10);

	emulator_set(no_cublas, true);
	require_error(probe_step(&shadow, 1, 64), -EIO, "needs cuBLAS");
	require_ok(probe_step(&shadow, 1, 1));
	emulator_set(no_cublas, false);
	require_ok(probe_step(&shadow, 1, 64));
	shadow_free(shadow);
	rig_close(rig);
	require_no_leak();
}
END_TEST

void add_loading_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_bad_device_name_is_refused_with_the_choices);
	tcase_add_test(tcase, test_a_missing_or_foreign_plugin_is_named);
	tcase_add_loop_test(tcase, test_a_plugin_of_another_release_is_refused, 0, 2);
	rig_add_cuda(test_a_device_that_is_not_there_is_named, 0, 1);
	add_emulated(test_no_driver_no_gpu_and_an_old_gpu_are_told_apart, 1);
	add_emulated(test_opening_fails_cleanly_at_each_call, 1);
	add_emulated(test_without_cublas_a_prefill_says_so_and_decode_works, 1);
}
