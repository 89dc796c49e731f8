//! The checks that hold once the workers have come to rest: nothing hangs, is lost or is left over.

use std::collections::HashMap;

use ucp::Status;
use ucp::raw::CloseMode;

use super::messages::{Carrier, Message};
use super::operations::Kind;
use super::scenario::PEER_TIMEOUT;
use super::world::{Life, World};

impl World {
    /// Has every worker run and receive all that comes until every timeout has passed, and checks the outcome.
    pub fn audit(&mut self) {
        self.note(format_args!("audit"));
        self.resume();
        // A receive that waits for all keeps its bytes from being checked.
        for receive in self.pending(|it| matches!(it.kind, Kind::StreamReceive)) {
            self.cancel_operation(receive);
        }
        self.run_for(2 * PEER_TIMEOUT, true);
        self.note_rest(true);
        if let Some(&index) =
            self.pending(|it| !matches!(it.kind, Kind::TagReceive { message: None })).first()
        {
            panic!("operation {index}, {:?}, never completes", self.operations[index]);
        }
        self.check_that_completed_sends_arrived();
        self.check_the_order_of_tagged_messages();
        self.check_that_ends_were_heard_of();
        for link in self.links.iter_mut().filter(|link| !self.causes.may_fail(link)) {
            link.window.check_over(link.window.posted(), format_args!("the audit"));
        }
        assert_eq!(self.network.violations(), Vec::<String>::new());
    }

    fn check_that_completed_sends_arrived(&self) {
        for (number, &Message { link, carrier, send, is_received, .. }) in self.messages.iter().enumerate() {
            let (link, send) = (&self.links[link], &self.operations[send]);
            let is_unread =
                carrier == Carrier::Stream && link.mate.is_some_and(|mate| !self.links[mate].is_open);
            let may_have_waited = matches!(carrier, Carrier::Notification { .. }) && link.is_forced;
            match send.result {
                Some(Ok(())) => assert!(
                    is_received || is_unread || may_have_waited || self.causes.may_lose(link),
                    "message {number} was lost, though its send completed: {send:?}"
                ),
                Some(Err(Status::Canceled)) => assert!(
                    !is_received || self.causes.may_fail(link),
                    "message {number} arrived, though its send was cancelled: {send:?}"
                ),
                _ => {}
            }
        }
    }

    /// A receive that matches one of a link's messages matches all of them, so later receives get later messages.
    fn check_the_order_of_tagged_messages(&self) {
        let mut latest = HashMap::new();
        for operation in &self.operations {
            if let Kind::TagReceive { message: Some(number) } = operation.kind
                && self.messages[number].carrier == Carrier::Tag
            {
                let last = latest.insert(self.messages[number].link, number);
                assert!(last < Some(number), "message {number} was matched after {last:?}");
            }
        }
    }

    /// A forced close ends a pair, and so does any close of one that met through a listener.
    fn check_that_ends_were_heard_of(&self) {
        for (index, link) in
            self.links.iter().enumerate().filter(|(_, link)| link.is_open && !link.has_failed)
        {
            let mate = self.causes.mate(link).map(|mate| &self.links[mate]);
            let has_ended = mate
                .is_some_and(|mate| mate.is_forced || mate.has_failed || (mate.is_accepted && !mate.is_open));
            assert!(!has_ended, "link {index} never hears that its other end has gone");
        }
    }

    /// Closes every link, and checks that nothing is left.
    pub fn wind_down(&mut self) {
        // Either way is worth trying: a close with work under way, and work that no close can excuse.
        if self.random.usize(..4) > 0 {
            self.audit();
        }
        self.resume();
        for link in 0..self.links.len() {
            if self.links[link].is_open {
                self.close(link, CloseMode::Flush);
            }
        }
        self.audit();
        while self.revoke() {}
        self.pending(|_| true).into_iter().for_each(|receive| self.cancel_operation(receive));
        self.audit();
        assert_eq!(self.pending(|_| true), [], "receives that cannot be cancelled");
        for (index, operation) in self.operations.iter().enumerate() {
            let is_untouched = operation.is_untouched_since_its_completion();
            assert!(is_untouched, "operation {index}, {operation:?}, was written after its completion");
        }

        for (index, pool) in self.pools.drain(..).enumerate() {
            assert!(
                pool.is_untouched_since_its_reuse(),
                "pool {index} was written after its owner took it back"
            );
        }

        self.links.clear();
        // A worker keeps its endpoints to its own devices, each of which has two ends of a connection.
        let own = if self.scenario.device_atomics { self.scenario.devices.len() } else { 0 };
        let mut endpoints = 0;
        for (index, worker) in self.workers.iter().enumerate() {
            let load = worker.engine.load();
            let is_empty = load.operations == 0 && load.messages == 0 && load.endpoints <= own;
            assert!(is_empty || worker.life == Life::Gone, "worker {index} is left with {load:?}");
            // A context keeps the byte that flushes read.
            assert!(
                worker.domains.iter().all(|it| it.registered_bytes() <= 1),
                "worker {index} leaks a registration"
            );
            endpoints += if worker.life == Life::Gone { 0 } else { load.endpoints };
        }
        assert_eq!(self.network.connection_ends(), 2 * endpoints, "ends of connections that are left");
    }
}
