/* sandbox.h - have the kernel refuse things to this test's process, as a container would. */
#ifndef KVP_TESTS_SUPPORT_SANDBOX_H
#define KVP_TESTS_SUPPORT_SANDBOX_H

#include <stdbool.h>
#include <stdint.h>

/* From now on, in every thread, system call @number fails with @error. */
void sandbox_refuse(int number, int error);

/* Likewise, but only where argument @index has one of @bits set. */
void sandbox_refuse_bits(int number, int index, uint32_t bits, int error);

/* Reopens the file behind @fd in place, as with O_RDONLY, so that real I/O on it fails. */
void sandbox_reopen(int fd, int access_mode);

/* Inverts one byte of the file behind @fd. */
void sandbox_flip_byte(int fd, uint64_t offset_bytes);

/* Whether this process may use io_uring at all. */
bool sandbox_allows_uring(void);

#endif
