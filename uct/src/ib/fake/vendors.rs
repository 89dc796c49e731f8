//! Fake cards with the limits of real ones.
//!
//! Each limit names its source. Files are those of the driver's folder under `drivers/infiniband/hw` in Linux 6.12, unless
//! the comment says otherwise. A limit that only the firmware knows, and that no source here gives, is [`Card::new`]'s.

use std::net::Ipv4Addr;

use super::{Card, CardPort, Paging, TooMuchInline};

impl Card {
    /// NVIDIA's ConnectX-5, with what its listing lacks taken from the generations beside it.
    pub fn mlx5(name: &str, port: CardPort) -> Self {
        Self {
            // These six are from `ibv_devinfo -v` in https://github.com/open-mpi/ompi/pull/6137.
            max_qp: 262_144,
            max_qp_wr: 32_768,
            max_sge: 30,
            max_cqe: 4_194_303,
            max_rd_atomic: 16,
            atomics: true,
            // These two are a ConnectX-6 Lx's, from the same in https://github.com/openucx/ucx/issues/10317.
            max_srq_wr: 32_767,
            paging: Paging::Everything,
            // The lower of a ConnectX-4's limits in https://github.com/ofiwg/libfabric/pull/3790, which is UD's. RC has 988.
            max_inline: 512,
            // rdma-core, providers/mlx5/verbs.c: `mlx5_calc_send_wqe` refuses more with `EINVAL`, and `mlx5_calc_sq_size`
            // gives back what fits a whole request.
            too_much_inline: TooMuchInline::Refused,
            rounds_inline_up: true,
            // main.c, `mlx5_ib_query_device`.
            max_mr_size: u64::MAX,
            // qp.c, `calc_sq_size`: `max_qp_wr` counts blocks of 64 bytes, and a request can take several.
            max_send_queue_bytes: 32_768 * 64,
            ..Self::new(name, vec![port])
        }
    }

    /// Broadcom's NetXtreme, before the generation that the driver calls P5.
    pub fn bnxt_re(name: &str, ip: Ipv4Addr) -> Self {
        Self {
            // rdma-core, providers/bnxt_re: `BNXT_RE_MAX_INLINE_SIZE`, which `bnxt_re_check_qp_limits` enforces
            // without setting `errno`.
            max_inline: 96,
            too_much_inline: TooMuchInline::RefusedWithoutErrno,
            // qplib_sp.h: `BNXT_STATIC_MAX_SGE`, `BNXT_QPLIB_MAX_CQ_WQES` and `BNXT_QPLIB_MAX_OUT_RD_ATOM`.
            max_sge: 6,
            max_cqe: 0xf_ffff,
            max_rd_atomic: 126,
            // bnxt_re.h: `BNXT_RE_MAX_QPC_COUNT` and `BNXT_RE_MAX_MR_SIZE`.
            max_qp: 64 * 1024,
            max_mr_size: 1 << 39,
            // qplib_sp.c, `bnxt_qplib_is_atomic_cap`.
            atomics: false,
            ..Self::roce(name, ip)
        }
    }

    /// Intel's E810, in RoCE mode.
    pub fn irdma(name: &str, ip: Ipv4Addr) -> Self {
        Self {
            // user.h: `IRDMA_MAX_INLINE_DATA_SIZE`, `IRDMA_MAX_WQ_FRAGMENT_COUNT`, `IRDMA_MAX_MR_SIZE`, and one less than
            // `IRDMA_MAX_CQ_SIZE`.
            max_inline: 101,
            max_sge: 13,
            max_mr_size: 1 << 45,
            max_cqe: 1_048_574,
            // defs.h, `IRDMA_MAX_QP_WRS`.
            max_qp_wr: (32_768 - 258) / 8,
            // icrdma_hw.h, `ICRDMA_MAX_IRD_SIZE`.
            max_rd_atomic: 127,
            // verbs.c: `irdma_query_device` sets neither `max_srq` nor `atomic_cap`.
            max_srq_wr: 0,
            atomics: false,
            ..Self::roce(name, ip)
        }
    }

    /// Marvell's FastLinQ, in RoCE mode, in a slot that has PCIe atomics.
    pub fn qedr(name: &str, ip: Ipv4Addr) -> Self {
        Self {
            // verbs.c, `qedr_check_qp_attrs`.
            datagrams: false,
            // include/linux/qed: `ROCE_REQ_MAX_INLINE_DATA_SIZE` and `RDMA_MAX_SGE_PER_SQ_WQE`.
            max_inline: 256,
            max_sge: 4,
            // drivers/net/ethernet/qlogic/qed/qed_rdma.h: `QED_RDMA_MAX_WQE`, `QED_RDMA_MAX_SRQ_WQE_ELEM` and
            // `QED_RDMA_MAX_MR_SIZE`.
            max_qp_wr: 0x7fff,
            max_srq_wr: 0x7fff,
            max_mr_size: 1 << 40,
            // These three are from `ibv_devinfo -v` in https://github.com/openucx/ucx/issues/5148.
            max_qp: 8568,
            max_cqe: 8_388_480,
            max_rd_atomic: 32,
            ..Self::roce(name, ip)
        }
    }

    /// HiSilicon's HIP08, which is part of the Kunpeng 920.
    pub fn hns(name: &str, ip: Ipv4Addr) -> Self {
        Self {
            // hns_roce_qp.c, `check_qp_type`, and hns_roce_ah.c, `hns_roce_create_ah`.
            datagrams: false,
            // hns_roce_qp.c, `get_max_inline_data`.
            too_much_inline: TooMuchInline::Lowered,
            // hns_roce_hw_v2.h, from before the driver asked the firmware: `HNS_ROCE_V2_MAX_` and `SQ_INLINE`,
            // `SQ_SGE_NUM`, `WQE_NUM`, `SRQ_WR`, `CQE_NUM` and `QP_INIT_RDMA`.
            max_inline: 32,
            max_sge: 64,
            max_qp_wr: 0x8000,
            max_srq_wr: 0x8000,
            max_cqe: 0x40_0000,
            max_rd_atomic: 128,
            ..Self::roce(name, ip)
        }
    }
}
