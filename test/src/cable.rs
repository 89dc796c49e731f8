//! Further Soft-RoCE devices in the guest, joined by a link that a test can cut.
//!
//! Packets between two ports of `rxe0` never leave the device. These cross a veth pair.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::wait;

/// Two devices at the ends of a veth pair. Dropping it waits until no process has them open, so use them in a
/// [`Child`](crate::Child).
#[derive(Debug)]
pub struct Cable(u8);

impl Cable {
    /// Makes the cable with this number, which no other test that may be running has.
    ///
    /// # Panics
    /// Outside the guest, whose links are thrown away with it.
    pub fn new(number: u8) -> Self {
        assert!(Path::new("/sys/class/net/roce0").exists(), "this test runs only in contrib/guest");
        let [near, far] = ends(number);
        run(&format!("ip link add {near} mtu 4200 type veth peer name {far} mtu 4200"));
        deliver(number, true);
        for (host, end) in (1..).zip(ends(number)) {
            run(&format!("ip address add 10.78.{number}.{host}/24 dev {end}"));
            run(&format!("ip link set {end} up"));
        }
        for end in ends(number) {
            run(&format!("rdma link add {end} type rxe netdev {end}"));
            let read = |file| fs::read_to_string(format!("/sys/class/infiniband/{end}/ports/1/{file}"));
            wait::until("the port to come up", || {
                read("state").is_ok_and(|state| state.contains("ACTIVE"))
                    && read("gids/1").is_ok_and(|gid| gid.contains(":ffff:"))
            });
        }
        Self(number)
    }

    /// The ports at the two ends of cable `number`, as `UCX_NET_DEVICES` names them.
    pub fn ports(number: u8) -> [String; 2] {
        ends(number).map(|end| format!("{end}:1"))
    }

    /// Makes cable `number` drop every packet, while both its ports stay up.
    pub fn cut(number: u8) {
        deliver(number, false);
    }

    /// Takes the network interface at the near end of cable `number` up or down.
    pub fn set_up(number: u8, up: bool) {
        run(&format!("ip link set {} {}", ends(number)[0], if up { "up" } else { "down" }));
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            ends(self.0).iter().for_each(|end| run(&format!("rdma link delete {end}")));
            run(&format!("ip link delete {}", ends(self.0)[0]));
        }
    }
}

fn ends(number: u8) -> [String; 2] {
    ["near", "far"].map(|end| format!("{end}{number}"))
}

/// Both ends are on one host, so whether it accepts packets from its own addresses decides their fate.
fn deliver(number: u8, delivers: bool) {
    for end in ends(number) {
        let setting = format!("/proc/sys/net/ipv4/conf/{end}/accept_local");
        fs::write(setting, if delivers { "1" } else { "0" }).expect("a link of the cable");
    }
}

fn run(command: &str) {
    let words: Vec<_> = command.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).output().expect("iproute2 is installed");
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
}
