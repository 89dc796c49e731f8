//! What UCX's cache of memory types answers with.

use super::*;

/// An allocation, and where it lives.
#[repr(C)]
pub struct ucs_memory_info_t {
    pub r#type: ucs_memory_type_t,
    pub sys_dev: ucs_sys_device_t,
    pub base_address: *mut c_void,
    pub alloc_length: usize,
    pub mem_flags: u8,
}
