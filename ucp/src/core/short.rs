//! The short send: a whole message, written straight into a transport's slot, with no queue.
//!
//! It serves every transport, thread mode and API.

use ucs::Status;
use uct::{Ep, Post, Slot, Token};

use super::counters::Counters;
use super::{
    Completion, Core, Cost, Credit, Endpoint, EndpointId, Iface, Ifaces, Owner, Posted, Protocol, Request,
    replay,
};
use crate::dt::Cursor;
use crate::wire::{Encoded, Header};

/// A message that may be short enough for that.
#[derive(Clone, Copy)]
pub(crate) struct Short<'a, H> {
    pub header: H,
    /// Bytes between the header and the data.
    pub prefix: &'a [u8],
    pub data: Cursor,
    pub cost: Cost,
    /// What to count it as.
    pub protocol: Protocol,
}

impl<H: Header> Short<'_, H> {
    /// Sends it if it is contiguous, shorter than `limit` with its header, and has credit. Otherwise it gives `None`.
    ///
    /// With no `token` it goes only if that is over at once, and takes so few instructions that it can be a leaf.
    #[inline(always)]
    fn send(
        self,
        endpoint: &mut Endpoint,
        ifaces: &mut [Iface],
        limit: usize,
        token: Option<Token>,
    ) -> Option<Post> {
        let len = self.data.rest()?.len().saturating_add(H::LEN + self.prefix.len());
        if len >= limit || !endpoint.credit.covers(self.cost) {
            return None;
        }
        let Endpoint { short_way, lanes, credit, counters, .. } = endpoint;
        if let Some(token) = token {
            let lane = lanes.first_mut()?;
            let Ok(Some((mut slot, front))) = lane.reserve(ifaces, len, token) else { return None };
            self.write(&mut slot, front, credit, counters);
            Some(lane.commit(slot, front + len))
        } else {
            let mut slot = Iface::ep(ifaces, (*short_way)?).reserve_ready(len)?;
            self.write(&mut slot, 0, credit, counters);
            Some(slot.commit(len))
        }
    }

    /// Pays for it, counts it, and writes it after the first `front` bytes of `slot`.
    #[inline(always)]
    fn write(self, slot: &mut impl Slot, front: usize, credit: &mut Credit, counters: &mut Counters) {
        // First, so that no register has to keep them.
        credit.pay(self.cost);
        counters.count(self.protocol, self.data.len());
        self.data.fill_slot(
            slot,
            front + H::LEN,
            |out| _ = self.header.write(&mut out[front..]),
            self.prefix,
        );
    }

    /// Sends it if that is over at once, and says whether it did. Only a transport within the host does that, so it
    /// leaves nothing for a flush to wait for.
    #[inline(always)]
    pub fn send_at_once(self, core: &mut Core, ifaces: &mut Ifaces, to: EndpointId) -> bool {
        let Some(endpoint) = core.endpoints.get_mut(to) else { return false };
        self.send(endpoint, &mut ifaces.open, endpoint.short_below, None).is_some()
    }

    /// Posts it, with a request only if the transport holds it back. `None` if it cannot go this way now.
    #[inline]
    pub fn post(self, core: &mut Core, ifaces: &mut Ifaces, to: EndpointId, cookie: u64) -> Option<Posted> {
        core.make_room(EndpointId::NONE).ok()?;
        let (token, endpoint) = (core.requests.next_id().token(), core.endpoints.get_mut(to)?);
        let post = self.send(endpoint, &mut ifaces.open, endpoint.short_below, Some(token))?;
        core.endpoints.touch(to);
        Some(match post {
            Post::InFlight => Posted::Pending(core.add(to, Request::new(Owner::User { cookie }, self.data))),
            _ => Posted::Done(Completion::immediate(cookie, to, self.data.len())),
        })
    }

    /// Hands it to the lane if that takes it now, with no request. The lane then knows that nobody will wait for it.
    pub fn post_unheard(
        self,
        core: &mut Core,
        ifaces: &mut Ifaces,
        to: EndpointId,
    ) -> Result<Option<Post>, Status> {
        let endpoint = core.endpoints.open(to)?;
        if !endpoint.has_clear_way() {
            return Ok(None);
        }
        let numbering = endpoint.lanes.replay().map_or(0, |_| replay::OVERHEAD);
        let limit = ifaces.info(endpoint.lanes[0].iface).thresholds.short_below.saturating_sub(numbering);
        let post = self.send(endpoint, &mut ifaces.open, limit, Some(Token::NONE));
        core.endpoints.touch(to);
        Ok(post)
    }
}

/// Sends a control message if that is over at once and overtakes nothing, and says whether it did.
#[inline]
pub(crate) fn send_control(endpoint: &Endpoint, ifaces: &mut [Iface], message: &Encoded) -> bool {
    let way = endpoint.short_way.filter(|_| message.len() < endpoint.short_below);
    let Some(mut slot) = way.and_then(|way| Iface::ep(ifaces, way).reserve_ready(message.len())) else {
        return false;
    };
    slot.bytes().copy_from_slice(message);
    slot.commit(message.len()) == Post::Done
}
