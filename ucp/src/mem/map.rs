//! Making regions: where the pages come from, and which rights they get.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::OnceLock;

use rustix::mm::{Advice, madvise};
use ucs::mem::protection::{self, Reserved};
use ucs::mem::{Access, MemoryType, Span};
use ucs::sys::memfd::Mapping;
use ucs::{Error, Result, Status};
use uct::device::{DeviceMemory, DeviceSpans};
use uct::{Md, RegisterFlags, RegisterRequest, Registration};

use super::region::{Backing, Local, Owner};
use super::shared::SharedMemory;
use super::{Context, Memory, Region, random_id};

/// How to map memory.
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "ucp_mem_map_params_t")]
#[must_use]
pub struct MapOptions {
    access: Option<Access>,
    flags: RegisterFlags,
    device_atomics: bool,
    huge_pages: bool,
    address: Option<usize>,
    memory_type: Option<MemoryType>,
    gpu: Option<usize>,
    no_atomics: bool,
}

impl MapOptions {
    /// Every right that the pages allow, ordered writes, and atomics on CPUs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Exactly these rights. Mapping fails if the pages do not allow them.
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }

    /// Leaves out [`Access::REMOTE_ATOMIC`], whatever other rights there are.
    pub fn without_atomics(self) -> Self {
        Self { no_atomics: true, ..self }
    }

    /// What [`Context::allocate`] allocates. [`Context::map_raw`] finds out by itself, unless this says that it is the host's.
    pub fn memory_type(self, memory_type: MemoryType) -> Self {
        Self { memory_type: Some(memory_type), ..self }
    }

    /// Makes [`Context::allocate`] take CUDA memory on the GPU with this ordinal, in its primary context. Otherwise such
    /// memory goes in the calling thread's context.
    #[doc(alias = "DeviceBuffer", alias = "cuMemAlloc")]
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { gpu: Some(ordinal), memory_type: self.memory_type.or(Some(MemoryType::Cuda)), ..self }
    }

    /// Lets a device land writes out of order, which can be faster. A fence then costs a flush.
    pub fn relaxed_ordering(mut self, relaxed: bool) -> Self {
        self.flags.set(RegisterFlags::RELAXED_ORDERING, relaxed);
        self
    }

    /// Has relaxed ordering where `UCX_IB_PCI_RELAXED_ORDERING` asks for it, or leaves it to a processor that gains by it.
    pub fn ordering_as_configured(mut self) -> Self {
        self.flags |= RegisterFlags::RELAXED_IF_CONFIGURED;
        self
    }

    /// Pins no pages until they are touched, where the device can.
    pub fn on_demand(mut self, on_demand: bool) -> Self {
        self.flags.set(RegisterFlags::ON_DEMAND, on_demand);
        self
    }

    /// Has a device run the region's atomic operations, which are then 64 bits wide only. Peers with a
    /// connection to the device need no help from this process; all others' operations go through it too.
    pub fn device_atomics(self, device_atomics: bool) -> Self {
        Self { device_atomics, ..self }
    }

    /// Makes [`Context::allocate`] ask for transparent huge pages, which make scattered accesses cheaper.
    /// It is only advice: the kernel may have none to give. A region with remote rights takes them at once.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// Makes [`Context::allocate`] use this page-aligned address, or fail if anything is there.
    pub fn at(self, address: usize) -> Self {
        Self { address: Some(address), ..self }
    }
}

impl Context {
    /// A region of `len` new, zeroed bytes. Peers on this host reach host memory with plain loads and stores.
    ///
    /// # Errors
    /// If the memory, or the address asked for, cannot be had. For CUDA memory with no driver or no GPU, it says which.
    #[doc(alias = "UCP_MEM_MAP_ALLOCATE")]
    pub fn allocate(&self, len: usize, options: MapOptions) -> Result<Region> {
        if let Some(memory_type) = options.memory_type.filter(|&it| it != MemoryType::Host) {
            return self.allocate_on_gpu(len, memory_type, options);
        }
        let (id, access) = (random_id(), rights(Span::EMPTY, Access::all(), options)?);
        let (span, backing) = if len == 0 {
            (Span::EMPTY, Backing::Borrowed)
        } else if access.intersects(Access::REMOTE) || options.address.is_some() {
            let shared = SharedMemory::new(&self.0.allocator, id, len, options.address, options.huge_pages)?;
            (shared.span(), Backing::Shared(shared))
        } else {
            let mapping = Mapping::anonymous(len)?;
            (mapping.span(), Backing::Owned { _owner: Owner::new(mapping) })
        };
        if options.huge_pages {
            // SAFETY: the pages are the new region's, and this advice changes none of their bytes.
            _ = unsafe { madvise(span.as_ptr().cast(), span.len(), Advice::LinuxHugepage) };
        }
        self.region(id, (span, None, None), access, backing, options)
    }

    fn allocate_on_gpu(&self, len: usize, memory_type: MemoryType, options: MapOptions) -> Result<Region> {
        if options.address.is_some() {
            return Err(Error::new(
                Status::Unsupported,
                "CUDA memory cannot be allocated at a given address",
            ));
        }
        let allocated =
            self.cuda().allocate(len.max(1), memory_type == MemoryType::CudaManaged, options.gpu)?;
        let (span, mut device) = (allocated.span().slice(0, len), DeviceSpans::default());
        device.push(span, Some(self.cuda().find(span.address())?.ok_or(Status::InvalidAddress)?));
        self.device_region(span, device, Backing::Owned { _owner: Owner::new(allocated) }, options)
    }

    fn device_region(
        &self,
        span: Span,
        device: DeviceSpans,
        backing: Backing,
        options: MapOptions,
    ) -> Result<Region> {
        let memory = device.memory().ok_or(Status::InvalidAddress)?;
        if let Some(whole) = memory.as_cuda().map(|it| it.span()).filter(|whole| !whole.contains(span)) {
            let (len, start, past) = (span.len(), span.as_ptr(), span.end() - whole.end());
            let message =
                format!("cannot map {len} bytes at {start:p}: {past} are past the end of their CUDA buffer");
            return Err(Error::new(Status::InvalidAddress, message));
        } else if options.device_atomics {
            return Err(Error::new(
                Status::Unsupported,
                "a card cannot run atomic operations on CUDA memory",
            ));
        }
        let options = if memory.is_host_accessible() { options } else { options.without_atomics() };
        self.region(
            random_id(),
            (span, Some(device), None),
            rights(span, Access::all(), options)?,
            backing,
            options,
        )
    }

    /// A region over the bytes of `buffer`, which is dropped after the region and its last transfer.
    ///
    /// # Errors
    /// As for [`map_raw`](Self::map_raw).
    #[doc(alias = "ucp_mem_map")]
    pub fn map(
        &self,
        buffer: impl AsMut<[u8]> + Send + Sync + 'static,
        options: MapOptions,
    ) -> Result<Region> {
        self.map_owned(buffer, |buffer| Span::of_mut(buffer.as_mut()), Access::all(), options)
    }

    /// A region that nobody writes, over the bytes of `buffer`, such as a read-only file mapping.
    ///
    /// # Errors
    /// `InvalidParam` if `options` asks for a right to write.
    pub fn map_read_only(
        &self,
        buffer: impl AsRef<[u8]> + Send + Sync + 'static,
        options: MapOptions,
    ) -> Result<Region> {
        self.map_owned(buffer, |buffer| Span::of(buffer.as_ref()), Access::WRITING.complement(), options)
    }

    /// A region over memory that stays the caller's, be it the host's or a GPU's.
    ///
    /// # Errors
    /// `InvalidAddress` if some of it is not mapped, unless it is [on demand](MapOptions::on_demand);
    /// `InvalidParam` for rights that its pages do not allow; and those
    /// of [`locate`](Self::locate).
    ///
    /// # Safety
    /// Until the region is dropped and the transfers that name it are over, the pages stay mapped with their
    /// protection, and may be read and written as the rights allow. Those with `PROT_NONE` may be given more, and until then
    /// are no buffer of an operation of this process's.
    pub unsafe fn map_raw(&self, span: Span, options: MapOptions) -> Result<Region> {
        self.map_span(span, Backing::Borrowed, options)
    }

    /// As [`map_raw`](Self::map_raw), for memory that `owner` keeps alive. That is dropped after the region and its last
    /// transfer.
    ///
    /// # Errors
    /// As for [`map_raw`](Self::map_raw).
    ///
    /// # Safety
    /// What [`map_raw`](Self::map_raw) asks holds for as long as `owner` lives.
    pub unsafe fn map_raw_owned(
        &self,
        span: Span,
        owner: impl Any + Send + Sync,
        options: MapOptions,
    ) -> Result<Region> {
        self.map_span(span, Backing::Owned { _owner: Owner::new(owner) }, options)
    }

    fn map_span(&self, span: Span, backing: Backing, options: MapOptions) -> Result<Region> {
        if let Some(device) = self.locate(&[span], options.memory_type)? {
            return self.device_region(span, device, backing, options);
        }
        let (allowed, reserved) = match protection::allowed_once_committed(span) {
            _ if span.is_empty() => (Access::all(), None),
            // It pins nothing yet, so pages may come later where there are none.
            Err(error)
                if error.status() == Status::InvalidAddress
                    && options.flags.contains(RegisterFlags::ON_DEMAND)
                    && span.address().checked_add(span.len()).is_some() =>
            {
                (Access::all(), Some(Default::default()))
            }
            found => found?,
        };
        self.region(random_id(), (span, None, reserved), rights(span, allowed, options)?, backing, options)
    }

    /// A region over each of `buffers`, or else none.
    ///
    /// # Errors
    /// As for [`map`](Self::map), with the position of the buffer.
    pub fn map_all(
        &self,
        buffers: impl IntoIterator<Item = impl AsMut<[u8]> + Send + Sync + 'static>,
        options: MapOptions,
    ) -> Result<Vec<Region>> {
        all_or_none(buffers, |buffer| self.map(buffer, options))
    }

    /// The same for memory that stays the caller's.
    ///
    /// # Errors
    /// As for [`map_raw`](Self::map_raw), with the position of the span.
    ///
    /// # Safety
    /// As for [`map_raw`](Self::map_raw), of each span.
    pub unsafe fn map_all_raw(&self, spans: &[Span], options: MapOptions) -> Result<Vec<Region>> {
        // SAFETY: the caller promises of each span what `map_raw` asks.
        all_or_none(spans, |&span| unsafe { self.map_raw(span, options) })
    }

    fn map_owned<B: Send + Sync + 'static>(
        &self,
        buffer: B,
        span_of: impl FnOnce(&mut B) -> Span,
        allowed: Access,
        options: MapOptions,
    ) -> Result<Region> {
        // The bytes may be inside the value, so it moves to its last place first. Unlike a `Box`,
        // a `Vec` can then move without invalidating pointers into it.
        let mut owner = vec![buffer];
        let span = span_of(&mut owner[0]);
        let backing = Backing::Owned { _owner: Owner::new(owner) };
        self.region(random_id(), (span, None, None), rights(span, allowed, options)?, backing, options)
    }

    fn region(
        &self,
        id: u64,
        (span, device, reserved): (Span, Option<DeviceSpans>, Option<Reserved>),
        access: Access,
        backing: Backing,
        options: MapOptions,
    ) -> Result<Region> {
        let flags = options.flags | RegisterFlags::EXACT;
        let mut request = RegisterRequest::new(access - Access::REMOTE, flags);
        if access.contains(Access::LOCAL_READ) {
            // An RTS lets its receiver read. The key for that is not one that `pack_key` gives out.
            request.desired = Access::REMOTE_READ;
        }
        let mut memory = Memory {
            id,
            span,
            access,
            reserved,
            gate: Default::default(),
            local: Vec::new(),
            device_atomics: OnceLock::new(),
            is_host_accessible: device
                .as_ref()
                .and_then(DeviceSpans::memory)
                .is_none_or(|it| it.is_host_accessible()),
            device,
            backing,
        };
        if !request.required.is_empty() {
            let registrations = register_everywhere(self, &memory, request);
            if registrations.iter().any(Option::is_some) {
                memory.local = registrations.into_iter().map(Local::new).collect();
            }
        }
        let region = Region::new(self, memory, flags);
        if options.device_atomics {
            if !access.contains(Access::REMOTE_ATOMIC) {
                return Err(Error::new(
                    Status::InvalidParam,
                    "cannot use device atomics without Access::REMOTE_ATOMIC",
                ));
            }
            region.use_device_atomics()?;
        }
        Ok(region)
    }
}

fn all_or_none<T>(
    buffers: impl IntoIterator<Item = T>,
    map: impl Fn(T) -> Result<Region>,
) -> Result<Vec<Region>> {
    let map =
        |(index, buffer)| map(buffer).map_err(|error| error.context(format!("buffer {index} of the list")));
    buffers.into_iter().enumerate().map(map).collect()
}

/// The rights asked for, or all that are allowed.
fn rights(span: Span, allowed: Access, options: MapOptions) -> Result<Access> {
    let mut access = options.access.unwrap_or(allowed);
    access.set(Access::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC) && !options.no_atomics);
    if allowed.contains(access) {
        return Ok(access);
    }
    let message = format!(
        "cannot map {} bytes at {:p} with {:?}: the pages are read-only; ask for fewer rights",
        span.len(),
        span.as_ptr(),
        access - allowed
    );
    Err(Error::new(Status::InvalidParam, message))
}

/// Registers `span` with `md`, as memory of the host's or of `device`.
///
/// # Safety
/// As for [`Md::register`].
#[inline]
pub(crate) unsafe fn register(
    md: &dyn Md,
    span: Span,
    device: Option<&dyn DeviceMemory>,
    request: RegisterRequest,
) -> Result<Registration> {
    // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
    unsafe {
        device.map_or_else(|| md.register(span, request), |device| md.register_device(device, span, request))
    }
}

/// A registration of a region in each domain that needs one and grants it.
pub(super) fn register_everywhere(
    context: &Context,
    memory: &Memory,
    request: RegisterRequest,
) -> Vec<Option<Registration>> {
    let (span, device) = (memory.span, memory.device.as_ref().and_then(DeviceSpans::memory));
    let register = |md: &dyn Md| {
        // SAFETY: the region keeps the pages for as long as the registration, which has no right that they lack.
        let attempt = || unsafe { register(md, span, device.map(|it| &**it), request) };
        // Each registration counts against `ulimit -l`, and peers need theirs more than this process needs its own.
        attempt()
            .or_else(|error| {
                if error.status() == Status::NoMemory && memory.give_up_unused() {
                    attempt()
                } else {
                    Err(error)
                }
            })
            .inspect_err(|error| {
                ucs::debug!("{} will copy a region that it cannot register: {error}", md.attr().name)
            })
            .ok()
    };
    let needed = |md: &dyn Md| md.attr().needs_registration && !span.is_empty();
    context.0.domains.iter().map(|md| needed(&**md).then(|| register(&**md)).flatten()).collect()
}
