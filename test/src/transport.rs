//! The device that each transport is tested on. Test traffic never leaves the host or the guest.

use uct::Transport;

/// The device to test `transport` on, as `UCX_NET_DEVICES` names it.
pub fn device(transport: Transport) -> &'static str {
    match transport {
        Transport::Tcp => "lo",
        Transport::Rc | Transport::Ud => "rxe0:1",
        _ => "memory",
    }
}
