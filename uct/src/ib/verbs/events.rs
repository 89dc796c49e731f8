//! A device's asynchronous events, read on the background thread.
//!
//! Each is acknowledged before anyone hears of it, because destroying its object waits for that.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucs::sys::background::{Wait, Watch};
use ucs::{Error, Result};

use super::abi::*;
use super::handle::Handle;
use super::library::Library;
use super::{Device, Process};

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    /// A queue pair, named by its number, went into the error state for this reason.
    QpFailed(u32, &'static str),
    /// A queue pair in the error state will take no more buffers from its shared receive queue.
    QpDrained(u32),
    /// The completion queue or shared receive queue with this `id` no longer works.
    QueueFailed(usize),
    PortDown(u8),
    PortUp(u8),
    /// The port's LID, GID table or P_Key table has changed.
    PortChanged(u8),
    DeviceFailed,
}

/// Hears of events on the background thread, and so must not block.
pub(crate) trait Listener: Send + Sync {
    fn notify(&self, event: AsyncEvent);
}

type Handler = Mutex<Option<Box<dyn FnMut(AsyncEvent) + Send>>>;

impl Listener for Handler {
    fn notify(&self, event: AsyncEvent) {
        self.lock().iter_mut().for_each(|handle| handle(event));
    }
}

/// A listener that owns verbs objects. Dropping this destroys them, which the background thread thus never does.
pub(crate) struct Subscription {
    handler: Arc<Handler>,
    maker: Process,
}

impl Subscription {
    pub fn new(device: &Device, handle: impl FnMut(AsyncEvent) + Send + 'static) -> Self {
        let handler = Arc::new(Handler::new(Some(Box::new(handle))));
        device.subscribe(Arc::<Handler>::downgrade(&handler));
        Self { handler, maker: Process::current() }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.maker.is_current() {
            self.handler.lock().take();
        } else {
            // The objects are the parent's, and its thread may have held the lock at the fork.
            std::mem::forget(self.handler.clone());
        }
    }
}

type Listeners = Mutex<Vec<Weak<dyn Listener>>>;

pub(super) struct Events {
    listeners: Arc<Listeners>,
    /// A port has changed. Relaxed: it only says that the tables, which the kernel holds, are worth reading.
    has_changed: Arc<AtomicBool>,
    _watch: Watch,
}

impl Events {
    pub fn start(library: &'static Library, context: Arc<Handle<ibv_context>>, name: &str) -> Result<Self> {
        // SAFETY: the descriptor is open while the context is.
        let fd = unsafe { nonblocking_duplicate((*context.raw()).async_fd) }?;
        let (listeners, has_changed) = (Arc::<Listeners>::default(), Arc::<AtomicBool>::default());
        let (name, audience, changed) = (name.to_owned(), listeners.clone(), has_changed.clone());
        let watch = Watch::new(fd, Wait::READABLE, move |_| {
            while let Some(event) = next(library, &context) {
                log(&name, event);
                changed.fetch_or(matches!(event, AsyncEvent::PortChanged(_)), Ordering::Relaxed);
                let audience: Vec<_> = audience.lock().iter().filter_map(Weak::upgrade).collect();
                audience.iter().for_each(|listener| listener.notify(event));
                if event == AsyncEvent::DeviceFailed {
                    // Its descriptor may now stay readable for ever.
                    return None;
                }
            }
            Some(Wait::READABLE)
        })?;
        Ok(Self { listeners, has_changed, _watch: watch })
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed)
    }

    pub fn subscribe(&self, listener: Weak<dyn Listener>) {
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }
}

/// Makes reads of `fd` return at once, and gives a descriptor that is readable when `fd` is.
///
/// # Safety
/// `fd` is open.
pub(super) unsafe fn nonblocking_duplicate(fd: RawFd) -> Result<OwnedFd> {
    let failed = |cause| Error::os("cannot prepare a device's descriptor", cause);
    // SAFETY: the caller keeps `fd` open during this call.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().map_err(failed)?;
    rustix::io::ioctl_fionbio(&fd, true).map_err(|cause| failed(cause.into()))?;
    Ok(fd)
}

/// The next event that we act on.
fn next(library: &Library, context: &Handle<ibv_context>) -> Option<AsyncEvent> {
    loop {
        let mut raw = ibv_async_event::default();
        // SAFETY: the context is open, and `raw` has room.
        if unsafe { (library.ibv_get_async_event)(context.raw(), &mut raw) } != 0 {
            return None;
        }
        // SAFETY: called only for events about a queue pair, which lives until the acknowledgement.
        let qp = || unsafe { (*(raw.element as *const ibv_qp)).qp_num };
        // SAFETY: for events about a port, the union holds an `int`.
        let port = || unsafe { (&raw const raw.element).cast::<i32>().read() as u8 };
        let event = match raw.event_type {
            IBV_EVENT_QP_FATAL => {
                Some(AsyncEvent::QpFailed(qp(), "the device reported a fatal queue pair error"))
            }
            IBV_EVENT_QP_REQ_ERR => Some(AsyncEvent::QpFailed(qp(), "the peer made an invalid request")),
            IBV_EVENT_QP_ACCESS_ERR => {
                Some(AsyncEvent::QpFailed(qp(), "the peer tried to reach memory that its key does not allow"))
            }
            IBV_EVENT_QP_LAST_WQE_REACHED => Some(AsyncEvent::QpDrained(qp())),
            IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => Some(AsyncEvent::QueueFailed(raw.element)),
            IBV_EVENT_PORT_ERR => Some(AsyncEvent::PortDown(port())),
            IBV_EVENT_PORT_ACTIVE => Some(AsyncEvent::PortUp(port())),
            IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE => {
                Some(AsyncEvent::PortChanged(port()))
            }
            IBV_EVENT_DEVICE_FATAL => Some(AsyncEvent::DeviceFailed),
            _ => None,
        };
        // SAFETY: it is the event that we were just given.
        unsafe { (library.ibv_ack_async_event)(&mut raw) };
        if event.is_some() {
            return event;
        }
    }
}

fn log(device: &str, event: AsyncEvent) {
    match event {
        AsyncEvent::DeviceFailed => ucs::error!("{device} has failed; see the kernel's log"),
        AsyncEvent::PortDown(port) => ucs::warn!("{device}:{port} has gone down"),
        AsyncEvent::PortUp(port) => ucs::info!("{device}:{port} is up"),
        AsyncEvent::PortChanged(port) => {
            ucs::info!("the LID, GIDs or P_Keys of {device}:{port} have changed")
        }
        _ => ucs::debug!("{device}: {event:?}"),
    }
}
