//! The interfaces that an interface has connections to, and how it learns of their deaths.
//!
//! A peer costs a mapping, and no descriptor. Its inbox shows whether it lives, and the background thread looks at
//! them all now and then. While there are only a few, a descriptor for each spares an idle process those wake-ups.

use std::process;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::pidfd::Pidfd;
use ucs::sys::segment::Handle;
use ucs::{Error, Result, Status};

use super::address::{Address, PeerFlags};
use super::inbox::Inbox;
use super::queue::{self, Claim, Memory};
use super::wakeup::Wakeup;
use super::words::Words;

/// The most peers that are watched by descriptors.
const FEW: usize = 4;
/// How often all peers are looked at: if descriptors watch them, which miss only an `exec`, and otherwise.
const SWEEPS: (Duration, Duration) = (Duration::from_secs(30), Duration::from_millis(250));
/// No thread of a dying process runs its own code for this long after the kernel has marked that.
pub(super) const GRACE: Duration = Duration::from_millis(1);
/// Nor does one stay in a copy for this long. It bounds the wait if its id has passed to another program.
const LONGEST_COPY: Duration = Duration::from_secs(10);
/// How long a sleeper waits at first for room in a queue. That doubles so many times.
const FIRST_PAUSE: (Duration, u8) = (Duration::from_micros(50), 10);

/// Another interface, or this one.
pub(super) struct Peer {
    pub(super) inbox: Arc<Inbox>,
    /// Ours of the same kind.
    pub(super) own: Arc<Inbox>,
    pub(super) flags: PeerFlags,
    /// Its process id, where that means the same here.
    pub(super) pid: Option<u32>,
    socket_name: Option<Box<str>>,
    /// The block of its queue that last had room, and how many sleeps there have been since.
    block: AtomicU8,
    pauses: AtomicU8,
    found_dead: OnceLock<Instant>,
    _watch: Option<Watch>,
    roster: Arc<Roster>,
}

impl Peer {
    /// Until this is false, its process id is its own.
    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        self.inbox.header().vitals.is_alive()
    }

    /// Whether it has died, and can write nothing any more. One that `may_be_copying` has to have left the kernel.
    pub(super) fn is_gone(&self, may_be_copying: bool) -> bool {
        if self.is_alive() {
            return false;
        }
        let since = self.found_dead.get_or_init(Instant::now).elapsed();
        let has_exited = |pid| {
            Pidfd::open(pid)
                .map_or_else(|error| error.status() == Status::ConnectionReset, |it| it.has_exited())
        };
        let patience = if may_be_copying && self.pid.is_some() { LONGEST_COPY } else { GRACE };
        since >= patience || self.pid.is_some_and(has_exited)
    }

    /// Has it look at its inbox.
    pub(super) fn ring(&self) {
        queue::ring(&*self.inbox, || {
            if !self.roster.wakeup.send(self.socket_name.as_deref()) {
                self.inbox.header().vitals.wake();
            }
        });
    }

    /// Has it look at a connection's words. One that has yet to accept the connection will do so then.
    pub(super) fn ring_for(&self, words: &Words) {
        if let Some(index) = words.theirs().index() {
            self.inbox.header().doorbell.set(index);
            self.ring();
        }
    }

    /// Takes room in its queue. The last block is kept for hellos, so that messages never keep a new peer out.
    pub(super) fn claim(&self, len: usize, is_hello: bool) -> Option<Claim> {
        let blocks = (self.block.load(Relaxed).into(), Inbox::BLOCKS - usize::from(!is_hello));
        let claim = Claim::take(&*self.inbox, self.own.handle.number, blocks, len);
        match claim {
            Some(claim) => [(&self.block, claim.block as u8), (&self.pauses, 0)]
                .into_iter()
                .for_each(|(word, value)| word.store(value, Relaxed)),
            None => self.complain(),
        }
        claim
    }

    /// Whether a [`claim`](Self::claim) for a message would be likely to work.
    pub(super) fn has_room(&self, len: usize) -> bool {
        let has_room = queue::has_room(&*self.inbox, Inbox::BLOCKS - 1, len);
        if !has_room {
            self.complain();
        }
        has_room
    }

    /// Asks it to take back what dead peers have left taken.
    pub(super) fn complain(&self) {
        let is_crowded = &self.inbox.header().is_crowded;
        if !is_crowded.load(Relaxed) {
            is_crowded.store(true, Relaxed);
            self.ring();
        }
    }

    /// Notes that the owner sleeps until its queue has room, of which nobody tells.
    pub(super) fn count_pause(&self) {
        self.pauses.store(FIRST_PAUSE.1.min(self.pauses.load(Relaxed) + 1), Relaxed);
    }

    /// When to look for that room again.
    pub(super) fn retry_at(&self) -> Instant {
        Instant::now() + FIRST_PAUSE.0 * (1 << self.pauses.load(Relaxed))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that was not copied.
        if self.roster.maker == process::id() {
            let mut list = self.roster.list.lock();
            if list.entries.get(&self.inbox.handle).is_some_and(|entry| entry.peer.strong_count() == 0) {
                list.entries.remove(&self.inbox.handle);
            }
        }
    }
}

struct Entry {
    peer: Weak<Peer>,
    inbox: Arc<Inbox>,
    is_watched: bool,
    /// Its [`signs`] when the owner last acted on them.
    known: Option<u32>,
}

/// What changes when a peer dies, or closes a connection without ringing.
fn signs(inbox: &Inbox) -> Option<u32> {
    inbox.header().vitals.is_alive().then(|| inbox.header().refusals.load(SeqCst))
}

#[derive(Default)]
struct List {
    entries: HashMap<Handle, Entry>,
    next_sweep: Option<Instant>,
}

impl List {
    fn has_news(&self) -> bool {
        self.entries.values().any(|entry| signs(&entry.inbox) != entry.known)
    }

    fn sweep_interval(&self) -> Duration {
        if self.entries.len() <= FEW && self.entries.values().all(|entry| entry.is_watched) {
            SWEEPS.0
        } else {
            SWEEPS.1
        }
    }
}

/// What the owner shares with the background thread.
struct Roster {
    list: Mutex<List>,
    is_alerted: AtomicBool,
    /// One of the owner's inboxes.
    own: Arc<Inbox>,
    wakeup: Arc<Wakeup>,
    maker: u32,
}

impl Roster {
    fn alert(&self) {
        // Relaxed: the ring publishes it.
        self.is_alerted.store(true, Relaxed);
        queue::ring(&*self.own, || self.wakeup.signal.raise());
    }

    fn sweep(&self) -> Wait {
        let mut list = self.list.lock();
        if list.has_news() {
            self.alert();
        }
        list.next_sweep = (!list.entries.is_empty()).then(|| Instant::now() + list.sweep_interval());
        list.next_sweep.map_or(Wait::PARKED, Wait::until)
    }
}

pub(super) struct Peers {
    sweeps: Watch,
    roster: Arc<Roster>,
    count: usize,
}

impl Peers {
    pub(super) fn new(own: Arc<Inbox>, wakeup: Arc<Wakeup>) -> Result<Self> {
        let roster = Arc::new(Roster {
            list: Mutex::default(),
            is_alerted: false.into(),
            own,
            wakeup,
            maker: process::id(),
        });
        let shared = roster.clone();
        Ok(Self { sweeps: Watch::timer(Wait::PARKED, move || Some(shared.sweep()))?, roster, count: 0 })
    }

    /// About how many there are.
    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// The peer at `far`, as the interface at `here` meets it through `own`. It fails with `NotConnected` if that has gone.
    ///
    /// Look whether it is alive afterwards: an earlier death is not reported.
    pub(super) fn find(&mut self, here: &Address, own: &Arc<Inbox>, far: &Address) -> Result<Arc<Peer>> {
        let handle = far.handle(own.handle.kind);
        let known = self.roster.list.lock().entries.get(&handle).and_then(|entry| entry.peer.upgrade());
        let inbox = known
            .as_ref()
            .map_or_else(|| Inbox::open(handle).map(Arc::new), |peer| Ok(peer.inbox.clone()))?;
        if !inbox.has_secret(far.secret.get()) {
            return Err(Error::new(Status::NotConnected, "its address is out of date"));
        } else if let Some(peer) = known {
            return Ok(peer);
        }
        own.set_front_aside()?;
        let (pid, socket_name) = (
            here.shares_pids(far).then(|| far.pid.get()),
            here.shares_sockets(far).then(|| far.socket_name().into()),
        );
        let is_one_of_few = self.roster.list.lock().entries.len() < FEW && socket_name.is_some();
        let watch =
            pid.filter(|&pid| is_one_of_few && pid != here.pid.get()).and_then(|pid| self.watch(pid).ok());
        let is_watched = watch.is_some() || (is_one_of_few && pid == Some(here.pid.get()));
        let peer = Arc::new(Peer {
            inbox: inbox.clone(),
            own: own.clone(),
            flags: far.flags,
            pid,
            socket_name,
            block: 0.into(),
            pauses: 0.into(),
            found_dead: OnceLock::new(),
            _watch: watch,
            roster: self.roster.clone(),
        });
        self.list(Entry { peer: Arc::downgrade(&peer), known: signs(&inbox), inbox, is_watched })?;
        Ok(peer)
    }

    /// Whether the interface that had the inbox `handle` has gone. A live one's name can have been removed, so what is
    /// mapped already is asked first.
    pub(super) fn has_gone(&self, handle: Handle) -> bool {
        let known = self.roster.list.lock().entries.get(&handle).map(|entry| entry.inbox.clone());
        known.map_or_else(|| Inbox::open(handle).map(Arc::new), Ok).map_or_else(
            |error| error.status() == Status::NotConnected,
            |inbox| !inbox.header().vitals.is_alive(),
        )
    }

    fn watch(&self, pid: u32) -> Result<Watch> {
        let roster = self.roster.clone();
        Watch::new(Pidfd::open(pid)?, Wait::READABLE, move |_| {
            roster.alert();
            None
        })
    }

    fn list(&mut self, entry: Entry) -> Result<()> {
        let mut list = self.roster.list.lock();
        list.entries
            .try_reserve(1)
            .map_err(|_| Error::new(Status::NoMemory, "no memory for another peer"))?;
        list.entries.insert(entry.inbox.handle, entry);
        self.count = list.entries.len();
        let due = Instant::now() + list.sweep_interval();
        if list.next_sweep.is_none_or(|next| due < next) {
            list.next_sweep = Some(due);
            drop(list);
            self.sweeps.set(Wait::until(due));
        }
        Ok(())
    }

    /// Whether the background thread has found news. It rings the owner's inbox when it does.
    pub(super) fn is_alerted(&self) -> bool {
        self.roster.is_alerted.load(Relaxed)
    }

    /// Whether any peer has died, or closed a connection without ringing, since the last call that said so.
    /// Unless it is [alerted](Self::is_alerted), it looks only if they are few.
    pub(super) fn take_news(&mut self) -> bool {
        let (mut list, mut has_news) = (self.roster.list.lock(), false);
        self.count = list.entries.len();
        if self.count <= FEW || self.is_alerted() {
            // The background thread would set it under the lock, or after a death that is seen below.
            self.roster.is_alerted.swap(false, SeqCst);
            for entry in list.entries.values_mut() {
                let signs = signs(&entry.inbox);
                has_news |= std::mem::replace(&mut entry.known, signs) != signs;
            }
        }
        has_news
    }
}
