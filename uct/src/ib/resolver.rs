//! A port's address handles, which are made without keeping the caller waiting.
//!
//! On RoCE the kernel has to find the next hop's Ethernet address, and waits a second for a neighbour that is silent. So
//! those handles are made on threads that last only while there is such work, and one lookup does not hold up the next.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucs::sys::background;
use ucs::{Error, Result, Status};

use super::address::{Link, PortAddress};
use super::verbs::abi::ibv_ah_attr;
use super::verbs::{Ah, Device};

/// The most lookups that a port has under way. Further ones wait their turn.
const MOST_THREADS: usize = 16;

/// The way to one of a peer's ports, which may still be looked for.
pub(crate) struct Route {
    outcome: OnceLock<Result<Ah>>,
    /// Where in the port's table its GID was, if it has one.
    pub gid_index: Option<u8>,
}

impl Route {
    /// How often to look whether a lookup has ended.
    pub const POLL: Duration = Duration::from_micros(500);

    /// The handle, or `Unreachable`. `None` until the lookup has ended.
    #[inline]
    pub fn outcome(&self) -> Option<Result<&Ah, &Error>> {
        self.outcome.get().map(Result::as_ref)
    }

    /// The handle, if the lookup has found the way.
    #[inline]
    pub fn handle(&self) -> Option<&Ah> {
        self.outcome()?.ok()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome(), Some(Err(_)))
    }
}

struct Lookup {
    route: Weak<Route>,
    device: Arc<Device>,
    peer: PortAddress,
    path: ibv_ah_attr,
}

impl Lookup {
    fn run(self) {
        let Some(route) = self.route.upgrade() else { return };
        let Self { device, peer, path, .. } = self;
        route.outcome.get_or_init(move || {
            Ah::new(&device, path).map_err(|cause| {
                Error::os(format_args!("{}:{} has no route to {peer}", device.name, path.port_num), cause)
                    .with_status(Status::Unreachable)
            })
        });
    }
}

#[derive(Default)]
struct State {
    routes: HashMap<PortAddress, Weak<Route>>,
    /// How many were in use when those that were not were last forgotten.
    in_use: usize,
    waiting: VecDeque<Lookup>,
    threads: usize,
}

/// One route to each peer's port, for as long as anything holds it.
#[derive(Default)]
pub(super) struct Resolver(Arc<Mutex<State>>);

impl Resolver {
    /// The route to `peer` along `path`. One that has failed, or whose GID has moved, is looked for again.
    pub fn route(&self, device: &Arc<Device>, peer: &PortAddress, path: ibv_ah_attr) -> Result<Arc<Route>> {
        let (mut state, gid_index) = (self.0.lock(), (path.is_global != 0).then_some(path.grh.sgid_index));
        if let Some(known) = state
            .routes
            .get(peer)
            .and_then(Weak::upgrade)
            .filter(|it| !it.has_failed() && it.gid_index == gid_index)
        {
            return Ok(known);
        } else if state.routes.len() > 2 * state.in_use {
            state.routes.retain(|_, route| route.strong_count() > 0);
            state.in_use = state.routes.len();
        }
        if state.routes.try_reserve(1).is_err() || state.waiting.try_reserve(1).is_err() {
            return Err(Status::NoMemory.into());
        }
        let route = Arc::new(Route { outcome: OnceLock::new(), gid_index });
        state.routes.insert(*peer, Arc::downgrade(&route));
        let lookup = Lookup { route: Arc::downgrade(&route), device: device.clone(), peer: *peer, path };
        if peer.link() == Some(Link::InfiniBand) {
            lookup.run();
            return Ok(route);
        }
        if state.threads < MOST_THREADS {
            let shared = self.0.clone();
            match background::spawn("rucx-neighbour", move || serve(&shared)) {
                Ok(()) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                // A thread that is running takes this one too.
                Err(_) => {}
            }
        }
        state.waiting.push_back(lookup);
        Ok(route)
    }
}

fn serve(state: &Mutex<State>) {
    let next = || {
        let mut state = state.lock();
        let lookup = state.waiting.pop_front();
        if lookup.is_none() {
            state.threads -= 1;
            state.waiting.shrink_to_fit();
        }
        lookup
    };
    std::iter::from_fn(next).for_each(Lookup::run);
}
