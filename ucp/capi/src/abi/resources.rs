//! The part of the UCT API that lists transports and devices.

use super::*;

/// The room for each kind of name, its final zero included.
pub const UCT_COMPONENT_NAME_MAX: usize = 16;
pub const UCT_MD_NAME_MAX: usize = 16;
pub const UCT_TL_NAME_MAX: usize = 10;
pub const UCT_DEVICE_NAME_MAX: usize = 32;

/// A family of memory domains.
pub type uct_component_h = *mut uct_component;

/// Settings for a memory domain.
pub type uct_md_config_t = uct_md_config;

/// An open memory domain.
pub type uct_md_h = *mut uct_md;

pub enum uct_component {}
pub enum uct_md_config {}
pub enum uct_md {}

c_enums! {
    /// The fields of `uct_component_attr_t`.
    #[repr(u64)]
    enum uct_component_attr_field {
        UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
        UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
        UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
        UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3,
    }

    /// What a device reaches.
    #[repr(u32)]
    enum uct_device_type_t {
        /// Other hosts.
        UCT_DEVICE_TYPE_NET = 0,
        /// Other processes of this host.
        UCT_DEVICE_TYPE_SHM = 1,
        /// An accelerator's memory.
        UCT_DEVICE_TYPE_ACC = 2,
        /// The worker itself.
        UCT_DEVICE_TYPE_SELF = 3,
        UCT_DEVICE_TYPE_LAST = 4,
    }
}

/// A memory domain that can be opened.
#[repr(C)]
pub struct uct_md_resource_desc_t {
    pub md_name: [c_char; UCT_MD_NAME_MAX],
}

/// What `uct_component_query` fills in.
#[repr(C)]
pub struct uct_component_attr_t {
    pub field_mask: u64,
    pub name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub md_resource_count: c_uint,
    /// The caller's array, with room for `md_resource_count`.
    pub md_resources: *mut uct_md_resource_desc_t,
    pub flags: u64,
}

/// A transport on a device.
#[repr(C)]
pub struct uct_tl_resource_desc_t {
    pub tl_name: [c_char; UCT_TL_NAME_MAX],
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub dev_type: uct_device_type_t,
    pub sys_device: ucs_sys_device_t,
}
