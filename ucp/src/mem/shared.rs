//! Memory that the library allocates so that processes of one host can map it.
//!
//! A context's regions lie one after another in one file, so none has a descriptor of its own. The page before each holds
//! its id and length for as long as it is mapped. Its pages are then given back and read as zeros, and their place is
//! never used again. So a write that races with the unmap harms nobody, and a read has to look at the id afterwards.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use ucs::mem::Span;
use ucs::sys::host::Locality;
use ucs::sys::memfd::{HUGE_PAGE, Mapping, Memfd};
use ucs::{Error, Result, Status};

/// How far a region's data is from its id: a whole number of pages, whatever their size.
const DATA_OFFSET: usize = 64 << 10;

/// Where another process finds a part of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Location {
    /// Equal for the processes that see the same `pid`.
    pub host: u64,
    pub pid: u32,
    pub fd: u32,
    pub offset: u64,
}

impl Location {
    /// Of a file that this process has open.
    pub(super) fn of(file: &Memfd) -> Self {
        Self { host: this_host(), pid: process::id(), fd: file.as_fd().as_raw_fd() as u32, offset: 0 }
    }
}

/// Stands for this kernel and PID namespace.
pub(super) fn this_host() -> u64 {
    static HOST: LazyLock<Locality> = LazyLock::new(Locality::here);
    (HOST.boot >> 64) as u64 ^ HOST.boot as u64 ^ HOST.pid_namespace
}

/// A peer's mapping of a region.
pub(crate) struct View {
    control: Mapping,
    data: Mapping,
}

impl View {
    /// Maps a peer's region `id`.
    pub(super) fn attach(at: Location, id: u64, len: usize, writable: bool) -> Result<Self> {
        let (file, offset) = (Memfd::open_from(at.pid, at.fd as i32)?, at.offset as usize);
        let mut found = [0; 2 * size_of::<u64>()];
        file.read(offset, &mut found)?;
        if found != label(id, len) {
            return Err(Status::InvalidAddress.into());
        }
        Ok(Self {
            control: file.map(offset, size_of::<u64>(), false)?,
            data: file.map(offset + DATA_OFFSET, len, writable)?,
        })
    }

    #[inline]
    pub fn data(&self) -> Span {
        self.data.span()
    }

    /// Whether this is region `id`, and it is still mapped.
    #[inline]
    pub fn holds(&self, id: u64) -> bool {
        // Relaxed: whatever tells this process of the unmap orders the load after the write in `revoke`.
        self.id().load(Ordering::Relaxed) == id
    }

    /// Whether it still holds `id` after what has been read from it, which is then its bytes and not zeros.
    #[inline]
    pub fn has_held(&self, id: u64) -> bool {
        // Acquire: keeps the reads before the load.
        fence(Ordering::Acquire);
        self.holds(id)
    }

    #[inline]
    fn id(&self) -> &AtomicU64 {
        // SAFETY: the page is mapped while `self` lives, and every process reads the word atomically.
        unsafe { &*self.control.span().as_ptr().cast() }
    }
}

fn label(id: u64, len: usize) -> [u8; 16] {
    zerocopy::transmute!([id, len as u64])
}

/// The file that a context's new regions go into. It is closed with the last of them.
#[derive(Default)]
pub(crate) struct Allocator(Mutex<Weak<Mutex<Arena>>>);

struct Arena {
    file: Memfd,
    /// Where each region starts, and where it ends.
    regions: BTreeMap<usize, usize>,
    owner: u32,
}

impl Arena {
    /// Adds room for a region that takes `len` bytes of the file, with its data at a multiple of `alignment`, and returns where
    /// that starts.
    fn add(&mut self, len: usize, alignment: usize) -> Result<usize> {
        let start = (self.file.len() + DATA_OFFSET).next_multiple_of(alignment) - DATA_OFFSET;
        let end = start.checked_add(len).ok_or(Status::NoMemory)?;
        self.file.grow(end)?;
        self.regions.insert(start, end);
        Ok(start)
    }

    /// Gives back the pages between the neighbours of the region at `start`, with any that stale keys have touched.
    fn remove(&mut self, start: usize) -> Result<()> {
        self.regions.remove(&start);
        let from = self.regions.range(..start).next_back().map_or(0, |(_, &end)| end);
        let to = self.regions.range(start..).next().map_or(self.file.len(), |(&start, _)| start);
        self.file.discard(from.next_multiple_of(DATA_OFFSET)..to.next_multiple_of(DATA_OFFSET))
    }
}

impl Allocator {
    fn place(&self, len: usize, alignment: usize) -> Result<Place> {
        let mut current = self.0.lock();
        let place = |arena: Arc<Mutex<Arena>>| {
            let start = arena.lock().add(len, alignment)?;
            Ok::<_, Error>(Place { arena, start, owner: process::id() })
        };
        // A file that has reached `ulimit -f` is left to its regions.
        let arena = current.upgrade().filter(|arena| arena.lock().owner == process::id());
        arena.and_then(|arena| place(arena).ok()).map_or_else(
            || {
                let arena = Arena {
                    file: Memfd::new("rucx-regions", 0)?,
                    regions: BTreeMap::new(),
                    owner: process::id(),
                };
                let place = place(Arc::new(arena.into()))?;
                *current = Arc::downgrade(&place.arena);
                Ok(place)
            },
            Ok,
        )
    }
}

/// A region's part of its file.
struct Place {
    arena: Arc<Mutex<Arena>>,
    start: usize,
    /// A forked child shares the pages, but they are not its to revoke or to give back.
    owner: u32,
}

impl Drop for Place {
    fn drop(&mut self) {
        if self.owner == process::id()
            && let Err(error) = self.arena.lock().remove(self.start)
        {
            ucs::debug!("a region's memory stays until its context's other regions have gone: {error}");
        }
    }
}

/// The owner's side of a region.
pub(super) struct SharedMemory {
    data: Mapping,
    place: Place,
}

impl SharedMemory {
    /// Zeroed memory for region `id`, at `address` if there is one.
    pub fn new(
        allocator: &Allocator,
        id: u64,
        len: usize,
        address: Option<usize>,
        is_huge: bool,
    ) -> Result<Self> {
        let is_huge = is_huge && len >= HUGE_PAGE;
        let alignment = if is_huge { HUGE_PAGE } else { DATA_OFFSET };
        let place = allocator.place(len.checked_add(DATA_OFFSET).ok_or(Status::NoMemory)?, alignment)?;
        let arena = place.arena.lock();
        let data = match address {
            Some(address) => arena.file.map_at(address, place.start + DATA_OFFSET, len)?,
            None if is_huge => arena.file.map_huge(place.start + DATA_OFFSET, len)?,
            None => arena.file.map(place.start + DATA_OFFSET, len, true)?,
        };
        arena.file.write(place.start, &label(id, len))?;
        drop(arena);
        Ok(Self { data, place })
    }

    pub fn span(&self) -> Span {
        self.data.span()
    }

    pub fn location(&self) -> Location {
        let Place { arena, start, owner } = &self.place;
        Location { pid: *owner, offset: *start as u64, ..Location::of(&arena.lock().file) }
    }

    pub fn revoke(&self) {
        if self.place.owner == process::id()
            && let Err(error) = self.place.arena.lock().file.write(self.place.start, &label(0, 0))
        {
            ucs::error!("cannot revoke a region: {error}");
        }
    }
}
