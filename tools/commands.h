/* commands.h - the subcommands of kvpager. */
#ifndef KVP_TOOLS_COMMANDS_H
#define KVP_TOOLS_COMMANDS_H

#include "cli/exit.h"

/* Each takes its own name in argv[0] and returns an enum kvp_exit_status. */
int kvp_load_main(int argc, char **argv);
int kvp_replay_main(int argc, char **argv);
int kvp_bench_main(int argc, char **argv);
int kvp_stat_main(int argc, char **argv);
int kvp_set_main(int argc, char **argv);
int kvp_fsck_main(int argc, char **argv);
int kvp_purge_main(int argc, char **argv);

#endif
