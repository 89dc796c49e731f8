//! Workers that are away, and their stand-ins.

use super::messages::Carrier;
use super::operations::{Kind, Operation};
use super::scenario::PEER_TIMEOUT;
use super::world::{Life, World};

impl World {
    /// Gives a turn to the stand-in of each worker that is away, and says whether anything happened.
    pub fn stand_in(&mut self) -> bool {
        let mut events = 0;
        for worker in self.workers_that_are(Life::Away) {
            let before = self.calls_at(worker);
            events += self.workers[worker].engine.stand_in();
            assert_eq!(self.calls_at(worker), before, "the stand-in of worker {worker} has run a callback");
        }
        events > 0
    }

    fn calls_at(&self, worker: usize) -> usize {
        self.operations.iter().filter(|it| it.worker == worker).filter_map(|it| it.buffer.calls()).sum()
    }

    /// Keeps a worker away for longer than every timeout, which excuses nothing. By then all is done that can be, so its
    /// return finishes nothing more.
    pub fn stay_away(&mut self, worker: usize) {
        self.resume();
        self.set_life(worker, Life::Away);
        self.run_for(4 * PEER_TIMEOUT, true);
        let is_needed = self.is_needed(worker);
        self.resume();
        let left = self.pending(|_| true);
        self.run_for(PEER_TIMEOUT / 10, false);
        // Only a worker that is there makes more room for messages that have no receive.
        let is_needed = is_needed
            || self.messages.iter().any(|message| {
                self.links[message.link].to == worker
                    && !message.is_received
                    && left.contains(&message.send)
                    && self.operations[message.send].result.is_some()
            });
        if let Some(&index) =
            left.iter().find(|&&index| !is_needed && self.operations[index].result == Some(Ok(())))
        {
            panic!(
                "operation {index}, {:?}, has waited for worker {worker} to come back",
                self.operations[index]
            );
        }
    }

    /// Whether there is something that only a worker's user can do: to pack, to accept a client, or to take messages that
    /// have no receive and hold up their sender.
    fn is_needed(&self, worker: usize) -> bool {
        let has_to_pack = |it: &Operation| {
            it.worker == worker
                && it.buffer.calls().is_some()
                && matches!(it.kind, Kind::Send | Kind::Access { .. })
        };
        let is_held_up = self.messages.iter().any(|message| {
            self.links[message.link].to == worker
                && message.carrier != Carrier::Tag
                && self.operations[message.send].result.is_none()
        });
        is_held_up || !self.connecting.is_empty() || !self.pending(has_to_pack).is_empty()
    }
}
