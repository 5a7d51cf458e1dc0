/* log.h - the daemon's log, on stderr. */
#ifndef KVP_DAEMON_LOG_H
#define KVP_DAEMON_LOG_H

/* Each writes one line, whatever the arguments hold. Any thread may call them. */
__attribute__((format(printf, 1, 2))) void kvp_log(const char *format, ...);

/* For what a client can cause at will: a few lines a second, and then a count of the rest. */
__attribute__((format(printf, 1, 2))) void kvp_log_sparingly(const char *format, ...);

#endif
