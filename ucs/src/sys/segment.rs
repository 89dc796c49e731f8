//! Shared memory that processes of one user find by a number, and map with no descriptor left open.
//!
//! It goes with its last mapping, even if all its processes are killed. Only a file that has been given a name outlasts
//! them, until the next process of that user makes one. No page is touched before the file system has room for it,
//! so none gives `SIGBUS`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{io, mem, process, ptr};

use rustix::fs::{self, AtFlags, CWD, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::exit::Hook;
use super::fork::{CloseOnFork, WipeOnFork};
use super::host;
use super::memfd::{self, Mapping, Memfd};
use crate::mem::Span;
use crate::{Error, Result, Status};

const FOLDER: &str = "/dev/shm";

/// What processes have to share to find a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An IPC namespace.
    SysV = 0,
    /// A PID namespace, or `/dev/shm` once it has [a name](Segment::publish).
    File = 1,
}

/// Finds a segment. Its first eight bytes are the number, so no later segment is taken for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    /// Which kind it is.
    pub kind: Kind,
    /// Never 0 or all ones. It holds the System V id, or the maker's process id and descriptor; the rest is random.
    pub number: u64,
}

const PID_BITS: u32 = 22;
const FD_BITS: u32 = 20;

impl Handle {
    /// One whose low `bits` are `known`.
    fn new(kind: Kind, known: u64, bits: u32) -> Self {
        let random = u64::from_ne_bytes(host::secret()) >> 2 | 1 << 63;
        Self { kind, number: random >> bits << bits | known }
    }

    /// Maps `range`, whose ends are multiples of the page size.
    ///
    /// # Errors
    /// `NotConnected` if the segment has gone. Any other error names what is lacking.
    pub fn map(self, range: Range<usize>) -> Result<Mapping> {
        if self.kind == Kind::SysV {
            return self.attach(range);
        }
        let (pid, fd) = (self.number % (1 << PID_BITS), (self.number >> PID_BITS) % (1 << FD_BITS));
        let file = self.open(self.path(), &range).or_else(|error| match error.status() {
            Status::NotConnected => self.open(format!("/proc/{pid}/fd/{fd}").into(), &range),
            _ => Err(error),
        })?;
        allocate(&file, &range)?;
        Mapping::shared(file, range)
    }

    fn path(self) -> PathBuf {
        format!("{FOLDER}/{}{:016x}", prefix(), self.number).into()
    }

    fn open(self, path: PathBuf, range: &Range<usize>) -> Result<OwnedFd> {
        let file = memfd::open_in_memory(&path).map_err(|cause| match cause {
            Errno::NOENT | Errno::SRCH | Errno::INVAL => gone(),
            cause => Error::os(format_args!("cannot open {}", path.display()), cause),
        })?;
        let mut number = [0; size_of::<u64>()];
        let is_it = fs::fstat(&file)
            .is_ok_and(|stat| stat.st_uid == geteuid().as_raw() && stat.st_size as usize >= range.end)
            && rustix::io::pread(&file, &mut number, 0).is_ok()
            && u64::from_ne_bytes(number) == self.number;
        if is_it { Ok(file) } else { Err(gone()) }
    }

    fn attach(self, range: Range<usize>) -> Result<Mapping> {
        let id = (self.number % (1 << 31)) as libc::c_int;
        // SAFETY: all zeros is a valid `shmid_ds`.
        let mut stat: libc::shmid_ds = unsafe { mem::zeroed() };
        // SAFETY: `stat` has room for the answer.
        let whole = match unsafe { libc::shmctl(id, libc::IPC_STAT, &mut stat) } {
            0 if stat.shm_perm.cuid != geteuid().as_raw() || stat.shm_segsz < range.end => return Err(gone()),
            0 => attach(id, stat.shm_segsz),
            _ => Err(io::Error::last_os_error()),
        };
        let whole = whole.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL | libc::EIDRM) => gone(),
            _ => memfd::cannot_map(stat.shm_segsz, cause),
        })?;
        // SAFETY: the first page is mapped, and its first word is written only before anyone else knows the id.
        let is_it = unsafe { whole.span().as_ptr().cast::<u64>().read_volatile() } == self.number;
        if is_it { Ok(whole.keep(range)) } else { Err(gone()) }
    }
}

fn gone() -> Error {
    Error::new(Status::NotConnected, "its shared memory has gone")
}

/// Maps the whole of a System V segment of `len` bytes.
fn attach(id: libc::c_int, len: usize) -> io::Result<Mapping> {
    // SAFETY: the kernel chooses the address, so no mapping is replaced.
    let start = unsafe { libc::shmat(id, ptr::null(), 0) };
    if start as isize == -1 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: those pages have just been mapped, and unmapping them detaches the segment.
    Ok(unsafe { Mapping::adopt(Span::new(start.cast(), len)) })
}

/// Has the file system set `range` aside.
fn allocate(file: impl AsFd, range: &Range<usize>) -> Result<()> {
    let allocate = || fs::fallocate(&file, FallocateFlags::empty(), range.start as u64, range.len() as u64);
    rustix::io::retry_on_intr(allocate)
        .map_err(|cause| Error::os(format_args!("cannot take {} bytes of {FOLDER}", range.len()), cause))
}

/// A segment of this process's making, which peers can map for as long as this lives.
#[derive(Debug)]
pub struct Segment {
    handle: Handle,
    /// For a [`Kind::File`].
    file: Option<CloseOnFork>,
    folder: Option<u64>,
    front: WipeOnFork,
    maker: u32,
}

impl Segment {
    /// Makes `len` zeroed bytes, of which the first eight then hold its number, and maps the first `front_len`.
    ///
    /// Of those, touch only the first page, and what a peer has [mapped](Handle::map).
    ///
    /// # Errors
    /// If the kernel refuses that kind, or a limit has been reached.
    pub fn new(kind: Kind, len: usize, front_len: usize) -> Result<Self> {
        let (handle, file, folder, front) = if kind == Kind::SysV {
            let (id, whole) = make_sysv(len)?;
            (Handle::new(kind, id.into(), 31), None, None, whole.keep(0..front_len))
        } else {
            let (file, folder) = make_file(len)?;
            let fd = u64::from(file.as_fd().as_raw_fd().unsigned_abs()) % (1 << FD_BITS);
            let handle = Handle::new(kind, fd << PID_BITS | u64::from(process::id()), PID_BITS + FD_BITS);
            let front = Mapping::shared(&file, 0..front_len)?;
            (handle, Some(file), folder, front)
        };
        // SAFETY: the first page is mapped and set aside, and nobody else knows of it.
        unsafe { front.span().as_ptr().cast::<u64>().write(handle.number) };
        Ok(Self { handle, file, folder, front: WipeOnFork::new(front)?, maker: process::id() })
    }

    /// What peers find it by.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The part that was mapped when it was made.
    pub fn front(&self) -> Span {
        self.front.span()
    }

    /// As [`Handle::map`], but touch only what a peer has mapped too.
    ///
    /// # Errors
    /// If the address space is used up.
    pub fn map(&self, range: Range<usize>) -> Result<Mapping> {
        match &self.file {
            Some(file) => Mapping::shared(file, range),
            None => self.handle.attach(range),
        }
    }

    /// Has the file system set `range` aside, as a peer's [`Handle::map`] would.
    ///
    /// # Errors
    /// If that is full.
    pub fn set_aside(&self, range: Range<usize>) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| allocate(file, &range))
    }

    /// A number that is equal for the segments of one `/dev/shm`, if it can have a name there.
    pub fn folder(&self) -> Option<u64> {
        self.folder
    }

    /// Gives it its name in `/dev/shm`, unless it has that. The name goes when this is dropped, and at `exit`.
    ///
    /// # Errors
    /// `Unsupported` without a [`folder`](Self::folder); `AlreadyExists` if another segment has the same number.
    pub fn publish(&self) -> Result<()> {
        static HOOK: Hook = Hook::new(|| remove_names(|_| true));
        let file = self.file.as_ref().filter(|_| self.folder.is_some()).ok_or(Status::Unsupported)?;
        let (mut names, path) = (names(), self.handle.path());
        if names.contains(&(self.maker, self.handle)) {
            return Ok(());
        }
        let own = format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd());
        fs::linkat(CWD, own, CWD, &path, AtFlags::SYMLINK_FOLLOW).map_err(|cause| {
            let error = Error::os(format_args!("cannot make {}", path.display()), cause);
            if cause == Errno::EXIST { error.with_status(Status::AlreadyExists) } else { error }
        })?;
        names.push((self.maker, self.handle));
        HOOK.register();
        Ok(())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.folder.is_some() && self.maker == process::id() {
            remove_names(|handle| handle == self.handle);
        }
    }
}

fn make_sysv(len: usize) -> Result<(u32, Mapping)> {
    // SAFETY: the call takes no pointer.
    let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600) };
    if id < 0 {
        let doing = format!("cannot make {len} bytes of System V memory (see `ipcs -l`)");
        return Err(Error::os(doing, io::Error::last_os_error()));
    }
    let whole = attach(id, len);
    // SAFETY: this command takes no buffer. Linux lets others attach until the last mapping has gone.
    unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
    Ok((id.unsigned_abs(), whole.map_err(|cause| memfd::cannot_map(len, cause))?))
}

/// A file with no name: in `/dev/shm`, whose device is returned too, or else where it can never have one.
fn make_file(len: usize) -> Result<(CloseOnFork, Option<u64>)> {
    static SWEEP: Once = Once::new();
    SWEEP.call_once(remove_orphans);
    memfd::check_len(len)?;
    let in_folder = || {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = CloseOnFork::open(|| fs::open(FOLDER, flags, Mode::RUSR | Mode::WUSR)).ok()?;
        let is_ready = memfd::is_in_memory(&file)
            && fs::flock(&file, FlockOperation::NonBlockingLockShared).is_ok()
            && fs::ftruncate(&file, len as u64).is_ok()
            && allocate(&file, &(0..rustix::param::page_size())).is_ok();
        let device = fs::fstat(&file).ok().filter(|_| is_ready)?.st_dev;
        Some((file, Some(device)))
    };
    in_folder().map_or_else(|| Ok((CloseOnFork::duplicate(Memfd::new("rucx", len)?)?, None)), Ok)
}

fn prefix() -> String {
    format!("rucx-{}-", geteuid().as_raw())
}

/// The segments that have names, each after its maker.
fn names() -> MutexGuard<'static, Vec<(u32, Handle)>> {
    static NAMES: Mutex<Vec<(u32, Handle)>> = Mutex::new(Vec::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remove_names(picks: impl Fn(Handle) -> bool) {
    let ours = process::id();
    for (_, handle) in names().extract_if(.., |&mut (maker, handle)| maker == ours && picks(handle)) {
        // One that stays is an orphan.
        _ = fs::unlink(handle.path());
    }
}

/// Removes this user's names whose makers have died, and so no longer hold their locks.
fn remove_orphans() {
    let (entries, prefix) = (std::fs::read_dir(FOLDER).into_iter().flatten().flatten(), prefix());
    for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
        let file = memfd::open_in_memory(&entry.path());
        if file.and_then(|file| fs::flock(file, FlockOperation::NonBlockingLockExclusive)).is_ok() {
            _ = fs::unlink(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: usize = 1 << 16;

    #[test]
    fn a_part_is_found_by_its_handle_until_the_segment_has_gone_and_never_by_another() {
        for kind in [Kind::SysV, Kind::File] {
            let segment = Segment::new(kind, 3 * PART, PART).unwrap();
            let (handle, part) = (segment.handle(), PART..2 * PART);
            let (theirs, ours) = (handle.map(part.clone()).unwrap(), segment.map(part.clone()).unwrap());
            // SAFETY: both are mapped, and nothing else uses them.
            unsafe {
                theirs.span().as_mut_slice().fill(7);
                assert_eq!(ours.span().as_slice(), [7; PART]);
            }
            let status = |handle: Handle, range| handle.map(range).unwrap_err().status();
            assert_eq!(status(handle, 0..4 * PART), Status::NotConnected);
            let other = Handle { number: handle.number ^ 1 << 50, ..handle };
            assert_eq!(status(other, part.clone()), Status::NotConnected);
            drop((segment, theirs, ours));
            assert_eq!(status(handle, part), Status::NotConnected);
        }
    }
}
