//! What the safe forms cost beside the raw engine, for 8-byte messages between two threads over shared memory.
//!
//! `cargo bench -p ucp --bench forms`. Each round runs every form in turn on both sides, since only ratios taken
//! close together mean anything. The table has the medians.
#![allow(unsafe_code)]

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use ucp::raw::{Engine, Notice, Posted, Sink, Source, Span};
use ucp::{Config, Context, Endpoint, EndpointId, Result, Tag, Worker};

const ROUNDS: usize = 15;
const ROUND_TRIPS: usize = 100_000;
/// A stream is this many windows, each of which its receiver acknowledges.
const WINDOWS: usize = 2_000;
const WINDOW: usize = 256;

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

impl Side {
    fn new(context: &Context, (ours, theirs): (Sender<Vec<u8>>, Receiver<Vec<u8>>)) -> Result<Self> {
        let swap =
            |address| ours.send(address).ok().and_then(|()| theirs.recv().ok()).expect("the other side");
        let (mut engine, worker) = (Engine::new(context)?, Worker::new(context)?);
        let peer = engine.connect(&swap(engine.address(false)?))?;
        let endpoint = worker.connect(swap(worker.address()?.into()))?;
        Ok(Self { engine, peer, worker, endpoint })
    }

    fn raw(&mut self, script: Script) -> Result<()> {
        let mut buffer = [0; 8];
        for (is_send, count) in script.steps() {
            for _ in 0..count {
                let span = Span::of_mut(&mut buffer);
                // SAFETY: the buffer is left alone until the operation is over.
                let (source, sink) = unsafe { (Source::contiguous(span), Sink::contiguous(span)) };
                let posted = match is_send {
                    true => self.engine.tag_send(self.peer, TAG.0, source, 0)?,
                    false => self.engine.tag_receive(TAG.0, !0, sink, 0),
                };
                let completion = match posted {
                    Posted::Done(completion) => completion,
                    Posted::Pending(_) => loop {
                        self.engine.progress();
                        if let Some(Notice::Completed(completion)) = self.engine.next_notice() {
                            break completion;
                        }
                    },
                };
                completion.result?;
            }
        }
        Ok(())
    }

    fn blocking(&mut self, script: Script) -> Result<()> {
        let mut buffer = [0; 8];
        for (is_send, count) in script.steps() {
            for _ in 0..count {
                match is_send {
                    true => self.endpoint.send_blocking(TAG, buffer.as_slice())?,
                    false => _ = self.worker.receive_blocking(TAG, &mut buffer)?,
                }
            }
        }
        Ok(())
    }

    fn awaiting(&mut self, script: Script) -> Result<()> {
        self.worker.block_on(async {
            let mut buffer = vec![0; 8];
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

    /// The nanoseconds for each message of each form, in each round.
    fn measure(&mut self, script: Script) -> Result<Vec<[f64; FORMS.len()]>> {
        let messages = (script.times * (script.sends + script.receives)) as f64;
        let mut rounds = vec![[0.0; FORMS.len()]; ROUNDS];
        for round in &mut rounds {
            for (time, (_, form)) in round.iter_mut().zip(FORMS) {
                let start = Instant::now();
                form(self, script)?;
                *time = start.elapsed().as_nanos() as f64 / messages;
            }
        }
        Ok(rounds)
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let scripts = [
        ("ping-pong", Script { times: ROUND_TRIPS, sends: 1, receives: 1, leads: true }),
        ("stream", Script { times: WINDOWS, sends: WINDOW, receives: 1, leads: true }),
    ];
    let context = Context::builder().config(Config::from_env()?.with("TLS", "shm")?).build()?;
    let ((to_peer, from_us), (to_us, from_peer)) = (channel(), channel());
    let peer_context = context.clone();
    let peer = std::thread::spawn(move || {
        let mut side = Side::new(&peer_context, (to_us, from_us))?;
        scripts.iter().try_for_each(|(_, script)| side.measure(script.peers()).map(drop))
    });

    let mut side = Side::new(&context, (to_peer, from_peer))?;
    println!("{:10} {:9} {:>13} {:>12}", "test", "form", "ns a message", "against raw");
    for (test, script) in scripts {
        let rounds = side.measure(script)?;
        for (index, (form, _)) in FORMS.iter().enumerate() {
            let time = median(rounds.iter().map(|round| round[index]));
            let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
            println!("{test:10} {form:9} {time:13.1} {ratio:12.2}");
        }
    }
    peer.join().expect("the peer does not panic")
}
