//! The settings of InfiniBand and RoCE.

use ucs::config::{Auto, Size, Ternary};

ucs::options! {
    /// The settings of InfiniBand and RoCE.
    pub struct Options {
        /// The entry of the port's GID table to use. On InfiniBand, auto is 0. On RoCE it is the best that
        /// can be sent from.
        pub gid_index: Auto<u8> = ("IB_GID_INDEX", "auto", no_other),
        /// The version of RoCE among whose GIDs UCX_IB_GID_INDEX=auto chooses.
        pub roce_version: RoceVersion = ("IB_ROCE_VERSION", "auto"),
        /// The partition, such as 0x7fff; the membership bit is ignored. With auto, the first one of which
        /// the port is a full member, or else a limited one.
        pub pkey: Auto<u16> = ("IB_PKEY", "auto", no_other),
        /// The service level, from 0 to 15. With auto, 0.
        pub service_level: Auto<u8> = ("IB_SL", "auto", no_other),
        /// The traffic class of the global route header. With auto, RoCE v2 uses the one that sysfs gives for the port,
        /// or else 106 (DSCP 26), and other links use 0.
        pub traffic_class: Auto<u8> = ("IB_TRAFFIC_CLASS", "auto", no_other),
        /// The hop limit of the global route header.
        pub hop_limit: u8 = ("IB_HOP_LIMIT", "255"),
        /// Whether InfiniBand packets carry a global route header even where the port does not require one.
        pub global: bool = ("IB_IS_GLOBAL", "n"),
        /// The most payload in one packet. A connection uses the smaller of its two ends' values.
        pub path_mtu: PathMtu = ("IB_PATH_MTU", "default"),
        /// Whether the device may reorder its writes to memory that allows that. Mappings from C do with yes, and with auto on
        /// AMD's processors.
        pub relaxed_ordering: Ternary = ("IB_PCI_RELAXED_ORDERING", "auto"),
        /// When to register memory without pinning it, on devices that have on-demand paging: with auto where a mapping asks
        /// for that, and with yes also for all memory that needs only local rights.
        pub on_demand: OnDemand = ("IB_ODP", "auto"),
        /// Whether to keep registered pages from forked children, on a kernel that does not say it copies them. There a fork can otherwise part
        /// the process from them. That splits mappings, and keeps huge pages from being registered.
        pub fork_init: Ternary = ("IB_FORK_INIT", "try"),
        /// Whether the device reads and writes GPU memory itself. Where it cannot, the bytes are staged.
        pub gpu_direct: Ternary = ("IB_GPU_DIRECT_RDMA", "try"),
        /// The size from which a region is registered in chunks, on several threads.
        pub chunk_threshold: Size = ("IB_REG_MT_THRESH", "4G"),
        /// The size of those chunks. It is raised where there would be more than 64.
        pub chunk_len: Size = ("IB_REG_MT_CHUNK", "1G"),
        /// The registration cache.
        pub rcache: ucs::rcache::Options,
        /// Reliable connections.
        pub rc: super::RcOptions,
        /// Datagrams.
        pub ud: super::UdOptions,
    }
}

/// A number that names something has no nearest.
fn no_other<T>(_: &str) -> Option<T> {
    None
}

ucs::choice! {
    /// A version of RDMA over Converged Ethernet.
    pub enum RoceVersion {
        /// Version 2 if the port has it.
        Auto = "auto",
        /// Straight over Ethernet.
        V1 = "1" | "v1",
        /// Over UDP, and so through routers.
        V2 = "2" | "v2",
    }
}

ucs::choice! {
    /// The most payload in one packet.
    pub enum PathMtu {
        /// The port's active MTU.
        Default = "default" | "auto",
        /// 256 bytes.
        Bytes256 = "256",
        /// 512 bytes.
        Bytes512 = "512",
        /// 1024 bytes.
        Bytes1024 = "1024",
        /// 2048 bytes.
        Bytes2048 = "2048",
        /// 4096 bytes.
        Bytes4096 = "4096",
    }
}

impl PathMtu {
    pub(super) fn bytes(self) -> Option<usize> {
        (self != Self::Default).then_some(128 << self as usize)
    }
}

ucs::choice! {
    /// When to use on-demand paging.
    pub enum OnDemand {
        /// Only for registrations that ask for it.
        Auto = "auto" | "request",
        /// Also for all memory that needs only local rights.
        Yes = "yes" | "y",
        /// Never.
        No = "no" | "n" | "off",
    }
}
