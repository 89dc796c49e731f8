//! A port's routes to its peers' ports, which are found without keeping the caller waiting.
//!
//! On RoCE the kernel has to find the next hop's Ethernet address, and waits a second for a neighbour that is silent. So
//! lookups run on threads that last only while there is such work. One that nobody waits for any more is never started.

use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucs::sys::background;
use ucs::{Error, Result, Status};

use super::address::{Link, PortAddress};
use super::verbs::abi::ibv_ah_attr;
use super::verbs::{Ah, Device, Qp};

/// The most lookups that a port has under way for each [`Purpose`]. Further ones wait their turn.
const MOST_THREADS: usize = 16;
/// This many routes are kept for [`Resolver::known`] even if nothing uses them.
const SPARE: usize = 256;

/// What a route is wanted for. Each has its own threads, so that dead peers do not hold up one that has been heard from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Connect,
    Answer,
}

/// The way to one of a peer's ports, which may still be looked for.
pub(crate) struct Route {
    pub peer: PortAddress,
    /// A card without datagrams has no address handles.
    outcome: OnceLock<Result<Option<Ah>>>,
    /// Where in the port's table its GID was, if it has one. That is all that an address handle knows of the GID.
    gid_index: Option<u8>,
}

impl Route {
    /// How often to look whether a lookup has ended.
    pub const POLL: Duration = Duration::from_micros(500);

    /// Whether the way was found, or else `Unreachable`. `None` until the lookup has ended.
    #[inline]
    pub fn outcome(&self) -> Option<Result<(), &Error>> {
        self.outcome.get().map(|outcome| outcome.as_ref().map(drop))
    }

    pub fn is_found(&self) -> bool {
        matches!(self.outcome(), Some(Ok(())))
    }

    /// The address handle, once the way is found.
    #[inline]
    pub fn handle(&self) -> Option<&Ah> {
        self.outcome.get()?.as_ref().ok()?.as_ref()
    }
}

fn gid_index(path: &ibv_ah_attr) -> Option<u8> {
    (path.is_global != 0).then_some(path.grh.sgid_index)
}

struct Lookup {
    route: Weak<Route>,
    device: Arc<Device>,
    path: ibv_ah_attr,
}

impl Lookup {
    fn run(self, route: &Route) {
        let Self { device, path, .. } = self;
        route.outcome.get_or_init(move || {
            let found = if device.has_datagrams() {
                Ah::new(&device, path).map(Some).map_err(|cause| Error::os("ibv_create_ah", cause))
            } else {
                Qp::try_path(&device, path).map(|()| None)
            };
            found.map_err(|error| {
                error
                    .context(format_args!("{}:{} has no route to {}", device.name, path.port_num, route.peer))
                    .with_status(Status::Unreachable)
            })
        });
    }
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Lookup>,
    threads: usize,
}

#[derive(Default)]
struct State {
    /// The latest to each port. One is in use while anything else holds it.
    routes: HashMap<PortAddress, Arc<Route>>,
    /// How many were in use when those that were not were last forgotten.
    in_use: usize,
    made: u64,
    /// By [`Purpose`].
    queues: [Queue; 2],
}

impl State {
    /// The route of a lookup whose turn has come, unless nobody waits for it.
    fn awaited(&mut self, lookup: &Lookup) -> Option<Arc<Route>> {
        let route = lookup.route.upgrade()?;
        let is_listed = self.routes.get(&route.peer).is_some_and(|listed| Arc::ptr_eq(listed, &route));
        if is_listed && Arc::strong_count(&route) == 2 {
            self.routes.remove(&route.peer);
            return None;
        }
        Some(route)
    }
}

/// One route to each peer's port, however many interfaces, queue pairs and connections use it.
#[derive(Default)]
pub(super) struct Resolver(Arc<Mutex<State>>);

impl Resolver {
    /// The route to `peer` along `path`. One that has failed, or whose GID has moved, is looked for again. So is one that
    /// is not in use, since the peer may have come back with another Ethernet address.
    pub fn route(
        &self,
        device: &Arc<Device>,
        (peer, path): (&PortAddress, ibv_ah_attr),
        purpose: Purpose,
    ) -> Result<Arc<Route>> {
        let (state, gid_index) = (&mut *self.0.lock(), gid_index(&path));
        let serves = |route: &&Arc<Route>| {
            Arc::strong_count(route) > 1
                && route.gid_index == gid_index
                && !matches!(route.outcome(), Some(Err(_)))
        };
        if let Some(route) = state.routes.get(peer).filter(serves).cloned() {
            if purpose == Purpose::Answer && route.outcome().is_none() {
                self.hurry(state, &route);
            }
            return Ok(route);
        } else if state.routes.len() >= 2 * state.in_use + SPARE {
            state.routes.retain(|_, route| Arc::strong_count(route) > 1);
            state.in_use = state.routes.len();
        }
        state.routes.try_reserve(1).map_err(|_| Status::NoMemory)?;
        let route = Arc::new(Route { peer: *peer, outcome: OnceLock::new(), gid_index });
        let lookup = Lookup { route: Arc::downgrade(&route), device: device.clone(), path };
        if peer.link() == Some(Link::InfiniBand) {
            lookup.run(&route);
        } else {
            self.prepare(&mut state.queues[purpose as usize], purpose)?;
            state.queues[purpose as usize].waiting.push_back(lookup);
        }
        state.made += 1;
        state.routes.insert(*peer, route.clone());
        Ok(route)
    }

    /// The route that was last found to `peer` along `path`, in use or not. It starts no lookup.
    pub fn known(&self, peer: &PortAddress, path: &ibv_ah_attr) -> Option<Arc<Route>> {
        self.0.lock().routes.get(peer).filter(|it| it.is_found() && it.gid_index == gid_index(path)).cloned()
    }

    /// How many routes have been made.
    pub fn made(&self) -> u64 {
        self.0.lock().made
    }

    /// Moves the lookup of `route` in with those for answers, if it still waits with the others and there is room.
    fn hurry(&self, state: &mut State, route: &Route) {
        let [connects, answers] = &mut state.queues;
        if let Some(place) = connects.waiting.iter().position(|it| ptr::eq(it.route.as_ptr(), route))
            && self.prepare(answers, Purpose::Answer).is_ok()
        {
            answers.waiting.extend(connects.waiting.remove(place));
        }
    }

    /// Makes sure that `queue` has room for one more lookup, and a thread that will take it.
    fn prepare(&self, queue: &mut Queue, purpose: Purpose) -> Result<()> {
        queue.waiting.try_reserve(1).map_err(|_| Status::NoMemory)?;
        if queue.threads < MOST_THREADS {
            let shared = self.0.clone();
            match background::spawn("rucx-neighbour", move || serve(&shared, purpose)) {
                Ok(()) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                // A thread that is running takes this one too.
                Err(_) => {}
            }
        }
        Ok(())
    }
}

fn serve(state: &Mutex<State>, purpose: Purpose) {
    let next = || {
        let mut state = state.lock();
        while let Some(lookup) = state.queues[purpose as usize].waiting.pop_front() {
            if let Some(route) = state.awaited(&lookup) {
                return Some((lookup, route));
            }
        }
        let queue = &mut state.queues[purpose as usize];
        queue.threads -= 1;
        queue.waiting.shrink_to_fit();
        None
    };
    std::iter::from_fn(next).for_each(|(lookup, route)| lookup.run(&route));
}
