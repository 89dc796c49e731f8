//! The ring's own code on loom's memory, under each order of events that the memory model allows.
//!
//! Loom reports a payload that is read too early or overwritten too soon as a data race, and a lost wake-up as a
//! deadlock.
#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::*;

/// What a run leaves out, to show that the model would notice.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedHeader,
    RelaxedReport,
    NoFences,
    StaleStampKept,
}

struct Line {
    first_word: AtomicU64,
    rest: UnsafeCell<usize>,
}

struct Pages {
    lines: Vec<Line>,
    consumed: AtomicU64,
    beacon: AtomicU64,
    bell: AtomicU64,
    waiter: AtomicU64,
    flaw: Flaw,
    /// What wakes each side.
    to_consumer: Notify,
    to_producer: Notify,
}

// SAFETY: loom checks each access to the cells.
unsafe impl Sync for Pages {}

impl Pages {
    fn word(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Header(offset) => &self.lines[offset / LINE].first_word,
            Word::Consumed => &self.consumed,
            Word::Beacon => &self.beacon,
            Word::Bell => &self.bell,
            Word::Waiter => &self.waiter,
        }
    }

    fn lines(&self, offset: usize, len: usize) -> &[Line] {
        &self.lines[offset / LINE..][..record_len(len) / LINE]
    }
}

impl Memory for Arc<Pages> {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        match (self.flaw, word) {
            (Flaw::StaleStampKept, Word::Header(_)) if value == 0 => {}
            (Flaw::RelaxedHeader, Word::Header(_)) | (Flaw::RelaxedReport, Word::Consumed) => {
                self.word(word).store(value, Relaxed);
            }
            _ => self.word(word).store(value, order),
        }
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.word(word).swap(value, order)
    }

    fn fence(&self) {
        if self.flaw != Flaw::NoFences {
            fence(SeqCst);
        }
    }
}

/// Messages of `lines` cache lines each, through a ring of `capacity` lines.
#[derive(Clone, Copy)]
struct Run {
    capacity: usize,
    /// After so many lines, the producer ends a lap.
    lap: usize,
    lines: &'static [usize],
    sleeps: bool,
    flaw: Flaw,
}

impl Run {
    fn lens(self) -> impl Iterator<Item = (usize, usize)> {
        (1..).zip(self.lines.iter().map(|lines| lines * LINE - HEADER))
    }

    fn produce(self, pages: Arc<Pages>) {
        let mut producer = Producer::new(pages.clone(), self.capacity * LINE, self.sleeps);
        producer.set_lap(self.lap * LINE);
        for (number, len) in self.lens() {
            let offset = loop {
                producer.refresh();
                if let Some(offset) = producer.reserve(len) {
                    break offset;
                } else if !self.sleeps {
                    thread::yield_now();
                } else {
                    producer.expect_wake();
                    if !producer.has_room(len) {
                        pages.to_producer.wait();
                    }
                }
            };
            for (index, line) in pages.lines(offset, len).iter().enumerate() {
                // SAFETY: loom checks it.
                line.rest.with_mut(|rest| unsafe { *rest = number });
                if index > 0 {
                    // The worst payload there is: the header that this line would have in the next lap.
                    let next_lap = producer.cursor.lap + (self.capacity * LINE) as u64;
                    line.first_word.store(stamp(next_lap).into(), Relaxed);
                }
            }
            if producer.publish(len, 0) && self.sleeps && producer.take_bell() {
                pages.to_consumer.notify();
            }
        }
    }

    fn consume(self, pages: &Arc<Pages>) {
        let mut consumer = Consumer::new(pages.clone(), self.capacity * LINE, self.sleeps);
        for (number, sent) in self.lens() {
            let record = loop {
                if consumer.owes_report() && consumer.report() {
                    pages.to_producer.notify();
                }
                if let Some(record) = consumer.peek() {
                    break record;
                } else if !self.sleeps {
                    thread::yield_now();
                } else {
                    consumer.set_bell();
                    pages.fence();
                    if consumer.peek().is_none() {
                        pages.to_consumer.wait();
                    }
                }
            };
            let Record::Message(place @ Place { offset, len, .. }) = record else {
                panic!("{record:?} was never sent")
            };
            assert_eq!(len, sent, "a record that was never sent");
            consumer.skip(place);
            for line in pages.lines(offset, len) {
                // SAFETY: loom checks it.
                assert_eq!(line.rest.with(|rest| unsafe { *rest }), number);
            }
        }
        assert_eq!(consumer.peek(), None, "a record that was never sent");
    }

    fn check(self) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(3);
        model.check(move || {
            let line = |_| Line { first_word: 0.into(), rest: UnsafeCell::new(0) };
            let (consumed, beacon, bell, waiter, to_consumer, to_producer) = Default::default();
            let lines = (0..2 * self.capacity).map(line).collect();
            let pages = Arc::new(Pages {
                lines,
                consumed,
                beacon,
                bell,
                waiter,
                flaw: self.flaw,
                to_consumer,
                to_producer,
            });
            let theirs = pages.clone();
            let producer = thread::spawn(move || self.produce(theirs));
            self.consume(&pages);
            producer.join().unwrap();
        });
    }
}

/// The second message runs into the slack, and the last two start on lines that held payload.
const WRAPPING: Run =
    Run { capacity: 4, lap: usize::MAX / LINE, lines: &[2, 3, 1, 1], sleeps: false, flaw: Flaw::None };
/// The first message is too short to be reported, and the last has room only once the second has been.
const LAZY: Run = Run { capacity: 2 * REPORTS, lines: &[1, 2, 2 * REPORTS - 3], ..WRAPPING };
/// Each lap ends early, and the last record starts on a line that held payload.
const SHORT_LAPS: Run = Run { capacity: 8, lap: 2, lines: &[3, 1, 1], ..WRAPPING };
/// Each message fills the ring, so both sides sleep.
const SLEEPING: Run = Run { lines: &[3, 3], sleeps: true, ..WRAPPING };

#[test]
fn messages_arrive_whole_and_in_order_across_a_wrap() {
    WRAPPING.check();
}

#[test]
fn a_lap_that_ends_early_loses_and_overwrites_nothing() {
    SHORT_LAPS.check();
}

#[test]
fn a_late_report_never_leaves_the_producer_waiting() {
    LAZY.check();
}

#[test]
fn neither_side_sleeps_through_a_message_or_room() {
    SLEEPING.check();
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_header_that_does_not_publish_its_payload() {
    Run { flaw: Flaw::RelaxedHeader, ..WRAPPING }.check();
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_report_that_does_not_give_up_its_lines() {
    Run { flaw: Flaw::RelaxedReport, ..WRAPPING }.check();
}

#[test]
#[should_panic(expected = "never sent")]
fn the_model_sees_payload_pass_for_a_header() {
    Run { flaw: Flaw::StaleStampKept, ..WRAPPING }.check();
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_sees_a_lost_wake_up() {
    Run { flaw: Flaw::NoFences, ..SLEEPING }.check();
}
