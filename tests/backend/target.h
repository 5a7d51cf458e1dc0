/* target.h - the backend under test, and memory that it can reach. */
#ifndef KVP_TESTS_BACKEND_TARGET_H
#define KVP_TESTS_BACKEND_TARGET_H

#include "kernels/kernel.h"
#include "pager/plugin.h"
#include "tests/support/test.h"

/* NaN in every type, so a stray read shows as well as a stray write. */
#define POISON 0xff

struct tolerance {
	/* Of float's own rounding: in an output or a log-sum-exp, and relative in a mass. */
	double output;
	double mass;
	/* Added to the first, and in place of the second, for tables that a policy has edited. */
	double edited;
	/* As check.c describes: u, and the rows from which a unit may multiply in 16 bits. */
	double rounding;
	uint32_t narrow_rows;
	/* Relative: of a move's reported energy, and of its error over the CPU's. */
	double energy;
	double coding;
};

struct target {
	struct kvp_backend *backend;
	const struct kvp_backend_ops *ops;
	const struct kvp_guest_ops *guest_ops; /* NULL in host memory */
	struct kvp_guest *guest;
	const struct kvp_kernel *kernel; /* on the CPU, for building pages and as a peer */
	const struct tolerance *tolerance;
	bool is_cuda;
	double effort;
	char case_text[512]; /* what is being tried, for failures */
};

extern struct target target;

#define expect_msg(condition, format, ...) \
	require_msg(condition, format " [%s]", __VA_ARGS__, target.case_text)
#define expect(condition) expect_msg(condition, "%s", #condition)

__attribute__((format(printf, 2, 3))) void describe_layout(const struct kvp_layout *layout,
							   const char *format, ...);

void target_open_scalar(void);
void target_open_avx2(void);
void target_open_deferred(void);
void target_open_cuda(void);
void target_close(void);

/* How many random shapes to try where a CPU backend tries @count. */
int effort(int count);

/* Work on rows that are @on_device goes on the guest's stream. */
struct kvp_order target_order(bool on_device);
void target_wait(const struct kvp_order *order);
/* Takes NULL too. */
void target_forget(void *copy);

enum place {
	IN_HOST,
	IN_DMA,
	IN_FRAMES,
	IN_GUEST, /* only if there is one */
};

/* The test's bytes, and their place for the backend. In host memory the two are one. */
struct buffer {
	void *host;
	void *at;
	size_t len_bytes;
	enum place place;
};

/* Borrows @host and sends it. With NULL, this and the next four do nothing. */
struct buffer buffer_of(enum place place, void *host, size_t len_bytes);
void buffer_send(const struct buffer *buffer);
void buffer_fetch(const struct buffer *buffer);
void buffer_release(struct buffer *buffer);
/* Frees the test's bytes too. */
void buffer_free(struct buffer *buffer);

/* Full of POISON, and not a byte longer than asked for. */
struct buffer buffer_make(enum place place, size_t len_bytes);

/* Where a caller's arrays are. */
static inline enum place caller_place(bool on_device)
{
	return on_device ? IN_GUEST : IN_HOST;
}

static inline bool random_on_device(uint64_t *state)
{
	return kvp_random_below(state, 3) && target.guest;
}

#endif
