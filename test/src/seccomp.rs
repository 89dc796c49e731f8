//! A kernel that refuses some system calls, as a container's does.
//!
//! A refusal lasts for good and covers every thread, so use it in a [`Child`](crate::Child).
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// From now on, each of `calls`, such as `libc::SYS_process_vm_readv`, fails with `errno`.
pub fn refuse(calls: &[c_long], errno: c_int) {
    let step =
        |code: u32, k: u32, skip_if_false| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let call_number = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, call_number, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
        steps.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0));
    }
    steps.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };

    rustix::thread::set_no_new_privs(true).expect("any process may give up new privileges");
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads the program, which outlives the call.
    let installed = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) } == 0;
    assert!(installed, "cannot install a seccomp filter: {}", io::Error::last_os_error());
}

#[cfg(test)]
mod tests {
    use crate::Child;

    #[test]
    fn a_refused_call_fails_with_the_given_errno() {
        Child::spawn((), |(), _| {
            super::refuse(&[libc::SYS_getcwd], libc::EPERM);
            assert_eq!(std::env::current_dir().unwrap_err().raw_os_error(), Some(libc::EPERM));
        })
        .join();
    }
}
