//! The driver's errors: each is reported, or made up for by staging, and none is a success with wrong bytes.

use rstest::rstest;
use rucx_test::cuda::Kind::*;
use rucx_test::cuda::{self, Memory, count};
use rucx_test::{assert_says, pattern};
use ucp::{Context, MapOptions, Status};

use super::{ILLEGAL_ADDRESS, MAP_FAILED, OUT_OF_MEMORY};
use crate::rig::{Side, Way, alone, in_pair};

const LEN: usize = 5 << 20;

/// Sends a message after `prepare`. A side that hears of a success has the right bytes.
fn exchange(side: &mut Side<'_>, seed: u64, prepare: impl FnOnce()) -> Result<(), Status> {
    let buffer = if side.is_first() { side.pattern(&[Device], seed, LEN) } else { side.room(&[Device], LEN) };
    prepare();
    let result = if side.is_first() { side.send(&buffer) } else { side.receive(&buffer) };
    assert_eq!(count("copies in flight"), 0);
    result.inspect(|()| pattern::check(seed, LEN, &buffer.read()))
}

#[rstest]
fn a_staged_copy_that_fails_fails_its_message_and_no_other(
    #[values(Way::ShmStaged, Way::Tcp, Way::Rc)] way: Way,
) {
    in_pair(way, |side| {
        let faults = [
            ("cuEventCreate", 0, OUT_OF_MEMORY, Status::NoMemory),
            ("cuMemcpyAsync", 0, OUT_OF_MEMORY, Status::NoMemory),
            ("cuMemcpyAsync", 6, ILLEGAL_ADDRESS, Status::Io),
            ("cuEventRecord", 2, ILLEGAL_ADDRESS, Status::Io),
            ("cuEventQuery", 7, ILLEGAL_ADDRESS, Status::Io),
        ];
        for (seed, (call, skip, code, status)) in (0..).zip(faults) {
            for fails_at_sender in [true, false] {
                let is_faulty = side.is_first() == fails_at_sender;
                let result = exchange(side, seed, || cuda::fail(call, skip, is_faulty.into(), code));
                // A sender's part is over once its bytes have left.
                let expected = if side.is_first() && !is_faulty { Ok(()) } else { Err(status) };
                assert_eq!(result, expected, "{call} after {skip}");
            }
        }
        exchange(side, 99, || ()).unwrap();
    });
}

#[test]
fn a_copy_by_ipc_that_fails_on_its_way_fails_both_sides() {
    in_pair(Way::Shm, |side| {
        assert_eq!(exchange(side, 1, || cuda::fail("cuEventQuery", 0, 1, ILLEGAL_ADDRESS)), Err(Status::Io));
    });
}

#[test]
fn where_ipc_or_pinning_is_refused_the_bytes_are_staged() {
    in_pair(Way::Shm, |side| {
        cuda::fail("cuMemHostRegister_v2", 0, u64::MAX, OUT_OF_MEMORY);
        let refusals = ["cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemGetAddressRange_v2"];
        for (seed, (call, code)) in
            (0..).zip(refusals.into_iter().zip([MAP_FAILED, OUT_OF_MEMORY, MAP_FAILED]))
        {
            cuda::fail(call, 0, u64::MAX, code);
            exchange(side, seed, || ()).unwrap();
            let buffer = side.pattern(&[Device], side.is_first().into(), LEN);
            let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
            if let Some(key) = side.share(region.as_ref()) {
                for _ in 0..3 {
                    side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0))
                        .and(side.flush())
                        .unwrap();
                }
            }
            side.meet();
            pattern::check(1, LEN, &buffer.read());
            cuda::fail(call, 0, 0, code);
        }
        assert_eq!(["copies between devices", "open handles", "pinned ranges"].map(count), [0; 3]);
        assert!(count("pageable copies") > 0);
    });
}

#[test]
fn a_put_or_get_whose_copy_fails_at_the_owner_is_reported_to_its_peer() {
    in_pair(Way::Tcp, |side| {
        let buffer = side.room(&[if side.is_first() { Host } else { Device }], LEN);
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        cuda::fail("cuEventQuery", 0, u64::MAX, ILLEGAL_ADDRESS);
        if let Some(key) = side.share(region.as_ref()) {
            assert_eq!(
                side.run(|it, to| it.put(to, &key, 0, buffer.source(), 0)).and(side.flush()),
                Err(Status::Io)
            );
            assert_eq!(side.run(|it, to| it.get(to, &key, 0, buffer.sink(), 0)), Err(Status::Io));
        }
        side.meet();
    });
}

#[test]
fn a_driver_that_fails_refuses_its_own_memory_and_leaves_the_hosts_alone() {
    alone(|(), _| {
        cuda::start();
        let context = Context::builder().config(Way::Tcp.config()).build().unwrap();
        let (host, device) = (Memory::new(Host, 8), Memory::new(Device, 8));
        cuda::fail("cuStreamCreate", 1, 1, OUT_OF_MEMORY);
        let error = context.locate(&[device.span()], None).unwrap_err();
        assert_eq!((error.status(), count("streams")), (Status::NoMemory, 0));
        assert_says(&error, &["cuStreamCreate failed with CUDA_ERROR_OUT_OF_MEMORY"]);
        assert!(context.locate(&[device.span()], None).unwrap().is_some());

        cuda::fail("cuPointerGetAttributes", 0, u64::MAX, ILLEGAL_ADDRESS);
        assert!(context.locate(&[host.span()], None).unwrap().is_none());
        assert_says(&context.locate(&[device.span()], None).unwrap_err(), &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    });
}
