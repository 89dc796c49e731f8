//! Rights, fallbacks, paging and chunks, on the fake, which shows the flags that each region got.

use std::ops::RangeInclusive;

use rstest::rstest;
use rucx_test::{Child, assert_says, pattern};
use ucs::Status;
use ucs::mem::Access;
use uct::ib::fake::{Card, Paging};
use uct::{Ep, RegisterFlags, RegisterRequest};

use crate::pages::Pages;
use crate::rig::{RcNode, Settings, Strict, local, open, register, remote};

const READ: Access = Access::LOCAL_READ;
const WRITE: Access = Access::LOCAL_WRITE;
const PLAIN: RegisterFlags = RegisterFlags::empty();
const MIB: usize = 1 << 20;

fn card(paging: Paging) -> Card {
    let mut card = Card::infiniband("a", 1);
    card.paging = paging;
    card
}

#[rstest]
#[case::a_send_source(READ, READ)]
#[case::a_rendezvous_source(Access::REMOTE_READ, READ | Access::REMOTE_READ)]
#[case::a_receive_target(WRITE, READ | WRITE)]
#[case::remote_write(Access::REMOTE_WRITE, READ | WRITE | Access::REMOTE_WRITE)]
#[case::remote_atomics(Access::REMOTE_ATOMIC, READ | WRITE | Access::REMOTE_ATOMIC)]
fn the_device_is_given_the_least_rights_that_verbs_allows_for(#[case] asked: Access, #[case] given: Access) {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let md = fabric.domain(card(Paging::Pinned), &[]);
    let registration = register(&*md, pages.0, asked, PLAIN).unwrap();
    assert_eq!((registration.granted, fabric.regions()[0].access), (given, given));
}

#[rstest]
#[case::on_request(READ | Access::REMOTE_READ, RegisterFlags::EXACT)]
#[case::for_remote_write(Access::REMOTE_WRITE, PLAIN)]
#[case::for_remote_atomics(Access::REMOTE_ATOMIC, PLAIN)]
fn a_key_is_exact_and_dies_with_its_registration(#[case] rights: Access, #[case] flags: RegisterFlags) {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let (md, span) = (fabric.domain(card(Paging::Everything), &[]), pages.0.slice(8, 100));
    let registration = register(&*md, span, rights, flags).unwrap();
    assert_eq!(Vec::from_iter(fabric.regions().iter().map(|region| region.span)), [span]);
    drop(registration);
    assert_eq!(fabric.regions(), []);
}

#[test]
fn a_desired_right_is_dropped_and_a_required_one_never() {
    let (fabric, pages) = (Strict::default(), Pages::read_only(1, 8192));
    let md = fabric.domain(card(Paging::Pinned), &[]);
    let mut request = RegisterRequest::new(Access::REMOTE_READ, RegisterFlags::EXACT);
    request.desired = Access::WRITING;
    // SAFETY: nothing is transferred.
    assert_eq!(unsafe { md.register(pages.0, request) }.unwrap().granted, READ | Access::REMOTE_READ);
    assert_eq!((md.counters().failures, md.counters().registrations), (1, 1));

    let error = register(&*md, pages.0, WRITE, PLAIN).unwrap_err();
    assert_eq!(error.status(), Status::InvalidAddress);
    assert_says(&error, &["8192 bytes", "mapped and writable"]);
}

#[rstest]
#[case::on_request(RegisterFlags::RELAXED_ORDERING, &[], true)]
#[case::never_unasked(PLAIN, &[("IB_PCI_RELAXED_ORDERING", "yes")], false)]
#[case::never_when_turned_off(RegisterFlags::RELAXED_ORDERING, &[("IB_PCI_RELAXED_ORDERING", "no")], false)]
fn ordering_is_relaxed(#[case] flags: RegisterFlags, #[case] settings: Settings<'_>, #[case] relaxed: bool) {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let md = fabric.domain(card(Paging::Pinned), settings);
    let registration = register(&*md, pages.0, WRITE, flags).unwrap();
    assert_eq!((registration.relaxed_ordering, fabric.regions()[0].relaxed_ordering), (relaxed, relaxed));
}

#[test]
fn a_cached_region_with_relaxed_ordering_does_not_answer_a_request_without() {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let md = fabric.domain(card(Paging::Pinned), &[]);
    let relaxed = register(&*md, pages.0, WRITE, RegisterFlags::RELAXED_ORDERING).unwrap();
    assert_ne!(register(&*md, pages.0, WRITE, PLAIN).unwrap().local_key, relaxed.local_key);
}

#[rstest]
#[case::where_the_device_has_it(Paging::Ranges, Access::REMOTE_WRITE, &[], true)]
#[case::not_where_it_lacks_it(Paging::Pinned, Access::REMOTE_WRITE, &[], false)]
#[case::not_where_it_refuses(Paging::Refused, WRITE, &[], false)]
#[case::not_for_atomics_that_need_pinning(Paging::Ranges, Access::REMOTE_ATOMIC, &[], false)]
#[case::not_when_turned_off(Paging::Everything, WRITE, &[("IB_ODP", "no")], false)]
fn a_request_for_on_demand_paging_gets_it(
    #[case] paging: Paging,
    #[case] rights: Access,
    #[case] settings: Settings<'_>,
    #[case] on_demand: bool,
) {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let md = fabric.domain(card(paging), settings);
    let _registration = register(&*md, pages.0, rights, RegisterFlags::ON_DEMAND).unwrap();
    assert_eq!(
        Vec::from_iter(fabric.regions().iter().map(|region| (region.span, region.on_demand))),
        [(pages.0, on_demand)]
    );
}

#[test]
fn the_whole_address_space_is_not_registered_unasked() {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let _registration =
        register(&*fabric.domain(card(Paging::Everything), &[]), pages.0, READ, PLAIN).unwrap();
    assert_eq!(Vec::from_iter(fabric.regions().iter().map(|it| (it.span, it.on_demand))), [(pages.0, false)]);
}

#[rstest]
fn the_setting_decides_on_relaxed_ordering_where_a_request_leaves_that_open(
    #[values("yes", "no")] setting: &str,
) {
    let (fabric, pages) = (Strict::default(), Pages::new(1, 8192));
    let md = fabric.domain(card(Paging::Pinned), &[("IB_PCI_RELAXED_ORDERING", setting)]);
    let registration = register(&*md, pages.0, WRITE, RegisterFlags::RELAXED_IF_CONFIGURED).unwrap();
    assert_eq!(registration.relaxed_ordering, setting == "yes");
}

#[test]
fn the_whole_address_space_is_registered_once_for_each_set_of_local_rights() {
    let fabric = Strict::default();
    let (mut a, mut b) = (
        fabric.node(card(Paging::Everything), &[("IB_ODP", "yes")]),
        fabric.node(Card::infiniband("b", 2), &[]),
    );
    let (ours, theirs) = a.link(&mut b);
    for seed in 0..10 {
        let pages = Pages::new(seed, 4096);
        assert_eq!(register(&*a.md, pages.0, WRITE, PLAIN).unwrap().granted, READ | WRITE);
        let source = register(&*a.md, pages.0, READ, PLAIN).unwrap();
        assert_eq!(source.granted, READ);
        // SAFETY: the pages outlive the post.
        a.run(ours, |ep, token| unsafe { ep.send_zcopy(b"", local(pages.0, &source), token) }).unwrap();
        b.expect(theirs, seed, 4096);
    }
    let everything = fabric.regions().into_iter().filter(|region| region.on_demand);
    assert_eq!(
        Vec::from_iter(everything.map(|region| (region.span.len(), region.access))),
        [(usize::MAX, READ | WRITE), (usize::MAX, READ)]
    );
    assert_eq!(a.md.counters().registrations, 2);
}

#[rstest]
#[case::above_the_threshold(u64::MAX, &[("IB_REG_MT_THRESH", "1M"), ("IB_REG_MT_CHUNK", "1M")], 5..=5)]
#[case::of_at_most_64(u64::MAX, &[("IB_REG_MT_THRESH", "1M"), ("IB_REG_MT_CHUNK", "1")], 32..=64)]
#[case::above_the_devices_limit(2 << 20, &[], 3..=3)]
fn a_huge_region_is_registered_in_chunks(
    #[case] limit: u64,
    #[case] settings: Settings<'_>,
    #[case] expected: RangeInclusive<usize>,
) {
    let (fabric, pages, mut card) = (Strict::default(), Pages::new(1, 5 * MIB), card(Paging::Pinned));
    card.max_mr_size = limit;
    let (mut a, mut b) = (fabric.node(card, settings), fabric.node(Card::infiniband("b", 2), &[]));
    let ((ep, _), span) = (b.link(&mut a), pages.0.slice(100, 5 * MIB - 200));
    let registration = register(&*a.md, span, Access::REMOTE_READ, RegisterFlags::EXACT).unwrap();
    let (mut read, mut chunks) = (Vec::new(), 0);
    while let Some(rest) = span.get(read.len(), span.len() - read.len()).filter(|rest| !rest.is_empty()) {
        let len = registration.remote_key.at(rest.address() as u64).unwrap().1.min(rest.len());
        read.extend(b.read(ep, remote(rest, &registration), len).unwrap());
        chunks += 1;
    }
    assert!(read == pattern::bytes(1, 5 * MIB)[100..5 * MIB - 100]);
    assert!(expected.contains(&chunks), "{chunks} chunks");
    assert_eq!(a.md.counters().registrations, 1);
}

/// In a process of its own, since eviction reaches every domain of a process.
#[test]
fn idle_regions_give_way_to_a_new_one_and_to_an_interfaces_buffers() {
    Child::spawn((), |(), _| {
        let (fabric, buffers) = (Strict::default(), [1, 2, 3].map(|seed| Pages::new(seed, 8 * MIB)));
        let md = fabric.domain(card(Paging::Pinned), &[]);
        fabric.limit_pinned(16 * MIB);
        let held = register(&*md, buffers[0].0, READ, PLAIN).unwrap();
        register(&*md, buffers[1].0, READ, PLAIN).unwrap();
        let third = register(&*md, buffers[2].0, READ, PLAIN).unwrap();
        assert_eq!((md.counters().evictions, md.counters().failures), (1, 1));
        assert_eq!(register(&*md, buffers[1].0, READ, PLAIN).unwrap_err().status(), Status::NoMemory);

        drop((held, third));
        open(md.clone());
        assert!(md.counters().evictions > 1);
    })
    .join();
}
