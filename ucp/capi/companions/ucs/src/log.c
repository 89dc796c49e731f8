/* The body of ucs_log_dispatch, in C because stable Rust cannot define a variadic function. */
#include <stdarg.h>
#include <stdio.h>

__attribute__((visibility("hidden"), format(printf, 6, 7))) void
rucx_log_dispatch(const char *file, unsigned line, const char *function, int level, void *component,
                  const char *format, ...)
{
    static const char *const levels[] = {"FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG"};
    char message[1024];
    va_list arguments;

    (void)function;
    (void)component;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%u %s %s\n", file, line, level >= 0 && level < 6 ? levels[level] : "TRACE", message);
}
