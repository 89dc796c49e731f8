//! One interface, with a record of its events. It panics at an event or an answer that breaks a contract.
//!
//! The `ud` tests compile this file too.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ucs::mem::{Gate, Span};
use ucs::{Error, Status};
use uct::{AnyEp, AnyIface, Caps, Ep, EpId, Event, Features, Iface, Local, Md, Post, Token};

/// What one endpoint has seen.
#[derive(Debug, Default)]
pub struct Log {
    pub messages: VecDeque<Vec<u8>>,
    /// It answered `Full`, and neither `Writable` nor `Ended` has followed yet.
    pub blocked: bool,
    pub closed: bool,
    pub ended: Option<Option<Error>>,
    /// The last report of the peer's silence.
    pub silent: Option<Error>,
    took_a_post: bool,
    /// The `receive_rest` in flight, and the message that it fills.
    placing: Option<(Token, Vec<u8>)>,
}

impl Log {
    /// Why the peer seems to be gone: what its endpoint ended with, or else its silence.
    pub fn loss(&self) -> Option<Error> {
        self.ended.clone().map(|error| error.expect("an error")).or_else(|| self.silent.clone())
    }
}

/// What to do with the body of a long message.
#[derive(Clone, Default)]
pub enum Rest {
    #[default]
    Take,
    Ignore,
    TakeOnly(usize),
    TakeThrough(Arc<Gate>),
}

pub struct Node {
    // First, so that it is dropped before the buffers that it may be filling.
    pub iface: AnyIface,
    pub md: Arc<dyn Md>,
    /// A paused node is not polled.
    pub paused: bool,
    pub rest: Rest,
    pub logs: HashMap<EpId, Log>,
    pub accepted: VecDeque<(EpId, Vec<u8>)>,
    /// Each post that is over, whether it answered `Done` or completed.
    pub results: HashMap<Token, Result<u64, Status>>,
    /// The outcome of each `receive_rest`.
    pub placed: Vec<Result<u64, Status>>,
    pub in_flight: HashMap<Token, EpId>,
    last_token: u64,
}

impl Node {
    pub fn new(iface: AnyIface, md: Arc<dyn Md>) -> Self {
        let (rest, logs, accepted, results, placed, in_flight) = Default::default();
        Self { iface, md, paused: false, rest, logs, accepted, results, placed, in_flight, last_token: 0 }
    }

    pub fn connect(&mut self, address: &[u8], greeting: &[u8]) -> ucs::Result<EpId> {
        let ep = self.iface.connect(address, greeting)?;
        admit(&mut self.logs, ep);
        Ok(ep)
    }

    pub fn log(&mut self, ep: EpId) -> &mut Log {
        self.logs.get_mut(&ep).expect("a known endpoint")
    }

    pub fn close(&mut self, ep: EpId) {
        self.log(ep).closed = true;
        self.iface.ep(ep).close();
    }

    /// Makes one post with a new token.
    pub fn try_post(
        &mut self,
        ep: EpId,
        post: impl FnOnce(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<(Post, Token), Status> {
        self.last_token += 1;
        let token = Token(self.last_token);
        let answer = post(&mut self.iface.ep(ep), token)?;
        let log = self.log(ep);
        assert!(!log.closed && log.ended.is_none(), "{answer:?} from an endpoint that is gone");
        log.blocked = answer == Post::Full;
        log.took_a_post |= answer != Post::Full;
        match answer {
            Post::Done => _ = self.results.insert(token, Ok(0)),
            Post::InFlight => _ = self.in_flight.insert(token, ep),
            Post::Full => {}
        }
        Ok((answer, token))
    }

    /// Polls to the end of a round, and returns how many events there were.
    pub fn round(&mut self) -> usize {
        (0..).take_while(|_| self.step()).count()
    }

    /// Polls once, and says whether there was an event.
    pub fn step(&mut self) -> bool {
        let &Caps { max_send, features, .. } = self.iface.caps();
        let Some(event) = self.iface.poll() else { return false };
        match event {
            Event::Message { ep, data, rest } => {
                let log = live(&mut self.logs, ep, &event);
                assert!(!log.closed, "a message after close");
                assert!(log.placing.is_none(), "a message overtook the body of the one before");
                if rest == 0 {
                    log.messages.push_back(data.into());
                } else {
                    assert!(features.contains(Features::PLACEMENT) && data.len() + rest > max_send);
                    let head = data.to_vec();
                    self.take_rest(ep, head, rest);
                }
            }
            Event::Completed { token, result } => {
                let ep = self.in_flight.remove(&token).unwrap_or_else(|| panic!("{event:?} is not owed"));
                self.results.insert(token, result);
                let log = self.log(ep);
                if let Some((_, message)) = log.placing.take_if(|(placing, _)| *placing == token) {
                    log.messages.push_back(message);
                    self.placed.push(result);
                }
            }
            Event::Writable { ep } => live(&mut self.logs, ep, &event).blocked = false,
            Event::Accepted { ep, greeting } => {
                admit(&mut self.logs, ep);
                self.accepted.push_back((ep, greeting.into()));
            }
            Event::Silent { ep, error } => live(&mut self.logs, ep, &event).silent = Some(error.clone()),
            Event::Ended { ep, error } => {
                let log = live(&mut self.logs, ep, &event);
                assert!(!self.in_flight.values().any(|&owner| owner == ep), "{event:?} before a completion");
                assert!(error.is_some() || log.closed, "{event:?} without a reason");
                let unreachable = error.is_some_and(|error| error.status() == Status::Unreachable);
                assert!(!(unreachable && log.took_a_post), "{event:?} though a post was taken");
                (log.ended, log.blocked) = (Some(error.cloned()), false);
            }
            _ => panic!("this suite does not know {event:?}"),
        }
        true
    }

    fn take_rest(&mut self, ep: EpId, mut message: Vec<u8>, rest: usize) {
        let (head, policy) = (message.len(), self.rest.clone());
        let (len, gate) = match &policy {
            Rest::Ignore => return self.log(ep).messages.push_back(message),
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
        self.log(ep).messages.push_back(message);
    }
}

fn admit(logs: &mut HashMap<EpId, Log>, ep: EpId) {
    let clash = logs.iter().any(|(other, log)| log.ended.is_none() && other.index() == ep.index());
    assert!(!clash, "{ep:?} has the index of a live endpoint");
    assert!(logs.insert(ep, Log::default()).is_none(), "{ep:?} was given out before");
}

fn live<'a>(logs: &'a mut HashMap<EpId, Log>, ep: EpId, event: &Event<'_>) -> &'a mut Log {
    let log = logs.get_mut(&ep).unwrap_or_else(|| panic!("{event:?} before Accepted"));
    assert!(log.ended.is_none(), "{event:?} after Ended");
    log
}
