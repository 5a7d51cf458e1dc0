# make stress       the long seeded tests, the fuzzers and the soak
# make stress-tests the first of those; STRESS_LENGTH and KVP_TEST_SEED vary them
# make soak         kvpager load for SOAK_SECONDS, with flat memory and descriptor counts
# make soak-leaky   shows that the soak fails when its processes leak

SOAK_SECONDS ?= 1200
STRESS_LENGTH ?= 10
SOAK = python3 scripts/soak.py $(BUILD)/bin/kvpager $(BUILD)/lib/heap.so $(BUILD)/scratch

.PHONY: stress stress-tests soak soak-leaky soak-programs

# One after the other, even under -j: each wants the whole machine.
stress:
	@$(MAKE) --no-print-directory stress-tests
	@$(MAKE) --no-print-directory fuzz
	@$(MAKE) --no-print-directory soak-leaky
	@$(MAKE) --no-print-directory soak

stress-tests:
	@KVP_TEST_LONG=1 CK_RUN_SUITE=scale $(MAKE) --no-print-directory test
	@KVP_TEST_LONG=$$((2 * $(STRESS_LENGTH))) CK_INCLUDE_TAGS=seeded $(MAKE) --no-print-directory test-asan
	@KVP_TEST_LONG=$(STRESS_LENGTH) CK_INCLUDE_TAGS=seeded $(MAKE) --no-print-directory test-tsan

soak-programs:
	@scripts/need-packages $(BUILD_PACKAGES)
	@command -v python3 >/dev/null || scripts/need-packages python3
	@$(SUBMAKE) $(BUILD)/bin/kvpager $(BUILD)/bin/kvpagerd $(BUILD)/lib/heap.so
	@mkdir -p $(BUILD)/scratch

soak: soak-programs
	$(SOAK) --seconds $(SOAK_SECONDS)

$(BUILD)/lib/heap.so $(BUILD)/lib/leak.so: $(BUILD)/lib/%.so: tests/scale/preload/%.c \
		tests/scale/preload/each_second.h
	@mkdir -p $(@D)
	@$(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -fPIC -shared $< -ldl -o $@

soak-leaky: soak-programs $(BUILD)/lib/leak.so
	@! LD_PRELOAD=$(abspath $(BUILD))/lib/leak.so $(SOAK) --seconds 40 >$(BUILD)/soak-leaky.log 2>&1
	@for who in 'exact: kvpager' 'lossy: kvpager' 'daemon: kvpagerd'; do \
		for what in 'leaks memory' grows 'leaks descriptors'; do \
			grep "$$who [0-9]* $$what" $(BUILD)/soak-leaky.log || \
			{ echo "kvpager: the soak misses that $$who $$what" >&2; exit 1; }; \
		done; done
