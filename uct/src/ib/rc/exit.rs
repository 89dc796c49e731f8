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

use super::dispatcher::Dispatcher;
use super::packet::{Header, Kind};
use super::receive::ReceiveQueue;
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
    /// The peer is in this process.
    pub is_local: bool,
}

impl SharedQp {
    pub fn new(qp: Qp, is_local: bool) -> Arc<Self> {
        let [has_messages, has_accesses, peer_has_left] = Default::default();
        Arc::new(Self { qp, has_messages, has_accesses, peer_has_left, is_local })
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
    /// Packets that have arrived, whose buffers nobody may be left to post again.
    received: usize,
    has_warned: bool,
}

pub(super) struct Exit {
    cq: Arc<Cq>,
    dispatcher: Arc<Dispatcher>,
    receives: Arc<ReceiveQueue>,
    name: String,
    peer_timeout: Duration,
    progress: Mutex<Option<Progress>>,
}

impl Exit {
    pub fn new(
        cq: Arc<Cq>,
        dispatcher: Arc<Dispatcher>,
        receives: Arc<ReceiveQueue>,
        name: String,
        peer_timeout: Duration,
    ) -> Self {
        Self { cq, dispatcher, receives, name, peer_timeout, progress: Mutex::new(None) }
    }
}

impl Deliver for Exit {
    /// A dead peer is reported by the device within half the timeout. One that lives is waited for as long as it takes,
    /// unless the program has failed.
    fn deliver(&self, first: bool) -> bool {
        let mut progress = self.progress.lock();
        if first {
            let left: HashMap<_, _> = self.dispatcher.followed().into_iter().map(|qp| (qp, false)).collect();
            *progress = (!left.is_empty() && self.cq.open_tap()).then(|| Progress {
                start: Instant::now(),
                left,
                received: 0,
                has_warned: false,
            });
        }
        let Some(Progress { start, left, received, has_warned }) = &mut *progress else { return false };
        let (mut delivering, waited) = (false, start.elapsed());
        let Some(completions) = self.cq.read_tap().filter(|_| !self.dispatcher.is_broken()) else {
            return false;
        };
        for completion in completions {
            *received += usize::from(completion.id() & SEND == 0);
            if ends_the_wait(&completion) {
                left.remove(&completion.qp());
            }
        }
        left.retain(|&number, posted| {
            let wanted = self.dispatcher.with_qp(number, |shared| {
                let wanted = !shared.is_local && !shared.peer_has_left.load(Ordering::Relaxed);
                // A send queue that is full refuses it, and has room again once its completions have been taken.
                *posted = *posted || wanted && post_last_packet(&shared.qp);
                delivering |= wanted && shared.is_delivering();
                wanted
            });
            wanted == Some(true)
        });
        if delivering && waited > self.peer_timeout {
            // With no buffers left, the peer may be exiting too, and waiting for ours as we wait for its.
            if ucs::sys::exit::is_failing() || self.receives.may_be_empty(*received) {
                warn_of_loss(&self.name);
                return false;
            } else if !std::mem::replace(has_warned, true) {
                warn_of_wait(&self.name);
            }
        }
        delivering || !left.is_empty() && waited < FAREWELL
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
    let mut work = Work::send(Header { kind: Kind::Exit, credits: 0 }.to_word());
    work.set_id(LAST_PACKET);
    work.signal();
    // SAFETY: it has no memory.
    unsafe { qp.post(std::slice::from_mut(&mut work)) }.is_ok()
}

pub(super) fn warn_of_wait(device: &str) {
    ucs::warn!(
        "{device} cannot close until a peer whose receive queue is full makes progress; a larger UCX_RC_RX_QUEUE_LEN \
         there avoids this"
    );
}

pub(super) fn warn_of_loss(device: &str) {
    ucs::warn!("{device} is closing with messages that a peer has not taken");
}
