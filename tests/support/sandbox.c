/* sandbox.c - have the kernel refuse things to this test's process, as a container would. */
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/test.h"

void sandbox_refuse_bits(int number, int index, uint32_t bits, int error)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
			 offsetof(struct seccomp_data, args) + index * sizeof(uint64_t)),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, bits ? 1 : 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { ARRAY_SIZE(filter), filter };

	require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	require(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
			 &program));
}

void sandbox_refuse(int number, int error)
{
	sandbox_refuse_bits(number, 0, 0, error);
}

static int open_again(int fd, int flags)
{
	char path[64];
	int again;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	again = open(path, flags);
	require(again >= 0);
	return again;
}

void sandbox_reopen(int fd, int access_mode)
{
	int again = open_again(fd, access_mode | (fcntl(fd, F_GETFL) & O_DIRECT));

	require(dup2(again, fd) == fd);
	close(again);
}

void sandbox_flip_byte(int fd, uint64_t offset_bytes)
{
	int buffered = open_again(fd, O_RDWR);
	unsigned char byte;

	require(pread(buffered, &byte, 1, (off_t)offset_bytes) == 1);
	byte = ~byte;
	require(pwrite(buffered, &byte, 1, (off_t)offset_bytes) == 1);
	require(!fsync(buffered));
	close(buffered);
}

bool sandbox_allows_uring(void)
{
	struct io_uring ring;

	if (io_uring_queue_init(1, &ring, 0))
		return false;
	io_uring_queue_exit(&ring);
	return true;
}
