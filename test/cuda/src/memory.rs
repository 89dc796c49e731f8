//! Buffers, and what is known of an address.
//!
//! A buffer's addresses lie in an arena that the host may not touch. Its bytes are in a file, which is mapped elsewhere too.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::{Arc, LazyLock};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};

use crate::contexts::CAPACITY;
use crate::{Code, Outcome, World, forbid, require};

const ARENA_LEN: usize = 8 << 30;
/// Of virtual-memory mappings. Other buffers start on a page, of any size.
const GRANULE: usize = 2 << 20;
const PAGE: usize = 64 << 10;

static ARENA: LazyLock<usize> = LazyLock::new(|| {
    // SAFETY: the kernel chooses the address.
    let start = unsafe {
        mmap_anonymous(ptr::null_mut(), ARENA_LEN + GRANULE, ProtFlags::empty(), MapFlags::PRIVATE)
    };
    (start.expect("address space for the device") as usize).next_multiple_of(GRANULE)
});

pub struct Pages {
    pub file: OwnedFd,
    at: usize,
    len: usize,
}

impl Pages {
    /// A new file has `id` in its name.
    fn new(id: u64, len: usize) -> Outcome<Arc<Self>> {
        let file =
            memfd_create(format!("cuda-double-{id}"), MemfdFlags::CLOEXEC).map_err(|_| Code::OutOfMemory)?;
        ftruncate(&file, len.next_multiple_of(PAGE) as u64).map_err(|_| Code::OutOfMemory)?;
        let pages = Self::of(file, len)?;
        // SAFETY: they are mapped. Nothing promises that a new buffer is zeroed.
        unsafe { (pages.at as *mut u8).write_bytes(0xd1, len.min(PAGE)) };
        Ok(pages)
    }

    pub fn of(file: OwnedFd, len: usize) -> Outcome<Arc<Self>> {
        // SAFETY: the kernel chooses the address.
        let at = unsafe {
            mmap(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, &file, 0)
        };
        Ok(Arc::new(Self { at: at.map_err(|_| Code::OutOfMemory)? as usize, file, len }))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        _ = unsafe { munmap(self.at as *mut c_void, self.len) };
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Managed,
    Pooled,
    /// It can be copied once it has been given access.
    Mapped {
        has_access: bool,
    },
    Opened {
        handle: crate::ipc::Handle,
        references: u32,
    },
}

pub struct Buffer {
    pub id: u64,
    pub len: usize,
    pub kind: Kind,
    pub device: i32,
    /// 0 for memory that belongs to none.
    pub context: usize,
    /// `None` for managed memory, which is at its own address.
    pub pages: Option<Arc<Pages>>,
}

#[derive(Default)]
pub struct Memory {
    /// The parts of the arena that are taken, each with its length.
    taken: BTreeMap<usize, usize>,
    pub buffers: BTreeMap<usize, Buffer>,
    /// From `cuMemCreate`, with their devices.
    physical: BTreeMap<u64, (Arc<Pages>, i32)>,
    /// Each with its length and context.
    pinned: BTreeMap<usize, (usize, usize)>,
    /// From `cuMemHostAlloc`, each with its context and id.
    host: BTreeMap<usize, (Vec<u8>, usize, u64)>,
}

fn holding<T>(map: &BTreeMap<usize, T>, address: usize, len: impl Fn(&T) -> usize) -> Option<(usize, &T)> {
    map.range(..=address)
        .next_back()
        .filter(|(start, it)| address - *start < len(it))
        .map(|(start, it)| (*start, it))
}

impl Memory {
    pub fn count(&self, what: &str) -> Option<usize> {
        let open = self.buffers.values().filter(|it| matches!(it.kind, Kind::Opened { .. })).count();
        match what {
            "pinned ranges" => Some(self.pinned.len()),
            "buffers" => Some(self.buffers.len() - open),
            "open handles" => Some(open),
            _ => None,
        }
    }

    pub fn buffer(&self, address: usize) -> Option<(usize, &Buffer)> {
        holding(&self.buffers, address, |it| it.len)
    }

    pub fn is_pinned(&self, address: usize, len: usize) -> bool {
        holding(&self.pinned, address, |it| it.0).is_some_and(|(start, it)| address + len <= start + it.0)
    }

    /// Where the double finds the `len` bytes at `address`, in runs. Only mappings can be crossed.
    pub fn runs(&self, mut address: usize, len: usize) -> Outcome<Vec<(usize, usize)>> {
        let (end, mut runs) = (address + len, Vec::new());
        if !(*ARENA..*ARENA + ARENA_LEN).contains(&address) {
            return require(address != 0, Code::InvalidValue).map(|()| vec![(address, len)]);
        }
        while address < end {
            let (start, buffer) = self.buffer(address).ok_or(Code::InvalidValue)?;
            let len = (start + buffer.len).min(end) - address;
            let fits =
                if let Kind::Mapped { has_access } = buffer.kind { has_access } else { address + len == end };
            require(fits, Code::InvalidValue)?;
            runs.push((buffer.pages.as_ref().map_or(start, |pages| pages.at) + address - start, len));
            address += len;
        }
        Ok(runs)
    }

    /// Takes the lowest addresses that are free.
    fn reserve(&mut self, len: usize, alignment: usize) -> Outcome<usize> {
        let mut start = *ARENA;
        for (&taken, &taken_len) in &self.taken {
            if start + len > taken {
                start = (taken + taken_len).next_multiple_of(alignment);
            }
        }
        require(start + len <= *ARENA + ARENA_LEN, Code::OutOfMemory)?;
        self.taken.insert(start, len);
        Ok(start)
    }

    pub fn add(&mut self, buffer: Buffer) -> Outcome<usize> {
        let start = self.reserve(buffer.len, PAGE)?;
        self.buffers.insert(start, buffer);
        Ok(start)
    }

    fn remove(&mut self, start: usize) {
        let Some(buffer) = self.buffers.remove(&start) else { return };
        if buffer.kind == Kind::Managed {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED;
            // SAFETY: the pages are the arena's, and the buffer has gone.
            unsafe { mmap_anonymous(start as *mut c_void, buffer.len, ProtFlags::empty(), flags) }
                .expect("the arena");
        }
        if !matches!(buffer.kind, Kind::Mapped { .. }) {
            self.taken.remove(&start);
        }
    }

    /// Frees all that a context has.
    pub fn forget(&mut self, context: usize) {
        let starts: Vec<_> =
            self.buffers.iter().filter(|(_, it)| it.context == context).map(|it| *it.0).collect();
        starts.into_iter().for_each(|start| self.remove(start));
        self.pinned.retain(|_, it| it.1 != context);
        self.host.retain(|_, it| it.1 != context);
    }

    fn free_on(&self, device: i32) -> usize {
        let own = self
            .buffers
            .values()
            .filter(|it| it.device == device && matches!(it.kind, Kind::Plain | Kind::Pooled));
        CAPACITY - own.map(|it| it.len).sum::<usize>()
    }
}

impl World {
    fn allocate(&mut self, len: usize, kind: Kind) -> Outcome<usize> {
        let (device, id) = (self.current_device()?, self.number());
        require(len > 0, Code::InvalidValue)?;
        require(len <= self.memory.free_on(device), Code::OutOfMemory)?;
        let pages = (kind != Kind::Managed).then(|| Pages::new(id, len)).transpose()?;
        let context = if kind == Kind::Pooled { 0 } else { self.current()? };
        self.memory.add(Buffer { id, len, kind, device, context, pages })
    }

    /// Ends the buffer at `start`, if `is_right` holds for its kind.
    pub fn free(&mut self, start: usize, is_right: impl Fn(Kind) -> bool) -> Outcome {
        let len =
            self.memory.buffers.get(&start).filter(|it| is_right(it.kind)).ok_or(Code::InvalidValue)?.len;
        forbid(self.streams.touch(start, len), "device memory has been taken away under a copy");
        self.memory.remove(start);
        Ok(())
    }
}

/// `CUmemAllocationProp`, as far as its device.
#[repr(C)]
struct Properties {
    _kind_handles_and_place: [u32; 3],
    device: i32,
}

calls! {
    fn cuMemAlloc_v2(world, address: *mut usize, len: usize) {
        *address = world.allocate(len, Kind::Plain)?;
    }

    fn cuMemAllocAsync(world, address: *mut usize, len: usize, _stream: usize) {
        *address = world.allocate(len, Kind::Pooled)?;
    }

    fn cuMemAllocManaged(world, address: *mut usize, len: usize, flags: u32) {
        require(matches!(flags, 1 | 2), Code::InvalidValue)?;
        *address = world.allocate(len, Kind::Managed)?;
        mprotect(*address as *mut c_void, len, MprotectFlags::READ | MprotectFlags::WRITE).expect("the arena");
    }

    fn cuMemFree_v2(world, address: usize) {
        world.current()?;
        world.free(address, |kind| matches!(kind, Kind::Plain | Kind::Managed | Kind::Pooled))?;
    }

    fn cuMemGetInfo_v2(world, free: *mut usize, total: *mut usize) {
        (*free, *total) = (world.memory.free_on(world.current_device()?), CAPACITY);
    }

    fn cuMemAddressReserve(world, address: *mut usize, len: usize, _alignment: usize, _hint: usize, _flags: u64) {
        require(len > 0 && len.is_multiple_of(GRANULE), Code::InvalidValue)?;
        *address = world.memory.reserve(len, GRANULE)?;
    }

    fn cuMemAddressFree(world, address: usize, len: usize) {
        require(world.memory.buffers.range(address..address + len).next().is_none(), Code::InvalidValue)?;
        require(world.memory.taken.remove(&address) == Some(len), Code::InvalidValue)?;
    }

    fn cuMemCreate(world, handle: *mut u64, len: usize, properties: *const Properties, _flags: u64) {
        require(len > 0 && len.is_multiple_of(GRANULE), Code::InvalidValue)?;
        *handle = world.number();
        world.memory.physical.insert(*handle, (Pages::new(*handle, len)?, (*properties).device));
    }

    fn cuMemRelease(world, handle: u64) {
        world.memory.physical.remove(&handle).ok_or(Code::InvalidValue)?;
    }

    fn cuMemMap(world, address: usize, len: usize, offset: usize, handle: u64, _flags: u64) {
        let (pages, device) = world.memory.physical.get(&handle).cloned().ok_or(Code::InvalidValue)?;
        let is_reserved = holding(&world.memory.taken, address, |len| *len).is_some_and(|it| address + len <= it.0 + it.1);
        require(is_reserved && (offset, len) == (0, pages.len) && world.memory.buffer(address).is_none(), Code::InvalidValue)?;
        let (id, kind) = (world.number(), Kind::Mapped { has_access: false });
        world.memory.buffers.insert(address, Buffer { id, len, kind, device, context: 0, pages: Some(pages) });
    }

    fn cuMemSetAccess(world, address: usize, len: usize, _descriptions: *const c_void, _count: usize) {
        for (_, buffer) in world.memory.buffers.range_mut(address..address + len) {
            require(matches!(buffer.kind, Kind::Mapped { .. }), Code::InvalidValue)?;
            buffer.kind = Kind::Mapped { has_access: true };
        }
    }

    fn cuMemUnmap(world, address: usize, len: usize) {
        for start in Vec::from_iter(world.memory.buffers.range(address..address + len).map(|it| *it.0)) {
            world.free(start, |kind| matches!(kind, Kind::Mapped { .. }))?;
        }
    }

    fn cuMemHostAlloc(world, address: *mut usize, len: usize, _flags: u32) {
        let (context, id, mut bytes) = (world.current()?, world.number(), vec![0; len]);
        *address = bytes.as_mut_ptr() as usize;
        world.memory.host.insert(*address, (bytes, context, id));
    }

    fn cuMemFreeHost(world, address: usize) {
        world.current()?;
        world.memory.host.remove(&address).ok_or(Code::InvalidValue)?;
    }

    fn cuMemHostRegister_v2(world, address: usize, len: usize, _flags: u32) {
        let context = world.current()?;
        let last = world.memory.pinned.range(..address + len).next_back();
        require(last.is_none_or(|(start, it)| start + it.0 <= address), Code::AlreadyRegistered)?;
        world.memory.pinned.insert(address, (len, context));
    }

    fn cuMemHostUnregister(world, address: usize) {
        world.current()?;
        let (len, _) = world.memory.pinned.remove(&address).ok_or(Code::NotRegistered)?;
        forbid(world.streams.touch(address, len), "host memory has been unpinned under a copy");
    }

    fn cuMemGetAddressRange_v2(world, base: *mut usize, len: *mut usize, address: usize) {
        world.current()?;
        (*base, *len) = world.memory.buffer(address).map(|(start, it)| (start, it.len)).ok_or(Code::InvalidValue)?;
    }

    fn cuPointerSetAttribute(world, _value: *const c_void, attribute: u32, address: usize) {
        let (_, buffer) = world.memory.buffer(address).filter(|_| attribute == 6).ok_or(Code::InvalidValue)?;
        require(!matches!(buffer.kind, Kind::Mapped { .. }), Code::NotSupported)?;
    }

    fn cuPointerGetAttributes(world, count: u32, attributes: *const u32, places: *const *mut c_void, address: usize) {
        let buffer = world.memory.buffer(address).map(|it| it.1);
        let range = buffer.and(holding(&world.memory.taken, address, |len| *len));
        let host = holding(&world.memory.host, address, |it| it.0.len()).map(|it| it.1);
        let of_buffer = |value: fn(&Buffer) -> u64| buffer.map_or(0, value);
        for index in 0..count as usize {
            let (value, width) = match *attributes.add(index) {
                1 => (host.map_or(of_buffer(|it| it.context as u64), |it| it.1 as u64), 8),
                2 => (buffer.map_or((host.is_some() || world.memory.is_pinned(address, 1)).into(), |_| 2), 4),
                7 => (host.map_or(of_buffer(|it| it.id), |it| it.2), 8),
                8 => (of_buffer(|it| (it.kind == Kind::Managed).into()), 4),
                9 => (of_buffer(|it| it.device as u64), 4),
                11 => (range.map_or(0, |it| it.0 as u64), 8),
                12 => (range.map_or(0, |it| *it.1 as u64), 8),
                17 => (of_buffer(|it| if it.kind == Kind::Pooled { 0x900 } else { 0 }), 8),
                _ => return Err(Code::InvalidValue),
            };
            ptr::copy(value.to_le_bytes().as_ptr(), (*places.add(index)).cast(), width);
        }
    }
}
