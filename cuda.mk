# The CUDA plug-in, for a GPU and for the emulator. Nothing else needs the toolkit.

CUDA_HOME ?= $(shell scripts/cuda-home)
CUDA_HOME := $(CUDA_HOME)
NVCC := $(CUDA_HOME)/bin/nvcc
CUDA_INCLUDE := -isystem $(CUDA_HOME)/include
CUDA_TARGETS := -gencode arch=compute_80,code=sm_80 \
	-gencode 'arch=compute_90,code=[sm_90,compute_90]'
NVCC_FLAGS = -std=c++17 -O3 -I. $(CUDA_TARGETS) -Xptxas -v \
	-Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra

KERNEL_SOURCES := $(wildcard kernels/cuda/*.cu)
PLUGIN_SOURCES := $(wildcard pager/cuda/*.c)
EMULATOR_SOURCES := $(wildcard tests/emulator/*.cpp)
PLUGIN := $(BUILD)/lib/libkvpager-cuda.so
EMULATED := $(BUILD)/emulated
EMULATED_PLUGIN := $(EMULATED)/libkvpager-cuda.so
device_objects = $(patsubst %,$(BUILD)/nvcc/%.o,$(1))
emulated_objects = $(patsubst %,$(EMULATED)/obj/%.o,$(1))

has_sanitizer = $(if $(findstring $(1),$(SANITIZE)),1,0)
EMULATOR_LANGUAGE = -std=c++17 -I. $(CUDA_INCLUDE) -DKVP_EMU_ASAN=$(call has_sanitizer,address) \
	-DKVP_EMU_TSAN=$(call has_sanitizer,thread)
EMULATOR_WARNINGS := -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi
# Emulated code runs only where it is built. Like nvcc, the compiler may fuse products and sums.
EMULATOR_FLAGS = $(EMULATOR_LANGUAGE) $(EMULATOR_WARNINGS) -fPIC -fno-semantic-interposition \
	-pthread -fno-strict-aliasing -fno-math-errno -fcf-protection=none \
	$(if $(AVX2_SOURCES),$(if $(shell grep -sm1 avx2 /proc/cpuinfo),$(AVX2_FLAGS))) \
	$(SANITIZE) $(CFLAGS)
MODEL_FLAGS := -x c++ -include tests/emulator/model.h -fdata-sections
EMULATOR_LINK = -pthread $(SANITIZE) $(LDFLAGS) -Wl,-T,tests/emulator/shared.ld,--wrap=dlopen

.PHONY: cuda cuda-emulated need-cuda

cuda: $(PLUGIN)
cuda-emulated: $(EMULATED_PLUGIN)

need-cuda:
	@test -x $(NVCC) || { echo "kvpager: no CUDA toolkit: put nvcc on the PATH or set" \
		"CUDA_HOME, or run scripts/cuda-home --install" >&2; exit 1; }

$(call objects,$(PLUGIN_SOURCES)): FILE_FLAGS := $(CUDA_INCLUDE)
$(call objects,$(PLUGIN_SOURCES)): | need-cuda

# The log keeps what ptxas says of registers, for scripts/check-spills.
$(BUILD)/nvcc/%.o: % cuda.mk | need-cuda
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -c $< -o $@ 2>$(@:.o=.log); status=$$?; \
		grep -Ev '^ptxas info|bytes stack frame' $(@:.o=.log) >&2; exit $$status

$(PLUGIN): $(call device_objects,$(KERNEL_SOURCES)) $(call objects,$(PLUGIN_SOURCES)) \
		$(BUILD)/lib/libkvpager.a
	@echo '{ global: kvp_plugin; local: *; };' >$(BUILD)/nvcc/exports.map
	@$(CXX) -pthread $(SANITIZE) $(LDFLAGS) -shared $^ -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib \
		-Wl,-z,defs,--version-script=$(BUILD)/nvcc/exports.map -lcudart_static -ldl -lrt -o $@

$(EMULATED)/obj/%.o: % cuda.mk | need-cuda
	@mkdir -p $(@D)
	@echo "  CXX $<"
	@$(CXX) $(CPPFLAGS) $(EMULATOR_FLAGS) $(if $(filter %.cu,$<),$(MODEL_FLAGS)) $(FILE_FLAGS) \
		-MMD -MP -c $< -o $@

# See sanitizers.h. These also touch what ASan has poisoned, or check their own bounds.
$(call emulated_objects,$(patsubst %,tests/emulator/%.cpp,block cublas fiber heap shared sites \
	warp)): FILE_FLAGS := -O3 -fno-sanitize=all

$(EMULATED_PLUGIN): $(call emulated_objects,$(KERNEL_SOURCES) $(EMULATOR_SOURCES)) \
		$(call objects,$(PLUGIN_SOURCES)) $(BUILD)/lib/libkvpager.a
	@$(CXX) $(EMULATOR_LINK) -shared $^ \
		-Wl,-z,defs,-Bsymbolic,--version-script=tests/emulator/exports.map -ldl -o $@

# A program of one CUDA file, on the emulator.
$(EMULATED)/bin/%: $(call emulated_objects,%.cu $(KERNEL_SOURCES) $(EMULATOR_SOURCES)) \
		$(BUILD)/lib/libkvpager.a
	@mkdir -p $(@D)
	@$(CXX) $(EMULATOR_LINK) $^ -ldl -o $@

.PRECIOUS: $(EMULATED)/obj/%.o $(BUILD)/nvcc/%.o
-include $(shell find $(BUILD)/nvcc $(EMULATED) -name '*.d' 2>/dev/null)
-include $(patsubst %.o,%.d,$(call objects,$(PLUGIN_SOURCES)))
