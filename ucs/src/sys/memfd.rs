//! Unnamed shared memory, and mappings that own their addresses.
//!
//! A [`Memfd`] cannot shrink and a mapping of it never reaches past its end, so no peer can cause `SIGBUS`.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};

use crate::mem::Span;
use crate::{Error, Result, Status};

/// Zeroed memory of a fixed length that processes share by descriptor.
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
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, Errno>(Self { fd, len })
        };
        // Past this limit the kernel sends `SIGXFSZ`, which would end the process.
        if process::getrlimit(process::Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
            let message = format!("cannot make {len} bytes of shared memory; raise `ulimit -f`");
            return Err(Error::new(Status::ExceedsLimit, message));
        }
        create().map_err(|cause| Error::os(format_args!("cannot make {len} bytes of shared memory"), cause))
    }

    /// Takes over a descriptor that a peer passed.
    ///
    /// # Errors
    /// `InvalidAddress` if it is not a memfd that is sealed against shrinking.
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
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
            .map_err(|cause| Error::os(format_args!("cannot map {len} bytes of shared memory"), cause))?;
        Ok(Mapping { span: Span::new(start.cast(), len) })
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The way in where `pidfd_getfd` is missing or refused, as it is under Yama.
fn open_through_proc(pid: u32, fd: i32) -> Result<OwnedFd> {
    let failed = |cause| Error::os(format_args!("cannot open descriptor {fd} of process {pid}"), cause);
    // `PATH` pins the file without opening it, which for a pipe or a device could block or have effects.
    let pinned = fs::open(format!("/proc/{pid}/fd/{fd}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let pinned = pinned.map_err(failed)?;
    let path = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
    let is_memfd = fs::readlink(&path, Vec::new()).map_err(failed)?.as_bytes().starts_with(b"/memfd:")
        && FileType::from_raw_mode(fs::fstat(&pinned).map_err(failed)?.st_mode).is_file();
    if !is_memfd {
        return Err(not_sealed());
    }
    fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).map_err(failed)
}

fn not_sealed() -> Error {
    Error::new(Status::InvalidAddress, "the descriptor is not sealed shared memory")
}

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

    /// The bytes that were asked for. They start on a page.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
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
