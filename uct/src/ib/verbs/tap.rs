//! Lets an exiting thread read a completion queue whose owner may be polling it, or may poll it again.
//!
//! The owner still gets every completion, in order. Until the tap is opened it takes no lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::time::Duration;
use std::{mem, thread};

use parking_lot::Mutex;

use super::Completion;

/// Takes completions from the device, as [`Cq::poll`](super::Cq::poll) does.
pub(super) trait Source: Fn(&mut [Completion]) -> Option<usize> {}
impl<F: Fn(&mut [Completion]) -> Option<usize>> Source for F {}

#[derive(Default)]
pub(super) struct Tap {
    is_open: AtomicBool,
    /// The owner is in a poll that may have begun before the tap was opened.
    is_polling: AtomicBool,
    copies: Mutex<Copies>,
}

/// What has been taken from the device, and has yet to be given to the owner and to the tap's reader.
#[derive(Default)]
struct Copies {
    owner: VecDeque<Completion>,
    reader: Vec<Completion>,
}

impl Copies {
    /// Takes one batch, and says whether that was full.
    fn pull(&mut self, source: &impl Source) -> Option<bool> {
        let mut batch = [Completion::default(); 64];
        let len = source(&mut batch)?;
        self.owner.extend(&batch[..len]);
        self.reader.extend(&batch[..len]);
        Some(len == batch.len())
    }
}

impl Tap {
    /// The owner's poll.
    #[inline]
    pub fn poll(&self, batch: &mut [Completion], source: impl Source) -> Option<usize> {
        self.is_polling.store(true, Ordering::Relaxed);
        // The processor's half of this fence is the sleep in `open`, which outlasts any store buffer.
        compiler_fence(Ordering::SeqCst);
        let polled = if self.is_open.load(Ordering::Relaxed) {
            self.poll_copies(batch, source)
        } else {
            source(batch)
        };
        // Release: pairs with the Acquire in `open`.
        self.is_polling.store(false, Ordering::Release);
        polled
    }

    #[cold]
    fn poll_copies(&self, batch: &mut [Completion], source: impl Source) -> Option<usize> {
        let mut copies = self.copies.lock();
        copies.pull(&source)?;
        let len = batch.len().min(copies.owner.len());
        batch.iter_mut().zip(copies.owner.drain(..len)).for_each(|(place, completion)| *place = completion);
        Some(len)
    }

    /// Opens the tap for good. False if the owner stays in a poll, as when a signal handler on its thread exits.
    pub fn open(&self) -> bool {
        self.is_open.store(true, Ordering::SeqCst);
        (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            // Acquire: pairs with the Release in `poll`.
            !self.is_polling.load(Ordering::Acquire)
        })
    }

    /// Every completion since the last call, or since the tap was opened. `None` if the queue is broken.
    pub fn read(&self, source: impl Source) -> Option<Vec<Completion>> {
        let mut copies = self.copies.lock();
        while copies.pull(&source)? {}
        Some(mem::take(&mut copies.reader))
    }
}
