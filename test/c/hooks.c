/* A client's memory hooks, where the kernel lets the cache watch nothing. It needs verbs, and a process of its own. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucm/api/ucm.h>

#include "harness.h"

/* More than an interface pins for its own buffers. */
#define SIZE ((size_t)8 << 20)

/* As container runtimes do. */
static void refuse_userfaultfd(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}), 0);
}

static size_t pinned_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    size_t kib;
    do CHECK(fgets(line, sizeof line, status));
    while (sscanf(line, "VmPin: %zu", &kib) != 1);
    fclose(status);
    return kib << 10;
}

/* New pages, in place of those at `address` unless that is null. */
static char *map_pages(char *address)
{
    char *pages = mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0),
                       -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static void transfer(char *out, char *in, int seed)
{
    void *receive = ucp_tag_recv_nbx(b.worker, in, SIZE, 1, EXACT, &PLAIN);
    OK(finish(ucp_tag_send_nbx(a.ep, memcpy(out, pattern(SIZE, seed), SIZE), SIZE, 1, &PLAIN)));
    OK(finish(receive));
    CHECK(has_pattern(in, SIZE, seed));
}

RUCX_TEST(registrations_are_kept_only_while_a_client_promises_to_report_its_unmappings)
{
    refuse_userfaultfd();
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    pair();
    ping(&a, &b);
    char *out = map_pages(NULL), *in = map_pages(NULL);
    size_t before = pinned_bytes();
    transfer(out, in, 1);
    settle();
    CHECK(pinned_bytes() >= before + 2 * SIZE);

    ucm_vm_munmap(out, SIZE);
    transfer(map_pages(out), in, 2);

    ucm_unset_external_event(UCM_EVENT_VM_UNMAPPED);
    transfer(map_pages(out), in, 3);
}
