//! What carries an interface's handshakes: a datagram queue pair, or a UDP socket on the address of its RoCE GID.
//!
//! Either may lose a datagram, so one that cannot be sent fails nothing. The reason is kept for its handshake, in case
//! that runs out of time. Both ends of a handshake use the same kind.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::handshake::{Contact, MAX_DATAGRAM};
use super::options::Handshake;
use crate::Arm;
use crate::ib::address::Link;
use crate::ib::completions::Completions;
use crate::ib::datagram::{Blame, DatagramQp, DatagramSizes, Destination};
use crate::ib::port::Port;
use crate::ib::resolver::Purpose;
use crate::ib::verbs::AsyncEvent;

/// Marks a [`Contact::number`] as a UDP port. A queue pair's number has 24 bits.
const UDP: u32 = 1 << 31;

/// The way from `own`, which is on `port`, to `peer`. Over UDP it needs a route too, for the queue pair that is to be joined.
pub(super) fn destination(
    port: &Port,
    own: &Contact,
    peer: &Contact,
    purpose: Purpose,
) -> Result<Destination> {
    check_kinds(own, peer)?;
    Ok(Destination { route: port.route(&peer.port, purpose)?, qp: peer.number.get() })
}

/// `Unreachable` unless the two have the same kind of carrier.
pub(super) fn check_kinds(own: &Contact, peer: &Contact) -> Result<()> {
    if (own.number.get() ^ peer.number.get()) & UDP == 0 {
        return Ok(());
    }
    let message = "one end connects over UDP and the other over UD; set UCX_RC_HANDSHAKE=udp on both";
    Err(Error::new(Status::Unreachable, message))
}

/// A link-local address is taken to be on the network interface of the port's GID.
fn socket_address(port: &Port, ip: IpAddr, number: u16) -> SocketAddr {
    let IpAddr::V6(ip) = ip else { return (ip, number).into() };
    let scope = port.device.gid(port.number, port.present_gid_index()).map_or(0, |gid| gid.ndev_ifindex);
    SocketAddrV6::new(ip, number, 0, scope).into()
}

enum Kind {
    Qp(Box<(DatagramQp, Completions)>),
    Udp(UdpSocket),
}

pub(super) struct Carrier {
    kind: Kind,
    port: Arc<Port>,
    /// Its [`Contact::number`].
    pub number: u32,
    /// The ticket and the handshake of each send that the queue pair may still fail at.
    unfinished: VecDeque<(u64, u64)>,
    /// The handshakes whose datagrams could not be sent, and why. The owner takes them out.
    pub unsent: Vec<(u64, Error)>,
    /// The last failure that concerns every handshake, since a datagram arrived.
    pub failure: Option<Error>,
}

impl Carrier {
    /// Also gives a descriptor that is readable when there is something to [`receive`](Self::receive).
    pub fn open(port: &Arc<Port>, handshake: Handshake) -> Result<(Self, OwnedFd)> {
        let is_roce = port.address.link() != Some(Link::InfiniBand);
        let (kind, number, fd) = if is_roce && (handshake == Handshake::Udp || !port.device.has_datagrams()) {
            let address = socket_address(port, port.address.ip(), 0);
            let open = || {
                let socket = UdpSocket::bind(address)?;
                socket.set_nonblocking(true)?;
                let (number, fd) = (socket.local_addr()?.port(), socket.try_clone()?.into());
                Ok((Kind::Udp(socket), UDP | u32::from(number), fd))
            };
            open().map_err(|cause: io::Error| {
                Error::os(format_args!("{} cannot open a UDP socket on {}", port.name, address.ip()), cause)
            })?
        } else {
            let limits = &port.device.limits;
            let depth = limits.queue_depth.min(limits.cq_depth / 2).min(64);
            let completions = Completions::new(&port.device, depth * 2, true)?;
            let sizes = DatagramSizes { sends: depth, receives: depth, head_len: MAX_DATAGRAM };
            let qp = DatagramQp::new(port, completions.cq(), sizes)?;
            let (number, fd) = (qp.number(), completions.duplicate_fd()?);
            (Kind::Qp(Box::new((qp, completions))), number, fd)
        };
        Ok((
            Self {
                kind,
                port: port.clone(),
                number,
                unfinished: VecDeque::new(),
                unsent: Vec::new(),
                failure: None,
            },
            fd,
        ))
    }

    /// One batch of the datagrams that have arrived.
    pub fn receive(&mut self) -> Result<Vec<Vec<u8>>> {
        let (mut arrived, mut recoveries) = (Vec::new(), Vec::new());
        match &mut self.kind {
            Kind::Qp(parts) => {
                let (qp, completions) = &mut **parts;
                completions.fill()?;
                while let Some(completion) = completions.pop() {
                    if let Some(datagram) = qp.complete(&completion) {
                        arrived.push(qp.bytes(&datagram).to_vec());
                        qp.release(datagram);
                    } else if !completion.succeeded() {
                        recoveries.push(qp.recover(&completion, completions));
                    }
                }
                qp.refill()?;
            }
            Kind::Udp(socket) => {
                let mut bytes = [0; MAX_DATAGRAM];
                for _ in 0..Completions::BATCH {
                    match socket.recv(&mut bytes) {
                        Ok(len) => arrived.push(bytes[..len].to_vec()),
                        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                        Err(cause) => self.failure = Some(Error::os("cannot receive over UDP", cause)),
                    }
                }
            }
        }
        self.failure.take_if(|_| !arrived.is_empty());
        recoveries.into_iter().for_each(|outcome| self.settle(outcome));
        if let Kind::Qp(parts) = &self.kind {
            self.unfinished.retain(|&(ticket, _)| ticket >= parts.0.finished());
        }
        Ok(arrived)
    }

    /// Notes what has come of the queue pair's recovery.
    fn settle(&mut self, outcome: Result<Option<Blame>>) {
        match outcome {
            Ok(None) => {}
            Ok(Some((blamed, error))) => {
                let send = self.unfinished.iter().find(|&&(ticket, _)| ticket == blamed);
                self.unsent.extend(send.map(|&(_, id)| (id, error)));
            }
            Err(error) => {
                ucs::error!("{} takes no connections until its port changes: {error}", self.port.name);
                self.failure = Some(error);
            }
        }
    }

    pub fn has_room(&self) -> bool {
        if let Kind::Qp(parts) = &self.kind { parts.0.room() > 0 } else { true }
    }

    /// Takes a datagram of handshake `id`, which goes out by the next [`arm`](Self::arm). False if it has no room or no
    /// route yet.
    pub fn send(&mut self, id: u64, to: &Destination, datagram: &[u8]) -> bool {
        match &mut self.kind {
            _ if !to.route.is_found() => return false,
            Kind::Qp(parts) => {
                let Some(ticket) = parts.0.push(to, &[datagram]) else { return false };
                self.unfinished.push_back((ticket, id));
            }
            Kind::Udp(socket) => {
                let to = socket_address(&self.port, to.route.peer.ip(), to.qp as u16);
                if let Err(cause) = socket.send_to(datagram, to) {
                    self.unsent.push((id, Error::os(format_args!("cannot send to UDP address {to}"), cause)));
                }
            }
        }
        true
    }

    /// Sends what it has taken, and prepares its descriptor for a sleep.
    pub fn arm(&mut self) -> Result<Arm> {
        let Kind::Qp(parts) = &mut self.kind else { return Ok(Arm::Armed) };
        parts.0.ring(true)?;
        parts.1.arm()
    }

    /// Acts on one of the device's events. A change of the port may let a queue pair start that could not.
    pub fn hear(&mut self, event: AsyncEvent) {
        let Kind::Qp(parts) = &mut self.kind else { return };
        let (qp, completions) = &mut **parts;
        let outcome =
            if qp.is_halted() { qp.restart(completions).map(|_| None) } else { qp.hear(event, completions) };
        self.settle(outcome);
    }
}
