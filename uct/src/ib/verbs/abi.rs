//! The part of libibverbs' binary interface that we use, under its C names.
//!
//! A test has the C compiler check every offset, size and constant here against `<infiniband/verbs.h>`.
//! A field whose name starts with `_` stands for some that we never touch. A struct marked `prefix` may go on
//! past its last field here: either the library allocates it, or the call writes no more than we declare.
#![allow(non_camel_case_types, unsafe_code)]
#![allow(dead_code, reason = "some fields and constants are read only by the library, or by its fake")]

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name as usize)),*];
    };
}

macro_rules! structs {
    ($($name:ident $(($prefix:ident))? { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        const LAYOUTS: &[tests::Layout] = &[$(tests::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            whole: stringify!($($prefix)?).is_empty(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

constants! {
    IBV_TRANSPORT_IB = 0, IBV_TRANSPORT_IWARP = 1, IBV_TRANSPORT_UNSPECIFIED = 4,

    IBV_PORT_DOWN = 1, IBV_PORT_INIT = 2, IBV_PORT_ARMED = 3, IBV_PORT_ACTIVE = 4,
    IBV_LINK_LAYER_INFINIBAND = 1, IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1, IBV_GID_TYPE_IB = 0,
    IBV_GID_TYPE_ROCE_V1 = 1, IBV_GID_TYPE_ROCE_V2 = 2, IBV_ATOMIC_NONE = 0, IBV_FORK_DISABLED = 0,

    IBV_ODP_SUPPORT = 1, IBV_ODP_SUPPORT_IMPLICIT = 2, IBV_ODP_SUPPORT_SEND = 1, IBV_ODP_SUPPORT_WRITE = 4,
    IBV_ODP_SUPPORT_READ = 8, IBV_ODP_SUPPORT_ATOMIC = 16,

    IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
    IBV_ACCESS_REMOTE_ATOMIC = 8, IBV_ACCESS_ON_DEMAND = 64, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,

    IBV_QPT_RC = 2, IBV_QPT_UD = 4, IBV_QPS_RESET = 0, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,

    IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
    IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,

    IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5, IBV_WR_ATOMIC_FETCH_AND_ADD = 6,

    IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,

    IBV_WC_WITH_IMM = 2, IBV_WC_SUCCESS = 0, IBV_WC_LOC_LEN_ERR = 1, IBV_WC_LOC_QP_OP_ERR = 2,
    IBV_WC_LOC_PROT_ERR = 4, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_BAD_RESP_ERR = 7, IBV_WC_LOC_ACCESS_ERR = 8,
    IBV_WC_REM_INV_REQ_ERR = 9, IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_REM_OP_ERR = 11, IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_RNR_RETRY_EXC_ERR = 13, IBV_WC_FATAL_ERR = 19,

    IBV_EVENT_CQ_ERR = 0, IBV_EVENT_QP_FATAL = 1, IBV_EVENT_QP_REQ_ERR = 2, IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9, IBV_EVENT_PORT_ERR = 10, IBV_EVENT_LID_CHANGE = 11,
    IBV_EVENT_PKEY_CHANGE = 12, IBV_EVENT_SRQ_ERR = 14, IBV_EVENT_QP_LAST_WQE_REACHED = 16, IBV_EVENT_GID_CHANGE = 18,
}

type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
type Post<Queue, Request> = unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;
type QueryDeviceEx =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int;
type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;

structs! {
    ibv_device(prefix) {
        _ops: [usize; 2], node_type: c_int, transport_type: u32, name: [c_char; 64], _a: [c_char; 320],
        ibdev_path: [c_char; 256],
    }
    ibv_context_ops {
        _a: [usize; 11], poll_cq: Option<PollCq>, req_notify_cq: Option<NotifyCq>,
        _b: [usize; 7], post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
        _c: [usize; 4], post_send: Option<Post<ibv_qp, ibv_send_wr>>,
        post_recv: Option<Post<ibv_qp, ibv_recv_wr>>, _d: [usize; 5],
    }
    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t, abi_compat: usize,
    }
    ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32, device_cap_flags: u32,
        max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32,
        _a: [u32; 2], max_qp_init_rd_atom: u32, _b: u32, atomic_cap: u32, _c: [u32; 11], max_srq: u32,
        max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    ibv_odp_caps { general_caps: u64, per_transport_caps: [u32; 3] }
    ibv_device_attr_ex(prefix) { orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps }
    ibv_port_attr(prefix) {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32, max_msg_sz: u32,
        _a: [u32; 2], pkey_tbl_len: u16, lid: u16, sm_lid: u16, _b: [u8; 5], active_width: u8, active_speed: u8,
        phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16, active_speed_ex: u32,
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    ibv_async_event { element: usize, event_type: u32 }

    ibv_pd(prefix) { context: *mut ibv_context }
    ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32,
        rkey: u32,
    }
    ibv_comp_channel(prefix) { context: *mut ibv_context, fd: c_int }
    ibv_cq(prefix) { context: *mut ibv_context }
    ibv_srq(prefix) { context: *mut ibv_context }
    ibv_ah(prefix) { context: *mut ibv_context }
    ibv_qp(prefix) { context: *mut ibv_context, _a: [usize; 5], handle: u32, qp_num: u32 }

    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int,
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, _a: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, _b: [u8; 2], rate_limit: u32,
    }

    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, wr: Target, _a: [u64; 7],
    }
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

/// A port's global address.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

/// The nameless union `ibv_send_wr.wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

/// The end of `struct verbs_context`, which grows at its front. A context is part of one if its `abi_compat`
/// is [`EXTENDED`], and `sz` then tells how many bytes there are.
#[repr(C)]
pub struct ExtendedContext {
    pub ops: ExtendedOps,
    pub _a: [usize; 11],
    pub sz: usize,
    pub context: ibv_context,
}

/// The part of that with the functions that we call.
#[derive(Default)]
#[repr(C)]
pub struct ExtendedOps {
    pub query_port: Option<QueryPort>,
    pub _a: [usize; 26],
    pub query_device_ex: Option<QueryDeviceEx>,
}

pub const EXTENDED: usize = usize::MAX;

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    pub struct Layout {
        pub name: &'static str,
        pub size: usize,
        pub whole: bool,
        /// Names, offsets and sizes.
        pub fields: &'static [(&'static str, usize, usize)],
    }

    /// C expressions, and what we take their values to be.
    fn claims() -> Vec<(String, usize)> {
        let header =
            Command::new("cc").args(["-E", "-xc", "-include", "infiniband/verbs.h", "/dev/null"]).output();
        let header = String::from_utf8(header.expect("a C compiler").stdout).unwrap();
        let mut claims: Vec<_> = CONSTANTS.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        for &Layout { name, size, whole, fields } in LAYOUTS {
            if whole {
                claims.push((format!("sizeof(struct {name})"), size));
            }
            for &(field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
                if field == "active_speed_ex" && !header.contains(field) {
                    // An older header's struct ends where this field was added.
                    claims.push((format!("sizeof(struct {name})"), offset));
                    continue;
                }
                claims.push((format!("offsetof(struct {name}, {field})"), offset));
                claims.push((format!("sizeof(((struct {name} *)0)->{field})"), size));
            }
        }
        for (path, offset) in [
            ("rdma.rkey", offset_of!(RdmaTarget, rkey)),
            ("atomic.compare_add", offset_of!(AtomicTarget, compare_add)),
            ("atomic.swap", offset_of!(AtomicTarget, swap)),
            ("atomic.rkey", offset_of!(AtomicTarget, rkey)),
            ("ud.remote_qpn", offset_of!(DatagramTarget, remote_qpn)),
            ("ud.remote_qkey", offset_of!(DatagramTarget, remote_qkey)),
        ] {
            claims.push((
                format!("offsetof(struct ibv_send_wr, wr.{path})"),
                offset_of!(ibv_send_wr, wr) + offset,
            ));
        }
        for (field, offset) in [
            ("query_port", 0),
            ("query_device_ex", offset_of!(ExtendedOps, query_device_ex)),
            ("sz", offset_of!(ExtendedContext, sz)),
        ] {
            let from_end = format!("sizeof(struct verbs_context) - offsetof(struct verbs_context, {field})");
            claims.push((from_end, size_of::<ExtendedContext>() - offset));
        }
        claims
    }

    #[test]
    fn every_layout_and_constant_agrees_with_the_installed_header() {
        let mut source = String::from("#include <infiniband/verbs.h>\n");
        for (expression, value) in claims() {
            source +=
                &format!("_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");\n");
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
