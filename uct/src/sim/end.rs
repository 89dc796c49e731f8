//! One end of a simulated connection: what is going to happen to it, and what its owner has yet to hear.
//!
//! Messages keep their order. Puts, gets and atomics overtake them and each other, unless a fence forbids it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ucs::slots::SlotId;
use ucs::{Error, Status};

use super::transfer::{Buffer, Work};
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
    Connect {
        node: SlotId,
        secret: u64,
        greeting: Vec<u8>,
    },
    Post(Work, Token),
    /// There is room again.
    Wake,
    /// A message's body reaches the buffer that was named for it.
    Place(Buffer, Vec<u8>, Token),
    /// The owner's close reaches the peer.
    Close,
    /// The owner learns that the connection has failed.
    Report(Error),
}

/// An event that waits to be polled.
pub(super) enum Item {
    /// A whole message, and how much of it is its head.
    Message(Vec<u8>, usize),
    Completed(Token, Result<u64, Status>),
    Writable,
    Accepted(Vec<u8>),
    Ended(Option<Error>),
}

pub(super) struct End {
    pub node: SlotId,
    pub device: usize,
    pub ep: EpId,
    /// The other end, while the connection stands.
    pub peer: Option<SlotId>,
    pub peer_node: SlotId,
    pub state: State,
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
    /// Posts on their way, and messages that the peer has not read.
    pub load: usize,
    /// Steps up to this one lead to a send that answered `Done`, and so cannot be cancelled.
    pub promised: Ticket,
    last_message: Duration,
    last_post: Duration,
    fence: Duration,
}

impl End {
    pub fn new(node: SlotId, device: usize, ep: EpId, peer_node: SlotId) -> Self {
        Self {
            node,
            device,
            ep,
            peer: None,
            peer_node,
            state: State::Connecting,
            steps: BTreeMap::new(),
            items: VecDeque::new(),
            listed: false,
            placing: false,
            blocked: false,
            violated: false,
            load: 0,
            promised: Ticket::default(),
            last_message: Duration::ZERO,
            last_post: Duration::ZERO,
            fence: Duration::ZERO,
        }
    }

    /// When `work` takes effect, given that it could at `earliest`.
    pub fn order(&mut self, work: &Work, earliest: Duration) -> Duration {
        let after = match work {
            Work::Send(..) => self.last_message.max(self.fence),
            Work::OneSided(..) => self.fence,
            Work::Flush => self.last_post,
        };
        let time = earliest.max(after);
        if let Work::Send(..) = work {
            self.last_message = time;
        }
        self.last_post = self.last_post.max(time);
        time
    }

    /// When the last post so far takes effect.
    pub fn last_post(&self) -> Duration {
        self.last_post
    }

    pub fn fence(&mut self) {
        self.fence = self.last_post;
    }

    /// Whether no post is on its way.
    pub fn is_quiet(&self) -> bool {
        !self.steps.values().any(|step| matches!(step, Step::Post(..)))
    }

    /// Takes out the posts that are due after `ticket`, and returns their tokens.
    pub fn withdraw(&mut self, ticket: Ticket) -> Vec<Token> {
        let late = |due: &Ticket, step: &mut Step| *due > ticket && matches!(step, Step::Post(..));
        let token = |(_, step)| if let Step::Post(_, token) = step { Some(token) } else { None };
        self.steps.extract_if(.., late).filter_map(token).collect()
    }
}
