/*
 * watch.h - tell ThreadSanitizer of a pass over a whole block.
 *
 * Watching every load of the arithmetic on pages would double the suites' time under it, so the
 * Makefile leaves those files out. A block's first byte stands for all of it instead: pages and
 * running softmaxes pass between threads whole.
 */
#ifndef KVP_BASE_WATCH_H
#define KVP_BASE_WATCH_H

#if defined(__SANITIZE_THREAD__) || defined(KVP_UNWATCHED_FILE)
void kvp_watch_read(const void *block) __asm__("__tsan_read1");
void kvp_watch_write(void *block) __asm__("__tsan_write1");
#else
#define kvp_watch_read(block) ((void)(block))
#define kvp_watch_write(block) ((void)(block))
#endif

#endif
