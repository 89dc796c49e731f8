//! Runs the protocol on a card and the clock, for the owner while it polls and otherwise in the background.
//!
//! While the owner keeps emptying the completion queue, the background thread only looks in now and then, and takes
//! no lock. Once the owner has not done so for a tick, that thread takes over, and sleeps until a datagram comes or
//! a timer is due. An interface without connections is left to that thread, so that its owner polls nothing.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags};
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::Signal;
use ucs::{Error, Result, Status};

use super::card::Card;
use super::loss::Lossy;
use super::protocol::{Engine, Time};
use crate::Arm;
use crate::common::no_wakeup;
use crate::ib::completions::Completions;
use crate::ib::datagram::Blame;
use crate::ib::exit::{self, Deliver};
use crate::ib::port::Port;
use crate::ib::verbs::{AsyncEvent, Completion, Process, Subscription};

/// How often the background thread looks whether the owner still polls, unless the timeout is very short.
const TICK: Duration = Duration::from_millis(20);
/// The most batches that the background thread takes before it lets its other work have a turn.
const BACKGROUND_BATCHES: usize = 16;
/// Receive buffers are posted again once this many have been used.
const REFILL: usize = 16;
/// How long an exit waits for the lock, which the exiting thread itself may hold.
const EXIT_LOCK_WAIT: Duration = Duration::from_secs(1);

/// Everything behind the lock.
pub(super) struct Core {
    pub engine: Engine<Lossy<Card>>,
    /// Why the queue pair no longer works.
    pub failure: Option<Error>,
    start: Instant,
    /// Datagrams since receive buffers were last posted.
    arrivals: usize,
    /// Batches since the completion queue was last emptied.
    behind: u32,
    /// The owner is asleep on the signal.
    asleep: bool,
}

impl Core {
    #[inline]
    pub fn card(&mut self) -> &mut Card {
        &mut self.engine.device().inner
    }

    #[inline]
    pub fn read_clock(&mut self) {
        self.engine.set_time(self.start.elapsed().as_nanos() as Time);
    }

    /// Takes one batch of completions, and sends what they and the time call for. The clock is read only if
    /// something has happened, or with `timers`. Returns whether the completion queue was emptied.
    #[inline]
    pub fn pump(&mut self, timers: bool, may_hold: bool) -> bool {
        let emptied = self.card().completions.fill().unwrap_or_else(|error| {
            self.fail(error);
            true
        });
        let mut next = self.card().completions.pop();
        if next.is_none() && !timers && !self.engine.has_output() {
            return emptied;
        }
        self.read_clock();
        while let Some(completion) = next {
            if let Some(datagram) = self.card().qp.complete(&completion) {
                self.arrivals += 1;
                self.engine.receive(datagram, may_hold);
            } else if !completion.succeeded() {
                self.recover(&completion);
            }
            next = self.card().completions.pop();
        }
        // What a timer waits for may be among the completions that are left.
        self.behind = if emptied { 0 } else { (self.behind + 1) % Completions::ROUND };
        if self.behind == 0 {
            self.engine.expire();
        }
        if (self.arrivals >= REFILL || timers) && self.failure.is_none() {
            self.arrivals = 0;
            if let Err(error) = self.card().qp.refill() {
                self.fail(error);
            }
        }
        self.transmit();
        emptied
    }

    /// Sends what is due, with one doorbell.
    #[inline]
    pub fn transmit(&mut self) {
        self.engine.transmit();
        if let Err(error) = self.card().ring() {
            self.fail(error);
        }
    }

    #[cold]
    fn recover(&mut self, completion: &Completion) {
        let Card { qp, completions, .. } = self.card();
        let outcome = qp.recover(completion, completions);
        self.settle(outcome);
    }

    /// Acts on what has come of the queue pair's recovery.
    fn settle(&mut self, outcome: Result<Option<Blame>>) {
        match outcome {
            Ok(None) => {}
            Ok(Some((ticket, error))) => self.engine.abort_sender(ticket + 1, &error),
            Err(error) => self.fail(error),
        }
    }

    /// Acts on one of the device's events.
    fn hear(&mut self, event: AsyncEvent) {
        self.read_clock();
        let Card { qp, completions, .. } = self.card();
        let outcome = match event {
            AsyncEvent::QueueFailed(cq) if cq == completions.cq().id() => {
                Err(Error::new(Status::Io, "the completion queue has failed"))
            }
            AsyncEvent::DeviceFailed => {
                Err(Error::new(Status::Io, "the device has failed; see the kernel's log"))
            }
            _ => qp.hear(event, completions),
        };
        self.settle(outcome);
        self.transmit();
    }

    /// Whether the owner has no connection, and nothing to hear.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.engine.is_empty() && self.engine.notices() == 0
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        let error = self.failure.get_or_insert(error.with_status(Status::Io)).clone();
        self.card().qp.halt();
        self.engine.abort_all(&error);
        self.engine.transmit();
    }

    /// Does all that can be done now, and arms the completion queue. Returns when to do so again, even if the
    /// queue's descriptor stays quiet.
    fn catch_up(&mut self) -> Option<Instant> {
        for _ in 0..BACKGROUND_BATCHES {
            if self.pump(true, false) {
                match self.card().completions.arm() {
                    Ok(Arm::Busy) => continue,
                    Ok(Arm::Armed) => {}
                    Err(error) => self.fail(error),
                }
                return self
                    .engine
                    .deadline()
                    .and_then(|time| self.start.checked_add(Duration::from_nanos(time)));
            }
        }
        Some(Instant::now())
    }
}

/// The owner has emptied the completion queue since the background thread last looked.
const PRESENT: u8 = 0;
/// It has not, and the background thread will look again within a tick.
const UNSEEN: u8 = 1;
/// The background thread has taken over, and may be asleep for long.
const ABSENT: u8 = 2;

struct Shared {
    core: Mutex<Core>,
    /// Relaxed throughout: it publishes nothing. `ABSENT` is stored under the lock, and the owner looks for
    /// it after taking the lock, so either the thread has seen the owner's work or the owner wakes the thread.
    presence: AtomicU8,
    /// Whether the owner has to poll. It is stored under the lock. Relaxed: the owner then takes that lock.
    is_used: AtomicBool,
    signal: Option<Signal>,
    tick: Duration,
}

impl Shared {
    fn next_tick(&self) -> Wait {
        Wait::until(Instant::now() + self.tick)
    }

    /// The background thread's turn.
    fn look_in(&self) -> Wait {
        let present = self.presence.compare_exchange(PRESENT, UNSEEN, Ordering::Relaxed, Ordering::Relaxed);
        let Some(mut core) = present.is_err().then(|| self.core.try_lock()).flatten() else {
            return self.next_tick();
        };
        let deadline = core.catch_up();
        self.presence.store(ABSENT, Ordering::Relaxed);
        self.wake_owner(&mut core);
        match deadline {
            _ if core.failure.is_some() => Wait::PARKED,
            Some(deadline) => Wait::READABLE.or_until(deadline),
            None => Wait::READABLE,
        }
    }

    /// Call it after anything that may have made a connection.
    fn note_use(&self, core: &Core) {
        self.is_used.fetch_or(!core.is_unused(), Ordering::Relaxed);
    }

    fn wake_owner(&self, core: &mut Core) {
        self.note_use(core);
        if let Some(signal) = self.signal.as_ref().filter(|_| core.asleep && core.engine.notices() > 0) {
            core.asleep = false;
            signal.raise();
        }
    }
}

impl Deliver for Shared {
    fn deliver(&self, first: bool) -> bool {
        let Some(mut core) = self.core.try_lock_for(EXIT_LOCK_WAIT) else { return false };
        if first {
            core.read_clock();
            core.engine.exit();
        }
        core.catch_up();
        self.wake_owner(&mut core);
        core.engine.delays_exit()
    }
}

pub(super) struct Driver {
    watch: Option<Watch>,
    shared: Arc<Shared>,
    _events: Subscription,
    /// Readable when the armed completion queue has something.
    channel: Arc<OwnedFd>,
    maker: Process,
}

impl Driver {
    pub fn start(
        mut engine: Engine<Lossy<Card>>,
        port: &Port,
        wakeup: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let Card { qp, completions, .. } = &engine.device().inner;
        let own_qp = qp.number();
        let channel = Arc::new(completions.duplicate_fd()?);
        let shared = Arc::new(Shared {
            core: Mutex::new(Core {
                engine,
                failure: None,
                start: Instant::now(),
                arrivals: 0,
                behind: 0,
                asleep: false,
            }),
            presence: UNSEEN.into(),
            is_used: false.into(),
            signal: wakeup.then(Signal::new).transpose()?,
            tick: (timeout / 16).clamp(Duration::from_millis(1), TICK),
        });
        let told = shared.clone();
        let _events = Subscription::new(&port.device, move |event| {
            // Those of reliable queue pairs come by the thousand, and are not worth the lock.
            if !matches!(event, AsyncEvent::QpDrained(qp) | AsyncEvent::QpFailed(qp, _) if qp != own_qp) {
                let mut core = told.core.lock();
                core.hear(event);
                told.wake_owner(&mut core);
            }
        });
        exit::register(Arc::<Shared>::downgrade(&shared));
        let theirs = shared.clone();
        let watch =
            Watch::new(channel.clone(), Wait::until(Instant::now()), move |_| Some(theirs.look_in()))?;
        Ok(Self { watch: Some(watch), shared, _events, channel, maker: Process::current() })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Core> {
        self.shared.core.lock()
    }

    pub fn signal(&self) -> Option<&Signal> {
        self.shared.signal.as_ref()
    }

    /// Whether the owner has to poll.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.shared.is_used.load(Ordering::Relaxed)
    }

    /// Call it after a `connect`.
    pub fn note_use(&self) {
        self.shared.note_use(&self.lock());
    }

    /// Leaves an interface that [is unused](Core::is_unused) to the background thread, until it has a connection.
    #[cold]
    pub fn leave(&self, core: MutexGuard<'_, Core>) {
        self.shared.is_used.store(false, Ordering::Relaxed);
        self.shared.presence.store(ABSENT, Ordering::Relaxed);
        drop(core);
        self.set(Wait::until(Instant::now()));
    }

    /// Whether the background thread has looked in since the owner last [`polled`](Self::polled).
    #[inline]
    pub fn has_ticked(&self) -> bool {
        self.shared.presence.load(Ordering::Relaxed) != PRESENT
    }

    /// Call it, unlocked, after a pump that has emptied the completion queue.
    #[inline]
    pub fn polled(&self) {
        if self.has_ticked() && self.shared.presence.swap(PRESENT, Ordering::Relaxed) == ABSENT {
            self.set(self.shared.next_tick());
        }
    }

    /// Call it, unlocked, after anything else that may have left the protocol work to do.
    #[inline]
    pub fn posted(&self) {
        if self.shared.presence.load(Ordering::Relaxed) == ABSENT {
            self.shared.presence.store(UNSEEN, Ordering::Relaxed);
            self.set(Wait::READABLE.or_until(Instant::now() + self.shared.tick));
        }
    }

    #[cold]
    fn set(&self, wait: Wait) {
        self.watch.iter().for_each(|watch| watch.set(wait));
    }

    /// Hands over to the background thread, which raises the signal when there is something to hear.
    pub fn arm(&self) -> Result<Arm> {
        let Some(signal) = self.signal() else {
            return Err(no_wakeup());
        };
        let mut core = self.lock();
        signal.clear();
        let deadline = (core.engine.notices() == 0).then(|| core.catch_up()).flatten();
        self.shared.note_use(&core);
        core.asleep = core.engine.notices() == 0;
        if !core.asleep {
            drop(core);
            self.posted();
            return Ok(Arm::Busy);
        }
        self.shared.presence.store(ABSENT, Ordering::Relaxed);
        drop(core);
        // No later than a tick, since this may undo what the thread has just chosen for itself.
        let tick = Instant::now() + self.shared.tick;
        self.set(Wait::READABLE.or_until(deadline.map_or(tick, |deadline| deadline.min(tick))));
        Ok(Arm::Armed)
    }
}

impl Drop for Driver {
    /// Waits until each peer has acknowledged what it was sent, or has been silent for the timeout, since the
    /// process may be about to exit. That takes a round trip with a peer that is alive, whether or not its owner polls.
    fn drop(&mut self) {
        if !self.maker.is_current() {
            // The queue pair is the parent's, and its thread may have held a lock at the fork.
            return std::mem::forget(self.shared.clone());
        }
        self.watch = None;
        let mut core = self.lock();
        core.read_clock();
        core.engine.close_all();
        loop {
            let deadline = core.catch_up();
            while let Some(notice) = core.engine.next_notice() {
                core.engine.recycle(notice);
            }
            if core.engine.is_empty() {
                break;
            }
            let wait = deadline.map_or(TICK, |time| time.saturating_duration_since(Instant::now()).min(TICK));
            let mut channel = [PollFd::new(&self.channel, PollFlags::IN)];
            // Whatever ends the wait, the loop looks again.
            let _ = MutexGuard::unlocked(&mut core, || {
                rustix::event::poll(&mut channel, wait.try_into().ok().as_ref())
            });
        }
    }
}
