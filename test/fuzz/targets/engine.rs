//! ucp's headers, through a whole engine: the input is a script for a peer that knows the worker's secret.
#![no_main]

#[path = "../../tests/failures/intruder.rs"]
mod intruder;
#[allow(dead_code, reason = "the engine's tests use the rest")]
#[path = "../../tests/engine/rig.rs"]
mod rig;

use uct::sim::{Network, Profile};
use uct::{IfaceParams, Md};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, script)) = input.split_first() else { return };
    let profile = if choice & 1 == 0 { Profile::stream() } else { Profile::verbs() };
    let scheme = if choice & 2 == 0 { "get" } else { "put" };
    let budget = if choice & 4 == 0 { "8k" } else { "16m" };
    let settings = [("RNDV_THRESH", "2k"), ("RNDV_SCHEME", scheme), ("UNEXPECTED_BUDGET", budget)];

    let network = Network::new(u64::from(choice >> 3));
    let domain = network.domain(profile.clone());
    let mut iface = domain.open_iface(&domain.resources()[0], &IfaceParams::default()).unwrap();
    intruder::intrude(&mut rig::Node::simulated(&network, profile, &settings), &mut iface, script);
    assert_eq!(network.violations(), [""; 0]);
});
