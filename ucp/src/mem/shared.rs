//! Memory that the library allocates so that processes of one host can map it.
//!
//! Its first page holds the region's id for as long as the region is mapped, and then zero. The pages are never
//! reused, so an access that races with the unmap harms nobody.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::mem::Span;
use ucs::sys::host::Locality;
use ucs::sys::memfd::{Mapping, Memfd};
use ucs::{Error, Result, Status};

/// Where the data starts in the file: a whole number of pages, whatever their size.
const DATA_OFFSET: usize = 64 << 10;

/// Where another process finds the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    /// Equal for the processes that see the same `pid`.
    pub host: u64,
    pub pid: u32,
    pub fd: u32,
}

impl Location {
    /// Of a file that this process has open.
    pub(super) fn of(file: &Memfd) -> Self {
        Self { host: this_host(), pid: std::process::id(), fd: file.as_fd().as_raw_fd() as u32 }
    }
}

/// Stands for this kernel and PID namespace.
pub(super) fn this_host() -> u64 {
    static HOST: LazyLock<Locality> = LazyLock::new(Locality::here);
    (HOST.boot >> 64) as u64 ^ HOST.boot as u64 ^ HOST.pid_namespace
}

/// One process's mapping of the memory.
pub(crate) struct View {
    control: Mapping,
    data: Mapping,
}

impl View {
    /// Maps a peer's region `id`.
    pub(super) fn attach(at: Location, id: u64, len: usize, writable: bool) -> Result<Self> {
        let file = Memfd::open_from(at.pid, at.fd as i32)?;
        if file.len().checked_sub(DATA_OFFSET) != Some(len) {
            return Err(Status::InvalidAddress.into());
        }
        let view = Self {
            control: file.map(0, size_of::<u64>(), false)?,
            data: file.map(DATA_OFFSET, len, writable)?,
        };
        if view.holds(id) { Ok(view) } else { Err(Status::InvalidAddress.into()) }
    }

    #[inline]
    pub fn data(&self) -> Span {
        self.data.span()
    }

    /// Whether this is region `id`, and it is still mapped.
    #[inline]
    pub fn holds(&self, id: u64) -> bool {
        // Relaxed: whatever tells this process of the unmap orders the load after the store in `revoke`.
        self.id().load(Ordering::Relaxed) == id
    }

    #[inline]
    fn id(&self) -> &AtomicU64 {
        // SAFETY: the page is mapped while `self` lives, and every process reads the word atomically.
        unsafe { &*self.control.span().as_ptr().cast() }
    }
}

/// The owner's side.
pub(super) struct SharedMemory {
    file: Memfd,
    view: View,
    /// A forked child shares the pages, but the region is not its to revoke.
    owner: u32,
}

impl SharedMemory {
    /// Zeroed memory for region `id`, at `address` if there is one.
    pub fn new(id: u64, len: usize, address: Option<usize>) -> Result<Self> {
        let file_len = len.checked_add(DATA_OFFSET).ok_or_else(|| Error::from(Status::NoMemory))?;
        let file = Memfd::new("rucx-region", file_len)?;
        let data = match address {
            Some(address) => file.map_at(address, DATA_OFFSET, len)?,
            None => file.map(DATA_OFFSET, len, true)?,
        };
        let view = View { control: file.map(0, size_of::<u64>(), true)?, data };
        view.id().store(id, Ordering::Relaxed);
        Ok(Self { file, view, owner: std::process::id() })
    }

    pub fn span(&self) -> Span {
        self.view.data()
    }

    pub fn location(&self) -> Location {
        Location { pid: self.owner, ..Location::of(&self.file) }
    }

    pub fn revoke(&self) {
        if self.owner == std::process::id() {
            self.view.id().store(0, Ordering::SeqCst);
        }
    }
}
