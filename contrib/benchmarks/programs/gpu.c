/* Usage: gpu [--copies] MILLISECONDS SIZE...
 *
 * Times one message of a stream between two processes, from host to host and from GPU to GPU, and half a round trip between
 * GPUs. Both use the first GPU. --copies first times plain cuMemcpyAsync: within the GPU, and to and from pinned memory. */
#include "window.h"
#include <cuda.h>

enum { WINDOW = 4 };

static struct pair pair;
static struct peer peer;
static char *outgoing, *incoming;
static size_t size;
static CUstream queue;

static void require_cuda(CUresult result)
{
    const char *name = "an unknown error of CUDA's";
    if (result != CUDA_SUCCESS) {
        cuGetErrorName(result, &name);
        require(false, name);
    }
}

static void copy(void *to, const void *from)
{
    require_cuda(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, queue));
}

static char *on_gpu(size_t len)
{
    CUdeviceptr address;
    require_cuda(cuMemAlloc(&address, len));
    return (char *)address;
}

static long alone(long count)
{
    return count;
}

static long agree(long count)
{
    return share_count(&peer, pair.leads, count);
}

static void copies(long count)
{
    while (count-- > 0) {
        for (size_t i = 0; i < WINDOW; i++)
            copy(incoming + i * size, outgoing);
        require_cuda(cuStreamSynchronize(queue));
    }
}

static void stream(long count)
{
    while (count-- > 0)
        send_window(&peer, pair.leads, outgoing, incoming, size, WINDOW);
}

static void ping_pong(long count)
{
    for (long turn = 0; turn < 2 * count; turn++)
        finish(&peer, turn % 2 != pair.leads ? post_send(&peer, outgoing, size, DATA)
                                             : post_receive(&peer, incoming, size, DATA));
}

/* Times `run` from one buffer to another, on a payload that is new, and checks what has arrived. */
static void time_one(const char *pattern, void (*run)(long), char *from, char *to, double millis)
{
    static uint64_t seed;
    char *bytes = allocate(size);
    bool is_alone = run == copies;
    outgoing = from, incoming = to;
    fill(bytes, size, ++seed);
    copy(from, bytes);
    require_cuda(cuStreamSynchronize(queue));
    if (is_alone && !pair.leads) {
        free(bytes);
        return;
    }
    double ns = measure(pair.leads, millis, is_alone ? alone : agree, run);
    if (run != stream || !pair.leads) {
        memset(bytes, 0, size);
        copy(bytes, to);
        require_cuda(cuStreamSynchronize(queue));
        verify(bytes, size, seed);
    }
    free(bytes);
    /* No figure is given before the other process has checked its bytes. */
    if (!is_alone)
        acknowledge(&peer, pair.leads);
    if (pair.leads)
        report(pattern, size, ns / (run == ping_pong ? 2 : WINDOW), 0);
}

int main(int argc, char **argv)
{
    bool times_copies = argc > 1 && strcmp(argv[1], "--copies") == 0;
    require(argc > 2 + times_copies, "usage: gpu [--copies] MILLISECONDS SIZE...");
    double millis = atof(argv[1 + times_copies]);
    char **sizes = argv + 2 + times_copies;
    size_t most = largest(sizes);
    CUcontext context;
    pair = fork_pair();
    require_cuda(cuInit(0));
    require_cuda(cuDevicePrimaryCtxRetain(&context, 0));
    require_cuda(cuCtxSetCurrent(context));
    require_cuda(cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING));
    char *host[] = {allocate(most), allocate(WINDOW * most)}, *gpu[] = {on_gpu(most), on_gpu(WINDOW * most)};
    require_cuda(cuMemHostRegister(host[0], most, 0));
    require_cuda(cuMemHostRegister(host[1], WINDOW * most, 0));
    peer = meet(pair);
    if (pair.leads)
        report_library();
    for (; *sizes; sizes++) {
        size = atol(*sizes);
        if (times_copies) {
            time_one("copy-within", copies, gpu[0], gpu[1], millis);
            time_one("copy-out", copies, gpu[0], host[1], millis);
            time_one("copy-in", copies, host[0], gpu[1], millis);
        }
        time_one("host-stream", stream, host[0], host[1], millis);
        time_one("gpu-stream", stream, gpu[0], gpu[1], millis);
        time_one("gpu-ping-pong", ping_pong, gpu[0], gpu[1], millis);
    }
    part(pair, &peer);
}
