//! How two interfaces meet: the client's hello, and the welcome that answers it.
//!
//! The background thread does both sides. A hello without this interface's secret gets no answer, and the owner never
//! hears of it. While an owner that does not poll is running out of descriptors, the welcome is left to it, so that
//! clients wait rather than make ever more connections. They are told to wait, and do so for as long as it takes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::io::Errno;
use ucs::sys::background::Watch;
use ucs::sys::host::{self, Locality};
use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Options;
use super::address::{Address, Route, Secret};
use super::device::{Device, Listening};
use super::net::{Acceptor, Connector, Link, LivenessMonitor, Refusal, Tuning, Unanswered};
use crate::common::Mailbox;
use crate::iface::check_greeting;
use crate::seal::Seal;
use crate::{EpId, IfaceParams, MAX_GREETING};

const HELLO: Seal = Seal {
    name: "TCP hello",
    magic: *b"th",
    version: 2,
    max_body: (size_of::<Hello>() + MAX_GREETING) as u16,
};
/// Its body is the answering side's container, or nothing for "wait", or [`NO_DESCRIPTORS`].
const WELCOME: Seal =
    Seal { name: "TCP welcome", magic: *b"tw", version: 2, max_body: size_of::<U64>() as u16 };

const NO_DESCRIPTORS: &[u8] = &[0];

/// While a device has several ways to a peer, they take turns: this long at first, and twice as long in each round.
const FIRST_TURN: Duration = Duration::from_millis(100);

/// A kernel that accepts for a stopped peer looks like a stranger that never answers,
/// so a welcome is awaited for this many timeouts.
const WELCOME_TIMEOUTS: u32 = 10;

/// This many connections are welcomed ahead of the owner's poll, even if descriptors are running short.
const ALWAYS_WELCOME: usize = 16;

/// The greeting follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Hello {
    secret: Secret,
    probe_period: U16,
    container: U64,
}

/// This process's [`host::container`], as it is sent. Zero is unknown, and matches none.
#[derive(Clone, Copy)]
struct Container(U64);

impl Container {
    fn compare(self, link: &Link, peers: &[u8]) {
        // Relaxed: only an exit reads it, long after.
        link.shares_container.store(self.0 != 0 && self.0.as_bytes() == peers, Ordering::Relaxed);
    }

    fn welcome(self, link: &Link) -> bool {
        answer(link, self.0.as_bytes())
    }
}

pub(super) enum Mail {
    /// Carries nothing, and only wakes an owner that sleeps.
    Wake,
    Arrived {
        link: Arc<Link>,
        greeting: Vec<u8>,
        is_welcomed: bool,
    },
    Answered {
        id: EpId,
        outcome: Result<(), Unanswered>,
    },
}

/// A connection that is not up yet.
pub(super) struct Attempt {
    _watch: Option<Watch>,
    pub link: Arc<Link>,
    plan: Plan,
    pub owes_writable: bool,
}

#[derive(Clone)]
struct Plan {
    hello: Vec<u8>,
    probe_period: u16,
    /// Those that may still lead there, with how long each one's turn is. The first is being tried.
    routes: VecDeque<(Route, Duration)>,
    /// What the turns so far have taken.
    spent: Duration,
}

impl Attempt {
    /// Stops the background thread's part, and gives the socket.
    pub fn into_link(self) -> Arc<Link> {
        self.link
    }

    fn explain(&self, why: Unanswered) -> Error {
        let message = match why {
            Unanswered::Unconnected(Errno::CONNREFUSED) => {
                "nothing listens there: the peer has gone, or a firewall refuses".into()
            }
            Unanswered::Unconnected(Errno::TIMEDOUT) => {
                "no answer: its host is down, or a firewall drops the packets".into()
            }
            Unanswered::Unconnected(cause) => cause.to_string(),
            Unanswered::Dropped(Errno::TIMEDOUT) => "what listens there does not answer".into(),
            Unanswered::Dropped(Errno::MFILE) => Refusal::REASON.into(),
            Unanswered::Dropped(_) => "what listens there is not the peer: the address is stale".to_string(),
        };
        Error::new(Status::Unreachable, format!("cannot connect to {}: {message}", self.link.address))
    }
}

/// An interface's listeners, and its means of connecting to others.
pub(super) struct Handshaker {
    _acceptor: Acceptor,
    pub mailbox: Arc<Mailbox<Mail>>,
    pub address: Address,
    device: Device,
    monitor: Arc<LivenessMonitor>,
    tuning: Tuning,
    container: Container,
}

impl Handshaker {
    pub fn open(device: &Device, options: &Options, params: &IfaceParams) -> Result<Self> {
        let Listening { listeners, sockets, device } = device.listen(options)?;
        let (mailbox, monitor) = (Arc::new(Mailbox::new(true)?), LivenessMonitor::new(params.peer_timeout));
        let address = Address::new(host::secret(), Locality::here(), monitor.probe_period(), sockets);
        let container = Container(host::container().unwrap_or(0).into());
        let responder = Responder {
            secret: address.secret(),
            container,
            monitor: monitor.clone(),
            mailbox: mailbox.clone(),
        };
        let unpolled = mailbox.clone();
        let refusal = Refusal {
            answer: WELCOME.close(NO_DESCRIPTORS)?,
            is_early: Box::new(move || unpolled.len() > 0),
        };
        let acceptor = Acceptor::open(listeners, &HELLO, monitor.timeout(), refusal, move |link, hello| {
            _ = responder.admit(link, hello)
        })?;
        Ok(Self {
            _acceptor: acceptor,
            mailbox,
            address,
            device,
            monitor,
            tuning: options.tuning(),
            container,
        })
    }

    /// Welcomes a client that was told to wait, and says whether it is still there.
    pub fn welcome(&self, link: &Link) -> bool {
        self.container.welcome(link)
    }

    /// The ways to `peer`: at least one, the best first.
    pub fn routes(&self, peer: &Address) -> Result<Vec<Route>> {
        self.address.routes(&self.device, peer)
    }

    /// Starts to connect to `peer`. The outcome comes through the mailbox, under `id`.
    pub fn connect(&self, id: EpId, peer: &Address, greeting: &[u8]) -> Result<Attempt> {
        check_greeting(greeting)?;
        let hello = Hello {
            secret: peer.secret(),
            probe_period: self.monitor.probe_period().into(),
            container: self.container.0,
        };
        let hello = HELLO.close(&[hello.as_bytes(), greeting].concat())?;
        let routes = self.routes(peer)?.into_iter().map(|route| (route, FIRST_TURN)).collect();
        self.try_routes(id, Plan { hello, probe_period: peer.probe_period(), routes, spent: Duration::ZERO })
    }

    /// Tries the next route of a connection that went unanswered, or says why it has failed.
    pub fn try_next_route(&self, id: EpId, attempt: &Attempt, why: Unanswered) -> Result<Attempt> {
        let mut plan = attempt.plan.clone();
        let (route, turn) = plan.routes.pop_front().expect("the one that was tried");
        if matches!(why, Unanswered::Unconnected(Errno::TIMEDOUT)) && !plan.routes.is_empty() {
            plan.spent += turn;
            plan.routes.extend((plan.spent < self.monitor.timeout() / 2).then_some((route, 2 * turn)));
        }
        let next = self.try_routes(id, plan).map_err(|_| attempt.explain(why))?;
        Ok(Attempt { owes_writable: attempt.owes_writable, ..next })
    }

    fn try_routes(&self, id: EpId, mut plan: Plan) -> Result<Attempt> {
        let link = loop {
            let (route, _) = *plan.routes.front().ok_or(Status::Unreachable)?;
            match Link::toward(route.to, Some(SocketAddr::new(route.from, 0)), self.tuning) {
                Err(_) if plan.routes.len() > 1 => _ = plan.routes.pop_front(),
                link => break Arc::new(link?),
            }
        };
        self.monitor.watch(&link, Some(plan.probe_period))?;
        let connector = Connector {
            link: link.clone(),
            request: plan.hello.clone(),
            answer: &WELCOME,
            timeout: self.monitor.timeout(),
            patience: (plan.routes.len() > 1 || plan.spent >= self.monitor.timeout() / 2)
                .then(|| plan.routes[0].1),
            answer_timeouts: Some(WELCOME_TIMEOUTS),
        };
        let (mailbox, container, socket) = (self.mailbox.clone(), self.container, link.clone());
        let watch = connector.start(move |outcome| {
            let outcome = outcome.and_then(|welcome| {
                container.compare(&socket, &welcome);
                if welcome == NO_DESCRIPTORS { Err(Unanswered::Dropped(Errno::MFILE)) } else { Ok(()) }
            });
            mailbox.post(Mail::Answered { id, outcome });
        })?;
        Ok(Attempt { _watch: watch, link, plan, owes_writable: false })
    }
}

/// The accepting side, on the background thread.
struct Responder {
    secret: Secret,
    container: Container,
    monitor: Arc<LivenessMonitor>,
    mailbox: Arc<Mailbox<Mail>>,
}

impl Responder {
    fn admit(&self, link: Link, hello: &[u8]) -> Option<()> {
        let (hello, greeting) = Hello::ref_from_prefix(hello).ok()?;
        // One comparison of the whole, whose time says nothing of how much was right.
        if u128::from_ne_bytes(hello.secret) ^ u128::from_ne_bytes(self.secret) != 0 {
            ucs::debug!("{} does not know this interface's secret", link.address);
            return None;
        }
        self.container.compare(&link, hello.container.as_bytes());
        let link = Arc::new(link);
        let watched = self.monitor.watch(&link, Some(hello.probe_period.get()));
        watched
            .inspect_err(|error| ucs::warn!("the connection from {} is dropped: {error}", link.address))
            .ok()?;
        let is_welcomed = self.mailbox.len() < ALWAYS_WELCOME || !host::is_short_of_descriptors(&link);
        let is_there = if is_welcomed { self.container.welcome(&link) } else { answer(&link, &[]) };
        is_there.then(|| self.mailbox.post(Mail::Arrived { link, greeting: greeting.to_vec(), is_welcomed }))
    }
}

/// Answers a hello, and says whether the client is still there.
fn answer(link: &Link, body: &[u8]) -> bool {
    // A new socket always has room for it.
    WELCOME.close(body).is_ok_and(|welcome| link.write(&welcome) == Ok(welcome.len()))
}
