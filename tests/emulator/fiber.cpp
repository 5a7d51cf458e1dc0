/* fiber.cpp - switch stacks. swapcontext() makes a system call, so x86-64 does without it. */
#include "tests/emulator/fiber.h"

#include <stdint.h>

#include "tests/emulator/sanitizers.h"

namespace emu
{

constexpr unsigned TSAN_NO_SYNC = 1;

/* ASan takes all the fibers' stacks for one, so it need not hear of switches among them. */
static struct {
	const void *base;
	size_t len_bytes;
} fiber_stacks, host_stack;

static fiber host;
static bool comes_from_host;
static void (*fiber_entry)();

static void arrive()
{
	if constexpr (HAS_ASAN) {
		if (comes_from_host)
			__sanitizer_finish_switch_fiber(nullptr, &host_stack.base,
							&host_stack.len_bytes);
		comes_from_host = false;
	}
}

static void start()
{
	arrive();
	fiber_entry();
}

#ifdef KVP_EMU_UCONTEXT

static void prepare(fiber &self, char *stack, size_t stack_bytes)
{
	getcontext(&self.context);
	self.context.uc_stack.ss_sp = stack;
	self.context.uc_stack.ss_size = stack_bytes;
	makecontext(&self.context, start, 0);
}

static void swap(fiber &from, fiber &to)
{
	swapcontext(&from.context, &to.context);
}

#else

constexpr int NR_SAVED_REGISTERS = 6;

extern "C" void kvp_emu_swap(void **from, void *to);
asm(".pushsection .text\n"
    ".type kvp_emu_swap, @function\n"
    "kvp_emu_swap:\n"
    "	push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "	mov %rsp, (%rdi)\n"
    "	mov %rsi, %rsp\n"
    "	pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "	ret\n"
    ".size kvp_emu_swap, . - kvp_emu_swap\n"
    ".popsection");

/* As if start() had been called from address 0, where backtraces end. The stack is zeroed. */
static void prepare(fiber &self, char *stack, size_t stack_bytes)
{
	uintptr_t *top = (uintptr_t *)(stack + stack_bytes);

	top[-2] = (uintptr_t)start;
	self.context = top - 2 - NR_SAVED_REGISTERS;
}

static void swap(fiber &from, fiber &to)
{
	kvp_emu_swap(&from.context, to.context);
}

#endif

void fiber_create(fiber &self, char *stack, size_t stack_bytes, void (*entry)())
{
	fiber_entry = entry;
	if (!fiber_stacks.base)
		fiber_stacks.base = stack;
	fiber_stacks.len_bytes = stack + stack_bytes - (const char *)fiber_stacks.base;
	if constexpr (HAS_TSAN)
		self.tsan = __tsan_create_fiber(0);
	prepare(self, stack, stack_bytes);
}

void fiber_switch(fiber &from, fiber &to)
{
	if constexpr (HAS_TSAN)
		__tsan_switch_to_fiber(to.tsan, TSAN_NO_SYNC);
	swap(from, to);
	arrive();
}

void fiber_enter(fiber &to)
{
	void *fake_stack = nullptr;

	if constexpr (HAS_TSAN)
		host.tsan = __tsan_get_current_fiber();
	if constexpr (HAS_ASAN)
		__sanitizer_start_switch_fiber(&fake_stack, fiber_stacks.base,
					       fiber_stacks.len_bytes);
	comes_from_host = true;
	fiber_switch(host, to);
	if constexpr (HAS_ASAN)
		__sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void fiber_leave(fiber &from)
{
	if constexpr (HAS_ASAN)
		__sanitizer_start_switch_fiber(nullptr, host_stack.base, host_stack.len_bytes);
	fiber_switch(from, host);
}

} // namespace emu
