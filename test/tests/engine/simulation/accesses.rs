//! Puts, gets, atomic operations, fences and flushes.
//!
//! Each link has a window of its own in its peer's memory, and a model of it on which accesses take effect in the
//! order posted. Two that overlap get a fence between them if a device may carry out either or both are batches of puts, and none otherwise. So
//! the model says what each get and each fetch must return.

use std::fmt::Arguments;
use std::ops::Range;

use ucp::raw::{Direction, EndpointId};
use ucp::{AtomicOp, Batch, MapOptions, Region, RemoteKey, Segment};

use super::links::Link;
use super::operations::{Kind, assert_same, payload};
use super::scenario;
use super::world::World;
use crate::rig::{Buffer, Shape};

const WORD: usize = size_of::<u64>();
/// A window is checked and overwritten in cells of this length.
const CELL: usize = 1024;
const CELLS: usize = 24;
const WINDOW_LEN: usize = CELL * CELLS;

struct Access {
    range: Range<usize>,
    writes: bool,
    may_use_device: bool,
    is_batch_put: bool,
    /// What it has to return.
    expected: Option<Vec<u8>>,
}

/// How many accesses had been posted once the last one to write it, and the last one to touch it, had.
#[derive(Clone, Copy, Default)]
struct Cell {
    written: usize,
    touched: usize,
}

pub struct Window {
    region: Region,
    key: RemoteKey,
    model: Vec<u8>,
    accesses: Vec<Access>,
    cells: [Cell; CELLS],
    /// How many accesses came before the last fence.
    fenced: usize,
    /// An access or a flush has reported a failure, which no later flush has to repeat.
    is_in_doubt: bool,
}

impl Window {
    pub fn posted(&self) -> usize {
        self.accesses.len()
    }

    pub fn fenced(&self) -> usize {
        self.fenced
    }

    /// Acts as an owner that has heard from `witness` that the first `count` accesses are over. It finds their bytes
    /// in place, and reuses the memory, which spoils a get that has yet to read it.
    pub fn check_over(&mut self, count: usize, witness: Arguments<'_>) {
        for (index, cell) in
            self.cells.iter_mut().enumerate().filter(|(_, cell)| cell.touched > 0 && cell.written <= count)
        {
            let (mut found, model) = ([0; CELL], &mut self.model[index * CELL..][..CELL]);
            self.region.read(index * CELL, &mut found).unwrap();
            assert_same(&found, model, format_args!("{witness} came before the puts to cell {index}"));
            if cell.touched <= count {
                model.copy_from_slice(payload(count * CELLS + index, CELL));
                self.region.write(index * CELL, model).unwrap();
                *cell = Cell::default();
            }
        }
    }

    fn needs_fence(&self, next: &Access) -> bool {
        self.accesses[self.fenced..].iter().any(|earlier| {
            let overlap = earlier.range.start < next.range.end && next.range.start < earlier.range.end;
            let is_unordered =
                earlier.may_use_device || next.may_use_device || (earlier.is_batch_put && next.is_batch_put);
            overlap && (earlier.writes || next.writes) && is_unordered
        })
    }

    fn add(&mut self, access: Access) {
        let count = self.accesses.len() + 1;
        for cell in &mut self.cells[access.range.start / CELL..access.range.end.div_ceil(CELL)] {
            *cell = Cell { written: if access.writes { count } else { cell.written }, touched: count };
        }
        self.accesses.push(access);
    }
}

impl World {
    pub fn map_window(&mut self, [from, to]: [usize; 2], endpoint: EndpointId) -> Window {
        let (model, context) =
            (payload(self.links.len(), WINDOW_LEN).to_vec(), self.workers[to].engine.context());
        let options = MapOptions::new().relaxed_ordering(self.random.bool());
        // Device atomics are refused when no registration works.
        let region = context
            .map(model.clone(), options.device_atomics(self.scenario.device_atomics))
            .or_else(|_| context.map(model.clone(), options))
            .unwrap();
        let key = self.workers[from].engine.unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
        Window {
            region,
            key,
            model,
            accesses: Vec::new(),
            cells: [Cell::default(); CELLS],
            fenced: 0,
            is_in_doubt: false,
        }
    }

    /// Posts a few accesses, and often a fence and a message that tells the owner of them.
    pub fn access_and_tell(&mut self, link: usize) {
        (0..self.random.usize(1..5)).for_each(|_| self.access(link));
        if self.random.bool() {
            self.fence(self.links[link].from);
            self.send(link);
        }
    }

    /// Where the next access of `len` bytes goes: often onto the end of the last one, which is the last to be done.
    fn place_access(&mut self, link: usize, len: usize, align: usize) -> Range<usize> {
        let last = self.links[link].window.accesses.last().filter(|_| self.random.bool());
        let start =
            last.map_or_else(|| self.random.usize(..WINDOW_LEN), |last| last.range.end.saturating_sub(len));
        let start = start.min(WINDOW_LEN - len) / align * align;
        start..start + len
    }

    fn access(&mut self, link: usize) {
        let has_device = self.scenario.profile().caps.features.contains(uct::Features::CHECKED_RMA)
            && !self.scenario.heals;
        let len = 1 + scenario::short_len(&mut self.random);
        let shape = scenario::shape(&mut self.random, len);
        let (is_atomic, is_get, fetches) =
            (self.random.usize(..3) == 0, self.random.bool(), self.random.bool());
        let range =
            if is_atomic { self.place_access(link, WORD, WORD) } else { self.place_access(link, len, 1) };
        let is_batch = self.scenario.has_batches && !is_atomic && self.random.usize(..3) == 0;
        let old = self.links[link].window.model[range.clone()].to_vec();
        let access = Access {
            range: range.clone(),
            writes: is_atomic || !is_get,
            may_use_device: if is_atomic {
                self.scenario.device_atomics
            } else {
                has_device && !is_batch && matches!(shape, Shape::Contiguous | Shape::Scattered)
            },
            is_batch_put: is_batch && !is_get,
            expected: (if is_atomic { fetches } else { is_get }).then(|| old.clone()),
        };
        let (worker, to, offset) = (self.links[link].from, self.links[link].endpoint, range.start as u64);
        if self.links[link].window.needs_fence(&access) {
            self.fence(worker);
        }
        let window = &mut self.links[link].window;
        let (on, kind, key) =
            ((worker, Some(link)), Kind::Access { number: window.posted() }, window.key.clone());
        window.add(access);
        if is_atomic {
            let (atomic, new) = self.any_atomic(u64::from_ne_bytes(old.try_into().unwrap()));
            self.note(format_args!("{atomic:x?} at {offset}"));
            self.links[link].window.model[range].copy_from_slice(&new.to_ne_bytes());
            self.post(on, kind, Buffer::room(WORD), |engine, room, cookie| {
                engine.atomic(to, &key, offset, atomic, fetches.then(|| room.sink()), cookie)
            });
        } else if is_batch {
            self.note(format_args!("batch on {range:?}, which is a get: {is_get}"));
            let data = if is_get {
                (Buffer::room(len), Direction::Get)
            } else {
                let bytes = payload(self.operations.len(), len);
                self.links[link].window.model[range.clone()].copy_from_slice(bytes);
                (Buffer::of(bytes.to_vec(), Shape::Contiguous), Direction::Put)
            };
            let segment = |part: Range<usize>| Segment {
                local: part.start,
                remote: range.start + part.start,
                len: part.len(),
            };
            let segments = Vec::from_iter(self.cut(len).into_iter().rev().map(segment));
            self.post_batch((link, kind), data, |region| Batch::new(region, &key, segments).unwrap());
        } else if is_get {
            self.note(format_args!("get of {range:?}, {shape:?}"));
            self.post(on, kind, Buffer::room(len).shaped(shape), |engine, room, cookie| {
                engine.get(to, &key, offset, room.sink(), cookie)
            });
        } else {
            self.note(format_args!("put to {range:?}, {shape:?}"));
            let bytes = payload(self.operations.len(), len);
            self.links[link].window.model[range].copy_from_slice(bytes);
            self.post(on, kind, Buffer::of(bytes.to_vec(), shape), |engine, buffer, cookie| {
                engine.put(to, &key, offset, buffer.source(), cookie)
            });
        }
    }

    /// An atomic operation, and what it makes of `old`.
    fn any_atomic(&mut self, old: u64) -> (AtomicOp<u64>, u64) {
        let operand = self.random.u64(..);
        match self.random.usize(..5) {
            0 => (AtomicOp::Xor(operand), old ^ operand),
            1 => (AtomicOp::Swap(operand), operand),
            2 => (AtomicOp::CompareSwap { expected: old, new: operand }, operand),
            _ => (AtomicOp::Add(operand), old.wrapping_add(operand)),
        }
    }

    /// Checks what an access returned. It has no cause to fail but its link's.
    pub fn access_ended(&mut self, index: usize, number: usize) -> bool {
        let operation = &self.operations[index];
        let link = operation.link.expect("its link");
        // An owner that has closed its end by force, or at all after a listener, refuses accesses that the model has applied.
        let has_revoked = |mate: &Link| mate.is_forced || (mate.is_accepted && !mate.is_open);
        let is_revoked = self.links[link].mate.is_some_and(|mate| has_revoked(&self.links[mate]));
        let window = &mut self.links[link].window;
        match (operation.result, window.accesses[number].expected.take()) {
            (Some(Ok(())), Some(expected)) if !is_revoked => {
                assert_same(operation.bytes(), &expected, format_args!("operation {index}, {operation:?}"))
            }
            (result, _) => window.is_in_doubt |= result != Some(Ok(())),
        }
        false
    }

    pub fn fence(&mut self, worker: usize) {
        self.note(format_args!("worker {worker} fences"));
        self.workers[worker].engine.fence();
        for link in self.links.iter_mut().filter(|link| link.from == worker) {
            (link.fences, link.window.fenced) = (link.fences + 1, link.window.posted());
        }
    }

    /// Flushes a link, or its whole worker.
    pub fn flush(&mut self, link: usize) {
        let (worker, endpoint, is_whole) =
            (self.links[link].from, self.links[link].endpoint, self.random.usize(..3) == 0);
        let covers = self
            .links
            .iter()
            .enumerate()
            .filter(|&(index, it)| index == link || (is_whole && it.from == worker));
        let kind = Kind::Flush { covers: covers.map(|(index, it)| (index, it.window.posted())).collect() };
        self.post((worker, (!is_whole).then_some(link)), kind, Buffer::room(0), |engine, _, cookie| {
            if is_whole { Ok(engine.flush_all(cookie)) } else { engine.flush(endpoint, cookie) }
        });
    }

    /// Checks that the accesses before a flush that worked are over, and says whether it had a cause to fail.
    pub fn flush_ended(&mut self, index: usize, covers: &[(usize, usize)]) -> bool {
        let (worked, is_whole) =
            (self.operations[index].result == Some(Ok(())), self.operations[index].link.is_none());
        let worker = self.operations[index].worker;
        let whole_flushes = self
            .pending(|it| matches!(it.kind, Kind::Flush { .. }) && (it.worker, it.link) == (worker, None));
        let follows_whole = whole_flushes.first().is_some_and(|&earlier| earlier < index);
        for &(link, count) in covers {
            let link = &mut self.links[link];
            link.window.is_in_doubt |= !worked;
            // A failure is reported once: by the link's close, or by an earlier flush of the worker, which may both be
            // pending still.
            let is_for_another = follows_whole || (is_whole && !link.is_open);
            if !(link.window.is_in_doubt || (is_for_another && self.causes.may_fail(link))) {
                link.window.check_over(count, format_args!("the end of flush {index}"));
            }
        }
        covers.iter().any(|&(link, _)| self.causes.may_fail(&self.links[link]))
    }
}
