//! What an interface's connections share: its inboxes, its peers, and the events still to be polled.

use std::sync::Arc;

use ucs::sys::host::Locality;
use ucs::sys::segment::Kind;
use ucs::{Result, Status};

use super::Settings;
use super::address::{Address, PeerFlags};
use super::inbox::Inbox;
use super::peers::Peers;
use super::queue::Reader;
use super::tactics::LONG_RINGS;
use super::wakeup::Wakeup;
use crate::common::EventQueue;
use crate::{EpId, IfaceParams};

/// Totals since the interface was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counters {
    /// Of this side's own puts and gets.
    pub(super) copied_bytes: u64,
    /// Of peers' puts and gets.
    pub(super) helped_bytes: u64,
    /// Messages that have come through the queue.
    pub(super) queued: u64,
    /// To peers on the same core.
    pub(super) yields: u64,
}

/// One of the interface's inboxes.
pub(super) struct Own {
    pub(super) inbox: Arc<Inbox>,
    pub(super) reader: Reader,
    /// By slot, the endpoint that was last accepted there, after the key of its peer's records.
    pub(super) accepted: Vec<Option<(u32, EpId)>>,
}

pub(super) struct Shared {
    pub(super) settings: Settings,
    pub(super) address: Address,
    /// One of each kind that could be made, and so at least one.
    pub(super) inboxes: Vec<Own>,
    pub(super) peers: Peers,
    pub(super) wakeup: Arc<Wakeup>,
    pub(super) notices: EventQueue,
    pub(super) counters: Counters,
    /// How many more rings may have long laps.
    pub(super) grants: u8,
    /// Whether it copies chunks of its peers' jobs.
    pub(super) helps: bool,
}

impl Shared {
    pub(super) fn new(settings: Settings, params: &IfaceParams) -> Result<Self> {
        let mut address = Address::new(PeerFlags::new(params.wakeup, settings.cma));
        let wakeup = Arc::new(Wakeup::new(&address.socket_name())?);
        let create = |kind| create(kind, settings, &address, &wakeup);
        let inboxes = match [Kind::SysV, Kind::File].map(create) {
            [Err(first), Err(second)] => return Err(second.context(first)),
            made => {
                made.into_iter().filter_map(|inbox| inbox.inspect_err(|error| ucs::debug!("{error}")).ok())
            }
        };
        let inboxes: Vec<_> = inboxes
            .map(|inbox| Own { inbox: inbox.into(), reader: Reader::default(), accepted: Vec::new() })
            .collect();
        for Own { inbox, .. } in &inboxes {
            address.inboxes[inbox.handle.kind as usize] = inbox.handle.number.into();
            address.folder |= inbox.segment().and_then(|segment| segment.folder()).unwrap_or(0);
        }
        let peers = Peers::new(inboxes[0].inbox.clone(), wakeup.clone())?;
        let (notices, counters) = Default::default();
        Ok(Self {
            settings,
            address,
            inboxes,
            peers,
            wakeup,
            notices,
            counters,
            grants: LONG_RINGS,
            helps: true,
        })
    }

    /// The interface at `bytes`, and the position of the inbox through which this one meets it.
    ///
    /// If the two can find each other's inbox only by name, ours has one from now on.
    pub(super) fn reach(&self, bytes: &[u8]) -> Result<(Address, usize)> {
        let far = Address::unpack(bytes)?;
        let kind = self.address.way_to(&far)?;
        let position =
            self.inboxes.iter().position(|own| own.inbox.handle.kind == kind).expect("a kind that both have");
        if self.address.needs_name(&far) {
            publish(&self.inboxes[position].inbox).map_err(|error| error.with_status(Status::Unreachable))?;
        }
        Ok((far, position))
    }
}

/// A new inbox. A name is all that a killed process can leave behind, so it gets one only where peers may well need that.
fn create(kind: Kind, settings: Settings, address: &Address, wakeup: &Wakeup) -> Result<Inbox> {
    let is_named =
        kind == Kind::File && settings.is_named.fixed().unwrap_or_else(|| Locality::here().is_contained());
    loop {
        let inbox = Inbox::create(kind, settings, address.secret.get(), wakeup.signal.clone())?;
        match if is_named { publish(&inbox) } else { Ok(()) } {
            Err(error) if error.status() == Status::AlreadyExists => continue,
            Err(error) => ucs::debug!("shared memory has no name: {error}"),
            Ok(()) => {}
        }
        return Ok(inbox);
    }
}

fn publish(own: &Inbox) -> Result<()> {
    own.segment().expect("an inbox of this process's").publish()
}
