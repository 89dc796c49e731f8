//! Streams, events, and copies that end late.
//!
//! The default stream's work is over within its call. No other stream waits for it, or for each other.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;

use crate::{Code, Outcome, World, forbid, require};

/// A stream ends a copy at every so many queries.
const QUERIES_A_COPY: u32 = 3;

#[derive(Clone, Copy)]
enum Work {
    Copy { to: usize, from: usize, len: usize },
    Fill { to: usize, byte: u8, len: usize },
}

#[derive(Default)]
struct Stream {
    context: usize,
    queue: VecDeque<Work>,
    /// How much work has ended.
    ended: usize,
    queries: u32,
}

struct Event {
    context: usize,
    /// Its stream, and how much work comes before it there.
    record: Option<(usize, usize)>,
}

#[derive(Default)]
pub struct Streams {
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Event>,
    pub is_held: bool,
}

impl Streams {
    fn in_flight(&self) -> impl Iterator<Item = &Work> {
        self.streams.values().flat_map(|stream| &stream.queue)
    }

    pub fn count(&self, what: &str) -> Option<usize> {
        match what {
            "streams" => Some(self.streams.len()),
            "events" => Some(self.events.len()),
            "copies in flight" => Some(self.in_flight().count()),
            _ => None,
        }
    }

    /// Whether work that has not ended reads or writes any of these bytes.
    pub fn touch(&self, start: usize, len: usize) -> bool {
        let overlaps = |other: usize, other_len: usize| other < start + len && start < other + other_len;
        self.in_flight().any(|work| match *work {
            Work::Copy { to, from, len } => overlaps(to, len) || overlaps(from, len),
            Work::Fill { to, len, .. } => overlaps(to, len),
        })
    }

    pub fn forget(&mut self, context: usize) {
        self.streams.retain(|_, stream| stream.context != context);
        self.events.retain(|_, event| event.context != context);
    }

    fn stream(&mut self, handle: usize) -> &mut Stream {
        forbid(!self.streams.contains_key(&handle), "a stream is used that does not exist");
        self.streams.entry(handle).or_default()
    }

    fn event(&mut self, handle: usize) -> &mut Event {
        forbid(!self.events.contains_key(&handle), "an event is used that does not exist");
        self.events.get_mut(&handle).expect("an event that exists")
    }
}

impl World {
    unsafe fn run(&self, work: Work) -> Outcome {
        match work {
            Work::Fill { to, byte, len } => {
                self.memory
                    .runs(to, len)?
                    .into_iter()
                    .for_each(|(at, len)| (at as *mut u8).write_bytes(byte, len));
            }
            Work::Copy { to, mut from, len } => {
                for (mut to, len) in self.memory.runs(to, len)? {
                    for (run, len) in self.memory.runs(from, len)? {
                        ptr::copy(run as *const u8, to as *mut u8, len);
                        (to, from) = (to + len, from + len);
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn queue(&mut self, work: Work, stream: usize) -> Outcome {
        let context = self.current()?;
        if stream == 0 {
            return self.run(work);
        }
        require(self.streams.stream(stream).context == context, Code::InvalidHandle)?;
        self.streams.stream(stream).queue.push_back(work);
        Ok(())
    }

    /// Ends a stream's oldest work, and says whether it had any.
    unsafe fn advance(&mut self, stream: usize) -> Outcome<bool> {
        let Some(work) = self.streams.stream(stream).queue.pop_front() else { return Ok(false) };
        self.streams.stream(stream).ended += 1;
        self.run(work).map(|()| true).map_err(|_| Code::IllegalAddress)
    }
}

calls! {
    fn cuStreamCreate(world, stream: *mut usize, flags: u32) {
        require(flags <= 1, Code::InvalidValue)?;
        let context = world.current()?;
        *stream = world.number() as usize;
        world.streams.streams.insert(*stream, Stream { context, ..Stream::default() });
    }

    fn cuStreamSynchronize(world, stream: usize) {
        world.current()?;
        while stream != 0 && world.advance(stream)? {}
    }

    fn cuStreamDestroy_v2(world, stream: usize) {
        world.current()?;
        forbid(!world.streams.stream(stream).queue.is_empty(), "a stream is destroyed with nobody waiting for its copies");
        world.streams.streams.remove(&stream);
    }

    fn cuEventCreate(world, event: *mut usize, _flags: u32) {
        let context = world.current()?;
        *event = world.number() as usize;
        world.streams.events.insert(*event, Event { context, record: None });
    }

    fn cuEventRecord(world, event: usize, stream: usize) {
        world.current()?;
        let Stream { context, ref queue, ended, .. } = *world.streams.stream(stream);
        let position = ended + queue.len();
        require(world.streams.event(event).context == context, Code::InvalidHandle)?;
        world.streams.event(event).record = Some((stream, position));
    }

    fn cuEventQuery(world, event: usize) {
        world.current()?;
        if let Some((handle, position)) = world.streams.event(event).record {
            let (is_held, stream) = (world.streams.is_held, world.streams.stream(handle));
            stream.queries += u32::from(stream.ended < position);
            if stream.ended < position && !is_held && stream.queries.is_multiple_of(QUERIES_A_COPY) {
                world.advance(handle)?;
            }
            require(world.streams.stream(handle).ended >= position, Code::NotReady)?;
        }
    }

    fn cuEventDestroy_v2(world, event: usize) {
        world.current()?;
        world.streams.event(event);
        world.streams.events.remove(&event);
    }

    fn cuMemcpyAsync(world, to: usize, from: usize, len: usize, stream: usize) {
        world.memory.runs(to, len).and(world.memory.runs(from, len))?;
        world.queue(Work::Copy { to, from, len }, stream)?;
        let (kind, host) = match [to, from].map(|address| world.memory.buffer(address).is_some()) {
            [true, true] => ("copies between devices", None),
            [true, false] => ("copies to device", Some(from)),
            [false, _] => ("copies to host", Some(to)),
        };
        world.count(kind);
        if host.is_some_and(|host| !world.memory.is_pinned(host, len)) {
            world.count("pageable copies");
        }
    }

    fn cuMemcpy(world, to: usize, from: usize, len: usize) {
        world.queue(Work::Copy { to, from, len }, 0)?;
    }

    fn cuMemsetD8Async(world, to: usize, byte: u8, len: usize, stream: usize) {
        world.memory.runs(to, len)?;
        world.queue(Work::Fill { to, byte, len }, stream)?;
    }
}
