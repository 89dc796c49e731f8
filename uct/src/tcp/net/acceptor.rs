//! The server side of a handshake: accept, and receive one blob.
//!
//! Only a connection that has sent a sound blob gets further. The others are bounded in number and in time,
//! and the oldest is dropped for a new one, so that they can never keep a real peer out.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::process;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::{Interest, Poller};
use ucs::{Error, Result};

use super::blob::Incoming;
use super::{Link, lock};
use crate::seal::Seal;

/// The most connections whose blob has not all come.
const MAX_UNFINISHED: usize = 128;
/// How long accepting pauses when the process has no descriptor or memory to spare.
const PAUSE: Duration = Duration::from_millis(50);

/// How long a process goes without a descriptor before it turns connections away.
const PATIENCE: Duration = Duration::from_secs(2);

/// What clients are told when the process has no descriptor for them.
pub(crate) struct Refusal {
    /// Sealed.
    pub answer: Vec<u8>,
    /// Whether the owner has yet to see connections, and may free descriptors when it does.
    pub is_early: Box<dyn Fn() -> bool + Send>,
}

impl Refusal {
    pub const REASON: &str = "the peer is out of descriptors; raise its `ulimit -n`";
}

/// Listening sockets that the background thread serves until this is dropped.
pub(crate) struct Acceptor {
    _watch: Watch,
    queue: Arc<Mutex<AcceptQueue>>,
    maker: u32,
}

impl Acceptor {
    /// `admit` gets each connection that sends a blob of kind `seal` within `timeout`, with the blob's body.
    pub fn open(
        listeners: Vec<Link>,
        seal: &'static Seal,
        timeout: Duration,
        refusal: Refusal,
        admit: impl FnMut(Link, &[u8]) + Send + 'static,
    ) -> Result<Self> {
        let poller = Arc::new(Poller::new()?);
        for listener in &listeners {
            poller.add(listener, LISTENERS, Interest::READ)?;
        }
        let queue = Arc::new(Mutex::new(AcceptQueue {
            spare: poller.as_fd().try_clone_to_owned().ok(),
            poller: poller.clone(),
            refusal,
            starved_since: None,
            listeners,
            seal,
            timeout,
            admit: Box::new(admit),
            unfinished: VecDeque::new(),
            last_key: LISTENERS,
            paused_until: None,
            has_warned: false,
        }));
        let shared = queue.clone();
        let watch = Watch::new(poller, Wait::READABLE, move |_| Some(lock(&shared).serve()))?;
        Ok(Self { _watch: watch, queue, maker: process::id() })
    }

    /// Admits the connections that have arrived already, and stops listening.
    pub fn close(self) {
        let Self { _watch: watch, queue, maker } = self;
        drop(watch);
        // In a forked child, the lock may be held by a thread that was not copied.
        if maker == process::id() {
            lock(&queue).serve();
        }
    }
}

/// The key of every listener. Those of unfinished connections count up from it.
const LISTENERS: u64 = 0;

type Admit = Box<dyn FnMut(Link, &[u8]) + Send>;

struct Pending {
    key: u64,
    link: Link,
    blob: Incoming,
    deadline: Instant,
}

struct AcceptQueue {
    poller: Arc<Poller>,
    /// Given up for a moment, to accept a connection that is to be turned away.
    spare: Option<OwnedFd>,
    refusal: Refusal,
    starved_since: Option<Instant>,
    listeners: Vec<Link>,
    seal: &'static Seal,
    timeout: Duration,
    admit: Admit,
    /// Oldest first, and so in order of key and of deadline.
    unfinished: VecDeque<Pending>,
    last_key: u64,
    paused_until: Option<Instant>,
    has_warned: bool,
}

impl AcceptQueue {
    fn serve(&mut self) -> Wait {
        let now = Instant::now();
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.watch_listeners(Interest::READ);
        }
        // The set is level-triggered, so what a failed wait misses is reported by the next.
        let _ = self.poller.clone().wait(Some(Duration::ZERO), |key, _| match key {
            LISTENERS => (0..self.listeners.len()).for_each(|listener| self.accept(listener)),
            key => self.read_more(key),
        });
        while self.unfinished.front().is_some_and(|pending| pending.deadline <= now) {
            self.drop_oldest();
        }
        let deadline = self.unfinished.front().map(|pending| pending.deadline);
        deadline
            .into_iter()
            .chain(self.paused_until)
            .min()
            .map_or(Wait::READABLE, |at| Wait::READABLE.or_until(at))
    }

    fn accept(&mut self, listener: usize) {
        for _ in 0..Poller::BATCH {
            let cause = match self.listeners[listener].accept() {
                Ok(link) => {
                    self.starved_since = None;
                    self.keep_spare();
                    self.read_first(link);
                    continue;
                }
                Err(cause) => cause,
            };
            match Errno::from_io_error(&cause) {
                Some(Errno::AGAIN) => return,
                Some(Errno::CONNABORTED | Errno::INTR) => {}
                Some(Errno::MFILE | Errno::NFILE) if self.drop_oldest() => return,
                Some(Errno::MFILE | Errno::NFILE) if self.refuse(listener) => {}
                _ => {
                    let at = self.listeners[listener].address;
                    return self.pause(&Error::os(format_args!("cannot accept connections on {at}"), cause));
                }
            }
        }
    }

    /// Turns the next connection away if descriptors have been lacking for long, and says whether it has.
    fn refuse(&mut self, listener: usize) -> bool {
        let now = Instant::now();
        if (self.refusal.is_early)() {
            self.starved_since = None;
        }
        if now - *self.starved_since.get_or_insert(now) < PATIENCE {
            return false;
        }
        self.spare = None;
        let refused = self.listeners[listener].accept().map(|link| {
            // Closing with its blob unread would reset the connection. A client that has gone needs no answer.
            _ = Incoming::new(self.seal).read(&link);
            _ = link.write(&self.refusal.answer);
        });
        self.keep_spare();
        refused.is_ok()
    }

    fn keep_spare(&mut self) {
        self.spare = self.spare.take().or_else(|| self.poller.as_fd().try_clone_to_owned().ok());
    }

    fn read_first(&mut self, link: Link) {
        let mut blob = Incoming::new(self.seal);
        match blob.read(&link) {
            Ok(Some(body)) => (self.admit)(link, body),
            Ok(None) => {
                if self.unfinished.len() == MAX_UNFINISHED {
                    self.drop_oldest();
                }
                self.last_key += 1;
                let (key, deadline) = (self.last_key, Instant::now() + self.timeout);
                match self.poller.add(&link, key, Interest::READ) {
                    Ok(()) => self.unfinished.push_back(Pending { key, link, blob, deadline }),
                    Err(error) => ucs::warn!("the connection from {} is dropped: {error}", link.address),
                }
            }
            Err(_) => {}
        }
    }

    fn read_more(&mut self, key: u64) {
        let Ok(at) = self.unfinished.binary_search_by_key(&key, |pending| pending.key) else { return };
        let Some(mut pending) = self.unfinished.remove(at) else { return };
        match pending.blob.read(&pending.link).transpose() {
            None => self.unfinished.insert(at, pending),
            Some(outcome) => {
                self.poller.remove(&pending.link);
                if let Ok(body) = outcome {
                    (self.admit)(pending.link, body);
                }
            }
        }
    }

    fn drop_oldest(&mut self) -> bool {
        self.unfinished.pop_front().inspect(|pending| self.poller.remove(&pending.link)).is_some()
    }

    /// Leaves new connections in the kernel's queue for a while, since asking again at once would only spin.
    fn pause(&mut self, why: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            ucs::warn!("{why}");
        }
        self.paused_until = Some(Instant::now() + PAUSE);
        self.watch_listeners(Interest::empty());
    }

    fn watch_listeners(&self, interest: Interest) {
        for listener in &self.listeners {
            // It cannot fail for a descriptor that is in the set.
            let _ = self.poller.modify(listener, LISTENERS, interest);
        }
    }
}
