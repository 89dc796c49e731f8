//! Worker addresses, and each transport's address inside them. Nothing is connected to.
//!
//! The input is tried as it is, and then as a body with a sound checksum.
#![no_main]

use uct::ib::fake::{Card, Fabric};
use uct::seal::Seal;
use uct::{AnyIface, Iface, IfaceParams, Transport};

const WORKER: Seal = Seal { name: "worker address", magic: *b"rW", version: 2, max_body: 4084 };

thread_local! {
    static INTERFACES: Vec<AnyIface> = open();
}

fn open() -> Vec<AnyIface> {
    let local = [Transport::Loopback, Transport::Shm, Transport::Tcp];
    let mut domains =
        Vec::from(local.map(|it| rucx_test::transport::domain(&rucx_test::transport::options(it)).0));
    domains.extend(Fabric::new().host(&[Card::infiniband("fake", 1)], &Default::default()).unwrap());
    let resources =
        domains.iter().flat_map(|domain| domain.resources().into_iter().map(move |it| (domain, it)));
    resources
        .map(|(domain, resource)| domain.open_iface(&resource, &IfaceParams::default()).unwrap())
        .collect()
}

/// `changes` laid over `sound`, which they may lengthen, so that zeros leave it sound.
fn changed(sound: &[u8], changes: &[u8]) -> Vec<u8> {
    changes.iter().zip(sound.iter().chain([0].iter().cycle())).map(|(change, byte)| change ^ byte).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let stated = input.first_chunk().and_then(|header| ucp::raw::address_len(header).ok());
    assert!(stated.is_none_or(|len| len <= 4096));
    assert!(ucp::raw::worker_id(input).is_err() || stated.is_some_and(|len| len <= input.len()));
    if let Ok(sealed) = WORKER.close(input) {
        // With a stale version here, no input would get past the header.
        assert_eq!(ucp::raw::address_len(sealed.first_chunk().unwrap()).unwrap(), sealed.len());
        assert!(ucp::raw::worker_id(&sealed).ok().is_none_or(|id| input.starts_with(&id.to_le_bytes())));
    }
    INTERFACES.with(|interfaces| {
        for iface in interfaces {
            let own = iface.address();
            let _ = iface.reach(&changed(&own, input));
            let seal =
                Seal { magic: [own[0], own[1]], version: u16::from_le_bytes([own[2], own[3]]), ..WORKER };
            if let Ok(sealed) = seal.open(&own).and_then(|body| seal.close(&changed(body, input))) {
                let _ = iface.reach(&sealed);
            }
        }
    });
});
