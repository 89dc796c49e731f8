/* Uses the libraries as Mercury does. It takes over the log, lists the network's transports, makes a call through a
 * listener, and ends with forced closes that it neither waits for nor frees. It prints the list and the log. */
#include <assert.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

#define OK(call) assert((call) == UCS_OK)

static ucp_worker_h workers[2];
static ucp_ep_h accepted;
static int answered;

static ucs_log_func_rc_t on_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    assert(*file && line && *function);
    printf("%s %s ", component->name, ucs_log_level_names[level]);
    vprintf(format, arguments);
    puts("");
    return UCS_LOG_FUNC_RC_STOP;
}

static void list_domain(uct_component_h component, const char *name)
{
    uct_md_config_t *config;
    uct_md_h md;
    uct_tl_resource_desc_t *resources;
    unsigned count;
    OK(uct_md_config_read(component, NULL, NULL, &config));
    OK(uct_md_open(component, name, config, &md));
    uct_config_release(config);
    OK(uct_md_query_tl_resources(md, &resources, &count));
    for (unsigned i = 0; i < count; i++)
        if (resources[i].dev_type == UCT_DEVICE_TYPE_NET)
            printf("%s/%s\n", resources[i].tl_name, resources[i].dev_name);
    uct_release_tl_resource_list(resources);
    uct_md_close(md);
}

static void list_transports(void)
{
    uct_component_h *components;
    unsigned count;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT |
                                     UCT_COMPONENT_ATTR_FIELD_FLAGS};
        OK(uct_component_query(components[i], &attr));
        uct_md_resource_desc_t domains[attr.md_resource_count + 1];
        attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        attr.md_resources = domains;
        OK(uct_component_query(components[i], &attr));
        for (unsigned j = 0; j < attr.md_resource_count; j++) list_domain(components[i], domains[j].md_name);
    }
    uct_release_component_list(components);
}

static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
}

static ucp_ep_h endpoint(ucp_worker_h worker, ucp_ep_params_t params)
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_failure;
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void on_connection(ucp_conn_request_h request, void *arg)
{
    accepted = endpoint(workers[0], (ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
}

static void send_text(ucp_ep_h ep, const char *text)
{
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_FLAGS, UCP_AM_SEND_FLAG_REPLY};
    ucs_status_ptr_t request = ucp_am_send_nbx(ep, 0, NULL, 0, text, strlen(text) + 1, &param);
    assert(!UCS_PTR_IS_ERR(request));
    if (request) ucp_request_free(request);
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *param)
{
    if (param->reply_ep == accepted && !strcmp(data, "call")) send_text(accepted, "answer");
    answered = !strcmp(data, "answer");
    return UCS_OK;
}

int main(void)
{
    ucs_log_push_handler(on_log);
    list_transports();

    ucp_context_h context;
    OK(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_AM | UCP_FEATURE_WAKEUP}, NULL, &context));
    for (int i = 0; i < 2; i++) {
        ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI};
        ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
                                          .cb = on_message};
        OK(ucp_worker_create(context, &params, &workers[i]));
        OK(ucp_worker_set_am_recv_handler(workers[i], &handler));
    }

    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    ucs_sock_addr_t where = {(struct sockaddr *)&address, sizeof address};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    where, .conn_handler.cb = on_connection};
    ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    OK(ucp_listener_create(workers[0], &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&address, &attr.sockaddr, sizeof address);

    ucp_ep_h client = endpoint(workers[1], (ucp_ep_params_t){UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                                             .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                                             .sockaddr = where});
    send_text(client, "call");
    for (int turn = 0; !answered; turn ^= 1) ucp_worker_progress(workers[turn]);
    ucs_warn("answered in mode %s", ucs_thread_mode_names[UCS_THREAD_MODE_MULTI]);

    assert(!UCS_PTR_IS_ERR(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));
    assert(!UCS_PTR_IS_ERR(ucp_ep_close_nb(accepted, UCP_EP_CLOSE_MODE_FORCE)));
    ucp_listener_destroy(listener);
    for (int i = 0; i < 2; i++) ucp_worker_destroy(workers[i]);
    ucp_cleanup(context);

    /* A failure, for the library to log. */
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    assert(ucp_config_modify(config, "RNDV_THRESH", "plenty") == UCS_ERR_INVALID_PARAM);
    ucp_config_release(config);
    ucs_log_pop_handler();
    return 0;
}
