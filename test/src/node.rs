//! One interface, with a record of its events. It panics at an event or an answer that breaks a contract of `uct`.
//!
//! It knows only what goes through it, so connect, post and close with its methods and not with the interface's.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::mem::{Gate, Span};
use ucs::{Error, Status};
use uct::{AnyEp, AnyIface, Arm, Caps, Ep, EpId, Event, Features, Iface, Local, Md, Post, Token, Transport};

use crate::{pattern, wait};

/// The state of one endpoint.
#[derive(Debug, Default)]
pub struct Log {
    /// It answered `Full`, and neither `Writable` nor `Ended` has followed yet.
    pub blocked: bool,
    /// `Ended` has come.
    pub has_ended: bool,
    /// The last report of the peer's silence.
    pub silent: Option<Error>,
    closed: bool,
    took_a_post: bool,
    /// The `receive_rest` in flight, and the message that it fills.
    placing: Option<(Token, Vec<u8>)>,
}

/// What to do with the body of a long message.
#[derive(Clone, Default)]
pub enum Rest {
    /// Receive all of it.
    #[default]
    Take,
    /// Let the transport drop it.
    Ignore,
    /// Receive this many bytes of it.
    TakeOnly(usize),
    /// Receive it, unless this gate has been shut.
    TakeThrough(Arc<Gate>),
}

/// An interface and its record.
pub struct Node {
    /// First, so that it is dropped before the buffers that it may be filling.
    pub iface: AnyIface,
    /// The interface's domain.
    pub md: Arc<dyn Md>,
    /// Tells a rig of several nodes not to poll this one.
    pub paused: bool,
    /// Whether [`get`](Self::get) sleeps on the descriptor, rather than polling.
    pub sleeps: bool,
    /// What to do with the body of each long message.
    pub rest: Rest,
    /// Every endpoint that it has had.
    pub logs: HashMap<EpId, Log>,
    /// Endpoints that peers have made, with their greetings.
    pub accepted: VecDeque<(EpId, Vec<u8>)>,
    /// The messages of all endpoints, in the order of their arrival.
    pub messages: VecDeque<(EpId, Vec<u8>)>,
    /// Endpoints that have ended, and why.
    pub ended: HashMap<EpId, Option<Error>>,
    /// Each post that is over, whether it answered `Done` or completed.
    pub results: HashMap<Token, Result<u64, Status>>,
    /// The `Completed` events, in order.
    pub completed: Vec<(Token, Result<u64, Status>)>,
    /// The outcome of each `receive_rest`.
    pub placed: Vec<Result<u64, Status>>,
    /// Posts that are owed a completion.
    pub in_flight: HashMap<Token, EpId>,
    /// The token of the latest post. They count up from 1.
    pub last_token: Token,
    /// The indices of the endpoints that have not ended.
    live: HashSet<usize>,
}

impl Node {
    /// Starts to record `iface`, which belongs to `md`.
    pub fn new(iface: AnyIface, md: Arc<dyn Md>) -> Self {
        let (paused, sleeps, rest, logs, accepted, messages) = Default::default();
        let (ended, results, completed, placed, in_flight, live) = Default::default();
        Self {
            iface,
            md,
            paused,
            sleeps,
            rest,
            logs,
            accepted,
            messages,
            ended,
            results,
            completed,
            placed,
            in_flight,
            last_token: Token::NONE,
            live,
        }
    }

    /// Starts a connection.
    ///
    /// # Errors
    /// The interface's.
    pub fn connect(&mut self, address: &[u8], greeting: &[u8]) -> ucs::Result<EpId> {
        let ep = self.iface.connect(address, greeting)?;
        admit(&mut self.logs, &mut self.live, ep);
        Ok(ep)
    }

    /// The state of `ep`.
    pub fn log(&mut self, ep: EpId) -> &mut Log {
        self.logs.get_mut(&ep).expect("a known endpoint")
    }

    /// Closes `ep`.
    pub fn close(&mut self, ep: EpId) {
        self.log(ep).closed = true;
        self.iface.ep(ep).close();
    }

    /// Makes one post with a new token.
    ///
    /// # Errors
    /// The post's.
    pub fn try_post(
        &mut self,
        ep: EpId,
        post: impl FnOnce(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<(Post, Token), Status> {
        self.last_token.0 += 1;
        let token = self.last_token;
        let answer = post(&mut self.iface.ep(ep), token)?;
        let log = self.log(ep);
        assert!(!log.closed && !log.has_ended, "{answer:?} from an endpoint that is gone");
        log.blocked = answer == Post::Full;
        log.took_a_post |= answer != Post::Full;
        match answer {
            Post::Done => _ = self.results.insert(token, Ok(0)),
            Post::InFlight => _ = self.in_flight.insert(token, ep),
            Post::Full => {}
        }
        Ok((answer, token))
    }

    /// Makes a post, unless the endpoint is full. After `Full` it tries again only once `Writable` has come.
    #[track_caller]
    pub fn post_if_room(
        &mut self,
        ep: EpId,
        post: impl FnOnce(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Option<Token> {
        if self.log(ep).blocked {
            return None;
        }
        let (answer, token) = self.try_post(ep, post).unwrap();
        (answer != Post::Full).then_some(token)
    }

    /// Makes a post, and polls only while the endpoint is full.
    #[track_caller]
    pub fn post(
        &mut self,
        ep: EpId,
        mut post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Token {
        self.get("room to post", |node| node.post_if_room(ep, &mut post))
    }

    /// Waits until a post is over.
    ///
    /// # Errors
    /// The post's.
    #[track_caller]
    pub fn finish(&mut self, token: Token) -> Result<u64, Status> {
        self.get("a completion", |node| node.results.remove(&token))
    }

    /// Makes a post, and waits until it is over.
    ///
    /// # Errors
    /// Its completion's.
    #[track_caller]
    pub fn run(
        &mut self,
        ep: EpId,
        post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<u64, Status> {
        let token = self.post(ep, post);
        self.finish(token)
    }

    /// Makes one try to send a [`message`].
    #[track_caller]
    pub fn try_send(&mut self, ep: EpId, seed: u64, len: usize) -> Post {
        self.try_post(ep, message(seed, len)).unwrap().0
    }

    /// Sends a [`message`], and waits until that is complete.
    #[track_caller]
    pub fn send(&mut self, ep: EpId, seed: u64, len: usize) {
        self.run(ep, message(seed, len)).unwrap();
    }

    /// Asserts that the next message of any endpoint comes from `ep`, and is this [`message`].
    #[track_caller]
    pub fn expect(&mut self, ep: EpId, seed: u64, len: usize) {
        let (from, data) = self.get("a message", |node| node.messages.pop_front());
        assert_eq!(from, ep);
        pattern::check(seed, len, &data);
    }

    /// How many of the recorded messages came from `ep`.
    pub fn unread(&self, ep: EpId) -> usize {
        self.messages.iter().filter(|(from, _)| *from == ep).count()
    }

    /// Takes the oldest recorded message of `ep`.
    pub fn take_message(&mut self, ep: EpId) -> Option<Vec<u8>> {
        let position = self.messages.iter().position(|(from, _)| *from == ep)?;
        self.messages.remove(position).map(|(_, data)| data)
    }

    /// Waits for the next endpoint that a peer makes.
    #[track_caller]
    pub fn accept(&mut self) -> EpId {
        self.get("Accepted", |node| node.accepted.pop_front()).0
    }

    /// Waits for `ep` to end, and takes the reason out of the record.
    #[track_caller]
    pub fn end(&mut self, ep: EpId) -> Option<Error> {
        self.get("Ended", |node| node.ended.remove(&ep))
    }

    /// As [`end`](Self::end), for an endpoint that must fail.
    #[track_caller]
    pub fn failure(&mut self, ep: EpId) -> Error {
        self.end(ep).expect("an error")
    }

    /// Why the peer of `ep` seems to be gone: what its endpoint ended with, or else its silence.
    pub fn loss(&mut self, ep: EpId) -> Option<Error> {
        let ended = self.ended.get(&ep).cloned();
        ended.map(|error| error.expect("an error")).or_else(|| self.log(ep).silent.clone())
    }

    /// The interface's counter `name`.
    pub fn counter(&self, name: &str) -> u64 {
        self.iface.counters().into_iter().find(|&(known, _)| known == name).expect("a known counter").1
    }

    /// Sleeps until the descriptor is readable, for up to `limit`, and says whether it is.
    pub fn is_readable(&self, limit: Duration) -> bool {
        wait::is_readable(self.iface.fd().expect("a descriptor"), limit)
    }

    /// Polls until `attempt` gives a value, and not at all if it gives one at once.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = wait::Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            if self.sleeps && self.iface.arm().unwrap() == Arm::Armed {
                let left = self.iface.deadline().map(|at| at.saturating_duration_since(Instant::now()));
                let is_due = left.is_some_and(|left| left < Duration::from_millis(100));
                let is_woken = self.is_readable(left.filter(|_| is_due).unwrap_or(wait::DEADLINE));
                assert!(is_woken || is_due, "slept through {what}");
            } else if !self.sleeps {
                patience.pause();
            }
            self.round();
        }
    }

    /// Polls for at least one round, and until `done` is true.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        self.round();
        self.get(what, |node| done(node).then_some(()));
    }

    /// Polls to the end of a round, and returns how many events there were.
    pub fn round(&mut self) -> usize {
        (0..).take_while(|_| self.step()).count()
    }

    /// Polls once, and says whether there was an event.
    pub fn step(&mut self) -> bool {
        let &Caps { max_send, features, transport, .. } = self.iface.caps();
        let Some(event) = self.iface.poll() else { return false };
        match event {
            Event::Message { ep, data, rest } => {
                let log = live(&mut self.logs, ep, &event);
                assert!(!log.closed, "a message after close");
                assert!(log.placing.is_none(), "a message overtook the body of the one before");
                if rest == 0 {
                    self.messages.push_back((ep, data.into()));
                } else {
                    assert!(features.contains(Features::PLACEMENT) && data.len() + rest > max_send);
                    let head = data.to_vec();
                    self.take_rest(ep, head, rest);
                }
            }
            Event::Completed { token, result } => {
                let ep = self.in_flight.remove(&token).unwrap_or_else(|| panic!("{event:?} is not owed"));
                self.results.insert(token, result);
                self.completed.push((token, result));
                if let Some((_, message)) = self.log(ep).placing.take_if(|(placing, _)| *placing == token) {
                    self.messages.push_back((ep, message));
                    self.placed.push(result);
                }
            }
            Event::Writable { ep } => live(&mut self.logs, ep, &event).blocked = false,
            Event::Accepted { ep, greeting } => {
                admit(&mut self.logs, &mut self.live, ep);
                self.accepted.push_back((ep, greeting.into()));
            }
            Event::Silent { ep, error } => {
                assert_ne!(transport, Transport::Rc, "{event:?}, though the peer's card answers for it");
                live(&mut self.logs, ep, &event).silent = Some(error.clone());
            }
            Event::Ended { ep, error } => {
                let log = live(&mut self.logs, ep, &event);
                assert!(!self.in_flight.values().any(|&owner| owner == ep), "{event:?} before a completion");
                assert!(error.is_some() || log.closed, "{event:?} without a reason");
                let unreachable = error.is_some_and(|error| error.status() == Status::Unreachable);
                assert!(!(unreachable && log.took_a_post), "{event:?} though a post was taken");
                (log.has_ended, log.blocked) = (true, false);
                self.live.remove(&ep.index());
                self.ended.insert(ep, error.cloned());
            }
            _ => panic!("a node does not know {event:?}"),
        }
        true
    }

    fn take_rest(&mut self, ep: EpId, mut message: Vec<u8>, rest: usize) {
        let (head, policy) = (message.len(), self.rest.clone());
        let (len, gate) = match &policy {
            Rest::Ignore => return self.messages.push_back((ep, message)),
            Rest::Take => (rest, None),
            Rest::TakeOnly(len) => (*len, None),
            Rest::TakeThrough(gate) => (rest, Some(gate)),
        };
        message.resize(head + rest, 0);
        let mut target = Local::new(Span::of_mut(&mut message[head..head + len]), None);
        target.gate = gate;
        // SAFETY: the message stays in the log, untouched, until the post completes.
        let result = match self.try_post(ep, |ep, token| unsafe { ep.receive_rest(target, token) }) {
            Ok((Post::InFlight, token)) => return self.log(ep).placing = Some((token, message)),
            Ok((Post::Full, _)) => panic!("receive_rest answered Full"),
            answer => answer.map(|_| 0),
        };
        self.placed.push(result);
        self.messages.push_back((ep, message));
    }
}

/// A post of the first `len` bytes of the pattern of `seed`, which checks how its `pack` is called.
pub fn message(seed: u64, len: usize) -> impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status> {
    move |ep, token| {
        let mut packed = false;
        let answer = ep.send(len, token, |buffer| {
            assert_eq!(buffer.len(), len, "pack gets exactly max_len bytes");
            pattern::fill(seed, buffer);
            packed = true;
            len
        });
        assert_eq!(packed, matches!(answer, Ok(Post::Done | Post::InFlight)), "pack ran, given {answer:?}");
        answer
    }
}

/// Polls a bare interface until exactly `count` events were `wanted`, for tests in which a record would spoil a
/// measurement of memory.
#[track_caller]
pub fn await_events(iface: &mut AnyIface, count: usize, wanted: impl Fn(&Event<'_>) -> bool) {
    let mut seen = 0;
    wait::until("the events", || {
        while let Some(event) = iface.poll() {
            seen += usize::from(wanted(&event));
        }
        seen == count
    });
}

fn admit(logs: &mut HashMap<EpId, Log>, live: &mut HashSet<usize>, ep: EpId) {
    assert!(live.insert(ep.index()), "{ep:?} has the index of a live endpoint");
    assert!(logs.insert(ep, Log::default()).is_none(), "{ep:?} was given out before");
}

fn live<'a>(logs: &'a mut HashMap<EpId, Log>, ep: EpId, event: &Event<'_>) -> &'a mut Log {
    let log = logs.get_mut(&ep).unwrap_or_else(|| panic!("{event:?} before Accepted"));
    assert!(!log.has_ended, "{event:?} after Ended");
    log
}
