//! The order of an endpoint's operations: across a fence, and between accesses that overlap.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use rucx_test::transport::is_emulated;
use ucp::raw::{AmFlags, EndpointId, Posted};
use ucp::{AtomicOp, MapOptions, Region, RemoteKey, Status};

use crate::between_workers;
use crate::one_sided::{Kind, contents, expose};
use crate::rig::{A, B, Buffer, Fabric, Rig, Shape};

const OLD: u64 = 1;
const NEW: u64 = 2;

#[derive(Clone, Copy, Debug)]
enum Notice {
    Tag,
    Active,
    Stream,
}

/// A region of the second node's that holds the pattern `OLD`, and is more than a transport takes at once.
struct Scene {
    region: Region,
    key: RemoteKey,
    near: EndpointId,
    far: EndpointId,
    rig: Rig,
}

impl Scene {
    fn new(fabric: Fabric, kind: Kind, settings: &[(&str, &str)]) -> Self {
        let small = [("TCP_SNDBUF", "64k"), ("TCP_RCVBUF", "64k"), ("SHM_RING_SIZE", "256k")];
        let (mut rig, near) = Rig::connected(fabric, &[&small, settings].concat());
        rig.catch_up(near);
        let far = rig.connect(B, A);
        let len = if is_emulated(fabric.transport()) { 256 << 10 } else { 1 << 20 };
        let (region, key) = expose(&mut rig, near, kind, len, MapOptions::new());
        region.write(0, &pattern::bytes(OLD, len)).unwrap();
        Self { region, key, near, far, rig }
    }

    /// Sends a notice after a fence, and returns as soon as the owner has it.
    fn tell(&mut self, notice: Notice) {
        let (mut out, mut room, rig) = (Buffer::pattern(9, 1), Buffer::room(1), &mut self.rig);
        rig.engine(A).fence();
        let (send, receive) = match notice {
            Notice::Tag => (
                rig.engine(A).tag_send(self.near, 1, out.source(), 0),
                Some(rig.engine(B).tag_receive(1, !0, room.sink(), 0)),
            ),
            Notice::Active => {
                (rig.engine(A).am_send(self.near, 1, &[], out.source(), AmFlags::empty(), 0), None)
            }
            Notice::Stream => (
                rig.engine(A).stream_send(self.near, out.source(), 0),
                Some(rig.engine(B).stream_receive(self.far, room.sink(), 1, 0).unwrap()),
            ),
        };
        assert!(send.is_ok());
        match receive {
            Some(receive) => _ = rig.finish(B, Ok(receive)),
            None => _ = rig.get("the notice", |rig| rig.node(B).messages.pop_front()),
        }
    }

    fn finish(&mut self, posts: impl IntoIterator<Item = Result<Posted, Status>>) {
        posts.into_iter().for_each(|posted| _ = self.rig.finish(A, posted));
        let flush = self.rig.engine(A).flush(self.near, 0);
        self.rig.finish(A, flush);
    }
}

#[apply(between_workers)]
fn a_notice_after_a_fence_finds_a_get_read_and_puts_landed(fabric: Fabric) {
    for kind in [Kind::Heap, Kind::Allocated] {
        let mut scene = Scene::new(fabric, kind, &[]);
        let (len, near, key) = (scene.region.len(), scene.near, scene.key.clone());
        let cases = [
            (Notice::Tag, Shape::Contiguous),
            (Notice::Active, Shape::Scattered),
            (Notice::Stream, Shape::Contiguous),
        ];
        for (notice, shape) in cases {
            let mut room = Buffer::room(len).shaped(shape);
            let get = scene.rig.engine(A).get(near, &key, 0, room.sink(), 0);
            scene.tell(notice);
            scene.region.write(0, &vec![0; len]).unwrap();
            scene.finish([get]);
            pattern::check(OLD, len, room.bytes());

            let bytes = pattern::bytes(OLD, len);
            let mut parts =
                Vec::from_iter(bytes.chunks(len / 16).map(|part| Buffer::of(part.to_vec(), shape)));
            let put = |(index, part): (usize, &mut Buffer)| {
                scene.rig.engine(A).put(near, &key, (index * len / 16) as u64, part.source(), 0)
            };
            let puts = Vec::from_iter(parts.iter_mut().enumerate().map(put));
            scene.tell(notice);
            pattern::check(OLD, len, &contents(&scene.region));
            scene.finish(puts);
        }
    }
}

#[apply(between_workers)]
fn an_access_after_a_fence_waits_for_the_messages_before_it(
    fabric: Fabric,
    #[values(Kind::Heap, Kind::Allocated)] kind: Kind,
) {
    let mut scene = Scene::new(fabric, kind, &[("UNEXPECTED_BUDGET", "16k")]);
    let (near, far, before) = (scene.near, scene.far, scene.region.load(0).unwrap());
    let (mut out, mut room) = (Buffer::pattern(3, 64 << 10), Buffer::room(64 << 10));
    let send = scene.rig.engine(A).stream_send(near, out.source(), 0);
    scene.rig.engine(A).fence();
    let add = scene.rig.engine(A).atomic(near, &scene.key, 0, AtomicOp::Add(1u64), None, 0);
    scene.rig.until("the budget to fill", |rig| rig.engine(B).next_readable_stream().is_some());
    (0..200).for_each(|turn| _ = scene.rig.node(turn).turn());
    assert_eq!(scene.region.load(0).unwrap(), before);

    let receive = scene.rig.engine(B).stream_receive(far, room.sink(), usize::MAX, 0);
    scene.rig.finish(B, receive);
    scene.finish([send, add]);
    assert_eq!(scene.region.load(0).unwrap(), before.wrapping_add(1));
}

/// Scattered data and atomic operations go as messages on every transport, so software has a part in each pair.
#[apply(between_workers)]
fn accesses_that_overlap_take_effect_as_posted_with_no_fence(fabric: Fabric) {
    use Shape::{Contiguous, Scattered};
    let mut pairs = vec![(Scattered, Contiguous), (Scattered, Scattered)];
    if !matches!(fabric, Fabric::Rc | Fabric::SimVerbs) {
        pairs.extend([(Contiguous, Contiguous), (Contiguous, Scattered)]);
    }
    for kind in [Kind::Heap, Kind::Allocated] {
        let mut scene = Scene::new(fabric, kind, &[]);
        let (len, near, key) = (scene.region.len(), scene.near, scene.key.clone());
        for &(first, second) in &pairs {
            let (mut old, mut tail) =
                (Buffer::room(len).shaped(first), Buffer::pattern(NEW, 4096).shaped(second));
            let engine = scene.rig.engine(A);
            let get = engine.get(near, &key, 0, old.sink(), 0);
            let put = engine.put(near, &key, (len - 4096) as u64, tail.source(), 0);
            scene.finish([get, put]);
            pattern::check(OLD, len, old.bytes());

            let (mut out, mut back) =
                (Buffer::pattern(OLD, len).shaped(first), Buffer::room(len).shaped(second));
            let engine = scene.rig.engine(A);
            let put = engine.put(near, &key, 0, out.source(), 0);
            let get = engine.get(near, &key, 0, back.sink(), 0);
            let swap = engine.atomic(near, &key, (len - 8) as u64, AtomicOp::Swap(7u64), None, 0);
            scene.finish([put, get, swap]);
            pattern::check(OLD, len, back.bytes());
            assert_eq!(scene.region.load(len - 8).unwrap(), 7);
            scene.region.write(0, out.bytes()).unwrap();
        }
    }
}

#[rstest]
fn accesses_that_share_no_byte_do_not_wait_for_each_other(
    #[values(Fabric::Shm, Fabric::SimStream)] fabric: Fabric,
) {
    let mut scene = Scene::new(fabric, Kind::Heap, &[]);
    let (near, key) = (scene.near, scene.key.clone());
    let (mut rooms, mut out) = ([Buffer::room(8), Buffer::room(8)], Buffer::pattern(NEW, 8));
    let engine = scene.rig.engine(A);
    let gets =
        [engine.get(near, &key, 0, rooms[0].sink(), 0), engine.get(near, &key, 16, rooms[1].sink(), 0)];
    let put = engine.put(near, &key, 8, out.source(), 0).unwrap();
    // The owner makes no progress meanwhile.
    let node = scene.rig.node(A);
    rucx_test::wait::until("the put", || {
        node.turn();
        node.outcome(put).is_some()
    });
    scene.finish(gets);
}
