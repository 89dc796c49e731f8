//! One connection, from either side.
//!
//! The background thread always watches its socket, for the answer or for the end, and reports through the mailbox.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use ucs::Result;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::fork::CloseOnFork;

use super::{ConnId, ListenerId, wire};
use crate::common::Mailbox;
use crate::tcp::net::{Connector, Link, Outgoing};

pub(super) enum Mail {
    Request {
        listener: ListenerId,
        link: Link,
        request: Vec<u8>,
    },
    /// The reply to our request, or the end of any connection.
    Outcome {
        conn: ConnId,
        outcome: Result<Vec<u8>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// We sent the request, and wait for the reply.
    Connecting,
    /// The owner has the request, and owes an answer.
    Requested,
    Answered,
}

pub(super) struct Conn {
    watch: Option<Watch>,
    pub link: Arc<Link>,
    pub stage: Stage,
}

impl Conn {
    pub fn connect(
        id: ConnId,
        link: Arc<Link>,
        request: Vec<u8>,
        timeout: Duration,
        mailbox: &Arc<Mailbox<Mail>>,
    ) -> Result<Self> {
        // The answer is the application's to give, and may take any time.
        let connector = Connector {
            link: link.clone(),
            request,
            answer: &wire::ANSWER,
            timeout,
            patience: None,
            answer_timeouts: None,
        };
        let (socket, mailbox) = (link.clone(), mailbox.clone());
        let watch = connector.start(move |answer| {
            mailbox.post(Mail::Outcome { conn: id, outcome: wire::reply(&socket, answer) })
        })?;
        Ok(Self { watch, link, stage: Stage::Connecting })
    }

    pub fn receive(id: ConnId, link: Arc<Link>, mailbox: &Arc<Mailbox<Mail>>) -> Result<Self> {
        let mut conn = Self { watch: None, link, stage: Stage::Requested };
        conn.hold(id, mailbox).map(|()| conn)
    }

    /// Waits for the end, now that the other side has said all that it may.
    pub fn hold(&mut self, id: ConnId, mailbox: &Arc<Mailbox<Mail>>) -> Result<()> {
        // A descriptor has one watch at a time.
        self.watch = None;
        let (link, mailbox) = (self.link.clone(), mailbox.clone());
        self.watch = Some(Watch::new(self.link.clone(), Wait::READABLE, move |_| {
            let cause = match link.read(&mut [0]) {
                Ok(0) => return Some(Wait::READABLE),
                Ok(_) => Errno::PROTO,
                Err(cause) => cause,
            };
            mailbox.post(Mail::Outcome { conn: id, outcome: Err(link.explain(cause)) });
            None
        })?);
        Ok(())
    }

    /// Sends `answer`, which goes on even if the connection is dropped. A failed write shows as the connection's end.
    pub fn answer(&mut self, answer: Vec<u8>) -> Result<()> {
        self.stage = Stage::Answered;
        let (link, mut answer) = (self.link.clone(), Outgoing::new(answer));
        let mut write = move || (answer.write(&link) == Ok(false)).then_some(Wait::WRITABLE);
        if let Some(wait) = write() {
            let fd = CloseOnFork::duplicate(&self.link)
                .map_err(|error| error.context("cannot send a connection reply"))?;
            Watch::new(fd, wait, move |_| write())?.detach();
        }
        Ok(())
    }
}
