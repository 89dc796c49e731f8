//! A worker outlives a peer that knows its secret and talks nonsense.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::transport::is_emulated;
use rucx_test::{pattern, transport};
use ucp::Transport;
use uct::sim::{Network, Profile};
use uct::{AnyIface, IfaceParams, Md};

use crate::drive::Settings;
use crate::intruder::intrude;
use crate::rig::{Buffer, Node, Rig};
use crate::{MIB, on_each_transport};

const SCRIPT_LEN: usize = 2000;

fn survive(mut victim: Node, mut intruder: AnyIface, honest: Node, seeds: u64) {
    let mut messages = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        messages += intrude(&mut victim, &mut intruder, &pattern::bytes(seed, SCRIPT_LEN));
    }
    assert!(messages as u64 > 20 * seeds, "only {messages} messages were sent");
    let (mut rig, endpoint) = Rig::of([honest, victim]);
    rig.deliver(endpoint, Buffer::pattern(1, MIB).source(), 1, MIB);
}

#[apply(on_each_transport)]
fn random_headers_neither_crash_nor_corrupt_a_worker(transport: Transport) {
    let (domain, resource) = transport::domain(&transport::options(transport));
    let intruder = domain.open_iface(&resource, &IfaceParams::default()).unwrap();
    let [victim, honest] = [(); 2].map(|()| Node::on(transport, &[("RNDV_THRESH", "2k")]));
    survive(victim, intruder, honest, if is_emulated(transport) { 2 } else { 15 });
}

#[rstest]
fn nor_do_they_in_simulation(
    #[values(Profile::stream(), Profile::verbs())] profile: Profile,
    #[values("get", "put")] scheme: &str,
) {
    let settings: Settings<'_> =
        &[("RNDV_THRESH", "2k"), ("RNDV_SCHEME", scheme), ("UNEXPECTED_BUDGET", "8k")];
    let network = Network::new(1);
    let domain = network.domain(profile.clone());
    let intruder = domain.open_iface(&domain.resources()[0], &IfaceParams::default()).unwrap();
    let [victim, honest] = [(); 2].map(|()| Node::simulated(&network, profile.clone(), settings));
    survive(victim, intruder, honest, 15);
    assert_eq!(network.violations(), [""; 0]);
}
