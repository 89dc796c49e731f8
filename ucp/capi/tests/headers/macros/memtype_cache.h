/* Programs for older releases of UCX pass no `mem_flags`. */
#define ucs_memtype_cache_update(...) RUCX_MEMTYPE_CACHE_UPDATE(__VA_ARGS__, 0, 0)
#define RUCX_MEMTYPE_CACHE_UPDATE(address, size, mem_type, sys_dev, mem_flags, ...) \
    (ucs_memtype_cache_update)(address, size, mem_type, sys_dev, mem_flags)
