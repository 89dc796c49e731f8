/* Each level's name. */
extern const char *ucs_log_level_names[];

/* Gives a message to the handlers, and writes it to standard error unless one stops it. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *comp_conf, const char *format, ...) UCS_F_PRINTF(6, 7);

/* The component whose level `UCX_LOG_LEVEL` sets. It is the first field of the global options. */
extern ucs_log_component_config_t rucx_log_component __asm__("ucs_global_opts");

/* Whether a level is wanted, and logging a `printf` format with its arguments if it is. */
#define ucs_log_component_is_enabled(level, component) ((level) <= (component)->log_level)
#define ucs_log_is_enabled(level) ucs_log_component_is_enabled(level, &rucx_log_component)
#define ucs_log_component(level, component, ...) \
    (ucs_log_component_is_enabled(level, component) \
         ? ucs_log_dispatch(__FILE__, __LINE__, __func__, (ucs_log_level_t)(level), (component), __VA_ARGS__) \
         : (void)0)
#define ucs_log(level, ...) ucs_log_component(level, &rucx_log_component, __VA_ARGS__)
#define ucs_error(...) ucs_log(UCS_LOG_LEVEL_ERROR, __VA_ARGS__)
#define ucs_warn(...) ucs_log(UCS_LOG_LEVEL_WARN, __VA_ARGS__)
#define ucs_diag(...) ucs_log(UCS_LOG_LEVEL_DIAG, __VA_ARGS__)
#define ucs_info(...) ucs_log(UCS_LOG_LEVEL_INFO, __VA_ARGS__)
#define ucs_debug(...) ucs_log(UCS_LOG_LEVEL_DEBUG, __VA_ARGS__)
#define ucs_trace(...) ucs_log(UCS_LOG_LEVEL_TRACE, __VA_ARGS__)
#define ucs_trace_req(...) ucs_log(UCS_LOG_LEVEL_TRACE_REQ, __VA_ARGS__)
#define ucs_trace_data(...) ucs_log(UCS_LOG_LEVEL_TRACE_DATA, __VA_ARGS__)
#define ucs_trace_async(...) ucs_log(UCS_LOG_LEVEL_TRACE_ASYNC, __VA_ARGS__)
#define ucs_trace_func(...) ucs_log(UCS_LOG_LEVEL_TRACE_FUNC, __VA_ARGS__)
#define ucs_trace_poll(...) ucs_log(UCS_LOG_LEVEL_TRACE_POLL, __VA_ARGS__)
