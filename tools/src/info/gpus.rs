//! The part of `-d` about CUDA: the driver and each GPU, or why there is none.

use ucs::config::{Size, Value};
use uct::cuda::{self, GpuInfo};
use uct::setup::Tls;

use super::section::Section;

pub fn list(tls: &Tls) -> Section {
    let section = Section::default().comment("");
    let survey = match cuda::Cuda::new(tls).require().and_then(|()| cuda::survey()) {
        Ok(survey) => survey,
        // Scripts search for "cuda" to learn that there is support.
        Err(_) => return section.comment("No GPU memory; --doctor says why").list("gpus", []),
    };
    let transports = ["cuda_copy"].into_iter().chain(tls.allows_cuda_ipc().then_some("cuda_ipc"));
    let transports = transports.map(|name| {
        Section::default().comment(format_args!("{:>14}: {name}", "Transport")).value("transport", name)
    });
    section
        .comment("Memory domain: cuda")
        .fact("driver", "driver", format!("CUDA {}.{}", survey.version.0, survey.version.1))
        .fact("memory_types", "memory types", "host, cuda, cuda-managed")
        .list("transports", transports)
        .list("gpus", survey.gpus.iter().enumerate().map(gpu))
}

fn gpu((ordinal, gpu): (usize, &GpuInfo)) -> Section {
    let ways = [(gpu.has_dma_buf, "dma-buf"), (gpu.has_peer_memory, "nvidia_peermem")];
    let ways = Vec::from_iter(ways.into_iter().filter(|way| way.0).map(|way| way.1));
    let text = if ways.is_empty() { "no".to_owned() } else { format!("by {}", ways.join(" or ")) };
    Section::default()
        .comment("")
        .fact("ordinal", "GPU", ordinal)
        .fact("name", "model", gpu.name.as_str())
        .fact("pci_address", "PCI address", gpu.pci_address.as_str())
        .shown("memory_bytes", gpu.memory, "memory", Size(gpu.memory >> 20 << 20).print())
        .shown("gpu_direct", ways, "GPUDirect RDMA", text)
}
