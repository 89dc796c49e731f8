//! What GPU buffers depend on: the driver, a GPU, the settings, and a way for cards to reach its memory.

use std::path::Path;

use ucs::config::{Ternary, Value};
use uct::cuda;
use uct::setup::Options;

use super::finding::{Finding, Level};
use super::rdma;

const CHECK: &str = "cuda";

pub fn examine(options: &Options) -> Vec<Finding> {
    let survey = match cuda::survey() {
        Ok(survey) => survey,
        Err(error) => {
            let finding = Finding::new(
                CHECK,
                Level::Info,
                format_args!("{error}, so buffers can be only in host memory"),
            );
            return vec![finding.remedy(
                "for GPU buffers, install NVIDIA's driver and give this process or its container a GPU",
            )];
        }
    };
    let (tls, (major, minor), count) = (options.tls.print(), survey.version, survey.gpus.len());
    let mut findings = vec![if !options.tls.allows_cuda() {
        Finding::new(
            CHECK,
            Level::Warning,
            format_args!("UCX_TLS={tls} leaves it out, so GPU buffers are refused"),
        )
        .remedy("allow cuda in UCX_TLS")
    } else if !options.tls.allows_cuda_ipc() {
        let summary = format_args!(
            "UCX_TLS={tls} leaves out cuda_ipc, so GPU buffers are staged even within this host"
        );
        Finding::new(CHECK, Level::Info, summary).remedy("to use it, allow cuda_ipc in UCX_TLS")
    } else {
        Finding::new(CHECK, Level::Ok, format_args!("the driver has CUDA {major}.{minor}; GPUs: {count}"))
    }];
    if !rdma::ports().is_empty() {
        findings.push(gpu_direct(options, &survey.gpus));
    }
    findings
}

fn gpu_direct(options: &Options, gpus: &[cuda::GpuInfo]) -> Finding {
    const CHECK: &str = "GPUDirect RDMA";
    let has_module =
        ["nvidia_peermem", "nv_peer_mem"].iter().any(|name| Path::new("/sys/module").join(name).exists());
    let is_off = ucs::config::Table::entries(options)
        .iter()
        .any(|entry| entry.name == "IB_GPU_DIRECT_RDMA" && Ternary::parse(&entry.value) == Some(Ternary::No));
    if is_off {
        Finding::new(CHECK, Level::Info, "UCX_IB_GPU_DIRECT_RDMA turns it off")
            .remedy("to use it, unset that")
    } else if gpus.iter().all(|gpu| gpu.has_dma_buf || (gpu.has_peer_memory && has_module)) {
        Finding::new(CHECK, Level::Ok, "each GPU offers its memory to cards")
    } else {
        Finding::new(
            CHECK,
            Level::Warning,
            "a GPU has no dma-buf and no nvidia_peermem, so its buffers are staged",
        )
        .remedy("use NVIDIA's open kernel modules on Linux 5.12 or later, or run `modprobe nvidia_peermem`")
    }
}
