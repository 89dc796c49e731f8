//! Mapping memory and packing its keys.

use super::*;

c_enums! {
    /// Which fields of `ucp_mem_map_params_t` count.
    #[repr(u64)]
    enum ucp_mem_map_params_field {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
        UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
        UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
    }

    /// How memory is mapped.
    #[repr(u32)]
    enum ucp_mem_map_flags {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        /// The library allocates it, so that local peers reach it directly.
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        /// With `ALLOCATE`: at exactly `address`.
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
        UCP_MEM_MAP_LOCK = 1 << 4,
    }

    /// Who may do what to mapped memory. With an atomics feature, remote write allows atomics.
    #[repr(u32)]
    enum ucp_mem_map_prot {
        UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
        UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }

    /// Which fields of `ucp_mem_attr_t` count.
    #[repr(u64)]
    enum ucp_mem_attr_field {
        UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
    }

    /// Which fields of `ucp_mem_advise_params_t` count.
    #[repr(u64)]
    enum ucp_mem_advise_params_field {
        UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
        UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
    }

    /// How memory will be used.
    #[repr(u32)]
    enum ucp_mem_advice_t {
        UCP_MADV_NORMAL = 0,
        UCP_MADV_WILLNEED = 1,
    }

    /// Which fields of `ucp_memh_pack_params_t` count.
    #[repr(u64)]
    enum ucp_memh_pack_params_field {
        UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
    }

    /// Flags of `ucp_memh_pack`.
    #[repr(u64)]
    enum ucp_memh_pack_flags {
        /// Not supported.
        UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
    }
}

/// What `ucp_mem_map` takes. Only `length` is required.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_mem_map_params_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    /// Bits of `ucp_mem_map_flags`.
    pub flags: c_uint,
    /// Bits of `ucp_mem_map_prot`. If left out, whatever the pages allow.
    pub prot: c_uint,
    pub memory_type: ucs_memory_type_t,
    /// Not supported.
    pub exported_memh_buffer: *const c_void,
}

/// What `ucp_mem_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_mem_attr_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub mem_type: ucs_memory_type_t,
}

/// What `ucp_mem_advise` takes. Every field is required.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_mem_advise_params_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub advice: ucp_mem_advice_t,
}

/// What `ucp_memh_pack` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_memh_pack_params_t {
    pub field_mask: u64,
    pub flags: u64,
}

/// What `ucp_memh_buffer_release` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_memh_buffer_release_params_t {
    pub field_mask: u64,
}

/// What `ucp_rkey_compare` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_rkey_compare_params_t {
    pub field_mask: u64,
}
