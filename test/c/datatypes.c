/* Buffers in segments, and buffers behind pack and unpack callbacks. */
#include "harness.h"

/* A generic datatype whose packed bytes are the buffer's, last first. */
typedef struct {
    unsigned char *buffer;
    size_t count;
} state_t;
static struct {
    int started, finished;
    /* Packing stops short at a multiple of this, as it does for a type with whole elements. */
    size_t grain;
    ucs_status_t unpacking;
    /* Runs at the start of each pack. */
    void (*meddle)(void);
} reversed;

static void *start_unpack(void *context, void *buffer, size_t count)
{
    CHECK(context == &reversed);
    state_t *state = malloc(sizeof *state);
    *state = (state_t){buffer, count};
    reversed.started++;
    return state;
}

static void *start_pack(void *context, const void *buffer, size_t count)
{
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((state_t *)state)->count;
}

static size_t pack(void *opaque, size_t offset, void *dest, size_t room)
{
    state_t *state = opaque;
    if (reversed.meddle) reversed.meddle();
    size_t left = state->count - offset, length = left <= room ? left : room - room % reversed.grain;
    for (size_t i = 0; i < length; i++) ((unsigned char *)dest)[i] = state->buffer[left - 1 - i];
    return length;
}

static ucs_status_t unpack(void *opaque, size_t offset, const void *src, size_t length)
{
    state_t *state = opaque;
    CHECK(offset + length <= state->count);
    for (size_t i = 0; i < length; i++)
        state->buffer[state->count - 1 - offset - i] = ((const unsigned char *)src)[i];
    return reversed.unpacking;
}

static void end(void *state)
{
    free(state);
    reversed.finished++;
}

static ucp_datatype_t make_reversed(size_t grain)
{
    ucp_datatype_t datatype;
    reversed = (typeof(reversed)){.grain = grain};
    OK(ucp_dt_create_generic(
        &(ucp_generic_dt_ops_t){start_pack, start_unpack, packed_size, pack, unpack, end}, &reversed,
        &datatype));
    return datatype;
}

static bool is_reverse(const char *one, const char *other, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (one[i] != other[size - 1 - i]) return false;
    return true;
}

TEST(generic_and_contiguous_buffers_match_and_each_state_is_finished_once)
{
    pair();
    ucp_datatype_t generic = make_reversed(12);
    int states = 0;
    EACH_SIZE(size)
        for (int form = 1; form < 4; form++) {
            char *out = pattern(size, form), *in = zeroes(size);
            void *receive =
                ucp_tag_recv_nb(b.worker, in, size, form & 1 ? generic : BYTES, 1, EXACT, on_recv);
            OK(finish(ucp_tag_send_nb(a.ep, out, size, form & 2 ? generic : BYTES, 1, on_send)));
            OK(finish(receive));
            CHECK(form == 3 ? has_pattern(in, size, form) : is_reverse(in, out, size));
            states += form == 3 ? 2 : 1;
            CHECK_EQ(reversed.started, states);
            CHECK_EQ(reversed.finished, states);
        }
    ucp_dt_destroy(generic);
}

RUCX_TEST(a_state_is_finished_once_however_its_operation_ends)
{
    pair();
    ucp_datatype_t generic = make_reversed(1);
    void *receive = ucp_tag_recv_nb(b.worker, zeroes(8), 8, generic, 1, EXACT, on_recv);
    ucp_request_cancel(b.worker, receive);
    CHECK_EQ(finish(receive), UCS_ERR_CANCELED);

    receive = ucp_tag_recv_nb(b.worker, zeroes(8), 8, generic, 1, EXACT, on_recv);
    OK(finish(ucp_tag_send_nbx(a.ep, zeroes(9), 9, 1, &PLAIN)));
    CHECK_EQ(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);

    reversed.unpacking = UCS_ERR_INVALID_PARAM;
    receive = ucp_tag_recv_nb(b.worker, zeroes(8), 8, generic, 1, EXACT, on_recv);
    OK(finish(ucp_tag_send_nbx(a.ep, zeroes(8), 8, 1, &PLAIN)));
    CHECK_EQ(finish(receive), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(reversed.finished, 3);

    ucp_request_free(ucp_tag_recv_nb(b.worker, zeroes(8), 8, generic, 1, EXACT, on_recv));
    ucp_dt_destroy(generic);
    close_side(&b);
    CHECK(reversed.started == 4 && reversed.finished == 4);
}

static void *ended;

static void free_and_post(void)
{
    reversed.meddle = NULL;
    ucp_request_free(ended);
    CHECK(UCS_PTR_IS_ERR(ucp_tag_send_nbx(a.ep, "x", 1, 2, &PLAIN)));
    CHECK(UCS_PTR_IS_ERR(ucp_tag_recv_nbx(a.worker, NULL, 0, 2, EXACT, &PLAIN)));
    CHECK_EQ(ucp_worker_progress(a.worker), 0);
}

RUCX_TEST(a_pack_callback_may_free_a_request_and_is_refused_the_rest_of_its_worker)
{
    pair();
    ucp_datatype_t generic = make_reversed(1);
    ucp_request_param_t param = with_datatype(generic);
    ended = ucp_tag_recv_nbx(a.worker, NULL, 0, 2, EXACT, &PLAIN);
    ucp_request_cancel(a.worker, ended);
    reversed.meddle = free_and_post;
    char *out = pattern(8, 1), in[8];
    void *send = ucp_tag_send_sync_nbx(a.ep, out, 8, 1, &param);
    void *other = ucp_tag_recv_nbx(a.worker, NULL, 0, 3, EXACT, &PLAIN);
    CHECK(other != send);
    OK(finish(ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, &PLAIN)));
    OK(finish(send));
    CHECK(!reversed.meddle && is_reverse(in, out, 8));
    CHECK_EQ(ucp_request_check_status(other), UCS_INPROGRESS);
    ucp_request_free(other);
    ucp_dt_destroy(generic);
}

static void free_only(void)
{
    reversed.meddle = NULL;
    ucp_request_free(ended);
}

RUCX_TEST(the_failure_of_a_get_that_a_pack_callback_has_freed_is_reported_by_the_flush)
{
    pair_by_messages();
    ping(&a, &b);
    ucp_datatype_t generic = make_reversed(1);
    ucp_request_param_t param = with_datatype(generic);
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    ended = ucp_get_nbx(a.ep, zeroes(8), 8, window.address, window.rkey, &PLAIN);
    CHECK(UCS_PTR_IS_PTR(ended));
    reversed.meddle = free_only;
    void *send = ucp_tag_send_nbx(a.ep, zeroes(8), 8, 1, &param);
    CHECK(!reversed.meddle);
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_ep_flush_nbx(a.ep, &PLAIN))));
    finish(send);
    ucp_rkey_destroy(window.rkey);
    ucp_dt_destroy(generic);
}

/* `size` bytes as four segments, one of them empty, cut at about 1/`first` and a half. */
static ucp_dt_iov_t *segments(char *bytes, size_t size, int first)
{
    size_t cut = size / first, half = size / 2;
    ucp_dt_iov_t iov[4] = {{bytes, cut}, {NULL, 0}, {bytes + cut, half - cut}, {bytes + half, size - half}};
    return memcpy(zeroes(sizeof iov), iov, sizeof iov);
}

TEST(segments_match_other_segments_and_whole_buffers)
{
    pair();
    ucp_request_param_t iov = with_datatype(ucp_dt_make_iov());
    EACH_SIZE(size)
        for (int form = 1; form < 4; form++) {
            char *out = pattern(size, form), *in = zeroes(size);
            void *receive = form & 1 ? ucp_tag_recv_nbx(b.worker, segments(in, size, 7), 4, 1, EXACT, &iov)
                                     : ucp_tag_recv_nbx(b.worker, in, size, 1, EXACT, &PLAIN);
            OK(finish(form & 2 ? ucp_tag_send_nbx(a.ep, segments(out, size, 3), 4, 1, &iov)
                               : ucp_tag_send_nbx(a.ep, out, size, 1, &PLAIN)));
            OK(finish(receive));
            CHECK(has_pattern(in, size, form));
        }
}

static size_t size_of(ucp_datatype_t datatype, const void *buffer, size_t count)
{
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                              UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT,
                                .buffer = buffer,
                                .count = count};
    OK(ucp_dt_query(datatype, &attr));
    return attr.packed_size;
}

TEST(a_datatype_tells_its_packed_size)
{
    char bytes[100] = "";
    ucp_datatype_t generic = make_reversed(1);
    CHECK_EQ(size_of(ucp_dt_make_contig(12), bytes, 5), 60);
    CHECK_EQ(size_of(ucp_dt_make_iov(), segments(bytes, 100, 3), 4), 100);
    CHECK_EQ(size_of(generic, bytes, 33), 33);
    CHECK_EQ(reversed.finished, 1);
    ucp_dt_destroy(generic);
}
