//! The checks that need a second process. Each starts one of its own, so that a failure spoils no later check.
#![allow(unsafe_code)]

use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucp::{Config, Context, Tag, Transport, Worker};
use ucs::config::Table;
use ucs::mem::Span;
use ucs::sys::cma;
use ucs::{Error, Result, Status};

use crate::console::{invalid, refuse};
use crate::control::Control;
use crate::peer::{self, Peer};
use crate::{settings, values};

const TAG: Tag = Tag(1);
/// One for the shortest protocol, and one for rendezvous.
const SIZES: [usize; 2] = [8, 1 << 20];
/// How long the peer may take to make its worker, after which it counts as stuck.
const SET_UP_TIME: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answer with the word at this address of this process, or with why it cannot be read.
    Read { pid: u32, address: u64 },
    /// Swap addresses, and send each message back.
    Echo { transport: String, device: String },
}

fn start(request: &Request) -> Result<(Peer, Control)> {
    let (peer, mut control) = Peer::start(&[])?;
    control.incoming.set_timeout(Some(SET_UP_TIME))?;
    control.outgoing.send(request)?;
    Ok((peer, control))
}

/// Has a peer read our memory. A child has no more right to its parent's memory than a sibling has.
pub fn attach(allow_siblings: bool) -> Result<()> {
    if allow_siblings {
        cma::allow_siblings();
    }
    let word: [u8; 8] = ucs::sys::host::secret();
    let address = Span::of(&word).as_ptr().expose_provenance() as u64;
    let (_peer, mut control) = start(&Request::Read { pid: std::process::id(), address })?;
    match control.incoming.receive::<Result<[u8; 8], String>>()? {
        Ok(read) if read == word => Ok(()),
        Ok(_) => refuse!("a peer process read other bytes than this one has"),
        Err(why) => refuse!("a peer process cannot read this one's memory: {why}"),
    }
}

/// Sends messages there and back, and says so.
pub fn exchange(config: &Config, transport: Transport, device: &str) -> Result<&'static str> {
    let worker = worker(config, transport, device)?;
    if transport == Transport::Loopback {
        return ping(&worker, worker.address()?.as_ref()).map(|()| "8 bytes and 1 MiB came back intact");
    }
    let (_peer, mut control) =
        start(&Request::Echo { transport: transport.to_string(), device: device.into() })?;
    let address = control.agree(worker.address().map(Vec::from))?;
    let outcome = ping(&worker, &address);
    // It closes while the peer is still there to acknowledge that.
    drop(worker);
    outcome.map(|()| "8 bytes and 1 MiB went to a peer process and came back intact")
}

fn worker(config: &Config, transport: Transport, device: &str) -> Result<Worker> {
    let mut config = config.clone();
    let copies = transport == Transport::Shm && !config.transports.tls.allows_cma();
    config.set("TLS", if copies { "posix" } else { transport.name() })?;
    if !transport.is_local() {
        config.set("NET_DEVICES", device)?;
    }
    let timeout = settings::patience(&config);
    let worker = Worker::new(&Context::builder().config(config).build()?)?;
    worker.set_timeout(Some(timeout));
    Ok(worker)
}

fn ping(worker: &Worker, address: &[u8]) -> Result<()> {
    let endpoint = worker.connect(address)?;
    for size in SIZES {
        let message = Vec::from_iter((1..=251).cycle().take(size));
        let reply = worker.receive(TAG, vec![0; size]);
        let returned = endpoint.send_blocking(TAG, &message[..]).and_then(|()| Ok(reply.wait()?));
        let returned = returned.map_err(|error| endpoint.error().unwrap_or(error));
        if returned.map_err(|error| error.context(format_args!("{size} bytes did not come back")))?.bytes()
            != message
        {
            return Err(Error::new(Status::Io, format!("{size} bytes came back changed")));
        }
    }
    Ok(())
}

/// The peer process's part. Its parent ends it.
pub fn serve() -> Result<()> {
    let mut control = peer::parent()?;
    match control.incoming.receive()? {
        Request::Read { pid, address } => {
            let mut word = [0; 8];
            // SAFETY: the target is a local array that nothing else uses.
            let read = unsafe { cma::read(pid, [(Span::of_mut(&mut word), address)]) };
            control.outgoing.send(&read.map(|()| word).map_err(|fault| fault.to_string()))
        }
        Request::Echo { transport, device } => {
            let transport = values::transport_named(&transport).map_err(invalid)?;
            let worker = settings::load().and_then(|(config, _)| worker(&config, transport, &device));
            let address = control.agree(worker.clone().and_then(|worker| worker.address().map(Vec::from)))?;
            let worker = worker?;
            let endpoint = worker.connect(address)?;
            for size in SIZES {
                endpoint.send_blocking(TAG, worker.receive(TAG, vec![0; size]).wait()?.bytes())?;
            }
            worker.progress_until(|| false)
        }
    }
}
