/* What the C tests share: their registry, checks, and two connected workers in one process. */
#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

/* A claim that holds for UCX too, and one that only rucx makes. */
#define TEST(name) REGISTER(name, true)
#define RUCX_TEST(name) REGISTER(name, false)
#define REGISTER(name, portable) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) \
    { \
        add_test(__FILE__, #name, name, portable); \
    } \
    static void name(void)
void add_test(const char *file, const char *name, void (*body)(void), bool portable);

#define CHECK(claim) ((claim) ? (void)0 : fail(__FILE__, __LINE__, "%s", #claim))
#define CHECK_EQ(found, expected) \
    check_eq(__FILE__, __LINE__, #found, (long long)(found), (long long)(expected))
#define OK(call) CHECK_EQ(call, UCS_OK)
__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line, const char *format,
                                                          ...);
void check_eq(const char *file, int line, const char *what, long long found, long long expected);

/* Turns every open worker until `condition` holds. */
#define UNTIL(condition) \
    for (double deadline_ = now() + 60; !(condition); turn()) \
        if (now() > deadline_) fail(__FILE__, __LINE__, "timed out waiting for %s", #condition)
double now(void);
void turn(void);
/* Lets what is on its way arrive, before a check that something has not happened. */
void settle(void);

#define EXACT (~(ucp_tag_t)0)
#define BYTES ucp_dt_make_contig(1)
#define LARGE ((size_t)3 << 19)
#define ALL_FEATURES \
    (UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_STREAM | \
     UCP_FEATURE_AM)
/* Runs a statement with `size` at lengths that take each protocol. */
#define EACH_SIZE(size) for (size_t i_ = 0, size; i_ < 5 && (size = SIZES[i_], true); i_++)
extern const size_t SIZES[5];
extern const ucp_request_param_t PLAIN;

/* A context, its worker and, once connected, an endpoint. What is left open is closed after the test. */
typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    /* How often the endpoint's error handler ran, and with what. */
    int failures;
    ucs_status_t failure;
} side_t;
extern side_t a, b;

/* Null parameters stand for all features and a single thread. */
void open_side(side_t *side, const ucp_params_t *params, const ucp_worker_params_t *worker_params);
void connect_to(side_t *side, ucp_worker_h peer);
/* Opens `a` and `b`, and connects each to the other. */
void pair_with(const ucp_params_t *params, const ucp_worker_params_t *worker_params);
void pair(void);
/* The same, but accesses to the heap travel as messages, which move only within calls. */
void pair_by_messages(void);
void close_side(side_t *side);
/* Parameters that count an endpoint's failures in `side`. */
ucp_ep_params_t watched_by(side_t *side);

/* Waits for what a call returned, frees it, and gives its status. */
ucs_status_t finish(ucs_status_ptr_t result);
/* Sends one word from `from` to `to`, and checks it. */
void ping(side_t *from, side_t *to);
/* Waits until a message with `tag` has arrived at `side`. */
void await_message(side_t *side, ucp_tag_t tag);

/* Memory that is freed after the test: zeroes, or bytes that depend on their place and on `seed`. */
void *zeroes(size_t size);
void *pattern(size_t size, int seed);
bool has_pattern(const void *bytes, size_t size, int seed);

/* What the callbacks below have seen. */
typedef struct {
    int calls;
    void *request;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
} seen_t;
/* For the older callbacks, which have no argument of their own. Cleared before each test. */
extern seen_t seen;
void on_send(void *request, ucs_status_t status);
void on_recv(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
/* Parameters whose callback writes to `into`. */
ucp_request_param_t send_into(seen_t *into);
ucp_request_param_t recv_into(seen_t *into);
ucp_request_param_t length_into(seen_t *into);
ucp_request_param_t with_flags(uint32_t flags);
ucp_request_param_t with_datatype(ucp_datatype_t datatype);

/* Memory that `b` has mapped, and `a`'s key to it. */
typedef struct {
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    unsigned char *bytes;
    uint64_t address;
} window_t;
window_t expose_with(const ucp_mem_map_params_t *params);
/* Zeroed memory, from the heap or from the library. */
window_t expose(size_t size, bool allocated);
void withdraw(window_t window);

/* What `call` writes to `stream`, as a string that is freed after the test. */
#define PRINTED(call) \
    ({ \
        FILE *stream = begin_text(); \
        call; \
        end_text(stream); \
    })
FILE *begin_text(void);
char *end_text(FILE *stream);

#endif
