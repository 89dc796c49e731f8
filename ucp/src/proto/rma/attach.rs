//! Puts and gets on the heap of a process of this host, by cross-memory attach. They need nothing from the owner.
//!
//! Messages are faster for as long as the owner's worker polls. So it is asked now and then whether it does, and its
//! stand-in says when it no longer does. An access is over within its post, and is made only when it has nothing to wait for.

use std::time::{Duration, Instant};

use ucs::Status;
use ucs::sys::cma::Fault;
use ucs::sys::visitors::Visitors;
use uct::Features;

use super::direct;
use crate::core::{
    Action, Core, EndpointId, Flags, Operation, Protocol, RemoteAccess, RequestId, Sender, Violation,
};
use crate::dt::{Direction, attach};
use crate::mem::RemoteKey;
use crate::proto::{Handler, Message, Payload, Proto, Receiver};
use crate::wire::headers;

headers! {
    /// Asks for a `Presence`.
    32 => AskPresence {},
    /// Whether the sender's worker is making its own progress.
    33 => Presence { is_polling: bool },
}

/// The least time between two questions, each of which may wake the owner's stand-in.
const ASK_EVERY: Duration = Duration::from_millis(1);
/// From this length on, an access is worth a round trip to find out whether the owner still polls.
pub(crate) const ASK_FROM: usize = 512 << 10;
/// An owner that polls has answered within this time.
pub(crate) const ANSWER_TIME: Duration = Duration::from_micros(20);

/// What an endpoint knows of the way into its peer.
#[derive(Default)]
struct Attachment {
    visitors: Option<Visitors>,
    is_refused: bool,
    asked_at: Option<Instant>,
}

pub(crate) struct Attach;

impl Proto for Attach {
    const MESSAGES: &[Handler] = &[Handler::of::<AskPresence>(), Handler::of::<Presence>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let direction = match access.action {
            _ if !access.key.0.may_attach || tx.endpoint().is(Flags::NO_ATTACH) => return Ok(false),
            Action::Put => Direction::Put,
            Action::Get => Direction::Get,
            Action::Atomic(_) => return Ok(false),
        };
        if !tx.endpoint().accesses.order_nothing()
            || tx.request(id).data.rest().is_none()
            || !run(tx, id, access, direction)?
        {
            return Ok(false);
        }
        tx.endpoint().counters.count(Protocol::AttachedAccess, access.len());
        ask_presence(tx);
        Ok(true)
    }
}

/// Makes the access, and says whether it could. If not, it may have moved some of the bytes.
fn run(
    tx: &mut Sender<'_>,
    id: RequestId,
    access: &RemoteAccess<'_>,
    direction: Direction,
) -> Result<bool, Status> {
    let mut data = *tx.request(id).data;
    while data.remaining() > 0 {
        let copy =
            |visitors: &_| attach::copy_next(visitors, (&access.key, access.offset), &mut data, direction);
        if !visit(tx, &access.key, copy)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes one `copy` to or from the key's region, and says whether it could. If not, it may have moved some bytes.
pub(in crate::proto) fn visit(
    tx: &mut Sender<'_>,
    key: &RemoteKey,
    copy: impl FnOnce(&Visitors) -> Option<Result<(), Fault>>,
) -> Result<bool, Status> {
    let (packed, has_kernel) = (&key.0.packed, tx.info.has(Features::KERNEL_RMA));
    let attachment = tx.endpoint().states.entry::<Attachment>();
    let open = || packed.shared.and_then(|at| Visitors::open(at.pid, at.fd as i32, packed.context).ok());
    let may_open = has_kernel && !attachment.is_refused;
    if let Some(visitors) = attachment.visitors.take().or_else(|| may_open.then(open).flatten()) {
        let copied = direct::permitted(tx, || copy(&visitors));
        tx.endpoint().states.entry::<Attachment>().visitors = Some(visitors);
        match copied? {
            Some(Ok(())) => return Ok(true),
            Some(Err(Fault::BadAddress)) => return Err(Status::InvalidAddress),
            Some(Err(Fault::NoMemory)) | None => return Ok(false),
            Some(Err(fault)) => {
                ucs::debug!("cannot attach to {} ({fault}), so messages carry accesses", tx.endpoint().peer);
            }
        }
    }
    *tx.endpoint().states.entry() = Attachment { is_refused: true, ..Attachment::default() };
    tx.endpoint().flags |= Flags::NO_ATTACH;
    Ok(false)
}

/// Whether the peer's worker has last said that it polls, or cannot be attached to anyway. If not, it is asked.
pub(in crate::proto) fn is_peer_polling(tx: &mut Sender<'_>) -> bool {
    let is_polling = tx.endpoint().is(Flags::NO_ATTACH);
    if !is_polling {
        ask_presence(tx);
    }
    is_polling
}

fn ask_presence(tx: &mut Sender<'_>) {
    if tx.endpoint().is(Flags::ASKED_PRESENCE) {
        return;
    }
    let now = tx.now();
    let asked_at = &mut tx.endpoint().states.entry::<Attachment>().asked_at;
    if asked_at.is_none_or(|then| now - then >= ASK_EVERY) {
        *asked_at = Some(now);
        tx.endpoint().flags |= Flags::ASKED_PRESENCE;
        tx.core.reply(tx.to, AskPresence {});
    }
}

/// Forgets that the peer was polling and asks it again, if an access could attach now. Says whether it has asked.
pub(crate) fn ask_afresh(core: &mut Core, to: EndpointId) -> bool {
    let Some(endpoint) = core.endpoints.get_mut(to).filter(|it| it.error.is_none()) else { return false };
    let asks = endpoint.accesses.order_nothing()
        && endpoint.states.get::<Attachment>().is_some_and(|it| !it.is_refused)
        && endpoint.flags.take(Flags::NO_ATTACH);
    if asks {
        endpoint.flags |= Flags::ASKED_PRESENCE;
        core.reply(to, AskPresence {});
    }
    asks
}

/// Tells a peer whose access has come as a message that this worker is no longer polling, if that is so.
#[inline]
pub(in crate::proto) fn correct_presence(rx: &mut Receiver<'_>) {
    if rx.core.is_away && rx.endpoint().flags.take(Flags::SAID_PRESENT) {
        rx.core.reply(rx.from, Presence { is_polling: false });
    }
}

impl Message for AskPresence {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let is_polling = !rx.core.is_away;
        rx.endpoint().flags.set(Flags::SAID_PRESENT, is_polling);
        rx.core.reply(rx.from, Presence { is_polling });
        Ok(())
    }
}

impl Message for Presence {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let endpoint = rx.endpoint();
        let is_refused = endpoint.states.get::<Attachment>().is_some_and(|it| it.is_refused);
        endpoint.flags.set(Flags::NO_ATTACH, self.is_polling || is_refused);
        endpoint.flags -= Flags::ASKED_PRESENCE;
        Ok(())
    }
}
