//! What the simulation offers beyond the contracts: repeatable histories, faults, and catching misuse.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::mem::{Access, Span};

use super::*;
use crate::{
    AnyIface, Ep, EpId, Event, Iface, IfaceParams, Local, Md, Post, RegisterFlags, RegisterRequest,
    Registration, Remote, Token,
};

#[derive(Debug, PartialEq)]
enum Seen {
    Message(Vec<u8>),
    Completed(Result<u64, Status>),
    Silent,
    Ended(Option<Status>),
}

struct Pair {
    network: Network,
    domains: [Arc<Domain>; 2],
    ifaces: [AnyIface; 2],
    ep: EpId,
    seen: [Vec<Seen>; 2],
}

impl Pair {
    fn new(seed: u64, profile: Profile) -> Self {
        let network = Network::new(seed);
        let domains = [(); 2].map(|()| network.domain(profile.clone()));
        let open = |domain: &Arc<Domain>| domain.open_iface(&domain.resources()[0], &IfaceParams::default());
        let [mut client, server] = domains.each_ref().map(|domain| open(domain).unwrap());
        let ep = client.connect(&server.address(), b"").unwrap();
        let mut pair = Self { network, domains, ifaces: [client, server], ep, seen: Default::default() };
        pair.settle();
        pair
    }

    /// With no `Full` that has no reason, no early completion, and this chance of `InFlight`.
    fn steady(profile: Profile, in_flight_rate: f64) -> Self {
        Self::new(1, Profile { full_rate: 0.0, early_rate: 0.0, in_flight_rate, ..profile })
    }

    fn round(&mut self) {
        for (iface, seen) in self.ifaces.iter_mut().zip(&mut self.seen) {
            while let Some(event) = iface.poll() {
                match event {
                    Event::Message { data, .. } => seen.push(Seen::Message(data.into())),
                    Event::Completed { result, .. } => seen.push(Seen::Completed(result)),
                    Event::Ended { error, .. } => seen.push(Seen::Ended(error.map(ucs::Error::status))),
                    Event::Silent { .. } => seen.push(Seen::Silent),
                    _ => {}
                }
            }
        }
    }

    fn settle(&mut self) {
        (0..100).for_each(|_| self.round());
    }

    fn send(&mut self) -> Result<Post, Status> {
        self.ifaces[0].ep(self.ep).send(1, Token(1), |_| 0)
    }

    fn reconnect(&mut self) {
        self.ep = self.ifaces[0].connect(&self.ifaces[1].address(), b"").unwrap();
        self.seen = Default::default();
        self.settle();
    }

    fn count(&self, side: usize, is_it: impl Fn(&Seen) -> bool) -> usize {
        self.seen[side].iter().filter(|seen| is_it(seen)).count()
    }

    fn register(&self, memory: &[u8]) -> ucs::Result<Registration> {
        let request = RegisterRequest::new(Access::LOCAL_READ, RegisterFlags::empty());
        // SAFETY: each test's memory outlives its posts.
        unsafe { self.domains[0].register(Span::of(memory), request) }
    }
}

#[test]
fn one_seed_gives_one_history_and_faults_strike_at_their_rates() {
    let history = |seed| {
        let mut pair = Pair::new(seed, Profile::verbs());
        pair.network.set_faults(Faults { link_break: 0.01, kill: 0.01, ..Faults::default() });
        let mut answers = Vec::new();
        for _ in 0..600 {
            answers.push(pair.send());
            pair.round();
        }
        (answers, pair.seen, pair.ifaces[0].address())
    };
    assert_eq!(history(3), history(3));
    let histories: Vec<_> = (0..20).map(history).collect();
    assert_ne!(histories[0], histories[1]);
    for answer in [Post::Done, Post::InFlight, Post::Full] {
        assert!(histories.iter().any(|(answers, ..)| answers[..5].contains(&Ok(answer))));
    }
    for status in [Status::PeerTimeout, Status::ConnectionReset] {
        assert!(histories.iter().any(|(_, seen, _)| seen[1].last() == Some(&Seen::Ended(Some(status)))));
    }
}

#[test]
fn a_partition_loses_what_is_on_its_way_and_lasts_until_it_is_healed() {
    let mut pair = Pair::steady(Profile::stream(), 1.0);
    assert_eq!(pair.send(), Ok(Post::InFlight));
    pair.network.partition(&pair.domains[1], &pair.domains[0]);
    pair.settle();
    let ended = || Seen::Ended(Some(Status::PeerTimeout));
    assert_eq!(pair.seen, [vec![Seen::Completed(Err(Status::PeerTimeout)), ended()], vec![ended()]]);
    pair.reconnect();
    assert_eq!(pair.seen[0], [Seen::Ended(Some(Status::Unreachable))]);
    pair.network.heal();
    pair.reconnect();
    assert_eq!(pair.send(), Ok(Post::InFlight));
}

#[test]
fn a_killed_interface_delivers_what_it_was_told_was_sent() {
    let mut pair = Pair::steady(Profile::shared(), 0.0);
    assert_eq!(pair.send(), Ok(Post::Done));
    pair.domains[0].kill();
    pair.settle();
    assert_eq!(pair.seen[1], [Seen::Message(vec![]), Seen::Ended(Some(Status::ConnectionReset))]);
}

#[test]
fn a_buffer_that_is_reused_or_deregistered_too_early_shows() {
    let mut pair = Pair::steady(Profile::verbs(), 0.0);
    let mut memory = vec![1; 100];
    let registration = pair.register(&memory).unwrap();
    let payload = Local::new(Span::of_mut(&mut memory), registration.local_key.at(0).map(|(word, _)| word));
    // SAFETY: the memory lives throughout, and the simulated device reads it only while it is polled.
    let post = |pair: &mut Pair| unsafe { pair.ifaces[0].ep(pair.ep).send_zcopy(b"", payload, Token(1)) };
    assert_eq!(post(&mut pair), Ok(Post::InFlight));
    // SAFETY: the memory is live, and the simulated device reads it only while it is polled.
    unsafe { payload.span.as_mut_slice() }.fill(2);
    pair.settle();
    assert_eq!(pair.seen[1], [Seen::Message(vec![2; 100])]);

    assert_eq!(post(&mut pair), Ok(Post::InFlight));
    drop(registration);
    pair.settle();
    assert_eq!(
        pair.seen[0][1..],
        [Seen::Completed(Err(Status::InvalidAddress)), Seen::Ended(Some(Status::Io))]
    );
    assert_eq!(pair.network.violations().len(), 1);
}

#[test]
fn registrations_come_in_chunks_and_fail_on_demand_or_at_the_limit() {
    let pair = Pair::steady(Profile { key_chunk: 400, registration_limit: 1500, ..Profile::verbs() }, 0.0);
    let memory = [0; 1000];
    let registration = pair.register(&memory).unwrap();
    let words = [0, 399, 400].map(|at| registration.local_key.at(memory.as_ptr() as u64 + at).unwrap().0);
    assert!(words[0] == words[1] && words[1] != words[2]);
    assert_eq!(pair.register(&memory).unwrap_err().status(), Status::NoMemory);
    drop(registration);
    assert_eq!(pair.domains[0].registered_bytes(), 0);
    pair.domains[0].fail_registrations(true);
    pair.register(&memory).unwrap_err();
    assert_eq!(pair.domains[0].counters().failures, 2);
}

#[test]
fn refused_rma_touches_nothing_and_leaves_the_endpoint_working() {
    let mut pair = Pair::steady(Profile::shared(), 1.0);
    pair.domains[0].refuse_rma(true);
    let mut target = [0; 8];
    let remote = Remote { address: target.as_mut_ptr() as u64, key: 0 };
    // SAFETY: both arrays outlive the post.
    let answer =
        unsafe { pair.ifaces[0].ep(pair.ep).put(Local::new(Span::of(&[1; 8]), None), remote, Token(1)) };
    assert_eq!(answer, Ok(Post::InFlight));
    pair.settle();
    assert_eq!((&pair.seen[0][..], target), (&[Seen::Completed(Err(Status::Unsupported))][..], [0; 8]));
    assert_eq!(pair.send(), Ok(Post::InFlight));
}

const SLOWEST: Duration = Duration::from_secs(1000);

/// A stream whose wires take far longer than a round, with a second connection, and one send complete on each.
fn two_sends_on_the_wire(seed: u64) -> Pair {
    let transit = SLOWEST;
    let mut pair =
        Pair::new(seed, Profile { transit, full_rate: 0.0, in_flight_rate: 1.0, ..Profile::stream() });
    let second = pair.ifaces[0].connect(&pair.ifaces[1].address(), b"").unwrap();
    pair.network.advance(2 * transit);
    for (byte, ep) in [(1, pair.ep), (2, second)] {
        // SAFETY: the payload is empty.
        let post =
            unsafe { pair.ifaces[0].ep(ep).send_zcopy(&[byte], Local::new(Span::EMPTY, None), Token(1)) };
        assert_eq!(post, Ok(Post::InFlight));
    }
    pair.settle();
    assert_eq!(pair.seen, [vec![Seen::Completed(Ok(0)), Seen::Completed(Ok(0))], vec![]]);
    pair
}

#[test]
fn a_completed_send_is_lost_if_its_link_then_breaks() {
    let mut pair = two_sends_on_the_wire(1);
    pair.network.break_one_link(&pair.domains[0], &pair.domains[1]);
    while pair.network.advance_to_next(SLOWEST) {}
    pair.settle();
    assert_eq!(pair.count(1, |seen| matches!(seen, Seen::Message(_))), 1);
    assert_eq!(pair.count(1, |seen| *seen == Seen::Ended(Some(Status::PeerTimeout))), 1);
}

#[test]
fn a_dropped_interface_delivers_each_lane_at_its_own_pace() {
    let history = |seed| {
        let mut pair = two_sends_on_the_wire(seed);
        let domain = &pair.domains[0];
        pair.ifaces[0] = domain.open_iface(&domain.resources()[0], &IfaceParams::default()).unwrap();
        while pair.network.advance_to_next(SLOWEST) {
            pair.settle();
        }
        assert_eq!(pair.count(1, |seen| matches!(seen, Seen::Message(_))), 2);
        assert_eq!(pair.network.connection_ends(), 0);
        std::mem::take(&mut pair.seen[1])
    };
    let histories = Vec::from_iter((1..8).map(history));
    let ended = || Seen::Ended(Some(Status::ConnectionReset));
    for [first, second] in [[1, 2], [2, 1]] {
        let overtaken = vec![Seen::Message(vec![first]), ended(), Seen::Message(vec![second]), ended()];
        assert!(histories.contains(&overtaken), "{histories:?}");
    }
}

#[test]
fn a_break_can_leave_a_body_half_placed() {
    let outcome = |seed| {
        let mut pair = Pair::new(seed, Profile { full_rate: 0.0, ..Profile::stream() });
        let (source, mut target) = (vec![1; 10_000], vec![0; 10_000]);
        // SAFETY: the source outlives the post.
        _ = unsafe {
            pair.ifaces[0].ep(pair.ep).send_zcopy(b"", Local::new(Span::of(&source), None), Token(1))
        };
        let (ep, rest) = loop {
            if let Some(Event::Message { ep, rest, .. }) = pair.ifaces[1].poll() {
                break (ep, rest);
            }
        };
        pair.network.break_links(&pair.domains[0], &pair.domains[1]);
        let room = Local::new(Span::of_mut(&mut target[..rest]), None);
        // SAFETY: the target is left alone until the post has completed.
        assert_eq!(unsafe { pair.ifaces[1].ep(ep).receive_rest(room, Token(1)) }, Ok(Post::InFlight));
        pair.settle();
        (pair.seen[1].remove(0), target[0], target[rest - 1])
    };
    let outcomes = Vec::from_iter((0..10).map(outcome));
    assert!(outcomes.contains(&(Seen::Completed(Ok(0)), 1, 1)));
    assert!(outcomes.contains(&(Seen::Completed(Err(Status::PeerTimeout)), 1, 0)));
}

#[test]
fn a_stopped_datagram_peer_is_silent_until_a_message_waits_for_it() {
    let mut pair = Pair::steady(Profile::datagram(), 0.0);
    let wait = |pair: &mut Pair| {
        pair.network.advance(IfaceParams::default().peer_timeout);
        pair.settle();
    };
    pair.domains[1].stop(true);
    (0..2).for_each(|_| wait(&mut pair));
    pair.domains[1].stop(false);
    wait(&mut pair);
    assert_eq!(pair.seen, [vec![Seen::Silent, Seen::Silent], vec![]]);

    pair.domains[1].stop(true);
    assert_eq!(pair.send(), Ok(Post::Done));
    wait(&mut pair);
    assert_eq!(pair.seen[0][2..], [Seen::Ended(Some(Status::PeerTimeout))]);
}
