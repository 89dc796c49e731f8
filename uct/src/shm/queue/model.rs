//! The queue's own code on loom's memory, under each order of events that the memory model allows.
//!
//! Loom reports a payload that is read too early or overwritten too soon as a data race, and a lost wake-up, or a
//! writer that another holds up, as a deadlock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::*;

const BLOCKS: usize = 2;
/// Each block has room for so many records.
const RECORDS: usize = 2;

/// What a run leaves out, to show that the model would notice.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedRelease,
    NoStamps,
    NoWake,
}

#[derive(Default)]
struct Pages {
    clock: AtomicU64,
    holders: [AtomicU64; BLOCKS],
    fills: [AtomicU64; BLOCKS],
    /// Each record's header, and then a word of payload.
    records: [[UnsafeCell<u64>; 4]; BLOCKS * RECORDS],
    wakeup: Notify,
}

// SAFETY: loom checks each access to the cells.
unsafe impl Sync for Pages {}

/// One thread's view. Once its steps have run out it has stopped for good, and nothing that it does has any effect.
struct View {
    pages: Arc<Pages>,
    steps: Cell<usize>,
    flaw: Flaw,
}

impl View {
    fn step<T>(&self, stopped: T, step: impl FnOnce() -> T) -> T {
        let Some(left) = self.steps.get().checked_sub(1) else { return stopped };
        self.steps.set(left);
        step()
    }

    fn atomic(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Clock => &self.pages.clock,
            Word::Holder(block) => &self.pages.holders[block],
            Word::Fill(block) => &self.pages.fills[block],
            Word::Header(_) => unreachable!("a record's words are plain"),
        }
    }

    fn cell(&self, offset: usize) -> &UnsafeCell<u64> {
        &self.pages.records[offset / LINE][offset % LINE / 8]
    }
}

impl Memory for View {
    const BLOCKS: usize = BLOCKS;
    const BLOCK_LEN: usize = RECORDS * LINE;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        match word {
            Word::Header(offset) if self.flaw == Flaw::NoStamps && offset % LINE == 0 => 0,
            // SAFETY: loom checks it.
            Word::Header(offset) => self.cell(offset).with(|cell| unsafe { *cell }),
            _ => self.atomic(word).load(order),
        }
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        let order =
            if self.flaw == Flaw::RelaxedRelease && matches!(word, Word::Fill(_)) { Relaxed } else { order };
        self.step((), || match word {
            // SAFETY: loom checks it.
            Word::Header(offset) => self.cell(offset).with_mut(|cell| unsafe { *cell = value }),
            // Loom does not order a plain store before a later exchange, as the memory model does.
            _ => _ = self.atomic(word).swap(value, order),
        });
    }

    fn add(&self, word: Word, value: u64) -> u64 {
        self.step(0, || self.atomic(word).fetch_add(value, Ordering::AcqRel))
    }

    fn exchange(&self, word: Word, old: u64, new: u64) -> bool {
        self.step(false, || self.atomic(word).compare_exchange(old, new, Ordering::AcqRel, Relaxed).is_ok())
    }
}

/// It sends a record for each of `blocks`, the one that it tries first, and stops after so many `steps`.
#[derive(Clone, Copy)]
struct Writer {
    blocks: &'static [usize],
    steps: usize,
}

impl Writer {
    const fn of(blocks: &'static [usize]) -> Self {
        Self { blocks, steps: usize::MAX }
    }

    fn run(self, key: u64, view: &View) {
        for (number, &first) in (0..).zip(self.blocks) {
            let claim = loop {
                match Claim::take(view, key + 1, (first, BLOCKS), 8) {
                    Some(claim) => break claim,
                    None if view.steps.get() == 0 => return,
                    None => thread::yield_now(),
                }
            };
            view.store(Word::Header(claim.offset::<View>()), number, Relaxed);
            claim.publish(view, Label { key, kind: 1, len: 8 });
            ring(view, || {
                view.step((), || {
                    if view.flaw != Flaw::NoWake {
                        view.pages.wakeup.notify();
                    }
                })
            });
        }
    }
}

/// The reader sleeps whenever it has nothing to take, until it has all of each writer that does not stop.
fn check(writers: &[Writer], flaw: Flaw) {
    let (mut model, writers) = (loom::model::Builder::new(), writers.to_vec());
    model.preemption_bound.get_or_insert(if writers.len() == 1 { 2 } else { 1 });
    model.check(move || {
        let pages = Arc::new(Pages::default());
        let view = |steps| View { pages: pages.clone(), steps: Cell::new(steps), flaw };
        let spawn = |(key, &writer): (u64, &Writer)| {
            let view = view(writer.steps);
            thread::spawn(move || writer.run(key, &view))
        };
        let threads: Vec<_> = (0..).zip(&writers).map(spawn).collect();
        let (view, mut reader, mut counts) = (view(usize::MAX), Reader::default(), vec![0; writers.len()]);
        while writers
            .iter()
            .zip(&counts)
            .any(|(it, &count)| it.steps == usize::MAX && count < it.blocks.len())
        {
            if !reader.start(&view) && reader.arm(&view) {
                pages.wakeup.wait();
            }
            while let Some(record) = reader.front(&view) {
                let count = &mut counts[record.label.key as usize];
                assert_eq!(view.load(Word::Header(record.offset), Relaxed), *count as u64, "out of order");
                *count += 1;
                reader.skip(record);
            }
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// The second record goes to a block that the reader looks at before that of the first.
const BACKWARDS: Writer = Writer::of(&[1, 0]);
/// The last record finds its block full, or emptied.
const REFILLING: Writer = Writer::of(&[0, 0, 0]);

#[test]
fn a_writers_records_keep_their_order_across_blocks() {
    check(&[BACKWARDS], Flaw::None);
    check(&[Writer::of(&[0, 1, 0])], Flaw::None);
}

#[test]
fn a_block_is_written_again_only_once_it_has_been_read() {
    check(&[REFILLING], Flaw::None);
}

#[test]
fn writers_that_want_the_same_block_both_get_through() {
    check(&[Writer::of(&[0]); 2], Flaw::None);
}

#[test]
fn a_writer_that_stops_at_any_step_holds_up_neither_another_nor_the_reader() {
    /// The claim, the payload, three words of header, the fill, the release, the ring, the wake-up and its note.
    const STEPS: usize = 10;
    for steps in 1..STEPS {
        check(&[Writer { blocks: &[0], steps }, Writer::of(&[0])], Flaw::None);
    }
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_record_that_is_published_without_its_bytes() {
    check(&[Writer::of(&[0, 0])], Flaw::RelaxedRelease);
}

#[test]
#[should_panic(expected = "out of order")]
fn the_model_sees_records_that_are_taken_without_their_stamps() {
    check(&[BACKWARDS], Flaw::NoStamps);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_sees_a_lost_wake_up() {
    check(&[Writer::of(&[0])], Flaw::NoWake);
}
