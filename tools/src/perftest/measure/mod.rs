//! Runs one measurement: sets up a lane for each thread, agrees with the peer, and gathers the threads' timings.
//!
//! The two sides swap their outcomes of opening, connecting, running and closing. So a failure on either
//! side ends both with its error message, and no lane is closed while the peer may still use it.

mod buffer;
mod driver;
mod lane;
mod lock;
mod meter;
mod protocol;
mod stock;
mod transport;

use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::thread;

use rustix::thread::{CpuSet, sched_setaffinity};
use ucp::Config;
use ucs::{Error, Result, Status};

use self::driver::{Driver, Role, Signals};
pub use self::lane::Route;
use self::lane::{Card, Lane};
use self::meter::Timing;
pub use self::meter::{Reading, Summary};
use self::protocol::ProtocolLane;
use self::transport::TransportLane;
use super::capacity::Share;
use super::catalog::Api;
use super::spec::Spec;
use crate::console::refuse;
use crate::control::Control;

/// This process's part in a measurement.
pub enum Side<'a> {
    Client(&'a mut Control),
    Server(&'a mut Control),
    Both,
}

pub struct Measured {
    pub summary: Summary,
    pub route: Route,
}

/// Takes a thread's number and its figures so far, about once a second.
pub type Observer<'a> = &'a mut dyn FnMut(usize, &Reading);

/// What the measurements of one process share.
pub struct Bench {
    config: Config,
    cpus: Vec<usize>,
    share: Share,
}

/// What a measuring thread tells the main one.
enum News {
    Interim(usize, Reading),
    Finished(Result<Option<Timing>>),
}

impl Bench {
    /// Confines the process to `cpus`, unless there are none.
    pub fn new(config: Config, cpus: Vec<usize>, share: Share) -> Result<Self> {
        if !cpus.is_empty() {
            let usable = |cpu: usize| cpu < CpuSet::MAX_CPU && pin(&[cpu]).is_ok();
            if let Some(cpu) = cpus.iter().find(|&&cpu| !usable(cpu)) {
                refuse!("-c names CPU {cpu}, which this process cannot run on");
            }
            pin(&cpus)?;
        }
        Ok(Self { config, cpus, share })
    }

    /// Runs this side of `spec`. A server measures nothing.
    pub fn run(&self, spec: &Spec, side: Side<'_>, observer: Observer<'_>) -> Result<Option<Measured>> {
        let (role, control) = match side {
            Side::Client(control) => (Role::Initiator, Some(control)),
            Side::Server(control) => (Role::Responder, Some(control)),
            Side::Both => (Role::Both, None),
        };
        let run = Run { spec, role, control, cpus: &self.cpus, observer };
        let config = spec.check().and_then(|()| self.share.admit(spec)).map(|()| &self.config);
        match spec.test.api {
            Api::Protocol => run.on(config.and_then(|config| ProtocolLane::open_all(config, spec))),
            Api::Transport => run.on(config.and_then(|config| TransportLane::open_all(config, spec, role))),
        }
    }
}

struct Run<'a> {
    spec: &'a Spec,
    role: Role,
    control: Option<&'a mut Control>,
    cpus: &'a [usize],
    observer: &'a mut dyn FnMut(usize, &Reading),
}

impl Run<'_> {
    fn on<L: Lane>(mut self, lanes: Result<Vec<L>>) -> Result<Option<Measured>> {
        let cards =
            lanes.as_ref().map_err(Error::clone).and_then(|lanes| lanes.iter().map(L::card).collect());
        let cards: Vec<Card> = self.agree(cards).map_err(cannot_run)?;
        let mut lanes = lanes?;
        if cards.len() != lanes.len() {
            refuse!("the peer has {} threads instead of {}", cards.len(), lanes.len());
        }
        self.agree(lanes.iter_mut().zip(&cards).try_for_each(|(lane, card)| lane.connect(card)))
            .map_err(cannot_run)?;
        let timings = self.drive(&mut lanes)?;
        let route = lanes[0].route();
        // The initiator closes first, while the responder is still there to acknowledge that.
        if self.role != Role::Responder {
            lanes.clear();
        }
        self.agree(Ok(()))?;
        Ok(Summary::of(timings, self.spec).map(|summary| Measured { summary, route }))
    }

    fn agree<T: serde::Serialize + serde::de::DeserializeOwned + Send>(
        &mut self,
        ours: Result<T>,
    ) -> Result<T> {
        match &mut self.control {
            Some(control) => control.agree(ours),
            None => ours,
        }
    }

    /// Runs each lane on a thread until both sides have finished.
    fn drive(&mut self, lanes: &mut [impl Lane]) -> Result<Vec<Timing>> {
        let (spec, role, cpus, signals) = (self.spec, self.role, self.cpus, &Signals::default());
        let (incoming, outgoing) =
            self.control.as_mut().map(|it| (&mut it.incoming, &mut it.outgoing)).unzip();
        thread::scope(|scope| {
            // The flags publish no data, so they need no ordering.
            let listener = scope.spawn(move || {
                let theirs = incoming.map_or(Ok(()), |incoming| incoming.outcome());
                signals.give_up.fetch_or(theirs.is_err(), Ordering::Relaxed);
                signals.peer_done.store(true, Ordering::Relaxed);
                theirs
            });
            let (sender, news) = mpsc::channel();
            for (thread, lane) in lanes.iter_mut().enumerate() {
                let (main, sender) = (&sender, sender.clone());
                let measure = move || {
                    let pinned = if cpus.is_empty() { Ok(()) } else { pin(&[cpus[thread % cpus.len()]]) };
                    let mut driver = Driver::new(lane, spec, role, signals);
                    let interim = |reading| _ = sender.send(News::Interim(thread, reading));
                    _ = sender.send(News::Finished(pinned.and_then(|()| driver.run(&interim))));
                    drop(sender);
                    driver.linger();
                };
                if let Err(cause) = thread::Builder::new().name("measure".into()).spawn_scoped(scope, measure)
                {
                    _ = main.send(News::Finished(Err(Error::os("cannot start a thread", cause))));
                }
            }
            drop(sender);

            let (mut timings, mut ours) = (Vec::new(), Ok(()));
            for news in news {
                match news {
                    News::Interim(thread, reading) => (self.observer)(thread, &reading),
                    News::Finished(Ok(timing)) => timings.extend(timing),
                    // Only the first failure is a cause. Any other follows from it.
                    News::Finished(Err(error)) if !signals.give_up.swap(true, Ordering::Relaxed) => {
                        ours = Err(error)
                    }
                    News::Finished(Err(_)) => {}
                }
            }
            let sent = outgoing.map_or(Ok(()), |outgoing| outgoing.outcome(&ours));
            let theirs = listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            ours.and(theirs).and(sent).map(|()| timings)
        })
    }
}

/// Gives the status `Unsupported` to a failure to set a test up, after which both sides can go on to another.
fn cannot_run(error: Error) -> Error {
    if error.status() == Status::ConnectionReset {
        error
    } else {
        Error::new(Status::Unsupported, error.to_string())
    }
}

/// Confines this thread, and those that it starts later, to `cpus`.
fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).map_err(|cause| Error::os("cannot choose CPUs", cause))
}
