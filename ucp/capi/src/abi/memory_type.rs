//! Where memory lives.

c_enums! {
    /// Kinds of memory. Those of the host and of CUDA are supported.
    #[repr(u32)]
    enum ucs_memory_type_t {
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
        UCS_MEMORY_TYPE_UNKNOWN = UCS_MEMORY_TYPE_LAST,
    }
}
