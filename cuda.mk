# The targets that need NVIDIA's toolkit. scripts/cuda-home says where it is looked for.
#
# make cuda           the plug-in for GPUs
# make cuda-emulated  the same source, built on tests/emulator to run on the CPU
# make test-cuda      nvcc's checks, then the suites on the emulator under sanitizers
# make lint-cuda      clang-tidy for the plug-in, the kernels and the emulator
# make gpu-deps       libraries to carry to a GPU machine that cannot install any
# make gpu-check      on that machine: probes, suites and benchmarks, saved in RESULTS

CUDA_HOME := $(shell scripts/cuda-home)
NVCC := $(CUDA_HOME)/bin/nvcc
HAS_CUDA := $(wildcard $(NVCC))
CUBLAS_HOME := $(if $(HAS_CUDA),$(shell scripts/cublas-home $(CUDA_HOME)))
CUBLAS_INCLUDE := $(patsubst %,-isystem %/include,$(filter-out $(CUDA_HOME),$(CUBLAS_HOME)))
CUDA_INCLUDE := -isystem $(CUDA_HOME)/include $(CUBLAS_INCLUDE)
CUDA_LIBS := -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -lcudart_static -ldl -lrt
NVCC_FLAGS := -std=c++17 -O3 -I. -Xptxas -v -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra \
	-gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]'
GPU_DEPS ?= gpu-deps
RESULTS ?= $(BUILD)/gpu-results

KERNEL_SOURCES := $(wildcard kernels/cuda/*.cu)
PLUGIN_SOURCES := $(wildcard pager/cuda/*.c)
EMULATOR_SOURCES := $(wildcard tests/emulator/*.cpp)
SELF_TEST_SOURCES := $(wildcard tests/emulator/self/*.cpp tests/emulator/self/*.cu)
CUDA_FILES := $(wildcard $(foreach folder,kernels/cuda pager/cuda tests/emulator \
	tests/emulator/self tests/gpu,$(addprefix $(folder)/*.,c h cpp cu cuh)))

PLUGIN := $(BUILD)/lib/libkvpager-cuda.so
EMULATED := $(BUILD)/emulated
EMULATED_PLUGIN := $(EMULATED)/libkvpager-cuda.so
device_objects = $(patsubst %,$(BUILD)/nvcc/%.o,$(1))
emulated_objects = $(patsubst %,$(EMULATED)/obj/%.o,$(1))

has_sanitizer = $(if $(findstring $(1),$(SANITIZE)),1,0)
EMULATOR_LANGUAGE = -std=c++17 -I. $(CUDA_INCLUDE) -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi \
	-DKVP_EMU_ASAN=$(call has_sanitizer,address) -DKVP_EMU_TSAN=$(call has_sanitizer,thread)
# Emulated code runs only where it is built. Like nvcc, the compiler may fuse products and sums.
NATIVE_FLAGS := $(if $(AVX2_SOURCES),$(if $(shell grep -sm1 avx2 /proc/cpuinfo),$(AVX2_FLAGS)))
EMULATOR_FLAGS = $(EMULATOR_LANGUAGE) -fPIC -fno-semantic-interposition -pthread \
	-fno-strict-aliasing -fno-math-errno -fcf-protection=none $(NATIVE_FLAGS) $(SANITIZE) $(CFLAGS)
MODEL := -x c++ -include tests/emulator/model.h
MODEL_FLAGS := $(MODEL) -fdata-sections
EMULATOR_LINK := -pthread $(SANITIZE) $(LDFLAGS) -Wl,-T,tests/emulator/shared.ld,--wrap=dlopen

# For tests/emulator/reach.cpp.
ifeq ($(call has_sanitizer,address),1)
MODEL_FLAGS += --param=asan-instrumentation-with-call-threshold=0 --param=asan-use-after-return=0
EMULATOR_LINK += $(foreach size,1 2 4 8 16 N,-Wl,--wrap=__asan_load$(size),--wrap=__asan_store$(size))
endif

.PHONY: cuda cuda-emulated need-cuda test-cuda test-cuda-nvcc test-cuda-asan test-cuda-tsan \
	run-nvcc-checks run-emulator-tests run-emulated-suites run-race-tests lint-cuda gpu-deps \
	gpu-check run-gpu-check
.PRECIOUS: $(EMULATED)/obj/%.o $(BUILD)/nvcc/%.o

cuda: $(PLUGIN)
cuda-emulated: $(EMULATED_PLUGIN)

need-cuda:
	@test -x $(NVCC) || { echo "kvpager: there is no CUDA toolkit. Put nvcc on the PATH, set" \
		"CUDA_HOME, or run: scripts/cuda-home --install" >&2; exit 1; }

$(call objects,$(PLUGIN_SOURCES)): FILE_FLAGS := $(CUDA_INCLUDE)
$(call objects,$(PLUGIN_SOURCES)): | need-cuda

# The log keeps what ptxas says of registers, for scripts/check-spills.
$(BUILD)/nvcc/%.o: % cuda.mk | need-cuda
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(NVCC) $(NVCC_FLAGS) $(CUBLAS_INCLUDE) -MMD -MP -c $< -o $@ 2>$(@:.o=.log); status=$$?; \
		grep -Ev '^ptxas info|bytes stack frame' $(@:.o=.log) >&2; exit $$status

# The run path is for its dlopen() of cuBLAS, which the loader may not know of.
$(PLUGIN): $(call device_objects,$(KERNEL_SOURCES)) $(call objects,$(PLUGIN_SOURCES)) \
		$(BUILD)/lib/libkvpager.a
	@echo '{ global: kvp_plugin; local: *; };' >$(BUILD)/nvcc/exports.map
	@$(CXX) -pthread $(SANITIZE) $(LDFLAGS) -shared $^ $(CUDA_LIBS) \
		-Wl,--enable-new-dtags,-rpath,$(CUBLAS_HOME)/lib64:$(CUBLAS_HOME)/lib \
		-Wl,-z,defs,--version-script=$(BUILD)/nvcc/exports.map -o $@

$(BUILD)/bin/probe: $(call device_objects,tests/gpu/probe.cu)
	@mkdir -p $(@D)
	@$(CXX) -pthread $(LDFLAGS) $^ $(CUDA_LIBS) -o $@

$(BUILD)/bin/find-device: tests/gpu/find_device.cpp $(BUILD)/lib/libkvpager.a
	@mkdir -p $(@D)
	@$(CXX) -I. -pthread $(SANITIZE) $(LDFLAGS) $^ -ldl -o $@

$(EMULATED)/obj/%.o: % cuda.mk | need-cuda
	@mkdir -p $(@D)
	@echo "  CXX $<"
	@$(CXX) $(CPPFLAGS) $(EMULATOR_FLAGS) $(if $(filter %.cu,$<),$(MODEL_FLAGS)) $(FILE_FLAGS) \
		-MMD -MP -c $< -o $@

# See sanitizers.h. These also touch what ASan has poisoned, or check their own bounds.
$(call emulated_objects,$(patsubst %,tests/emulator/%.cpp,block cublas fiber heap reach shared \
	sites warp)): FILE_FLAGS := -O3 -fno-sanitize=all
# Optimizing these would take longer than they run.
$(call emulated_objects,$(SELF_TEST_SOURCES) tests/gpu/probe.cu \
	$(patsubst %,tests/emulator/%.cpp,allocate devices launch runtime stream transfer)): FILE_FLAGS := -Og

$(EMULATED_PLUGIN): $(call emulated_objects,$(KERNEL_SOURCES) $(EMULATOR_SOURCES)) \
		$(call objects,$(PLUGIN_SOURCES)) $(BUILD)/lib/libkvpager.a
	@$(CXX) $(EMULATOR_LINK) -shared $^ \
		-Wl,-z,defs,-Bsymbolic,--version-script=tests/emulator/exports.map -ldl -o $@

$(EMULATED)/probe: $(call emulated_objects,tests/gpu/probe.cu $(EMULATOR_SOURCES))
	@$(CXX) $(EMULATOR_LINK) $^ -ldl -o $@

$(EMULATED)/self-tests: $(call emulated_objects,$(SELF_TEST_SOURCES) $(EMULATOR_SOURCES))
	@$(CXX) $(EMULATOR_LINK) $^ $(CHECK_LIBS) -ldl -o $@

# FILE.cu, with a main() of its own, runs the kernels on the emulator as $(EMULATED)/bin/FILE.
$(EMULATED)/bin/%: $(call emulated_objects,%.cu $(KERNEL_SOURCES) $(EMULATOR_SOURCES)) \
		$(BUILD)/lib/libkvpager.a
	@mkdir -p $(@D)
	@$(CXX) $(EMULATOR_LINK) $^ -ldl -o $@

test-cuda: test-cuda-nvcc test-cuda-asan test-cuda-tsan

test-cuda-nvcc:
	@scripts/need-packages $(BUILD_PACKAGES) g++
	@scripts/cuda-home --install >/dev/null
	@$(SUBMAKE) run-nvcc-checks

test-cuda-asan:
	@scripts/need-packages $(TEST_PACKAGES) g++
	@scripts/cuda-home --install >/dev/null
	@$(SUBMAKE) run-emulated-suites $(WITH_ASAN)

test-cuda-tsan:
	@scripts/need-packages $(TEST_PACKAGES) g++
	@scripts/cuda-home --install >/dev/null
	@command -v python3 >/dev/null || scripts/need-packages python3
	@$(SUBMAKE) run-race-tests $(WITH_TSAN)

run-nvcc-checks: $(PLUGIN) $(BUILD)/bin/find-device $(BUILD)/bin/probe \
		$(call device_objects,tests/gpu/spill.cu)
	@scripts/check-spills $(BUILD)/nvcc/tests/gpu/spill.cu.log >/dev/null; [ $$? = 1 ] || \
		{ echo "kvpager: scripts/check-spills misses a spill" >&2; exit 1; }
	@scripts/check-spills $(patsubst %,$(BUILD)/nvcc/%.log,$(KERNEL_SOURCES))
	@scripts/check-plugin $(PLUGIN) $(BUILD)/bin/find-device

run-emulator-tests: $(EMULATED)/self-tests $(EMULATED)/probe
	@$(EMULATED)/self-tests
	@$(EMULATED)/probe

# Check's tags choose the cases.
EMULATED_ENV = $(SUITES_ENV) KVPAGER_CUDA_PLUGIN=$(abspath $(EMULATED_PLUGIN))

run-emulated-suites: run-emulator-tests suites $(EMULATED_PLUGIN)
	@$(EMULATED_ENV) CK_INCLUDE_TAGS=cuda $(BUILD)/bin/kvpager-tests
	@$(EMULATED_ENV) CK_INCLUDE_TAGS=eager KVP_EMU_EAGER=1 $(BUILD)/bin/kvpager-tests

run-race-tests: run-emulator-tests suites $(EMULATED_PLUGIN)
	@$(EMULATED_ENV) python3 scripts/mutate_cuda.py $(BUILD)/bin/kvpager-tests

# In C++ the first two take several times as long as the rest. The third objects to loop macros.
CXX_CHECKS := -clang-analyzer-*,-performance-unnecessary-value-param,-bugprone-macro-parentheses

# The checks spend most of their time in the system's headers, so each of these includes many sources.
$(BUILD)/lint/emulator.cpp: JOINED := $(EMULATOR_SOURCES)
$(BUILD)/lint/kernels.cu: JOINED := $(KERNEL_SOURCES) $(wildcard tests/gpu/*.cu)
$(BUILD)/lint/self.cu: JOINED := $(SELF_TEST_SOURCES)
JOINTS := $(addprefix $(BUILD)/lint/,emulator.cpp kernels.cu self.cu)

$(JOINTS): need-cuda
	@mkdir -p $(@D)
	@cp .clang-tidy $(@D)
	@printf '#include "%s" // NOLINT(bugprone-suspicious-include)\n' $(JOINED) >$@

lint-cuda: SANITIZE := address
lint-cuda: $(JOINTS)
	@scripts/need-packages $(LINT_PACKAGES) g++
	@$(call tidy,$(PLUGIN_SOURCES),$(LANGUAGE) $(WARNINGS) $(CUDA_INCLUDE))
	@$(call tidy,$(filter %.cpp,$^) $(wildcard tests/gpu/*.cpp),$(EMULATOR_LANGUAGE),$(CXX_CHECKS))
	@$(call tidy,$(filter %.cu,$^),$(EMULATOR_LANGUAGE) $(MODEL),$(CXX_CHECKS))

gpu-deps:
	@scripts/need-packages $(TEST_PACKAGES)
	@scripts/gpu-deps $(GPU_DEPS)

# Installs nothing. Without GPU_DEPS, the system's libraries must do.
gpu-check: need-cuda
	@$(SUBMAKE) run-gpu-check BUILD=$(BUILD)/gpu RESULTS=$(RESULTS) $(if $(wildcard $(GPU_DEPS)), \
		CPPFLAGS='-isystem $(GPU_DEPS)/include' CHECK_LIBS='-lcheck_pic -lsubunit -lrt' \
		LDFLAGS='-L$(GPU_DEPS)/lib -Xlinker --exclude-libs=liburing.a:libsodium.a')

# With EMULATE=1 the emulator stands in for the GPU, as a rehearsal.
CHECKED_PLUGIN := $(if $(EMULATE),$(EMULATED_PLUGIN),$(PLUGIN))
CHECKED_PROBE := $(if $(EMULATE),$(EMULATED)/probe,$(BUILD)/bin/probe)

run-gpu-check: lib suites $(CHECKED_PLUGIN) $(CHECKED_PROBE) $(EMULATED)/probe \
		$(BUILD)/bin/find-device
	@$(SUITES_ENV) KVPAGER_CUDA_PLUGIN=$(abspath $(CHECKED_PLUGIN)) \
		scripts/gpu-check $(BUILD) $(CHECKED_PROBE) $(RESULTS) $(GPU_DEPS)

-include $(shell find $(BUILD)/nvcc $(EMULATED) -name '*.d' 2>/dev/null)
-include $(patsubst %.o,%.d,$(call objects,$(PLUGIN_SOURCES)))
