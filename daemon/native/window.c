/* window.c - make, size and divide the memory that a session shares with its client. */
#include "daemon/native/window.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

#define TRIM_NS 1000000000
#define IDLE_BYTES KVP_WINDOW_UNIT_BYTES

/* Pages are allocated before they are touched, where a lack of them would be a signal. */
static int map_file(struct kvp_shared_window *window)
{
	void *base;

	if (window->fd < 0 || ftruncate(window->fd, KVP_WINDOW_FILE_BYTES) ||
	    fcntl(window->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) ||
	    fallocate(window->fd, 0, 0, sizeof(*window->board)))
		return -errno;
	base = mmap(NULL, KVP_WINDOW_FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, window->fd, 0);
	if (base == MAP_FAILED)
		return -errno;
	madvise(base, KVP_WINDOW_FILE_BYTES, MADV_DONTDUMP);
	/* A huge page would reach far beyond what is charged. */
	madvise(base, KVP_WINDOW_FILE_BYTES, MADV_NOHUGEPAGE);
	window->board = base;
	window->data = (char *)base + KVP_WIRE_WINDOW_OFFSET;
	return 0;
}

int kvp_window_open(struct kvp_shared_window *window, struct kvp_tenant *tenant)
{
	int err;

	window->tenant = tenant;
	window->fd = memfd_create("kvpager-window", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	err = map_file(window);
	if (!err)
		return 0;
	if (window->fd >= 0)
		close(window->fd);
	return kvp_fail(-ENOMEM, "the daemon cannot make shared memory: %s", kvp_strerror(err));
}

static void free_pages(struct kvp_shared_window *window, uint64_t offset)
{
	fallocate(window->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
		  (off_t)(KVP_WIRE_WINDOW_OFFSET + offset), (off_t)(KVP_MAX_VALUE_BYTES - offset));
}

void kvp_window_close(struct kvp_shared_window *window)
{
	if (!window->board)
		return;
	atomic_store(&window->board->daemon.is_revoked, htole64(1));
	kvp_window_shrink(window, 0);
	munmap(window->board, KVP_WINDOW_FILE_BYTES);
	close(window->fd);
	window->board = NULL;
}

bool kvp_window_grow(struct kvp_shared_window *window, uint64_t size_bytes)
{
	uint64_t len_bytes = size_bytes - window->size_bytes;

	if (fallocate(window->fd, 0, (off_t)(KVP_WIRE_WINDOW_OFFSET + window->size_bytes),
		      (off_t)len_bytes)) {
		kvp_tenant_uncharge(window->tenant, len_bytes);
		return false;
	}
#ifdef MADV_POPULATE_WRITE
	madvise(window->data + window->size_bytes, len_bytes, MADV_POPULATE_WRITE);
#endif
	window->size_bytes = size_bytes;
	return true;
}

void kvp_window_shrink(struct kvp_shared_window *window, uint64_t size_bytes)
{
	if (size_bytes >= window->size_bytes)
		return;
	free_pages(window, size_bytes);
	kvp_tenant_uncharge(window->tenant, window->size_bytes - size_bytes);
	window->size_bytes = size_bytes;
}

uint64_t kvp_window_trim(struct kvp_shared_window *window, uint64_t now_ns)
{
	if (now_ns >= window->trimmed_ns + TRIM_NS && kvp_window_catch_up(window)) {
		kvp_window_shrink(window, kvp_max(window->wanted_bytes, IDLE_BYTES));
		window->wanted_bytes = 0;
		window->trimmed_ns = now_ns;
	}
	if (window->size_bytes <= IDLE_BYTES)
		return UINT64_MAX;
	return kvp_max(window->trimmed_ns + TRIM_NS, now_ns + TRIM_NS / 10);
}

bool kvp_window_catch_up(struct kvp_shared_window *window)
{
	uint64_t nr_taken = kvp_wire_load(&window->board->client.notes);

	if (nr_taken > window->nr_taken && nr_taken <= window->nr_posted)
		window->nr_taken = nr_taken;
	return window->nr_taken == window->nr_posted;
}

static bool cut(uint64_t start, uint64_t end, uint64_t need_bytes, struct kvp_stretch *out)
{
	start = kvp_window_align(start, need_bytes);
	if (start + need_bytes > end)
		return false;
	*out = (struct kvp_stretch){ (uint32_t)start, (uint32_t)(end - start) };
	return true;
}

bool kvp_window_find(const struct kvp_shared_window *window, uint64_t oldest, uint64_t need_bytes,
		     uint64_t span_bytes, struct kvp_stretch *out)
{
	uint64_t tail;

	span_bytes = kvp_min(span_bytes, window->size_bytes);
	while (oldest < window->nr_posted && !window->stretches[oldest % KVP_WIRE_NOTES].len_bytes)
		oldest++;
	if (oldest == window->nr_posted)
		return cut(0, span_bytes, need_bytes, out);
	tail = window->stretches[oldest % KVP_WIRE_NOTES].offset;
	if (window->head <= tail)
		return cut(window->head, kvp_min(tail, span_bytes), need_bytes, out);
	return cut(window->head, span_bytes, need_bytes, out) ||
	       cut(0, kvp_min(tail, span_bytes), need_bytes, out);
}

void kvp_window_post(struct kvp_shared_window *window, struct kvp_wire_note note, bool has_stretch)
{
	uint32_t slot = window->nr_posted % KVP_WIRE_NOTES;

	window->stretches[slot] = (struct kvp_stretch){ 0 };
	if (has_stretch) {
		window->stretches[slot] =
			(struct kvp_stretch){ (uint32_t)note.offset, (uint32_t)note.len_bytes };
		window->head = (uint32_t)(note.offset + note.len_bytes);
	}
	kvp_wire_swap_note(&note);
	window->board->notes[slot] = note;
	kvp_wire_store(&window->board->daemon.notes, ++window->nr_posted);
}
