//! Readiness of descriptors: an epoll set, and the two descriptors that exist to be waited on.
//!
//! Every descriptor here is closed on exec and [on fork](super::fork), and only [`Poller::wait`] ever blocks.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::fork::CloseOnFork;
use crate::{Error, Result};

bitflags::bitflags! {
    /// What to wait for, or what happened. A hang-up or an error is always reported, as both
    /// `READ` and `WRITE`, since either call would now return at once.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Interest: u8 {
        /// Reading would not block.
        const READ = 1;
        /// Writing would not block.
        const WRITE = 1 << 1;
        /// Report once, and then nothing until the next [`Poller::modify`].
        const ONCE = 1 << 2;
    }
}

impl Interest {
    fn to_epoll(self) -> EventFlags {
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, self.contains(Self::READ));
        flags.set(EventFlags::OUT, self.contains(Self::WRITE));
        flags.set(EventFlags::ONESHOT, self.contains(Self::ONCE));
        flags
    }

    fn from_epoll(flags: EventFlags) -> Self {
        let broken = EventFlags::ERR | EventFlags::HUP;
        let mut ready = Self::empty();
        ready.set(Self::READ, flags.intersects(EventFlags::IN | broken));
        ready.set(Self::WRITE, flags.intersects(EventFlags::OUT | broken));
        ready
    }
}

/// A level-triggered set of descriptors. It is readable while one of them is ready, so sets nest.
///
/// Remove a descriptor before closing it: a forked child's copy would keep it in the set.
#[derive(Debug)]
pub struct Poller(CloseOnFork);

impl Poller {
    /// The most descriptors that one [`wait`](Self::wait) reports. The others come first next time.
    pub const BATCH: usize = 64;

    /// An empty set.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn new() -> Result<Self> {
        let epoll = CloseOnFork::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        epoll.map(Self).map_err(|cause| Error::os("cannot create an epoll set", cause))
    }

    /// Adds `fd`, to be reported as `key`.
    ///
    /// # Errors
    /// If it is in the set already or cannot be polled, or the kernel is out of memory.
    pub fn add(&self, fd: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::add(&self.0, fd, EventData::new_u64(key), interest.to_epoll())
            .map_err(|cause| Error::os("cannot add a descriptor to an epoll set", cause))
    }

    /// Changes the key and the interest of `fd`.
    ///
    /// # Errors
    /// If it is not in the set.
    pub fn modify(&self, fd: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::modify(&self.0, fd, EventData::new_u64(key), interest.to_epoll())
            .map_err(|cause| Error::os("cannot change a descriptor in an epoll set", cause))
    }

    /// Takes `fd` out of the set, if it is there.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Waits up to `timeout` (`None` is for ever), calls `ready` with the key and the state of each ready
    /// descriptor, and returns how many there were. A signal ends the wait early. It allocates nothing.
    ///
    /// # Errors
    /// If the kernel refuses the call.
    pub fn wait(&self, timeout: Option<Duration>, mut ready: impl FnMut(u64, Interest)) -> Result<usize> {
        let millis = timeout
            .map_or(-1, |timeout| timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX));
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; Self::BATCH];
        // Not through rustix, which leaves an unused argument unset, and so fails programs under valgrind. The C
        // library's is a cancellation point.
        // SAFETY: the array has room for as many events as are asked for.
        #[expect(unsafe_code)]
        let count = unsafe {
            let call = cfg_select! { target_arch = "x86_64" => { libc::SYS_epoll_wait } _ => { libc::SYS_epoll_pwait } };
            libc::syscall(
                call,
                self.as_fd().as_raw_fd(),
                events.as_mut_ptr(),
                Self::BATCH,
                millis,
                0_usize,
                0_usize,
            )
        };
        match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Ok(count) => {
                events[..count].iter().for_each(|event| {
                    ready(event.u64, Interest::from_epoll(EventFlags::from_bits_retain(event.events)))
                });
                Ok(count)
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => Ok(0),
            Err(cause) => Err(Error::os("cannot wait on an epoll set", cause)),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from [`raise`](Self::raise) until [`clear`](Self::clear).
#[derive(Debug)]
#[doc(alias = "eventfd")]
pub struct Signal(CloseOnFork);

impl Signal {
    /// A signal that is not raised.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn new() -> Result<Self> {
        let fd = CloseOnFork::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        fd.map(Self).map_err(|cause| Error::os("cannot create an eventfd", cause))
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // It fails only when the count is at its limit, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it quiet, and says whether it had been raised.
    pub fn clear(&self) -> bool {
        drain(&self.0)
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that becomes readable at a set time.
#[derive(Debug)]
#[doc(alias = "timerfd")]
pub struct Alarm(CloseOnFork);

impl Alarm {
    /// An alarm that is not set.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let fd = CloseOnFork::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags));
        fd.map(Self).map_err(|cause| Error::os("cannot create a timerfd", cause))
    }

    /// Makes it quiet until `at`, which may be past, or for good.
    pub fn set(&self, at: Option<Instant>) {
        // A delay of zero would turn the timer off.
        let delay = |at: Instant| at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let setting = Itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(at.map_or(Duration::ZERO, delay)),
        };
        // It fails only for a bad descriptor or a bad time, and neither can be.
        let _ = rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// Makes it quiet, and says whether it had gone off.
    pub fn clear(&self) -> bool {
        drain(&self.0)
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn drain(counter: &CloseOnFork) -> bool {
    rustix::io::read(counter, &mut [0; size_of::<u64>()]).is_ok()
}

fn timespec(span: Duration) -> Timespec {
    Timespec { tv_sec: span.as_secs().try_into().unwrap_or(i64::MAX), tv_nsec: span.subsec_nanos().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(poller: &Poller, timeout: Duration) -> Vec<u64> {
        let mut keys = Vec::new();
        poller.wait(Some(timeout), |key, _| keys.push(key)).unwrap();
        keys
    }

    #[test]
    fn a_signal_shows_through_nested_pollers_until_it_is_cleared() {
        let (outer, inner, signal) = (Poller::new().unwrap(), Poller::new().unwrap(), Signal::new().unwrap());
        inner.add(&signal, 1, Interest::READ).unwrap();
        outer.add(&inner, 2, Interest::READ).unwrap();
        assert_eq!(keys(&outer, Duration::ZERO), []);
        signal.raise();
        assert_eq!((keys(&outer, Duration::ZERO), keys(&inner, Duration::ZERO)), (vec![2], vec![1]));
        assert!(signal.clear() && !signal.clear());
        assert_eq!(keys(&outer, Duration::ZERO), []);
    }

    #[test]
    fn an_alarm_in_the_past_goes_off_and_setting_it_again_quiets_it() {
        let (poller, alarm) = (Poller::new().unwrap(), Alarm::new().unwrap());
        poller.add(&alarm, 7, Interest::READ).unwrap();
        alarm.set(Some(Instant::now()));
        assert_eq!(keys(&poller, Duration::from_secs(60)), [7]);
        alarm.set(None);
        assert_eq!(keys(&poller, Duration::ZERO), []);
    }
}
