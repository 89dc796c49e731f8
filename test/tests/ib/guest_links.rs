//! A link that flaps, and handshakes over UDP, on the kernel's own verbs.

use rucx_test::cable::Cable;
use rucx_test::{Child, transport, wait};
use ucs::config::Table;
use uct::Transport;

use crate::rig::{RcNode, open, open_on};

#[test]
fn an_interface_that_was_taken_down_keeps_its_datagram_endpoints_and_its_address() {
    const NUMBER: u8 = 40;
    let _cable = Cable::new(NUMBER);
    Child::spawn((), |(), _| {
        let [[mut a, mut b], [mut c, mut d]] = [Transport::Ud, Transport::Rc].map(|transport| {
            Cable::ports(NUMBER).map(|port| {
                let mut options = transport::options(transport);
                options.set("NET_DEVICES", &port).unwrap();
                open_on(transport::domain(&options).0, transport, 0, wait::DEADLINE)
            })
        });
        let (ours, theirs) = a.link(&mut b);
        Cable::set_up(NUMBER, false);
        (0..5).for_each(|seed| a.send(ours, seed, 1000));
        a.get("a restart", |a| (a.counter("restarts") > 2).then_some(()));
        Cable::set_up(NUMBER, true);
        (0..5).for_each(|seed| b.expect(theirs, seed, 1000));
        b.link(&mut a);
        d.link(&mut c);
    })
    .join();
}

#[test]
fn queue_pairs_connect_over_udp() {
    let mut options = transport::options(Transport::Rc);
    options.set("RC_HANDSHAKE", "udp").unwrap();
    let [mut a, mut b] = [(); 2].map(|()| open(transport::domain(&options).0));
    a.link(&mut b);
}
