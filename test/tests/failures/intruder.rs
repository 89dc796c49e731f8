//! A peer that speaks a transport correctly, and says whatever a script dictates on top of it.
//!
//! The script also drives the victim, so that there are operations to answer wrongly. Whatever it says, the
//! victim writes only where it may, completes each operation once, and is left holding nothing.
//! The fuzzer runs this file too.

use std::collections::VecDeque;

use rucx_test::wait::Patience;
use ucp::raw::{AmFlags, AmPayload, CloseMode, EndpointId, Posted, Sink, Source, Span};
use ucp::{Access, AtomicOp, MapOptions, Region, RemoteKey};
use uct::seal::Seal;
use uct::{AnyIface, Ep, EpId, Event, Iface, Post, Token};

use crate::rig::Node;

pub const ADDRESS: Seal = Seal { name: "worker address", magic: *b"rW", version: 5, max_body: 4084 };
pub const KEY: Seal = Seal { name: "remote key", magic: *b"rK", version: 5, max_body: 8192 };

/// The fields of each kind of header, from 1 on, by the letters of [`Session::field`]. A list has two entries.
const LAYOUTS: [&str; 47] = [
    "t",
    "tlo",
    "tloa",
    "ibhl",
    "ibhloa",
    "",
    "b",
    "oolbba",
    "ob",
    "ob",
    "o",
    "llb",
    "",
    "rl",
    "orlla",
    "orlbwll",
    "o",
    "",
    "",
    "",
    "oolloa",
    "h",
    "h",
    "",
    "b",
    "olb",
    "tlo",
    "",
    "llb",
    "llb",
    "ob",
    "",
    "b",
    "",
    "",
    "",
    "",
    "",
    "",
    "",
    "",
    "",
    "oo",
    "",
    "orobbblahhlahh",
    "o",
    "o",
];
const SIZES: [usize; 8] = [0, 1, 8, 64, 100, 900, 3000, 40_000];
/// Lies on both sides of each buffer, and in all that the peer may not write.
const GUARD: u8 = 0xa5;
const GUARD_LEN: usize = 64;
const CONTEXT: u64 = 77;

/// The start of the body of a key that gives every right.
pub fn key_body(context: u64, region: u64, base: u64, len: u64) -> Vec<u8> {
    let numbers = [context, region, base, len].map(u64::to_le_bytes);
    [numbers.as_flattened(), &[ucs::mem::MemoryType::Host as u8, Access::REMOTE.bits()]].concat()
}

/// The address of each interface in a worker's.
pub fn interfaces(address: &[u8]) -> Vec<&[u8]> {
    fn counted<'a>(bytes: &mut &'a [u8], skip: usize, width: usize) -> Option<&'a [u8]> {
        let len = bytes.split_off(..skip + width)?[skip..]
            .iter()
            .rfold(0, |len, &byte| len << 8 | usize::from(byte));
        bytes.split_off(..len)
    }
    let mut body = ADDRESS.open(address).unwrap();
    let _host = counted(&mut body, 3 * size_of::<u64>(), 1);
    std::iter::from_fn(|| counted(&mut body, 2, 2)).collect()
}

/// Bytes that make choices. Past their end, each choice is the first.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Mostly one of `likely`, and sometimes anything.
    fn number(&mut self, likely: &[u64]) -> u64 {
        match self.byte() {
            0..232 => self.pick(likely),
            232..244 => u64::MAX >> (self.byte() % 64),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }
}

/// Bytes for the victim to use, between guards.
struct Guarded(Vec<u8>, Span);

impl Guarded {
    fn new(len: usize) -> Self {
        let mut bytes = vec![GUARD; len + 2 * GUARD_LEN];
        let inside = Span::of_mut(&mut bytes).slice(GUARD_LEN, len);
        Self(bytes, inside)
    }

    fn check(&self, writable: bool) {
        let (before, rest) = self.0.split_at(GUARD_LEN);
        let after = &rest[if writable { self.1.len() } else { 0 }..];
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "the peer wrote where it may not");
    }
}

/// One connection of the intruder's.
struct Session<'a> {
    victim: &'a mut Node,
    iface: &'a mut AnyIface,
    script: Script<'a>,
    lane: EpId,
    ended: bool,
    endpoint: EndpointId,
    key: RemoteKey,
    /// The victim's, one to write and one only to read, and their ids.
    regions: Vec<(Region, u64)>,
    /// The victim's operations that its messages have named, the latest first.
    learnt: VecDeque<u64>,
    /// With whether each may be written.
    buffers: Vec<(Guarded, bool)>,
    posted: Vec<Posted>,
}

/// Plays `script` against `victim`, on as many connections as that takes. Returns how many messages were sent.
pub fn intrude(victim: &mut Node, iface: &mut AnyIface, mut script: &[u8]) -> usize {
    let mut messages = 0;
    while !script.is_empty() {
        let mut session = Session::open(victim, iface, script);
        while !session.ended && !session.script.0.is_empty() {
            messages += usize::from(session.step());
        }
        script = &script[script.len() - session.script.0.len()..];
        session.close();
    }
    messages
}

impl<'a> Session<'a> {
    fn open(victim: &'a mut Node, iface: &'a mut AnyIface, script: &'a [u8]) -> Self {
        let mut script = Script(script);
        let (worker, budget) = (script.pick(&[1, u64::MAX]), script.number(&[1 << 24, 1000]));
        let identity = [[worker, CONTEXT, budget].map(u64::to_le_bytes).as_flattened(), &[0]].concat();
        let greeting = [&identity[..], &[0; 22]].concat();
        let lane = iface.connect(interfaces(&victim.address())[0], &greeting).unwrap();
        let mut patience = Patience::new("the intruder's endpoint");
        while victim.engine.load().endpoints == 0 {
            while iface.poll().is_some() {}
            victim.turn();
            patience.pause();
        }
        let endpoint = victim.engine.connect(&ADDRESS.close(&identity).unwrap()).unwrap();
        let key = [&key_body(CONTEXT, 1, 0, u64::MAX)[..], &[0, 0, u8::MAX], &[0; 32]].concat();
        let key = victim.engine.unpack_key(endpoint, &KEY.close(&key).unwrap()).unwrap();
        let (regions, learnt, buffers, posted) = (Vec::new(), [0].into(), Vec::new(), Vec::new());
        let mut session = Self {
            victim,
            iface,
            script,
            lane,
            ended: false,
            endpoint,
            key,
            regions,
            learnt,
            buffers,
            posted,
        };
        for (access, writable) in [(Access::all(), true), (Access::WRITING.complement(), false)] {
            let (span, options) = (session.buffer(4000, writable), MapOptions::new().access(access));
            // SAFETY: the session drops its regions before its buffers.
            let region = unsafe { session.victim.engine.context().map_raw(span, options) }.unwrap();
            let id = KEY.open(&region.pack_key().unwrap()).unwrap().as_chunks().0[1];
            session.regions.push((region, u64::from_le_bytes(id)));
        }
        session
    }

    fn buffer(&mut self, len: usize, writable: bool) -> Span {
        let buffer = Guarded::new(len);
        let span = buffer.1;
        self.buffers.push((buffer, writable));
        span
    }

    fn source(&mut self) -> Source<'static> {
        let len = self.script.pick(&SIZES);
        // SAFETY: the session keeps its buffers until every operation is over.
        unsafe { Source::contiguous(self.buffer(len, false)) }
    }

    fn sink(&mut self, sizes: &[usize]) -> Sink<'static> {
        let len = self.script.pick(sizes);
        // SAFETY: the session keeps its buffers until every operation is over.
        unsafe { Sink::contiguous(self.buffer(len, true)) }
    }

    /// Lets one side act, and says whether that sent a message.
    fn step(&mut self) -> bool {
        let choice = self.script.byte();
        let sent = choice.is_multiple_of(2) && self.say(choice / 2);
        if choice % 2 == 1 {
            self.act(choice / 2);
        }
        (0..self.script.pick(&[20, 20, 0, 1])).for_each(|_| self.turn());
        sent
    }

    fn field(&mut self, letter: char) -> Vec<u8> {
        let script = &mut self.script;
        let (width, value) = match letter {
            't' => (8, script.number(&[0, 1, 2])),
            'l' => (8, script.number(&[0, 1, 8, 64, 100, 900, 3000, 3992, 4000, 40_000])),
            'o' => (8, script.number(self.learnt.make_contiguous())),
            'r' => (8, script.number(&[self.regions[0].1, self.regions[1].1])),
            // A local peer is trusted with addresses, and shares this process. Nothing is mapped at these.
            'a' => (8, script.pick(&[0, 0, 0, 8, u64::MAX - 7])),
            'h' => (4, script.number(&[0, 0, 8])),
            'i' => (2, 0),
            'w' => (1, script.number(&[4, 8])),
            _ => (1, script.number(&[0, 0, 1, 5, 0xfd])),
        };
        value.to_le_bytes()[..width].to_vec()
    }

    fn say(&mut self, choice: u8) -> bool {
        let kind = choice % (LAYOUTS.len() as u8 + 1);
        let mut message = vec![kind];
        match usize::from(kind).checked_sub(1) {
            Some(index) => LAYOUTS[index].chars().for_each(|letter| message.extend(self.field(letter))),
            None => message = vec![self.script.byte()],
        }
        match self.script.byte() % 8 {
            0..3 => {}
            3 if self.script.byte() < 32 => message.truncate(self.script.byte().into()),
            3 => uct::Key::whole(self.script.byte().into()).pack(&mut message),
            // Zeros, so that a header that this completes holds no address.
            _ => message.resize(message.len() + self.script.pick(&SIZES[..6]), 0),
        }
        let pack = |room: &mut [u8]| {
            room.copy_from_slice(&message);
            message.len()
        };
        matches!(
            self.iface.ep(self.lane).send(message.len(), Token::NONE, pack),
            Ok(Post::Done | Post::InFlight)
        )
    }

    fn act(&mut self, choice: u8) {
        let (to, tag, key) = (self.endpoint, self.script.pick(&[0, 1, 2]), self.key.clone());
        let (source, sink) = (self.source(), self.sink(if choice % 13 == 8 { &[8] } else { &SIZES }));
        let Node { engine, messages, .. } = &mut *self.victim;
        let posted = match choice % 13 {
            0 => Ok(engine.tag_receive(tag, self.script.pick(&[0, !0]), sink, 0)),
            1 => engine.tag_send(to, tag, source, 0),
            2 => engine.tag_send_sync(to, tag, source, 0),
            3 => engine.am_send(to, 0, &[], source, AmFlags::RENDEZVOUS, 0),
            4 => engine.stream_send(to, source, 0),
            5 => engine.stream_receive(to, sink, self.script.pick(&[1, 8, usize::MAX]), 0),
            6 => engine.put(to, &key, 0, source, 0),
            7 => engine.get(to, &key, 0, sink, 0),
            8 => engine.atomic(to, &key, 0, AtomicOp::Add(1u64), Some(sink), 0),
            9 => engine.flush(to, 0),
            10 => match messages.pop_front().as_ref().map(|message| message.payload()) {
                Some(AmPayload::Rendezvous(remote)) => engine.receive_message(remote, sink, 0),
                _ => return,
            },
            11 if !self.posted.is_empty() => {
                if let Posted::Pending(op) = self.script.pick(&self.posted) {
                    engine.cancel(op);
                }
                return;
            }
            12 if self.script.byte() < 32 => engine.close(to, CloseMode::Flush, 0),
            _ => return,
        };
        self.posted.extend(posted);
    }

    fn turn(&mut self) {
        while let Some(event) = self.iface.poll() {
            match event {
                Event::Ended { ep, .. } if ep == self.lane => self.ended = true,
                Event::Message { data: [kind, fields @ ..], .. } => {
                    let at = match kind {
                        2 | 3 | 27 => 16,
                        5 => 15,
                        8 => 8,
                        15..=17 => 0,
                        21 => 32,
                        _ => continue,
                    };
                    self.learnt.push_front(u64::from_le_bytes(*fields[at..].first_chunk().unwrap()));
                    self.learnt.truncate(4);
                }
                _ => {}
            }
        }
        self.victim.turn();
    }

    fn close(mut self) {
        self.iface.ep(self.lane).close();
        let mut patience = Patience::new("the intruder's connection to end");
        let endpoint = self.endpoint;
        let is_open = |node: &Node| node.engine.endpoint_info(endpoint).is_some_and(|it| it.error.is_none());
        for _ in 0..100 {
            if is_open(self.victim) {
                self.turn();
            }
        }
        self.posted.extend(self.victim.engine.close(endpoint, CloseMode::Force, 0));
        while !self.ended || self.victim.engine.load().endpoints > 0 {
            self.turn();
            patience.pause();
        }
        let Node { engine, messages, .. } = &mut *self.victim;
        for message in messages.drain(..) {
            if let AmPayload::Rendezvous(remote) = message.payload() {
                engine.discard(remote, Ok(()));
            }
        }
        while let Some(probed) = engine.tag_probe(0, 0, true) {
            engine.discard(probed.message, Ok(()));
        }
        let pending =
            self.posted.iter().filter_map(|it| if let Posted::Pending(op) = it { Some(op) } else { None });
        pending.clone().for_each(|&op| engine.cancel(op));
        self.victim.turn();
        assert_eq!(self.victim.engine.load(), Default::default(), "{}", self.victim.engine.dump());
        assert!(pending.into_iter().all(|op| self.victim.completions.remove(op).is_some()));
        self.victim.failures.clear();
        self.regions.clear();
        self.buffers.iter().for_each(|(buffer, writable)| buffer.check(*writable));
    }
}
