//! Passes the connector's results and the device's asynchronous events to an interface's owner, through one mailbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashTable;
use parking_lot::Mutex;
use ucs::slots::SlotId;
use ucs::{Error, Result};

use super::credits::Credits;
use super::exit::SharedQp;
use super::handshake::Peer;
use crate::common::Mailbox;
use crate::ib::verbs::{AsyncEvent, Listener};

/// A queue pair that is connected.
pub(super) struct Established {
    pub qp: Arc<SharedQp>,
    pub credits: Credits,
}

pub(super) enum Mail {
    /// How the owner's own `connect` turned out.
    Connected(SlotId, Result<Established>),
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

pub(super) struct Dispatcher {
    /// Its flag also goes up when the owner has to read the clock.
    pub mailbox: Mailbox<Mail>,
    /// [`Mail::Broken`] has been posted. Relaxed: it publishes nothing.
    is_broken: AtomicBool,
    /// The interface's queue pairs, and its two shared queues: the events of all others are not for it.
    qps: Mutex<HashTable<Arc<SharedQp>>>,
    queues: [usize; 2],
}

impl Dispatcher {
    pub fn new(wakeup: bool, queues: [usize; 2]) -> Result<Self> {
        Ok(Self { mailbox: Mailbox::new(wakeup)?, is_broken: false.into(), qps: Mutex::default(), queues })
    }

    pub fn post(&self, mail: Mail) {
        self.is_broken.fetch_or(matches!(mail, Mail::Broken(_)), Ordering::Relaxed);
        self.mailbox.post(mail);
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Ordering::Relaxed)
    }

    /// Whether there is memory to follow `more` queue pairs, and for the mail that announces them.
    pub fn reserve(&self, more: usize) -> bool {
        self.qps.lock().try_reserve(more, |shared| hash(shared.qp.number)).is_ok()
            && self.mailbox.reserve(more)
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

impl Listener for Dispatcher {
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
