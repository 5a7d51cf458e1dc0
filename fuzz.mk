# make fuzz       each libFuzzer target for FUZZ_SECONDS, from the corpus that earlier runs left
# make test-fuzz  each for a fixed number of seeded runs, from its seeds
# FUZZ_TARGETS picks some. tests/fuzz/run says where a failing input is left.

FUZZ_CC ?= clang
FUZZ_SECONDS ?= 60
FUZZ_BUILD ?= $(BUILD)/fuzz
FUZZ_PACKAGES := $(BUILD_PACKAGES) clang libclang-rt-dev

FUZZ_SOURCES := $(wildcard tests/fuzz/*/*.c)
FUZZ_HEADERS := $(wildcard tests/fuzz/*/*.h)
# Only these guide the search. The pager behind them would drown their coverage in its own.
PARSER_SOURCES := $(wildcard blockstore/inspect/*.c cli/*.c tools/trace/*.c daemon/native/*.c \
		daemon/settings*.c daemon/resp/parse*.c) \
	$(patsubst %,blockstore/store/%.c,format open recover read entries) \
	$(patsubst %,daemon/%.c,address control http ini secret) \
	$(patsubst %,daemon/remote/%.c,format line nodes record slots url) \
	$(patsubst %,daemon/resp/%.c,dispatch get greet inspect record report set verbs buffer \
		session session_input session_output) \
	$(patsubst %,pager/client/%.c,connection control exchange link wire) \
	pager/latent/projection_file.c pager/latent/safetensors.c pager/policy/parse.c pager/size.c
FUZZ_LINKED := $(sort $(FUZZ_SOURCES) $(PARSER_SOURCES) $(LIB_SOURCES) \
	$(filter-out daemon/main.c,$(DAEMON_SOURCES)))
# Compiled here, with sanitizers; the rest is the ordinary build's. Clang would take minutes
# over a file of kernels.
FUZZ_CHECKED = $(filter-out kernels/% $(AVX2_SOURCES),$(FUZZ_LINKED))
FUZZ_OPTIMIZE := -O1
FUZZ_SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
fuzz_objects = $(patsubst %.c,$(FUZZ_BUILD)/obj/%.o,$(1))
# See tests/fuzz/harness/fence.c.
FUZZ_WRAPPED := getaddrinfo getpwnam getgrnam kvp_password_file_read kvp_address_dial clock_gettime

.PHONY: fuzz test-fuzz

$(FUZZ_BUILD)/obj/%.o: %.c fuzz.mk
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(FUZZ_CC) $(CPPFLAGS) $(LANGUAGE) $(WARNINGS) -gline-tables-only -pthread $(FUZZ_OPTIMIZE) \
		$(FUZZ_SANITIZE) $(FILE_FLAGS) -MMD -MP -c $< -o $@

$(call fuzz_objects,$(PARSER_SOURCES)): FILE_FLAGS := -fsanitize=fuzzer-no-link

$(FUZZ_BUILD)/kvpager-fuzz: $(call fuzz_objects,$(FUZZ_CHECKED)) \
		$(call objects,$(filter-out $(FUZZ_CHECKED),$(FUZZ_LINKED)))
	@$(FUZZ_CC) $(FUZZ_SANITIZE) -fsanitize=fuzzer $(LDFLAGS) $^ \
		$(FUZZ_WRAPPED:%=-Wl,--wrap=%) $(DAEMON_LIBS) $(LIBS) -o $@

fuzz:
	@scripts/need-packages $(FUZZ_PACKAGES)
	@$(SUBMAKE) $(FUZZ_BUILD)/kvpager-fuzz
	@tests/fuzz/run $(FUZZ_BUILD) $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# Compiling takes longer than so short a search, so it does not optimize and checks only parsers.
test-fuzz:
	@scripts/need-packages $(FUZZ_PACKAGES)
	@$(SUBMAKE) $(FUZZ_BUILD)-quick/kvpager-fuzz FUZZ_BUILD=$(FUZZ_BUILD)-quick FUZZ_OPTIMIZE=-O0 \
		FUZZ_CHECKED='$(FUZZ_SOURCES) $(PARSER_SOURCES)'
	@tests/fuzz/run $(FUZZ_BUILD)-quick seeded $(FUZZ_TARGETS)

-include $(patsubst %.o,%.d,$(call fuzz_objects,$(FUZZ_LINKED)))
