//! TCP's options, under UCX's names.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ucs::config::{Auto, Size, Value};

use super::net::Tuning;

ucs::options! {
    /// How TCP is used.
    pub struct Options {
        /// The address families to use, the preferred one first.
        pub families: Vec<Family> = ("TCP_AF_PRIO", "inet,inet6"),
        /// The ports to listen on, such as 7000-7099. 0 is any free port. Each worker takes one on each address.
        pub ports: PortRange = ("TCP_PORT_RANGE", "0"),
        /// The size of each socket's send buffer. With auto, the kernel tunes it, but on loopback it is 512K.
        pub send_buffer: Auto<Size> = ("TCP_SNDBUF", "auto"),
        /// The size of each socket's receive buffer. With auto, the kernel tunes it.
        pub receive_buffer: Auto<Size> = ("TCP_RCVBUF", "auto"),
    }
}

impl Options {
    pub(super) fn tuning(&self) -> Tuning {
        let bytes = |size: Auto<Size>| size.fixed().map(|Size(bytes)| bytes.min(i32::MAX as usize));
        Tuning { send_buffer: bytes(self.send_buffer), receive_buffer: bytes(self.receive_buffer) }
    }
}

ucs::choice! {
    /// A version of IP.
    pub enum Family {
        /// IPv4.
        Inet = "inet",
        /// IPv6.
        Inet6 = "inet6",
    }
}

impl Family {
    pub(super) fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::Inet } else { Self::Inet6 }
    }
}

/// The ports to listen on. Port 0 is any free port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRange(pub RangeInclusive<u16>);

impl Value for PortRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
        (!range.is_empty()).then_some(Self(range))
    }

    fn nearest(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = u16::nearest(first.trim())?..=u16::nearest(last.trim())?;
        (!range.is_empty() && *range.start() < u16::MAX).then_some(Self(range))
    }

    fn print(&self) -> String {
        let (first, last) = (self.0.start(), self.0.end());
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    }

    fn syntax() -> String {
        "a port, or a range such as 7000-7099".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_range_reads_back_and_a_bad_one_is_refused() {
        for text in ["0", "80", "7000-7099"] {
            assert_eq!(PortRange::parse(text).unwrap().print(), text);
        }
        assert_eq!(["9-8", "70000", "-1", "1-", ""].map(PortRange::parse), [const { None }; 5]);
    }
}
