# The suites link a copy of the library in which these calls go through tests/support/inject.c.
# The tests' own calls, and the library that is installed, stay as they are.
INJECTED_CALLS := malloc calloc realloc reallocarray aligned_alloc strdup strndup realpath \
	free mmap mremap munmap pthread_create pthread_join open eventfd io_uring_queue_init \
	pread pwrite preadv pwritev io_uring_submit io_uring_submit_and_wait \
	fallocate ftruncate fsync fdatasync nanosleep
OBJCOPY ?= objcopy

$(BUILD)/lib/libkvpager-faults.a: $(BUILD)/lib/libkvpager.a faults.mk
	@$(OBJCOPY) $(foreach name,$(INJECTED_CALLS),--redefine-sym $(name)=injected_$(name)) $< $@
