//! Device memory: telling it from the host's, and letting peers on this host copy from and to a region of it.
//!
//! Such a peer takes a seat among the context's [visitors](ucs::sys::visitors), and then looks at the region's label, a word
//! of shared memory that stands for its bounds and rights. Unmapping clears the label, and waits for the seats.

use std::sync::Arc;

use ucs::mem::{MemoryType, Span};
use ucs::sys::visitors::Visitors;
use ucs::{Result, Status};
use uct::cuda::{Cuda, Export};
use uct::device::{DeviceMemory, DeviceSpans};

use super::packed::PackedKey;
use super::shared::{Location, SharedMemory, View, this_host};
use super::{Context, Memory};

/// The length of the data behind a label, which nobody uses.
const LABEL_LEN: usize = 1;

impl Context {
    /// The types of memory that its buffers can be in.
    #[doc(alias = "ucp_context_query")]
    pub fn memory_types(&self) -> &'static [MemoryType] {
        if self.0.cuda.is_available() { &MemoryType::ALL } else { &[MemoryType::Host] }
    }

    /// Finds out where `spans` lie, for [`Source::on_device`](crate::raw::Source::on_device). `None` if they are all the
    /// host's. A caller that has `stated` that they are is believed.
    ///
    /// # Errors
    /// `Unsupported` for CUDA memory, found or stated, with no driver, no GPU or no `cuda` in `UCX_TLS`.
    pub fn locate(&self, spans: &[Span], stated: Option<MemoryType>) -> Result<Option<DeviceSpans>> {
        match stated {
            Some(MemoryType::Host) => Ok(None),
            Some(_) => self.find(spans)?.map_or_else(
                || self.0.cuda.require().and_then(|()| self.find(spans)),
                |found| Ok(Some(found)),
            ),
            None if uct::cuda::may_be_loaded() => self.find(spans),
            None => Ok(None),
        }
    }

    fn find(&self, spans: &[Span]) -> Result<Option<DeviceSpans>> {
        let mut found = None::<DeviceSpans>;
        for (index, &span) in spans.iter().enumerate().filter(|(_, span)| !span.is_empty()) {
            let memory = self.0.cuda.find(span.address())?.map(|it| it as Arc<dyn DeviceMemory>);
            if found.is_none() && memory.is_some() {
                let found = found.insert(DeviceSpans::default());
                spans[..index]
                    .iter()
                    .filter(|it| !it.is_empty())
                    .for_each(|&earlier| found.push(earlier, None));
            }
            if let Some(found) = &mut found {
                found.push(span, memory);
            }
        }
        Ok(found)
    }

    pub(crate) fn cuda(&self) -> &Cuda {
        &self.0.cuda
    }
}

/// The part of a key that CUDA IPC needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct IpcKey {
    pub export: Export,
    pub(super) label: Location,
    pub(super) visitors: Location,
}

/// The owner's side of that.
pub(super) struct Label {
    pub key: IpcKey,
    memory: SharedMemory,
}

impl Label {
    /// `None` unless peers may copy from or to `memory`, whose key is `packed`.
    pub fn new(context: &Context, memory: &Memory, packed: &PackedKey) -> Option<Self> {
        let (span, device) = memory.device.as_ref().filter(|_| !packed.access.is_empty())?.only()?;
        let (export, visitors) =
            (context.cuda().export(device.as_cuda()?, span)?, context.visitors_location()?);
        let memory = SharedMemory::new(&context.0.allocator, packed.mark_value(), LABEL_LEN, None, false)
            .inspect_err(|error| ucs::debug!("peers will stage their accesses to a CUDA region: {error}"))
            .ok()?;
        Some(Self { key: IpcKey { export, label: memory.location(), visitors }, memory })
    }

    pub fn revoke(&self) {
        self.memory.revoke();
    }
}

/// A peer's side of it.
pub(crate) struct IpcView {
    label: View,
    visitors: Visitors,
}

impl IpcView {
    /// `None` if the region is on another host or has been unmapped, or its label does not fit the key.
    pub fn open(packed: &PackedKey) -> Option<Self> {
        let IpcKey { label, visitors, .. } =
            **packed.ipc.as_ref().filter(|it| it.label.host == this_host())?;
        Some(Self {
            label: View::attach(label, packed.mark_value(), LABEL_LEN, false).ok()?,
            visitors: Visitors::open(visitors.pid, visitors.fd as i32, packed.context).ok()?,
        })
    }

    /// Runs `access` unless the region has been unmapped. An unmap meanwhile waits for it.
    pub fn visit(&self, packed: &PackedKey, access: impl Fn() -> Result<(), Status>) -> Result<(), Status> {
        let visit =
            || if self.label.holds(packed.mark_value()) { access() } else { Err(Status::InvalidAddress) };
        loop {
            match self.visitors.visit(packed.region, visit) {
                Some(result) => return result,
                None => std::thread::yield_now(),
            }
        }
    }
}
