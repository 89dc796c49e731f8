//! Unnamed shared memory, and mappings that own their addresses.
//!
//! A [`Memfd`] cannot shrink and a mapping of it never reaches past its end, so no peer can cause `SIGBUS`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::{io, mem, ptr};

use rustix::fs::{self, FallocateFlags, FileType, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};

use crate::mem::Span;
use crate::{Error, Result, Status};

/// Zeroed memory that processes share by descriptor.
///
/// A page costs nothing until it is touched, and all of it goes with the last descriptor or mapping.
#[derive(Debug)]
pub struct Memfd {
    fd: OwnedFd,
    len: usize,
}

impl Memfd {
    /// Makes `len` bytes. `name` only labels them in `/proc`.
    ///
    /// # Errors
    /// If the process is out of descriptors, or the kernel refuses.
    pub fn new(name: &str, len: usize) -> Result<Self> {
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            // A host may insist on `NOEXEC_SEAL`, which kernels before 6.3 do not know.
            let fd = match fs::memfd_create(name, flags | MemfdFlags::NOEXEC_SEAL) {
                Err(Errno::INVAL) => fs::memfd_create(name, flags),
                made => made,
            }?;
            fs::ftruncate(&fd, len as u64)?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)?;
            Ok::<_, Errno>(Self { fd, len })
        };
        check_len(len)?;
        create().map_err(|cause| Error::os(format_args!("cannot make {len} bytes of shared memory"), cause))
    }

    /// Makes it `len` bytes long, which is longer than it was.
    ///
    /// # Errors
    /// Past `ulimit -f`.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        check_len(len)?;
        fs::ftruncate(&self.fd, len as u64)
            .map_err(|cause| Error::os(format_args!("cannot make {len} bytes of shared memory"), cause))?;
        self.len = len;
        Ok(())
    }

    /// Fills `out` from `offset`, which makes no page take memory.
    ///
    /// # Errors
    /// `OutOfRange` if those bytes are not all inside.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let len = out.len();
        if rustix::io::pread(&self.fd, out, offset as u64) == Ok(len) {
            Ok(())
        } else {
            Err(Status::OutOfRange.into())
        }
    }

    /// Writes `bytes` at `offset`.
    ///
    /// # Errors
    /// If there is no memory for their page.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match rustix::io::pwrite(&self.fd, bytes, offset as u64) {
            Ok(len) if len == bytes.len() => Ok(()),
            failed => Err(Error::os("cannot write shared memory", failed.err().unwrap_or(Errno::NOMEM))),
        }
    }

    /// Gives back the pages of `range`, which then reads as zeros.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn discard(&self, range: Range<usize>) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.fd, flags, range.start as u64, range.len() as u64)
            .map_err(|cause| Error::os("cannot give back shared memory", cause))
    }

    /// Fails with `InvalidAddress` unless it is a memfd that is sealed against shrinking.
    fn from_fd(fd: OwnedFd) -> Result<Self> {
        if !fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(not_sealed());
        }
        let stat = fs::fstat(&fd).map_err(|cause| Error::os("cannot measure shared memory", cause))?;
        Ok(Self { fd, len: stat.st_size as usize })
    }

    /// Opens what process `pid` has as descriptor `fd`. It never blocks, whatever that is.
    ///
    /// Process ids and descriptors are reused, so the caller checks that the contents are those it expects.
    ///
    /// # Errors
    /// If the process or the descriptor is gone or out of reach; `InvalidAddress` if it is something else.
    pub fn open_from(pid: u32, fd: i32) -> Result<Self> {
        let copy = || {
            let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
            process::pidfd_getfd(process::pidfd_open(pid, PidfdFlags::empty())?, fd, PidfdGetfdFlags::empty())
        };
        Self::from_fd(copy().or_else(|_| open_through_proc(pid, fd))?)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Maps the `len` bytes from `offset`, which is a multiple of the page size.
    ///
    /// # Errors
    /// `OutOfRange` if they are not all inside; `NoMemory` if the address space is used up.
    pub fn map(&self, offset: usize, len: usize, writable: bool) -> Result<Mapping> {
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        self.map_with(0, offset, len, protection, MapFlags::SHARED)
    }

    /// Maps the `len` bytes from `offset` writably, at exactly `address`.
    ///
    /// # Errors
    /// As for [`map`](Self::map); `AlreadyExists` if something is mapped there, which is left as it was.
    pub fn map_at(&self, address: usize, offset: usize, len: usize) -> Result<Mapping> {
        if address == 0 || !address.is_multiple_of(rustix::param::page_size()) {
            let message = format!("cannot map memory at {address:#x}: it is not the start of a usable page");
            return Err(Error::new(Status::InvalidParam, message));
        }
        let flags = MapFlags::SHARED | MapFlags::FIXED_NOREPLACE;
        match self.map_with(address, offset, len, ProtFlags::READ | ProtFlags::WRITE, flags) {
            Ok(mapping) if mapping.span.address() == address => Ok(mapping),
            Err(error) if error.vendor_code() != libc::EEXIST.unsigned_abs() => Err(error),
            // Kernels before 4.17 take the address as a hint, and answer with another.
            _ => Err(Error::new(
                Status::AlreadyExists,
                format!("cannot map {len} bytes at {address:#x}: something is mapped there"),
            )),
        }
    }

    /// Maps the `len` bytes from `offset`, a multiple of [`HUGE_PAGE`], writably and in huge pages where the kernel has some.
    ///
    /// # Errors
    /// As for [`map`](Self::map).
    pub fn map_huge(&self, offset: usize, len: usize) -> Result<Mapping> {
        const MADV_COLLAPSE: i32 = 25;
        let room = Mapping::anonymous(len.checked_add(HUGE_PAGE).ok_or(Status::NoMemory)?)?;
        let address = room.span.address().next_multiple_of(HUGE_PAGE);
        drop(room);
        let mapping = self.map_at(address, offset, len).or_else(|_| self.map(offset, len, true))?;
        let whole = mapping.span.slice(0, len / HUGE_PAGE * HUGE_PAGE);
        // The usual advice counts only where `shmem_enabled` says so. Collapsing does anywhere, given a page to start from.
        // SAFETY: the pages are the new mapping's, and neither advice changes their bytes.
        unsafe {
            for at in (0..whole.len()).step_by(HUGE_PAGE) {
                libc::madvise(whole.as_ptr().add(at).cast(), 1, libc::MADV_POPULATE_WRITE);
            }
            libc::madvise(whole.as_ptr().cast(), whole.len(), MADV_COLLAPSE);
        }
        Ok(mapping)
    }

    fn map_with(
        &self,
        address: usize,
        offset: usize,
        len: usize,
        protection: ProtFlags,
        flags: MapFlags,
    ) -> Result<Mapping> {
        if offset > self.len || len > self.len - offset {
            let message = format!("cannot map {len} bytes from offset {offset} of {} shared bytes", self.len);
            return Err(Error::new(Status::OutOfRange, message));
        }
        let address = ptr::without_provenance_mut(address);
        // SAFETY: no caller passes `FIXED`, so no mapping is replaced.
        let start = unsafe { mm::mmap(address, len, protection, flags, &self.fd, offset as u64) }
            .map_err(|cause| cannot_map(len, cause.into()))?;
        Ok(Mapping { span: Span::new(start.cast(), len) })
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Refuses a file that is longer than `ulimit -f`, past which the kernel would end the process with `SIGXFSZ`.
pub(super) fn check_len(len: usize) -> Result<()> {
    if process::getrlimit(process::Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        let message = format!("cannot make {len} bytes of shared memory; raise `ulimit -f`");
        return Err(Error::new(Status::ExceedsLimit, message));
    }
    Ok(())
}

pub(super) fn cannot_map(len: usize, cause: io::Error) -> Error {
    let is_short = cause.raw_os_error() == Some(libc::ENOMEM);
    let limits = if is_short { " (see `ulimit -v` and vm.max_map_count)" } else { "" };
    Error::os(format_args!("cannot map {len} bytes of shared memory{limits}"), cause)
}

/// The way in where `pidfd_getfd` is missing or refused, as it is under Yama.
fn open_through_proc(pid: u32, fd: i32) -> Result<OwnedFd> {
    open_in_memory(format!("/proc/{pid}/fd/{fd}").as_ref()).map_err(|cause| match cause {
        Errno::INVAL => not_sealed(),
        cause => Error::os(format_args!("cannot open descriptor {fd} of process {pid}"), cause),
    })
}

/// Opens a plain file that is in memory. Anything else gives `INVAL`.
pub(super) fn open_in_memory(path: &Path) -> Result<OwnedFd, Errno> {
    // `PATH` pins the file without opening it, which for a pipe or a device could block or have effects.
    let pinned = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    if !FileType::from_raw_mode(fs::fstat(&pinned)?.st_mode).is_file() || !is_in_memory(&pinned) {
        return Err(Errno::INVAL);
    }
    let path = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
    fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
}

pub(super) fn is_in_memory(file: impl AsFd) -> bool {
    fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC as fs::FsWord)
}

fn not_sealed() -> Error {
    Error::new(Status::InvalidAddress, "the descriptor is not sealed shared memory")
}

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Mapped pages, which are unmapped when it is dropped.
#[derive(Debug)]
pub struct Mapping {
    span: Span,
}

impl Mapping {
    /// Maps `len` zeroed, writable bytes that are private to this process.
    ///
    /// # Errors
    /// `NoMemory` if the address space is used up.
    pub fn anonymous(len: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }
            .map_err(|cause| Error::os(format_args!("cannot map {len} bytes"), cause))?;
        Ok(Self { span: Span::new(start.cast(), len) })
    }

    /// Maps `range` of a file writably.
    pub(super) fn shared(file: impl AsFd, range: Range<usize>) -> Result<Self> {
        let (protection, len) = (ProtFlags::READ | ProtFlags::WRITE, range.len());
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, range.start as u64) };
        Ok(Self { span: Span::new(start.map_err(|cause| cannot_map(len, cause.into()))?.cast(), len) })
    }

    /// # Safety
    /// `span` is mapped, and nothing else owns it.
    pub(super) unsafe fn adopt(span: Span) -> Self {
        Self { span }
    }

    /// Unmaps all but `range`, whose ends are multiples of the page size.
    pub(super) fn keep(self, range: Range<usize>) -> Self {
        let whole = mem::ManuallyDrop::new(self).span;
        let others = [whole.slice(0, range.start), whole.slice(range.end, whole.len() - range.end)];
        others.into_iter().filter(|span| !span.is_empty()).for_each(|span| drop(Self { span }));
        Self { span: whole.slice(range.start, range.len()) }
    }

    /// The bytes that were asked for. They start on a page.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

/// Makes shared pages zeros in every process, and gives their memory back unless they are locked.
///
/// # Safety
/// `pages` are mapped shared and writable, and nobody uses them meanwhile.
pub unsafe fn clear(pages: Span) {
    // SAFETY: the caller gives up their contents.
    unsafe {
        if mm::madvise(pages.as_ptr().cast(), pages.len(), Advice::LinuxRemove).is_err() {
            pages.as_mut_slice().fill(0);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A program that reports its unmappings does not see this one.
        crate::rcache::memory_unmapped(self.span.address(), self.span.len());
        // SAFETY: the pages are ours, and whoever touches them through the span keeps `self` alive.
        // It fails only if splitting a mapping would pass `vm.max_map_count`, and then the pages stay.
        let _ = unsafe { mm::munmap(self.span.as_ptr().cast(), self.span.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 16;

    #[test]
    fn each_way_of_opening_reaches_the_same_bytes() {
        let memfd = Memfd::new("test", LEN).unwrap();
        let (pid, fd) = (std::process::id(), memfd.as_fd().as_raw_fd());
        let ours = memfd.map(0, LEN, true).unwrap();
        // SAFETY: the mapping is writable, and nothing else uses it.
        unsafe { ours.span().as_mut_slice().fill(7) };
        for opened in [Memfd::open_from(pid, fd), open_through_proc(pid, fd).and_then(Memfd::from_fd)] {
            let theirs = opened.unwrap().map(0, LEN, false).unwrap();
            // SAFETY: nothing writes the bytes any more.
            assert_eq!(unsafe { theirs.span().as_slice() }, [7; LEN]);
        }
    }

    #[test]
    fn it_cannot_shrink_or_be_mapped_past_its_end() {
        let memfd = Memfd::new("test", LEN).unwrap();
        assert_eq!(fs::ftruncate(&memfd, 0), Err(Errno::PERM));
        assert_eq!(memfd.map(0, LEN + 1, true).unwrap_err().status(), Status::OutOfRange);
        assert_eq!(memfd.map(LEN, usize::MAX, true).unwrap_err().status(), Status::OutOfRange);
    }

    #[test]
    fn a_pipe_or_an_unsealed_memfd_is_refused() {
        let pipe = OwnedFd::from(std::io::pipe().unwrap().0);
        for fd in [pipe, fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap()] {
            let (pid, fd) = (std::process::id(), fd.as_raw_fd());
            for opened in [Memfd::open_from(pid, fd), open_through_proc(pid, fd).and_then(Memfd::from_fd)] {
                assert_eq!(opened.unwrap_err().status(), Status::InvalidAddress);
            }
        }
    }

    #[test]
    fn a_fixed_address_is_used_only_while_it_is_free() {
        // Far from the program, its heap and where the kernel puts mappings.
        let address = 0x20_0000_0000;
        let memfd = Memfd::new("test", LEN).unwrap();
        let first = memfd.map_at(address, 0, LEN).unwrap();
        assert_eq!(first.span().address(), address);
        assert_eq!(memfd.map_at(address, 0, LEN).unwrap_err().status(), Status::AlreadyExists);
        drop(first);
        memfd.map_at(address, 0, LEN).unwrap();
    }
}
