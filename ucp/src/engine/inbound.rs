//! Hands each message that arrives to its protocol.
//!
//! The transport is still borrowed here, so nothing is sent: answers are queued, and a body that has yet to
//! arrive is only given a place.

use ucs::mem::Span;

use super::ledger::Ledger;
use super::op::{Awaits, Op, Then};
use super::port::Lane;
use super::{EndpointId, OpId};
use crate::am::Inbox;
use crate::proto::{assembly, credit, pieces, rndv, stall, stripe};
use crate::tag::{Arrival, Body, Matcher};
use crate::wire::Header;
use crate::wireup::{closing, healing, merge};
use crate::{rma, stream};

/// The peer broke the protocol, in the way that this says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation(pub &'static str);

/// A message's payload, of which `rest` more bytes have yet to be read from the transport.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub bytes: &'a [u8],
    pub rest: usize,
}

impl Payload<'_> {
    pub fn len(&self) -> usize {
        self.bytes.len() + self.rest
    }
}

/// What is left to do about a message.
pub(crate) enum Landing {
    Nothing,
    /// Read the rest of it into `span`, and then drop a hold that was taken on `op`.
    Place {
        op: OpId,
        span: Span,
    },
    /// Read the whole payload into a buffer, and dispatch it again under this header.
    Spill(Header),
}

/// The protocols' state that messages act on.
pub(crate) struct Receiver<'a> {
    pub ledger: &'a mut Ledger,
    pub matcher: &'a mut Matcher,
    pub inbox: &'a mut Inbox,
}

impl Receiver<'_> {
    /// Acts on a message, and says where the `rest` of it goes: an operation that holds for it, and the place.
    pub fn dispatch(
        &mut self,
        from: EndpointId,
        lane: Lane,
        message: &[u8],
        rest: usize,
    ) -> Option<(OpId, Span)> {
        match self.try_dispatch(from, lane, message, rest) {
            Ok(placement) => placement,
            Err(Violation(what)) => {
                closing::violated(self.ledger, from, what);
                None
            }
        }
    }

    fn try_dispatch(
        &mut self,
        from: EndpointId,
        lane: Lane,
        message: &[u8],
        rest: usize,
    ) -> Result<Option<(OpId, Span)>, Violation> {
        let Some(endpoint) = self.ledger.endpoints.get(from).filter(|it| !it.wiring.deaf) else {
            return Ok(None);
        };
        let message = match endpoint.healing {
            None => message,
            Some(_) if rest > 0 => return Err(Violation("a message too long to have been kept")),
            Some(_) => match healing::take_number(self.ledger, from, message)? {
                Some(message) => message,
                None => return Ok(None),
            },
        };
        let (header, bytes) = Header::read(message).ok_or(Violation("a message with no valid header"))?;
        let payload = Payload { bytes, rest };
        let held = self.ledger.endpoints[from].wiring.held_for(lane);
        let placeable = matches!(
            header,
            Header::TagFirst { .. } | Header::More {} | Header::Data { .. } | Header::Put { .. }
        );
        let landing = if rest > 0 && (held.is_some() || !placeable) {
            Landing::Spill(header)
        } else if let Some(held) = held {
            held.push(message.to_vec());
            Landing::Nothing
        } else {
            self.handle(from, lane, header, payload)?
        };
        Ok(match landing {
            Landing::Nothing => None,
            Landing::Place { op, span } => Some((op, span)),
            Landing::Spill(header) => self.spill(from, lane, header, payload),
        })
    }

    fn spill(
        &mut self,
        from: EndpointId,
        lane: Lane,
        header: Header,
        payload: Payload<'_>,
    ) -> Option<(OpId, Span)> {
        let (mut message, len) = (Vec::new(), header.len() + payload.len());
        if message.try_reserve_exact(len).is_err() {
            closing::out_of_memory(self.ledger, from, len);
            return None;
        }
        message.resize(len, 0);
        let (head, rest) = header.write(&mut message).split_at_mut(payload.bytes.len());
        head.copy_from_slice(payload.bytes);
        let span = Span::of_mut(rest);
        let op = self.ledger.insert(Op::internal(Then::Dispatch(Box::new((lane, message)))), None);
        self.ledger.bind(op, from);
        Some((op, span))
    }

    fn handle(
        &mut self,
        from: EndpointId,
        lane: Lane,
        header: Header,
        payload: Payload<'_>,
    ) -> Result<Landing, Violation> {
        let Self { ledger, matcher, inbox } = self;
        let bytes = payload.bytes;
        match header {
            Header::TagFirst { op: op @ 1.., .. }
            | Header::TagOffer { op, .. }
            | Header::TagDeferred { op, .. }
            | Header::AmOffer { op, .. }
                if ledger.endpoints[from].wiring.drops_messages =>
            {
                ledger.reply(from, Header::done(op, Err(ucs::Status::ConnectionReset)))
            }
            Header::Tag { .. } | Header::TagFirst { .. } | Header::AmFirst { .. } | Header::More {}
                if ledger.endpoints[from].wiring.drops_messages => {}
            Header::Tag { tag } => matcher.arrive(ledger, from, tag, bytes),
            Header::TagFirst { tag, len, op } => {
                assembly::begin_tagged(ledger, from, tag, len as usize, op)?;
                return assembly::piece(ledger, matcher, from, payload);
            }
            Header::TagOffer { tag, len, op, address } => {
                let body = Body::Offered(rndv::exposed(ledger, from, lane, address, bytes)?);
                matcher.offered(ledger, Arrival { tag, from, len: len as usize, sender_op: op, body });
            }
            Header::TagDeferred { tag, len, op } => {
                matcher.offered(
                    ledger,
                    Arrival { tag, from, len: len as usize, sender_op: op, body: Body::Deferred },
                );
            }
            Header::AmFirst { .. } | Header::AmOffer { .. } => {
                return inbox.arrive(ledger, matcher, (from, lane), header, bytes);
            }
            Header::More {} => return assembly::piece(ledger, matcher, from, payload),
            Header::Abandon { status } => assembly::abandon(ledger, from, Header::verdict(status)),
            Header::Accept { address, .. } => {
                let exposed = rndv::exposed(ledger, from, lane, address, bytes)?;
                rndv::accepted(ledger, from, header, exposed)?;
            }
            Header::PartOffer { address, .. } => {
                let exposed = rndv::exposed(ledger, from, lane, address, bytes)?;
                stripe::offered(ledger, from, header, exposed)?;
            }
            Header::PartDone { to, offset, status } => {
                stripe::acknowledged(ledger, from, to, offset, Header::verdict(status));
            }
            Header::Data { to, last } => return pieces::data_arrived(ledger, from, to, last != 0, payload),
            Header::Done { to, status } => done(ledger, from, to, Header::verdict(status))?,
            Header::Withdraw { op, .. } => matcher.withdraw(ledger, from, op),
            Header::Credit { tag, stream, lumps } => {
                credit::returned(ledger, from, tag as usize, stream as usize, lumps)
            }
            Header::WantEnvelopes {} => credit::wanted(ledger, matcher, from),
            Header::Stalled { deferred, paid, again } => {
                stall::reported(ledger, matcher, from, (deferred as usize, paid as usize), again != 0);
            }
            Header::StallAnswer { tag, stream, stretched } => {
                stall::answered(ledger, from, (tag as usize, stream as usize), stretched != 0);
            }
            Header::Stream {} => stream::arrive(ledger, from, bytes)?,
            Header::StreamEnd { status } => stream::ended(ledger, from, Header::verdict(status)),
            Header::Put { region, offset } => {
                return Ok(rma::target::put(ledger, from, region, offset, payload));
            }
            Header::Get { op, region, offset, len, address } => {
                let exposed = rndv::exposed(ledger, from, lane, address, &[])?;
                rma::target::get(ledger, from, op, (region, offset, len), exposed);
            }
            Header::Atomic { .. } => rma::target::atomic(ledger, from, header)?,
            Header::Flush { op } => rma::target::flush(ledger, from, op),
            Header::Numbered { .. } | Header::Ack { .. } | Header::Gone {} => {
                return Err(Violation("a header of healing out of place"));
            }
            Header::Bye {} => closing::peer_left(ledger, from),
            Header::Leaving {} => merge::leaving(ledger, from, lane)?,
            Header::Joining {} => merge::joining(&mut ledger.endpoints[from], lane),
        }
        Ok(Landing::Nothing)
    }
}

fn done(
    ledger: &mut Ledger,
    from: EndpointId,
    to: u64,
    verdict: Result<(), ucs::Status>,
) -> Result<(), Violation> {
    let expected = [Awaits::Done, Awaits::Answer, Awaits::Data, Awaits::Written];
    let (id, op) =
        ledger.awaiting(from, to, &expected).ok_or(Violation("an answer that nothing waits for"))?;
    let (awaited, len, missing) = (op.awaits, op.data.len(), op.data.remaining());
    match awaited {
        // Bytes that the peer writes itself are all of them or none.
        Awaits::Data | Awaits::Written
            if verdict.is_ok() && missing > 0 && (awaited == Awaits::Data || missing < len) =>
        {
            return Err(Violation("less data than was asked for"));
        }
        Awaits::Answer if verdict.is_ok() => {
            ledger.endpoints[from].counters.count(crate::Protocol::RendezvousGet, len)
        }
        Awaits::Written => ledger.endpoints[from].counters.received_bytes += missing as u64,
        _ => {}
    }
    ledger.heard(id, verdict);
    Ok(())
}
