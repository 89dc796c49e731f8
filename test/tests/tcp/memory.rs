//! With no memory for another buffer, traffic waits and nothing is lost.

use std::time::Duration;

use rucx_test::{Child, host, pattern, wait};
use rustix::process::Resource;
use uct::{Iface, Post};

use crate::rig::{TcpNode, open};

/// In a burst, each connection would take a buffer at each end: 16 MiB in all.
#[test]
fn a_burst_on_many_connections_goes_through_under_an_address_space_limit() {
    const CONNECTIONS: usize = 64;
    const EACH: u64 = 3;
    Child::spawn((), |(), _| {
        let (mut client, mut server) = (open(), open());
        let address = server.iface.address();
        let eps = [(); CONNECTIONS].map(|()| (client.establish(&address), server.accept()).0);
        // The buffers are then mappings of their own, and small blocks come from heap that is there already.
        // SAFETY: they only change how the allocator works.
        unsafe {
            (
                libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10),
                libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX),
            )
        };
        let holes: Vec<_> = (0..64).map(|_| [vec![1_u8; 32 << 10], vec![1; 64]]).collect();
        let _fences: Vec<_> = holes.into_iter().map(|[_, fence]| fence).collect();
        host::limit(Resource::As, host::size("VmSize") + (256 << 10));

        let (mut sent, mut refusals) = ([0; CONNECTIONS], 0);
        wait::until("room for every send", || {
            for (ep, sent) in eps.iter().zip(&mut sent) {
                while *sent < EACH && client.send_untracked(*ep, &pattern::bytes(*sent, 100)) != Post::Full {
                    *sent += 1;
                }
                refusals += u32::from(*sent < EACH);
            }
            client.round();
            sent == [EACH; CONNECTIONS]
        });
        assert!(refusals > 0, "memory never ran out");
        wait::keep(Duration::from_millis(10), || _ = client.round());
        let messages = server.receive(CONNECTIONS * EACH as usize);
        for seed in 0..EACH {
            assert_eq!(
                messages.iter().filter(|bytes| **bytes == pattern::bytes(seed, 100)).count(),
                CONNECTIONS
            );
        }
    })
    .join();
}
