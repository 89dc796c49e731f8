//! What a client's connections share: a worker, and a thread that sends heartbeats while the user computes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucp::{Context, EndpointId, Multi, Worker};

use super::random;
use super::wire::HEARTBEAT;
use crate::Result;

/// The lanes that send heartbeats, and how often their servers want them.
type Pulses = Arc<Mutex<HashMap<EndpointId, Duration>>>;

/// The client's side of any number of [`Connection`](super::Connection)s. Clones share one worker.
#[derive(Clone, Debug)]
pub struct Caller(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    id: u64,
    worker: Worker<Multi>,
    epochs: AtomicU64,
    pulses: Pulses,
    /// A message makes the thread look at `pulses` again, and hanging up ends it.
    heart: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Caller {
    /// A worker in `context`. With [`ucp::Features::WAKEUP`], a long wait on TCP ends as soon as it can.
    ///
    /// # Errors
    /// If the worker or its thread cannot be made.
    pub fn new(context: &Context) -> Result<Self> {
        let (worker, pulses) = (Worker::with_mode(context, Multi)?, Pulses::default());
        let (nudge, nudges) = mpsc::channel();
        let shared = (worker.clone(), pulses.clone());
        let thread = thread::Builder::new()
            .name("ps-heartbeat".into())
            .spawn(move || beat(&shared.0, &shared.1, &nudges))?;
        let heart = Some((nudge, thread));
        Ok(Self(Arc::new(Inner { id: random(), worker, epochs: AtomicU64::new(1), pulses, heart })))
    }

    pub(super) fn worker(&self) -> &Worker<Multi> {
        &self.0.worker
    }

    /// A number that its clones share, and no other caller has.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// A lane epoch above all before it.
    pub(super) fn next_epoch(&self) -> u64 {
        self.0.epochs.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn start_heartbeats(&self, lane: EndpointId, interval: Duration) {
        self.0.pulses.lock().insert(lane, interval.max(Duration::from_millis(1)));
        self.0.heart.iter().for_each(|(nudge, _)| _ = nudge.send(()));
    }

    pub(super) fn stop_heartbeats(&self, lane: EndpointId) {
        self.0.pulses.lock().remove(&lane);
    }
}

fn beat(worker: &Worker<Multi>, pulses: &Pulses, nudges: &mpsc::Receiver<()>) {
    loop {
        let mut pause = Duration::from_secs(60);
        for (&lane, &interval) in pulses.lock().iter() {
            // A lane that has failed is rebuilt by the next call that uses it.
            _ = worker.reply_endpoint(lane).send_active(HEARTBEAT, Vec::<u8>::new()).detach();
            pause = pause.min(interval);
        }
        while worker.progress() > 0 {}
        if nudges.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some((nudge, thread)) = self.heart.take() {
            drop(nudge);
            _ = thread.join();
        }
    }
}
