//! One descriptor to sleep on, for all of a worker's transports, timers and other threads.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use ucs::sys::poller::{Alarm, Interest, Poller, Signal};
use ucs::{Error, Result, Status};
use uct::cm::Cm;
use uct::{Arm, Iface};

use crate::core::Ifaces;

/// Wakes a worker that sleeps, from any thread.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Signal>);

impl Waker {
    /// Makes the worker's descriptor readable, or its next arming answer `Busy`.
    #[doc(alias = "ucp_worker_signal")]
    pub fn wake(&self) {
        self.0.raise();
    }
}

pub(super) struct Sleep {
    poller: Poller,
    signal: Arc<Signal>,
    alarm: Alarm,
    alarm_at: Option<Instant>,
}

impl Sleep {
    pub fn new(ifaces: &Ifaces) -> Result<Self> {
        let sleep = Self {
            poller: Poller::new()?,
            signal: Arc::new(Signal::new()?),
            alarm: Alarm::new()?,
            alarm_at: None,
        };
        let own = [sleep.signal.as_fd(), sleep.alarm.as_fd()];
        own.into_iter()
            .chain(ifaces.open.iter().filter_map(|iface| iface.transport.fd()))
            .try_for_each(|fd| sleep.watch(fd))?;
        Ok(sleep)
    }

    pub fn missing() -> Error {
        Error::new(
            Status::Unsupported,
            "this worker cannot sleep: its context was made without the wakeup feature",
        )
    }

    pub fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.poller.add(fd, 0, Interest::READ)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    pub fn waker(&self) -> Waker {
        Waker(self.signal.clone())
    }

    pub fn arm(&mut self, ifaces: &mut Ifaces, cm: Option<&mut Cm>, due: Option<Instant>) -> Result<Arm> {
        if self.signal.clear() || arm_transports(ifaces, cm)? == Arm::Busy {
            return Ok(Arm::Busy);
        }
        let deadline = ifaces.open.iter().filter_map(|iface| iface.transport.deadline()).chain(due).min();
        if deadline != self.alarm_at {
            self.alarm.clear();
            self.alarm.set(deadline);
            self.alarm_at = deadline;
        }
        Ok(Arm::Armed)
    }
}

/// Has each transport's descriptor become readable at its next event, unless one has an event already.
pub(super) fn arm_transports(ifaces: &mut Ifaces, cm: Option<&mut Cm>) -> Result<Arm> {
    if cm.is_some_and(|cm| cm.arm() == Arm::Busy) {
        return Ok(Arm::Busy);
    }
    for iface in &mut ifaces.open {
        if iface.transport.arm()? == Arm::Busy {
            return Ok(Arm::Busy);
        }
    }
    Ok(Arm::Armed)
}
