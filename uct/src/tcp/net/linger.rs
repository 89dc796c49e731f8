//! Closing a connection without losing what was written to it.
//!
//! Linux answers data for a closed socket with a reset, and drops whatever it had yet to send. So the socket
//! stays open, with its input thrown away, until the peer's kernel has everything or the peer is gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::Shutdown;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::Interest;

use super::Link;

/// No event says that the last byte was acknowledged, so it is looked for, ever more rarely.
const FIRST_LOOK: Duration = Duration::from_millis(2);
const RAREST_LOOK: Duration = Duration::from_secs(1);

/// Sends the tail of `link`, and closes it once that is safe. It returns at once.
pub(crate) fn linger(link: Arc<Link>) {
    if link.tail().is_written() && !link.is_delivering() {
        return;
    }
    let (socket, mut pause) = (link.clone(), FIRST_LOOK);
    let mut step = move || {
        socket.discard().ok()?;
        if !socket.tail().write(&socket).ok()? {
            return Some(Wait::on(Interest::READ | Interest::WRITE));
        }
        socket.shut(Shutdown::Write);
        let look_again = Instant::now() + pause;
        pause = RAREST_LOOK.min(pause * 2);
        socket.is_delivering().then_some(Wait::READABLE.or_until(look_again))
    };
    let Some(wait) = step() else { return };
    match Watch::new(link, wait, move |_| step()) {
        Ok(watch) => watch.detach(),
        Err(error) => ucs::warn!("a closing connection may lose its last messages: {error}"),
    }
}
