//! The events that an interface's owner has yet to poll.
//!
//! They come out in the order in which they went in. A push allocates nothing after a [`reserve`](EventQueue::reserve),
//! so a transport can refuse a post for want of memory, and then never has to lose its completion.

use std::collections::VecDeque;
use std::convert::Infallible;

use ucs::{Error, Status};

use crate::{EpId, Event, Token};

/// An [`Event`] that owns what it refers to. `M` tells the transport where a message's bytes are.
pub(crate) enum Notice<M = Infallible> {
    Message(EpId, M),
    Completed(Token, Result<u64, Status>),
    Writable(EpId),
    Accepted(EpId, Box<[u8]>),
    #[cfg_attr(not(any(feature = "ib", feature = "sim")), expect(dead_code, reason = "only those probe"))]
    Silent(EpId, Error),
    Ended(EpId, Option<Error>),
}

impl<M> Notice<M> {
    /// The event for any notice but a message, whose bytes only its transport can find.
    #[inline]
    pub fn as_event(&self) -> Event<'_> {
        match *self {
            Self::Message(..) => unreachable!("a transport makes the events of its messages"),
            Self::Completed(token, result) => Event::Completed { token, result },
            Self::Writable(ep) => Event::Writable { ep },
            Self::Accepted(ep, ref greeting) => Event::Accepted { ep, greeting },
            Self::Silent(ep, ref error) => Event::Silent { ep, error },
            Self::Ended(ep, ref error) => Event::Ended { ep, error: error.as_ref() },
        }
    }
}

pub(crate) struct EventQueue<M = Infallible> {
    queue: VecDeque<Notice<M>>,
    /// What the last event from [`lend`](Self::lend) borrows.
    lent: Option<Notice<M>>,
}

impl<M> Default for EventQueue<M> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), lent: None }
    }
}

impl<M> EventQueue<M> {
    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Makes room for `more` notices, and says whether there was memory for that.
    #[inline]
    pub fn reserve(&mut self, more: usize) -> bool {
        super::reserve(&mut self.queue, more)
    }

    #[inline]
    pub fn push(&mut self, notice: Notice<M>) {
        self.queue.push_back(notice);
    }

    /// Queues the completion of a post, unless that asked for none. Says whether it did.
    #[inline]
    pub fn complete(&mut self, token: Token, result: Result<u64, Status>) -> bool {
        if token != Token::NONE {
            self.push(Notice::Completed(token, result));
        }
        token != Token::NONE
    }

    #[inline]
    pub fn front(&self) -> Option<&Notice<M>> {
        self.queue.front()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Notice<M>> {
        self.queue.pop_front()
    }

    /// Makes the event for `notice`, which is not a message, and keeps what that borrows until the next one.
    #[inline]
    pub fn lend(&mut self, notice: Notice<M>) -> Event<'_> {
        match notice {
            Notice::Completed(token, result) => Event::Completed { token, result },
            notice => self.lent.insert(notice).as_event(),
        }
    }
}
