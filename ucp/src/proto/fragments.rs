//! A request's data as a run of messages, and the two answers that any protocol may ask for: data, and FIN.

use ucs::Status;
use ucs::mem::Access;
use uct::{Caps, Features, RegisterFlags};

use super::{Handler, Message, Payload, Proto, Receiver, select};
use crate::core::{Awaits, IfaceInfo, Request, RequestId, Sender, State, Step, Violation, replay};
use crate::dt::{Buffer, STAGING_DEPTH};
use crate::wire::{Encoded, Header, headers};

headers! {
    /// The next fragment of what a request asked for. Unless one `is_last`, a `Fin` follows them.
    9 => Data { to: RequestId, is_last: bool },
    /// The peer's part in a request is over.
    10 => Fin { to: RequestId, result: Result<(), Status> },
}

/// Scattered data whose spans are shorter than this on average is copied faster than the kernel walks their list.
const LEAST_SENT_SPAN: usize = 1024;

pub(crate) struct Answers;

impl Proto for Answers {
    const MESSAGES: &[Handler] = &[Handler::of::<Data>(), Handler::of::<Fin>()];
}

impl Message for Data {
    const PLACES: bool = true;

    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        rx.awaiting(self.to, &[Awaits::Data, Awaits::DataOrFin])
            .ok_or(Violation("data that nothing waits for"))?;
        if !rx.land(self.to, payload) {
            rx.spill(&Encoded::from(self), payload);
            return Ok(());
        }
        rx.endpoint().counters.received_bytes += payload.len() as u64;
        if self.is_last {
            let is_whole = rx.core.requests[self.to].data.remaining() == 0;
            rx.core.answered(self.to, if is_whole { Ok(()) } else { Err(Status::Io) });
        }
        Ok(())
    }
}

impl Message for Fin {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let request = rx.awaiting(self.to, &[Awaits::Fin, Awaits::Data, Awaits::DataOrFin]);
        let Request { awaits, data, .. } = request.ok_or(Violation("an answer that nothing waits for"))?;
        match (*awaits, data.remaining()) {
            (Awaits::Fin, _) | (_, 0) => {}
            _ if self.result.is_err() => {}
            // Bytes that the peer writes itself are all of them or none.
            (Awaits::DataOrFin, missing) if missing == data.len() => {
                rx.endpoint().counters.received_bytes += missing as u64;
            }
            _ => return Err(Violation("less data than was asked for")),
        }
        rx.core.answered(self.to, self.result);
        Ok(())
    }
}

/// A request that sends the data which the peer's request has asked for.
pub(super) struct SendData {
    pub to: RequestId,
    /// Whether that one's data is a device's.
    pub is_staged: bool,
}

impl State for SendData {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        send_data(tx, id, (self.to, self.is_staged), |_| {})
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and acknowledge a part"
    }
}

/// Sends the next fragment of such data, and tells `on_fragment` whether no `Fin` has to follow it.
pub(super) fn send_data(
    tx: &mut Sender<'_>,
    id: RequestId,
    (to, is_staged): (RequestId, bool),
    on_fragment: impl Fn(bool),
) -> Step {
    let header = |is_last| {
        on_fragment(is_last);
        Data { to, is_last }
    };
    let failure = |status| {
        on_fragment(true);
        Fin { to, result: Err(status) }
    };
    send(tx, id, Framing::new(header, failure).for_sink(is_staged))
}

/// How to wrap the next fragment of a request's data.
pub(super) struct Framing<'a, H, F> {
    /// The header, given whether the fragment is known to end the data, and all of that to be good.
    pub header: H,
    /// What to send instead if the data cannot be read.
    pub failure: F,
    /// Bytes between the header and the fragment.
    pub prefix: &'a [u8],
    /// The most that the fragment may hold.
    pub most: usize,
}

impl<H, F> Framing<'_, H, F> {
    /// With no prefix and no limit.
    pub fn new(header: H, failure: F) -> Self {
        Self { header, failure, prefix: &[], most: usize::MAX }
    }

    /// A sink that `is_staged` gets fragments that fit its own, so that its copies overlap with the wire.
    pub fn for_sink(self, is_staged: bool) -> Self {
        Self { most: if is_staged { uct::device::FRAGMENT } else { self.most }, ..self }
    }
}

/// Sends the next fragment of a request's data, which may be empty.
pub(super) fn send<H: Header, F: Header>(
    tx: &mut Sender<'_>,
    id: RequestId,
    framing: Framing<'_, impl Fn(bool) -> H, impl Fn(Status) -> F>,
) -> Step {
    let Framing { header, failure, prefix, most } = framing;
    if tx.core.is_away && tx.request(id).data.calls_back() {
        return tx.await_worker(id);
    } else if tx.request(id).data.read_ahead() && tx.core.is_copying(id) {
        return Step::Stuck;
    }
    let step = if let Some(part) = prefix.is_empty().then(|| staged_in_place(tx, id, most)).flatten() {
        let data = &tx.request(id).data;
        let header = Encoded::from(header(part.len() == data.remaining() && data.gate().is_none()));
        send_staged(tx, id, &header, part)
    } else if let Some(len) = prefix.is_empty().then(|| zcopy_len(tx, id)).flatten().map(|len| len.min(most))
    {
        let data = &tx.request(id).data;
        let header = Encoded::from(header(len == data.remaining() && data.gate().is_none()));
        tx.send_zcopy(id, &header, len)
    } else {
        let (info, front) = (tx.info, H::LEN + prefix.len());
        let len = copy_len(info, tx.request(id), front).min(most);
        tx.send(id, (front + len).max(F::LEN), |out, copier, request| {
            let request = request.expect("a request that has a hold");
            match request.result.and_then(|()| request.data.read(copier, &mut out[front..front + len])) {
                Ok(count) => {
                    // A gate that was open for this fragment was so for all before it, unless one is still in flight.
                    let is_good = request.data.gate().is_none() || request.has_one_hold();
                    header(request.data.remaining() == 0 && is_good).write(out)[..prefix.len()]
                        .copy_from_slice(prefix);
                    front + count
                }
                Err(status) => {
                    request.note(Err(status));
                    request.awaits = Awaits::Nothing;
                    failure(status).write(out);
                    F::LEN
                }
            }
        })
    };
    let request = tx.request(id);
    match step {
        Step::Over(Ok(())) if request.data.remaining() > 0 && request.result.is_ok() => Step::More,
        step => step,
    }
}

/// How much of `remaining` bytes goes into a fragment with this much `room`.
fn cut(remaining: usize, room: usize) -> usize {
    /// No fragment ends inside an element of a basic type, which MPICH cannot unpack in two parts.
    const ELEMENT: usize = 32;

    if remaining <= room || room < ELEMENT { remaining.min(room) } else { room / ELEMENT * ELEMENT }
}

/// The length of the next fragment, if it is copied after `front` bytes.
pub(super) fn copy_len(info: &IfaceInfo, request: &Request, front: usize) -> usize {
    let room =
        select::fragment_len(info, request.data.len()).min(info.caps.max_send - front - replay::OVERHEAD);
    cut(request.data.remaining(), room)
}

/// The length of the next fragment, if sending it in place is possible and pays.
fn zcopy_len(tx: &mut Sender<'_>, id: RequestId) -> Option<usize> {
    let info = tx.info;
    let data = &tx.request(id).data;
    if data.remaining() < info.thresholds.zcopy_from || data.is_staged() || tx.lane().replay.is_some() {
        return None;
    }
    let Request { data, result: Ok(()), .. } = tx.request(id) else { return None };
    if data.gate().is_some() && !info.has(Features::PLACEMENT) {
        return None;
    }
    if info.needs_keys() && data.registration().is_none() && data.offset() == 0 {
        info.register_message(data, Access::LOCAL_READ, RegisterFlags::empty());
    }
    let most = info.caps.max_zcopy - Caps::MAX_HEADER;
    let run = match data.next_run() {
        Some((run, key)) => (key.is_some() || !info.needs_keys()).then_some(run),
        None if info.has(Features::PLACEMENT) && !info.needs_keys() => {
            Some(data.long_spans(most, LEAST_SENT_SPAN)).filter(|&len| len >= info.thresholds.zcopy_from)
        }
        None => None,
    };
    Some(cut(data.remaining(), run?.min(most)))
}

/// Up to `most` of a device's next bytes, if sending them from their fragment is possible and pays.
#[inline]
fn staged_in_place(tx: &mut Sender<'_>, id: RequestId, most: usize) -> Option<Buffer> {
    let info = tx.info;
    if !tx.request(id).data.is_staged() || info.needs_keys() || tx.lane().replay.is_some() {
        return None;
    }
    let Request { data, result: Ok(()), .. } = tx.request(id) else { return None };
    let part = data.staged_part(most.min(info.caps.max_zcopy.saturating_sub(Caps::MAX_HEADER)));
    part.ok().flatten().filter(|part| part.len() >= info.thresholds.zcopy_from)
}

/// Sends such a part by a child request, which keeps the fragment for as long as the transport reads it.
fn send_staged(tx: &mut Sender<'_>, id: RequestId, header: &[u8], part: Buffer) -> Step {
    if tx.request(id).holds() > STAGING_DEPTH {
        return tx.await_request();
    }
    let len = part.len();
    let step = tx.post_by_child(id, part, |tx, child| tx.send_zcopy(child, header, len));
    if let Step::Over(Ok(())) = step {
        tx.request(id).data.skip(len);
        tx.request(id).is_unsent = false;
    }
    step
}
