//! One end of a simulated connection: what is going to happen to it, and what its owner has yet to hear.
//!
//! Messages keep their order, and so do puts to memory whose ordering is not relaxed. All else overtakes and is
//! overtaken, unless a fence forbids it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ucs::slots::SlotId;
use ucs::{Error, Status};

use super::transfer::{Buffer, OneSided, Work};
use crate::common::Notice;
use crate::{EpId, Token};

/// When a step is due, and a serial number that orders steps due at one time.
pub(super) type Ticket = (Duration, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// The connection is over, and the owner has not heard yet.
    Failed,
    /// The owner has closed it.
    Closed,
}

/// Something that happens to an end at a set time.
pub(super) enum Step {
    /// The request reaches the interface with this id and secret.
    Connect { node: SlotId, secret: u64, greeting: Vec<u8> },
    /// A post takes effect, and completes unless it has already.
    Post(Work, Token),
    /// The post with this ticket completes, while it is still on the wire.
    Depart(Ticket),
    /// There is room again.
    Wake,
    /// A message's body reaches the buffer that was named for it.
    Place(Buffer, Vec<u8>, Token),
    /// The owner's close reaches the peer.
    Close,
    /// This end notices that the link has broken.
    Notice,
    /// A stopped peer has been silent for the timeout.
    Probe,
    /// The owner learns that the connection is over.
    Report(Option<Error>),
}

/// An event that waits to be polled. A message is whole, with the length of its head.
pub(super) type Item = Notice<(Vec<u8>, usize)>;

/// What a connection fails with, and why.
pub(super) type Cause = (Status, &'static str);

pub(super) struct End {
    pub node: SlotId,
    pub device: usize,
    /// Whether its interface is the device's second.
    pub is_second: bool,
    pub ep: EpId,
    /// The other end, while the connection stands.
    pub peer: Option<SlotId>,
    pub peer_node: SlotId,
    pub state: State,
    /// Its owner has heard of its end, or is gone. It lasts only to deliver what is on the wire.
    pub orphaned: bool,
    /// The link has broken. An end that is still open has not noticed, and goes on completing sends.
    pub broken: Option<Cause>,
    /// The longest that its posts spend on the wire.
    pub pace: Duration,
    pub steps: BTreeMap<Ticket, Step>,
    pub items: VecDeque<Item>,
    /// It is in its interface's ready queue.
    pub listed: bool,
    /// A body is being placed, and later events wait for that.
    pub placing: bool,
    /// It answered `Full`, and is owed a `Writable`.
    pub blocked: bool,
    /// The post that is taking effect lacked a right, which breaks the connection.
    pub violated: bool,
    /// A put that had completed has not reached the peer's memory, so no flush can succeed.
    pub lost_a_put: bool,
    /// Posts on their way, and messages that the peer has not read.
    pub load: usize,
    /// Steps up to this one lead to a post that has completed, and so cannot be cancelled.
    pub promised: Ticket,
    /// No later message takes effect before this.
    pub last_message: Duration,
    /// When the last post so far takes effect.
    pub last_post: Duration,
    /// When every post so far has completed.
    pub last_completion: Duration,
    last_ordered_put: Duration,
    last_put: Duration,
    fence: Duration,
}

impl End {
    pub fn new(node: SlotId, device: usize, ep: EpId, peer_node: SlotId, pace: Duration) -> Self {
        Self {
            node,
            device,
            is_second: false,
            ep,
            peer: None,
            peer_node,
            state: State::Connecting,
            orphaned: false,
            broken: None,
            pace,
            steps: BTreeMap::new(),
            items: VecDeque::new(),
            listed: false,
            placing: false,
            blocked: false,
            violated: false,
            lost_a_put: false,
            load: 0,
            promised: Ticket::default(),
            last_message: Duration::ZERO,
            last_post: Duration::ZERO,
            last_completion: Duration::ZERO,
            last_ordered_put: Duration::ZERO,
            last_put: Duration::ZERO,
            fence: Duration::ZERO,
        }
    }

    /// When `work` takes effect, given that it could at `earliest`. A put that is `relaxed` may overtake others.
    pub fn order(&mut self, work: &Work, earliest: Duration, relaxed: bool) -> Duration {
        let mut time = earliest.max(self.fence);
        match work {
            Work::Send(..) => {
                time = time.max(self.last_message);
                self.last_message = time;
            }
            Work::OneSided(OneSided::Put(_), _) => {
                if !relaxed {
                    time = time.max(self.last_ordered_put);
                    self.last_ordered_put = time;
                }
                self.last_put = self.last_put.max(time);
            }
            Work::OneSided(..) => {}
            // It says nothing of whether messages have arrived.
            Work::Flush => time = time.max(self.last_completion).max(self.last_put),
        }
        self.last_post = self.last_post.max(time);
        time
    }

    pub fn fence(&mut self) {
        self.fence = self.last_post;
    }

    /// Whether no post is on its way.
    pub fn is_quiet(&self) -> bool {
        !self.steps.values().any(|step| matches!(step, Step::Post(..)))
    }

    /// Whether a flush has nothing to wait for: all that is on its way is messages whose completions have been heard.
    pub fn is_flushed(&self) -> bool {
        let counts = |step: &Step| match step {
            Step::Post(work, token) => *token != Token::NONE || !matches!(work, Work::Send(..)),
            _ => false,
        };
        !self.steps.values().any(counts) && !self.items.iter().any(|item| matches!(item, Item::Completed(..)))
    }

    /// Takes out the posts that are due after `ticket`, and returns their tokens.
    pub fn withdraw(&mut self, ticket: Ticket) -> Vec<Token> {
        let late = |due: &Ticket, step: &mut Step| *due > ticket && matches!(step, Step::Post(..));
        let token = |(_, step)| if let Step::Post(_, token) = step { Some(token) } else { None };
        self.steps.extract_if(.., late).filter_map(token).collect()
    }
}
