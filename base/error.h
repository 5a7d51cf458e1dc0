/* error.h - the message that goes with a negative errno. */
#ifndef KVP_BASE_ERROR_H
#define KVP_BASE_ERROR_H

#define KVP_MESSAGE_BYTES 512

__attribute__((format(printf, 1, 2), cold)) void kvp_error_set(const char *format, ...);

/* Records the cause for this thread and yields @err. */
#define kvp_fail(err, ...) (kvp_error_set(__VA_ARGS__), (err))

const char *kvp_error_message(void);

/* For work that goes on after a failure, and must report the first. It starts with err 0. */
struct kvp_first_error {
	int err;
	char message[KVP_MESSAGE_BYTES];
};

/* Keeps @err, with this thread's message, if it is the first that is not 0. */
void kvp_first_error_note(struct kvp_first_error *first, int err);

/* Returns the kept error, or 0, and makes its message this thread's again. */
int kvp_first_error_raise(const struct kvp_first_error *first);

/* Describes a negative errno, from any thread. */
const char *kvp_strerror(int err);

#endif
