//! Mapping memory, and packing and unpacking its keys.

use std::ptr;

use rustix::param::page_size;
use ucp::raw::Span;
use ucp::{Access, MapOptions, MemoryType, Region, RemoteKey};
use ucs::config::{Size, Value};
use ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{create, explain, field, fill, guard, hand_over, invalid, print, sealed, text};
use crate::context::Context;
use crate::datatype::stated_type;
use crate::endpoint::Endpoint;
use crate::worker::Worker;

fn rights(prot: c_uint) -> Access {
    let bits = [
        (UCP_MEM_MAP_PROT_LOCAL_READ, Access::LOCAL_READ),
        (UCP_MEM_MAP_PROT_LOCAL_WRITE, Access::LOCAL_WRITE),
        (UCP_MEM_MAP_PROT_REMOTE_READ, Access::REMOTE_READ),
        (UCP_MEM_MAP_PROT_REMOTE_WRITE, Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
    ];
    bits.into_iter().filter(|(bit, _)| prot & bit != 0).map(|(_, access)| access).collect()
}

unsafe fn map(context: &Context, span: Span, flags: c_uint, options: MapOptions) -> Result<Region> {
    let (allocate, fixed) = (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
    if fixed && (!allocate || span.address() == 0 || !span.address().is_multiple_of(page_size())) {
        return Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and a page-aligned address"));
    }
    if !allocate && span.address() == 0 && !span.is_empty() {
        return Err(invalid("a null address needs UCP_MEM_MAP_ALLOCATE"));
    }
    if flags & UCP_MEM_MAP_NONBLOCK != 0 && flags & UCP_MEM_MAP_LOCK != 0 {
        return Err(invalid("UCP_MEM_MAP_NONBLOCK and UCP_MEM_MAP_LOCK exclude each other"));
    }
    let options = if context.has_atomics() { options } else { options.without_atomics() }
        .ordering_as_configured()
        .on_demand(flags & UCP_MEM_MAP_NONBLOCK != 0);
    match (allocate, fixed) {
        (true, true) => context.inner.allocate(span.len(), options.at(span.address())),
        (true, false) => context.inner.allocate(span.len(), options),
        (false, _) => context.inner.map_raw(span, options),
    }
}

/// Maps the caller's memory, or allocates some, so that it is registered once and peers can be given its key.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    create("ucp_mem_map", || {
        if field!(params.exported_memh_buffer if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER)
            .is_some_and(|it| !it.is_null())
        {
            return Err(Error::new(Status::Unsupported, "rucx cannot import a memory handle"));
        }
        let len = field!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH)
            .ok_or_else(|| invalid("no length is given"))?;
        let named = field!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let stated = stated_type(named.unwrap_or(UCS_MEMORY_TYPE_UNKNOWN), len)?;
        let options = stated.into_iter().fold(MapOptions::new(), MapOptions::memory_type);
        let start = field!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or(ptr::null_mut());
        let flags = field!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let access = field!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT).map(rights);
        let options = access.into_iter().fold(options, MapOptions::access);
        *memh_p =
            Box::into_raw(Box::new(map(Context::of(context), Span::new(start.cast(), len), flags, options)?));
        Ok(())
    })
}

/// Ends a mapping. No peer touches the memory after this returns; the caller's own transfers go on.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_mem_unmap(_context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    explain("ucp_mem_unmap", || {
        if memh.is_null() {
            return Err(invalid("the memory handle is null"));
        }
        drop(Box::from_raw(memh));
        Ok(())
    })
}

/// Says where a mapping is.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    fill!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS => (*memh).span().as_ptr().cast());
    fill!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH => (*memh).len());
    fill!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE => (*memh).memory_type() as ucs_memory_type_t);
    UCS_OK
}

/// Passes on to the kernel how part of a mapping will be used.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_mem_advise(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    explain("ucp_mem_advise", || {
        let missing = || invalid("the address, the length and the advice are all needed");
        let start = field!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS).ok_or_else(missing)?;
        let len = field!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH).ok_or_else(missing)?;
        let advice = match field!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE).ok_or_else(missing)? {
            UCP_MADV_NORMAL => libc::MADV_NORMAL,
            UCP_MADV_WILLNEED => libc::MADV_WILLNEED,
            other => return Err(invalid(format!("{other} is not a ucp_mem_advice_t"))),
        };
        if !(*memh).span().contains(Span::new(start.cast(), len)) {
            return Err(invalid("the range is not inside the mapping"));
        }
        // It is only a hint, so it does not matter if the kernel turns it down.
        let lead = start.addr() % page_size();
        libc::madvise(start.wrapping_byte_sub(lead), lead + len, advice);
        Ok(())
    })
}

/// Allocates memory of the size `mem_spec`, such as `64k` or `64k,cuda`, describes it and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut FILE,
) {
    guard(|| {
        let spec = text(mem_spec).unwrap_or_default();
        let describe = || -> Result<String> {
            let (len, name) = spec.split_once(',').unwrap_or((&spec, "host"));
            let (Size(len), memory_type) = (Size::parse(len).zip(MemoryType::named(name)))
                .ok_or_else(|| invalid("it is no size of host, cuda or cuda-managed memory"))?;
            let (nowhere, options) =
                (Span::new(ptr::null_mut(), len), MapOptions::new().memory_type(memory_type));
            let key = map(Context::of(context), nowhere, UCP_MEM_MAP_ALLOCATE, options)?.pack_key()?;
            let shared = if memory_type == MemoryType::Host { "shared " } else { "" };
            Ok(format!(
                "{len} bytes of {shared}{} memory, with a key of {} bytes",
                memory_type.name(),
                key.len()
            ))
        };
        let line = describe().unwrap_or_else(|error| format!("cannot allocate {spec:?}: {error}"));
        print(stream, &format!("#\n# UCP memory allocation\n#\n#  {line}\n#\n"));
    })
}

/// Packs a mapping's key for peers. Whoever has the bytes has the mapping's remote rights.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    create("ucp_memh_pack", || {
        if field!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT
            != 0
        {
            return Err(Error::new(Status::Unsupported, "rucx cannot export a memory handle"));
        }
        let key = memh.as_ref().ok_or_else(|| invalid("the memory handle is null"))?.pack_key()?;
        (*buffer_p, *buffer_size_p) = (hand_over(&key)?, key.len());
        Ok(())
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    libc::free(buffer);
}

/// Reads a key that the peer of `ep` packed. A damaged one is `UCS_ERR_INVALID_ADDR`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    create("ucp_ep_rkey_unpack", || {
        let (ep, packed) = (Endpoint::of(ep), sealed(rkey_buffer, RemoteKey::packed_len)?);
        *rkey_p = Box::into_raw(Box::new(
            Worker::of(ep.worker).enter_quietly().engine().unpack_key(ep.id, packed)?,
        ));
        Ok(())
    })
}

/// Gives a pointer to a peer's memory, if the library allocated that on this host, and else `UCS_ERR_UNREACHABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    let Some(mapped) = (*rkey).mapped() else { return UCS_ERR_UNREACHABLE };
    let Some(byte) = mapped.get(raddr.wrapping_sub((*rkey).address()) as usize, 1) else {
        return UCS_ERR_INVALID_ADDR;
    };
    *addr_p = byte.as_ptr().cast();
    UCS_OK
}

/// Orders two keys. They are equal only if they name the same mapping.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    if (*params).field_mask != 0 || result.is_null() {
        return UCS_ERR_INVALID_PARAM;
    }
    *result = (*rkey1).id().cmp(&(*rkey2).id()) as c_int;
    UCS_OK
}

/// Frees a key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    if !rkey.is_null() {
        guard(|| drop(Box::from_raw(rkey)));
    }
}
