//! An open device with its one protection domain, and what it says about itself.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::{env, fs, io, ptr};

use parking_lot::{Mutex, MutexGuard};
use ucs::config::Ternary;
use ucs::sys::cancel::Uncancelled;
use ucs::sys::fork::DeviceFile;
use ucs::{Error, Result, Status};

use super::Qp;
use super::abi::*;
use super::events::{Events, Listener};
use super::handle::{Handle, check};
use super::library::{self, Library};

/// The devices that a library knows, not yet opened.
pub(crate) struct Installed {
    library: &'static Library,
    /// Ends with null.
    list: *mut *mut ibv_device,
}

impl Installed {
    /// This machine's devices.
    pub fn system(fork_init: Ternary) -> Result<Self> {
        let (machine, library) = library::system()?;
        // SAFETY: none of these verbs asks anything of its caller, and the list is this library's.
        unsafe {
            let list = (machine.ibv_get_device_list)(ptr::null_mut());
            if list.is_null() {
                return Err(Error::new(Status::NoDevice, "the kernel has no RDMA drivers loaded"));
            }
            let installed = Self::new(library, list);
            if !(*list).is_null() {
                super::fork::guard(machine, fork_init)?;
            }
            Ok(installed)
        }
    }

    /// # Safety
    /// `list` ends with null, and `library` can open its devices and free it.
    pub unsafe fn new(library: &'static Library, list: *mut *mut ibv_device) -> Self {
        Self { library, list }
    }

    /// Opens them one by one. Those that speak neither InfiniBand nor RoCE are errors.
    pub fn open(&self) -> impl Iterator<Item = Result<Arc<Device>>> {
        // SAFETY: the list is read no further than its null.
        let devices = (0..).map(|index| unsafe { *self.list.add(index) }).take_while(|raw| !raw.is_null());
        devices.map(move |raw| {
            // SAFETY: a listed device lives as long as the list, and its name ends with a zero.
            let (name, transport) = unsafe { (CStr::from_ptr((*raw).name.as_ptr()), (*raw).transport_type) };
            let name = name.to_string_lossy();
            let kind = match transport {
                IBV_TRANSPORT_IB => return Device::open(self.library, raw, &name),
                IBV_TRANSPORT_IWARP => "is an iWARP device",
                IBV_TRANSPORT_UNSPECIFIED => "has a transport of its own, as EFA does",
                _ => "is a usNIC or an unknown kind of device",
            };
            let message = format!("{name} {kind}, and rucx drives only InfiniBand and RoCE; use tcp");
            Err(Error::new(Status::NoDevice, message))
        })
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        // SAFETY: `new` was given a list that this library can free. Open devices outlive their list.
        unsafe { (self.library.ibv_free_device_list)(self.list) };
    }
}

/// The highest `active_speed`. A faster port gives it too, and its own in `active_speed_ex`, if the kernel and library have that.
const NDR: u8 = 128;

/// The vendor that Soft-RoCE gives.
pub(crate) const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// With one of these set to 1, a provider takes no locks.
const SINGLE_THREADED: [&str; 3] = ["MLX5_SINGLE_THREADED", "MLX4_SINGLE_THREADED", "BNXT_SINGLE_THREADED"];

/// What a device can do.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub firmware: String,
    /// Whether the kernel's threads do its work, on the processors that programs run on.
    pub is_software: bool,
    pub ports: u8,
    pub queue_pairs: u32,
    /// Work requests in one queue of a queue pair.
    pub queue_depth: u32,
    pub cq_depth: u32,
    /// 0 without shared receive queues.
    pub srq_depth: u32,
    /// Scatter/gather entries in one work request.
    pub max_sge: u32,
    /// Reads and atomic operations that a queue pair can have outstanding, in each direction.
    pub reads: u8,
    pub atomics: bool,
    pub region_len: u64,
    /// Whether memory that is paged on demand serves every send, put and get of every transport.
    pub on_demand: bool,
    /// Whether it serves atomic operations too.
    pub on_demand_atomics: bool,
    /// Whether one such registration can cover the whole address space.
    pub implicit: bool,
}

impl From<ibv_device_attr_ex> for Limits {
    fn from(ibv_device_attr_ex { orig_attr: device, odp_caps, .. }: ibv_device_attr_ex) -> Self {
        let has = |flags: u32, wanted: u32| flags & wanted == wanted;
        let (general, [rc, _, ud]) = (odp_caps.general_caps as u32, odp_caps.per_transport_caps);
        let on_demand = has(general, IBV_ODP_SUPPORT)
            && has(rc, IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ)
            && has(ud, IBV_ODP_SUPPORT_SEND);
        let reads = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(u8::MAX.into()) as u8;
        Self {
            firmware: device
                .fw_ver
                .iter()
                .map(|&byte| char::from(byte as u8))
                .take_while(|&c| c != '\0')
                .collect(),
            is_software: device.vendor_id == SOFT_ROCE_VENDOR,
            ports: device.phys_port_cnt,
            queue_pairs: device.max_qp,
            queue_depth: device.max_qp_wr,
            cq_depth: device.max_cqe,
            srq_depth: if device.max_srq == 0 { 0 } else { device.max_srq_wr },
            max_sge: device.max_sge,
            reads,
            atomics: device.atomic_cap != IBV_ATOMIC_NONE && reads > 0,
            region_len: device.max_mr_size,
            on_demand,
            on_demand_atomics: on_demand && has(rc, IBV_ODP_SUPPORT_ATOMIC),
            implicit: on_demand && has(general, IBV_ODP_SUPPORT_IMPLICIT),
        }
    }
}

/// An open device. Fields are dropped in order, which is the order that verbs requires.
pub(crate) struct Device {
    pub name: String,
    pub limits: Limits,
    pub(super) library: &'static Library,
    /// Its folder in sysfs.
    folder: PathBuf,
    has_datagrams: OnceLock<bool>,
    /// Stands in for the locks of a provider that takes none.
    lock: Option<Mutex<()>>,
    /// The kernel destroys queue pairs only once the last descriptor and mapping of the device's file have gone. A
    /// forked child that kept them would have the card answer for a parent that is dead.
    _file: Option<DeviceFile>,
    events: Events,
    pub(super) pd: Handle<ibv_pd>,
    pub(super) context: Arc<Handle<ibv_context>>,
}

impl Device {
    fn open(library: &'static Library, raw: *mut ibv_device, name: &str) -> Result<Arc<Self>> {
        let failed =
            |cause| Error::os(format_args!("cannot open {name}"), cause).with_status(Status::NoDevice);
        // SAFETY: `raw` is in a live list of this library's, and each object is paired with its destructor.
        let (context, pd) = unsafe {
            let context =
                Handle::new((library.ibv_open_device)(raw), library.ibv_close_device).map_err(failed)?;
            let pd =
                Handle::new((library.ibv_alloc_pd)(context.raw()), library.ibv_dealloc_pd).map_err(failed)?;
            (Arc::new(context), pd)
        };
        let limits = query(library, &context).map_err(failed)?.into();
        let events = Events::start(library, context.clone(), name)?;
        // SAFETY: the context is open.
        let fd = unsafe { (*context.raw()).cmd_fd };
        // SAFETY: the descriptor is the context's, which is dropped later. A child calls no verb on what it inherited,
        // and so uses none of the queues and doorbells that are mapped from the file.
        let _file =
            (fd >= 0).then(|| unsafe { DeviceFile::new(fd, "/dev/infiniband/uverbs") }).transpose()?;
        // SAFETY: `raw` lives, and its path ends with a zero.
        let folder =
            unsafe { CStr::from_ptr((*raw).ibdev_path.as_ptr()) }.to_string_lossy().into_owned().into();
        let is_lockless = SINGLE_THREADED.iter().any(|name| env::var_os(name).is_some_and(|it| it == "1"));
        let (name, has_datagrams, lock) = (name.into(), OnceLock::new(), is_lockless.then(Mutex::default));
        Ok(Arc::new(Self { name, limits, library, folder, has_datagrams, lock, _file, events, pd, context }))
    }

    /// Hold this across each verb that touches a queue. The background thread, and one that exits, use queues that an
    /// owner is polling, and mlx5 shares doorbell registers among all the queue pairs of a device. Soft-RoCE's doorbell
    /// is a cancellation point.
    #[inline]
    pub(super) fn exclude_threads(&self) -> (Option<MutexGuard<'_, ()>>, Option<Uncancelled>) {
        (self.lock.as_ref().map(Mutex::lock), self.limits.is_software.then(Uncancelled::begin))
    }

    /// Whether it has datagram queue pairs, which no query tells.
    pub fn has_datagrams(self: &Arc<Self>) -> bool {
        *self.has_datagrams.get_or_init(|| !Qp::refuses_datagrams(self))
    }

    /// Whether the LID or the tables of any port have changed since it was opened.
    pub fn has_changed(&self) -> bool {
        self.events.has_changed()
    }

    /// The traffic class that the site has set for all of `port`, in the file that NVIDIA's driver has for that.
    pub fn traffic_class(&self, port: u8) -> Option<u8> {
        let rules = fs::read_to_string(self.folder.join(format!("tc/{port}/traffic_class"))).ok()?;
        rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
    }

    /// Tells `listener` of each asynchronous event for as long as it lives.
    pub fn subscribe(&self, listener: Weak<dyn Listener>) {
        self.events.subscribe(listener);
    }

    /// The present state of `port`, counted from 1.
    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let (context, mut attributes) = (self.context.raw(), ibv_port_attr::default());
        // SAFETY: the exported function writes the struct's first version, which ours covers. The other is told its size.
        unsafe {
            check((self.library.ibv_query_port)(context, port, &mut attributes))?;
            if attributes.active_speed == NDR
                && let Some(query) = extended(&self.context, |it| it.query_port)
            {
                check(query(context, port, &mut attributes, size_of::<ibv_port_attr>()))?;
            }
        }
        attributes.active_speed_ex = attributes.active_speed_ex.max(attributes.active_speed.into());
        Ok(attributes)
    }

    /// An entry of a port's GID table, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<ibv_gid_entry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        // SAFETY: the call is told the entry's size.
        let code = unsafe {
            (self.library._ibv_query_gid_ex)(
                self.context.raw(),
                port.into(),
                index.into(),
                &mut entry,
                0,
                size,
            )
        };
        (code == 0 && entry.gid.0 != [0; 16]).then_some(entry)
    }

    /// An entry of a port's P_Key table, unless it is empty.
    pub fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: it writes one big-endian word.
        let code =
            unsafe { (self.library.ibv_query_pkey)(self.context.raw(), port, index.into(), &mut pkey) };
        Some(u16::from_be(pkey)).filter(|pkey| code == 0 && pkey & 0x7fff != 0)
    }

    /// The provider's functions for the data path.
    pub(super) fn operations(&self) -> ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { (*self.context.raw()).ops }
    }
}

/// The function that `pick` takes from the context's extended table, if it has one. That of rdma-core 35 holds all that
/// we declare.
fn extended<F>(context: &Handle<ibv_context>, pick: impl FnOnce(&ExtendedOps) -> Option<F>) -> Option<F> {
    let context = context.raw();
    // SAFETY: `abi_compat` says whether `sz` lies before the context, and `sz` whether the table does, which never changes.
    unsafe {
        let is_whole = (*context).abi_compat == EXTENDED
            && context.cast::<usize>().sub(1).read() >= size_of::<ExtendedContext>();
        is_whole.then(|| pick(&*context.byte_sub(offset_of!(ExtendedContext, context)).cast()))?
    }
}

/// `ibv_query_device_ex`, which the header defines inline.
fn query(library: &Library, context: &Handle<ibv_context>) -> io::Result<ibv_device_attr_ex> {
    let mut attributes = ibv_device_attr_ex::default();
    // SAFETY: the context is open, and the first call is told the struct's size.
    unsafe {
        if let Some(query) = extended(context, |it| it.query_device_ex)
            && query(context.raw(), ptr::null(), &mut attributes, size_of::<ibv_device_attr_ex>()) == 0
        {
            return Ok(attributes);
        }
        attributes = ibv_device_attr_ex::default();
        check((library.ibv_query_device)(context.raw(), &mut attributes.orig_attr)).map(|()| attributes)
    }
}
