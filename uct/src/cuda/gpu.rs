//! One of the application's CUDA contexts, and the streams and events that we keep in it.
//!
//! The application may destroy a context before it ends us, as `cudaDeviceReset` does. All that we had in it is then gone,
//! and is not touched again.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::{process, ptr};

use parking_lot::Mutex;
use ucs::mem::Span;
use ucs::{Result, Status};

use super::abi::*;
use super::pinned::Pool;
use crate::device::{CopyKind, DeviceCopy};

/// No more events than this are kept for later copies.
const MOST_SPARE_EVENTS: usize = 256;

pub(super) struct Gpu {
    pub driver: &'static Driver,
    pub device: CUdevice,
    context: CUcontext,
    /// The address of a byte that goes with the context, and what the driver says of it until then. The driver may be asked
    /// about any address, but not about a context that has been destroyed.
    witness: (usize, [u64; 2]),
    maker: u32,
    /// Whether the context has each `cudaMemcpy` end before it returns.
    pub syncs_memops: bool,
    /// By [`CopyKind`], so that copies in the two directions overlap.
    streams: [CUstream; 3],
    spare_events: Mutex<Vec<CUevent>>,
    pub pinned: Mutex<Pool>,
    /// Last, since it may destroy the context.
    pub primary: OnceLock<Primary>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// A reference to a device's primary context, which makes that if there is none.
pub(super) struct Primary {
    driver: &'static Driver,
    device: CUdevice,
    pub context: CUcontext,
    maker: u32,
}

impl Primary {
    pub fn retain(driver: &'static Driver, device: CUdevice) -> Result<Self, Failure> {
        // SAFETY: the call writes a handle.
        let context = result(|context| unsafe { driver.cuDevicePrimaryCtxRetain(context, device) })?;
        Ok(Self { driver, device, context, maker: process::id() })
    }

    pub fn is_active(driver: &'static Driver, device: CUdevice) -> Result<bool, Failure> {
        // SAFETY: the call writes two numbers.
        result(|is_active| unsafe { driver.cuDevicePrimaryCtxGetState(device, &mut 0, is_active) })
            .map(|is_active: c_int| is_active != 0)
    }

    /// The first GPU that the application uses.
    pub fn first_active(driver: &'static Driver) -> Result<Option<CUdevice>, Failure> {
        // SAFETY: the call writes a number.
        for device in (0..).map_while(|ordinal| result(|it| unsafe { driver.cuDeviceGet(it, ordinal) }).ok())
        {
            if Self::is_active(driver, device)? {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        if self.maker == process::id() {
            // SAFETY: it gives back the reference that `retain` took.
            _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}

/// Keeps a context current on this thread. The thread's calls then disturb no capture of a graph, either.
pub(super) struct Current {
    driver: &'static Driver,
    earlier_mode: Option<u32>,
}

impl Current {
    /// # Safety
    /// `context` has not been destroyed.
    unsafe fn push(driver: &'static Driver, context: CUcontext) -> Result<Self, Failure> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context lives, and the second call swaps a number.
        unsafe {
            driver.cuCtxPushCurrent_v2(context)?;
            let earlier_mode = driver.cuThreadExchangeStreamCaptureMode(&raw mut mode).ok().map(|()| mode);
            Ok(Self { driver, earlier_mode })
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: these undo what `push` did on this thread.
        unsafe {
            self.earlier_mode
                .iter_mut()
                .for_each(|mode| _ = self.driver.cuThreadExchangeStreamCaptureMode(mode));
            _ = result(|context| self.driver.cuCtxPopCurrent_v2(context));
        }
    }
}

fn identify(driver: &'static Driver, address: usize) -> Result<[u64; 2], Failure> {
    driver.attributes(address, [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_BUFFER_ID])
}

/// Has each `cudaMemcpy` in the current context end before it returns, since our streams do not wait for the application's.
pub(super) fn sync_memops(driver: &'static Driver) -> Result<(), Failure> {
    // SAFETY: the first call writes a number, and the second takes one.
    unsafe {
        let flags = result(|flags| driver.cuCtxGetFlags(flags))?;
        if flags & CU_CTX_SYNC_MEMOPS == 0 {
            driver.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS)
        } else {
            Ok(())
        }
    }
}

impl Gpu {
    /// # Safety
    /// `context` has not been destroyed.
    pub unsafe fn new(driver: &'static Driver, context: CUcontext) -> Result<Self, Failure> {
        // SAFETY: the context is current, and each call writes one value.
        unsafe {
            let _current = Current::push(driver, context)?;
            let device = result(|device| driver.cuCtxGetDevice(device))?;
            let byte = result(|at| driver.cuMemHostAlloc(at, 1, 0))?.expose_provenance();
            let mut gpu = Self {
                driver,
                device,
                context,
                witness: (byte, identify(driver, byte)?),
                maker: process::id(),
                syncs_memops: sync_memops(driver).is_ok(),
                streams: Default::default(),
                spare_events: Mutex::default(),
                pinned: Mutex::default(),
                primary: OnceLock::new(),
            };
            for stream in &mut gpu.streams {
                *stream = result(|stream| driver.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING))?;
            }
            Ok(gpu)
        }
    }

    pub fn is_alive(&self) -> bool {
        identify(self.driver, self.witness.0).is_ok_and(|said| said == self.witness.1)
    }

    /// Makes it current, for work on memory that lives in it.
    pub fn enter(&self) -> Result<Current, Failure> {
        // SAFETY: whoever has promised us the memory has promised its context.
        unsafe { Current::push(self.driver, self.context) }
    }

    /// The same for cleaning up, unless there is nothing left to clean up in this process.
    pub fn enter_if_alive(&self) -> Option<Current> {
        (self.maker == process::id() && self.is_alive()).then(|| self.enter().ok())?
    }

    /// Queues `work` on the stream for `kind`.
    pub fn start(
        self: &Arc<Self>,
        kind: CopyKind,
        work: impl FnOnce(CUstream) -> Result<(), Failure>,
    ) -> Result<Work, Failure> {
        let (_current, driver, stream) = (self.enter()?, self.driver, self.streams[kind as usize]);
        // SAFETY: the context is current, and the call writes a handle.
        let create = || result(|event| unsafe { driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING) });
        let spare = self.spare_events.lock().pop();
        let mut started =
            Work { gpu: self.clone(), kind, event: spare.map_or_else(create, Ok)?, end: Some(Ok(())) };
        // SAFETY: the event and the stream are this context's.
        let record = |()| unsafe { driver.cuEventRecord(started.event, stream) };
        work(stream).and_then(record).inspect_err(|_| self.drain(kind))?;
        started.end = None;
        Ok(started)
    }

    /// Waits until a stream is idle, or its context has failed for good. Each copy reports its own failure.
    pub fn drain(&self, kind: CopyKind) {
        if let Some(_current) = self.enter_if_alive() {
            // SAFETY: the stream is this context's.
            _ = unsafe { self.driver.cuStreamSynchronize(self.streams[kind as usize]) };
        }
    }

    /// # Safety
    /// As for [`DeviceMemory::start_copy`](crate::device::DeviceMemory::start_copy).
    pub unsafe fn copy(self: &Arc<Self>, kind: CopyKind, pairs: &[(Span, Span)]) -> Result<Work, Failure> {
        self.start(kind, |stream| {
            // SAFETY: the caller leaves both spans alone until the work is over.
            pairs.iter().try_for_each(|(to, from)| unsafe {
                self.driver.cuMemcpyAsync(to.address() as u64, from.address() as u64, from.len(), stream)
            })
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(_current) = self.enter_if_alive() else { return };
        // SAFETY: they are this context's, and all work holds the `Gpu`, so none is in use.
        unsafe {
            self.spare_events.get_mut().iter().for_each(|&event| _ = self.driver.cuEventDestroy_v2(event));
            self.streams
                .iter()
                .filter(|it| !it.is_null())
                .for_each(|&it| _ = self.driver.cuStreamDestroy_v2(it));
            self.pinned.get_mut().unregister(self.driver);
            _ = self.driver.cuMemFreeHost(ptr::with_exposed_provenance_mut(self.witness.0));
        }
    }
}

/// What has been queued on a stream, and the event that follows it there.
pub(super) struct Work {
    gpu: Arc<Gpu>,
    kind: CopyKind,
    event: CUevent,
    end: Option<Result<(), Status>>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Work {}

impl DeviceCopy for Work {
    fn poll(&mut self) -> Option<Result<(), Status>> {
        if self.end.is_none() {
            // SAFETY: the event is that context's.
            self.end = match self
                .gpu
                .enter()
                .and_then(|_current| unsafe { self.gpu.driver.cuEventQuery(self.event) })
            {
                Ok(()) => Some(Ok(())),
                Err(failure) if failure.code == CUDA_ERROR_NOT_READY => None,
                Err(failure) => {
                    ucs::error!("a copy on GPU {} has not ended well: {failure}", self.gpu.device);
                    self.gpu.drain(self.kind);
                    Some(Err(failure.status()))
                }
            };
        }
        self.end
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        _ = self.wait();
        let mut spare = self.gpu.spare_events.lock();
        if spare.len() < MOST_SPARE_EVENTS {
            spare.push(self.event);
        } else if let Some(_current) = self.gpu.enter_if_alive() {
            // SAFETY: the event is that context's, and nothing waits for it.
            _ = unsafe { self.gpu.driver.cuEventDestroy_v2(self.event) };
        }
    }
}
