//! Each kind of buffer, and when a foreign one is released.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Bytes, BytesMut};

use crate::rig::*;

/// Sends `from` into `to`, and gives both back.
fn carry<S: SendBuffer + Owned, R: ReceiveBuffer + Owned>(pair: &Pair, from: S, to: R) -> (S, Received<R>) {
    let (send, receive) = (pair.a.endpoint.send(TAG, from), pair.b.worker.receive(TAG, to));
    (pair.run(send).unwrap(), pair.run(receive).unwrap())
}

#[apply(everywhere)]
fn every_owned_buffer_goes_and_comes_back(transport: Transport) {
    let pair = Pair::new(transport);
    for len in [0].into_iter().chain(SIZES) {
        let (bytes, zeros) = (pattern::bytes(1, len), vec![0; len]);
        let address = bytes.as_ptr();
        let (bytes, received) = carry(&pair, bytes, zeros.clone().into_boxed_slice());
        assert!(bytes.as_ptr() == address && received.bytes() == bytes);
        assert!(carry(&pair, Bytes::from(bytes.clone()), BytesMut::zeroed(len)).1.bytes() == bytes);
        assert!(carry(&pair, Arc::<[u8]>::from(&bytes[..]), zeros.clone()).1.bytes() == bytes);
        assert!(carry(&pair, bytes.clone().into_boxed_slice(), zeros).1.bytes() == bytes);
    }
    assert_eq!(carry(&pair, String::from("text"), Box::new([0; 9])).1.len, 4);
}

#[test]
fn a_future_is_send_whatever_static_borrows_its_buffers_have() {
    let Pair::<Multi> { a, b } = Pair::with(config(Transport::Shm));
    let sending = async move {
        a.endpoint.send(TAG, "text").await?;
        a.endpoint.send(TAG, Box::new([1u8, 2]) as Box<dyn AsRef<[u8]> + Send>).await?;
        Result::<_>::Ok(a)
    };
    let _a = std::thread::spawn(|| futures_lite::future::block_on(sending)).join().unwrap().unwrap();
    assert_eq!([(); 2].map(|()| b.worker.receive_blocking(TAG, &mut [0; 4]).unwrap().len), [4, 2]);
}

#[apply(everywhere)]
fn an_array_may_move_while_its_send_waits(transport: Transport) {
    let pair = Pair::new(transport);
    let sends: Vec<_> = (0..20).map(|n| pair.a.endpoint.send(TAG, [n; RENDEZVOUS_FROM / 2])).collect();
    for (n, send) in (0..).zip(sends) {
        let received = pair.run(pair.b.worker.receive(TAG, vec![0; RENDEZVOUS_FROM])).unwrap();
        assert!(received.bytes() == [n; RENDEZVOUS_FROM / 2]);
        send.detach().unwrap();
    }
}

#[apply(everywhere)]
fn a_foreign_buffer_is_released_once_after_its_last_use(transport: Transport) {
    let (pair, releases) = (Pair::new(transport), Releases::default());
    pair.a.endpoint.send(TAG, releases.buffer(pattern::bytes(1, LONG))).detach().unwrap();
    pair.round_trip();
    assert_eq!(releases.count(), 0);
    pattern::check(1, LONG, pair.run(pair.b.worker.receive(TAG, vec![0; LONG])).unwrap().bytes());
    pair.until("the release", || releases.count() > 0);

    let unmatched = pair.a.endpoint.send(TAG, releases.buffer(vec![0; LONG]));
    pair.b.worker.receive(Tag(99), releases.buffer(vec![0; 8])).detach().unwrap();
    drop(pair);
    assert_eq!(releases.count(), 2);
    let failed = unmatched.wait().unwrap_err();
    assert_eq!((failed.status(), releases.count()), (Status::Canceled, 2));
    drop(failed);
    assert_eq!(releases.count(), 3);
}

#[test]
fn a_destructor_may_use_the_worker_or_panic() {
    struct Farewell(Vec<u8>, Endpoint<Multi>);

    impl AsRef<[u8]> for Farewell {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Farewell {
        fn drop(&mut self) {
            self.1.try_send(Tag(8), b"released").unwrap();
            panic!("a destructor that panics");
        }
    }

    let pair = Pair::<Multi>::with(config(Transport::Shm));
    let buffer = Box::new(Farewell(vec![0; LONG], pair.a.worker.reply_endpoint(pair.a.endpoint.id())));
    pair.a.endpoint.send(TAG, buffer).detach().unwrap();
    pair.run(pair.b.worker.receive(TAG, vec![0; LONG])).unwrap();
    assert_eq!(pair.run(pair.b.worker.receive(Tag(8), vec![0; 8])).unwrap().bytes(), b"released");
}

#[test]
fn an_owner_is_asked_for_its_bytes_once() {
    struct Fickle(AtomicUsize, [Vec<u8>; 2]);

    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &self.1[self.0.fetch_add(1, Ordering::Relaxed) % 2]
        }
    }

    let fickle = Box::new(Fickle(AtomicUsize::new(0), [pattern::bytes(1, LONG), Vec::new()]));
    let (fickle, received) = carry(&Pair::new(Transport::Shm), fickle, vec![0; LONG]);
    pattern::check(1, LONG, received.bytes());
    assert_eq!(fickle.0.into_inner(), 1);
}

#[apply(everywhere)]
fn parts_are_gathered_and_scattered(transport: Transport) {
    let pair = Pair::new(transport);
    for len in SIZES {
        let bytes = pattern::bytes(2, len);
        let from = Vectored::new(vec![bytes[..3].to_vec(), Vec::new(), bytes[3..].to_vec()]);
        let (_, received) = carry(&pair, from, Vectored::new(vec![vec![0; 5], vec![0; len - 5]]));
        pattern::check(2, len, &received.buffer.into_parts().concat());
    }
    let (bytes, mut copy) = (pattern::bytes(3, LONG), vec![0; LONG]);
    on_two_threads(
        config(transport),
        |side| {
            side.endpoint.send_blocking(TAG, &[IoSlice::new(&bytes[..9]), IoSlice::new(&bytes[9..])]).unwrap()
        },
        |side| {
            let (front, back) = copy.split_at_mut(1000);
            side.worker.receive_blocking(TAG, &mut [IoSliceMut::new(front), IoSliceMut::new(back)]).unwrap();
        },
    );
    pattern::check(3, LONG, &copy);
}

/// Bytes that are packed and unpacked backwards, with a call of `hook` each time.
struct Backwards(Vec<u8>, Box<dyn Fn() + Send>);

impl Pack for Backwards {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        self.1();
        Ok(out.iter_mut().zip(self.0.iter().rev().skip(offset)).map(|(to, from)| *to = *from).count())
    }
}

impl Unpack for Backwards {
    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.1();
        self.0.iter_mut().rev().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from);
        Ok(())
    }
}

fn backwards(bytes: Vec<u8>, hook: impl Fn() + Send + 'static) -> Packed<Backwards> {
    Packed::new(Backwards(bytes, Box::new(hook)))
}

#[apply(everywhere)]
fn callbacks_pack_and_unpack_and_a_panic_fails_only_their_operation(transport: Transport) {
    let pair = Pair::new(transport);
    for len in SIZES {
        let (_, received) =
            carry(&pair, backwards(pattern::bytes(4, len), || {}), backwards(vec![0; len], || {}));
        pattern::check(4, len, &received.buffer.0);

        pair.a.endpoint.send(TAG, vec![0; len]).detach().unwrap();
        let receive = pair.b.worker.receive(TAG, backwards(vec![0; len], || panic!("in unpack")));
        assert_eq!(pair.run(receive).err().unwrap().status(), Status::Io);

        let _receive = pair.b.worker.receive(TAG, vec![0; len]);
        let send = pair.a.endpoint.send(TAG, backwards(vec![0; len], || panic!("in pack")));
        assert_eq!(pair.run(send).err().unwrap().status(), Status::Io);
        pair.round_trip();
    }
}

#[test]
fn a_callback_that_uses_its_worker_fails_and_does_not_deadlock() {
    fn try_it<M: Mode>(hook: impl FnOnce(Worker<M>) -> Box<dyn Fn() + Send>) {
        let pair = Pair::<M>::with(config(Transport::Shm));
        let send = pair.a.endpoint.send(TAG, Packed::new(Backwards(vec![0; 8], hook(pair.a.worker.clone()))));
        assert_eq!(pair.run(send).err().unwrap().status(), Status::Io);
        pair.round_trip();
    }

    try_it::<Multi>(|worker| Box::new(move || _ = worker.progress()));
    try_it::<Serialized>(|worker| Box::new(move || _ = worker.progress()));
}

fn registrations(side: &Side) -> Vec<String> {
    side.worker.context().domains().iter().map(|domain| format!("{domain:?}")).collect()
}

#[apply(everywhere)]
fn blocks_and_slices_of_a_region_need_no_lookup(transport: Transport) {
    let pair = Pair::new(transport);
    let (ours, theirs) = (pair.a.worker.context(), pair.b.worker.context());
    let (our_pool, their_pool) = (BlockPool::new(&ours).unwrap(), BlockPool::new(&theirs).unwrap());
    let (mut block, room) = (our_pool.allocate(LONG).unwrap(), their_pool.allocate(LONG).unwrap());
    pattern::fill(5, &mut block);
    let source = ours.map_read_only(pattern::bytes(6, LONG), MapOptions::new()).unwrap();
    let before = (registrations(&pair.a), registrations(&pair.b));

    let (block, received) = carry(&pair, block, room);
    pattern::check(5, LONG, received.bytes());
    let slice = source.slice(1..).unwrap().slice(..=LONG - 3).unwrap();
    assert_eq!((slice.offset(), slice.len()), (1, LONG - 2));
    let (_, received) = carry(&pair, slice, received.buffer);
    assert!(received.bytes() == &pattern::bytes(6, LONG)[1..LONG - 1]);
    assert_eq!((registrations(&pair.a), registrations(&pair.b)), before);

    assert_eq!(our_pool.state().iter().map(|class| class.in_use).sum::<usize>(), 1);
    drop(block);
    assert_eq!(our_pool.state().iter().map(|class| class.in_use).sum::<usize>(), 0);
}

#[test]
fn a_region_is_no_buffer_past_its_end_or_its_rights() {
    let pair = Pair::new(Transport::Shm);
    let region = pair.b.worker.context().map_read_only(&b"constant"[..], MapOptions::new()).unwrap();
    assert_eq!(region.slice(4..9).unwrap_err().status(), Status::OutOfRange);
    assert_eq!(region.slice(..=usize::MAX).unwrap_err().status(), Status::OutOfRange);
    assert_eq!(region.slice(2..6).unwrap().slice(..5).unwrap_err().status(), Status::OutOfRange);
    let failed = pair.b.worker.receive(TAG, region.slice(..4).unwrap()).wait().unwrap_err();
    assert_eq!(failed.status(), Status::InvalidAddress);
    assert_eq!(pair.b.worker.receive_blocking(TAG, region).unwrap_err().status(), Status::InvalidAddress);
}
