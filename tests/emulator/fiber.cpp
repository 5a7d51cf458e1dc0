/* fiber.cpp - switch stacks. swapcontext() makes a system call, so x86-64 does without it. */
#include "tests/emulator/fiber.h"

#include <stdint.h>

#include "tests/emulator/sanitizers.h"

namespace emu
{

constexpr unsigned TSAN_NO_SYNC = 1;

static fiber host;
static bool host_stack_unknown;
static void (*fiber_entry)();

static void arrive(void *fake_stack)
{
	if constexpr (HAS_ASAN) {
		__sanitizer_finish_switch_fiber(fake_stack,
						host_stack_unknown ? &host.stack : nullptr,
						host_stack_unknown ? &host.stack_bytes : nullptr);
		host_stack_unknown = false;
	}
}

static void start()
{
	arrive(nullptr);
	fiber_entry();
}

#ifdef KVP_EMU_UCONTEXT

static void prepare(fiber &self, char *stack)
{
	getcontext(&self.context);
	self.context.uc_stack.ss_sp = stack;
	self.context.uc_stack.ss_size = self.stack_bytes;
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
static void prepare(fiber &self, char *stack)
{
	uintptr_t *top = (uintptr_t *)(stack + self.stack_bytes);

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
	self.stack = stack;
	self.stack_bytes = stack_bytes;
	if constexpr (HAS_TSAN)
		self.tsan = __tsan_create_fiber(0);
	prepare(self, stack);
}

void fiber_switch(fiber &from, fiber &to)
{
	void *fake_stack = nullptr;

	if constexpr (HAS_ASAN)
		__sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
	if constexpr (HAS_TSAN)
		__tsan_switch_to_fiber(to.tsan, TSAN_NO_SYNC);
	swap(from, to);
	arrive(fake_stack);
}

void fiber_enter(fiber &to)
{
	host_stack_unknown = true;
	if constexpr (HAS_TSAN)
		host.tsan = __tsan_get_current_fiber();
	fiber_switch(host, to);
}

void fiber_leave(fiber &from)
{
	fiber_switch(from, host);
}

} // namespace emu
