//! An interface's address, the kind of memory through which two interfaces meet, and the hello that opens a connection.

use ucs::sys::host::{self, Locality};
use ucs::sys::segment::{Handle, Kind};
use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::seal::Seal;

/// The version also stands for the layout of the shared memory.
const SEAL: Seal =
    Seal { name: "shm address", magic: *b"sa", version: 2, max_body: size_of::<Address>() as u16 };

/// What each side must know of the other's settings.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(super) struct PeerFlags(u8);

impl PeerFlags {
    const SLEEPS: u8 = 1;
    const CMA: u8 = 1 << 1;

    pub(super) fn new(sleeps: bool, cma: bool) -> Self {
        Self(if sleeps { Self::SLEEPS } else { 0 } | if cma { Self::CMA } else { 0 })
    }

    /// Whether it may sleep on its descriptor.
    pub(super) fn sleeps(self) -> bool {
        self.0 & Self::SLEEPS != 0
    }

    /// Whether it agrees to cross-memory attach.
    pub(super) fn cma(self) -> bool {
        self.0 & Self::CMA != 0
    }
}

/// Where an interface is, and how to find its inboxes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Address {
    boot: U128,
    pid_namespace: U64,
    net_namespace: U64,
    ipc_namespace: U64,
    /// The [folder](ucs::sys::segment::Segment::folder) of its file, or 0.
    pub(super) folder: U64,
    /// The number of its inbox of each [`Kind`], or 0.
    pub(super) inboxes: [U64; 2],
    pub(super) pid: U32,
    uid: U32,
    /// Of its socket. Unlike the secret, anyone on the host can list it.
    name: U64,
    pub(super) secret: U128,
    pub(super) flags: PeerFlags,
}

impl Address {
    /// The address of a new interface of this process, which has no inbox yet.
    pub(super) fn new(flags: PeerFlags) -> Self {
        let here = Locality::here();
        Self {
            boot: here.boot.into(),
            pid_namespace: here.pid_namespace.into(),
            net_namespace: here.net_namespace.into(),
            ipc_namespace: host::namespace("ipc").into(),
            folder: U64::ZERO,
            inboxes: [U64::ZERO; 2],
            pid: std::process::id().into(),
            uid: rustix::process::geteuid().as_raw().into(),
            name: U64::from_bytes(host::secret()),
            secret: U128::from_bytes(host::secret()),
            flags,
        }
    }

    pub(super) fn pack(&self) -> Vec<u8> {
        SEAL.close(self.as_bytes()).expect("an address has a fixed length")
    }

    pub(super) fn unpack(bytes: &[u8]) -> Result<Self> {
        Self::read_from_bytes(SEAL.open(bytes)?).map_err(|_| SEAL.invalid("it is cut short"))
    }

    /// The kind of inbox through which this interface and `far` meet. It is the same for both.
    pub(super) fn way_to(&self, far: &Self) -> Result<Kind> {
        let both_have = |kind| self.inboxes[kind as usize] != 0 && far.inboxes[kind as usize] != 0;
        let why_not = if far.boot != self.boot {
            "different host"
        } else if far.uid != self.uid {
            "different user"
        } else if both_have(Kind::SysV) && far.ipc_namespace == self.ipc_namespace {
            return Ok(Kind::SysV);
        } else if both_have(Kind::File)
            && (self.shares_pids(far) || self.folder != 0 && far.folder == self.folder)
        {
            return Ok(Kind::File);
        } else {
            "no IPC namespace, PID namespace or /dev/shm with room in common"
        };
        Err(Error::new(Status::Unreachable, why_not))
    }

    pub(super) fn handle(&self, kind: Kind) -> Handle {
        Handle { kind, number: self.inboxes[kind as usize].get() }
    }

    /// Whether process ids are known to mean the same to both.
    pub(super) fn shares_pids(&self, far: &Self) -> bool {
        self.pid_namespace != 0 && self.pid_namespace == far.pid_namespace
    }

    /// Whether the two can find each other's inbox only by its name.
    pub(super) fn needs_name(&self, far: &Self) -> bool {
        self.way_to(far).is_ok_and(|kind| kind == Kind::File) && !self.shares_pids(far)
    }

    /// Whether each can send to the other's socket.
    pub(super) fn shares_sockets(&self, far: &Self) -> bool {
        self.net_namespace == far.net_namespace
    }

    /// Very likely different for any two processes of a host.
    pub(super) fn process(&self) -> u32 {
        self.pid.get() ^ (self.pid_namespace.get() as u32).rotate_left(16)
    }

    /// The socket's name in the abstract namespace.
    pub(super) fn socket_name(&self) -> String {
        format!("rucx-shm-{}-{:016x}", self.pid, self.name)
    }
}

/// The first record of a connection, whose greeting follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) from: Address,
    /// What the acceptor's records name the connection by.
    pub(super) key: U64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_interfaces_meet_through_whatever_they_share_or_say_why_not() {
        let [none, one, other] = [0, 1, 2].map(U64::new);
        let here = Address { inboxes: [one; 2], folder: one, ..Address::new(PeerFlags::new(false, true)) };
        let way = |far: Address| {
            let there = Address::unpack(&far.pack()).unwrap().way_to(&here).ok();
            assert_eq!(here.way_to(&far).ok(), there);
            here.way_to(&far).map_err(|error| error.to_string())
        };
        let apart =
            Address { pid_namespace: one, net_namespace: one, ipc_namespace: one, folder: other, ..here };
        assert_eq!(way(here), Ok(Kind::SysV));
        assert_eq!(way(Address { inboxes: [none, one], ..here }), Ok(Kind::File));
        assert_eq!(way(Address { ipc_namespace: here.ipc_namespace, ..apart }), Ok(Kind::SysV));
        assert_eq!(way(Address { pid_namespace: here.pid_namespace, ..apart }), Ok(Kind::File));
        assert_eq!(way(Address { folder: one, ..apart }), Ok(Kind::File));
        assert!(way(apart).unwrap_err().contains("no IPC namespace"));
        assert_eq!(way(Address { boot: !here.boot, ..here }).unwrap_err(), "different host");
        assert_eq!(way(Address { uid: !here.uid, ..here }).unwrap_err(), "different user");
    }
}
