//! Reaching the CUDA memory of another process of this host, and the cache of the handles that are open for that.
//!
//! A handle is known by its process and buffer id. An open one keeps its memory from being given back, so it is closed once
//! it has gone unused from one sweep to the next, or its owner has another buffer at that address.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::{process, ptr};

use hashbrown::HashMap;
use ucs::mem::Span;
use ucs::sys::host::{self, Locality};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::*;
use super::allocation::Kind;
use super::gpu::Gpu;
use super::{Allocation, Cuda};

/// What lets a worker on this host reach a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Export {
    host: U64,
    process: U64,
    buffer: U64,
    base: U64,
    len: U64,
    /// Zeros if only its own process can reach it.
    handle: [u8; CU_IPC_HANDLE_SIZE as usize],
}

impl Export {
    /// Appends it to `out`.
    pub fn pack(&self, out: &mut Vec<u8>) {
        out.extend(self.as_bytes());
    }

    /// Takes one off the front of `bytes`.
    pub fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes.split_off(..size_of::<Self>())?).ok()
    }

    fn end(&self) -> u64 {
        self.base.get().saturating_add(self.len.get())
    }
}

/// Numbers for this kernel and for this process, whatever their namespaces.
fn here() -> (u64, u64) {
    static NUMBERS: LazyLock<(u128, [u8; 8])> = LazyLock::new(|| (Locality::here().boot, host::secret()));
    let (boot, secret) = *NUMBERS;
    ((boot >> 64) as u64 ^ boot as u64, u64::from_ne_bytes(secret) ^ u64::from(process::id()))
}

/// Part of an exported buffer, at addresses of this process. They stay valid for as long as this lives.
#[derive(Clone)]
pub struct Import {
    span: Span,
    _opened: Option<Arc<Opened>>,
}

impl Import {
    /// Its addresses.
    pub fn span(&self) -> Span {
        self.span
    }
}

struct Opened {
    gpu: Arc<Gpu>,
    span: Span,
}

impl Opened {
    fn new(gpu: &Arc<Gpu>, export: &Export) -> Result<Self, Failure> {
        let (driver, _current, handle) = (gpu.driver, gpu.enter()?, CUipcMemHandle(export.handle));
        // SAFETY: each call writes numbers, and the driver checks the handle.
        unsafe {
            let base =
                result(|at| driver.cuIpcOpenMemHandle_v2(at, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))?;
            let start = ptr::with_exposed_provenance_mut(base as usize);
            let (mut opened, mut first) = (Self { gpu: gpu.clone(), span: Span::new(start, 0) }, 0);
            // The length that the peer has stated is not trusted.
            let len = result(|len| driver.cuMemGetAddressRange_v2(&raw mut first, len, base))?;
            opened.span = Span::new(start, (first + len as u64).saturating_sub(base) as usize);
            Ok(opened)
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(_current) = self.gpu.enter_if_alive() {
            // SAFETY: `new` opened it in that context, and each copy holds an `Import`.
            _ = unsafe { self.gpu.driver.cuIpcCloseMemHandle(self.span.address() as u64) };
        }
    }
}

pub(super) struct Entry {
    export: Export,
    /// Kept so that no other gets its address, which is in the entry's key.
    gpu: Arc<Gpu>,
    /// `None` if the driver has refused.
    opened: Option<Arc<Opened>>,
    was_used: bool,
}

/// For each of our contexts and each other process, that process's buffers by their addresses there. None overlap.
#[derive(Default)]
pub(super) struct Handles(HashMap<(usize, u64), BTreeMap<u64, Entry>>);

impl Handles {
    fn of(&mut self, gpu: &Arc<Gpu>, export: &Export) -> &mut BTreeMap<u64, Entry> {
        self.0.entry((Arc::as_ptr(gpu).addr(), export.process.get())).or_default()
    }

    fn get(&mut self, gpu: &Arc<Gpu>, export: &Export) -> Option<Option<Arc<Opened>>> {
        let entry = self.of(gpu, export).get_mut(&export.base.get()).filter(|it| it.export == *export)?;
        // A refusal may pass, and so is forgotten in time.
        entry.was_used |= entry.opened.is_some();
        Some(entry.opened.clone())
    }

    /// Takes out the buffers that `export` has taken the place of.
    fn take_replaced(&mut self, gpu: &Arc<Gpu>, export: &Export) -> Vec<Entry> {
        let buffers = self.of(gpu, export);
        let earlier =
            buffers.range(..export.end()).rev().take_while(|(_, it)| it.export.end() > export.base.get());
        let bases: Vec<_> = earlier.map(|(&base, _)| base).collect();
        bases.iter().filter_map(|base| buffers.remove(base)).collect()
    }

    fn insert(&mut self, entry: Entry) -> Option<Entry> {
        self.of(&entry.gpu, &entry.export).insert(entry.export.base.get(), entry)
    }

    /// Takes out those that have not been used since the last call.
    pub fn take_idle(&mut self) -> Vec<Entry> {
        let is_idle = |_: &u64, entry: &mut Entry| !std::mem::take(&mut entry.was_used);
        let idle = self.0.values_mut().flat_map(|buffers| buffers.extract_if(.., is_idle));
        let idle = idle.map(|(_, entry)| entry).collect();
        self.0.retain(|_, buffers| !buffers.is_empty());
        idle
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Cuda {
    /// What lets others reach `span` of `allocation`, if `UCX_TLS` allows that.
    pub fn export(&self, allocation: &Allocation, span: Span) -> Option<Export> {
        let (whole, (host, process)) = (allocation.span(), here());
        if !self.tls.allows_cuda_ipc() || !whole.contains(span) {
            return None;
        }
        let get_handle = || {
            let (gpu, mut handle) = (&allocation.gpu, CUipcMemHandle([0; _]));
            // SAFETY: the call writes a handle.
            let get =
                |_current| unsafe { gpu.driver.cuIpcGetMemHandle(&raw mut handle, whole.address() as u64) };
            let got = (allocation.kind == Kind::Plain).then(|| gpu.enter().and_then(get))?;
            got.inspect_err(|failure| ucs::debug!("a CUDA buffer will be staged: {failure}"))
                .ok()
                .map(|()| handle)
        };
        Some(Export {
            host: host.into(),
            process: process.into(),
            buffer: allocation.id().into(),
            base: (whole.address() as u64).into(),
            len: (whole.len() as u64).into(),
            handle: allocation.handle.get_or_init(get_handle).map_or([0; _], |handle| handle.0),
        })
    }

    /// The `len` bytes at the exporter's `address`, for copies from or to `local`. `None` if they have to be staged.
    pub fn import(
        &self,
        export: &Export,
        (address, len): (u64, usize),
        local: &Allocation,
    ) -> Option<Import> {
        let (host, process) = here();
        let offset = address.checked_sub(export.base.get())? as usize;
        if !self.tls.allows_cuda_ipc() || export.host != host {
            return None;
        } else if export.process == process {
            let own = self.find(address as usize).ok()?.filter(|own| export.buffer == own.id())?;
            let offset = (address as usize).checked_sub(own.span().address())?;
            return Some(Import { span: own.span().get(offset, len)?, _opened: None });
        }
        let opened = self.open(&local.gpu, export)?;
        Some(Import { span: opened.span.get(offset, len)?, _opened: Some(opened) })
    }

    fn open(&self, gpu: &Arc<Gpu>, export: &Export) -> Option<Arc<Opened>> {
        if export.handle == [0; _] {
            return None;
        } else if let Some(known) = self.caches.lock().handles.get(gpu, export) {
            return known;
        }
        // First, since the driver refuses a buffer whose predecessor is still open.
        let replaced = self.caches.lock().handles.take_replaced(gpu, export);
        drop(replaced);
        let opened = Opened::new(gpu, export)
            .inspect_err(|failure| ucs::debug!("a peer's CUDA buffer will be staged: {failure}"))
            .ok()
            .map(Arc::new);
        let entry = Entry { export: *export, gpu: gpu.clone(), opened: opened.clone(), was_used: true };
        let _raced = self.caches.lock().handles.insert(entry);
        self.keep_swept();
        opened
    }
}
