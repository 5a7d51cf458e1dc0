# make               the library, kvpager and kvpagerd; installs nothing
# make run           an oversubscribed load on the embedded pager
# make test          the C suites
# make test-asan     the same under ASan and UBSan; test-tsan: under TSan
# make run-model     a real model with most of its KV cache on disk
# make test-engines  the Python suites
# make test-oracle   the policies against kvpress
# make test-docs     the manual against the product
# make bench         every speed ratio beside its peer: bench-c, bench-python and bench-vllm
# make stress        the long seeded tests, the fuzzers and the soak; see stress.mk and fuzz.mk
# make coverage      line coverage of the C source
# make cuda          the CUDA plug-in; cuda.mk has the other targets that need NVIDIA's toolkit
# make install       into PREFIX; see install.mk
# make test-install  that, and pip's installs, used from outside the checkout
# make lint          formatters, linters and the type checker

VERSION := $(shell sed -n 's/^.define KVP_VERSION "\(.*\)"/\1/p' pager/kvpager.h)
# Changes only if a program built against an earlier release would stop working.
SONAME := libkvpager.so.0

BUILD ?= build
VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvpager/venv
KVPRESS_VENV ?= $(dir $(VENV))kvpress
GGML ?= $(dir $(VENV))ggml
CFLAGS ?= -O2 -g
# pip's installs below leave nvcc out, and use what is built already.
export KVPAGER_BUILD_CUDA ?= 0
export KVPAGER_BUILD_DIR = $(BUILD)
JOBS := $(shell nproc 2>/dev/null || echo 1)
SUBMAKE = $(MAKE) --no-print-directory $(if $(findstring jobserver,$(MAKEFLAGS)),,-j$(JOBS))

BUILD_PACKAGES := gcc libc6-dev liburing-dev libxxhash-dev libsodium-dev libjansson-dev \
	libevent-dev libhiredis-dev libinih-dev
TEST_PACKAGES := $(BUILD_PACKAGES) check pkg-config redis-server redis-tools prometheus mandoc \
	valgrind
LINT_PACKAGES := $(TEST_PACKAGES) clang-format clang-tidy

LANGUAGE := -std=c11 -D_GNU_SOURCE -I.
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla
ALL_CFLAGS = $(LANGUAGE) $(WARNINGS) -fPIC -fvisibility=hidden -pthread $(SANITIZE) $(CFLAGS)
LIBS := -luring -lsodium -ljansson -lm -ldl
DAEMON_LIBS := -levent_extra -levent_core -levent_pthreads -lhiredis -linih
CHECK_LIBS ?= $$(pkg-config --libs check)
WITH_ASAN = BUILD=$(BUILD)/asan SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all'
WITH_TSAN = BUILD=$(BUILD)/tsan SANITIZE=-fsanitize=thread TSAN_OPTIONS=halt_on_error=1
# Scratch files stay in the build folder: /tmp is often tmpfs, which hides alignment bugs.
SUITES_ENV = KVP_TEST_DIR=$(BUILD)/scratch KVP_TEST_COMMAND=$(BUILD)/bin/kvpager \
	KVP_TEST_DAEMON=$(BUILD)/bin/kvpagerd

AVX2_SOURCES := $(if $(filter x86_64%,$(shell $(CC) -dumpmachine 2>/dev/null)),$(wildcard */avx2/*.c))
AVX2_FLAGS := -mavx2 -mfma -mf16c
LIB_SOURCES := $(filter-out blockstore/avx2/%,$(wildcard base/*.c kernels/*.c kernels/scalar/*.c \
	blockstore/*.c blockstore/*/*.c pager/*.c \
	$(patsubst %,pager/%/*.c,cache client latent policy recall values))) $(AVX2_SOURCES)
CLI_SOURCES := $(wildcard cli/*.c)
DAEMON_SOURCES := $(wildcard daemon/*.c daemon/*/*.c)
TOOL_SOURCES := $(wildcard tools/*.c tools/*/*.c)
TEST_SOURCES := $(wildcard tests/*.c tests/*/*.c)
SOURCES := $(LIB_SOURCES) $(CLI_SOURCES) $(DAEMON_SOURCES) $(TOOL_SOURCES) $(TEST_SOURCES)
HEADERS := $(wildcard $(addsuffix *.h,$(sort $(dir $(SOURCES)))))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
# How far the static analyzer explores a function. Its own default, 225000, takes four times as long.
ANALYZER_NODES ?= 50000
TIDY_FLAGS := $(LANGUAGE) $(WARNINGS) $(if $(AVX2_SOURCES),$(AVX2_FLAGS))
# $(call tidy,FILES,FLAGS[,CHANGES TO THE CHECKS])
tidy = printf '%s\n' $(1) | xargs -P$(JOBS) -I{} clang-tidy --quiet --checks='$(3)' {} -- $(2) \
	-Werror -fno-caret-diagnostics -Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES)

.PHONY: all lib run test test-asan test-tsan run-suites suites python-package run-model \
	test-engines test-docs test-install test-oracle bench bench-c bench-python packages lint lint-c \
	lint-python format clean

all: lib $(BUILD)/bin/kvpager $(BUILD)/bin/kvpagerd
lib: $(BUILD)/lib/libkvpager.so $(BUILD)/lib/libkvpager.a

include cuda.mk
include serving.mk
include install.mk
include faults.mk
include fuzz.mk
include stress.mk
include coverage.mk

$(BUILD)/obj/%.o: %.c Makefile
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(CC) $(CPPFLAGS) $(ALL_CFLAGS) $(FILE_FLAGS) -MMD -MP -c $< -o $@

# The kernels and scorers count on the vectorizer, which -O2 holds back.
$(call objects,$(wildcard kernels/*.c kernels/*/*.c pager/policy/*.c pager/recall/*.c)): FILE_FLAGS := -O3
$(call objects,$(AVX2_SOURCES)): FILE_FLAGS += $(AVX2_FLAGS)

# The arithmetic on pages reports to TSan once a page: see base/watch.h.
$(call objects,$(AVX2_SOURCES) $(wildcard kernels/scalar/*.c) \
	$(addprefix kernels/,codec.c move.c page.c scales.c side.c) tools/load/synth.c): \
	FILE_FLAGS += $(if $(findstring thread,$(SANITIZE)),-fno-sanitize=thread -DKVP_UNWATCHED_FILE)

# The tests' own code is mostly calls, which gain less from -O2 than it costs to compile them.
$(call objects,$(TEST_SOURCES)): FILE_FLAGS := $(if $(SANITIZE),-O1)

# References compute on their own thread's data, and watching that would double a sanitizer's time.
$(call objects,tests/support/reference.c $(addprefix tests/policy/,dense.c kept.c script.c)): \
	FILE_FLAGS := -O3 -fno-sanitize=all

$(BUILD)/lib/libkvpager.a: $(call objects,$(LIB_SOURCES))
	@mkdir -p $(@D)
	@rm -f $@
	@$(AR) qcs $@ $^

$(BUILD)/lib/libkvpager.so: $(call objects,$(LIB_SOURCES)) pager/kvpager.map
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared $(filter %.o,$^) $(LIBS) -o $@ \
		-Wl,-z,defs,-soname,$(SONAME),--version-script=pager/kvpager.map
	@ln -sf $(@F) $(@D)/$(SONAME)

$(BUILD)/bin/kvpager: $(call objects,$(TOOL_SOURCES) $(CLI_SOURCES)) $(BUILD)/lib/libkvpager.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

$(BUILD)/bin/kvpagerd: $(call objects,$(DAEMON_SOURCES) $(CLI_SOURCES)) $(BUILD)/lib/libkvpager.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(DAEMON_LIBS) $(LIBS) -o $@

# The suites link the command's parts too, all but its main().
$(BUILD)/bin/kvpager-tests: $(call objects,$(TEST_SOURCES) $(CLI_SOURCES) \
		$(filter-out tools/main.c,$(TOOL_SOURCES))) $(BUILD)/lib/libkvpager-faults.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(CHECK_LIBS) -lhiredis $(LIBS) -o $@

run:
	@scripts/need-packages $(BUILD_PACKAGES)
	@$(SUBMAKE) all
	$(BUILD)/bin/kvpager load --ram 32M --disk $(BUILD)/swap --sequences 8 --context 2048 --seconds 10

test:
	@scripts/need-packages $(TEST_PACKAGES)
	@$(SUBMAKE) run-suites

test-asan:
	@$(MAKE) --no-print-directory test $(WITH_ASAN)

test-tsan:
	@$(MAKE) --no-print-directory test $(WITH_TSAN)

run-suites: suites
	@$(SUITES_ENV) $(BUILD)/bin/kvpager-tests

suites: $(BUILD)/bin/kvpager-tests $(BUILD)/bin/kvpager $(BUILD)/bin/kvpagerd
	@mkdir -p $(BUILD)/scratch

python-package:
	@scripts/need-packages $(BUILD_PACKAGES)
	@scripts/python-env $(VENV)
	@$(VENV)/bin/pip install --quiet --no-deps --force-reinstall .

run-model: python-package
	$(VENV)/bin/python -m kvpager generate --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompt-file docs/architecture.md --ram 24M --disk $(BUILD)/swap

# Without the toolkit's headers there is no emulator, and the tests of the device skip.
test-engines: python-package
	@scripts/need-packages redis-server redis-tools
	@$(SUBMAKE) $(BUILD)/bin/kvpagerd
	$(if $(HAS_CUDA),@scripts/need-packages g++ && $(SUBMAKE) cuda-emulated)
	$(if $(HAS_CUDA),KVP_TEST_EMULATED_PLUGIN=$(abspath $(EMULATED_PLUGIN))) \
		KVP_TEST_DAEMON=$(abspath $(BUILD))/bin/kvpagerd $(VENV)/bin/python -m pytest tests/engines

test-docs:
	@scripts/need-packages $(BUILD_PACKAGES) git
	@scripts/python-env $(VENV)
	@$(SUBMAKE) all
	PYTHONPATH=engines/python KVPAGER_LIBRARY=$(abspath $(BUILD))/lib/libkvpager.so \
		$(VENV)/bin/python -m pytest --disable-plugin-autoload tests/docs

test-install:
	@scripts/need-packages $(TEST_PACKAGES) g++ git
	@scripts/python-env $(VENV)
	@$(SUBMAKE) all
	$(VENV)/bin/python -m pytest tests/install

# Pytest plugins of the borrowed packages do not match the versions that shadow them.
test-oracle:
	@scripts/need-packages $(BUILD_PACKAGES)
	@$(SUBMAKE) lib
	@scripts/python-env $(VENV)
	@scripts/kvpress-env $(KVPRESS_VENV) $(VENV)
	PYTHONPATH=engines/python KVPAGER_LIBRARY=$(abspath $(BUILD))/lib/libkvpager.so \
		$(KVPRESS_VENV)/bin/python -m pytest --disable-plugin-autoload tests/oracle

# One after the other, even under -j: each wants the whole machine.
bench:
	@for part in c python vllm; do $(MAKE) --no-print-directory bench-$$part || exit; done

bench-c:
	@scripts/need-packages $(BUILD_PACKAGES) fio redis-server
	@$(SUBMAKE) all
	@test -e $(GGML)/libggml-cpu.so || MAKEFLAGS= scripts/build-ggml $(GGML)
	$(BUILD)/bin/kvpager bench --disk $(BUILD)/swap --ggml $(GGML)

bench-python: python-package
	@$(SUBMAKE) all
	scripts/with-daemon $(BUILD)/bin/kvpagerd $(VENV)/bin/python -m kvpager bench

packages:
	@scripts/need-packages $(LINT_PACKAGES) $(FUZZ_PACKAGES) g++

# Deeper in tests/ than the suites' wildcard reaches.
HARNESS_SOURCES := $(FUZZ_SOURCES) $(wildcard tests/scale/preload/*.c)
FORMATTED := $(SOURCES) $(HEADERS) $(HARNESS_SOURCES) $(FUZZ_HEADERS) $(CUDA_FILES) examples/*.c \
	tests/scale/preload/*.h

lint: lint-c lint-python

lint-c:
	@scripts/need-packages $(LINT_PACKAGES)
	@scripts/check-layers
	@clang-format --dry-run --Werror $(FORMATTED)
	@$(call tidy,examples/*.c,-std=c11 -Ipager $(WARNINGS))
	@$(call tidy,$(filter-out $(TEST_SOURCES),$(SOURCES)),$(TIDY_FLAGS))
	@$(call tidy,$(TEST_SOURCES) $(HARNESS_SOURCES),$(TIDY_FLAGS),-clang-analyzer-*)

lint-python:
	@scripts/need-packages $(BUILD_PACKAGES)
	@scripts/python-env $(VENV)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy engines scripts

format:
	clang-format -i $(FORMATTED)
	$(VENV)/bin/ruff format .

clean:
	rm -rf $(BUILD)

-include $(patsubst %.o,%.d,$(call objects,$(SOURCES)))
