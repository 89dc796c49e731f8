/* opener NAME PATH: opens one library as a plug-in host does, with no other loaded, and uses it. */
#include <assert.h>
#include <dlfcn.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>

static void *library;

static void *find(const char *name)
{
    void *symbol = dlsym(library, name);
    assert(symbol);
    return symbol;
}
#define DECLARED(name) ((typeof(name) *)find(#name))

static void succeed(int number)
{
    _exit(0);
}

int main(int argc, char **argv)
{
    assert(argc == 3);
    library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);
    if (!library) return fputs(dlerror(), stderr), 1;

    if (!strcmp(argv[1], "ucp")) {
        ucs_status_t (*create)(const void *, void **) = find("ucp_device_local_mem_list_create");
        assert(create(NULL, NULL) == UCS_ERR_UNSUPPORTED);
        assert(!strcmp(DECLARED(ucs_status_string)(UCS_OK), "Success"));
        find("ucs_log_dispatch");
    } else if (!strcmp(argv[1], "ucs")) {
        void (*log)(const char *, unsigned, const char *, ucs_log_level_t, void *, const char *, ...) =
            find("ucs_log_dispatch");
        log("client.c", 7, "main", UCS_LOG_LEVEL_WARN, NULL, "%d %.1f %s", 1, 2.5, "three");
        assert(!strcmp(DECLARED(ucs_status_string)(UCS_ERR_LAST), "Unknown status"));
        void (*fatal)(const char *, unsigned, const char *, const char *, ...) = find("ucs_fatal_error_format");
        signal(SIGABRT, succeed);
        fatal("client.c", 8, "main", "%d", 4);
        return 1;
    } else if (!strcmp(argv[1], "ucm")) {
        assert(DECLARED(ucm_test_external_events)(UCM_EVENT_VM_UNMAPPED) == UCS_OK);
        DECLARED(ucm_vm_munmap)(NULL, 4096);
    } else {
        ucs_status_t (*query)(void **, unsigned *) = find("uct_query_components");
        void *components;
        unsigned count = 0;
        assert(query(&components, &count) == UCS_OK && count == 1);
        ((void (*)(void *))find("uct_release_component_list"))(components);
    }
    return dlclose(library);
}
