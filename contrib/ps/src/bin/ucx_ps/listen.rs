//! Where a server listens, and whether another has its place already.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use rucx_ps::rpc::{Bound, Caller, ConnectionOptions, Server, ServerOptions};
use rucx_ps::{Code, Deployment, Error, Result, resolve};
use ucp::Context;

/// How long a server at the map's address has to answer. That address may well lead back to this one, which does not
/// answer yet.
const LONGEST_PROBE: Duration = Duration::from_secs(3);

/// A `HOST:PORT`, and what it means on this host.
#[derive(Clone)]
pub struct HostPort {
    address: SocketAddr,
    /// Whether it is a name that leads to loopback only here, as Debian's `127.0.1.1 hostname` line makes it.
    is_own_name: bool,
}

impl HostPort {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self::new(text, resolve(text)?))
    }

    pub fn new(text: &str, address: SocketAddr) -> Self {
        let host = text.trim().rsplit_once(':').map_or(text, |(host, _)| host).to_ascii_lowercase();
        let is_number = host.contains(':') || host.chars().all(|it| it.is_ascii_digit() || it == '.');
        let is_localhost = matches!(&*host, "ip6-localhost" | "ip6-loopback")
            || host.split('.').any(|label| matches!(label, "localhost" | "localhost4" | "localhost6"));
        Self { address, is_own_name: is_loopback(address) && !is_number && !is_localhost }
    }

    /// Listens there. For this host's own name that is on every address, since only others know which they use.
    pub fn bind(
        &self,
        context: &Context,
        map: Option<&Deployment>,
        options: &ServerOptions,
    ) -> Result<Bound> {
        let mut address = self.address;
        let spans_hosts = map.is_some_and(|map| !map.shards().iter().copied().all(is_loopback));
        if self.is_own_name && (spans_hosts || options.secret.is_some()) {
            let any: IpAddr =
                if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            address.set_ip(any);
        } else if self.is_own_name {
            ucs::warn!(
                "with no secret, the server listens only at {address}: give --secret-file to admit other hosts"
            );
        }
        options.check_exposure(address)?;
        Server::bind(context, address)
    }

    /// Has `bound` answer at this entry of the map too, if clients on this host would otherwise miss it. Returns
    /// whether it holds the entry's address, in which case no other server can.
    pub fn hold(&self, bound: &mut Bound) -> Result<bool> {
        let (ours, theirs) = (bound.address(), self.address);
        if ours.port() != theirs.port() {
            Ok(false)
        } else if ours.ip().is_unspecified() {
            // Only an address of this host can be bound.
            Ok(UdpSocket::bind((theirs.ip(), 0)).is_ok())
        } else if self.is_own_name && !is_loopback(ours) {
            bound.also_listen(theirs).map(|()| true)
        } else {
            Ok(ours == theirs)
        }
    }
}

/// Fails if a server answers at the map's address for `shard`, since clients would go on using that one.
pub fn check_vacant(
    caller: &Caller,
    deployment: &Deployment,
    shard: usize,
    mut options: ConnectionOptions,
) -> Result<()> {
    options.timeout = LONGEST_PROBE;
    let address = deployment.shards()[shard];
    let message = match deployment.join(caller, shard, options) {
        Ok(other) => format!("it is running already at {address}, in epoch {}", other.server_epoch()),
        Err(error) => match error.code() {
            Code::Unreachable => return Ok(()),
            Code::TimedOut => {
                ucs::warn!(
                    "nothing answers at {address}; clients reach shard {shard} only if that leads here"
                );
                return Ok(());
            }
            Code::System => return Err(error),
            _ => format!("another server is running already at its address: {error}"),
        },
    };
    Err(Error::new(Code::Duplicate, message))
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
