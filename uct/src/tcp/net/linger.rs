//! Closing a connection without losing what was written to it.
//!
//! Linux answers data for a closed socket with a reset, and drops whatever it had yet to send. So the socket
//! stays open, with its input thrown away, until the peer's kernel has everything or the peer is gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::Shutdown;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::Interest;
use ucs::time::Backoff;

use super::Link;

/// No event says that the last byte was acknowledged, so the socket is checked after each of these pauses.
const CHECKS: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_secs(1));

/// Sends the tail of `link`, and closes it once that is safe. It returns at once.
pub(crate) fn linger(link: Arc<Link>) {
    if link.tail().is_written() && !link.is_delivering() {
        return;
    }
    let (socket, mut backoff) = (link.clone(), CHECKS);
    let mut step = move || {
        socket.discard().ok()?;
        if !socket.tail().write(&socket).ok()? {
            return Some(Wait::on(Interest::READ | Interest::WRITE));
        }
        socket.shut(Shutdown::Write);
        let next_check = Instant::now() + backoff.next_pause();
        socket.is_delivering().then_some(Wait::READABLE.or_until(next_check))
    };
    let Some(wait) = step() else { return };
    match Watch::new(link, wait, move |_| step()) {
        Ok(watch) => watch.detach(),
        Err(error) => ucs::warn!("a closing connection may lose its last messages: {error}"),
    }
}
