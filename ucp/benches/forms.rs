//! What the safe forms cost beside the raw engine at its fastest, for 8-byte tagged messages over shared memory.
//!
//! `cargo bench -p ucp --bench forms [-- TEST]`. Every form runs the same script on one buffer, with one operation
//! under way at a time. Each round runs the forms in turn, since only ratios taken close together mean anything, and
//! the table has the medians.
//!
//! | Test | A message's time is |
//! |---|---|
//! | `ping-pong` | Half a round trip between two threads, each bound to a core |
//! | `stream` | Its share of a window of sends between those, and of the window's acknowledgement |
//! | `one-core` | Its send and its receive on one thread: the library's work alone, which callgrind can count |
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::mpsc::channel;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucp::raw::{Completion, Engine, Notice, Polled, Posted, Sink, Source, Span};
use ucp::{Config, Context, Endpoint, EndpointId, Error, Result, Status, Tag, Worker};

const LEN: usize = 8;
const ROUNDS: usize = 15;
const ROUND_TRIPS: usize = 100_000;
/// A stream is this many windows, each of which its receiver acknowledges.
const WINDOWS: usize = 2_000;
const WINDOW: usize = 256;
/// On one core, nothing is received until a whole burst has been sent, so that has to fit the ring.
const BURSTS: usize = 500;
const BURST: usize = 128;

const TAG: Tag = Tag(1);

/// One side's script: so many times, it sends some messages and receives some, in either order.
#[derive(Clone, Copy)]
struct Script {
    times: usize,
    sends: usize,
    receives: usize,
    leads: bool,
}

impl Script {
    fn peers(self) -> Self {
        Self { sends: self.receives, receives: self.sends, leads: !self.leads, ..self }
    }

    /// Whether each step is a send, and how often it is done.
    fn steps(self) -> impl Iterator<Item = (bool, usize)> {
        let (send, receive) = ((true, self.sends), (false, self.receives));
        std::iter::repeat_n(if self.leads { [send, receive] } else { [receive, send] }, self.times).flatten()
    }
}

struct Side {
    engine: Engine,
    peer: EndpointId,
    worker: Worker,
    endpoint: Endpoint,
}

type Form = fn(&mut Side, Script) -> Result<()>;

const FORMS: [(&str, Form); 3] =
    [("raw", Side::raw), ("blocking", Side::blocking), ("async", Side::awaiting)];

/// The nanoseconds for each message of each form, in each round.
type Rounds = Vec<[f64; FORMS.len()]>;

impl Side {
    /// `swap` gives the peer's address for this side's.
    fn new(context: &Context, swap: impl Fn(Vec<u8>) -> Vec<u8>) -> Result<Self> {
        let (mut engine, worker) = (Engine::new(context)?, Worker::new(context)?);
        let peer = engine.connect(&swap(engine.address(false)?))?;
        let endpoint = worker.connect(swap(worker.address()?.into()))?;
        Ok(Self { engine, peer, worker, endpoint })
    }

    #[inline(never)]
    fn raw(&mut self, script: Script) -> Result<()> {
        let mut buffer = vec![0; black_box(LEN)];
        for (is_send, count) in script.steps() {
            for _ in 0..count {
                let span = Span::of_mut(&mut buffer);
                // SAFETY: the buffer is left alone until the operation is over.
                let (source, sink) = unsafe { (Source::contiguous(span), Sink::contiguous(span)) };
                let posted = match is_send {
                    true => self.engine.tag_send(self.peer, TAG.0, source, 0)?,
                    false => self.engine.tag_receive(TAG.0, !0, sink, 0),
                };
                match posted {
                    Posted::Done(completion) => completion.result?,
                    Posted::Pending(_) => self.next_completion().result?,
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn next_completion(&mut self) -> Completion {
        loop {
            if let Polled::Received { completion, .. } = self.engine.poll_with(Some) {
                return completion;
            } else if let Some(Notice::Completed(completion)) = self.engine.next_notice() {
                return completion;
            }
        }
    }

    #[inline(never)]
    fn blocking(&mut self, script: Script) -> Result<()> {
        let mut buffer = vec![0; black_box(LEN)];
        for (is_send, count) in script.steps() {
            for _ in 0..count {
                match is_send {
                    true => self.endpoint.send_blocking(TAG, buffer.as_slice())?,
                    false => _ = self.worker.receive_blocking(TAG, buffer.as_mut_slice())?,
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn awaiting(&mut self, script: Script) -> Result<()> {
        self.worker.block_on(async {
            let mut buffer = vec![0; black_box(LEN)];
            for (is_send, count) in script.steps() {
                for _ in 0..count {
                    buffer = match is_send {
                        true => self.endpoint.send(TAG, buffer).await?,
                        false => self.worker.receive(TAG, buffer).await?.buffer,
                    };
                }
            }
            Ok(())
        })
    }

    fn measure(&mut self, script: Script, messages: usize) -> Result<Rounds> {
        let mut rounds = vec![[0.0; FORMS.len()]; ROUNDS];
        for round in &mut rounds {
            for (time, (_, form)) in round.iter_mut().zip(FORMS) {
                let start = Instant::now();
                form(self, script)?;
                *time = start.elapsed().as_nanos() as f64 / messages as f64;
            }
        }
        Ok(rounds)
    }
}

fn on_one_core(context: &Context) -> Result<Rounds> {
    let script = Script { times: BURSTS, sends: BURST, receives: BURST, leads: true };
    Side::new(context, |own| own)?.measure(script, BURSTS * BURST)
}

fn on_two_cores(context: &Context, script: Script) -> Result<Rounds> {
    let allowed = sched_getaffinity(None).expect("a thread can read its affinity");
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let ((to_peer, from_us), (to_us, from_peer)) = (channel(), channel());
    let sides = [(script, to_peer, from_peer), (script.peers(), to_us, from_us)];
    std::thread::scope(|scope| {
        let [ours, theirs] = sides.map(|(script, ours, theirs)| {
            let mut core = CpuSet::new();
            core.set(cores.next().expect("this test needs two cores"));
            scope.spawn(move || {
                let swap = |address| ours.send(address).ok().and_then(|()| theirs.recv().ok());
                let mut side = Side::new(context, |address| swap(address).expect("the other side"))?;
                // Only now, so that the library's background thread does not inherit it.
                sched_setaffinity(None, &core).expect("a core that is allowed");
                side.measure(script, script.times * (script.sends + script.receives))
            })
        });
        theirs.join().and(ours.join()).expect("neither side panics")
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let tests = [
        ("ping-pong", Some(Script { times: ROUND_TRIPS, sends: 1, receives: 1, leads: true })),
        ("stream", Some(Script { times: WINDOWS, sends: WINDOW, receives: 1, leads: true })),
        ("one-core", None),
    ];
    let wanted = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    if let Some(name) = wanted.as_ref().filter(|name| tests.iter().all(|(test, _)| test != name)) {
        let message = format!("there is no test {name:?}; try ping-pong, stream or one-core");
        return Err(Error::new(Status::InvalidParam, message));
    }
    let context = Context::builder().config(Config::from_env()?.with("TLS", "shm")?).build()?;
    println!("{:10} {:9} {:>13} {:>12}", "test", "form", "ns a message", "against raw");
    for (test, script) in tests.into_iter().filter(|(test, _)| wanted.as_ref().is_none_or(|it| it == test)) {
        let rounds = script.map_or_else(|| on_one_core(&context), |script| on_two_cores(&context, script))?;
        for (index, (form, _)) in FORMS.iter().enumerate() {
            let time = median(rounds.iter().map(|round| round[index]));
            let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
            println!("{test:10} {form:9} {time:13.1} {ratio:12.2}");
        }
    }
    Ok(())
}
