//! The list of transports and devices that `libuct.so.0` gives out.

use std::ptr;

use ucp::Transport;
use ucs::Status;

use crate::abi::*;
use crate::boundary::{entity_name, explain};
use crate::calls::context::{ucp_cleanup, ucp_init_version};
use crate::context::Context;

/// Lists what a context would use under the process's settings, in a block that C gives to `free`.
///
/// # Safety
/// The promise about parameters.
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_query_resources(
    resources_p: *mut *mut uct_tl_resource_desc_t,
    count_p: *mut c_uint,
) -> ucs_status_t {
    explain("uct_md_query_tl_resources", || {
        let resources = resources();
        // SAFETY: the block has room for each entry that is written, and the client's two places can be written.
        unsafe {
            let block = libc::calloc(resources.len() + 1, size_of::<uct_tl_resource_desc_t>());
            let block = ptr::NonNull::new(block).ok_or(Status::NoMemory)?.as_ptr().cast();
            ptr::copy_nonoverlapping(resources.as_ptr(), block, resources.len());
            (*resources_p, *count_p) = (block, resources.len() as c_uint);
        }
        Ok(())
    })
}

/// There are none if the settings allow no context, whose failure says why.
fn resources() -> Vec<uct_tl_resource_desc_t> {
    // SAFETY: zeroes are parameters that name no field, and the context is used only between its making and its end.
    let resources = unsafe {
        let (params, mut context) = (std::mem::zeroed(), ptr::null_mut());
        if ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, ptr::null(), &mut context) != UCS_OK {
            return Vec::new();
        }
        let resources = Context::of(context).inner.resources();
        ucp_cleanup(context);
        resources
    };
    let described = resources.iter().map(|(_, resource)| uct_tl_resource_desc_t {
        tl_name: entity_name(resource.transport.name()),
        dev_name: entity_name(&resource.device),
        dev_type: match resource.transport {
            Transport::Loopback => UCT_DEVICE_TYPE_SELF,
            Transport::Shm => UCT_DEVICE_TYPE_SHM,
            _ => UCT_DEVICE_TYPE_NET,
        },
        sys_device: ucs_sys_device_t::MAX,
    });
    described.collect()
}
