//! The path of a short message through shared memory, kept apart so that it stays a few dozen instructions.
//!
//! Each function here either does its whole job, or leaves everything as it was for the general path.
#![allow(unsafe_code)]

use ucs::mem::{Span, copy};
use uct::{Ep, EpId, Glance, Iface};

use super::driver::Driver;
use super::inbound::Receiver;
use super::ledger::Ledger;
use super::notice::{Completion, Notice};
use super::port::{Owners, Port};
use super::{EndpointId, Engine};
use crate::Protocol;
use crate::am::{ActiveMessage, AmFlags, Envelope, Inbox};
use crate::data::Source;
use crate::proto::credit;
use crate::tag::Matcher;
use crate::wire::Header;

/// What [`Engine::poll`] found.
#[derive(Debug)]
#[must_use]
pub enum Polled {
    /// A receive is over. Poll again, unless it was the `last` that was posted.
    Received {
        /// In place of its notice.
        completion: Completion,
        /// Whether further messages could only be buffered.
        last: bool,
    },
    /// An active message has arrived, and this is in place of its notice. Poll again.
    Active(ActiveMessage),
    /// The round is over or has been left off, after this many more events. Notices may wait.
    Over(usize),
}

/// The quickest ways to make progress and to send.
impl Engine {
    /// As [`progress`](Self::progress), but breaks off to hand over a short message at once.
    #[inline(always)]
    pub fn poll(&mut self) -> Polled {
        if self.driver.ledger.notices.is_empty() {
            step(&mut self.driver)
        } else {
            Polled::Over(self.progress())
        }
    }

    /// As [`tag_send`](Self::tag_send), if it is over at once with no system call. Otherwise it does nothing, and
    /// returns false.
    #[inline(always)]
    pub fn tag_send_at_once(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> bool {
        let Some(data) = source.cursor.rest() else { return false };
        send(&mut self.driver, to, Header::Tag { tag }, Span::EMPTY, data, credit::price(data.len()))
    }

    /// The same, for [`am_send`](Self::am_send).
    #[inline(always)]
    pub fn am_send_at_once(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> bool {
        let envelope = Envelope { id, header, flags };
        let Some(data) = source.cursor.rest().filter(|_| envelope.may_be_short()) else { return false };
        send(&mut self.driver, to, envelope.first(data.len()), Span::of(header), data, 0)
    }
}

#[inline(always)]
fn send(driver: &mut Driver, to: EndpointId, header: Header, prefix: Span, data: Span, price: usize) -> bool {
    let Some(endpoint) = driver.ledger.endpoints.get_mut(to) else { return false };
    let (front, lane) = (header.len() + prefix.len(), endpoint.lane);
    let fits = data.len() < endpoint.short_below.saturating_sub(front) && price <= endpoint.credit.available;
    let Some((port, lane)) =
        lane.filter(|_| fits).and_then(|lane| Some((driver.ports.get_mut(usize::from(lane.port))?, lane)))
    else {
        return false;
    };
    let sent = port.iface.ep(lane.ep).send_at_once(
        front + data.len(),
        #[inline(always)]
        |out| {
            let room = header.write(out).as_mut_ptr();
            // SAFETY: both spans are promised, and `out` is as long as they and the header together.
            unsafe {
                if !prefix.is_empty() {
                    copy(prefix.as_ptr(), room, prefix.len());
                }
                copy(data.as_ptr(), room.add(prefix.len()), data.len());
            }
        },
    );
    if sent {
        endpoint.credit.available -= price;
        endpoint.counters.count(Protocol::Short, data.len());
    }
    sent
}

/// Runs a round, and turns what it hands over into notices.
#[inline(always)]
pub(super) fn progress(driver: &mut Driver) -> usize {
    let mut events = 0;
    loop {
        events += 1;
        match step(driver) {
            Polled::Received { completion, last } => {
                driver.ledger.notices.push_back(Notice::Completed(completion));
                if last {
                    return events;
                }
            }
            Polled::Active(message) => driver.ledger.notices.push_back(Notice::ActiveMessage(message)),
            Polled::Over(more) => return events - 1 + more,
        }
    }
}

#[inline(always)]
fn step(driver: &mut Driver) -> Polled {
    if driver.has_chores {
        return Polled::Over(driver.progress_from(0));
    }
    let Driver { ports, ledger, matcher, inbox, .. } = driver;
    for (index, Port { iface, owners, .. }) in ports.iter_mut().enumerate() {
        match iface.glance() {
            Glance::Nothing => {}
            Glance::Unknown => return Polled::Over(driver.progress_from(index)),
            Glance::Message { ep, data } => {
                if let Some(polled) = arrive(ledger, matcher, inbox, owners, ep, data) {
                    return polled;
                }
                dispatch(Receiver { ledger, matcher, inbox }, owners, ep, data);
                return Polled::Over(1 + driver.resume(index));
            }
        }
    }
    Polled::Over(0)
}

#[inline(always)]
fn arrive(
    ledger: &mut Ledger,
    matcher: &mut Matcher,
    inbox: &mut Inbox,
    owners: &Owners,
    ep: EpId,
    data: &[u8],
) -> Option<Polled> {
    let from = owners.get(ep)?.0;
    let endpoint = ledger.endpoints.get_mut(from).filter(|endpoint| endpoint.is_receptive())?;
    let Some((tag, payload)) = Header::read_short_tag(data) else {
        return inbox.arrive_whole(endpoint, from, data).map(Polled::Active);
    };
    let owed = endpoint.credit.owed_after(payload.len())?;
    let (op, plain) = matcher.posted.take_plain_head(tag, payload.len())?;
    // SAFETY: the receive's memory is promised, and has room for the payload.
    unsafe { copy(payload.as_ptr(), plain.room.as_ptr(), payload.len()) };
    endpoint.credit.owed = owed;
    endpoint.counters.count_received(payload.len());
    ledger.ops.unreserve(op.0);
    let completion =
        Completion { cookie: plain.cookie, op, result: Ok(()), endpoint: from, tag, len: payload.len() };
    Some(Polled::Received { completion, last: matcher.posted.is_empty() })
}

#[inline(never)]
fn dispatch(mut receiver: Receiver<'_>, owners: &Owners, ep: EpId, data: &[u8]) {
    if let Some((from, lane)) = owners.get(ep) {
        receiver.dispatch(from, lane, data, 0);
    }
}
