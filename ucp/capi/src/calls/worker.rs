//! Making, driving, sleeping on and ending a worker.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{io, ptr};

use ucp::raw::{self, Arm};
use ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{
    calling_back, code, create, entity_name, explain, field, fill, guard, hand_over, invalid, print, report,
    sealed, text,
};
use crate::conditions::Condition;
use crate::context::Context;
use crate::progress::progress;
use crate::worker::{Entered, Settings, Worker};

/// Room for any text from `ucp_request_query`.
const LONGEST_DESCRIPTION: usize = 128;

/// Makes a worker, for one thread unless `params` says otherwise.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    create("ucp_worker_create", || {
        let settings = Settings {
            thread_mode: field!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
                .unwrap_or(UCS_THREAD_MODE_SINGLE),
            name: field!(params.name if UCP_WORKER_PARAM_FIELD_NAME)
                .and_then(|name| text(name))
                .map(String::from),
            client_id: field!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            am_alignment: field!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT)
                .unwrap_or(1)
                .max(1),
            has_event_fd: (*params).field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD != 0,
        };
        if settings.thread_mode >= UCS_THREAD_MODE_LAST {
            return Err(invalid(format!("{} is not a thread mode", settings.thread_mode)));
        }
        if !settings.am_alignment.is_power_of_two() || settings.am_alignment > 1 << 30 {
            return Err(invalid(format!(
                "am_alignment is {}, not a power of two up to 2^30",
                settings.am_alignment
            )));
        }
        let context = context.cast::<Context>();
        Arc::increment_strong_count(context);
        let worker = Box::new(Worker::new(Arc::from_raw(context), settings)?);
        if let Some(set) = field!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            let edge =
                field!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0) & UCP_WAKEUP_EDGE != 0;
            let user_data =
                field!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or(ptr::null_mut());
            join(&worker, set, edge, user_data)?;
        }
        *worker_p = Box::into_raw(worker).cast();
        Ok(())
    })
}

unsafe fn descriptor(worker: &Worker) -> Result<c_int> {
    Ok(worker.enter_quietly().engine().fd()?.as_raw_fd())
}

/// Adds the worker to the client's epoll set, which it leaves when its descriptor is closed.
unsafe fn join(worker: &Worker, set: c_int, edge: bool, user_data: *mut c_void) -> Result<()> {
    let events = libc::EPOLLIN | if edge { libc::EPOLLET } else { 0 };
    let mut event = libc::epoll_event { events: events as u32, u64: user_data.expose_provenance() as u64 };
    match libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, descriptor(worker)?, &mut event) {
        0 => Ok(()),
        _ => Err(Error::os("cannot join the epoll set in event_fd", io::Error::last_os_error())),
    }
}

/// Ends a worker, with its endpoints, listeners and requests. Nothing is called back.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_destroy(worker: ucp_worker_h) {
    calling_back(|| drop(Box::from_raw(worker.cast::<Worker>())))
}

unsafe fn name(worker: &Worker) -> String {
    worker
        .settings
        .name
        .clone()
        .unwrap_or_else(|| format!("worker {:04x}", worker.enter_quietly().engine().id() >> 48))
}

/// Says what a worker is like, and gives its address. Whoever has that can connect.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    explain("ucp_worker_query", || {
        let worker = Worker::of(worker);
        fill!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => worker.settings.thread_mode);
        fill!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => worker.enter_quietly().engine().max_am_header());
        fill!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => entity_name(&name(worker)));
        fill!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => LONGEST_DESCRIPTION);
        if (*attr).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
            let flags = field!(attr.address_flags if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS).unwrap_or(0);
            let address =
                worker.enter_quietly().engine().address(flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY != 0)?;
            ((*attr).address, (*attr).address_length) = (hand_over(&address)?.cast(), address.len());
        }
        Ok(())
    })
}

/// Describes a worker, and all that it is waiting for.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE) {
    guard(|| {
        let (name, state) = (name(Worker::of(worker)), Worker::of(worker).enter_quietly().engine().dump());
        print(
            stream,
            &format!("#\n# UCP worker '{name}'\n#\n#   {}\n#\n", state.trim_end().replace('\n', "\n#   ")),
        );
    })
}

/// Frees an address.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_release_address(
    _worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    libc::free(address.cast());
}

/// Says which worker an address is of.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    explain("ucp_worker_address_query", || {
        let id = raw::worker_id(sealed(address.cast(), raw::address_len)?)?;
        fill!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => id);
        Ok(())
    })
}

/// Moves data and runs the callbacks that are due. Returns 0 if nothing happened.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    progress(Worker::of(worker))
}

/// Gives the descriptor to sleep on after `ucp_worker_arm`. Sleeping needs `UCP_FEATURE_WAKEUP`. A worker that
/// was given an `event_fd` answers `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    if Worker::of(worker).settings.has_event_fd {
        return UCS_ERR_UNSUPPORTED;
    }
    explain("ucp_worker_get_efd", || descriptor(Worker::of(worker)).map(|found| *fd = found))
}

fn arm(entered: &mut Entered<'_>) -> Result<Arm> {
    let Worker { sleepers, conditions, .. } = entered.worker;
    // A shared worker would keep other threads out meanwhile.
    let may_linger = !conditions.is(Condition::Shared) && !entered.is_busy();
    sleepers.arm(conditions, || {
        if may_linger && entered.engine().linger() { Ok(Arm::Busy) } else { entered.arm_engine() }
    })
}

/// Makes the descriptor readable at the next event or post. After `UCS_ERR_BUSY`, make progress and try again.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    guard(|| match arm(&mut Worker::of(worker).enter_quietly()) {
        Ok(Arm::Armed) => UCS_OK,
        Ok(Arm::Busy) => UCS_ERR_BUSY,
        Err(error) => report("ucp_worker_arm", &error).code(),
    })
}

/// Sleeps until there may be progress to make. Other threads can use the worker meanwhile, and
/// whatever they post, cancel or complete wakes it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    // A thread can be cancelled in it.
    unsafe extern "C-unwind" {
        fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, milliseconds: c_int) -> c_int;
    }

    let sleep = |worker: &Worker| {
        let mut entered = worker.try_enter().ok_or(Status::Io)?;
        if arm(&mut entered)? == Arm::Busy {
            return Ok(());
        }
        let _waiter = worker.sleepers.begin_wait();
        let mut readable = libc::pollfd { fd: descriptor(worker)?, events: libc::POLLIN, revents: 0 };
        drop(entered);
        while poll(&mut readable, 1, -1) < 0 {
            let cause = io::Error::last_os_error();
            if cause.kind() != io::ErrorKind::Interrupted {
                return Err(Error::os("cannot sleep", cause));
            }
        }
        Ok(())
    };
    calling_back(|| code(sleep(Worker::of(worker)).map_err(|error| report("ucp_worker_wait", &error))))
}

/// Pauses for a moment in a loop that waits for memory to change. It may return before that has.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

/// Wakes a worker that sleeps or is about to. Any thread may call it, in any thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    explain("ucp_worker_signal", || {
        Worker::of(worker).sleepers.waker.as_ref().map(raw::Waker::wake).map_err(Error::clone)
    })
}
