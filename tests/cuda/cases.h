/* cases.h - the parts of the plug-in's suite, and what they share. */
#ifndef KVP_TESTS_CUDA_CASES_H
#define KVP_TESTS_CUDA_CASES_H

#include "tests/emulator/control.h"
#include "tests/support/engine.h"
#include "tests/support/probe.h"

void add_loading_tests(TCase *tcase);
void add_failure_tests(TCase *tcase);
void add_resident_tests(TCase *tcase);
void add_stream_tests(TCase *tcase);
void add_closing_tests(TCase *tcase);
void add_tensor_tests(TCase *tcase);

/* As rig_add_cuda(), for a test that steers the emulator. It is skipped on a GPU. */
void add_emulated(const TTest *test, int nr_loops);

/* NULL on a GPU. */
const struct kvp_emu *emulator(void);
struct kvp_emu_counts emulator_counts(void);

#define emulator_set(field, value) \
	do { \
		struct kvp_emu_settings settings_; \
		emulator()->get(&settings_); \
		settings_.field = (value); \
		emulator()->set(&settings_); \
	} while (0)

/* Under the emulator, fails the test if any memory, stream or event is left. */
void require_no_leak(void);

/* The default model, cut down to @nr_layers, is then the rig's. */
struct rig *open_small_rig(uint32_t nr_layers, uint64_t device_bytes, uint64_t host_bytes);

#endif
