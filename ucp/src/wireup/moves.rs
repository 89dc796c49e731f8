//! Moving an endpoint's messages from one lane to another, with their order kept.
//!
//! The sender ends what it sends on the old lane with a marker, and starts on the new one with another. The receiver holds
//! back what follows the second until it has had the first. Moves are numbered, so any number can be on their way.
//!
//! Two workers that have connected to each other at once have two lanes. On a network, answers that share a connection with
//! their questions carry its acknowledgements for free. So the one with the higher id moves for good, when it is idle.
//!
//! A side leaves only a lane that it knows the peer's endpoint to have, since a flush does not prove that. So the receiver
//! always has the lane that it waits for, and fails if that ends with no marker.

use ucs::{Error, Status};
use uct::Ep;

use super::Wireup;
use crate::core::{
    Core, Deferred, Endpoint, EndpointId, Flags, LaneId, Owner, Queue, Request, RequestId, Role, Sender,
    State, Step, Violation,
};
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// The sender's last message on this lane until it joins it again. With `for_good`, it closes the lane next.
    19 => Leaving { for_good: bool },
    /// What follows on this lane comes after the sender's `Leaving` with this number, counting from 1.
    20 => Joining { number: u32 },
    /// The sender's endpoint has the lane that the receiver made, which may now leave it.
    44 => Adopted {},
}

/// The messages that have followed a `Joining` whose `Leaving` has yet to come.
struct Held {
    number: u32,
    lane: LaneId,
    messages: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Moves {
    /// How many this side has started, and how many times the peer has been heard to leave.
    ours: u32,
    theirs: u32,
    /// The lane that this side is leaving, until the peer's host has all that was sent there.
    leaving: Option<LaneId>,
    held: Vec<Held>,
}

/// Whether messages of this side's could be lost with `lane`, though it no longer sends there.
pub(super) fn is_leaving(endpoint: &Endpoint, lane: LaneId) -> bool {
    endpoint.states.get::<Moves>().is_some_and(|moves| moves.leaving == Some(lane))
}

/// Whether the earliest of the messages that are held wait for a `Leaving` that no lane is left to bring.
fn waits_in_vain(endpoint: &Endpoint) -> bool {
    let Some(moves) = endpoint.states.get::<Moves>() else { return false };
    moves.held.iter().min_by_key(|held| held.number.wrapping_sub(moves.theirs)).is_some_and(|held| {
        // Only the first move can be a merge. Each other is to a lane on demand, or back from one.
        let is_return =
            held.number != 1 && endpoint.lanes.get(held.lane).is_some_and(|lane| lane.role != Role::OnDemand);
        let left = if is_return { Role::OnDemand } else { Role::Current };
        !endpoint.lanes.live().any(|lane| lane.role == left && lane.id != held.lane)
    })
}

impl Wireup<'_> {
    /// Makes `new` the message lane of an endpoint that is not [moving](Flags::MOVING) already.
    pub(super) fn move_to(&mut self, id: EndpointId, new: LaneId) {
        let endpoint = &mut self.core.endpoints[id];
        let (old, for_good) = (endpoint.lanes[0].id, endpoint.lanes[0].role == Role::Left);
        self.connections.totals.add(endpoint, self.ifaces);
        endpoint.flags |= Flags::MOVING;
        endpoint.move_messages_to(new);
        let moves = endpoint.states.entry::<Moves>();
        (moves.ours, moves.leaving) = (moves.ours.wrapping_add(1), Some(old));

        let leave = self.core.add(id, Request::empty(Owner::Nobody));
        self.core.requests[leave].set_state(Leave { for_good, has_said_so: false });
        self.core.queue_step(leave, old, Queue::Control);
        self.core.release(leave, Ok(()));
        self.core.spawn(id, Queue::Control, Join);
        // It goes before all that has come over from the old lane's queues.
        self.core.endpoints[id].lanes[0].pending.edit(Queue::Control).rotate_right(1);
    }

    /// Moves an idle endpoint to the lane that the peer made, if it is to and no access is tied to its own.
    pub(super) fn merge(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        let Some(new) = endpoint.lanes.current(false).map(|lane| lane.id) else { return };
        let is_on_own =
            endpoint.lanes.current(true).is_some_and(|own| endpoint.lanes.carries_messages(own.id));
        // After other moves the peer may hold the marker back, and would take the lane's end for a failure.
        if endpoint.is(Flags::SHARES_LANES) {
            endpoint.flags -= Flags::WANTS_MERGE;
        } else if is_on_own && endpoint.accesses.are_over() && endpoint.flags.take(Flags::WANTS_MERGE) {
            endpoint.lanes[0].role = Role::Left;
            self.move_to(id, new);
        }
    }

    /// Fails an endpoint that holds messages which it can never deliver.
    pub(super) fn check_held_messages(&mut self, id: EndpointId) {
        let endpoint = &self.core.endpoints[id];
        if endpoint.is(Flags::HOLDS_MESSAGES) && waits_in_vain(endpoint) {
            let why = "the lane that it has moved from has ended before its last messages came";
            self.abort(id, Error::new(Status::Io, format!("lost {}: {why}", endpoint.peer)));
        }
    }

    /// Closes the lane that this side has left for good, once the peer's host has all that was sent there.
    pub(super) fn close_left_lane(&mut self, id: EndpointId) {
        for lane in
            self.core.endpoints[id].lanes.iter_mut().filter(|lane| lane.role == Role::Left && lane.is_ours)
        {
            lane.close(self.ifaces);
        }
    }
}

/// Sends the last message on the old lane and flushes that, since a later flush asks only the new one.
struct Leave {
    for_good: bool,
    has_said_so: bool,
}

impl State for Leave {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if self.has_said_so {
            return tx.post(id, |mut ep, _, token| ep.flush(token));
        }
        let step = tx.say(id, Leaving { for_good: self.for_good }, &[]);
        self.has_said_so = matches!(step, Step::Over(_));
        if self.has_said_so { Step::More } else { step }
    }

    /// A flush fails only with its lane, whose end then fails the endpoint.
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let Request { endpoint, result, .. } = core.requests[id];
        if result.is_ok() {
            core.endpoints[endpoint].states.entry::<Moves>().leaving = None;
            core.endpoints.raise(endpoint, if self.for_good { Flags::LEFT_LANE } else { Flags::empty() });
        }
    }
}

/// Blocks the new lane until the old one has been left, so that no later send is complete before the marker that lets it
/// through is on its way.
struct Join;

impl State for Join {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let &mut Moves { ours, leaving, .. } = tx.endpoint().states.entry();
        let step = if leaving.is_some() { Step::Stuck } else { tx.say(id, Joining { number: ours }, &[]) };
        if matches!(step, Step::Over(_)) {
            tx.endpoint().flags -= Flags::MOVING;
        }
        step
    }
}

impl Message for Adopted {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (lane, endpoint) = (rx.lane, rx.endpoint());
        // It comes on our own lane if the peer has given up on making one.
        if let [Some(ours), Some(theirs)] = [true, false].map(|is_ours| endpoint.lanes.current(is_ours))
            && theirs.id == lane
            && (ours.iface, ours.peer_domain) == (theirs.iface, theirs.peer_domain)
            && !endpoint.flags.intersects(Flags::HEALS | Flags::NEARBY)
        {
            rx.core.endpoints.raise(rx.from, Flags::WANTS_MERGE);
        }
        Ok(())
    }
}

impl Message for Joining {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (lane, endpoint) = (rx.lane, rx.endpoint());
        let moves = endpoint.states.entry::<Moves>();
        if self.number != moves.theirs {
            moves.held.push(Held { number: self.number, lane, messages: Vec::new() });
            rx.core.endpoints.raise(rx.from, Flags::HOLDS_MESSAGES);
        }
        Ok(())
    }
}

impl Message for Leaving {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (from, id, endpoint) = (rx.from, rx.lane, rx.endpoint());
        if self.for_good {
            let spare = endpoint.lanes.iter_mut().skip(1).find(|lane| lane.id == id);
            match spare.filter(|lane| !lane.is_ours && lane.role == Role::Current) {
                Some(spare) => spare.role = Role::Left,
                // It was held back until after its lane had ended.
                None if endpoint.error.is_some() => {}
                None => return Err(Violation("word of leaving a lane that it did not make")),
            }
        }
        let moves = endpoint.states.entry::<Moves>();
        moves.theirs = moves.theirs.wrapping_add(1);
        let next = moves
            .held
            .iter()
            .position(|held| held.number == moves.theirs)
            .map(|it| moves.held.swap_remove(it));
        let holds = !moves.held.is_empty();
        endpoint.flags.set(Flags::HOLDS_MESSAGES, holds);
        if let Some(Held { lane, messages, .. }) = next {
            messages
                .into_iter()
                .for_each(|message| rx.core.defer(Deferred::Dispatch { from, lane, message }));
        }
        rx.core.endpoints.wake(from);
        Ok(())
    }
}

/// Keeps a message that has to wait for the peer to leave another lane, and says whether it has to.
pub(super) fn hold(rx: &mut Receiver<'_>, message: Payload<'_>) -> bool {
    let moves = rx.core.endpoints[rx.from].states.get_mut::<Moves>();
    match moves.and_then(|moves| moves.held.iter_mut().find(|held| held.lane == rx.lane)) {
        Some(held) if message.rest == 0 => held.messages.push(message.bytes.to_vec()),
        Some(_) => rx.spill(&[], message),
        None => return false,
    }
    true
}
