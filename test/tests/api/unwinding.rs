//! The user's code panics, or uses the worker, wherever it is run. No operation stays posted on memory that has gone.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Wake};
use std::time::Duration;

use ucs::log::tracing::{self, Event, Metadata, Subscriber, span};
use uct::sim::Network;

use crate::rig::*;

thread_local!(static ON_EVENT: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) });

/// Runs this thread's `ON_EVENT`.
struct Hook;

impl Subscriber for Hook {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, _: &Event<'_>) {
        ON_EVENT.with_borrow_mut(|hook| hook.iter_mut().for_each(|hook| hook()));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// Runs `body`, during which `b` logs a warning from inside the engine, and `on_event` is its subscriber.
fn with_a_warning(pair: &Pair, mut on_event: impl FnMut() + 'static, body: impl FnOnce()) {
    // One for all threads, because `tracing` caches whether anybody listens.
    _ = tracing::subscriber::set_global_default(Hook);
    pair.a.endpoint.send_active(AmId(9), "nobody listens").detach().unwrap();
    // So that it has left, whatever the transport holds back.
    if pair.a.worker.id() != pair.b.worker.id() {
        run(&[&pair.a.worker], pair.a.endpoint.flush()).unwrap();
    }
    let has_run = Rc::new(Cell::new(false));
    let flag = has_run.clone();
    ON_EVENT.set(Some(Box::new(move || {
        flag.set(true);
        on_event();
    })));
    body();
    pair.round_trip();
    ON_EVENT.take();
    assert!(has_run.get());
}

/// Shows that the next message for `TAG` finds no receive.
fn assert_no_receive_is_left(pair: &Pair) {
    pair.a.endpoint.try_send(TAG, &[0xee; 1000]).unwrap();
    let message = pair.run(pair.b.worker.claim(TAG)).unwrap();
    assert_eq!(message.info().len, 1000);
}

#[apply(anywhere)]
fn a_subscriber_that_panics_or_uses_the_worker_unwinds_a_wait_and_leaves_nothing_posted(
    transport: Transport,
) {
    let pair = Pair::new(transport);
    let worker = &pair.b.worker;
    worker.set_timeout(Some(Duration::from_secs(30)));
    let borrowed = || {
        let receive = || worker.receive_blocking(TAG, &mut vec![0; 1000][..]).map(drop);
        assert!(catch_unwind(AssertUnwindSafe(receive)).is_err());
    };
    // With a driver and nothing else to wait for, an owned receive polls within its post.
    let owned = || {
        let receive = async { worker.receive(TAG, vec![0; 1000]).await };
        let wait = || worker.block_on_timeout(Duration::from_secs(30), receive).map(drop);
        assert!(catch_unwind(AssertUnwindSafe(wait)).is_err());
    };
    for post in [&borrowed as &dyn Fn(), &owned] {
        with_a_warning(&pair, || panic!("in a subscriber"), post);
        assert_no_receive_is_left(&pair);
        let inner = worker.clone();
        with_a_warning(&pair, move || _ = inner.progress(), post);
        assert_no_receive_is_left(&pair);
    }
}

#[apply(anywhere)]
fn a_request_that_is_dropped_inside_the_engine_keeps_its_buffer(transport: Transport) {
    let (pair, releases) = (Pair::new(transport), Releases::default());
    let mut request = Some(pair.b.worker.receive(TAG, releases.buffer(vec![0; 1000])));
    with_a_warning(&pair, move || drop(request.take()), || {});
    pair.a.endpoint.try_send(TAG, &[0xee; 1000]).unwrap();
    pair.round_trip();
    assert_eq!(releases.count(), 0);
}

/// A buffer, or a waker, that panics as it goes.
struct Bomb(Vec<u8>);

impl AsRef<[u8]> for Bomb {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Bomb {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(!self.0.is_empty(), "in a buffer's `as_mut`");
        &mut self.0
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        assert!(std::thread::panicking(), "in a destructor");
    }
}

impl Wake for Bomb {
    fn wake(self: Arc<Self>) {
        panic!("in a waker");
    }
}

#[apply(anywhere)]
fn destructors_and_wakers_that_panic_unwind_no_other_call(transport: Transport) {
    let pair = Pair::new(transport);
    let (worker, bomb) = (&pair.b.worker, || Bomb(vec![0; 8]));
    worker.receive(Tag(1), Box::new(bomb())).detach().unwrap();
    worker.receive(Tag(1), worker.context().map(bomb(), MapOptions::new()).unwrap()).detach().unwrap();
    let mut woken = worker.receive(Tag(1), vec![0; 8]);
    let sends = [Tag(1), Tag(1), Tag(1), TAG].map(|tag| pair.a.endpoint.send(tag, "12345678"));
    sends.into_iter().for_each(|send| send.detach().unwrap());
    let mut room = vec![0; 8];
    let received = worker.block_on(async {
        let waker = Arc::new(bomb()).into();
        _ = std::pin::Pin::new(&mut woken).poll(&mut task::Context::from_waker(&waker));
        // Whoever drops the waker last meets its destructor's panic.
        std::mem::forget(waker);
        worker.scope(|scope| Ok(pair.run(worker.receive(TAG, scope.lend(&mut room)))?.len))
    });
    assert_eq!((received.unwrap(), &room[..]), (8, &b"12345678"[..]));
    assert!(woken.is_finished());
}

#[apply(anywhere)]
fn a_buffer_that_panics_when_asked_for_its_bytes_is_never_posted(transport: Transport) {
    let pair = Pair::new(transport);
    let parts = || Vectored::new(vec![Box::new(Bomb(vec![0; 8])), Box::new(Bomb(Vec::new()))]);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(pair.b.worker.receive(TAG, parts())))).is_err());
    assert!(
        catch_unwind(AssertUnwindSafe(|| drop(pair.b.worker.receive_blocking(TAG, &mut parts())))).is_err()
    );
    assert_no_receive_is_left(&pair);
}

#[test]
fn a_scope_that_fails_outlasts_any_number_of_panics_in_handlers() {
    let (pair, mut room) = (Pair::<Single>::with(config(Transport::Loopback)), vec![0; LONG]);
    let Side { worker, endpoint } = &pair.a;
    worker.on_active(AmId(1), |_| std::panic::resume_unwind(Box::new(()))).unwrap();
    let scope = AssertUnwindSafe(|| {
        worker.scope(|scope| {
            endpoint.send(TAG, scope.lend(&mut room)).detach()?;
            worker.progress_until(|| worker.probe(TAG).is_some())?;
            // The send is taken back only behind these.
            (0..20_000).try_for_each(|_| endpoint.send_active(AmId(1), []).detach())?;
            Err::<(), _>(Status::Busy.into())
        })
    });
    assert!(catch_unwind(scope).is_err());
    assert_eq!(worker.load().operations, 0);
}

#[test]
fn a_loan_is_refused_by_another_worker_with_the_same_id() {
    let [one, other] =
        [(); 2].map(|()| worker::<Single>(&simulated(&Network::new(7), config(Transport::Sim))));
    assert_eq!(one.id(), other.id());
    let mut room = vec![0; 8];
    let posted = one.scope(|lender| {
        let lent = lender.lend(&mut room);
        other.scope(|_| other.receive(TAG, lent).detach())
    });
    assert_eq!((posted.unwrap_err().status(), other.load().operations), (Status::InvalidParam, 0));
}
