//! Telling a dead link from a peer that is only stopped or busy, at no cost to the data path.
//!
//! A living kernel is never silent for long, whatever its process does: it acknowledges our data, answers
//! our keepalive probes, or, when its closed window has stalled us, sends probes of its own. Only if our
//! closed window has stalled it as well may both sides fall quiet. So a link is dead when no segment of any
//! kind has come for the timeout while nothing waited to be read. `TCP_USER_TIMEOUT` cannot do this job,
//! since it also ends a connection whose peer merely is not reading.
//!
//! A link that comes back before the timeout must be heard from in time, so while the kernel gets no answer, its
//! retransmissions and probes are kept to a small part of the timeout apart.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use ucs::sys::background::{Wait, Watch};
use ucs::sys::exit::Hook;
use ucs::{Error, Result, Status};

use super::{Link, exit, lock};

/// The kernel probes in whole seconds, so no shorter silence means anything.
pub(super) const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
pub(super) const CHECKS_PER_TIMEOUT: u32 = 20;
/// Checks are counted, not timed, so that a stop of this process is not held against the peer.
const FATAL_QUIET_CHECKS: u32 = CHECKS_PER_TIMEOUT - 1;
/// While all links are well, a check stands for so many. That is as long as an idle link goes without a probe.
const IDLE_STRIDE: u16 = 2;
/// The kernel gives up by itself after 15 retransmissions, which must take longer than the timeout.
const RETRIES_PER_TIMEOUT: u32 = 8;

/// The connections of one owner, lingering ones included. The background thread checks them while any lives.
/// It goes, with its timer, as soon as the owner and the last of them have.
pub(crate) struct LivenessMonitor {
    timeout: Duration,
    maker: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: Vec<Watched>,
    /// Checks the links, while there are any.
    timer: Option<Watch>,
}

struct Watched {
    link: Weak<Link>,
    heard: u32,
    quiet_checks: u16,
    is_backoff_limited: bool,
}

impl LivenessMonitor {
    pub fn new(timeout: Duration) -> Arc<Self> {
        let timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
        let monitor = Arc::new(Self { timeout, maker: process::id(), state: Mutex::default() });
        if let Some(mut all) = all_monitors() {
            all.retain(|monitor| monitor.strong_count() > 0);
            all.push(Arc::downgrade(&monitor));
        }
        static HOOK: Hook = Hook::new(exit::deliver);
        HOOK.register();
        monitor
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The seconds between probes that this side needs, from its own kernel and from the peer's.
    pub fn probe_period(&self) -> u16 {
        (self.timeout.as_secs() / 10).max(1) as u16
    }

    /// Watches `link` for as long as it lives. `peer_period` is the peer's `probe_period`, if it is known.
    pub fn watch(self: &Arc<Self>, link: &Arc<Link>, peer_period: Option<u16>) -> Result<()> {
        /// The most that `TCP_KEEPCNT` takes.
        const MAX_PROBES: u64 = 127;
        let period = u64::from(peer_period.unwrap_or(u16::MAX).clamp(1, self.probe_period()));
        let interval = (period / 3).max(1);
        let probes = (self.timeout.as_secs() / interval).min(MAX_PROBES) as u32;
        let probing = link.keep_alive(Duration::from_secs(period), Duration::from_secs(interval), probes);
        probing.map_err(|cause| Error::os("cannot turn on TCP keepalive", cause))?;

        let mut state = lock(&self.state);
        if state.timer.is_none() {
            let (monitor, mut stride) = (Arc::downgrade(self), 1);
            let check = move || monitor.upgrade()?.check(&mut stride);
            state.timer = Some(Watch::timer(self.next_check(1), check)?);
        }
        if state.links.len() == state.links.capacity() {
            state.links.retain(|watched| watched.link.strong_count() > 0);
            let living = state.links.len();
            let room = state.links.try_reserve(living / 2 + 1);
            room.map_err(|_| Error::new(Status::NoMemory, "no memory to watch another connection"))?;
        }
        link.monitor.get_or_init(|| self.clone());
        state.links.push(Watched {
            link: Arc::downgrade(link),
            heard: 0,
            quiet_checks: 0,
            is_backoff_limited: false,
        });
        Ok(())
    }

    fn next_check(&self, stride: u16) -> Wait {
        Wait::until(Instant::now() + self.timeout / CHECKS_PER_TIMEOUT * stride.into())
    }

    /// Makes a check that stands for `stride`, and sets that for the next.
    fn check(&self, stride: &mut u16) -> Option<Wait> {
        let mut state = lock(&self.state);
        state.links.retain_mut(|watched| watched.is_alive(self.timeout, *stride));
        let is_well = |it: &Watched| it.quiet_checks <= IDLE_STRIDE && !it.is_backoff_limited;
        *stride = if state.links.iter().all(is_well) { IDLE_STRIDE } else { 1 };
        let is_needed = !state.links.is_empty();
        state.timer.take_if(|_| !is_needed);
        is_needed.then(|| self.next_check(*stride))
    }
}

impl Watched {
    fn is_alive(&mut self, timeout: Duration, stride: u16) -> bool {
        let Some(link) = self.link.upgrade() else { return false };
        let (vitals, backoff) = (link.vitals(), timeout / RETRIES_PER_TIMEOUT);
        // The limit is lifted again, since it also shortens how long the kernel serves a socket whose process has gone.
        if mem::replace(&mut self.is_backoff_limited, vitals.is_retrying()) != vitals.is_retrying() {
            link.limit_backoff(if vitals.is_retrying() { backoff } else { Duration::MAX });
        }
        let is_quiet = vitals.heard() == self.heard && self.heard != 0 && !link.has_unread();
        self.heard = vitals.heard();
        self.quiet_checks = if is_quiet { self.quiet_checks + stride } else { 0 };
        // A kernel that goes on doubling its pauses may next try only at twice the length of the silence.
        let is_dead = match u32::from(self.quiet_checks) {
            ..FATAL_QUIET_CHECKS => false,
            checks => {
                checks >= 2 * FATAL_QUIET_CHECKS || !vitals.is_delivering() || link.limit_backoff(backoff)
            }
        };
        if is_dead {
            link.give_up();
        }
        !is_dead
    }
}

/// `None` in a child that was forked while another thread held the lock.
fn all_monitors() -> Option<MutexGuard<'static, Vec<Weak<LivenessMonitor>>>> {
    static ALL: Mutex<Vec<Weak<LivenessMonitor>>> = Mutex::new(Vec::new());
    (0..100).find_map(|_| ALL.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok())
}

/// Every connection of this process.
pub(super) fn all_links() -> Vec<Arc<Link>> {
    let mut links = Vec::new();
    for monitor in all_monitors().iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade) {
        if monitor.maker == process::id() {
            links.extend(lock(&monitor.state).links.iter().filter_map(|watched| watched.link.upgrade()));
        }
    }
    links
}
