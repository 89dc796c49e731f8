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

use super::address::{Address, Habits, Hello};
use super::hub::{Hub, Peer, Source, Tether};
use super::segment::Segment;
use super::socket::{Note, Socket};

/// The most connections that may be silent at once. One more drops the oldest.
const MAX_STRANGERS: usize = 64;
/// The most connections that one call accepts.
const BATCH: usize = 256;
/// How long to wait when descriptors or memory have run out.
const PAUSE: Duration = Duration::from_millis(20);

/// A connection that has shown the secret. Its socket is not in the poller.
pub(super) struct Guest {
    pub(super) tether: Tether,
    pub(super) segment: Segment,
    pub(super) habits: Habits,
    pub(super) greeting: Box<[u8]>,
}

/// Makes room for so many new connections, or fails for want of memory.
type Room<'a> = &'a mut dyn FnMut(&mut Hub, usize) -> Result<()>;

struct Stranger {
    socket: Socket,
    /// `None` if that is further off than the clock can count.
    expiry: Option<Instant>,
}

enum Verdict {
    Silent,
    Stray,
    Welcome(Peer, Segment, Habits, Box<[u8]>),
}

pub(super) struct Lobby {
    pub(super) address: Address,
    listener: Socket,
    patience: Duration,
    /// The oldest first.
    strangers: VecDeque<Stranger>,
    /// Until then the listener is not in the poller, where it would stay readable.
    paused_until: Option<Instant>,
    warned: bool,
}

impl Lobby {
    /// Listens, and gives each connection `patience` to say hello.
    pub(super) fn new(hub: &Hub, habits: Habits, patience: Duration) -> Result<Self> {
        let address = Address::new(habits);
        let listener = Socket::listen(&address.socket_name());
        let listener = listener.map_err(|cause| Error::os("cannot listen on a Unix socket", cause))?;
        hub.poller.add(&listener, Source::Lobby.key(), Interest::READ)?;
        Ok(Self {
            address,
            listener,
            patience,
            strangers: VecDeque::new(),
            paused_until: None,
            warned: false,
        })
    }

    /// When to call [`serve`](Self::serve) even if the poller stays quiet.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.paused_until.or_else(|| self.strangers.front()?.expiry)
    }

    /// Refuses new connections. Those that were made before can still be served.
    pub(super) fn shut(&self) {
        self.listener.shut(Shutdown::Both);
    }

    /// Adds a batch of connections to `guests`, and answers whether more may be ready.
    pub(super) fn serve(&mut self, room: Room<'_>, hub: &mut Hub, guests: &mut Vec<Guest>) -> bool {
        self.try_serve(room, hub, guests).unwrap_or_else(|error| {
            if !mem::replace(&mut self.warned, true) {
                ucs::warn!("shm connections are kept waiting: {error}");
            }
            hub.poller.remove(&self.listener);
            self.strangers.iter().for_each(|stranger| hub.poller.remove(&stranger.socket));
            self.paused_until = Some(Instant::now() + PAUSE);
            false
        })
    }

    fn try_serve(&mut self, room: Room<'_>, hub: &mut Hub, guests: &mut Vec<Guest>) -> Result<bool> {
        let now = Instant::now();
        if self.paused_until.take().is_some() {
            for socket in self.strangers.iter().map(|stranger| &stranger.socket).chain([&self.listener]) {
                hub.poller.add(socket, Source::Lobby.key(), Interest::READ)?;
            }
        }
        for place in (0..self.strangers.len()).rev() {
            let expired = self.strangers[place].expiry.is_some_and(|expiry| expiry <= now);
            self.question(place, expired, room, hub, guests)?;
        }
        for _ in 0..BATCH {
            let socket = match self.listener.accept() {
                Ok(socket) => socket,
                // A listener that has been shut may answer `INVAL` once it is empty.
                Err(Errno::AGAIN | Errno::INVAL) => return Ok(false),
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(cause) => return Err(Error::os("cannot accept", cause)),
            };
            let place = self.strangers.len();
            self.strangers.push_back(Stranger { socket, expiry: now.checked_add(self.patience) });
            self.question(place, false, room, hub, guests)?;
            if let Some(silent) = self.strangers.get(place) {
                hub.poller.add(&silent.socket, Source::Lobby.key(), Interest::READ)?;
            }
            if self.strangers.len() > MAX_STRANGERS {
                self.question(0, true, room, hub, guests)?;
            }
        }
        Ok(true)
    }

    /// Admits or drops the stranger at `place`, unless it is silent and this is not its `last_chance`.
    fn question(
        &mut self,
        place: usize,
        last_chance: bool,
        room: Room<'_>,
        hub: &mut Hub,
        guests: &mut Vec<Guest>,
    ) -> Result<()> {
        room(hub, guests.len() + 1)?;
        let socket = &self.strangers[place].socket;
        let mut verdict = self.judge(socket, hub)?;
        if last_chance && matches!(verdict, Verdict::Silent) {
            // A hello is in the socket by now, or its sender sees it fail and dials again.
            socket.shut(Shutdown::Read);
            verdict = self.judge(socket, hub)?;
        } else if matches!(verdict, Verdict::Silent) {
            return Ok(());
        }
        let Some(Stranger { socket, .. }) = self.strangers.remove(place) else { return Ok(()) };
        hub.poller.remove(&socket);
        if let Verdict::Welcome(peer, segment, habits, greeting) = verdict {
            socket.discard();
            guests.push(Guest { tether: Tether { socket, peer }, segment, habits, greeting });
        } else {
            hub.counters.strays += 1;
            let _ = socket.notify(Note::Refused);
            socket.shut(Shutdown::Both);
        }
        Ok(())
    }

    /// It fails only for want of descriptors or memory.
    fn judge(&self, socket: &Socket, hub: &mut Hub) -> Result<Verdict> {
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
                Verdict::Welcome(hub.hold(socket, pid)?, segment, terms.habits, greeting.into())
            }
            _ => Verdict::Stray,
        })
    }
}
