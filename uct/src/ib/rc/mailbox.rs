//! What the background thread has for an interface's owner. Seeing that there is nothing takes one load.
//!
//! Mail is read in the order in which it was posted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashTable;
use parking_lot::Mutex;
use ucs::slots::SlotId;
use ucs::sys::poller::Signal;
use ucs::{Error, Result};

use super::credits::Credits;
use super::exit::SharedQp;
use super::handshake::Peer;
use crate::ib::verbs::{AsyncEvent, Listener};

/// A queue pair that is connected.
pub(super) struct Established {
    pub qp: Arc<SharedQp>,
    pub credits: Credits,
}

pub(super) enum Mail {
    /// How the owner's own `connect` turned out.
    Called(SlotId, Result<Established>),
    /// A peer has connected. It is posted before any packet can arrive.
    Accepted(Established, Peer, Box<[u8]>),
    /// The peer of this accepted queue pair can receive.
    Ready(u32),
    /// This queue pair will carry nothing more, for this reason.
    Failed(u32, &'static str),
    /// This queue pair has failed or was halted, and takes no more receive buffers.
    Drained(u32),
    /// Nothing works any more.
    Broken(Error),
}

pub(super) struct Mailbox {
    raised: AtomicBool,
    /// [`Mail::Broken`] has been posted.
    is_broken: AtomicBool,
    mail: Mutex<Vec<Mail>>,
    /// Raised with each piece of mail, if the owner may sleep.
    pub signal: Option<Signal>,
    /// The interface's queue pairs, and its two shared queues: the events of all others are not for it.
    qps: Mutex<HashTable<Arc<SharedQp>>>,
    queues: [usize; 2],
}

impl Mailbox {
    pub fn new(signal: Option<Signal>, queues: [usize; 2]) -> Self {
        let (raised, is_broken, mail, qps) = Default::default();
        Self { raised, is_broken, mail, signal, qps, queues }
    }

    pub fn post(&self, mail: Mail) {
        self.is_broken.fetch_or(matches!(mail, Mail::Broken(_)), Ordering::Relaxed);
        self.mail.lock().push(mail);
        self.raise();
        if let Some(signal) = &self.signal {
            signal.raise();
        }
    }

    /// Makes the owner look at its mail and its clock when it next polls, without waking it.
    pub fn raise(&self) {
        // Relaxed, here and below: the lock publishes the mail. The flag only says that it is worth taking.
        self.raised.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.mail.lock().is_empty()
    }

    /// Takes the mail, and leaves the flag as it is.
    pub fn take(&self) -> Vec<Mail> {
        std::mem::take(&mut self.mail.lock())
    }

    /// Call it before [`take`](Self::take) and before reading the clock.
    pub fn lower(&self) {
        self.raised.store(false, Ordering::Relaxed);
    }

    /// Whether there is memory to follow `more` queue pairs, and for the mail that announces them.
    pub fn reserve(&self, more: usize) -> bool {
        self.qps.lock().try_reserve(more, |shared| hash(shared.qp.number)).is_ok()
            && self.mail.lock().try_reserve(more).is_ok()
    }

    /// Starts to pass on the device's events about `qp`.
    pub fn follow(&self, shared: &Arc<SharedQp>) {
        self.qps
            .lock()
            .insert_unique(hash(shared.qp.number), shared.clone(), |shared| hash(shared.qp.number));
    }

    /// Destroys a queue pair that was followed.
    pub fn destroy(&self, shared: Arc<SharedQp>) {
        if let Ok(entry) =
            self.qps.lock().find_entry(hash(shared.qp.number), |other| Arc::ptr_eq(other, &shared))
        {
            entry.remove();
        }
    }

    /// Stops following any, so that dropping a queue pair destroys it at once.
    pub fn forget_all(&self) {
        self.qps.lock().clear();
    }

    /// The numbers of the queue pairs that are followed.
    pub fn followed(&self) -> Vec<u32> {
        self.qps.lock().iter().map(|shared| shared.qp.number).collect()
    }

    /// Runs `act` on a queue pair that is followed. The lock keeps its owner from destroying it meanwhile.
    pub fn with_qp<T>(&self, number: u32, act: impl FnOnce(&SharedQp) -> T) -> Option<T> {
        self.qps.lock().find(hash(number), |shared| shared.qp.number == number).map(|shared| act(shared))
    }
}

fn hash(qp: u32) -> u64 {
    u64::from(qp).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Listener for Mailbox {
    fn notify(&self, event: AsyncEvent) {
        let broken = |message| Mail::Broken(Error::new(ucs::Status::Io, message));
        let ours = |qp| self.with_qp(qp, |_| ()).is_some();
        self.post(match event {
            AsyncEvent::QpFailed(qp, why) if ours(qp) => Mail::Failed(qp, why),
            AsyncEvent::QpDrained(qp) if ours(qp) => Mail::Drained(qp),
            AsyncEvent::QueueFailed(id) if self.queues.contains(&id) => {
                broken("the device reported a fatal queue error")
            }
            AsyncEvent::DeviceFailed => broken("the device has failed; see the kernel's log"),
            // A port may come back before the retries run out, and if it does not, they report it.
            _ => return,
        });
    }
}
