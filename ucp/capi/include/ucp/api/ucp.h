/* The UCP API.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef RUCX_UCP_API_UCP_H
#define RUCX_UCP_API_UCP_H

#include <stdio.h>
#include <sys/types.h>
#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a context for the version of the API that the caller was compiled with. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

#ifdef __cplusplus
}
#endif

#endif
