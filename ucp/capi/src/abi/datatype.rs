//! How a buffer's bytes are laid out.

use super::*;

c_enums! {
    /// The class of a datatype, which its low bits hold.
    #[repr(u64)]
    enum ucp_dt_type {
        UCP_DATATYPE_CONTIG = 0,
        /// Not supported.
        UCP_DATATYPE_STRIDED = 1,
        UCP_DATATYPE_IOV = 2,
        /// Lists of segments, for `ucp_put_nbx`.
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }

    /// Which fields of `ucp_datatype_attr_t` count.
    #[repr(u64)]
    enum ucp_datatype_attr_field {
        UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
        UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
        UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
    }

    /// Which fields of `ucp_dt_local_sgl_t` count.
    #[repr(u64)]
    enum ucp_dt_local_sgl_field {
        UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
        UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
        UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
        UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
        UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
    }

    /// Which fields of `ucp_dt_remote_sgl_t` count.
    #[repr(u64)]
    enum ucp_dt_remote_sgl_field {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
        UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
        UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
    }
}

/// From `ucp_dt_make_contig`, `ucp_dt_make_iov` or `ucp_dt_create_generic`.
pub type ucp_datatype_t = u64;

/// One segment of a buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_iov_t {
    pub buffer: *mut c_void,
    pub length: usize,
}

/// The local segments of a put, as parallel arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_local_sgl_t {
    pub field_mask: u64,
    pub buffers: *const *mut c_void,
    pub lengths: *const usize,
    pub memhs: *const ucp_mem_h,
    pub counts: *const usize,
    pub strides: *const usize,
}

/// The remote segments of a put, as parallel arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_remote_sgl_t {
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}

/// The callbacks of a generic datatype. They may not call into the worker that runs them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_generic_dt_ops_t {
    /// Makes the state of one send.
    pub start_pack: Option<
        unsafe extern "C-unwind" fn(context: *mut c_void, buffer: *const c_void, count: usize) -> *mut c_void,
    >,
    /// Makes the state of one receive.
    pub start_unpack: Option<
        unsafe extern "C-unwind" fn(context: *mut c_void, buffer: *mut c_void, count: usize) -> *mut c_void,
    >,
    /// The length of the whole buffer once packed.
    pub packed_size: Option<unsafe extern "C-unwind" fn(state: *mut c_void) -> usize>,
    /// Writes packed bytes from `offset` on, and says how many.
    pub pack: Option<
        unsafe extern "C-unwind" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    /// Takes the packed bytes at `offset`.
    pub unpack: Option<
        unsafe extern "C-unwind" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    /// Ends a state, exactly once, however the operation ended.
    pub finish: Option<unsafe extern "C-unwind" fn(state: *mut c_void)>,
}

/// What `ucp_dt_query` takes and fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_datatype_attr_t {
    pub field_mask: u64,
    pub packed_size: usize,
    /// Set by the caller, for an iov or generic datatype.
    pub buffer: *const c_void,
    /// Set by the caller; 1 if left out.
    pub count: usize,
}
