//! How a client and its server find each other.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use ucs::{Error, Result};

use super::cli::Cli;
use crate::console::{refuse, say};
use crate::control::Control;

/// How long a stranger may keep us waiting.
const PATIENCE: Duration = Duration::from_secs(10);

/// Waits for one client.
pub fn accept(cli: &Cli) -> Result<Control> {
    let all = if cli.ipv6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    let address = SocketAddr::new(cli.bind.unwrap_or(all), cli.port);
    let failed = |cause| Error::os(format_args!("cannot listen on {address}"), cause);
    let listener = TcpListener::bind(address).map_err(failed)?;
    say!("Waiting for connection on {}", listener.local_addr().map_err(failed)?);
    let (stream, client) = listener.accept().map_err(failed)?;
    say!("Accepted connection from {client}");
    open(stream, format!("the client at {client}"))
}

/// Tries each address of `host`, with those of the chosen family first.
pub fn connect(host: &str, cli: &Cli) -> Result<Control> {
    if host.starts_with("lid:") || host.starts_with("guid:") {
        refuse!("rucx has no set-up over MAD; name the server's host instead of {host}");
    }
    let found = (host.trim_matches(['[', ']']), cli.port).to_socket_addrs();
    let mut addresses =
        Vec::from_iter(found.map_err(|cause| Error::os(format_args!("cannot find {host}"), cause))?);
    addresses.sort_by_key(|address| address.is_ipv6() != cli.ipv6);
    let mut failure = None;
    for address in addresses {
        match TcpStream::connect_timeout(&address, PATIENCE) {
            Ok(stream) => return open(stream, format!("the server at {address}")),
            Err(cause) => _ = failure.get_or_insert(cause),
        }
    }
    let (cause, port) = (failure.unwrap_or(io::ErrorKind::NotFound.into()), cli.port);
    refuse!("no server answers at {host}, port {port}: {cause}; start `ucx_perftest -p {port}` there first")
}

fn open(stream: TcpStream, peer: String) -> Result<Control> {
    // Both only save time: the first on each message, and the second when the peer's host has vanished.
    _ = stream.set_nodelay(true);
    _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
    Control::open(stream, peer, Some(PATIENCE))
}
