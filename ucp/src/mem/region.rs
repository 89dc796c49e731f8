//! Memory that has been mapped, and the table in which peers' requests find it.
//!
//! Once the last handle is dropped no peer touches the memory, while this process's own transfers keep
//! it and its local keys alive until they end.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use parking_lot::Mutex;
use ucs::mem::protection::Reserved;
use ucs::mem::{Access, Gate, MemoryType, Span};
use ucs::{Error, Result, Status};
use uct::device::DeviceSpans;
use uct::{RegisterFlags, RegisterRequest, Registration};

use super::Context;
use super::device::Label;
use super::flush_byte::{FlushByte, FlushKey};
use super::packed::{PackedKey, in_domain};
use super::shared::SharedMemory;

/// A context's regions, by id. An entry that is borrowed keeps its region from being unmapped, as the gate does.
pub(crate) type Regions = DashMap<u64, Arc<Memory>, hashbrown::DefaultHashBuilder>;

/// What a region's pages belong to.
pub(super) enum Backing {
    /// The user, who promised that they stay.
    Borrowed,
    Owned {
        _owner: Owner,
    },
    Shared(SharedMemory),
}

/// The user's value. Whatever holds the region last drops it, so a panic in its destructor goes no further.
pub(super) struct Owner(Option<Box<dyn Any + Send + Sync>>);

impl Owner {
    pub fn new(value: impl Any + Send + Sync) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        ucs::contain(|| drop(self.0.take()));
    }
}

/// The part of a region that transfers hold.
pub(crate) struct Memory {
    pub id: u64,
    pub span: Span,
    pub access: Access,
    /// If some of its pages could not be touched when it was made.
    pub reserved: Option<Reserved>,
    /// Stands before each access that the engine makes for a peer.
    pub gate: Arc<Gate>,
    /// For this process's operations, by domain.
    pub(super) local: Vec<Local>,
    /// Where a device runs the atomic operations: its domain, and the key there.
    pub device_atomics: OnceLock<(u8, uct::Key)>,
    /// Its span and the allocation of that, if it is a device's.
    pub device: Option<DeviceSpans>,
    pub is_host_accessible: bool,
    /// Dropped after the registrations.
    pub(super) backing: Backing,
}

/// A region's registration in one domain for this process's own operations. Until one uses it, it can be given up.
pub(super) struct Local {
    unused: Mutex<Option<Registration>>,
    used: OnceLock<Option<Registration>>,
}

impl Local {
    pub fn new(registration: Option<Registration>) -> Self {
        Self { unused: registration.into(), used: OnceLock::new() }
    }
}

impl Memory {
    /// Its registration for this process's operations in the domain at this position.
    #[inline]
    pub fn local(&self, domain: u8) -> Option<&Registration> {
        let Local { unused, used } = self.local.get(usize::from(domain))?;
        used.get_or_init(|| unused.lock().take()).as_ref()
    }

    /// Gives up the registrations that nothing has used, and says whether there were any.
    pub(super) fn give_up_unused(&self) -> bool {
        self.local.iter().filter_map(|local| local.unused.lock().take()).count() > 0
    }

    pub fn memory_type(&self) -> MemoryType {
        self.device.as_ref().map_or(MemoryType::Host, DeviceSpans::memory_type)
    }

    /// Whether transfers are to find it by their addresses.
    fn is_listed(&self) -> bool {
        self.device.is_none() && !self.local.is_empty()
    }

    /// The bytes at `offset`, if they are inside and there is this right over them.
    #[inline]
    pub fn range(&self, offset: u64, len: u64, right: Access) -> Result<Span, Status> {
        let span = self.span.get(offset as usize, len as usize).ok_or(Status::OutOfRange)?;
        let is_committed = || self.reserved.as_ref().is_none_or(|reserved| reserved.allows(span, right));
        if self.access.contains(right) && is_committed() { Ok(span) } else { Err(Status::InvalidAddress) }
    }
}

/// Mapped memory: registered once for this process's transfers, and open to peers that have its key.
///
/// A peer may write it at any time, and it may be [on a GPU](crate::MapOptions::gpu), so it gives out no slices, only
/// copies. Clones share one region, which is unmapped when the last is dropped.
#[derive(Clone)]
#[doc(alias = "ucp_mem_h", alias = "ucp_mem_unmap")]
pub struct Region(Arc<Handle>);

struct Handle {
    /// The registrations behind the keys that peers get, made when the first key is packed.
    remote: OnceLock<Vec<(u8, Registration)>>,
    /// What peers that attach to it look at first. It is 0 until a key is packed, and after the unmap.
    mark: AtomicU64,
    /// The same for peers that reach it by CUDA IPC.
    label: OnceLock<Option<Label>>,
    flags: RegisterFlags,
    memory: Arc<Memory>,
    context: Context,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.context.0.regions.remove(&self.memory.id);
        if self.memory.is_listed() {
            self.context.0.by_address.remove(&self.memory);
        }
        self.memory.gate.close();
        let has_label = self.label.get().and_then(Option::as_ref).map(Label::revoke).is_some();
        if let Backing::Shared(shared) = &self.memory.backing {
            shared.revoke();
        } else if (self.mark.swap(0, Ordering::SeqCst) != 0 || has_label)
            && let Some(Some((visitors, _))) = self.context.0.visitors.get()
        {
            visitors.wait_until_out(self.memory.id);
        }
        // Copies that have passed the gate for a peer may still be under way.
        if let (Some(device), Some(_)) =
            (self.memory.device.as_ref().and_then(DeviceSpans::memory), self.remote.get())
        {
            device.synchronize();
        }
    }
}

impl Region {
    pub(super) fn new(context: &Context, memory: Memory, flags: RegisterFlags) -> Self {
        let memory = Arc::new(memory);
        context.0.regions.insert(memory.id, memory.clone());
        if memory.is_listed() {
            context.0.by_address.insert(&memory);
        }
        Self(Arc::new(Handle {
            remote: OnceLock::new(),
            mark: 0.into(),
            label: OnceLock::new(),
            flags,
            memory,
            context: context.clone(),
        }))
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    /// The memory, if it is `context`'s and holds all of `span`.
    pub(crate) fn memory_holding(&self, span: Span, context: &Context) -> Option<Arc<Memory>> {
        (Arc::ptr_eq(&self.0.context.0, &context.0) && self.span().contains(span))
            .then(|| self.0.memory.clone())
    }

    /// The key under which the domain at this position reads it, if it is `context`'s and is registered there.
    pub(crate) fn local_key(&self, context: &Context, domain: u8) -> Option<&uct::Key> {
        let registration = self.0.memory.local(domain)?;
        Arc::ptr_eq(&self.0.context.0, &context.0).then_some(&registration.local_key)
    }

    /// The key under which a peer's device may read it, or write it in order, as `right` says, in that domain. One that can
    /// write is the key that peers get, and so there is one only if the region has that right.
    pub(crate) fn key_to_offer(&self, context: &Context, domain: u8, right: Access) -> Option<&uct::Key> {
        let registration = match right {
            _ if !Arc::ptr_eq(&self.0.context.0, &context.0) => None,
            Access::REMOTE_READ => self.0.memory.local(domain),
            _ => in_domain(self.remote_registrations(), domain).filter(|it| !it.relaxed_ordering),
        };
        registration.filter(|it| it.granted.contains(right)).map(|it| &it.remote_key)
    }

    /// Where it is.
    #[doc(alias = "ucp_mem_query")]
    #[inline]
    pub fn span(&self) -> Span {
        self.0.memory.span
    }

    /// What kind of memory it is.
    pub fn memory_type(&self) -> MemoryType {
        self.0.memory.memory_type()
    }

    /// Its length.
    #[inline]
    pub fn len(&self) -> usize {
        self.span().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span().is_empty()
    }

    /// The rights over it.
    pub fn access(&self) -> Access {
        self.0.memory.access
    }

    /// The bytes that a peer unpacks into a [`RemoteKey`](crate::RemoteKey). Whoever has them has the rights.
    ///
    /// # Errors
    /// `ExceedsLimit` with so many devices that the key would be over 8 KiB.
    #[doc(alias = "ucp_rkey_pack", alias = "ucp_memh_pack")]
    pub fn pack_key(&self) -> Result<Vec<u8>> {
        let (memory, remote) = (&self.0.memory, self.remote_registrations());
        self.0.context.0.has_packed_key.store(true, Ordering::Relaxed);
        let (shared, mark) = match &memory.backing {
            Backing::Shared(shared) => (Some(shared.location()), 0),
            _ if memory.device.is_some() || !self.0.context.allows_attach() => (None, 0),
            _ => self
                .0
                .context
                .visitors_location()
                .map_or((None, 0), |at| (Some(at), self.0.mark.as_ptr().expose_provenance() as u64)),
        };
        let mut key = PackedKey {
            context: self.0.context.0.id,
            region: memory.id,
            base: memory.span.address() as u64,
            len: memory.span.len() as u64,
            memory_type: self.memory_type(),
            access: memory.access & Access::REMOTE,
            is_lease: false,
            ipc: None,
            flush: self.flush_key(),
            atomic_domain: memory.device_atomics.get().map(|(domain, _)| *domain),
            shared,
            mark,
            keys: remote
                .iter()
                .map(|(domain, registration)| (*domain, registration.remote_key.clone()))
                .collect(),
        };
        let label = self.0.label.get_or_init(|| Label::new(&self.0.context, memory, &key));
        key.ipc = label.as_ref().map(|label| label.key.clone().into());
        self.0.mark.store(key.mark_value(), Ordering::SeqCst);
        key.to_bytes()
    }

    /// What peers read after their writes, if those can land out of order.
    fn flush_key(&self) -> Option<Arc<FlushKey>> {
        let is_relaxed =
            self.remote_registrations().iter().any(|(_, registration)| registration.relaxed_ordering);
        let context = &self.0.context;
        is_relaxed.then(|| context.0.flush_byte.get_or_init(|| FlushByte::new(context)).key.clone())
    }

    /// Hands the region's atomic operations to the first device that takes them.
    pub(super) fn use_device_atomics(&self) -> Result<()> {
        let domains = &self.0.context.0.domains;
        let capable = |domain: u8| domains[usize::from(domain)].attr().has_atomics;
        let (domain, registration) =
            self.register_remote(true).iter().find(|(domain, _)| capable(*domain)).ok_or_else(|| {
                Error::new(
                    Status::Unsupported,
                    "cannot use device atomics: no device has them, or none took the memory",
                )
            })?;
        self.0.memory.device_atomics.get_or_init(|| (*domain, registration.remote_key.clone()));
        Ok(())
    }

    fn remote_registrations(&self) -> &[(u8, Registration)] {
        self.register_remote(false)
    }

    /// A domain that refuses is left out, and messages carry its peers' accesses instead.
    fn register_remote(&self, with_atomics: bool) -> &[(u8, Registration)] {
        self.0.remote.get_or_init(|| {
            let mut rights = self.access() & Access::REMOTE;
            if !with_atomics {
                rights.remove(Access::REMOTE_ATOMIC);
            }
            if rights.is_empty() {
                return Vec::new();
            }
            let request = RegisterRequest::new(rights, self.0.flags);
            let registrations = super::map::register_everywhere(&self.0.context, self.memory(), request);
            (0..)
                .zip(registrations)
                .filter_map(|(domain, registration)| Some((domain, registration?)))
                .collect()
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len())
            .field("memory_type", &self.memory_type())
            .field("access", &self.access())
            .finish_non_exhaustive()
    }
}
