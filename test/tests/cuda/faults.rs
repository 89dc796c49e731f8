//! Peers that die, cancels, buffers that are freed and allocated again, and device memory running out.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::cuda::Kind::*;
use rucx_test::{assert_says, cu, pattern};
use ucp::raw::Posted;
use ucp::{MapOptions, Status};

use crate::each_way;
use crate::rig::{Buffer, Side, Way, in_pair};

fn long(side: &Side<'_>) -> usize {
    if side.way.is_emulated() { 16 << 20 } else { 64 << 20 }
}

/// Has the second process post its half of a transfer, make a little progress, and stop until it is killed.
fn start_and_die(side: &mut Side<'_>, posted: Result<Posted, Status>) -> Result<(), Status> {
    if !side.is_first() {
        (0..20).for_each(|_| _ = side.turn());
        // With the engine held, so that no stand-in goes on.
        side.channel().send(&());
        let _entered = side.engine();
        loop {
            std::thread::park();
        }
    }
    side.meet();
    side.child.as_mut().unwrap().kill();
    side.wait(posted)
}

#[apply(each_way)]
fn a_receive_whose_sender_is_killed_fails_or_has_every_byte(way: Way) {
    in_pair(way, |side| {
        let len = long(side);
        let buffer =
            if side.is_first() { side.room(&[Device], len) } else { side.pattern(&[Device], 1, len) };
        let posted = if side.is_first() {
            side.await_message();
            side.post_receive(&buffer)
        } else {
            side.post_send(&buffer)
        };
        side.meet();
        let (result, bytes) = (start_and_die(side, posted), buffer.read());
        let expected = pattern::bytes(1, len);
        let landed = bytes.iter().zip(&expected).take_while(|(got, wanted)| got == wanted).count();
        assert!(result.is_err() || landed == len, "a success with {landed} of {len} bytes");
        assert!(
            bytes[landed..].iter().all(|&byte| byte == Buffer::UNTOUCHED),
            "foreign bytes after {landed}"
        );
    });
}

#[apply(each_way)]
fn a_send_whose_receiver_is_killed_ends_and_lets_go_of_its_buffer(way: Way) {
    in_pair(way, |side| {
        // Into the host's memory, so that it is staged on each way.
        let buffer = side.pattern(&[if side.is_first() { Device } else { Host }], 1, long(side));
        let posted = if side.is_first() {
            side.post_send(&buffer)
        } else {
            side.await_message();
            side.post_receive(&buffer)
        };
        let result = start_and_die(side, posted);
        assert!(matches!(result, Ok(()) | Err(Status::ConnectionReset | Status::PeerTimeout)), "{result:?}");
        drop(buffer);
        side.get("the endpoint to fail", |node| node.flush().err());
    });
}

#[apply(each_way)]
fn a_cancelled_operation_touches_nothing_and_leaves_the_endpoint_usable(way: Way) {
    const LEN: usize = 5 << 20;
    in_pair(way, |side| {
        let buffer =
            if side.is_first() { side.pattern(&[Device], 1, LEN) } else { side.room(&[Device], LEN) };
        for is_senders_turn in [false, true] {
            if side.is_first() == is_senders_turn {
                let posted = match is_senders_turn {
                    true => side.post(|engine, to| engine.tag_send_sync(to, 1, buffer.source(), 0)),
                    false => side.post_receive(&buffer),
                };
                let Ok(Posted::Pending(id)) = posted else { panic!("{posted:?}") };
                (0..100).for_each(|_| _ = side.turn());
                side.engine().cancel(id);
                assert_eq!(side.wait(posted), Err(Status::Canceled));
            }
            side.meet();
        }
        assert!(side.is_first() || buffer.read().iter().all(|&byte| byte == Buffer::UNTOUCHED));
        drop(buffer);
        let buffer =
            if side.is_first() { side.pattern(&[Device], 2, LEN) } else { side.room(&[Device], LEN) };
        if side.is_first() { side.send(&buffer) } else { side.receive(&buffer) }.unwrap();
        pattern::check(2, LEN, &buffer.read());
    });
}

#[apply(each_way)]
fn a_buffer_that_is_freed_and_allocated_again_is_a_new_buffer(way: Way) {
    in_pair(way, |side| {
        let mut addresses = Vec::new();
        let kinds = [Device, Device, Device, Managed, Device, Mapped, Mapped, Pooled, Pooled, Device];
        for (seed, kind) in (0..).zip(kinds) {
            let len = (2 << 20) + seed as usize % 3 * 4096;
            let buffer =
                if side.is_first() { side.pattern(&[kind], seed, len) } else { side.room(&[Device], len) };
            if side.is_first() { side.send(&buffer) } else { side.receive(&buffer) }.unwrap();
            pattern::check(seed, len, &buffer.read());
            let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
            if let Some(key) = side.share(region.as_ref()) {
                buffer.write(&vec![0; len]);
                side.run(|engine, to| engine.get(to, &key, 0, buffer.sink(), 0)).unwrap();
                pattern::check(seed, len, &buffer.read());
            }
            side.meet();
            addresses.push(buffer.span().address());
        }
        addresses.sort_unstable();
        assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address was used again");
    });
}

#[apply(each_way)]
fn with_no_device_memory_left_an_allocation_says_so_and_a_message_is_right_or_fails(way: Way) {
    const LEN: usize = 1 << 20;
    in_pair(way, |side| {
        let buffer =
            if side.is_first() { side.pattern(&[Device], 1, LEN) } else { side.room(&[Device], LEN) };
        side.meet();
        let (mut free, mut total) = (0_usize, 0_usize);
        cu!(cuMemGetInfo_v2(&raw mut free, &raw mut total));
        let error = side.context.allocate(total + 1, MapOptions::new().gpu(0)).unwrap_err();
        assert_eq!(error.status(), Status::NoMemory);
        assert_says(&error, &["cannot allocate", "on GPU 0", "CUDA_ERROR_OUT_OF_MEMORY"]);
        let (mut ballast, mut len) = (Vec::new(), if side.is_first() { 0 } else { free });
        while len >= 4096 {
            match side.context.allocate(len, MapOptions::new().gpu(0)) {
                Ok(region) => ballast.push(region),
                Err(_) => len /= 2,
            }
        }
        side.meet();
        let result = if side.is_first() { side.send(&buffer) } else { side.receive(&buffer) };
        result.map_or_else(
            |status| assert_eq!(status, Status::NoMemory),
            |()| pattern::check(1, LEN, &buffer.read()),
        );
        drop(ballast);
    });
}
