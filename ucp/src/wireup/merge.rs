//! Going from two lanes to one, after two workers have connected to each other at once.
//!
//! On a network, answers that share a connection with their questions carry its acknowledgements for free. So the
//! worker with the higher id moves to the lane that the other made, at a moment when it has nothing under way.
//! The other holds back what comes there until the old lane has run dry.

use uct::Ep;

use super::Wireup;
use crate::core::{
    Deferred, EndpointId, Entry, Flags, LaneId, Phase, Queue, RequestId, Role, Sender, State, Step, Violation,
};
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// The sender's last message on this lane. It goes on after `Joining` on the lane that the receiver made.
    19 => Leaving {},
    /// What follows on this lane comes after `Leaving` on the other.
    20 => Joining {},
}

/// How far the peer has got in its move.
#[derive(Default)]
enum PeerMove {
    #[default]
    None,
    /// It has joined this lane, and these messages wait for the end of the other.
    Joined(LaneId, Vec<Vec<u8>>),
    Left,
}

impl Wireup<'_> {
    /// Queues the move of an idle endpoint, unless an access is tied to the old lane.
    pub(super) fn merge(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        let Some(new) = endpoint.lanes.current(false).map(|lane| lane.id) else { return };
        if !endpoint.accesses.are_over() || !endpoint.flags.take(Flags::WANTS_MERGE) {
            return;
        }
        endpoint.lanes[0].role = Role::Left;
        let leave = Leave { old: endpoint.lanes[0].id, has_said_so: false };
        // No later send may count as complete before the marker that lets it through is on its way.
        let request = self.core.spawn(id, Queue::Control, leave);
        self.core.queue(id, Queue::Control, Entry::Await(request));
        self.core.queue(id, Queue::Control, Entry::Switch(new));
        self.core.reply(id, Joining {});
    }

    /// Closes the lane that the peer has left.
    pub(super) fn close_left_lane(&mut self, id: EndpointId) {
        for lane in
            self.core.endpoints[id].lanes.iter_mut().filter(|lane| lane.role == Role::Left && !lane.is_ours)
        {
            lane.phase = Phase::Closing;
            self.ifaces.ep(lane).close();
        }
    }
}

/// Sends the last message on the old lane and flushes that, since a later flush asks only the new one.
struct Leave {
    old: LaneId,
    has_said_so: bool,
}

impl State for Leave {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if !tx.is_on(self.old) {
            // The peer has heard, and has closed it.
            return Step::Over(Ok(()));
        } else if self.has_said_so {
            return tx.post(id, |mut ep, _, token| ep.flush(token));
        }
        let step = tx.say(id, Leaving {}, &[]);
        self.has_said_so = matches!(step, Step::Over(_));
        if self.has_said_so { Step::More } else { step }
    }
}

impl Message for Joining {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (lane, endpoint) = (rx.lane, rx.endpoint());
        if let state @ PeerMove::None = endpoint.states.entry() {
            *state = PeerMove::Joined(lane, Vec::new());
            endpoint.flags |= Flags::HOLDS_MESSAGES;
        }
        Ok(())
    }
}

impl Message for Leaving {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (from, id, endpoint) = (rx.from, rx.lane, rx.endpoint());
        let spare =
            endpoint.lanes.iter_mut().skip(1).find(|lane| lane.id == id && !lane.is_ours && !id.is_rail());
        spare.ok_or(Violation("word of leaving a lane that it did not make"))?.role = Role::Left;
        endpoint.flags -= Flags::HOLDS_MESSAGES;
        if let PeerMove::Joined(lane, messages) = std::mem::replace(endpoint.states.entry(), PeerMove::Left) {
            messages
                .into_iter()
                .for_each(|message| rx.core.defer(Deferred::Dispatch { from, lane, message }));
        }
        rx.core.endpoints.raise(from, Flags::PEER_MOVED);
        Ok(())
    }
}

/// Keeps a message that has to wait for the end of the peer's old lane, and says whether it has to.
pub(super) fn hold(rx: &mut Receiver<'_>, message: Payload<'_>) -> bool {
    match rx.core.endpoints[rx.from].states.get_mut() {
        Some(PeerMove::Joined(lane, messages)) if *lane == rx.lane && message.rest == 0 => {
            messages.push(message.bytes.to_vec())
        }
        Some(PeerMove::Joined(lane, _)) if *lane == rx.lane => rx.spill(&[], message),
        _ => return false,
    }
    true
}
