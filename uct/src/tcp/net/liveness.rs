//! Telling a dead link from a peer that is only stopped or busy, at no cost to the data path.
//!
//! A living kernel is never silent for long, whatever its process does: it acknowledges our data, answers
//! our keepalive probes, or, when its closed window has stalled us, sends probes of its own. Only if our
//! closed window has stalled it as well may both sides fall quiet. So a link is dead when no segment of any
//! kind has come for the timeout while nothing waited to be read. `TCP_USER_TIMEOUT` cannot do this job,
//! since it also ends a connection whose peer merely is not reading.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use ucs::sys::background::{Wait, Watch};
use ucs::sys::exit::Hook;
use ucs::{Error, Result};

use super::{Link, lock};

/// The kernel probes in whole seconds, so no shorter silence means anything.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const CHECKS_PER_TIMEOUT: u32 = 10;
/// Checks are counted, not timed, so that a stop of this process is not held against the peer.
const FATAL_QUIET_CHECKS: u32 = 8;
/// How long an exiting process waits for a peer that takes none of what was sent to it.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The connections of one owner, lingering ones included. The background thread checks them while any lives.
pub(crate) struct Roster {
    timeout: Duration,
    maker: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    is_checked: bool,
}

struct Member {
    link: Weak<Link>,
    heard: u32,
    quiet_checks: u32,
}

impl Roster {
    pub fn new(timeout: Duration) -> Arc<Self> {
        let timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
        let roster = Arc::new(Self { timeout, maker: process::id(), state: Mutex::default() });
        if let Some(mut all) = all_rosters() {
            all.retain(|roster| roster.strong_count() > 0);
            all.push(Arc::downgrade(&roster));
        }
        static HOOK: Hook = Hook::new(deliver_before_exit);
        HOOK.register();
        roster
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The seconds between probes that this side needs, from its own kernel and from the peer's.
    pub fn probe_period(&self) -> u16 {
        (self.timeout.as_secs() / 4).max(1) as u16
    }

    /// Watches `link` for as long as it lives. `peer_period` is the peer's `probe_period`, if it is known.
    pub fn enrol(self: &Arc<Self>, link: &Arc<Link>, peer_period: Option<u16>) -> Result<()> {
        /// The most that `TCP_KEEPCNT` takes.
        const MAX_PROBES: u64 = 127;
        let period = u64::from(peer_period.unwrap_or(u16::MAX).clamp(1, self.probe_period()));
        let probes = (self.timeout.as_secs() / period).min(MAX_PROBES) as u32;
        let probing = link.keep_alive(Duration::from_secs(period), probes);
        probing.map_err(|cause| Error::os("cannot turn on TCP keepalive", cause))?;

        let mut state = lock(&self.state);
        if !state.is_checked {
            let roster = self.clone();
            Watch::timer(self.next_check(), move || roster.check())?.detach();
            state.is_checked = true;
        }
        if state.members.len() == state.members.capacity() {
            state.members.retain(|member| member.link.strong_count() > 0);
            let living = state.members.len();
            state.members.reserve(living / 2);
        }
        state.members.push(Member { link: Arc::downgrade(link), heard: 0, quiet_checks: 0 });
        Ok(())
    }

    fn next_check(&self) -> Wait {
        Wait::until(Instant::now() + self.timeout / CHECKS_PER_TIMEOUT)
    }

    fn check(&self) -> Option<Wait> {
        let mut state = lock(&self.state);
        state.members.retain_mut(Member::is_alive);
        state.is_checked = !state.members.is_empty();
        state.is_checked.then(|| self.next_check())
    }
}

impl Member {
    fn is_alive(&mut self) -> bool {
        let Some(link) = self.link.upgrade() else { return false };
        let heard = link.vitals().heard;
        let is_quiet = heard == self.heard && heard != 0 && !link.has_unread();
        self.heard = heard;
        self.quiet_checks = if is_quiet { self.quiet_checks + 1 } else { 0 };
        if self.quiet_checks == FATAL_QUIET_CHECKS {
            link.give_up();
        }
        self.quiet_checks < FATAL_QUIET_CHECKS
    }
}

/// `None` in a child that was forked while another thread held the lock.
fn all_rosters() -> Option<MutexGuard<'static, Vec<Weak<Roster>>>> {
    static ALL: Mutex<Vec<Weak<Roster>>> = Mutex::new(Vec::new());
    (0..100).find_map(|_| ALL.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok())
}

/// Exit closes every socket abruptly, so it waits while peers are still taking what was sent to them.
fn deliver_before_exit() {
    let mut links = Vec::new();
    for roster in all_rosters().iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade) {
        if roster.maker == process::id() {
            links.extend(lock(&roster.state).members.iter().map(|member| member.link.clone()));
        }
    }
    let (mut delivered, mut since) = (0, Instant::now());
    while since.elapsed() < EXIT_PATIENCE {
        let mut total = 0;
        links.retain(|link| {
            let vitals = link.upgrade().map(|link| link.vitals()).unwrap_or_default();
            total += vitals.acknowledged;
            vitals.is_delivering
        });
        if links.is_empty() {
            return;
        } else if total != delivered {
            (delivered, since) = (total, Instant::now());
        }
        thread::sleep(Duration::from_millis(1));
    }
}
