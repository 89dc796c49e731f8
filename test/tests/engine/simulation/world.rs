//! The workers of one seed, and how they are driven.
//!
//! Every notice is acted on before the call that caused it returns, so each check sees memory as the user would.

use std::collections::HashMap;
use std::fmt::{Arguments, Write as _};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ucp::raw::{ConnectionRequest, Engine, MessageId, Notice};
use ucp::{Batch, Context, Transport};
use uct::Md;
use uct::sim::{Domain, Network};

use super::causes::Causes;
use super::links::Link;
use super::messages::Message;
use super::operations::Operation;
use super::pages::Pool;
use super::scenario::Scenario;
use crate::rig::config;

/// How many workers are alive at a time.
const WORKERS: usize = 3;
/// No wire is this slow, so a network on which nothing happens for so long is waiting for a timer, if anything.
const LULL: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// No seed needs anywhere near so many rounds to come to rest.
const MOST_ROUNDS: usize = 300_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    /// Only its stand-in runs.
    Away,
    Stopped,
    Gone,
}

pub struct Worker {
    pub engine: Engine,
    pub domains: Vec<Arc<Domain>>,
    pub life: Life,
    pub listener: Option<SocketAddr>,
    pub request: Option<ConnectionRequest>,
    /// The active messages whose data it has yet to ask for.
    pub rendezvous: Vec<(usize, MessageId)>,
}

pub struct World {
    /// First, so that engines let go of buffers before those are freed.
    pub workers: Vec<Worker>,
    pub random: Rng,
    pub scenario: Scenario,
    pub network: Network,
    pub links: Vec<Link>,
    pub causes: Causes,
    pub operations: Vec<Operation>,
    pub messages: Vec<Message>,
    pub pools: Vec<Pool>,
    /// Those of the operations that are pending.
    pub batches: HashMap<usize, Batch>,
    /// The messages that have shown at their receivers since the notices were last taken.
    pub just_shown: Vec<usize>,
    /// The client's and the server's link of each connection to a listener that is still there.
    pub connecting: Vec<[usize; 2]>,
    pub history: Option<String>,
}

impl World {
    pub fn new(seed: u64, keeps_history: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut random, seed % 5 == 3);
        let mut world = Self {
            workers: Vec::new(),
            network: Network::new(random.u64(..)),
            random,
            links: Vec::new(),
            causes: Causes::new(scenario.heals, scenario.breaks_unseen()),
            operations: Vec::new(),
            messages: Vec::new(),
            pools: Vec::new(),
            batches: HashMap::new(),
            just_shown: Vec::new(),
            connecting: Vec::new(),
            history: keeps_history.then(|| format!("{scenario:?}\n")),
            scenario,
        };
        (0..WORKERS).for_each(|_| world.add_worker());
        world
    }

    pub fn note(&mut self, event: Arguments<'_>) {
        if let Some(history) = &mut self.history {
            writeln!(history, "{:>14.3?} {event}", self.network.now()).unwrap();
        }
    }

    pub fn add_worker(&mut self) {
        let (worker, settings) = (self.workers.len(), self.scenario.settings(&mut self.random));
        self.note(format_args!("worker {worker} starts with {settings:?}"));
        let plug = |(profile, faults): &(_, _)| {
            let domain = self.network.domain(Clone::clone(profile));
            domain.set_faults(*faults);
            domain
        };
        let domains = Vec::from_iter(self.scenario.devices.iter().map(plug));
        let context = Context::builder()
            .config(config(Transport::Loopback, &settings))
            .domains(domains.iter().map(|domain| domain.clone() as Arc<dyn Md>).collect());
        let engine = Engine::new(&context.build().unwrap()).unwrap();
        let (life, rendezvous) = (Life::Running, Vec::new());
        self.workers.push(Worker { engine, domains, life, listener: None, request: None, rendezvous });
    }

    pub fn workers_that_are(&self, life: Life) -> Vec<usize> {
        (0..self.workers.len()).filter(|&worker| self.workers[worker].life == life).collect()
    }

    /// One that runs, as one always does.
    pub fn any_worker(&mut self) -> usize {
        let running = self.workers_that_are(Life::Running);
        self.random.choice(running).expect("a worker that runs")
    }

    /// Has a worker make progress once, and says whether anything happened.
    pub fn turn(&mut self, worker: usize) -> bool {
        let events = self.workers[worker].engine.progress();
        self.take_notices(worker) || events > 0
    }

    /// Acts on what a worker has to tell, and says whether there was anything.
    pub fn take_notices(&mut self, worker: usize) -> bool {
        let had_notices = self.workers[worker].engine.has_notices();
        while let Some(notice) = self.workers[worker].engine.next_notice() {
            match notice {
                Notice::Completed(completion) => self.complete(completion),
                Notice::ActiveMessage(message) => self.active_message_arrived(worker, &message),
                Notice::EndpointFailed { endpoint, error } => self.link_failed(worker, endpoint, &error),
                Notice::ConnectionRequest(request) => self.workers[worker].request = Some(*request),
                _ => {}
            }
        }
        while let Some(message) = self.just_shown.pop() {
            self.check_order_across_fences(message);
        }
        self.deliver_disconnects();
        had_notices
    }

    /// Lets workers take turns for a short while, in no order, so that one may get far ahead of another.
    pub fn progress(&mut self) {
        let (favourite, skips_waits) = (self.any_worker(), self.random.bool());
        for _ in 0..self.random.usize(1..40) {
            let worker = if self.random.bool() { favourite } else { self.any_worker() };
            let has_stood_in = self.random.bool() && self.stand_in();
            if !self.turn(worker) && !has_stood_in && skips_waits {
                self.network.advance_to_next(self.scenario.profile().transit);
            }
        }
    }

    /// Runs until `time` has passed and the network is quiet. Workers that are `receiving` take all that comes.
    pub fn run_for(&mut self, time: Duration, receiving: bool) {
        let (end, running, mut pause) =
            (self.network.now() + time, self.workers_that_are(Life::Running), LULL);
        for _ in 0..MOST_ROUNDS {
            let mut busy = self.stand_in();
            for &worker in &running {
                busy |= self.turn(worker) | (receiving && self.receive_everything(worker));
            }
            if busy {
                pause = LULL;
            } else if self.network.now() >= end && pause > LULL {
                return;
            } else if self.network.advance_to_next(pause) {
                pause = LULL;
            } else {
                pause = LONGEST_PAUSE.min(4 * pause);
            }
        }
        panic!("the workers never come to rest");
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Some(history) = self.history.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("{history}");
            for (index, worker) in self.workers.iter().enumerate().filter(|(_, it)| it.life != Life::Gone) {
                eprintln!("worker {index} is {:x}:\n{}", worker.engine.id(), worker.engine.dump());
            }
        }
    }
}
