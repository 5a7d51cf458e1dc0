# The tests against serving engines. Each engine has an environment of its own beside VENV.
#
# make test-serving  all of them
# make test-llama    llama.cpp and llama-cpp-python; test-sglang, test-lmcache likewise
# make test-vllm     vLLM on the CPU; bench-vllm: its time to first token, beside LMCache's
# make lint-llama    the C adapter, which needs llama.cpp's headers

ENGINE_VENVS ?= $(dir $(VENV))
# $(call engine_test,ENGINE[,VARIABLES]). Borrowed pytest plugins may not match what shadows them.
engine_test = PYTHONPATH=$(CURDIR)/engines/python:$(CURDIR)/tests/engines \
	KVPAGER_LIBRARY=$(abspath $(BUILD))/lib/libkvpager.so \
	KVP_TEST_DAEMON=$(abspath $(BUILD))/bin/kvpagerd DO_NOT_TRACK=1 $(2) \
	$(ENGINE_VENVS)$(1)/bin/python -m pytest --disable-plugin-autoload tests/serving/$(1) \
	$(PYTEST_FLAGS)

.PHONY: test-serving test-llama test-sglang test-lmcache lint-llama serving-base llama-env

test-serving: test-llama test-sglang test-lmcache

serving-base:
	@scripts/need-packages $(BUILD_PACKAGES)
	@$(SUBMAKE) lib $(BUILD)/bin/kvpagerd
	@scripts/python-env $(VENV)

# A llama.cpp that is installed in LLAMA/include and LLAMA/lib.
LLAMA ?= $(ENGINE_VENVS)llama
LLAMA_SOURCES := $(wildcard engines/llama/*.c)
LLAMA_HEADERS := $(wildcard engines/llama/*.h)
LLAMA_EXAMPLE := engines/llama/example/generate.c
LLAMA_FLAGS = -std=c11 -Ipager -isystem $(LLAMA)/include $(WARNINGS)
LLAMA_LINK = $(CC) $(LLAMA_FLAGS) -fPIC $(SANITIZE) $(CFLAGS) $(filter %.c,$^) $(LDFLAGS) \
	$(foreach dir,$(abspath $(BUILD)/lib $(LLAMA)/lib),-L$(dir) -Wl,-rpath,$(dir)) \
	-lkvpager -lllama -lggml -lggml-base -o $@

$(BUILD)/bin/llama-generate: $(LLAMA_EXAMPLE) $(LLAMA_SOURCES) $(LLAMA_HEADERS) \
		$(LLAMA)/include/llama.h $(BUILD)/lib/libkvpager.so
	@mkdir -p $(@D)
	@$(LLAMA_LINK)

# The tests call the adapter through ctypes.
$(BUILD)/lib/libkvpager-llama.so: $(LLAMA_SOURCES) $(LLAMA_HEADERS) $(LLAMA)/include/llama.h \
		$(BUILD)/lib/libkvpager.so
	@$(LLAMA_LINK) -shared

llama-env:
	@MAKEFLAGS= scripts/llama-env $(ENGINE_VENVS)llama $(VENV)

test-llama: serving-base
	@$(SUBMAKE) llama-env
	@$(SUBMAKE) $(BUILD)/bin/llama-generate $(BUILD)/lib/libkvpager-llama.so
	$(call engine_test,llama,KVP_TEST_BUILD=$(abspath $(BUILD)))

# The headers are enough, and need no build.
LLAMA_TREE = $(ENGINE_VENVS)llama-source/source/vendor/llama.cpp
lint-llama:
	@MAKEFLAGS= scripts/llama-source $(ENGINE_VENVS)llama-source $(VENV)
	@scripts/need-packages $(LINT_PACKAGES)
	@clang-format --dry-run --Werror $(LLAMA_SOURCES) $(LLAMA_HEADERS) $(LLAMA_EXAMPLE)
	@$(call tidy,$(LLAMA_SOURCES) $(LLAMA_EXAMPLE),-std=c11 -Ipager $(WARNINGS) \
		-isystem $(LLAMA_TREE)/include -isystem $(LLAMA_TREE)/ggml/include)

# SGLang compiles its hash with ninja, which must not inherit the settings of this make.
test-sglang: serving-base
	@scripts/sglang-env $(ENGINE_VENVS)sglang $(VENV)
	$(call engine_test,sglang,PATH=$(ENGINE_VENVS)sglang/bin:$$PATH CXX=g++ MAKEFLAGS= \
		TORCH_EXTENSIONS_DIR=$(ENGINE_VENVS)sglang/extensions)

test-lmcache: serving-base
	@scripts/lmcache-env $(ENGINE_VENVS)lmcache $(VENV)
	$(call engine_test,lmcache,LMCACHE_TRACK_USAGE=false)

.PHONY: test-vllm bench-vllm vllm-base
test-serving: test-vllm

vllm-base:
	@scripts/need-packages $(BUILD_PACKAGES)
	@$(SUBMAKE) lib $(BUILD)/bin/kvpagerd

test-vllm: vllm-base
	@scripts/vllm-env $(ENGINE_VENVS)vllm
	$(call engine_test,vllm)

bench-vllm: vllm-base
	@scripts/vllm-env $(ENGINE_VENVS)vllm lmcache==0.5.7.post1
	PYTHONPATH=$(CURDIR)/engines/python KVPAGER_LIBRARY=$(abspath $(BUILD))/lib/libkvpager.so \
		KVP_TEST_DAEMON=$(abspath $(BUILD))/bin/kvpagerd $(ENGINE_VENVS)vllm/bin/python \
		tests/serving/vllm/bench.py --disk $(BUILD)/swap $(BENCH_FLAGS)
