//! Eager: a message is sent without waiting for its receive, in fragments if it is long.
//!
//! A message's fragments follow each other on the lane, with no other eager message between them. A tagged one looks for
//! its receive at each fragment, and is buffered only until it finds one.

use ucs::Status;

use super::flow::credit;
use super::flow::stall::{self, Budget};
use super::fragments::{self, Framing};
use super::{Handler, Message, Payload, Proto, Receiver, select, tag};
use crate::core::{
    ActiveMessage, AmFlags, Awaits, Core, Cost, Endpoint, EndpointId, Flags, Notice, Operation, Protocol,
    RequestId, SendMode, Sender, Short, Spares, State, Step, Violation,
};
use crate::dt::Cursor;
use crate::matching::{Arrival, Body};
use crate::wire::{Encoded, Header, headers};

headers! {
    /// A whole tagged message.
    1 => Tag { tag: u64 },
    /// The first fragment of a tagged message. Unless `from` is none, its sender waits for a `Fin`.
    2 => TagFirst { tag: u64, len: usize, from: RequestId },
    /// The first fragment of an active message: the user's header, and then data.
    4 => AmFirst { id: u16, wants_reply: bool, header_len: u32, len: usize },
    /// The next fragment.
    6 => More {},
    /// The message under way will not be finished.
    7 => Abandon { result: Result<(), Status> },
}

pub(crate) struct Eager;

impl Proto for Eager {
    const MESSAGES: &[Handler] = &[
        Handler::of::<Tag>(),
        Handler::of::<TagFirst>(),
        Handler::of::<AmFirst>(),
        Handler::of::<More>(),
        Handler::of::<Abandon>(),
    ];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let (len, is_short) = (tx.request(id).len, !select::is_long(tx, id, operation));
        match *operation {
            Operation::Tag(mode) => Ok(is_short && Self::start_tagged(tx, id, mode)),
            Operation::Active { id: handler, flags, ref header }
                if flags.contains(AmFlags::EAGER) || (is_short && !flags.contains(AmFlags::RENDEZVOUS)) =>
            {
                tx.endpoint().counters.count(Protocol::Eager, len);
                tx.submit(id, Outgoing::Active(AmFirst::new(handler, flags, header, len), header[..].into()));
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}

impl Eager {
    /// Takes a tagged send of any length, if there is credit for it.
    #[inline]
    pub fn start_tagged(tx: &mut Sender<'_>, id: RequestId, mode: SendMode) -> bool {
        let len = tx.request(id).len;
        let Some(left) = tx.endpoint().credit.available.checked_sub(Cost::tagged(len).payload) else {
            return false;
        };
        tx.endpoint().credit.available = left;
        tx.request(id).awaits = if mode == SendMode::Synchronous { Awaits::Fin } else { Awaits::Nothing };
        tx.endpoint().counters.count(Protocol::Eager, len);
        tx.submit(id, Outgoing::Tag);
        true
    }
}

impl Tag {
    #[inline(always)]
    pub fn short(tag: u64, data: Cursor) -> Short<'static, Self> {
        Short {
            header: Self { tag },
            prefix: &[],
            data,
            cost: Cost::tagged(data.len()),
            protocol: Protocol::Short,
        }
    }
}

impl AmFirst {
    /// What a transport's message has to hold besides the user's header: ours, and a key.
    pub const ROOM: usize = 384;

    #[inline]
    fn new(id: u16, flags: AmFlags, header: &[u8], len: usize) -> Self {
        Self { id, wants_reply: flags.contains(AmFlags::REPLY), header_len: header.len() as u32, len }
    }

    /// An active message as a short one, unless its flags or its header rule that out.
    #[inline(always)]
    pub fn short(id: u16, flags: AmFlags, prefix: &[u8], data: Cursor) -> Option<Short<'_, Self>> {
        let (header, cost) =
            (Self::new(id, flags, prefix, data.len()), Cost::active(prefix.len() + data.len()));
        (!flags.contains(AmFlags::RENDEZVOUS) && prefix.len() <= uct::Caps::MIN_SEND - Self::ROOM)
            .then_some(Short { header, prefix, data, cost, protocol: Protocol::Short })
    }

    /// The message that it starts, with no data yet, and the rest of `payload`.
    #[inline(always)]
    pub fn open<'a>(
        self,
        spares: &mut Spares,
        (from, endpoint): (EndpointId, &mut Endpoint),
        payload: &'a [u8],
    ) -> Result<(ActiveMessage, &'a [u8]), Violation> {
        let (header, rest) = payload
            .split_at_checked(self.header_len as usize)
            .ok_or(Violation("a header longer than its message"))?;
        if self.wants_reply {
            endpoint.flags |= Flags::LENT;
        }
        Ok((spares.blank(self.id, from, self.wants_reply, header, self.len), rest))
    }
}

/// Which header a send has at the front of its next fragment.
enum Outgoing {
    Tag,
    /// With the user's header.
    Active(AmFirst, Box<[u8]>),
    More {
        may_withdraw: bool,
    },
}

impl State for Outgoing {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        fn send(tx: &mut Sender<'_>, id: RequestId, header: impl Header, prefix: &[u8]) -> Step {
            let framing = Framing::new(|_| header, |status| Abandon { result: Err(status) });
            fragments::send(tx, id, Framing { prefix, ..framing })
        }

        let (info, request) = (tx.info, tx.request(id));
        let (tag, len, from) =
            (request.tag, request.len, if request.awaits == Awaits::Fin { id } else { RequestId::NONE });
        let step = match self {
            Self::More { .. } => return send(tx, id, More {}, &[]),
            // A short message that had to wait goes as it would have at once. Its receiver is behind, and that costs it least.
            Self::Tag
                if from == RequestId::NONE
                    && request.data.rest().is_some()
                    && len < info.thresholds.zcopy_from
                    && fragments::copy_len(info, request, Tag::LEN) == len =>
            {
                credit::with_envelopes(tx, Cost::tagged(len), |tx| send(tx, id, Tag { tag }, &[]))
            }
            Self::Tag => credit::with_envelopes(tx, Cost::tagged(len), |tx| {
                send(tx, id, TagFirst { tag, len, from }, &[])
            }),
            Self::Active(first, header) => {
                credit::with_envelopes(tx, Cost::active(header.len() + len), |tx| {
                    send(tx, id, *first, header)
                })
            }
        };
        if !matches!(step, Step::Stuck) {
            *self = Self::More { may_withdraw: from != RequestId::NONE };
        }
        step
    }

    fn cancel(&mut self, core: &mut Core, id: RequestId) -> bool {
        let request = &core.requests[id];
        match self {
            Self::Tag => {
                core.endpoints[request.endpoint].credit.available += Cost::tagged(request.len).payload
            }
            Self::Active(..) => {}
            Self::More { may_withdraw } => tag::withdraw(core, id, may_withdraw),
        }
        core.requests[id].is_unsent
    }
}

/// The message that an endpoint is in the middle of receiving, and how many bytes it lacks.
#[derive(Default)]
struct Assembly(Option<(Target, usize)>);

enum Target {
    /// A receive, on which the assembly has a hold.
    Receive(RequestId),
    /// A tagged message that no receive has matched, and its bytes so far.
    Unmatched(TagFirst, Vec<u8>),
    Active(ActiveMessage),
}

/// Whether an endpoint is in the middle of receiving a message.
pub(crate) fn is_assembling(endpoint: &Endpoint) -> bool {
    endpoint.states.get::<Assembly>().is_some_and(|assembly| assembly.0.is_some())
}

fn check_between_messages(rx: &mut Receiver<'_>) -> Result<(), Violation> {
    if is_assembling(rx.endpoint()) { Err(Violation("a message in the middle of another")) } else { Ok(()) }
}

impl Message for Tag {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        if !tag::is_dropped(rx, RequestId::NONE) {
            tag::arrive_whole(rx, self.tag, payload.bytes);
        }
        Ok(())
    }
}

impl Message for TagFirst {
    const PLACES: bool = true;

    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        if tag::is_dropped(rx, self.from) {
            return Ok(());
        } else if stall::exceeds(rx.core, rx.from, Budget::Tagged, Cost::tagged(self.len).payload) {
            return Err(Violation::NO_CREDIT);
        }
        check_between_messages(rx)?;
        let target = if let Some(id) = self.find_receive(rx) {
            credit::passed_through(rx.core, rx.from, self.len);
            Target::Receive(id)
        } else {
            credit::buffered(rx.core, rx.from, self.len);
            Target::Unmatched(self, Vec::new())
        };
        assemble(rx, target, self.len, payload)
    }
}

impl TagFirst {
    fn find_receive(self, rx: &mut Receiver<'_>) -> Option<RequestId> {
        let id = tag::take_receive(rx.core, rx.matcher, self.tag)?;
        tag::assign(rx.core, rx.matcher, id, (rx.from, self.tag, self.len));
        tag::acknowledge_later(rx.core, id, self.from);
        Some(id)
    }
}

impl Message for AmFirst {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        if tag::is_dropped(rx, RequestId::NONE) {
            return Ok(());
        }
        check_between_messages(rx)?;
        let (mut message, bytes) =
            self.open(&mut rx.matcher.spares, (rx.from, &mut rx.core.endpoints[rx.from]), payload.bytes)?;
        message.expect_data();
        assemble(rx, Target::Active(message), self.len, Payload { bytes, rest: 0 })
    }
}

impl Message for More {
    const PLACES: bool = true;

    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        if tag::is_dropped(rx, RequestId::NONE) {
            return Ok(());
        }
        let (mut target, missing) =
            rx.endpoint().states.entry::<Assembly>().0.take().ok_or(STRAY_FRAGMENT)?;
        if let Target::Unmatched(first, bytes) = &target
            && let Some(id) = first.find_receive(rx)
        {
            credit::released(rx.core, rx.from, first.len);
            rx.land(id, Payload { bytes, rest: 0 });
            target = Target::Receive(id);
        }
        assemble(rx, target, missing, payload)
    }
}

const STRAY_FRAGMENT: Violation = Violation("a fragment that no message lacks");

/// Gives `target`, which lacks `missing` bytes, its next fragment.
fn assemble(
    rx: &mut Receiver<'_>,
    mut target: Target,
    mut missing: usize,
    payload: Payload<'_>,
) -> Result<(), Violation> {
    if payload.len() > missing {
        return Err(STRAY_FRAGMENT);
    }
    let is_taken = match &mut target {
        Target::Receive(id) => rx.land(*id, payload),
        _ if payload.rest > 0 => false,
        Target::Unmatched(_, bytes) => {
            if bytes.capacity() == 0 {
                *bytes = rx.matcher.payloads.spare(missing);
            }
            bytes.reserve_exact(missing);
            bytes.extend_from_slice(payload.bytes);
            true
        }
        Target::Active(message) => {
            if !message.extend(payload.bytes) {
                rx.core.out_of_memory(rx.from, message.len());
                return Ok(());
            }
            true
        }
    };
    if is_taken {
        missing -= payload.len();
    } else {
        rx.spill(&Encoded::from(More {}), payload);
    }
    match target {
        _ if missing > 0 => rx.endpoint().states.entry::<Assembly>().0 = Some((target, missing)),
        Target::Receive(id) => rx.core.release(id, Ok(())),
        Target::Unmatched(TagFirst { tag, len, from: sender }, bytes) => {
            rx.matcher.keep(Arrival { tag, from: rx.from, len, sender, body: Body::Buffered(bytes) });
        }
        Target::Active(message) => {
            rx.endpoint().counters.count_received(message.len());
            rx.core.notify(Notice::ActiveMessage(message));
        }
    }
    Ok(())
}

impl Message for Abandon {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        match rx.endpoint().states.entry::<Assembly>().0.take() {
            Some((Target::Receive(id), _)) => {
                // Its sender no longer waits for an answer.
                rx.core.requests[id].state = None;
                rx.core.release(id, self.result.and(Err(Status::Io)));
            }
            Some((Target::Unmatched(first, _), _)) => credit::released(rx.core, rx.from, first.len),
            _ => {}
        }
        Ok(())
    }
}

/// Drops the message that an endpoint which has ended was in the middle of.
pub(crate) fn forget(endpoint: &mut Endpoint) {
    endpoint.states.get_mut::<Assembly>().into_iter().for_each(|assembly| assembly.0 = None);
}
