//! Some runs of a batch, on their way. The part is over once their bytes are in place, or nothing moves them any more.
//!
//! One that fails with `Unsupported` has found its way closed, and may have moved some of them.

use std::ops::Range;
use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Access, MemoryType};
use uct::{Direction, Features, Key};
use zerocopy::IntoBytes;

use super::list::{Entry, List, ListAbort, ListData};
use super::posting::Posting;
use crate::core::{
    Awaits, Core, Flags, Protocol, Request, RequestId, Sender, State, Step, order_direct_accesses,
};
use crate::dt::{self, Buffer, Runs, Section, local_right};
use crate::proto::fragments::{self, Framing};
use crate::proto::rma::{attach, direct};
use crate::proto::rndv;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// This side copies the bytes with its core or its GPU.
    Here,
    /// The lane's device moves them, or else the owner is sent their list.
    Lane,
}

bitflags::bitflags! {
    /// The ways that can turn out to be closed. Messages never are.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(super) struct Ways: u8 {
        const HERE = 1;
        /// This side's device puts or gets.
        const DEVICE = 1 << 1;
        /// The owner is offered the local bytes, and reads or writes them with its kernel or its device.
        const OFFER = 1 << 2;
    }
}

pub(super) struct Part {
    /// That of the section in its batch.
    pub index: usize,
    section: Arc<Section>,
    pub runs: Range<usize>,
    pub bytes: usize,
    direction: Direction,
    pub way: Way,
    ways: Ways,
    /// The part that it stands in for.
    pub former: Option<RequestId>,
    stage: Stage,
}

enum Stage {
    New,
    Copied(Protocol),
    Posting(Posting),
    /// The owner has the list, and moves the bytes itself if they are on offer.
    Listed {
        is_offered: bool,
    },
}

impl Part {
    pub fn new(
        (index, section): (usize, Arc<Section>),
        (runs, bytes): (Range<usize>, usize),
        direction: Direction,
        (way, ways): (Way, Ways),
        former: Option<RequestId>,
    ) -> Self {
        Self { index, section, runs, bytes, direction, way, ways, former, stage: Stage::New }
    }

    pub fn way_taken(&self) -> Ways {
        match self.stage {
            Stage::Copied(_) => Ways::HERE,
            Stage::Posting(_) => Ways::DEVICE,
            Stage::Listed { is_offered: true } => Ways::OFFER,
            Stage::New | Stage::Listed { .. } => Ways::empty(),
        }
    }

    fn copy(&mut self, tx: &mut Sender<'_>) -> Result<(), Status> {
        let (section, runs, direction) = (&*self.section, self.runs.clone(), self.direction);
        let key = &section.key.0;
        if let Some(device) = section.region.memory().device.as_ref().and_then(|it| it.memory()) {
            self.stage = Stage::Copied(Protocol::CudaIpc);
            let (cuda, whole) = (tx.core.context().cuda(), (key.packed.base, key.packed.len as usize));
            let import = || cuda.import(&key.packed.ipc.as_ref()?.export, whole, device.as_cuda()?);
            let (view, import) =
                key.ipc_view().and_then(|view| Some((view, import()?))).ok_or(Status::Unsupported)?;
            direct::permitted(tx, || {
                view.visit(&key.packed, || section.copy_by_ipc(runs.clone(), direction, &import))
            })?
        } else if key.view.is_some() {
            self.stage = Stage::Copied(Protocol::DirectAccess);
            direct::permitted(tx, || section.copy_mapped(runs, direction))?
                .inspect(|()| order_direct_accesses())
        } else {
            self.stage = Stage::Copied(Protocol::AttachedAccess);
            let copy = |visitors: &_| dt::attach::copy_runs(visitors, section, runs, direction);
            attach::visit(tx, &section.key, copy)?.then_some(()).ok_or(Status::Unsupported)
        }
    }

    /// Readies the posts of the lane's device, if that has keys for both sides.
    fn prepare_posts(&self, tx: &mut Sender<'_>, id: RequestId) -> Option<Posting> {
        let (Section { region, key, .. }, info) = (&*self.section, tx.info);
        let may_post = self.ways.contains(Ways::DEVICE) && info.has(Features::CHECKED_RMA);
        let remote_key = key.0.device_key(tx.lane().peer_domain).filter(|_| may_post)?;
        let memory = region.memory_holding(region.span(), tx.core.context())?;
        let mut runs = Runs::new(&memory, self.direction, Some(info.domain), info.caps.max_rma)?;
        for run in &self.section.runs()[self.runs.clone()] {
            runs.push((run.local, run.len), key.address() + run.remote as u64, remote_key).ok()?;
        }
        let byte = match key.0.packed.flush.as_ref().filter(|_| self.direction == Direction::Put) {
            Some(byte) => {
                Some(byte.in_domain(tx.lane().peer_domain).filter(|_| info.caps.max_unregistered > 0)?)
            }
            None => None,
        };
        tx.request(id).data = Buffer::keeping(&memory, None);
        Some(Posting::new(tx.lane().id, runs, byte))
    }

    /// The key under which the lane's far end may reach the local bytes, if the owner would take that offer.
    fn key_to_offer(&self, tx: &mut Sender<'_>) -> Option<Key> {
        let (Section { region, key, .. }, info) = (&*self.section, tx.info);
        // A list that is sent again after healing may come on another device.
        let may_offer =
            self.ways.contains(Ways::OFFER) && info.has(Features::RMA) && !tx.endpoint().is(Flags::HEALS);
        if !may_offer || !(key.0.packed.is_lease || info.has(Features::KERNEL_RMA)) {
            None
        } else if !info.needs_keys() {
            (region.memory_type() == MemoryType::Host && key.memory_type() == MemoryType::Host)
                .then(|| Key::whole(0))
        } else {
            let right =
                if self.direction == Direction::Put { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
            region.key_to_offer(tx.core.context(), info.domain, right).cloned()
        }
    }

    fn send_list(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let (Section { region, key, .. }, runs) = (&*self.section, &self.section.runs()[self.runs.clone()]);
        let offer = self.key_to_offer(tx).and_then(|key| Entry::offering(runs, region.span(), &key));
        let (is_offered, is_put) = (offer.is_some(), self.direction == Direction::Put);
        if !is_offered && tx.request(id).data.len() == 0 {
            let ranges = runs.iter().map(|run| Ok((run.local, run.len)));
            match Buffer::ranges(region.memory(), None, local_right(self.direction), ranges) {
                Ok(data) => tx.request(id).data = data,
                Err(status) => return Step::Over(Err(status)),
            }
        }
        let (former, is_staged) =
            (self.former.unwrap_or(RequestId::NONE), region.memory_type() != MemoryType::Host);
        let list = List { from: id, region: key.id(), former, is_put, is_offered, is_staged };
        match tx.say(id, list, &[offer.unwrap_or_else(|| Entry::plain(runs)).as_bytes()]) {
            Step::Over(Ok(())) => self.stage = Stage::Listed { is_offered },
            step => return step,
        }
        tx.request(id).awaits = if is_put || is_offered { Awaits::Fin } else { Awaits::Data };
        if is_put && !is_offered { Step::More } else { Step::Over(Ok(())) }
    }

    fn send_data(&self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if tx.request(id).awaits == Awaits::Nothing {
            // The owner has refused it.
            return Step::Over(Ok(()));
        }
        let framing = Framing::new(|_| ListData { from: id }, |_| ListAbort { from: id });
        let step =
            fragments::send(tx, id, framing.for_sink(self.section.key.memory_type() != MemoryType::Host));
        // The owner answers an abort too, once it has stopped writing.
        tx.request(id).awaits = Awaits::Fin;
        step
    }
}

impl State for Part {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        match &mut self.stage {
            Stage::New if self.way == Way::Here => Step::Over(self.copy(tx)),
            Stage::New => match self.prepare_posts(tx, id) {
                Some(posting) => {
                    self.stage = Stage::Posting(posting);
                    Step::More
                }
                None => self.send_list(tx, id),
            },
            Stage::Posting(posting) => posting.step(tx, id),
            Stage::Listed { .. } => self.send_data(tx, id),
            Stage::Copied(_) => unreachable!("a copy is over within its step"),
        }
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let Request { endpoint, lane, result: Ok(()), .. } = core.requests[id] else { return };
        let protocol = match self.stage {
            Stage::Copied(protocol) => protocol,
            Stage::Posting(_) => Protocol::DeviceAccess,
            Stage::New | Stage::Listed { .. } => Protocol::EmulatedAccess,
        };
        core.endpoints[endpoint].counters.count(protocol, self.bytes);
        if !core.endpoints[endpoint].is(Flags::NEARBY) {
            rndv::count_part(&mut core.endpoints[endpoint], lane, self.bytes);
        }
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and move a part of a batch"
    }
}
