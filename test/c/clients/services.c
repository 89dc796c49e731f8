/* Prints what libucs answers to the calls that io_demo, JUCX, Mercury and libfabric make. It is built against UCX's
 * headers, as those are, and must print the same on both libraries. */
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucs/debug/log_def.h>
#include <ucs/debug/memtrack.h>
#include <ucs/memory/memtype_cache.h>
#include <ucs/sys/sock.h>
#include <ucs/sys/string.h>
#include <ucs/type/thread_mode.h>

/* JUCX takes these from headers that UCX does not install. */
void *ucs_malloc(size_t size, const char *name);
void ucs_free(void *block);
void ucs_debug_disable_signals(void);

static void print_names(const char **names, int count)
{
    for (int i = 0; i < count; i++) printf("%s ", names[i] ? names[i] : "-");
    puts("");
}

static void sizes(void)
{
    const char *texts[] = {"inf", "AUTO", "0",  "010", " 5",   "7b", "3k",  "3KB",  "2m",   "5G",
                           "1tb", "-1",   "1p", "1.5k", "0x10", "k",  "1 k", "1kib", "1bb", ""};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        size_t size = 7;
        int status = ucs_str_to_memunits(texts[i], &size);
        printf("'%s' %d %zu\n", texts[i], status, size);
    }
}

static void addresses(void)
{
    struct sockaddr_in four = {AF_INET, htons(1337), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {AF_INET6, htons(80), 0, IN6ADDR_LOOPBACK_INIT, 3};
    struct sockaddr_storage other = {AF_UNIX};
    void *all[] = {NULL, &four, &six, &other};
    char text[64];
    for (int i = 0; i < 4; i++) puts(ucs_sockaddr_str(all[i], text, sizeof text));
    puts(ucs_sockaddr_str(all[2], text, 8));
}

#define HANDLER(title, answer) \
    static ucs_log_func_rc_t title(const char *file, unsigned line, const char *function, ucs_log_level_t level, \
                                   const ucs_log_component_config_t *component, const char *format, \
                                   va_list arguments) \
    { \
        if (strcmp(file, __FILE__)) return UCS_LOG_FUNC_RC_STOP; \
        printf(#title " %u %s %s %s ", line, function, ucs_log_level_names[level], component->name); \
        vprintf(format, arguments); \
        puts(""); \
        return answer; \
    }
HANDLER(stopper, UCS_LOG_FUNC_RC_STOP)
HANDLER(passer, UCS_LOG_FUNC_RC_CONTINUE)

static void logging(void)
{
    ucs_log_push_handler(stopper);
    ucs_log_push_handler(passer);
    ucs_info("%d%% of %s", 50, "both");
    ucs_debug("above the level");
    ucs_log_pop_handler();
    printf("%d\n", ucs_global_opts_set_value("LOG_LEVEL", "debug"));
    ucs_debug("within the level");
    printf("%d\n", ucs_global_opts_set_value("LOG_LEVEL", "loud"));
    printf("%d\n", ucs_global_opts_set_value("HANDLE_ERRORS", "none"));
    printf("%d\n", ucs_global_opts_set_value("TLS", "tcp"));
    printf("%d\n", ucs_global_opts_set_value("LOG_LEVEL", "warn"));
    ucs_log_pop_handler();
}

static void memory(void)
{
    ucs_memory_info_t info;
    char *block = strcpy(ucs_malloc(8, "text"), "a block");
    ucs_memtrack_allocated(&info, sizeof info, "info");
    ucs_memtrack_releasing(&info);
    ucs_memtype_cache_update(block, 8, UCS_MEMORY_TYPE_UNKNOWN, UCS_SYS_DEVICE_ID_UNKNOWN, 0);
    printf("%s %d\n", block, ucs_memtype_cache_lookup(block, 8, &info));
    ucs_free(block);
}

int main(void)
{
    ucs_debug_disable_signals();
    print_names(ucs_thread_mode_names, UCS_THREAD_MODE_LAST);
    print_names(ucs_memory_type_names, UCS_MEMORY_TYPE_UNKNOWN + 1);
    print_names(ucs_log_level_names, UCS_LOG_LEVEL_PRINT + 1);
    sizes();
    addresses();
    logging();
    memory();
    return 0;
}
