//! The failures of requests that were dropped. Each waits for a flush or close to raise it.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use ucp::{EndpointId, Multi, Request};

use crate::error::Failure;
use crate::pending::{Kind, Outcome, Pending, nothing, posted};

/// For how many endpoints a worker keeps one.
const MOST_KEPT: usize = 1024;

/// The first failure of each endpoint, oldest first.
#[derive(Clone, Default)]
pub struct Unseen(Arc<Mutex<Vec<Failure>>>);

impl Unseen {
    /// Gives `failure` back if there is no room for it.
    pub fn keep(&self, failure: Failure) -> Option<Failure> {
        let mut kept = self.0.lock();
        if kept.iter().all(|other| other.endpoint != failure.endpoint) {
            if kept.len() == MOST_KEPT {
                return Some(failure);
            }
            kept.push(failure);
        }
        None
    }

    /// The oldest of `endpoint`, or with `None` of all.
    pub fn take(&self, endpoint: Option<EndpointId>) -> Option<Failure> {
        let mut kept = self.0.lock();
        let at = kept.iter().position(|failure| endpoint.is_none() || failure.endpoint == endpoint)?;
        Some(kept.remove(at))
    }

    /// A flush or close, which fails with what is kept for `endpoint` when it ends.
    pub fn after(&self, request: Request<(), Multi>, endpoint: Option<EndpointId>) -> Box<dyn Pending> {
        Box::new(Flush { request: posted(Kind::Control, request, nothing), unseen: self.clone(), endpoint })
    }
}

struct Flush {
    request: Box<dyn Pending>,
    unseen: Unseen,
    endpoint: Option<EndpointId>,
}

impl Pending for Flush {
    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool {
        self.request.is_finished(cx)
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let outcome = ready!(self.request.poll(cx));
        let Some(earlier) = self.unseen.take(self.endpoint) else { return Poll::Ready(outcome) };
        let error = match outcome {
            Ok(_) => earlier.error,
            Err(own) => earlier.error.context(format_args!("{}; and before that", own.error)),
        };
        Poll::Ready(Err(Failure { error, ..earlier }))
    }

    fn is_undoable(&self) -> bool {
        false
    }

    fn detach(self: Box<Self>) -> ucp::Result<()> {
        self.request.detach()
    }
}
