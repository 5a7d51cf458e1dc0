/* fiber.h - stacks that take turns on one host thread. A switch orders nothing for TSan. */
#ifndef KVP_TESTS_EMULATOR_FIBER_H
#define KVP_TESTS_EMULATOR_FIBER_H

#include <stddef.h>

#if !defined(__x86_64__) || defined(KVP_EMU_PORTABLE)
#define KVP_EMU_UCONTEXT
#include <ucontext.h>
#endif

namespace emu
{

struct fiber {
#ifdef KVP_EMU_UCONTEXT
	ucontext_t context;
#else
	void *context;
#endif
	void *tsan;
};

/* @entry starts at the first switch to the fiber, and never returns. Stacks must rise. */
void fiber_create(fiber &self, char *stack, size_t stack_bytes, void (*entry)());
/* From the host thread's own stack, until a fiber calls fiber_leave(). */
void fiber_enter(fiber &to);
void fiber_leave(fiber &from);
void fiber_switch(fiber &from, fiber &to);

} // namespace emu

#endif
