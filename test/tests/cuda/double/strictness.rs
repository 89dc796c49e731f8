//! The double is as strict as the other tests take it to be.

use std::process::Stdio;

use rucx_test::cuda::{self, Kind, Memory};
use rucx_test::{Channel, Child, cu};

use crate::rig::alone;

/// Starts to copy one byte to `to`, and gives the stream.
fn start_copy(to: &Memory) -> usize {
    let mut stream = 0_usize;
    cu!(cuStreamCreate(&raw mut stream, 1_u32));
    cu!(cuMemcpyAsync(to.span().as_ptr(), c"!".as_ptr(), 1_usize, stream));
    stream
}

#[test]
fn touching_device_memory_or_freeing_it_under_a_copy_kills_the_process() {
    let bodies: [fn((), &mut Channel); 2] = [
        |(), _| {
            cuda::start();
            // SAFETY: it faults, which is the point.
            unsafe { Memory::new(Kind::Device, 1).span().as_ptr().read_volatile() };
        },
        |(), _| {
            cuda::start();
            start_copy(&Memory::new(Kind::Device, 1));
        },
    ];
    for body in bodies {
        assert_eq!(Child::spawn_with(|it| _ = it.stderr(Stdio::null()), (), body).exit_code(), None);
    }
}

#[test]
fn a_copy_ends_late_and_needs_a_context() {
    alone(|(), _| {
        cuda::start();
        let memory = Memory::of(Kind::Device, b"?");
        let stream = start_copy(&memory);
        assert_eq!(memory.read(), b"?");
        // SAFETY: that is its type.
        let synchronize = unsafe { cuda::function::<extern "C" fn(usize) -> u32>("cuStreamSynchronize") };
        assert_eq!(std::thread::spawn(move || synchronize(stream)).join().unwrap(), 201);
        assert_eq!((synchronize(stream), memory.read()), (0, b"!".to_vec()));
    });
}
