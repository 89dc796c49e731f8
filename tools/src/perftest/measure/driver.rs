//! The measuring loops, which are the same for every layer.
//!
//! Every wait ends when the peer gives up, and lets others have the CPU once it has gone on for long.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ucs::{Result, Status};

use super::lane::Lane;
use super::meter::{Meter, Reading, Timing};
use super::stock::Stock;
use crate::perftest::catalog::{Op, Pattern};
use crate::perftest::spec::Spec;

/// How many idle polls go by between two looks at the clock.
const POLLS_A_LOOK: u32 = 32;
/// How long a wait spins before it yields the CPU. A yield then adds little to it.
const SPIN_TIME: Duration = Duration::from_micros(20);
/// How often the target of `-o` polls, for the sake of setting up and flushing connections.
const IDLE_TARGET_NAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
    /// The lane is connected to itself.
    Both,
}

/// What the main thread tells the measuring ones. They publish no data, so they need no ordering.
#[derive(Default)]
pub struct Signals {
    /// The peer or another thread has failed.
    pub give_up: AtomicBool,
    /// The peer needs no more progress from us.
    pub peer_done: AtomicBool,
}

pub struct Driver<'a, L> {
    lane: &'a mut L,
    spec: &'a Spec,
    role: Role,
    signals: &'a Signals,
    /// How many messages should have receives by now.
    expected: u64,
    /// Whether waits sleep. A put into mapped memory wakes nobody, so waiting for one never does.
    sleeps: bool,
    idle_polls: u32,
    /// When the clock was first read since anything happened.
    idle_since: Instant,
}

impl<'a, L: Lane> Driver<'a, L> {
    pub fn new(lane: &'a mut L, spec: &'a Spec, role: Role, signals: &'a Signals) -> Self {
        let watches_memory = spec.test.pattern == Pattern::PingPong && !spec.test.op.is_message();
        let sleeps = spec.sleep && !watches_memory;
        Self { lane, spec, role, signals, expected: 0, sleeps, idle_polls: 0, idle_since: Instant::now() }
    }

    /// Does this side's part. Unless that is only to respond, it returns the timing.
    pub fn run(&mut self, interim: &dyn Fn(Reading)) -> Result<Option<Timing>> {
        let Spec { warmup, iterations, test, .. } = *self.spec;
        let total = warmup + iterations;
        if self.role == Role::Responder {
            return self.respond(total).map(|()| None);
        }
        self.settle()?;
        let mut meter = Meter::new(self.spec, &|_| {});
        self.initiate(0..warmup, &mut meter)?;
        // While a message is on its way to another process, reading the clock delays nothing.
        let clock_is_free = test.pattern == Pattern::PingPong && self.role == Role::Initiator;
        let stride = if clock_is_free { 1 } else { meter.finish().stride() };
        // Operations start and end in bunches, so only a whole window tells the time that each takes.
        let stride = stride.max(self.spec.window as u64);
        let mut meter = Meter::new(self.spec, interim).with_stride(stride);
        self.initiate(warmup..total, &mut meter)?;
        let timing = meter.finish();
        if self.spec.verify && test.op == Op::Add {
            self.post(Op::FetchAdd, total)?;
        }
        self.settle().map(|()| Some(timing))
    }

    /// Serves the peer until it has finished too. Any failure now is the peer's to report.
    pub fn linger(&mut self) {
        while !self.signals.peer_done.load(Ordering::Relaxed) && self.turn().is_ok() {
            if self.spec.idle_target {
                thread::sleep(IDLE_TARGET_NAP);
            }
        }
    }

    fn initiate(&mut self, sequences: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        let (op, pattern) = (self.spec.test.op, self.spec.test.pattern);
        let Range { start: first, end } = sequences;
        meter.start();
        for sequence in sequences {
            if pattern == Pattern::PingPong {
                self.serve(sequence)?
            } else {
                self.flood(sequence, end)?
            }
            // An iteration is counted once the next has started, so that the clock is read during the wait.
            if sequence > first && meter.tick() {
                self.check_signals()?;
            }
            if pattern == Pattern::PingPong {
                self.await_turn(sequence)?;
            } else if self.role == Role::Both && op.is_message() {
                self.expected = sequence + 1;
                self.turn()?;
            }
        }
        if pattern != Pattern::PingPong {
            let expected = self.expected;
            self.wait(|stock| stock.arrived >= expected)?;
            self.settle()?;
        }
        meter.stop(end - first);
        Ok(())
    }

    fn respond(&mut self, total: u64) -> Result<()> {
        if self.spec.test.pattern == Pattern::PingPong {
            for sequence in 0..total {
                self.await_turn(sequence)?;
                self.serve(sequence)?;
            }
            self.settle()?;
        } else if self.spec.test.op.is_message() {
            self.expected = total;
            self.wait(|stock| stock.arrived >= total)?;
        }
        Ok(())
    }

    /// Starts this side's half of a round trip.
    #[inline]
    fn serve(&mut self, sequence: u64) -> Result<()> {
        let op = self.spec.test.op;
        if op != Op::Put {
            return self.post(op, sequence);
        }
        self.prepare(op, sequence)?;
        if self.spec.verify {
            // The bytes of one put land in any order, so all but the mark go ahead of it.
            self.lane.stock().mark(sequence);
            self.start(op, sequence)?;
            self.settle()?;
        }
        self.lane.stock().mark(sequence + 1);
        self.start(op, sequence)
    }

    /// Waits for the other side's half of a round trip.
    #[inline]
    fn await_turn(&mut self, sequence: u64) -> Result<()> {
        match self.spec.test.op {
            Op::Put => {
                self.wait(|stock| stock.is_marked(sequence))?;
                self.lane.stock().check_put(sequence)
            }
            Op::Add => self.wait(|stock| stock.inbox.first_word() > sequence),
            _ => {
                self.expected = sequence + 1;
                self.wait(|stock| stock.arrived > sequence)
            }
        }
    }

    /// Starts one of the operations before `end` that only this side starts.
    #[inline]
    fn flood(&mut self, sequence: u64, end: u64) -> Result<()> {
        let (op, slots) = (self.spec.test.op, self.lane.stock().inbox.slots());
        // What a get finds in a slot is the payload that has the slot's number.
        self.post(op, if op == Op::Get { sequence & (slots - 1) } else { sequence })?;
        let next = sequence + 1;
        if self.spec.verify && op == Op::Put && (next.is_multiple_of(slots) || next == end) {
            // The target cannot tell when a put has landed, so each is read back before its slot is used again.
            self.settle()?;
            (sequence / slots * slots..next).try_for_each(|put| self.post(Op::Get, put))?;
            self.settle()?;
        }
        Ok(())
    }

    #[inline]
    fn post(&mut self, op: Op, sequence: u64) -> Result<()> {
        self.prepare(op, sequence)?;
        self.start(op, sequence)
    }

    #[inline]
    fn prepare(&mut self, op: Op, sequence: u64) -> Result<()> {
        self.wait(|stock| stock.has_room(sequence))?;
        self.lane.stock().prepare(op, sequence);
        Ok(())
    }

    #[inline]
    fn start(&mut self, op: Op, sequence: u64) -> Result<()> {
        while !self.lane.start(op, sequence)? {
            self.turn()?;
        }
        Ok(())
    }

    /// Waits until all that this side has started is over.
    fn settle(&mut self) -> Result<()> {
        while !self.lane.flush()? {
            self.turn()?;
        }
        self.wait(|stock| stock.under_way == 0)
    }

    #[inline]
    fn wait(&mut self, is_over: impl Fn(&Stock) -> bool) -> Result<()> {
        while !is_over(self.lane.stock()) {
            self.turn()?;
        }
        self.idle_polls = 0;
        Ok(())
    }

    #[inline]
    fn turn(&mut self) -> Result<()> {
        let arrived = self.lane.stock().arrived;
        self.lane.expect(self.expected)?;
        if self.lane.stock().arrived != arrived || self.lane.progress()? {
            self.idle_polls = 0;
            return Ok(());
        }
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.sleeps || self.idle_polls.is_multiple_of(POLLS_A_LOOK) { self.rest() } else { Ok(()) }
    }

    #[cold]
    fn rest(&mut self) -> Result<()> {
        self.check_signals()?;
        if self.sleeps {
            return self.lane.sleep();
        } else if self.idle_polls == POLLS_A_LOOK {
            self.idle_since = Instant::now();
        } else if self.idle_since.elapsed() > SPIN_TIME {
            thread::yield_now();
        }
        Ok(())
    }

    fn check_signals(&self) -> Result<()> {
        if self.signals.give_up.load(Ordering::Relaxed) { Err(Status::Canceled.into()) } else { Ok(()) }
    }
}
