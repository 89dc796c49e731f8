/* The older calls of the UCP API.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef RUCX_UCP_API_UCP_COMPAT_H
#define RUCX_UCP_API_UCP_COMPAT_H

#include <ucp/api/ucp_def.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}
#endif

#endif
