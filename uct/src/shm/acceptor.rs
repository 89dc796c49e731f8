//! The listening socket, and the connections on it that have not yet shown the secret.
//!
//! A connector may have sent messages and exited long ago, so a valid hello is never lost: while this
//! process is short of descriptors or memory, it stays in its socket and is tried again.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::Shutdown;
use ucs::sys::memfd::Memfd;
use ucs::sys::pidfd::Credentials;
use ucs::sys::poller::Interest;
use ucs::{Error, Result, Status};

use super::address::{Address, Hello, PeerFlags};
use super::segment::Segment;
use super::shared::{Peer, ProcessRef, Shared, Source};
use super::socket::{Note, Socket};

/// The most connections that may be waiting for their hello at once. One more drops the oldest.
const MAX_PENDING: usize = 64;
/// The most connections that one call accepts.
const BATCH: usize = 256;
/// How long to wait when descriptors or memory have run out.
const PAUSE: Duration = Duration::from_millis(20);

/// A connection that has shown the secret. Its socket is not in the poller.
pub(super) struct Accepted {
    pub(super) peer: Peer,
    pub(super) segment: Segment,
    pub(super) flags: PeerFlags,
    pub(super) greeting: Box<[u8]>,
}

/// Makes room for so many new connections, or fails for want of memory.
type Room<'a> = &'a mut dyn FnMut(&mut Shared, usize) -> Result<()>;

struct Pending {
    socket: Socket,
    /// `None` if that is further off than the clock can count.
    expiry: Option<Instant>,
}

enum Verdict {
    Silent,
    Stray,
    Valid(ProcessRef, Segment, PeerFlags, Box<[u8]>),
}

pub(super) struct Acceptor {
    pub(super) address: Address,
    listener: Socket,
    timeout: Duration,
    /// The oldest first.
    pending: VecDeque<Pending>,
    /// Until then the listener is not in the poller, where it would stay readable.
    paused_until: Option<Instant>,
    warned: bool,
}

impl Acceptor {
    /// Listens, and gives each connection `timeout` to send its hello.
    pub(super) fn new(shared: &Shared, flags: PeerFlags, timeout: Duration) -> Result<Self> {
        let address = Address::new(flags);
        let listener = Socket::listen(&address.socket_name());
        let listener = listener.map_err(|cause| Error::os("cannot listen on a Unix socket", cause))?;
        shared.poller.add(&listener, Source::Listener.key(), Interest::READ)?;
        Ok(Self { address, listener, timeout, pending: VecDeque::new(), paused_until: None, warned: false })
    }

    /// When to call [`serve`](Self::serve) even if the poller stays quiet.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_until.or_else(|| self.pending.front()?.expiry)
    }

    /// Refuses new connections. Those that were made before can still be served.
    pub(super) fn shut(&self) {
        self.listener.shut(Shutdown::Both);
    }

    /// Adds a batch of connections to `accepted`, and answers whether more may be ready.
    pub(super) fn serve(
        &mut self,
        room: Room<'_>,
        shared: &mut Shared,
        accepted: &mut Vec<Accepted>,
    ) -> bool {
        self.try_serve(room, shared, accepted).unwrap_or_else(|error| {
            if !mem::replace(&mut self.warned, true) {
                ucs::warn!("shm connections are kept waiting: {error}");
            }
            shared.poller.remove(&self.listener);
            self.pending.iter().for_each(|pending| shared.poller.remove(&pending.socket));
            self.paused_until = Some(Instant::now() + PAUSE);
            false
        })
    }

    fn try_serve(
        &mut self,
        room: Room<'_>,
        shared: &mut Shared,
        accepted: &mut Vec<Accepted>,
    ) -> Result<bool> {
        let now = Instant::now();
        if self.paused_until.take().is_some() {
            for socket in self.pending.iter().map(|pending| &pending.socket).chain([&self.listener]) {
                shared.poller.add(socket, Source::Listener.key(), Interest::READ)?;
            }
        }
        for place in (0..self.pending.len()).rev() {
            let expired = self.pending[place].expiry.is_some_and(|expiry| expiry <= now);
            self.examine(place, expired, room, shared, accepted)?;
        }
        for _ in 0..BATCH {
            let socket = match self.listener.accept() {
                Ok(socket) => socket,
                // A listener that has been shut may answer `INVAL` once it is empty.
                Err(Errno::AGAIN | Errno::INVAL) => return Ok(false),
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(cause) => return Err(Error::os("cannot accept", cause)),
            };
            let place = self.pending.len();
            self.pending.push_back(Pending { socket, expiry: now.checked_add(self.timeout) });
            self.examine(place, false, room, shared, accepted)?;
            if let Some(silent) = self.pending.get(place) {
                shared.poller.add(&silent.socket, Source::Listener.key(), Interest::READ)?;
            }
            if self.pending.len() > MAX_PENDING {
                self.examine(0, true, room, shared, accepted)?;
            }
        }
        Ok(true)
    }

    /// Admits or drops the pending connection at `place`, unless it is silent and this is not its `last_chance`.
    fn examine(
        &mut self,
        place: usize,
        last_chance: bool,
        room: Room<'_>,
        shared: &mut Shared,
        accepted: &mut Vec<Accepted>,
    ) -> Result<()> {
        room(shared, accepted.len() + 1)?;
        let socket = &self.pending[place].socket;
        let mut verdict = self.read_hello(socket, shared)?;
        if last_chance && matches!(verdict, Verdict::Silent) {
            // A hello is in the socket by now, or its sender sees it fail and connects again.
            socket.shut(Shutdown::Read);
            verdict = self.read_hello(socket, shared)?;
        } else if matches!(verdict, Verdict::Silent) {
            return Ok(());
        }
        let Some(Pending { socket, .. }) = self.pending.remove(place) else { return Ok(()) };
        shared.poller.remove(&socket);
        if let Verdict::Valid(process, segment, flags, greeting) = verdict {
            socket.discard();
            accepted.push(Accepted { peer: Peer { socket, process }, segment, flags, greeting });
        } else {
            shared.counters.strays += 1;
            let _ = socket.notify(Note::Refused);
            socket.shut(Shutdown::Both);
        }
        Ok(())
    }

    /// It fails only for want of descriptors or memory.
    fn read_hello(&self, socket: &Socket, shared: &mut Shared) -> Result<Verdict> {
        let mut buffer = [0; Hello::MAX_LEN];
        let Some(packet) = socket.peek(&mut buffer) else { return Ok(Verdict::Silent) };
        let Some(Hello { terms, greeting }) = Hello::unpack(packet.bytes, &self.address) else {
            return Ok(Verdict::Stray);
        };
        if packet.lost_fd {
            return Err(Error::os("cannot receive shared memory", Errno::MFILE));
        }
        let memfd = packet.fd.ok_or(Status::InvalidParam.into()).and_then(Memfd::from_fd);
        let segment = match memfd.and_then(|memfd| Segment::attach(&memfd, terms.ring_size.get() as usize)) {
            Ok(segment) => segment,
            Err(error) if error.status() == Status::NoMemory => return Err(error),
            Err(_) => return Ok(Verdict::Stray),
        };
        Ok(match Credentials::of_peer(socket) {
            Ok(Credentials { pid: pid @ 1.., .. }) => {
                Verdict::Valid(shared.hold(socket, pid)?, segment, terms.flags, greeting.into())
            }
            _ => Verdict::Stray,
        })
    }
}
