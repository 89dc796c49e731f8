// A C++ client that is linked to the libraries. It prints a status in the words of the library that it got.
#include <cstdio>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>

static_assert(UCP_API_VERSION >= UCP_VERSION(1, 13), "an API that clients test for");

int main()
{
    ucp_params_t params = {};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM;
    ucp_worker_params_t worker_params = {};
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker_params.thread_mode = UCS_THREAD_MODE_MULTI;

    ucp_context_h context;
    ucp_worker_h worker;
    if (ucp_init(&params, nullptr, &context) != UCS_OK) return 1;
    if (ucp_worker_create(context, &worker_params, &worker) != UCS_OK) return 1;
    ucs_status_t flushed = UCS_PTR_STATUS(ucp_worker_flush_nb(worker, 0, [](void *, ucs_status_t) {}));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    std::puts(ucs_status_string(UCS_ERR_REJECTED));
    return flushed != UCS_OK || ucm_test_events(UCM_EVENT_VM_UNMAPPED) != UCS_OK;
}
