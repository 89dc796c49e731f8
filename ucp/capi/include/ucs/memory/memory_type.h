/* Kinds of memory.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_MEMORY_TYPE_H_
#define UCS_MEMORY_TYPE_H_

#include <stdint.h>
#include <ucs/sys/compiler_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Kinds of memory. Those of the host and of CUDA are supported. */
typedef enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST = 0,
    UCS_MEMORY_TYPE_CUDA = 1,
    UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
    UCS_MEMORY_TYPE_ROCM = 3,
    UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
    UCS_MEMORY_TYPE_RDMA = 5,
    UCS_MEMORY_TYPE_ZE_HOST = 6,
    UCS_MEMORY_TYPE_ZE_DEVICE = 7,
    UCS_MEMORY_TYPE_ZE_MANAGED = 8,
    UCS_MEMORY_TYPE_GAUDI = 9,
    UCS_MEMORY_TYPE_LAST = 10,
    UCS_MEMORY_TYPE_UNKNOWN = UCS_MEMORY_TYPE_LAST
} ucs_memory_type_t;

/* A device's number. rucx numbers none, and always gives `UCS_SYS_DEVICE_ID_UNKNOWN`. */
typedef uint8_t ucs_sys_device_t;

/* Each kind's name. */
extern const char *ucs_memory_type_names[];

#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX

#ifdef __cplusplus
}
#endif

#endif
