/* Log levels, printing flags and socket addresses.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef RUCX_UCS_CONFIG_TYPES_H
#define RUCX_UCS_CONFIG_TYPES_H

#include <sys/socket.h>
#include <ucs/sys/compiler_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How much is logged. */
typedef enum ucs_log_level {
    UCS_LOG_LEVEL_FATAL = 0,
    UCS_LOG_LEVEL_ERROR = 1,
    UCS_LOG_LEVEL_WARN = 2,
    UCS_LOG_LEVEL_DIAG = 3,
    UCS_LOG_LEVEL_INFO = 4,
    UCS_LOG_LEVEL_DEBUG = 5,
    UCS_LOG_LEVEL_TRACE = 6,
    UCS_LOG_LEVEL_TRACE_REQ = 7,
    UCS_LOG_LEVEL_TRACE_DATA = 8,
    UCS_LOG_LEVEL_TRACE_ASYNC = 9,
    UCS_LOG_LEVEL_TRACE_FUNC = 10,
    UCS_LOG_LEVEL_TRACE_POLL = 11,
    UCS_LOG_LEVEL_LAST = 12,
    UCS_LOG_LEVEL_PRINT = 13
} ucs_log_level_t;

/* What `ucp_config_print` writes. */
typedef enum ucs_config_print_flags {
    /* A `UCX_KEY=VALUE` line for each option. */
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    /* The title. */
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    /* Each option's help. */
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    /* No effect: no option is hidden. */
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    /* Options that have their default value as comments. */
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4
} ucs_config_print_flags_t;

/* A socket address that the caller owns. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

#ifdef __cplusplus
}
#endif

#endif
