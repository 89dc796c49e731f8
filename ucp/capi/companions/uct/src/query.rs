//! Listing transports and devices. They all lie in one component, `rucx`, with one memory domain of the same name.
//!
//! The handles have nothing behind them. Open MPI opens only domains that are named after cards, so it leaves this one.

use std::ffi::CStr;
use std::ptr;

use crate::abi::*;

const NAME: &CStr = c"rucx";

unsafe extern "C" {
    fn rucx_query_resources(
        resources_p: *mut *mut uct_tl_resource_desc_t,
        count_p: *mut c_uint,
    ) -> ucs_status_t;
}

fn name<const ROOM: usize>() -> [c_char; ROOM] {
    std::array::from_fn(|at| NAME.to_bytes().get(at).map_or(0, |byte| *byte as c_char))
}

/// Lists the one component.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(
    components_p: *mut *mut uct_component_h,
    num_components_p: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the list has room for one handle, and the client passes two places that can be written.
    unsafe {
        let list = libc::malloc(size_of::<uct_component_h>()).cast::<uct_component_h>();
        if list.is_null() {
            return UCS_ERR_NO_MEMORY;
        }
        list.write(ptr::dangling_mut());
        (*components_p, *num_components_p) = (list, 1);
    }
    UCS_OK
}

/// Frees a list from `uct_query_components`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_component_list(components: *mut uct_component_h) {
    // SAFETY: the client passes a list that it has not released, which came from `malloc`.
    unsafe { libc::free(components.cast()) }
}

/// Gives the component's name and its memory domain. It has no flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_component_query(
    _component: uct_component_h,
    attr: *mut uct_component_attr_t,
) -> ucs_status_t {
    // SAFETY: the client's struct has the fields that its mask names, and room for the one domain.
    unsafe {
        let mask = (*attr).field_mask;
        if mask & UCT_COMPONENT_ATTR_FIELD_NAME != 0 {
            (*attr).name = name();
        }
        if mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT != 0 {
            (*attr).md_resource_count = 1;
        }
        if mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES != 0 {
            (*attr).md_resources.write(uct_md_resource_desc_t { md_name: name() });
        }
        if mask & UCT_COMPONENT_ATTR_FIELD_FLAGS != 0 {
            (*attr).flags = 0;
        }
    }
    UCS_OK
}

/// Gives settings for `uct_md_open`. They hold nothing, so the prefix and the file are not read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_config_read(
    _component: uct_component_h,
    _env_prefix: *const c_char,
    _filename: *const c_char,
    config_p: *mut *mut uct_md_config_t,
) -> ucs_status_t {
    // SAFETY: the client passes a place that can be written.
    unsafe { config_p.write(ptr::dangling_mut()) };
    UCS_OK
}

/// Takes back settings from `uct_md_config_read`.
#[unsafe(no_mangle)]
pub extern "C" fn uct_config_release(_config: *mut c_void) {}

/// Opens the memory domain, for `uct_md_query_tl_resources` only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_open(
    _component: uct_component_h,
    md_name: *const c_char,
    _config: *const uct_md_config_t,
    md_p: *mut uct_md_h,
) -> ucs_status_t {
    // SAFETY: the client passes a string that ends in a zero, and a place that can be written.
    unsafe {
        if CStr::from_ptr(md_name) != NAME {
            return UCS_ERR_NO_DEVICE;
        }
        md_p.write(ptr::dangling_mut());
    }
    UCS_OK
}

/// Closes a memory domain.
#[unsafe(no_mangle)]
pub extern "C" fn uct_md_close(_md: uct_md_h) {}

/// Lists each transport and device that a context would use, so `UCX_TLS` and `UCX_NET_DEVICES` narrow it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query_tl_resources(
    _md: uct_md_h,
    resources_p: *mut *mut uct_tl_resource_desc_t,
    num_resources_p: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the client passes two places that can be written.
    unsafe { rucx_query_resources(resources_p, num_resources_p) }
}

/// Frees a list from `uct_md_query_tl_resources`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_tl_resource_list(resources: *mut uct_tl_resource_desc_t) {
    // SAFETY: the client passes a list that it has not released, which libucp took from `malloc`.
    unsafe { libc::free(resources.cast()) }
}
