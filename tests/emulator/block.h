/*
 * block.h - the threads of the one block that is running.
 *
 * All of this is under the runtime's lock, which the host thread holds while it lends
 * itself to the fibers. Code on a fiber calls nothing that TSan intercepts.
 */
#ifndef KVP_TESTS_EMULATOR_BLOCK_H
#define KVP_TESTS_EMULATOR_BLOCK_H

#include "tests/emulator/control.h"
#include "tests/emulator/device.h"
#include "tests/emulator/fiber.h"

namespace emu
{

constexpr uint32_t MAX_THREADS = 1024;
constexpr size_t MAX_ARGUMENT_BYTES = 32764;
constexpr size_t MAX_SHARED_BYTES = 48 << 10; /* for a kernel that does not ask for more */
constexpr size_t STACK_BYTES = 256 << 10;
constexpr uint32_t MAX_COPIES = 256;

/* What one lane brings to a warp operation, and takes away. */
union operands {
	struct {
		uint64_t value, result;
		uint32_t from_lane;
	};
	struct {
		uint32_t a[4], b[2];
		float d[4];
	};
};

/* The last lane to arrive computes for all of @lanes. */
typedef void combine_fn(operands *warp, uint32_t lanes);

struct async_copy {
	void *to;
	const void *from;
	uint32_t group;
};

/* Memory that a kernel may use beside global memory. It is in one piece for the check's sake. */
struct chip {
	char stacks[MAX_THREADS][STACK_BYTES];
	alignas(128) char before_shared[4096];
	char shared[MAX_SHARED_BYTES + 4096];
	char arguments[MAX_ARGUMENT_BYTES];
	/* Not a static array, which the leak check would scan at every exit. */
	async_copy copies[MAX_THREADS][MAX_COPIES];
};

extern chip *on_chip;

void run_grid(const bound_kernel &kernel, dim3 grid, dim3 block, size_t shared_bytes);
void seed_order(uint64_t seed);

/* For the thread that is running. */
uint32_t thread_number();
operands &my_operands();
/* Waits for the lanes of @mask that have not exited. */
void meet(uint32_t mask, combine_fn *combine, place at);
void forget_copies();

/* Also records that the site has run. */
bool is_skipped(kvp_emu_site_kind kind, place at);
bool is_caller_skipped(const void *caller);
void skip_site(const kvp_emu_site *site);
uint32_t list_sites(kvp_emu_site *out, uint32_t max);

void spoil_shared(size_t dynamic_bytes, bool static_too);
void check_shared_margins();
void need_shared(const void *pointer, size_t len_bytes, place at);

} // namespace emu

#endif
