//! `UCX_IB_FORK_INIT`: keeps pinned pages out of forked children, on a kernel that would part their process from them.
//!
//! That splits mappings and breaks huge pages, so it is never asked for on a kernel that copies pinned pages at a fork.
#![allow(unsafe_code)]

use ucs::config::Ternary;
use ucs::{Error, Result};

use super::abi::IBV_FORK_DISABLED;
use super::handle::check;
use super::library::Machine;

/// # Errors
/// With `Yes`, if it is needed and cannot be had.
pub(super) fn guard(machine: &Machine, setting: Ternary) -> Result<()> {
    // SAFETY: the verb asks nothing of its caller.
    if setting == Ternary::No || unsafe { (machine.ibv_is_fork_initialized)() } != IBV_FORK_DISABLED {
        return Ok(());
    }
    // SAFETY: the verb asks nothing of its caller. It refuses once any memory has been registered.
    let Err(cause) = check(unsafe { (machine.ibv_fork_init)() }) else { return Ok(()) };
    let error = Error::os("ibv_fork_init failed", cause);
    if setting == Ternary::Yes {
        return Err(error.context("UCX_IB_FORK_INIT=yes"));
    }
    ucs::warn!(
        "{error}; after a fork this process can send stale bytes, so set RDMAV_FORK_SAFE=1 if it forks"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::c_int;

    use rstest::rstest;
    use ucs::config::Table;

    use super::*;
    use crate::ib::Options;
    use crate::ib::verbs::abi::ibv_device;

    const IBV_FORK_UNNEEDED: u32 = 2;

    thread_local! {
        /// What the two verbs answer.
        static ANSWERS: Cell<(u32, c_int)> = const { Cell::new((0, 0)) };
        static WAS_CALLED: Cell<bool> = const { Cell::new(false) };
    }

    extern "C" fn ibv_is_fork_initialized() -> u32 {
        ANSWERS.get().0
    }

    extern "C" fn ibv_fork_init() -> c_int {
        WAS_CALLED.set(true);
        ANSWERS.get().1
    }

    extern "C" fn ibv_get_device_list(_: *mut c_int) -> *mut *mut ibv_device {
        std::ptr::null_mut()
    }

    #[rstest]
    #[case::needed("try", (IBV_FORK_DISABLED, 0), true, true)]
    #[case::declined("no", (IBV_FORK_DISABLED, 0), false, true)]
    #[case::unneeded("yes", (IBV_FORK_UNNEEDED, 0), false, true)]
    #[case::too_late("try", (IBV_FORK_DISABLED, libc::EINVAL), true, true)]
    #[case::too_late_and_required("yes", (IBV_FORK_DISABLED, libc::EINVAL), true, false)]
    fn forks_are_guarded_only_where_needed_and_wanted(
        #[case] setting: &str,
        #[case] answers: (u32, c_int),
        #[case] is_called: bool,
        #[case] succeeds: bool,
    ) {
        let mut options = Options::default();
        options.set("IB_FORK_INIT", setting).unwrap();
        ANSWERS.set(answers);
        let machine = Machine { ibv_is_fork_initialized, ibv_fork_init, ibv_get_device_list };
        assert_eq!((guard(&machine, options.fork_init).is_ok(), WAS_CALLED.take()), (succeeds, is_called));
    }
}
