/* The cache of memory types, which is always off.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_MEMTYPE_CACHE_H_
#define UCS_MEMTYPE_CACHE_H_

#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An allocation, and where it lives. */
typedef struct ucs_memory_info {
    ucs_memory_type_t type;
    ucs_sys_device_t sys_dev;
    void *base_address;
    size_t alloc_length;
    uint8_t mem_flags;
} ucs_memory_info_t;

/* Answers `UCS_ERR_UNSUPPORTED`, as UCX does with `UCX_MEMTYPE_CACHE=n`. */
ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *mem_info);

/* Does nothing, since the cache is off. */
void ucs_memtype_cache_update(
        const void *address,
        size_t size,
        ucs_memory_type_t mem_type,
        ucs_sys_device_t sys_dev,
        uint8_t mem_flags);

/* Does nothing, since the cache is off. */
void ucs_memtype_cache_remove(const void *address, size_t size);

/* Programs for older releases of UCX pass no `mem_flags`. */
#define ucs_memtype_cache_update(...) RUCX_MEMTYPE_CACHE_UPDATE(__VA_ARGS__, 0, 0)
#define RUCX_MEMTYPE_CACHE_UPDATE(address, size, mem_type, sys_dev, mem_flags, ...) \
    (ucs_memtype_cache_update)(address, size, mem_type, sys_dev, mem_flags)

#ifdef __cplusplus
}
#endif

#endif
