/* interrupt.h - let SIGINT and SIGTERM end a run in good order. */
#ifndef KVP_TOOLS_LOAD_INTERRUPT_H
#define KVP_TOOLS_LOAD_INTERRUPT_H

/* Counts the first two signals. A third kills the process. */
void kvp_interrupts_catch(void);

int kvp_interrupts_seen(void);

#endif
