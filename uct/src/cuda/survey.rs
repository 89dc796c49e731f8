//! What the host has of CUDA, and where. Nothing here makes a context.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use ucs::Result;

use super::abi::*;
use super::gpu::Primary;
use super::{Cuda, loader};

/// The driver and its GPUs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The major and minor version of CUDA that the driver has.
    pub version: (u32, u32),
    /// By ordinal. There is at least one.
    pub gpus: Vec<GpuInfo>,
}

/// One GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its model.
    pub name: String,
    /// Its place on the PCI bus.
    pub pci_address: String,
    /// Its memory, in bytes.
    pub memory: usize,
    /// Whether a card can reach that through a dma-buf.
    pub has_dma_buf: bool,
    /// Whether a card can reach it through `nvidia_peermem`, if that module is loaded.
    pub has_peer_memory: bool,
}

/// Loads the driver and asks it. It makes no context.
///
/// # Errors
/// `Unsupported` with no driver or no GPU, saying which.
pub fn survey() -> Result<Survey> {
    let driver = loader::initialise()?;
    // SAFETY: each call writes one value, or text within the room that it is given.
    unsafe {
        let describe = |ordinal| {
            let device = result(|device| driver.cuDeviceGet(device, ordinal))?;
            let has =
                |what| result(|it| driver.cuDeviceGetAttribute(it, what, device)).is_ok_and(|it| it != 0);
            Ok(GpuInfo {
                name: text(|room, len| driver.cuDeviceGetName(room, len, device))?,
                pci_address: text(|room, len| driver.cuDeviceGetPCIBusId(room, len, device))?,
                memory: result(|len| driver.cuDeviceTotalMem_v2(len, device))?,
                has_dma_buf: has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
                has_peer_memory: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            })
        };
        let version = result(|version| driver.cuDriverGetVersion(version))?.unsigned_abs();
        let gpus =
            (0..result(|count| driver.cuDeviceGetCount(count))?).map(describe).collect::<Result<_>>()?;
        Ok(Survey { version: (version / 1000, version % 1000 / 10), gpus })
    }
}

impl Cuda {
    /// The PCI address of the GPU of the calling thread's context, or else of the first that the application uses. It
    /// loads no driver, and makes no context.
    pub fn pci_address_in_use(&self) -> Option<String> {
        let driver = loader::loaded().filter(|_| self.tls.allows_cuda())?;
        // SAFETY: each call writes one value, or text within the room that it is given.
        unsafe {
            let current = result(|device| driver.cuCtxGetDevice(device)).ok();
            let device = current.or_else(|| Primary::first_active(driver).ok()?)?;
            text(|room, len| driver.cuDeviceGetPCIBusId(room, len, device)).ok()
        }
    }
}

fn text(call: impl FnOnce(*mut c_char, c_int) -> Result<(), Failure>) -> Result<String, Failure> {
    let mut room = [0_u8; 256];
    call(room.as_mut_ptr().cast(), room.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&room).unwrap_or_default().to_string_lossy().into_owned())
}
