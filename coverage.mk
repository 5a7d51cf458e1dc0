# make coverage   line coverage of the C source by the C suites; fails under COVERAGE_PERCENT
#
# With a CUDA toolkit, the plug-in's host code is counted too, by two suites on the emulator.
# CK_RUN_SUITE=NAME make coverage-more adds one suite's counts to those of the last run.

COVERAGE_PERCENT ?= 90
WITH_COVERAGE = BUILD=$(BUILD)/coverage COUNT_LINES=1

.PHONY: coverage coverage-more run-coverage

coverage:
	@! test -d $(BUILD)/coverage || find $(BUILD)/coverage -name '*.gcda' -delete
	@$(MAKE) --no-print-directory coverage-more

coverage-more:
	@scripts/need-packages $(TEST_PACKAGES) gcovr $(if $(HAS_CUDA),g++)
	@$(SUBMAKE) run-coverage $(WITH_COVERAGE)

ifdef COUNT_LINES
COUNTED_SOURCES := $(filter-out $(TEST_SOURCES),$(SOURCES)) $(if $(HAS_CUDA),$(PLUGIN_SOURCES))
# Atomic counters would make these inner loops several times slower.
ARITHMETIC_SOURCES := $(filter kernels/% tools/load/synth.c $(AVX2_SOURCES),$(COUNTED_SOURCES))

override LDFLAGS += --coverage
EMULATOR_LINK += --coverage
$(call objects,$(COUNTED_SOURCES)): override CPPFLAGS += --coverage
$(call objects,$(filter-out $(ARITHMETIC_SOURCES),$(COUNTED_SOURCES))): \
	override CPPFLAGS += -fprofile-update=atomic

# Every process adds its counts as it exits. One that a test has sandboxed may be unable to.
COVERAGE_ENV = GCOV_ERROR_FILE=/dev/null

run-coverage: suites $(if $(HAS_CUDA),$(EMULATED_PLUGIN))
	@$(COVERAGE_ENV) $(SUITES_ENV) $(BUILD)/bin/kvpager-tests
ifneq ($(HAS_CUDA),)
	@test -n "$$CK_RUN_SUITE" || for suite in backend-cuda plugin; do \
		$(COVERAGE_ENV) $(EMULATED_ENV) CK_INCLUDE_TAGS=cuda CK_RUN_SUITE=$$suite \
			$(BUILD)/bin/kvpager-tests || exit; done
else
	@echo "kvpager: there is no CUDA toolkit, so pager/cuda/ is not counted"
endif
	@gcovr --root . --exclude tests/ --gcov-ignore-parse-errors --json-summary $(BUILD)/summary.json \
		--txt $(BUILD)/missed.txt -j $(JOBS) $(BUILD)/obj
	@python3 scripts/coverage_by_folder.py $(BUILD)/summary.json $(COVERAGE_PERCENT)
	@echo "The lines that were missed are in $(BUILD)/missed.txt"
endif
