//! Cross-memory attach: copies between this process's memory and another's, made by the kernel.
//!
//! A bad address on either side is an error, never a signal. A copy that fails may have moved some bytes.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::mem::MaybeUninit;
use std::{fs, io};

use rustix::process::{PTracer, Pid, set_ptracer};

use super::launcher;
use crate::mem::Span;

/// Why a copy stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The kernel, a security module or a seccomp filter does not allow it. Holds the `errno`.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    /// The process, or at least its main thread, has exited.
    #[error("no such process")]
    Gone,
    /// A page on one side or the other is not mapped, or lacks the right.
    #[error("bad address")]
    BadAddress,
    /// The kernel is out of memory.
    #[error("out of memory")]
    NoMemory,
}

/// The most ranges that one system call is given.
const RANGES: usize = 256;

/// Fills each of `targets` from its address in process `pid`.
///
/// # Errors
/// If not every byte was copied.
///
/// # Safety
/// Whatever is mapped at the targets may be overwritten.
#[doc(alias = "process_vm_readv")]
pub unsafe fn read(pid: u32, targets: impl IntoIterator<Item = (Span, u64)>) -> Result<(), Fault> {
    // SAFETY: the kernel writes only to the targets, which the caller lets it overwrite.
    unsafe { copy(libc::SYS_process_vm_readv, pid, targets.into_iter()) }
}

/// Copies each of `sources` to its address in process `pid`.
///
/// # Errors
/// If not every byte was copied.
///
/// # Safety
/// That process, which may be this one, has offered the bytes at those addresses.
#[doc(alias = "process_vm_writev")]
pub unsafe fn write(pid: u32, sources: impl IntoIterator<Item = (Span, u64)>) -> Result<(), Fault> {
    // SAFETY: the kernel writes only bytes that the caller knows that process to have offered.
    unsafe { copy(libc::SYS_process_vm_writev, pid, sources.into_iter()) }
}

unsafe fn copy(call: c_long, pid: u32, mut pairs: impl Iterator<Item = (Span, u64)>) -> Result<(), Fault> {
    let (mut near, mut far) =
        ([const { MaybeUninit::uninit() }; RANGES], [const { MaybeUninit::uninit() }; RANGES]);
    loop {
        let (mut count, mut len) = (0, 0);
        for (span, address) in pairs.by_ref().take(RANGES) {
            near[count % RANGES].write(span);
            far[count % RANGES]
                .write(Span::new(std::ptr::without_provenance_mut(address as usize), span.len()));
            (count, len) = (count + 1, len + span.len());
        }
        // SAFETY: so many of each have just been written, and the caller answers for the bytes.
        unsafe {
            copy_all(call, pid, (near[..count].assume_init_mut(), far[..count].assume_init_mut()), len)
        }?;
        if count < RANGES {
            return Ok(());
        }
    }
}

/// One call moves at most 2 GiB, and stops short before a bad page, which the next call then reports.
unsafe fn copy_all(
    call: c_long,
    pid: u32,
    (near, far): (&mut [Span], &mut [Span]),
    mut len: usize,
) -> Result<(), Fault> {
    while len > 0 {
        let (pid, flags) = (c_long::from(pid), 0_usize);
        // SAFETY: a span is laid out as an `iovec`; the caller answers for the bytes that are written.
        let moved =
            unsafe { libc::syscall(call, pid, near.as_ptr(), near.len(), far.as_ptr(), far.len(), flags) };
        match usize::try_from(moved) {
            Ok(0) => return Err(Fault::BadAddress),
            Ok(moved) if moved == len => break,
            Ok(moved) => {
                len -= moved;
                _ = (Span::advance_all(near, moved), Span::advance_all(far, moved));
            }
            Err(_) => match io::Error::last_os_error().raw_os_error().unwrap_or(0) {
                libc::EINTR => {}
                libc::ESRCH => return Err(Fault::Gone),
                libc::EFAULT => return Err(Fault::BadAddress),
                libc::ENOMEM => return Err(Fault::NoMemory),
                errno => return Err(Fault::Refused(errno)),
            },
        }
    }
    Ok(())
}

/// Where Yama lets only ancestors attach (`ptrace_scope` 1), lets this process's [launcher](launcher::find) and
/// that one's descendants attach too. Under any other policy it does nothing.
pub fn allow_siblings() {
    allow(|| Pid::from_raw(launcher::find() as i32).map_or(PTracer::None, PTracer::ProcessID));
}

/// The same, for every process of the same user.
pub fn allow_anyone() {
    allow(|| PTracer::Any);
}

fn allow(whom: fn() -> PTracer) {
    if fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() == "1")
        && let Err(cause) = set_ptracer(whom())
    {
        crate::debug!("cannot allow cross-memory attach under Yama: {cause}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::memfd::Mapping;

    #[test]
    fn bytes_of_many_ranges_move_in_both_directions() {
        let from = Vec::from_iter((0..251).cycle().take(6 * RANGES));
        let (pid, mut via, mut to) = (std::process::id(), vec![0; from.len()], vec![0; from.len()]);
        let (via, far) = (Span::of_mut(&mut via), Span::of_mut(&mut to));
        let pairs = |far: Span| {
            (0..2 * RANGES).rev().map(move |at| (via.slice(3 * at, 3), (far.address() + 3 * at) as u64))
        };
        // SAFETY: the vectors are ours, and equally long.
        unsafe {
            read(pid, pairs(Span::of(&from))).unwrap();
            write(pid, pairs(far)).unwrap();
        }
        assert_eq!(to, from);
    }

    #[test]
    fn a_copy_that_runs_into_a_bad_page_fails() {
        let page = rustix::param::page_size();
        let (source, mut target) = (Mapping::anonymous(2 * page).unwrap(), vec![0; 2 * page]);
        let second = source.span().slice(page, page).as_ptr();
        // SAFETY: the page is ours and unused, and so is the target.
        let copied = unsafe {
            rustix::mm::mprotect(second.cast(), page, rustix::mm::MprotectFlags::empty()).unwrap();
            read(std::process::id(), [(Span::of_mut(&mut target), source.span().address() as u64)])
        };
        assert_eq!(copied, Err(Fault::BadAddress));
    }
}
