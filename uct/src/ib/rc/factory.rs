//! Makes an interface's reliable queue pairs, and joins each to its peer on the terms that both stated.
//!
//! Each holds a window of the receive queue from when it is made until it is discarded or its endpoint ends.

use std::sync::Arc;

use ucs::Result;
use ucs::sys::host;

use super::credits::Credits;
use super::dispatcher::Established;
use super::exit::SharedQp;
use super::handshake::{Contact, Terms};
use super::options::Timing;
use super::receive::ReceiveQueue;
use crate::Rationing;
use crate::ib::port::Port;
use crate::ib::verbs::{Connection, Cq, Qp, QpSizes};

pub(super) struct Factory {
    pub port: Arc<Port>,
    pub cq: Arc<Cq>,
    pub receives: Arc<ReceiveQueue>,
    pub sizes: QpSizes,
    pub timing: Timing,
    pub rationing: Option<Rationing>,
}

/// A queue pair that is not yet joined to its peer, with a window that has been promised.
pub(super) struct Half {
    qp: Qp,
    pub terms: Terms,
}

impl Factory {
    pub fn make(&self) -> Result<Half> {
        let Self { port, cq, receives, sizes, .. } = self;
        let qp = Qp::reliable(cq, &receives.srq, *sizes, port.number, port.present_pkey_index()?)?;
        let terms = Terms {
            qp: qp.number.into(),
            psn: (u32::from_ne_bytes(host::secret()) >> 8).into(),
            window: receives.admit()?.into(),
            reads: port.device.limits.reads.min(16),
        };
        Ok(Half { qp, terms })
    }

    pub fn join(&self, half: Half, peer: &Contact, theirs: Terms) -> Result<Established> {
        let connection = Connection {
            path: self.port.path(&peer.port),
            mtu: self.port.path_mtu(&peer.port),
            peer_qp: theirs.qp.get(),
            peer_psn: theirs.psn.get(),
            own_psn: half.terms.psn.get(),
            reads: half.terms.reads.min(theirs.reads),
            retries: self.timing.retries,
        };
        if let Err(error) = half.qp.connect(&connection) {
            self.discard(half);
            return Err(error);
        }
        let qp = SharedQp::new(half.qp);
        Ok(Established { qp, credits: Credits::new(theirs.window.get(), half.terms.window.get()) })
    }

    pub fn discard(&self, half: Half) {
        self.receives.release(half.terms.window.get());
    }
}
