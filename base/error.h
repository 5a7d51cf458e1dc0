/* error.h - the message that goes with a negative errno. */
#ifndef KVP_BASE_ERROR_H
#define KVP_BASE_ERROR_H

#define KVP_MESSAGE_BYTES 512

__attribute__((format(printf, 1, 2), cold)) void kvp_error_set(const char *format, ...);

/* Records the cause for this thread and yields @err. */
#define kvp_fail(err, ...) (kvp_error_set(__VA_ARGS__), (err))

const char *kvp_error_message(void);

/* Describes a negative errno, from any thread. */
const char *kvp_strerror(int err);

#endif
