/* The variadic halves of log.rs, in C because stable Rust can neither define such a function nor make a va_list. */
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define HIDDEN __attribute__((visibility("hidden")))

typedef unsigned (*handler_t)(const char *file, unsigned line, const char *function, unsigned level,
                              const void *component, const char *format, va_list arguments);

bool rucx_log_offer(const char *file, unsigned line, const char *function, unsigned level,
                    const void *component, const char *message);

static void dispatch(const char *file, unsigned line, const char *function, unsigned level,
                     const void *component, const char *format, va_list arguments)
{
    static const char *const levels[] = {"FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG"};
    char message[1024];

    vsnprintf(message, sizeof message, format, arguments);
    if (rucx_log_offer(file, line, function, level, component, message)) return;
    fprintf(stderr, "%s:%u %s %s\n", file, line, level < 6 ? levels[level] : "TRACE", message);
}

HIDDEN void c_log_dispatch(const char *file, unsigned line, const char *function, unsigned level,
                           const void *component, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    dispatch(file, line, function, level, component, format, arguments);
    va_end(arguments);
}

HIDDEN void c_fatal_error(const char *file, unsigned line, const char *function, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    dispatch(file, line, function, 0, NULL, format, arguments);
    va_end(arguments);
    abort();
}

HIDDEN unsigned c_call_handler(handler_t handler, const char *file, unsigned line, const char *function,
                               unsigned level, const void *component, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    unsigned answer = handler(file, line, function, level, component, format, arguments);
    va_end(arguments);
    return answer;
}
