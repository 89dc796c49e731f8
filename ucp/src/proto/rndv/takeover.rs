//! Fragments that a receiver has asked for only because they are faster, and reading the rest if they stop coming.
//!
//! So that choice uses a sender that is present, and does not depend on one. The sender keeps its bytes until the FIN. Both
//! ways write the same bytes, so they may overlap.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::Status;

use super::meter::Meter;
use crate::core::{
    Awaits, Core, EndpointId, Owner, Queue, Request, RequestId, Sender, State, Step, Violation,
};
use crate::dt::Direction;
use crate::proto::fragments::{self, Data, Fin, Framing};
use crate::proto::transfer::RemoteBuffer;
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// As `Data`, for a receive that may have read the bytes by now.
    31 => Fragment { to: RequestId, is_last: bool },
}

/// A sender from which nothing has come for so long is taken to be away.
const PATIENCE: Duration = Duration::from_micros(100);
/// A stand-in sends fragments only after so long, since the receiver is likely to read, and the sender's core is busy.
const GRACE: Duration = Duration::from_millis(20);

/// An endpoint's receives that wait for such fragments. It has a timer while there are any.
#[derive(Default)]
struct Watched {
    /// Oldest first, each with where its bytes can be read. Some may be over.
    receives: VecDeque<(RequestId, RemoteBuffer)>,
    /// How much had come from the peer at the last look.
    received: u64,
}

/// Notes a receive that has asked for fragments, though it could read `remote`.
pub(super) fn watch(tx: &mut Sender<'_>, id: RequestId, remote: RemoteBuffer) {
    let endpoint = tx.endpoint();
    let watched = endpoint.states.entry::<Watched>();
    watched.receives.push_back((id, remote));
    if watched.receives.len() == 1 {
        watched.received = endpoint.counters.received_bytes;
        tx.core.set_timer(tx.now() + PATIENCE, tx.to, look);
    }
}

fn look(core: &mut Core, id: EndpointId, now: Instant) {
    let Some(endpoint) = core.endpoints.get_mut(id) else { return };
    let (watched, received) = (endpoint.states.entry::<Watched>(), endpoint.counters.received_bytes);
    while watched.receives.pop_front_if(|(id, _)| !core.requests.is_pending(*id)).is_some() {}
    if std::mem::replace(&mut watched.received, received) == received {
        std::mem::take(&mut watched.receives)
            .into_iter()
            .for_each(|(id, remote)| read_rest(core, id, remote));
    } else if !watched.receives.is_empty() {
        core.set_timer(now + PATIENCE, id, look);
    }
}

fn read_rest(core: &mut Core, id: RequestId, remote: RemoteBuffer) {
    let Some(receive) = core.requests.get_mut(id).filter(|it| it.awaits == Awaits::Data) else { return };
    let Some(mut rest) = receive.data.part(0..receive.data.len()) else { return };
    rest.skip(receive.data.offset());
    receive.hold();
    let (endpoint, mut read) = (receive.endpoint, Request::new(Owner::Parent(id), rest));
    if receive.data.offset() == 0 {
        core.endpoints[endpoint].states.entry::<Meter>().note_absence(receive.len);
    }
    let lane = remote.lane;
    read.is_one_sided = true;
    read.set_state(Read(remote));
    let read = core.add(endpoint, read);
    core.queue_step(read, lane, Queue::Bulk);
    core.release(read, Ok(()));
}

/// A child of the receive's.
struct Read(RemoteBuffer);

impl State for Read {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        self.0.transfer(tx, id, Direction::Get)
    }
}

/// What the end of such a read means for the receive `id`. If the memory cannot be reached, it waits on.
pub(super) fn read_ended(core: &mut Core, id: RequestId, result: Result<(), Status>) -> Result<(), Status> {
    if result == Err(Status::Unsupported) {
        return Ok(());
    }
    let receive = &mut core.requests[id];
    receive.awaits = Awaits::Nothing;
    if let Some(endpoint) = core.endpoints.get_mut(receive.endpoint).filter(|_| result.is_ok()) {
        endpoint.counters.received_bytes += receive.data.remaining() as u64;
    }
    result
}

impl Message for Fragment {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        match rx.awaiting(self.to, &[Awaits::Data]) {
            Some(_) => Data { to: self.to, is_last: self.is_last }.receive(rx, payload),
            None => Ok(()),
        }
    }
}

/// A send that copies its bytes to the receive `to`, until that has said FIN.
pub(super) struct SendFragments {
    to: RequestId,
    /// Whether a stand-in has left it to the receiver for a while.
    has_waited: bool,
}

impl SendFragments {
    pub fn new(to: RequestId) -> Self {
        Self { to, has_waited: false }
    }
}

impl State for SendFragments {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let to = self.to;
        if tx.request(id).awaits == Awaits::Nothing {
            return Step::Over(Ok(()));
        } else if tx.core.is_away && !std::mem::replace(&mut self.has_waited, true) {
            tx.core.set_timer(tx.now() + GRACE, tx.to, |core, _, _| core.requeue_postponed());
            return tx.await_worker(id);
        }
        fragments::send(
            tx,
            id,
            Framing::new(|is_last| Fragment { to, is_last }, |status| Fin { to, result: Err(status) }),
        )
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and take the data"
    }
}
