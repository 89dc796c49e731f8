/* Field masks, flags, versions, configuration, and the text that clients parse. */
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

/* The first `size` bytes of `from`, placed so that touching the next byte faults. */
static void *cut_short(const void *from, size_t size)
{
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect(pages + page, page, PROT_NONE));
    return memcpy(pages + page - size, from, size);
}
#define BEFORE(field, type, ...) ((type *)cut_short(&(type){__VA_ARGS__}, offsetof(type, field)))

TEST(only_the_fields_that_a_mask_names_are_touched)
{
    pair_with(
        BEFORE(request_size, ucp_params_t, UCP_PARAM_FIELD_FEATURES, ALL_FEATURES),
        BEFORE(cpu_mask, ucp_worker_params_t, UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_SINGLE));
    OK(ucp_context_query(a.context, BEFORE(thread_mode, ucp_context_attr_t, UCP_ATTR_FIELD_REQUEST_SIZE)));
    ucp_worker_attr_t *attr = BEFORE(max_am_header, ucp_worker_attr_t, UCP_WORKER_ATTR_FIELD_ADDRESS);
    OK(ucp_worker_query(b.worker, attr));
    OK(ucp_ep_create(a.worker,
                     BEFORE(err_mode, ucp_ep_params_t, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, attr->address),
                     &a.ep));
    ucp_worker_release_address(b.worker, attr->address);

    char in[8];
    ucp_request_param_t *bare = BEFORE(request, ucp_request_param_t, 0);
    void *receive = ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, bare);
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, bare)));
    OK(finish(receive));
    CHECK(has_pattern(in, 8, 1));
    withdraw(expose_with(BEFORE(flags, ucp_mem_map_params_t,
                                UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, in, 8)));
}

TEST(unknown_flag_bits_are_ignored)
{
    pair_with(NULL, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_FLAGS,
                                           .flags = 0xaedbcea4dccac801});
    ucp_request_param_t param = {.op_attr_mask = 0xf0008000 | UCP_OP_ATTR_FIELD_FLAGS, .flags = 0xdccac800};
    void *receive = ucp_tag_recv_nbx(b.worker, zeroes(8), 8, 1, EXACT, &param);
    OK(finish(ucp_tag_send_nbx(a.ep, zeroes(8), 8, 1, &param)));
    OK(finish(receive));
    OK(finish(ucp_ep_close_nbx(a.ep, &param)));
}

TEST(the_version_is_1_22_and_other_clients_are_served)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    CHECK(major == 1 && minor == 22 && !strncmp(ucp_get_version_string(), "1.22.", 5));
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    OK(ucp_init_version(1, 99, &params, NULL, &a.context));
    OK(ucp_init_version(1, 13, &params, NULL, &b.context));
}

TEST(the_statuses_that_clients_match_on_have_the_usual_words)
{
    CHECK(!strcmp(ucs_status_string(UCS_ERR_UNREACHABLE), "Destination is unreachable"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_ENDPOINT_TIMEOUT), "Endpoint timeout"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_NO_DEVICE), "No such device"));
}

static char *listing(const ucp_config_t *config)
{
    return PRINTED(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG));
}

TEST(a_prefixed_variable_wins_and_a_later_change_wins_over_it)
{
    ucp_config_t *plain, *prefixed;
    setenv("UCX_ZCOPY_THRESH", "1111", 1);
    setenv("MPI_UCX_ZCOPY_THRESH", "2222", 1);
    OK(ucp_config_read(NULL, NULL, &plain));
    OK(ucp_config_read("MPI", NULL, &prefixed));
    unsetenv("UCX_ZCOPY_THRESH");
    unsetenv("MPI_UCX_ZCOPY_THRESH");
    CHECK(strstr(listing(plain), "UCX_ZCOPY_THRESH=1111\n"));
    CHECK(strstr(listing(prefixed), "UCX_ZCOPY_THRESH=2222\n"));
    OK(ucp_config_modify(prefixed, "ZCOPY_THRESH", "3333"));
    CHECK(strstr(listing(prefixed), "UCX_ZCOPY_THRESH=3333\n"));
    CHECK_EQ(ucp_config_modify(prefixed, "RNDV_THRESH", "plenty"), UCS_ERR_INVALID_PARAM);
    ucp_config_release(plain);
    ucp_config_release(prefixed);
}

TEST(tuning_keys_of_ucx_are_never_fatal)
{
    static const char *const settings[][2] = {{"RNDV_THRESH", "auto"},
                                              {"MAX_RMA_RAILS", "2"},
                                              {"TCP_KEEPIDLE", "20s"},
                                              {"IB_PCI_RELAXED_ORDERING", "try"},
                                              {"ADDRESS_VERSION", "v2"}};
    ucp_config_t *config;
    setenv("UCX_MAX_RNDV_RAILS", "1", 1);
    OK(ucp_config_read(NULL, NULL, &config));
    unsetenv("UCX_MAX_RNDV_RAILS");
    for (size_t i = 0; i < 5; i++) OK(ucp_config_modify(config, settings[i][0], settings[i][1]));
    OK(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG}, config, &a.context));
    ucp_config_release(config);
}

TEST(changing_an_option_that_neither_library_has_is_refused)
{
    static const char *const unknown[] = {"NO_SUCH", "TCP_NO_SUCH", "UCX_TLS", "tls", "KEEPIDLE"};
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    for (size_t i = 0; i < 5; i++) CHECK_EQ(ucp_config_modify(config, unknown[i], "1"), UCS_ERR_INVALID_PARAM);
    OK(ucp_config_modify(config, "MAX_RNDV_LANES", "3"));
    CHECK(strstr(listing(config), "UCX_MAX_RNDV_RAILS=3\n"));
    ucp_config_release(config);
}

RUCX_TEST(a_file_gives_settings_that_the_environment_overrides)
{
    char path[] = "/tmp/rucx-config-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    fputs("# a comment\n\nUCX_RNDV_THRESH = 4444\nUCX_NET_DEVICES=nothing0\n", file);
    fclose(file);
    ucp_config_t *config;
    OK(ucp_config_read(NULL, path, &config));
    unlink(path);
    CHECK(strstr(listing(config), "UCX_RNDV_THRESH=4444\n") && !strstr(listing(config), "nothing0"));
    ucp_config_release(config);
    OK(ucp_config_read(NULL, path, &config));
    ucp_config_release(config);
}

TEST(the_segment_size_is_checked_and_read_back)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    CHECK(strstr(listing(config), "UCX_SEG_SIZE=3M\n"));
    CHECK_EQ(ucp_config_modify(config, "SEG_SIZE", "roomy"), UCS_ERR_INVALID_PARAM);
    ucp_config_release(config);
}

TEST(each_printed_line_of_a_configuration_is_a_variable)
{
    ucp_config_t *config;
    int lines = 0;
    OK(ucp_config_read(NULL, NULL, &config));
    char *text = listing(config), key[100], equals;
    CHECK(strstr(text, "UCX_TLS="));
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"), lines++)
        CHECK(sscanf(line, "UCX_%99[A-Z0-9_]%c", key, &equals) == 2 && equals == '=');
    CHECK(lines > 3);
    CHECK(
        strstr(PRINTED(ucp_config_print(config, stream, "A title", UCS_CONFIG_PRINT_HEADER)), "# A title\n"));
    ucp_config_release(config);
}

TEST(a_context_lists_its_resources_as_open_mpi_scans_them)
{
    open_side(&a, NULL, NULL);
    char *text = PRINTED(ucp_context_print_info(a.context, stream)), transport[64], device[64], name[70];
    int resources = 0;
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/ \n\r]/%63[^/ \n\r]", transport,
                   device) != 2)
            continue;
        snprintf(name, sizeof name, " %s ", transport);
        CHECK(strstr(" self shm posix sysv cma tcp rc_verbs ud_verbs ", name));
        resources++;
    }
    CHECK(resources > 0);
}

TEST(contexts_live_side_by_side_and_report_multi_threading)
{
    ucp_lib_attr_t lib = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    OK(ucp_lib_query(&lib));
    CHECK_EQ(lib.max_thread_level, UCS_THREAD_MODE_MULTI);
    pair();
    for (ucs_thread_mode_t mode = UCS_THREAD_MODE_SINGLE; mode < UCS_THREAD_MODE_LAST; mode++) {
        side_t third;
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
        open_side(&third, NULL, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, mode});
        OK(ucp_worker_query(third.worker, &attr));
        CHECK_EQ(attr.thread_mode, mode);
        close_side(&third);
        ping(&a, &b);
    }
}

RUCX_TEST(bad_parameters_are_refused)
{
    ucp_worker_h worker;
    ucp_ep_h ep;
    pair();
    CHECK_EQ(
        ucp_worker_create(a.context, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, 9}, &worker),
        UCS_ERR_INVALID_PARAM);
    CHECK_EQ(ucp_ep_create(a.worker, &(ucp_ep_params_t){0}, &ep), UCS_ERR_INVALID_PARAM);

    ucp_request_param_t strided = with_datatype(UCP_DATATYPE_STRIDED),
                        words = with_datatype(ucp_dt_make_contig(8));
    ucp_request_param_t gpu = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                               .memory_type = UCS_MEMORY_TYPE_CUDA};
    CHECK_EQ(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &strided)), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(finish(ucp_tag_send_nbx(a.ep, "x", SIZE_MAX / 4, 1, &words)), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &gpu)), UCS_ERR_UNSUPPORTED);
    ping(&a, &b);
}
