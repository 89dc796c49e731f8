//! Making and closing endpoints. A link is one that a worker holds, with all that has been done on it.

use std::time::Duration;

use ucp::Error;
use ucp::raw::{CloseMode, EndpointId};

use super::accesses::Window;
use super::operations::Kind;
use super::streams::Reader;
use super::world::{Life, World};
use crate::rig::Buffer;

pub struct Link {
    pub from: usize,
    pub to: usize,
    pub endpoint: EndpointId,
    pub group: usize,
    /// The link that the peer made to pair with this one.
    pub mate: Option<usize>,
    pub is_accepted: bool,
    pub is_open: bool,
    /// It was closed by force, or went with its worker.
    pub is_forced: bool,
    /// Its worker has been told that it failed.
    pub has_failed: bool,
    pub fences: usize,
    pub window: Window,
    pub reader: Reader,
    /// The latest active message of it that has arrived.
    pub last_active: Option<usize>,
}

impl World {
    pub fn add_link(
        &mut self,
        [from, to]: [usize; 2],
        endpoint: EndpointId,
        group: usize,
        is_accepted: bool,
    ) -> usize {
        let (link, window) = (self.links.len(), self.map_window([from, to], endpoint));
        self.note(format_args!("link {link} leads from worker {from} to {to}, in group {group}"));
        self.links.push(Link {
            from,
            to,
            endpoint,
            group,
            mate: None,
            is_accepted,
            is_open: true,
            is_forced: false,
            has_failed: false,
            fences: 0,
            window,
            reader: Reader::default(),
            last_active: None,
        });
        link
    }

    pub fn pair(&mut self, [one, other]: [usize; 2]) {
        (self.links[one].mate, self.links[other].mate) = (Some(other), Some(one));
    }

    /// One that is open, of a worker that runs. One that has failed comes up seldom.
    pub fn any_link(&mut self) -> Option<usize> {
        let takes_failed = self.random.usize(..8) == 0;
        let is_usable = |link: &Link| {
            link.is_open
                && self.workers[link.from].life == Life::Running
                && (takes_failed || !link.has_failed)
        };
        self.random.choice(Vec::from_iter((0..self.links.len()).filter(|&link| is_usable(&self.links[link]))))
    }

    /// Connects a worker to any. Mostly that one connects too: at once, so that their lanes cross, or a little later.
    pub fn connect(&mut self, from: usize) {
        let alive = [Life::Running, Life::Stopped].map(|life| self.workers_that_are(life)).concat();
        let to = self.random.choice(alive).expect("a worker");
        let mutual = to != from && self.workers[to].life == Life::Running && self.random.usize(..5) > 0;
        let group = self.causes.group_for_connect([from, to], mutual);
        let near = self.connect_one_way([from, to], group);
        if !mutual {
            return;
        }
        if self.random.bool() {
            self.progress();
        }
        if let (Some(near), Some(far)) = (near, self.connect_one_way([to, from], group)) {
            self.pair([near, far]);
        }
        if self.workers_that_are(Life::Stopped).is_empty() && self.random.bool() {
            self.run_for(Duration::ZERO, false);
            self.note_rest(false);
        }
    }

    fn connect_one_way(&mut self, [from, to]: [usize; 2], group: usize) -> Option<usize> {
        let address = self.workers[to].engine.address(false).unwrap();
        let endpoint = self.workers[from].engine.connect(&address);
        let may_be_killed = self.scenario.devices[0].1.kill > 0.0;
        let endpoint = endpoint.inspect_err(|error| assert!(may_be_killed, "{error}")).ok()?;
        let link = self.add_link([from, to], endpoint, group, false);
        // The others connect when they are first used. On a transport that probes, watching would fail it at a long stop.
        if self.random.bool() && !self.scenario.may_probe() {
            self.workers[from].engine.watch_peer(endpoint);
        }
        self.take_notices(from);
        Some(link)
    }

    pub fn link_failed(&mut self, worker: usize, endpoint: EndpointId, error: &Error) {
        let index = self.links.iter().position(|link| (link.from, link.endpoint) == (worker, endpoint));
        let index = index.expect("only an endpoint that the user holds is reported to have failed");
        self.note(format_args!("link {index} fails with {:?}", error.status()));
        let link = &mut self.links[index];
        assert!(!std::mem::replace(&mut link.has_failed, true), "link {index} failed twice");
        assert!(self.causes.may_lose(link), "link {index} had no cause to fail: {error}");
        assert_eq!(
            self.pending(|it| it.link == Some(index)),
            [],
            "pending on link {index}, which has failed"
        );
    }

    /// Notes that the network has been quiet while every worker ran, and for how long: past every timeout or not.
    pub fn note_rest(&mut self, past_timeouts: bool) {
        let has_lane = |link: &&Link| {
            self.workers[link.from]
                .engine
                .endpoint_info(link.endpoint)
                .is_some_and(|info| info.peer_address.is_some())
        };
        let used = Vec::from_iter(self.links.iter().filter(has_lane).map(|link| link.group));
        self.causes.came_to_rest(&used, past_timeouts);
    }

    pub fn close_in_any_mode(&mut self, link: usize) {
        let by_force = self.scenario.is_abrupt && self.random.bool();
        self.close(link, if by_force { CloseMode::Force } else { CloseMode::Flush });
    }

    pub fn close(&mut self, index: usize, mode: CloseMode) {
        self.note(format_args!("link {index} closes with {mode:?}"));
        let link = &mut self.links[index];
        (link.is_open, link.is_forced) = (false, mode == CloseMode::Force);
        // A pair made by address goes on receiving until neither worker holds it.
        if link.is_forced || link.is_accepted {
            self.causes.left(link.group, link.from, link.is_forced);
        }
        let (worker, endpoint, covers) = (link.from, link.endpoint, vec![(index, link.window.posted())]);
        let (on, kind) =
            if link.is_forced { (None, Kind::ForcedClose) } else { (Some(index), Kind::Flush { covers }) };
        self.post((worker, on), kind, Buffer::room(0), |engine, _, cookie| {
            engine.close(endpoint, mode, cookie)
        });
    }

    /// Sends, and goes the moment that the sends are complete, while they may still be on their way.
    pub fn send_and_leave(&mut self, link: usize) {
        const MOST_TURNS: usize = 400;

        let (Link { from, to, .. }, first) = (&self.links[link], self.operations.len());
        let (from, to) = (*from, *to);
        (0..self.random.usize(1..4)).for_each(|_| self.send(link));
        if self.random.bool() {
            self.flush(link);
        }
        let posted = first..self.operations.len();
        let peer_runs = self.workers[to].life == Life::Running && self.random.usize(..4) > 0;
        for _ in 0..MOST_TURNS {
            if self.operations[posted.clone()].iter().all(|operation| operation.result.is_some()) {
                break;
            }
            let is_peer_busy = peer_runs && (self.turn(to) | self.receive_everything(to));
            if !self.turn(from) && !is_peer_busy {
                self.network.advance_to_next(self.scenario.profile().transit);
            }
        }
        let exits = self.scenario.is_abrupt && self.random.usize(..3) == 0;
        if !exits || self.random.bool() {
            self.close_in_any_mode(link);
        }
        if exits {
            self.destroy(from);
        }
    }
}
