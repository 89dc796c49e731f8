//! userfaultfd, used only to hear of pages that go away.
//!
//! Memory is registered for write protection and none is ever protected, so there are no faults to serve.
//! A thread that unmaps watched memory sleeps until its event has been read.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::ioctl::{Updater, ioctl};

const UFFDIO_API: u32 = 0xc018_aa3f;
const UFFDIO_REGISTER: u32 = 0xc020_aa00;
const UFFDIO_UNREGISTER: u32 = 0x8010_aa01;
const UFFDIO_WRITEPROTECT: u32 = 0xc018_aa06;
const API: u64 = 0xaa;
const USER_MODE_ONLY: i32 = 1;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const FEATURE_WRITE_PROTECT: u64 = 1;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// Addresses whose pages are no longer the ones they were.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub range: Range<usize>,
    /// The mapping went too, and whatever comes there next is not watched.
    pub unmapped: bool,
}

#[derive(Debug)]
pub(crate) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    pub fn open() -> io::Result<Self> {
        // SAFETY: the call takes only flags.
        let open = |mode: i32| unsafe {
            libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | mode) as i32
        };
        // The mode that needs no privilege is unknown before Linux 5.11.
        let fd = match open(USER_MODE_ONLY) {
            ..0 if io::Error::last_os_error().kind() == io::ErrorKind::InvalidInput => open(0),
            fd => fd,
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and ours.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        // Not `UFFD_FEATURE_WP_ASYNC`, which would let files be watched: releasing one can crash Linux 6.12.
        let mut api = [API, FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP, 0];
        // SAFETY: `struct uffdio_api` is these three words.
        unsafe { ioctl(&fd, Updater::<UFFDIO_API, _>::new(&mut api)) }?;
        if api[1] & FEATURE_WRITE_PROTECT == 0 {
            return Err(Errno::NOTSUP.into());
        }
        Ok(Self(fd))
    }

    /// Watches these whole pages, if it does not yet. It fails if another userfaultfd has any of them.
    pub fn watch(&self, pages: Range<usize>) -> io::Result<()> {
        let mut register = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        // SAFETY: `struct uffdio_register` is these four words.
        Ok(unsafe { ioctl(&self.0, Updater::<UFFDIO_REGISTER, _>::new(&mut register)) }?)
    }

    /// Leaves these whole pages to others.
    pub fn release(&self, pages: &Range<usize>) -> io::Result<()> {
        // SAFETY: `struct uffdio_range` is these two words.
        Ok(unsafe {
            ioctl(
                &self.0,
                Updater::<UFFDIO_UNREGISTER, _>::new(&mut [pages.start as u64, pages.len() as u64]),
            )
        }?)
    }

    /// Whether the event of every change so far has been read.
    ///
    /// The kernel answers `EAGAIN` from before a change until after its event is read. It does so before
    /// it looks at the range, so an empty one costs no lock and changes nothing.
    #[inline]
    pub fn is_quiet(&self) -> io::Result<bool> {
        // SAFETY: `struct uffdio_writeprotect` is three words.
        match unsafe { ioctl(&self.0, Updater::<UFFDIO_WRITEPROTECT, _>::new(&mut [0_u64; 3])) } {
            Ok(()) | Err(Errno::INVAL) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Sleeps until there is an event.
    pub fn wait(&self) -> io::Result<()> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None))?;
        Ok(())
    }

    /// Reads some events, which lets the threads that caused them go on. It allocates nothing.
    pub fn read(&self, mut changed: impl FnMut(Change)) -> io::Result<()> {
        let mut messages = [[0_usize; 4]; 32];
        // SAFETY: the buffer is as long as stated, and any bytes are valid in it.
        let len =
            unsafe { libc::read(self.0.as_raw_fd(), messages.as_mut_ptr().cast(), size_of_val(&messages)) };
        let Ok(len) = usize::try_from(len) else {
            let cause = io::Error::last_os_error();
            return if cause.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(cause) };
        };
        for &[head, start, end, moved] in &messages[..len / size_of::<[usize; 4]>()] {
            match head.to_ne_bytes()[0] {
                EVENT_REMAP => changed(Change { range: start..start.saturating_add(moved), unmapped: true }),
                EVENT_REMOVE => changed(Change { range: start..end, unmapped: false }),
                EVENT_UNMAP => changed(Change { range: start..end, unmapped: true }),
                _ => {}
            }
        }
        Ok(())
    }
}
