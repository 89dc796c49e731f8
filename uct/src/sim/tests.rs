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

    /// With no `Full` that has no reason, and this chance of `InFlight`.
    fn steady(profile: Profile, in_flight_rate: f64) -> Self {
        Self::new(1, Profile { full_rate: 0.0, in_flight_rate, ..profile })
    }

    fn round(&mut self) {
        for (iface, seen) in self.ifaces.iter_mut().zip(&mut self.seen) {
            while let Some(event) = iface.poll() {
                match event {
                    Event::Message { data, .. } => seen.push(Seen::Message(data.into())),
                    Event::Completed { result, .. } => seen.push(Seen::Completed(result)),
                    Event::Ended { error, .. } => seen.push(Seen::Ended(error.map(ucs::Error::status))),
                    _ => {}
                }
            }
        }
    }

    fn settle(&mut self) {
        (0..50).for_each(|_| self.round());
    }

    fn send(&mut self) -> Result<Post, Status> {
        self.ifaces[0].ep(self.ep).send(1, Token(1), |_| 0)
    }

    fn reconnect(&mut self) {
        self.ep = self.ifaces[0].connect(&self.ifaces[1].address(), b"").unwrap();
        self.seen = Default::default();
        self.settle();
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
    assert_eq!(pair.send(), Ok(Post::Full));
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
    // SAFETY: as above.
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
