//! Lost handshakes, dead links and failing devices, on the fake.

use std::time::Instant;

use rstest::rstest;
use rucx_test::{assert_says, wait};
use ucs::Status;
use ucs::mem::Access;
use uct::ib::fake::Card;
use uct::{Arm, Ep, Iface, Local, RegisterFlags, Transport};

use crate::pages::Pages;
use crate::rig::{
    CONNECTIONS, DATAGRAMS, RcNode, Settings, Strict, TIMEOUT, local, open_with, register, remote,
};

#[test]
fn each_request_makes_one_connection_though_datagrams_are_lost() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[("RC_FC_WND_SIZE", "4")]);
    fabric.lose_datagrams(0.2);
    let eps = Vec::from_iter((0..100).map(|_| a.connect(&b.iface.address(), b"").unwrap()));
    for seed in 0..100 {
        let ep = b.accept();
        b.send(ep, seed, 8);
    }
    a.get("a message on each", |a| (a.messages.len() == 100).then_some(()));
    assert!(eps.iter().all(|&ep| a.messages.iter().any(|&(from, _)| from == ep)));
    assert_eq!(fabric.paths().len(), 200);
}

#[test]
fn a_peer_that_is_out_of_queue_pairs_refuses_and_then_recovers() {
    let fabric = Strict::default();
    let mut small = Card::infiniband("b", 2);
    small.max_qp = 2;
    let (mut a, mut b) = (fabric.node(Card::infiniband("a", 1), &[]), fabric.node(small, &[]));
    let (first, accepted) = a.link(&mut b);
    let second = a.connect(&b.iface.address(), b"").unwrap();
    let error = a.failure(second);
    assert_eq!(error.status(), Status::Unreachable);
    assert_says(&error, &["a:1 cannot connect to", "LID 2", "could not make a queue pair"]);

    let objects = fabric.objects();
    a.close(first);
    assert_says(&b.failure(accepted), &["the peer closed"]);
    wait::until("both queue pairs to go", || {
        [&mut a, &mut b].into_iter().for_each(|node| _ = node.round());
        fabric.objects() <= objects - 2
    });
    a.link(&mut b);
}

#[test]
fn an_idle_endpoint_ends_when_its_link_does_and_each_end_tells_what_it_knows() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, theirs) = a.link(&mut b);
    fabric.set_port("a", 1, false);
    let (here, there, host) = (a.failure(ours), b.failure(theirs), ucs::sys::host::name());
    assert_eq!((here.status(), here.vendor_code()), (Status::PeerTimeout, 0x81));
    assert_says(&here, &["a:1 to", &host, "LID 2", "vendor code 0x81", "the local port is down"]);
    assert_says(&there, &["b:1 to", "LID 1", "the network drops its packets"]);

    fabric.set_port("a", 1, true);
    a.link(&mut b);
}

#[test]
fn the_two_ticks_that_find_a_silent_peer_and_the_cards_retries_fit_in_the_timeout() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    a.link(&mut b);
    let first = a.get("a tick to be set", |a| a.iface.deadline());
    let second = a.get("the next tick", |a| a.iface.deadline().filter(|&next| next > first));
    // A delay here can only make it seem shorter.
    let tick = second.saturating_duration_since(Instant::now());
    let retries = Vec::from_iter(fabric.paths().iter().map(|path| path.retry_time));
    assert!(
        retries.len() == 2 && retries.iter().all(|&time| 2 * tick + time < TIMEOUT),
        "{tick:?}, {retries:?}"
    );
}

#[test]
fn a_severed_queue_pair_is_reported_by_the_device_and_fails_what_it_held() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, theirs) = a.link(&mut b);
    fabric.hold(true);
    a.send(ours, 3, 100);
    let flush = a.post(ours, |ep, token| ep.flush(token));
    a.iface.ep(ours).sever();
    assert_eq!(a.counter("failed_queue_pairs"), 0);
    assert_says(&a.failure(ours), &["a:1 to", "queue pair"]);
    assert_eq!((a.finish(flush), a.counter("failed_queue_pairs")), (Err(Status::Io), 1));
    fabric.hold(false);
    assert_says(&b.failure(theirs), &["transport retries exceeded"]);
}

#[test]
fn a_port_that_comes_back_at_once_ends_nothing() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, theirs) = a.link(&mut b);
    [false, true].into_iter().for_each(|up| fabric.set_port("a", 1, up));
    a.link(&mut b);
    a.send(ours, 3, 100);
    b.expect(theirs, 3, 100);
}

#[test]
fn a_fatal_queue_pair_event_wakes_a_sleeper_and_ends_only_its_endpoint() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let [(doomed, _), (spared, theirs)] = [a.link(&mut b), a.link(&mut b)];
    a.get("nothing to do", |a| (a.iface.arm().unwrap() == Arm::Armed).then_some(()));
    fabric.break_queue_pair("a");
    assert!(wait::is_readable(a.iface.fd().unwrap(), wait::DEADLINE));
    assert_says(&a.failure(doomed), &["a:1 to", "fatal queue pair error"]);
    a.send(spared, 3, 100);
    b.expect(theirs, 3, 100);
}

#[test]
fn a_dead_device_fails_every_post_though_it_completes_none() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let ((ep, _), pages) = (a.link(&mut b), Pages::new(1, 4096));
    let registration = register(&*a.md, pages.0, Access::LOCAL_READ, RegisterFlags::EXACT).unwrap();
    fabric.hold(true);
    // SAFETY: the pages outlive the post.
    let send = a.post(ep, |ep, token| unsafe { ep.send_zcopy(b"", local(pages.0, &registration), token) });
    let flush = a.post(ep, |ep, token| ep.flush(token));
    fabric.break_card("a");
    assert_says(&a.failure(ep), &["a:1 to", "the device has failed"]);
    assert_eq!([send, flush].map(|token| a.results[&token]), [Err(Status::ConnectionReset); 2]);
    assert_says(&a.connect(&b.iface.address(), b"").unwrap_err(), &["the device has failed"]);
    fabric.hold(false);
}

#[test]
fn a_copied_put_without_the_right_fails_the_next_flush_and_both_ends_say_why() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let ((ours, theirs), pages) = (a.link(&mut b), Pages::new(1, 4096));
    let registration = register(&*b.md, pages.0, Access::REMOTE_READ, RegisterFlags::EXACT).unwrap();
    let source = Local::new(ucs::mem::Span::of(b"intruder"), None);
    fabric.hold(true);
    let target = remote(pages.0, &registration);
    // SAFETY: the source is static.
    let put = a.run(ours, |ep, token| unsafe { ep.put(source, target, token) });
    assert_eq!(put, Ok(0));
    let flush = a.post(ours, |ep, token| ep.flush(token));
    fabric.hold(false);
    assert_eq!(a.finish(flush), Err(Status::InvalidAddress));
    assert_says(&a.failure(ours), &["remote access error", "the key does not give this right"]);
    assert_says(&b.failure(theirs), &["the peer tried to reach memory"]);
    pages.check(1);
}

#[test]
fn endpoints_that_come_and_go_leave_no_object_and_lose_no_receive_buffer() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[("RC_RX_QUEUE_LEN", "16")]);
    // Each port keeps its last address handle to the other.
    let objects = fabric.objects() + 2;
    for _ in 0..100 {
        let (ours, theirs) = a.link(&mut b);
        // These are still in the completion queue when their endpoint is closed.
        (0..3).for_each(|seed| b.send(theirs, seed, 8));
        a.close(ours);
        assert!(a.end(ours).is_none());
        b.failure(theirs);
    }
    wait::until("the queue pairs to go", || {
        [&mut a, &mut b].into_iter().for_each(|node| _ = node.round());
        fabric.objects() <= objects
    });
}

#[rstest]
fn a_poll_that_the_device_refuses_ends_the_endpoints_in_that_round(
    #[values(CONNECTIONS, DATAGRAMS)] transport: Transport,
) {
    let fabric = Strict::default();
    let [mut a, mut b] =
        [("a", 1), ("b", 2)].map(|(name, lid)| fabric.node_on(transport, Card::infiniband(name, lid)));
    let (ep, _) = a.link(&mut b);
    fabric.refuse_polls("a");
    a.round();
    let error = a.ended[&ep].clone().unwrap();
    assert_eq!(error.status(), Status::Io);
    assert_says(&error, &["a:1 to", "cannot poll its completion queue"]);
    assert_says(&a.connect(&b.iface.address(), b"").unwrap_err(), &["cannot poll"]);
}

#[rstest]
#[case::by_default(&[], (8590, 7, 13))]
#[case::as_set(&[("RC_TIMEOUT", "16ms"), ("RC_RETRY_COUNT", "2"), ("RC_RNR_TIMEOUT", "80us")], (50, 2, 6))]
#[case::as_set_for_ucx(&[("RC_TIMEOUT", "4s"), ("RC_RETRY_COUNT", "100")], (34_360, 7, 13))]
fn however_long_the_peer_timeout_the_cards_retries_are(
    #[case] settings: Settings<'_>,
    #[case] expected: (u128, u8, u8),
) {
    let fabric = Strict::default();
    let open = |name, lid| open_with(fabric.domain(Card::infiniband(name, lid), settings), 0, TIMEOUT * 1000);
    let (mut a, mut b) = (open("a", 1), open("b", 2));
    a.link(&mut b);
    let path = fabric.paths()[0];
    assert_eq!(((path.retry_time.as_micros() + 500) / 1000, path.retries, path.not_ready_pause), expected);
}
