//! A worker's engine: its life, and being driven. The posts are in `entry`.

mod bound;
mod cancel;
pub(crate) mod counters;
mod driver;
mod dump;
pub(crate) mod endpoint;
mod entry;
pub(crate) mod express;
pub(crate) mod inbound;
pub(crate) mod ledger;
pub(crate) mod notice;
pub(crate) mod op;
pub(crate) mod port;
mod queues;
pub(crate) mod recent;
pub(crate) mod report;
pub(crate) mod sleep;
pub(crate) mod timers;
pub(crate) mod totals;
pub(crate) mod work;

use std::os::fd::BorrowedFd;

use driver::Driver;
pub use endpoint::EndpointId;
pub use entry::endpoints::{CloseMode, EndpointOptions};
use ledger::Ledger;
use notice::{Completion, Notice, Posted};
pub use op::OpId;
use report::Load;
use sleep::{Sleep, Waker};
use ucs::{Error, Result};
use uct::{Arm, Iface, Resource};

use crate::tag::Matcher;
use crate::wire::greeting::Identity;
use crate::wireup::pairing::Pairing;
use crate::{Context, Features};

/// The state of one worker. See the [module](crate::raw) for how it is driven.
///
/// A post that returns an error did nothing. It fails with `NotConnected` on an endpoint that is gone, and with the
/// failure's status on one that has failed.
pub struct Engine {
    driver: Driver,
    sleep: Option<Sleep>,
    is_shut_down: bool,
}

/// Its life, and being driven.
impl Engine {
    /// Opens an interface on each of the context's resources.
    ///
    /// # Errors
    /// If none can be opened.
    #[doc(alias = "ucp_worker_create")]
    pub fn new(context: &Context) -> Result<Self> {
        let (ports, missing) = port::open_all(context)?;
        let sleep = context.features().contains(Features::WAKEUP).then(|| Sleep::new(&ports)).transpose()?;
        let me = Identity {
            worker: port::fingerprint(&ports),
            context: context.0.id,
            budget: context.config().unexpected_budget.0 as u64,
            host: ucs::sys::host::name().into(),
        };
        let budget = context.config().unexpected_budget.0;
        let largest = ports.iter().map(|port| port.traits.plan.rendezvous_from.min(budget)).max();
        let driver = Driver {
            ports,
            ledger: Ledger::new(context.clone()),
            matcher: Matcher::new(largest.unwrap_or(0)),
            inbox: Default::default(),
            pairing: Pairing::new(me, missing),
            calls: Default::default(),
            totals: Default::default(),
            held_back: false,
            has_chores: false,
            keen_looks: 0,
            awaited: 0,
        };
        Ok(Self { driver, sleep, is_shut_down: false })
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.driver.ledger.context
    }

    /// A random number that tells it from all other workers.
    pub fn id(&self) -> u64 {
        self.driver.pairing.me.worker
    }

    /// What a peer needs to connect, and so a secret. With `network_only` it leaves out `self` and `shm`.
    ///
    /// # Errors
    /// `ExceedsLimit` with so many devices that it would be over 4,096 bytes.
    pub fn address(&self, network_only: bool) -> Result<Vec<u8>> {
        self.driver.pairing.address(&self.driver.ports, network_only).to_bytes()
    }

    /// The oldest thing that has happened. Any call that takes `&mut self` can add some.
    #[inline(always)]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.driver.ledger.notices.pop_front()
    }

    /// Takes the completion of `op` out of turn, if it waits among the notices.
    pub fn take_completion(&mut self, op: OpId) -> Option<Completion> {
        self.driver.ledger.take_completion(op)
    }

    /// Whether [`next_notice`](Self::next_notice) has one.
    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        !self.driver.ledger.notices.is_empty()
    }

    /// Prepares to sleep on [`fd`](Self::fd). After `Busy`, make progress and try again.
    ///
    /// # Errors
    /// `Unsupported` without [`Features::WAKEUP`], as for the next two.
    pub fn arm(&mut self) -> Result<Arm> {
        let Driver { ports, calls, ledger, .. } = &mut self.driver;
        let sleep = self.sleep.as_mut().ok_or_else(Sleep::missing)?;
        if ledger.notices.is_empty() {
            sleep.arm(ports, calls, ledger.timers.deadline())
        } else {
            Ok(Arm::Busy)
        }
    }

    /// The descriptor that becomes readable once the engine is armed and has something to do. It never changes.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.sleep.as_ref().map(Sleep::fd).ok_or_else(Sleep::missing)
    }

    /// What other threads wake it with.
    pub fn waker(&self) -> Result<Waker> {
        self.sleep.as_ref().map(Sleep::waker).ok_or_else(Sleep::missing)
    }

    /// Asks for `op` to complete with `Canceled`. That works at once for a receive that has no message yet and for a
    /// send of which nothing has left; and for a tagged send that waits for its receive, once the peer has made
    /// progress, if it is still unmatched then. Any other operation goes on.
    pub fn cancel(&mut self, op: OpId) {
        cancel::cancel(&mut self.driver.ledger, &mut self.driver.matcher, op);
        self.driver.settle();
    }

    /// Fails the endpoint that `op` is waiting on, if there is one, with `error`. The operation then completes
    /// whatever the peer does, unless that is stopped in the middle of writing to its memory.
    pub fn abort(&mut self, op: OpId, error: Error) {
        if let Some(endpoint) = self.driver.ledger.ops.get(op.0).map(|op| op.endpoint) {
            self.driver.closer().abort(endpoint, error);
            self.driver.settle();
        }
    }

    /// Closes every transport, and completes every operation with `Canceled`; the notices remain to be taken.
    /// Sends that were complete still arrive. Dropping the engine does the same.
    pub fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.driver.shut_down();
        }
    }

    /// What it is waiting for, as text from which to tell why a job hangs.
    pub fn dump(&self) -> String {
        dump::dump(&self.driver.ledger, &self.driver.matcher, &self.driver.ports)
    }

    /// Each open interface's transport and device, and its named totals.
    pub fn transport_counters(&self) -> Vec<(Resource, Vec<(&'static str, u64)>)> {
        self.driver.ports.iter().map(|port| (port.traits.resource.clone(), port.iface.counters())).collect()
    }

    /// How much it holds.
    pub fn load(&self) -> Load {
        let Driver { ledger, matcher, .. } = &self.driver;
        Load {
            operations: ledger.ops.len(),
            endpoints: ledger.endpoints.len(),
            messages: matcher.unexpected.iter().count(),
        }
    }

    /// Does what a post has queued, and says whether that has ended its operation.
    #[inline(always)]
    fn finish(&mut self, posted: Posted) -> Posted {
        self.driver.settle();
        match posted {
            Posted::Pending(op) => self.driver.ledger.outcome(op),
            done => done,
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
