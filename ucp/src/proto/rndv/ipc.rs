//! A rendezvous from one GPU buffer to another on the same host: the receiver copies by CUDA IPC, or else asks for fragments.
//!
//! A sender that closes in the meantime may reuse its buffer. So a receive succeeds only on proof, taken after the copy, that
//! its sender still waited: the connection's shared words if it has any, and otherwise a round trip.

use uct::Ep;
use uct::cuda::Export;

use super::receive::Pull;
use super::send::Rts;
use crate::core::{Awaits, Core, Flags, Queue, RequestId, Sender, State, Step, Violation};
use crate::proto::fragments::Fin;
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// The receive `from` has copied the bytes of the send `to`. A `Fin` confirms that they were still the send's.
    43 => Copied { to: RequestId, from: RequestId },
}

struct HostName(String);

impl Default for HostName {
    fn default() -> Self {
        Self(ucs::sys::host::name())
    }
}

/// Whether a send's data is one GPU buffer, and its peer seems to be on this host.
#[inline]
pub(in crate::proto) fn could_apply(tx: &mut Sender<'_>, id: RequestId) -> bool {
    tx.request(id).data.on_device().is_some_and(|(_, memory)| memory.as_cuda().is_some()) && {
        let Core { endpoints, states, .. } = &mut *tx.core;
        endpoints[tx.to].is(Flags::NEARBY) || *endpoints[tx.to].peer.host == states.entry::<HostName>().0
    }
}

/// The address of a send's data and its packed export, if the peer might copy it.
pub(super) fn export(tx: &mut Sender<'_>, id: RequestId) -> Option<(u64, Vec<u8>)> {
    let mut packed = could_apply(tx, id).then(Vec::new)?;
    let (span, memory) = tx.core.requests[id].data.on_device()?;
    tx.core.context().cuda().export(memory.as_cuda()?, span)?.pack(&mut packed);
    Some((span.address() as u64, packed))
}

/// A receive that has matched an RTS with an export.
pub(super) struct IpcPull {
    sender: RequestId,
    address: u64,
    export: Box<Export>,
    stage: Stage,
}

#[derive(PartialEq, Eq)]
enum Stage {
    Matched,
    Copying,
    Confirming,
}

impl IpcPull {
    pub fn parse(sender: RequestId, address: u64, mut packed: &[u8]) -> Result<Self, Violation> {
        let export = Export::unpack(&mut packed).ok_or(Violation("a malformed CUDA handle"))?.into();
        Ok(Self { sender, address, export, stage: Stage::Matched })
    }
}

impl State for IpcPull {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let import = tx.core.requests[id].data.import(tx.core.context().cuda(), &self.export, self.address);
        if !import.is_some_and(|import| tx.request(id).data.pull(import)) {
            tx.request(id).set_state(Pull::new(self.sender, None));
            return Step::More;
        }
        self.stage = Stage::Copying;
        if tx.endpoint().error.is_none() && tx.endpoint().permit.is_none() {
            tx.endpoint().permit = tx.ep().permit();
        }
        Step::Over(Ok(()))
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let request = &core.requests[id];
        let (result, len, mut endpoint) =
            (request.result, request.data.len(), core.endpoints.get_mut(request.endpoint));
        if let Some(endpoint) = endpoint.as_mut().filter(|_| result.is_ok() && self.stage == Stage::Copying) {
            endpoint.counters.received_bytes += len as u64;
        }
        let is_lent = endpoint.and_then(|it| it.permit.as_mut()?.access(|| ())).is_some();
        match self.stage {
            Stage::Copying if is_lent || result.is_err() => {
                core.acknowledge(id, Fin { to: self.sender, result })
            }
            Stage::Copying => {
                self.stage = Stage::Confirming;
                core.queue_message(id, Queue::Control, Copied { to: self.sender, from: id });
                let request = &mut core.requests[id];
                request.awaits = if request.result.is_ok() { Awaits::Fin } else { Awaits::Nothing };
            }
            Stage::Matched | Stage::Confirming => {}
        }
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and confirm a copy"
    }
}

impl Message for Copied {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let rts = rx.awaiting(self.to, &[Awaits::Fin]).and_then(|send| send.state::<Rts>());
        rts.filter(|rts| rts.is_exported).ok_or(Violation("a copy of what was not offered"))?;
        rx.core.queue_message(self.to, Queue::Control, Fin { to: self.from, result: Ok(()) });
        rx.core.answered(self.to, Ok(()));
        Ok(())
    }
}
