/* How the library behaves in someone else's process. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>

#include "harness.h"

RUCX_TEST(no_signal_is_handled_and_no_descriptor_is_inherited)
{
    enum { MOST = 512 };
    struct sigaction before[32] = {0}, after;
    bool was_open[MOST];
    int opened = 0;
    for (int fd = 0; fd < MOST; fd++) was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    for (int signal = 1; signal < 32; signal++) sigaction(signal, NULL, before + signal);

    pair();
    ping(&a, &b);
    window_t window = expose(4096, true);
    for (int fd = 0; fd < MOST; fd++) {
        int flags = was_open[fd] ? -1 : fcntl(fd, F_GETFD);
        opened += flags >= 0;
        CHECK(flags < 0 || flags & FD_CLOEXEC);
    }
    CHECK(opened > 0);
    for (int signal = 1; signal < 32; signal++)
        CHECK(sigaction(signal, NULL, &after) || after.sa_handler == before[signal].sa_handler);
    withdraw(window);
}

RUCX_TEST(sending_to_a_peer_that_has_gone_raises_no_sigpipe)
{
    signal(SIGPIPE, SIG_DFL);
    pair();
    ping(&a, &b);
    close_side(&b);
    char *out = zeroes(3000);
    UNTIL(finish(ucp_tag_send_nbx(a.ep, out, 3000, 1, &PLAIN)) != UCS_OK);
}
