//! What an exiting process does for an interface, without the help of its owner.
//!
//! It posts one last packet on each queue pair. That tells the peer not to wait for us in its own exit, and its
//! completion shows that the peer's device has everything before it. The interface stays usable.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::credits::Report;
use super::dispatcher::Dispatcher;
use super::packet::{Header, Kind};
use super::send_queue::SEND;
use crate::ib::exit::Deliver;
use crate::ib::verbs::{Completion, Cq, Qp, Work};

/// The id of the last packet, which has no entry in its queue pair's request table.
pub(super) const LAST_PACKET: u64 = SEND | 1 << 62;
/// How long a drop or an exit waits for its goodbyes to be acknowledged, once all else has been.
pub(super) const FAREWELL: Duration = Duration::from_millis(200);

/// A connected queue pair, and what its owner knows of the fate of its posts.
///
/// Relaxed throughout: an exit answers only for posts that completed before it began.
pub(super) struct SharedQp {
    pub qp: Qp,
    /// Some messages, and some puts, gets or atomic operations, may not have reached the peer.
    pub has_messages: AtomicBool,
    pub has_accesses: AtomicBool,
    /// The peer has closed, or is exiting.
    pub peer_has_left: AtomicBool,
}

impl SharedQp {
    pub fn new(qp: Qp) -> Arc<Self> {
        let [has_messages, has_accesses, peer_has_left] = Default::default();
        Arc::new(Self { qp, has_messages, has_accesses, peer_has_left })
    }

    /// Whether the peer's device has all that users have posted.
    #[inline]
    pub fn is_delivered(&self) -> bool {
        !self.has_messages.load(Ordering::Relaxed) && !self.has_accesses.load(Ordering::Relaxed)
    }

    /// Whether destroying it now could lose something that the peer wants.
    pub fn is_delivering(&self) -> bool {
        !self.is_delivered() && !self.peer_has_left.load(Ordering::Relaxed)
    }
}

/// The state of an exit that has begun.
struct Progress {
    start: Instant,
    /// The queue pairs that it is not done with, and whether their last packet has been posted.
    left: HashMap<u32, bool>,
}

pub(super) struct Exit {
    cq: Arc<Cq>,
    dispatcher: Arc<Dispatcher>,
    name: String,
    progress: Mutex<Option<Progress>>,
}

impl Exit {
    pub fn new(cq: Arc<Cq>, dispatcher: Arc<Dispatcher>, name: String) -> Self {
        Self { cq, dispatcher, name, progress: Mutex::new(None) }
    }

    /// Gives up, since the completion queue cannot be read.
    fn give_up(&self, left: &HashMap<u32, bool>) -> bool {
        if left.keys().any(|&number| self.dispatcher.with_qp(number, SharedQp::is_delivering) == Some(true)) {
            ucs::warn!("{} cannot tell whether its peers have all that was sent to them", self.name);
        }
        false
    }
}

impl Deliver for Exit {
    /// Every packet has a buffer waiting for it, so the device reports within half the timeout, whatever a peer does.
    fn deliver(&self, first: bool) -> bool {
        let mut progress = self.progress.lock();
        if first {
            let left: HashMap<_, _> = self.dispatcher.followed().into_iter().map(|qp| (qp, false)).collect();
            if left.is_empty() || !self.cq.open_tap() {
                return self.give_up(&left);
            }
            *progress = Some(Progress { start: Instant::now(), left });
        }
        let Some(Progress { start, left }) = &mut *progress else { return false };
        let Some(completions) = self.cq.read_tap().filter(|_| !self.dispatcher.is_broken()) else {
            return self.give_up(left);
        };
        completions.iter().filter(|it| ends_the_wait(it)).for_each(|it| _ = left.remove(&it.qp()));
        let mut delivering = false;
        left.retain(|&number, posted| {
            let wanted = self.dispatcher.with_qp(number, |shared| {
                let wanted = !shared.peer_has_left.load(Ordering::Relaxed);
                // A send queue that is full refuses it, and has room again once its completions have been taken.
                *posted = *posted || wanted && post_last_packet(&shared.qp);
                delivering |= wanted && shared.is_delivering();
                wanted
            });
            wanted == Some(true)
        });
        delivering || !left.is_empty() && start.elapsed() < FAREWELL
    }
}

/// Whether `completion` shows that its queue pair has delivered everything, or that nobody is left to deliver to.
fn ends_the_wait(completion: &Completion) -> bool {
    if !completion.succeeded() || completion.id() & SEND != 0 {
        return !completion.succeeded() || completion.id() == LAST_PACKET;
    }
    let header = completion.immediate().and_then(Header::from_word);
    header.is_some_and(|header| matches!(header.kind, Kind::Goodbye | Kind::Exit))
}

fn post_last_packet(qp: &Qp) -> bool {
    let mut work = Work::send(Header { kind: Kind::Exit, credits: Report::default() }.to_word());
    work.set_id(LAST_PACKET);
    work.signal();
    // SAFETY: it has no memory.
    unsafe { qp.post(std::slice::from_mut(&mut work)) }.is_ok()
}
