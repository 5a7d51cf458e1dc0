/* exit.h - the exit statuses of both programs. */
#ifndef KVP_CLI_EXIT_H
#define KVP_CLI_EXIT_H

enum kvp_exit_status {
	KVP_EXIT_OK = 0,
	KVP_EXIT_FAILURE = 1,
	KVP_EXIT_USAGE = 2,
};

#endif
