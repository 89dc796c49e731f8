//! Telling CUDA memory from the host's, and allocating some.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ucs::mem::{MemoryType, Span, protection};
use ucs::{Error, Result, Status};

use super::abi::*;
use super::gpu::{Gpu, Primary};
use super::pinned::Pinned;
use super::{Cuda, loader};
use crate::device::{CopyKind, DeviceCopy, DeviceMemory, Fragment};

/// Where a buffer has come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// `cuMemAlloc`.
    Plain,
    Managed,
    /// A stream-ordered pool.
    Pooled,
    /// `cuMemMap`. Other pages can be mapped at any part of it.
    Virtual,
}

/// One CUDA buffer, for as long as it has not been freed.
pub struct Allocation {
    pub(super) gpu: Arc<Gpu>,
    pub(super) kind: Kind,
    id: u64,
    /// An address that had this id.
    address: usize,
    span: Span,
    /// Since the last sweep.
    was_used: AtomicBool,
    /// What other processes open it by, unless the driver has refused.
    pub(super) handle: OnceLock<Option<CUipcMemHandle>>,
    #[cfg(feature = "ib")]
    pub(crate) registrations: crate::ib::gpu_direct::Registrations,
}

impl Cuda {
    /// The buffer that holds the byte at `address`, or `None` for host memory, pinned or not.
    ///
    /// # Errors
    /// If `UCX_TLS` leaves out CUDA memory and the CPU cannot touch this, or the driver fails.
    pub fn find(&self, address: usize) -> Result<Option<Arc<Allocation>>> {
        let Some(driver) = loader::loaded() else { return Ok(None) };
        let wanted = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_BUFFER_ID];
        match driver.attributes(address, wanted) {
            Ok([kind, id]) if kind == CU_MEMORYTYPE_DEVICE.into() => self.find_buffer(driver, address, id),
            Ok(_) => Ok(None),
            Err(failure) => match failure.code {
                CUDA_ERROR_NOT_INITIALIZED | CUDA_ERROR_STUB_LIBRARY | CUDA_ERROR_NO_DEVICE => Ok(None),
                // Messages from host memory go on when the GPU has failed, or the driver has shut down.
                _ if is_accessible(address) => Ok(None),
                CUDA_ERROR_DEINITIALIZED => Err(Error::from(failure).context("CUDA has shut down")),
                _ => Err(Error::from(failure).context(format!("cannot tell what memory {address:#x} is"))),
            },
        }
    }

    #[inline(never)]
    fn find_buffer(
        &self,
        driver: &'static Driver,
        address: usize,
        id: u64,
    ) -> Result<Option<Arc<Allocation>>> {
        let known = self.caches.lock().allocations.get(&id).cloned();
        // Pools and mappings outlive the context that copies them.
        let has_context =
            |it: &Allocation| matches!(it.kind, Kind::Plain | Kind::Managed) || it.gpu.is_alive();
        if let Some(known) = known.filter(|it| it.span.contains(byte_at(address)) && has_context(it)) {
            known.was_used.store(true, Ordering::Relaxed);
            return Ok(Some(known));
        }
        let wanted = [
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let [context, ordinal, is_managed, pool, start, len] = driver.attributes(address, wanted)?;
        let kind = match (is_managed, pool, context) {
            (1.., ..) if !self.tls.allows_cuda() => return Ok(None),
            (1.., ..) => Kind::Managed,
            (_, 1.., _) => Kind::Pooled,
            (.., 0) => Kind::Virtual,
            _ => Kind::Plain,
        };
        self.check_allowed()?;
        let gpu = match context {
            0 => self.gpu_for_memory_on(driver, ordinal as i32)?,
            _ => self.gpu(driver, ptr::with_exposed_provenance_mut(context as usize))?,
        };
        if !gpu.syncs_memops && kind == Kind::Plain {
            let (_current, yes) = (gpu.enter()?, ptr::from_ref(&1_u32).cast());
            // SAFETY: the call reads a number.
            unsafe { driver.cuPointerSetAttribute(yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address as u64) }?;
        }
        let allocation = Arc::new(Allocation {
            gpu,
            kind,
            id,
            address,
            span: Span::new(ptr::with_exposed_provenance_mut(start as usize), len as usize),
            was_used: true.into(),
            handle: OnceLock::new(),
            #[cfg(feature = "ib")]
            registrations: Default::default(),
        });
        let _replaced = self.caches.lock().allocations.insert(id, allocation.clone());
        self.keep_swept();
        Ok(Some(allocation))
    }

    /// What we keep in a context that lives.
    fn gpu(&self, driver: &'static Driver, context: CUcontext) -> Result<Arc<Gpu>, Failure> {
        let known = self.caches.lock().gpus.get(&context.addr()).cloned();
        if let Some(gpu) = known.filter(|gpu| gpu.is_alive()) {
            return Ok(gpu);
        }
        // SAFETY: the driver has just named the context.
        let gpu = Arc::new(unsafe { Gpu::new(driver, context) }?);
        let _replaced = self.caches.lock().gpus.insert(context.addr(), gpu.clone());
        Ok(gpu)
    }

    fn primary(&self, driver: &'static Driver, device: CUdevice) -> Result<Arc<Gpu>, Failure> {
        let primary = Primary::retain(driver, device)?;
        self.gpu(driver, primary.context).inspect(|gpu| _ = gpu.primary.set(primary))
    }

    fn current(&self, driver: &'static Driver) -> Result<Option<Arc<Gpu>>, Failure> {
        // SAFETY: the call writes a handle.
        let context = result(|context| unsafe { driver.cuCtxGetCurrent(context) })?;
        (!context.is_null()).then(|| self.gpu(driver, context)).transpose()
    }

    /// A context for memory that belongs to none. One is made only if the application has none that could serve.
    fn gpu_for_memory_on(&self, driver: &'static Driver, ordinal: i32) -> Result<Arc<Gpu>> {
        let device = device_at(driver, ordinal)?;
        if !Primary::is_active(driver, device)?
            && let Some(current) = self.current(driver)?
        {
            return Ok(current);
        }
        Ok(self.primary(driver, device)?)
    }

    /// The calling thread's context, or else that of the first GPU that the application uses.
    fn gpu_in_use(&self, driver: &'static Driver) -> Result<Arc<Gpu>> {
        if let Some(current) = self.current(driver)? {
            return Ok(current);
        }
        let none = || Error::new(Status::NoDevice, "the process has no CUDA context, so choose a GPU first");
        Ok(self.primary(driver, Primary::first_active(driver)?.ok_or_else(none)?)?)
    }

    /// `len` zeroed bytes, at least one, on the GPU with this `ordinal` or else on the one that is in use.
    ///
    /// # Errors
    /// `NoMemory`, or why there is no such GPU.
    pub fn allocate(&self, len: usize, is_managed: bool, ordinal: Option<usize>) -> Result<Allocated> {
        self.check_allowed()?;
        let driver = loader::initialise()?;
        let gpu = match ordinal {
            Some(ordinal) => {
                self.primary(driver, device_at(driver, ordinal.try_into().unwrap_or(i32::MAX))?)?
            }
            None => self.gpu_in_use(driver)?,
        };
        let _current = gpu.enter()?;
        // SAFETY: each call writes an address.
        let address = result(|at| unsafe {
            if is_managed {
                driver.cuMemAllocManaged(at, len, CU_MEM_ATTACH_GLOBAL)
            } else {
                driver.cuMemAlloc_v2(at, len)
            }
        })
        .map_err(|failure| {
            Error::from(failure).context(format!("cannot allocate {len} bytes on GPU {}", gpu.device))
        })?;
        let allocated =
            Allocated { gpu, span: Span::new(ptr::with_exposed_provenance_mut(address as usize), len) };
        // SAFETY: the bytes are new, and the work is waited for.
        let clear = |stream| unsafe { driver.cuMemsetD8Async(address, 0, len, stream) };
        allocated.gpu.start(CopyKind::ToDevice, clear)?.wait()?;
        Ok(allocated)
    }
}

fn device_at(driver: &'static Driver, ordinal: i32) -> Result<CUdevice> {
    // SAFETY: the call writes a number.
    result(|device| unsafe { driver.cuDeviceGet(device, ordinal) })
        .map_err(|failure| Error::new(Status::NoDevice, format!("there is no GPU {ordinal}: {failure}")))
}

fn byte_at(address: usize) -> Span {
    Span::new(ptr::with_exposed_provenance_mut(address), 1)
}

fn is_accessible(address: usize) -> bool {
    protection::allowed(byte_at(address)).is_ok_and(|access| !access.is_empty())
}

impl Allocation {
    /// Its addresses. For a virtual-memory mapping, they are all that were reserved with it.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The ordinal of the GPU whose context copies it.
    pub fn gpu(&self) -> usize {
        self.gpu.device as usize
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// Whether it has been freed. Nobody may ask that of a pool's memory, which is stale once it is idle from call to call.
    pub(super) fn is_stale(&self) -> bool {
        if self.kind == Kind::Pooled {
            return !self.was_used.swap(false, Ordering::Relaxed);
        }
        let id = self.gpu.driver.attributes(self.address, [CU_POINTER_ATTRIBUTE_BUFFER_ID]);
        !id.is_ok_and(|[id]| id == self.id && id != 0)
    }

    /// Whether its id stands for the same pages throughout, for as long as it lives.
    #[cfg(feature = "ib")]
    pub(crate) fn has_fixed_pages(&self) -> bool {
        self.kind != Kind::Virtual
    }

    /// A dma-buf of the pages that hold `span`, and where that starts in it.
    ///
    /// # Errors
    /// If the GPU, its driver or this kind of memory has none.
    pub fn dma_buf(&self, span: Span) -> Result<(OwnedFd, usize)> {
        let (page, driver, _current) = (rustix::param::page_size(), self.gpu.driver, self.gpu.enter()?);
        let offset = span.address() % page;
        let (start, len) = ((span.address() - offset) as u64, (offset + span.len()).next_multiple_of(page));
        // SAFETY: the call writes a descriptor, which is then ours.
        unsafe {
            let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
            let fd =
                result(|fd: *mut i32| driver.cuMemGetHandleForAddressRange(fd.cast(), start, len, kind, 0))?;
            Ok((OwnedFd::from_raw_fd(fd), offset))
        }
    }
}

impl DeviceMemory for Allocation {
    fn memory_type(&self) -> MemoryType {
        match self.kind {
            Kind::Plain | Kind::Virtual => MemoryType::Cuda,
            Kind::Managed | Kind::Pooled => MemoryType::CudaManaged,
        }
    }

    fn is_host_accessible(&self) -> bool {
        self.kind == Kind::Managed
    }

    fn pinned_fragment(&self, len: usize) -> Option<Arc<dyn Fragment>> {
        Some(Arc::new(Pinned::take(&self.gpu, len)?))
    }

    unsafe fn start_copy(
        &self,
        kind: CopyKind,
        pairs: &[(Span, Span)],
    ) -> Result<Box<dyn DeviceCopy>, Status> {
        // SAFETY: the caller leaves the spans alone until the copy has been dropped.
        match unsafe { self.gpu.copy(kind, pairs) } {
            Ok(work) => Ok(Box::new(work)),
            Err(failure) => {
                let len = pairs.iter().map(|(to, _)| to.len()).sum::<usize>();
                let (to, from) =
                    pairs.first().map_or_else(Default::default, |(to, from)| (to.as_ptr(), from.as_ptr()));
                ucs::error!(
                    "cannot copy {len} bytes from {from:p} to {to:p} on GPU {}: {failure}",
                    self.gpu()
                );
                Err(failure.status())
            }
        }
    }

    fn synchronize(&self) {
        for kind in [CopyKind::ToHost, CopyKind::ToDevice, CopyKind::BetweenDevices] {
            self.gpu.drain(kind);
        }
    }

    fn as_cuda(&self) -> Option<&Allocation> {
        Some(self)
    }
}

/// CUDA memory of our own, which is freed when this is dropped.
pub struct Allocated {
    gpu: Arc<Gpu>,
    span: Span,
}

impl Allocated {
    /// Its addresses.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let Some(_current) = self.gpu.enter_if_alive() else { return };
        // SAFETY: the memory is this value's.
        if let Err(failure) = unsafe { self.gpu.driver.cuMemFree_v2(self.span.address() as u64) } {
            ucs::warn!("cannot free {} bytes on GPU {}: {failure}", self.span.len(), self.gpu.device);
        }
    }
}
