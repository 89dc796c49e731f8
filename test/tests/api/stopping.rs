//! Calls on borrowed memory that time out, fail or unwind. After each, nothing touches that memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::rig::*;

const BRIEF: Duration = Duration::from_millis(20);

/// Shows that a message for `TAG` finds no receive at `b`, as it would if one had been left behind.
fn assert_no_receive_is_left(pair: &Pair) {
    assert_eq!(pair.b.worker.load().operations, 0);
    pair.a.endpoint.try_send(TAG, b"late").unwrap();
    pair.until("an unmatched message", || pair.b.worker.probe(TAG).is_some());
}

#[apply(everywhere)]
fn a_receive_times_out_and_the_endpoint_goes_on(transport: Transport) {
    let pair = Pair::new(transport);
    let worker = &pair.b.worker;
    worker.set_timeout(Some(BRIEF));
    assert_eq!(worker.receive_blocking(TAG, &mut [0; 8]).unwrap_err().status(), Status::TimedOut);
    let failed = worker.receive(TAG, vec![1; 8]).wait().unwrap_err();
    assert_eq!((failed.status(), failed.buffer), (Status::TimedOut, vec![1; 8]));
    let mut buffer = [0; 8];
    let scope = worker.scope(|scope| worker.receive(TAG, scope.lend(&mut buffer)).detach());
    assert_eq!(scope.unwrap_err().status(), Status::TimedOut);
    assert_eq!(worker.progress_until(|| false).unwrap_err().status(), Status::TimedOut);
    assert_no_receive_is_left(&pair);
}

#[apply(everywhere)]
fn a_request_outlives_a_timeout_on_a_reference_to_it(transport: Transport) {
    let pair = Pair::new(transport);
    let mut receive = pair.b.worker.receive(TAG, vec![0; 8]);
    assert_eq!(pair.b.worker.block_on_timeout(BRIEF, &mut receive).unwrap_err().status(), Status::TimedOut);
    pair.a.endpoint.try_send(TAG, b"at last").unwrap();
    assert_eq!(pair.run(receive).unwrap().bytes(), b"at last");
}

#[apply(everywhere)]
fn a_send_to_a_peer_that_never_answers_times_out(transport: Transport) {
    let pair = Pair::unaided(transport);
    pair.a.worker.set_timeout(Some(BRIEF));
    let error = pair.a.endpoint.send_blocking(TAG, &vec![0; LONG][..]).unwrap_err();
    assert_eq!(error.status(), Status::TimedOut, "{error}");
    assert_eq!(pair.a.worker.load().operations, 0);
    assert_eq!(pair.a.endpoint.error().map(|error| error.status()), Some(Status::TimedOut));
}

#[apply(everywhere)]
fn a_receive_from_a_peer_that_stalls_part_of_the_way_times_out(transport: Transport) {
    let pair = Pair::<Single>::with(
        config(transport).with("RNDV_SCHEME", "copy").unwrap().with("STAND_IN", "n").unwrap(),
    );
    let _send = pair.a.endpoint.send(TAG, vec![0; LONG]);
    pair.until("the RTS", || pair.b.worker.probe(TAG).is_some());
    pair.b.worker.set_timeout(Some(BRIEF));
    let error = pair.b.worker.receive_blocking(TAG, &mut vec![0; LONG]).map(drop).unwrap_err();
    assert_eq!((error.status(), pair.b.worker.load().operations), (Status::TimedOut, 0), "{error}");
}

#[apply(everywhere)]
fn a_panic_in_a_handler_unwinds_a_blocking_call_only_after_its_receive_is_gone(transport: Transport) {
    let pair = Pair::new(transport);
    pair.b.worker.on_active(AmId(1), |_| panic!("in a handler")).unwrap();
    pair.run(pair.a.endpoint.send_active(AmId(1), [])).unwrap();
    assert!(
        catch_unwind(AssertUnwindSafe(|| pair.b.worker.receive_blocking(TAG, &mut [0; 8]).is_ok())).is_err()
    );
    assert_no_receive_is_left(&pair);
}

#[apply(everywhere)]
fn a_scope_that_fails_or_panics_stops_even_what_was_forgotten(transport: Transport) {
    let (pair, mut buffer) = (Pair::new(transport), [0; 8]);
    let worker = &pair.b.worker;
    let mut scope_ending = |end: fn() -> Result<()>| {
        worker.scope(|scope| {
            std::mem::forget(worker.receive(TAG, scope.lend(&mut buffer)));
            end()
        })
    };
    assert_eq!(scope_ending(|| Err(Status::Busy.into())).unwrap_err().status(), Status::Busy);
    assert!(catch_unwind(AssertUnwindSafe(|| scope_ending(|| panic!("in a scope")))).is_err());
    assert_no_receive_is_left(&pair);
    assert_eq!(buffer, [0; 8]);
}

#[apply(everywhere)]
fn a_scope_waits_for_a_forgotten_request_and_reports_a_detached_one(transport: Transport) {
    let (mut long, mut short) = (vec![0; LONG], [0; 2]);
    on_two_threads(
        config(transport),
        |side| {
            let scope = side.worker.scope(|scope| {
                std::mem::forget(side.worker.receive(Tag(1), scope.lend(&mut long)));
                side.worker.receive(Tag(2), scope.lend(&mut short)).detach()
            });
            assert_eq!(scope.unwrap_err().status(), Status::Truncated);
            pattern::check(1, LONG, &long);
        },
        |side| {
            side.endpoint.send_blocking(Tag(2), "too long").unwrap();
            side.endpoint.send_blocking(Tag(1), pattern::bytes(1, LONG)).unwrap();
        },
    );
}

#[test]
fn a_loan_is_refused_by_any_other_worker() {
    let (pair, mut buffer) = (Pair::new(Transport::Shm), [0; 8]);
    let scope = pair.a.worker.scope(|scope| pair.b.worker.receive(TAG, scope.lend(&mut buffer)).detach());
    assert_eq!(scope.unwrap_err().status(), Status::InvalidParam);
    assert_no_receive_is_left(&pair);
}
