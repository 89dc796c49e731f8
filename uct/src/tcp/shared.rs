//! What all the connections of an interface share: the queue of events, spare buffers and the epoll set.
//!
//! Every event passes through the one queue, so the owner hears of things in the order they happened.

use ucs::sys::poller::Poller;
use ucs::{Error, Result, Status};

use super::epoll::EpollSet;
use super::stream::{RecvBuffer, SendBuffer};
use crate::common::{EventQueue, Notice};
use crate::{EpId, Post, Token};

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub sent: u64,
    pub received: u64,
    pub writes: u64,
    pub reads: u64,
    pub placed_bytes: u64,
}

pub(super) struct Shared {
    /// A `Message` says only that the connection's buffer may hold some.
    pub events: EventQueue<()>,
    /// How many of the events are completions.
    completions: usize,
    /// Posts whose completion the owner has yet to poll.
    in_flight: usize,
    /// Connections with flushes that wait for the peer's kernel.
    pub flushing: Vec<EpId>,
    /// Connections with sends that wait for the burst to end.
    pub held: Vec<EpId>,
    /// Changes whenever the owner starts or ends a round.
    pub burst: u64,
    /// How many messages had been received when the last round started.
    pub received_before: u64,
    /// The owner armed, and has not polled since.
    pub is_armed: bool,
    pub recv_buffers: Spares<RecvBuffer>,
    pub send_buffers: Spares<SendBuffer>,
    pub epoll: EpollSet,
    pub counters: Counters,
}

impl Shared {
    pub fn new(epoll: EpollSet) -> Result<Self> {
        let (recv_buffers, send_buffers) = (Spares::new(RecvBuffer::new)?, Spares::new(SendBuffer::new)?);
        let (events, flushing, held, counters) = Default::default();
        Ok(Self {
            events,
            completions: 0,
            in_flight: 0,
            flushing,
            held,
            burst: 1,
            received_before: 0,
            is_armed: false,
            recv_buffers,
            send_buffers,
            epoll,
            counters,
        })
    }

    pub fn has_completions(&self) -> bool {
        self.completions > 0
    }

    /// Makes room for the completion of one more post, and says whether there was memory for that.
    #[inline]
    pub fn reserve_completion(&mut self) -> bool {
        /// For the other events of a round.
        const SLACK: usize = 4 * Poller::BATCH;
        self.events.reserve(self.in_flight.saturating_sub(self.completions) + SLACK)
    }

    /// Counts a post that got `answer`, and returns that.
    #[inline]
    pub fn count(&mut self, token: Token, answer: Post) -> Post {
        self.in_flight += usize::from(answer == Post::InFlight && token != Token::NONE);
        answer
    }

    #[inline]
    pub fn complete(&mut self, token: Token, result: Result<(), Status>) {
        self.completions += usize::from(self.events.complete(token, result.map(|()| 0)));
    }

    /// Takes the oldest event.
    #[inline]
    pub fn pop(&mut self) -> Option<Notice<()>> {
        if let Notice::Completed(..) = self.events.front()? {
            self.completions -= 1;
            self.in_flight -= 1;
        }
        self.events.pop()
    }
}

/// Empty buffers. The one given last is taken first, while it is still in the cache.
///
/// One is made at the start, so that traffic goes on if memory runs out later.
pub(super) struct Spares<T> {
    kept: Vec<Box<T>>,
    make: fn() -> Option<T>,
}

impl<T> Spares<T> {
    const KEPT_WHILE_BUSY: usize = 80;
    const KEPT_WHILE_IDLE: usize = 2;

    fn new(make: fn() -> Option<T>) -> Result<Self> {
        let mut kept = Vec::with_capacity(Self::KEPT_WHILE_BUSY);
        kept.push(Box::new(
            make().ok_or_else(|| Error::new(Status::NoMemory, "no memory for a TCP buffer"))?,
        ));
        Ok(Self { kept, make })
    }

    /// `None` if all are in use, and there is no memory for another.
    #[inline]
    pub fn take(&mut self) -> Option<Box<T>> {
        self.kept.pop().or_else(|| (self.make)().map(Box::new))
    }

    #[inline]
    pub fn give(&mut self, spare: Option<Box<T>>) {
        if let Some(spare) = spare
            && self.kept.len() < Self::KEPT_WHILE_BUSY
        {
            self.kept.push(spare);
        }
    }

    pub fn trim(&mut self) {
        self.kept.truncate(Self::KEPT_WHILE_IDLE);
    }
}
