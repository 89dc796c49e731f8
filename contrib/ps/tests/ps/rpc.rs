//! The RPC layer, with a service of its own and with a client that writes slots by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use rstest::rstest;
use rucx_ps::rpc::wire::{self, Descriptor, Hello, Shape, Welcome};
use rucx_ps::rpc::{
    Caller, Connection, ConnectionOptions, Gather, Identity, Outcome, Reply, Request, Rows, Server,
    ServerOptions, Service, SharedRows,
};
use rucx_ps::{Code, Error, Result};
use ucp::{Context, Endpoint, Envelope, MapOptions, Region, RemoteKey, Tag, Worker};
use zerocopy::{FromZeros, IntoBytes};

use crate::{ANY_PORT, eventually};

const COUNT: u32 = 1;
const PANIC: u32 = 2;
const FAIL: u32 = 3;
const OVERFLOW: u32 = 4;

#[derive(Default)]
struct State {
    count: AtomicU64,
    /// While set, a request that has been counted is not answered.
    holds: AtomicBool,
}

struct Counting(Arc<State>);

impl Service for Counting {
    fn handle(&self, request: Request<'_>) -> Result<Reply> {
        match request.op {
            PANIC => panic!("as asked"),
            FAIL => Err(Error::new(Code::Conflict, "as asked")),
            OVERFLOW => Ok(Reply::Bytes(vec![0; 1 << 20])),
            _ => {
                let count = self.0.count.fetch_add(1, Ordering::SeqCst) + 1;
                eventually(|| !self.0.holds.load(Ordering::SeqCst));
                Reply::json(&count)
            }
        }
    }
}

struct Rig {
    context: Context,
    server: Server,
    state: Arc<State>,
}

fn identity() -> Identity {
    Identity { deployment: "test".into(), digest: 1 }
}

impl Rig {
    fn new(transport: &str) -> Self {
        let (state, mut options) = (Arc::<State>::default(), ServerOptions::default());
        options.pollers = 2;
        let bound = Server::bind(&crate::context(transport), ANY_PORT.parse().unwrap()).unwrap();
        let server = bound.serve(identity(), Counting(state.clone()), options).unwrap();
        Self { context: crate::context(transport), server, state }
    }

    fn connect(&self) -> Connection {
        let mut options = ConnectionOptions::default();
        options.shape.lanes = 1;
        Connection::open(&Caller::new(&self.context).unwrap(), self.server.address(), identity(), options)
            .unwrap()
    }

    fn counter(&self, name: &str) -> u64 {
        self.server.stats().counters[name]
    }
}

/// A lane with one slot, and no rules.
struct RawLane {
    endpoint: Endpoint,
    worker: Worker,
    requests: RemoteKey,
    responses: Region,
}

impl RawLane {
    const SHAPE: Shape = Shape { lanes: 1, slots: 1, capacity: 32 << 20 };

    fn join(rig: &Rig, epoch: u64, server_epoch: Option<u64>) -> Result<Self> {
        let (worker, shape) = (Worker::new(&rig.context)?, Self::SHAPE);
        let responses = rig.context.allocate(shape.region_len(), MapOptions::new())?;
        let key = responses.pack_key()?;
        let hello = Hello { identity: identity(), server_epoch, session: 1, shape, lane: 0, epoch, key };
        let endpoint = worker.connect_socket(rig.server.address())?;
        endpoint.send_active_blocking(Envelope::new(wire::JOIN).eager(), serde_json::to_vec(&hello)?)?;
        let answer = worker.receive_blocking(Tag(epoch), vec![0u8; 1 << 16])?;
        let welcome = serde_json::from_slice::<Result<Welcome>>(answer.bytes())??;
        Ok(Self { requests: endpoint.unpack_key(&welcome.key)?, endpoint, worker, responses })
    }

    fn commit(&self, number: u64, descriptor: Descriptor) {
        self.endpoint.put_blocking(&self.requests, wire::DESCRIPTOR_AT, descriptor.as_bytes()).unwrap();
        self.endpoint.fence();
        self.endpoint.put_blocking(&self.requests, 0, wire::commit_word(number).to_ne_bytes()).unwrap();
    }

    fn ask(&self, number: u64, descriptor: Descriptor) -> Result<u64, Code> {
        self.commit(number, descriptor);
        self.response(number).map(|payload| serde_json::from_slice(&payload).unwrap())
    }

    fn response(&self, number: u64) -> Result<Vec<u8>, Code> {
        eventually(|| {
            while self.worker.progress() > 0 {}
            self.responses.load(0).unwrap() == wire::commit_word(number)
        });
        let mut response = Descriptor::new_zeroed();
        self.responses.read(wire::DESCRIPTOR_AT, response.as_mut_bytes()).unwrap();
        let mut payload = vec![0; response.len as usize];
        self.responses.read(wire::PAYLOAD_AT, &mut payload).unwrap();
        match response.code {
            wire::OK => Ok(payload),
            _ => Err(serde_json::from_slice::<Error>(&payload).unwrap().code()),
        }
    }
}

fn count(epoch: u64, sequence: u64) -> Descriptor {
    Descriptor { magic: wire::MAGIC, code: COUNT, epoch, sequence, len: 0 }
}

#[rstest]
fn a_handlers_panic_or_error_fails_that_request_alone(#[values("sm", "tcp")] transport: &str) {
    let rig = Rig::new(transport);
    let mut connection = rig.connect();
    let [panics, fails, overflows, counts] =
        [PANIC, FAIL, OVERFLOW, COUNT].map(|op| connection.start(op, 0, |_| ()).unwrap());
    assert_eq!(connection.start(COUNT, 0, |_| ()).unwrap_err().code(), Code::Invalid);
    let error = connection.finish(panics).unwrap_err();
    assert_eq!((error.code(), &*error.to_string()), (Code::Panicked, "the handler panicked: as asked"));
    assert_eq!(connection.finish(fails).unwrap_err().code(), Code::Conflict);
    assert_eq!(connection.finish(overflows).unwrap_err().code(), Code::Invalid);
    assert_eq!(connection.finish(counts).unwrap().to_vec(), b"1");
    assert_eq!(rig.connect().call_json::<u64>(COUNT, &()).unwrap(), 2);
}

#[rstest]
fn a_malformed_descriptor_is_answered_and_never_run(#[values("sm", "tcp")] transport: &str) {
    let rig = Rig::new(transport);
    let lane = RawLane::join(&rig, 1, None).unwrap();
    let malformed = [
        Descriptor { magic: 0, ..count(1, 1) },
        Descriptor { len: RawLane::SHAPE.capacity as u64 + 1, ..count(1, 2) },
        Descriptor { len: u64::MAX, ..count(1, 3) },
        count(1, 77),
        Descriptor::new_zeroed(),
    ];
    for (number, descriptor) in (1..).zip(malformed) {
        assert_eq!(lane.ask(number, descriptor), Err(Code::Malformed), "{descriptor:?}");
    }
    assert_eq!(lane.ask(6, count(1, 6)), Ok(1));
    assert_eq!(rig.connect().call_json::<u64>(COUNT, &()).unwrap(), 2);
    assert_eq!(rig.counter("malformed"), 5);
}

#[rstest]
fn a_new_epoch_replays_the_last_answer_and_drops_what_is_older(#[values("sm", "tcp")] transport: &str) {
    let rig = Rig::new(transport);
    let server_epoch = Some(rig.server.stats().epoch);
    assert_eq!(RawLane::join(&rig, 1, server_epoch).err().unwrap().code(), Code::Expired);
    let old = RawLane::join(&rig, 1, None).unwrap();
    assert_eq!((old.ask(1, count(1, 1)), old.ask(2, count(1, 2))), (Ok(1), Ok(2)));
    let new = RawLane::join(&rig, 2, server_epoch).unwrap();
    assert_eq!(RawLane::join(&rig, 2, server_epoch).err().unwrap().code(), Code::Epoch);
    assert_eq!(new.ask(2, count(2, 2)), Ok(2));
    for (drops, stale) in (1..).zip([count(2, 1), count(1, 3)]) {
        new.commit(stale.sequence, stale);
        eventually(|| rig.counter("stale_drops") == drops);
    }
    assert_eq!(new.ask(4, count(2, 4)), Ok(3));
}

#[rstest]
fn a_request_whose_lane_breaks_after_it_has_run_is_not_run_again(#[values("sm", "tcp")] transport: &str) {
    let rig = Rig::new(transport);
    // Lanes are dealt out in turn, so the thread that is held is not the one that listens.
    let (mut bystander, mut connection) = (rig.connect(), rig.connect());
    rig.state.holds.store(true, Ordering::SeqCst);
    let call = connection.start(COUNT, 0, |_| ()).unwrap();
    eventually(|| rig.state.count.load(Ordering::SeqCst) == 1);
    connection.endpoints().for_each(|endpoint| endpoint.break_lanes());
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| rig.counter("rebuilt_lanes") == 1);
            rig.state.holds.store(false, Ordering::SeqCst);
        });
        assert_eq!(connection.finish(call).unwrap().to_vec(), b"1");
    });
    assert_eq!(rig.counter("replays"), 1);
    assert_eq!(connection.call_json::<u64>(COUNT, &()).unwrap(), 2);
    assert_eq!(bystander.call_json::<u64>(COUNT, &()).unwrap(), 3);
}

#[test]
fn a_server_says_whether_an_unanswered_request_ran_until_too_many_sessions_have_ended() {
    let rig = Rig::new("tcp");
    let mut options = ConnectionOptions::default();
    (options.shape.lanes, options.timeout) = (1, Duration::from_secs(2));
    let mut old =
        Connection::open(&Caller::new(&rig.context).unwrap(), rig.server.address(), identity(), options)
            .unwrap();
    rig.state.holds.store(true, Ordering::SeqCst);
    assert_eq!(old.call(COUNT, &[]).unwrap_err().code(), Code::TimedOut);
    rig.state.holds.store(false, Ordering::SeqCst);
    let (mut new, call) = (rig.connect(), old.unanswered().unwrap());
    drop(old);
    assert_eq!(new.outcome(call).unwrap(), Outcome::Applied);

    // Each of these has 4,096 records, and the server keeps 131,072.
    let (worker, shape) =
        (Worker::new(&rig.context).unwrap(), Shape { lanes: 64, slots: 64, capacity: 4096 });
    let responses = rig.context.allocate(shape.region_len(), MapOptions::new()).unwrap();
    for session in 1..=32 {
        assert_eq!(new.outcome(call).unwrap(), Outcome::Applied);
        let key = responses.pack_key().unwrap();
        let hello =
            Hello { identity: identity(), server_epoch: None, session, shape, lane: 0, epoch: 1, key };
        let endpoint = worker.connect_socket(rig.server.address()).unwrap();
        endpoint
            .send_active_blocking(Envelope::new(wire::JOIN).eager(), serde_json::to_vec(&hello).unwrap())
            .unwrap();
        worker.receive_blocking(Tag(1), vec![0u8; 1 << 16]).unwrap();
        endpoint.send_active_blocking(Envelope::new(wire::LEAVE).header(&[1]), []).unwrap();
        eventually(|| worker.progress() == 0 && rig.counter("clients") == 1);
    }
    assert_eq!(new.outcome(call).unwrap(), Outcome::Unknown);
}

/// Answers with more rows than a socket's buffers hold.
struct AllRows(SharedRows);

impl AllRows {
    const COUNT: usize = 32;
    const LEN: usize = 1 << 20;
}

impl Service for AllRows {
    fn handle(&self, _: Request<'_>) -> Result<Reply> {
        Ok(Reply::Rows(Gather::new(&self.0, (0..Self::COUNT).map(Some).collect())))
    }
}

#[test]
fn rows_that_are_written_while_a_slow_client_reads_them_are_sent_again_as_a_copy() {
    let context = crate::context("tcp");
    let rows = SharedRows::new(Rows::new(&context, AllRows::LEN).unwrap().into());
    rows.write().grow(AllRows::COUNT).unwrap();
    let bound = Server::bind(&context, ANY_PORT.parse().unwrap()).unwrap();
    let server = bound.serve(identity(), AllRows(rows.clone()), ServerOptions::default()).unwrap();
    // A stand-in would read the response for the client.
    let slow = Context::builder().config(context.config().clone().with("STAND_IN", "n").unwrap());
    let rig = Rig { context: slow.build().unwrap(), server, state: Arc::default() };
    let lane = RawLane::join(&rig, 1, None).unwrap();
    lane.commit(1, count(1, 1));
    eventually(|| rig.counter("respond_ns") > 0);

    let new = vec![7; AllRows::LEN];
    (0..AllRows::COUNT).for_each(|row| rows.write().write(row, &new));
    assert!(lane.response(1).unwrap() == new.repeat(AllRows::COUNT));
    assert_eq!((rig.counter("direct_fallbacks"), rig.counter("direct_responses")), (1, 0));
}
