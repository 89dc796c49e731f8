//! Meeting a peer by socket address.
//!
//! A connection carries one blob each way, a request and its reply; data then flows on other transports. The
//! background thread moves the blobs, and only a sound request ever reaches the owner. A connection lasts until
//! either side disconnects, so each side also learns when the other has gone.

mod conn;
mod wire;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use ucs::slots::{SlotId, Slots};
use ucs::{Error, Result, Status};

use self::conn::{Conn, Mail, Stage};
use crate::common::Mailbox;
use crate::tcp::net::{Acceptor, Link, LivenessMonitor, Refusal, Tuning};
use crate::{Arm, Lull};

/// The longest request or reply.
pub const MAX_BLOB: usize = 16 << 10;

/// Requests are rejected while this many events wait for the owner to poll.
const MAX_UNPOLLED: usize = 4096;

/// The address that a connection to `to` would have at this end, if there is a route. Nothing is sent.
pub fn source_for(to: SocketAddr) -> Option<SocketAddr> {
    let any = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
    socket.connect(to).and_then(|()| socket.local_addr()).ok()
}

/// Names a listener of one [`Cm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(SlotId);

/// Names a connection of one [`Cm`], made or received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnId(SlotId);

/// One thing that happened.
#[derive(Debug)]
pub enum CmEvent {
    /// A client asks to connect, and waits for [`Cm::accept`] or [`Cm::reject`].
    Request {
        /// Where it arrived.
        listener: ListenerId,
        /// The new connection.
        conn: ConnId,
        /// What the client gave to [`Cm::connect`].
        request: Vec<u8>,
    },
    /// The server accepted our request.
    Accepted {
        /// The connection.
        conn: ConnId,
        /// What the server gave to [`Cm::accept`].
        reply: Vec<u8>,
    },
    /// The connection is over, and its id is stale.
    Ended {
        /// The connection.
        conn: ConnId,
        /// `Rejected` if the server said no, `NotConnected` if nobody listens, `ConnectionReset` if the other
        /// side disconnected or died, `Unreachable` if no route leads there, and `PeerTimeout` if the link broke.
        error: Error,
    },
}

/// A connection request that waits for an answer, apart from any [`Cm`]. Dropping it rejects the client.
pub struct ConnRequest(Option<Arc<Link>>);

impl Drop for ConnRequest {
    fn drop(&mut self) {
        if let Some(link) = &self.0 {
            wire::reject(link);
        }
    }
}

impl std::fmt::Debug for ConnRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ConnRequest").field(&self.0.as_ref().map(|link| link.address)).finish()
    }
}

struct Listener {
    address: SocketAddr,
    acceptor: Acceptor,
}

/// The listeners and connections of one worker. Dropping it ends every connection.
#[doc(alias = "uct_cm_h")]
pub struct Cm {
    mailbox: Arc<Mailbox<Mail>>,
    monitor: Arc<LivenessMonitor>,
    listeners: Slots<Listener>,
    conns: Slots<Conn>,
}

impl Cm {
    /// A manager whose connections end once the other host has been silent for `peer_timeout`.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn new(peer_timeout: Duration) -> Result<Self> {
        let (mailbox, monitor) = (Arc::new(Mailbox::new(true)?), LivenessMonitor::new(peer_timeout));
        Ok(Self { mailbox, monitor, listeners: Slots::default(), conns: Slots::default() })
    }

    /// Listens at `address`. Port 0 asks for any free port.
    ///
    /// # Errors
    /// `Busy` if the port is taken, and `InvalidAddress` if the address is not this host's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<ListenerId> {
        let socket = Link::listen(address, Tuning::default())?;
        let (address, mailbox) = (socket.address, self.mailbox.clone());
        let listener = ListenerId(self.listeners.next_id());
        let unpolled = mailbox.clone();
        let refusal =
            Refusal { answer: wire::lack_of_descriptors()?, is_early: Box::new(move || unpolled.len() > 0) };
        let acceptor = Acceptor::open(
            vec![socket],
            &wire::REQUEST,
            self.monitor.timeout(),
            refusal,
            move |link, request| {
                if mailbox.len() < MAX_UNPOLLED {
                    mailbox.post(Mail::Request { listener, link, request: request.to_vec() });
                } else {
                    wire::reject(&link);
                }
            },
        )?;
        Ok(ListenerId(self.listeners.insert(Listener { address, acceptor })))
    }

    /// Where a listener is, with the port that it got.
    pub fn local_addr(&self, listener: ListenerId) -> Option<SocketAddr> {
        self.listeners.get(listener.0).map(|listener| listener.address)
    }

    /// Stops listening, and rejects the requests that have not been polled. Connections that have been go on.
    pub fn unlisten(&mut self, listener: ListenerId) {
        let Some(Listener { acceptor, .. }) = self.listeners.remove(listener.0) else { return };
        acceptor.close();
        self.mailbox.retain(|mail| match mail {
            Mail::Request { listener: at, link, .. } if *at == listener => {
                wire::reject(link);
                false
            }
            _ => true,
        });
    }

    /// Sends `request` to the listener at `to`, with no need to poll. `Accepted` or `Ended` follows.
    ///
    /// # Errors
    /// `ExceedsLimit` for a request over [`MAX_BLOB`], or if no socket can be made at `from`.
    pub fn connect(&mut self, to: SocketAddr, from: Option<SocketAddr>, request: &[u8]) -> Result<ConnId> {
        let request = wire::REQUEST.close(request)?;
        self.reserve()?;
        let link = Arc::new(Link::toward(to, from, Tuning::default())?);
        self.monitor.watch(&link, None)?;
        let id = ConnId(self.conns.next_id());
        let conn = Conn::connect(id, link, request, self.monitor.timeout(), &self.mailbox)?;
        Ok(ConnId(self.conns.insert(conn)))
    }

    /// A connection's local and remote addresses.
    pub fn addresses(&self, conn: ConnId) -> Option<(SocketAddr, SocketAddr)> {
        let link = &self.conns.get(conn.0)?.link;
        Some((link.local_address()?, link.address))
    }

    /// Answers a request with `reply`. If the client has gone meanwhile, `Ended` follows.
    ///
    /// # Errors
    /// `NotConnected` if the connection has ended, `InvalidParam` if it awaits no answer from us, and
    /// `ExceedsLimit` for a reply over [`MAX_BLOB`].
    pub fn accept(&mut self, conn: ConnId, reply: &[u8]) -> Result<()> {
        match self.conns.get_mut(conn.0) {
            Some(conn) if conn.stage == Stage::Requested => conn.answer(wire::acceptance(reply)?),
            Some(_) => Err(Error::new(Status::InvalidParam, "the connection has no request to accept")),
            None => Err(Error::new(Status::NotConnected, "the connection has ended")),
        }
    }

    /// Refuses a request, and frees the connection. On any other connection it disconnects.
    pub fn reject(&mut self, conn: ConnId) {
        if let Some(conn) = self.conns.remove(conn.0).filter(|conn| conn.stage == Stage::Requested) {
            wire::reject(&conn.link);
        }
    }

    /// Frees a connection that awaits our answer, and returns its request for any manager to [`adopt`](Self::adopt).
    pub fn detach(&mut self, conn: ConnId) -> Option<ConnRequest> {
        self.conns.get(conn.0).filter(|conn| conn.stage == Stage::Requested)?;
        self.conns.remove(conn.0).map(|conn| ConnRequest(Some(conn.link.clone())))
    }

    /// Makes a request a connection of this manager's that awaits its answer.
    ///
    /// # Errors
    /// If its socket cannot be watched.
    pub fn adopt(&mut self, mut request: ConnRequest) -> Result<ConnId> {
        self.reserve()?;
        let link = request.0.take().expect("a request has its link until it is adopted");
        self.monitor.watch(&link, None)?;
        let conn = Conn::receive(ConnId(self.conns.next_id()), link, &self.mailbox)?;
        Ok(ConnId(self.conns.insert(conn)))
    }

    /// Frees a connection, which has no more events. A reply that was accepted still gets out.
    pub fn disconnect(&mut self, conn: ConnId) {
        self.conns.remove(conn.0);
    }

    /// Whether one load shows that a [`poll`](Self::poll) would give nothing.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.mailbox.is_raised()
    }

    /// As [`Iface::lull`](crate::Iface::lull).
    pub fn lull(&self, lull: &mut Lull) -> bool {
        self.is_idle() && lull.watch_flag(self.mailbox.flag())
    }

    /// The next event. With none, it costs one load.
    #[inline]
    pub fn poll(&mut self) -> Option<CmEvent> {
        if self.mailbox.is_raised() { self.next_event() } else { None }
    }

    /// Prepares to sleep on [`fd`](Self::fd).
    pub fn arm(&mut self) -> Arm {
        if self.mailbox.len() == 0 { Arm::Armed } else { Arm::Busy }
    }

    /// The descriptor to sleep on. It is readable while there is something to poll.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.mailbox.fd().expect("the mailbox was made with one")
    }

    fn reserve(&mut self) -> Result<()> {
        let has_room = self.conns.try_reserve(1);
        has_room.then_some(()).ok_or_else(|| Error::new(Status::NoMemory, "no memory for another connection"))
    }

    #[cold]
    fn next_event(&mut self) -> Option<CmEvent> {
        loop {
            let mail = self.mailbox.take();
            self.mailbox.lower();
            let event = match mail? {
                Mail::Request { listener, link, request } => self.receive(listener, link, request),
                Mail::Outcome { conn, outcome } => self.conclude(conn, outcome),
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn receive(&mut self, listener: ListenerId, link: Link, request: Vec<u8>) -> Option<CmEvent> {
        let (conn, link) = (ConnId(self.conns.next_id()), Arc::new(link));
        let watched = self.reserve().and_then(|()| self.monitor.watch(&link, None));
        let received = watched.and_then(|()| Conn::receive(conn, link, &self.mailbox));
        self.conns.insert(received.inspect_err(|error| ucs::warn!("a request is dropped: {error}")).ok()?);
        Some(CmEvent::Request { listener, conn, request })
    }

    fn conclude(&mut self, conn: ConnId, outcome: Result<Vec<u8>>) -> Option<CmEvent> {
        let state = self.conns.get_mut(conn.0)?;
        Some(match outcome.and_then(|reply| state.hold(conn, &self.mailbox).map(|()| reply)) {
            Ok(reply) => CmEvent::Accepted { conn, reply },
            Err(error) => {
                self.conns.remove(conn.0);
                CmEvent::Ended { conn, error }
            }
        })
    }
}
