/* Log levels, values of options, printing flags and socket addresses.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_CONFIG_TYPES_H
#define UCS_CONFIG_TYPES_H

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

/* How UCX runs its background work. rucx always uses a thread. */
typedef enum ucs_async_mode {
    UCS_ASYNC_MODE_SIGNAL = 0,
    UCS_ASYNC_MODE_THREAD = 1,
    UCS_ASYNC_MODE_THREAD_SPINLOCK = 1,
    UCS_ASYNC_MODE_THREAD_MUTEX = 2,
    UCS_ASYNC_MODE_POLL = 3,
    UCS_ASYNC_MODE_LAST = 4
} ucs_async_mode_t;

/* The value of an option that may be left to the library. */
typedef enum ucs_ternary_auto_value {
    UCS_NO = 0,
    UCS_YES = 1,
    UCS_TRY = 2,
    UCS_AUTO = 3,
    UCS_TERNARY_LAST = 4
} ucs_ternary_auto_value_t;

/* Whether an option's list stands for everything, for what it names, or for all else. */
typedef enum ucs_config_allow_list_mode {
    UCS_CONFIG_ALLOW_LIST_ALLOW_ALL = 0,
    UCS_CONFIG_ALLOW_LIST_ALLOW = 1,
    UCS_CONFIG_ALLOW_LIST_NEGATE = 2
} ucs_config_allow_list_mode_t;

/* A source of log messages. */
typedef struct ucs_log_component_config {
    /* The most detailed level that it wants logged. */
    ucs_log_level_t log_level;
    char name[16];
    /* A glob of the source files that may log. */
    const char *file_filter;
} ucs_log_component_config_t;

/* A socket address that the caller owns. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

/* The values of options that are lists, for the headers of an installed UCX. */
#define UCS_CONFIG_ARRAY_FIELD(type, name) struct { type *name; unsigned count, truncated; }
#define UCS_CONFIG_STRING_ARRAY_FIELD(name) UCS_CONFIG_ARRAY_FIELD(char *, name)
typedef UCS_CONFIG_STRING_ARRAY_FIELD(names) ucs_config_names_array_t;
typedef struct {
    ucs_config_names_array_t array;
    ucs_config_allow_list_mode_t mode;
} ucs_config_allow_list_t;

#ifdef __cplusplus
}
#endif

#endif
