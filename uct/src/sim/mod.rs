//! A simulated network, for tests: seeded delay, back-pressure and faults, on virtual time.
//!
//! One seed and one order of calls give one history. Time passes only when an interface is polled or armed, or
//! by [`Network::advance`]; whatever is due then happens for every interface, as if its device did it.
//! Buffers are touched only as their posts complete, so one that is reused too early shows.
//!
//! It is as unkind as the contracts allow. A send or a put completes while it is still on the wire, and is lost if
//! the link then breaks. Each lane has its own pace, also after its endpoint is closed or its interface dropped.
//! The two ends notice a break at different times, and a transfer or a body that it interrupts is left half done.
//!
//! ```
//! use uct::sim::{Network, Profile};
//! use uct::{Event, Iface, IfaceParams, Md};
//!
//! let network = Network::new(7);
//! let open = || {
//!     let domain = network.domain(Profile::verbs());
//!     domain.open_iface(&domain.resources()[0], &IfaceParams::default())
//! };
//! let (mut client, mut server) = (open()?, open()?);
//! client.connect(&server.address(), b"hello")?;
//! while !matches!(server.poll(), Some(Event::Accepted { greeting: b"hello", .. })) {}
//! # Ok::<(), ucs::Error>(())
//! ```

mod domain;
mod end;
mod ending;
mod iface;
mod keys;
mod posts;
mod profile;
#[cfg(test)]
mod tests;
mod transfer;
mod world;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use domain::Domain;
pub(crate) use iface::SimIface;
use parking_lot::Mutex;
pub use profile::{Faults, Profile};
use world::World;

/// A simulated network. Clones are the same network, and can be used from any thread.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

impl Network {
    /// An empty network, whose every choice follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed))))
    }

    /// A new memory domain, which stands for one device of one process. It coerces to `Arc<dyn Md>`.
    /// Its interfaces reach those of each domain whose profile names the same device.
    ///
    /// # Panics
    /// If the profile has atomics or checked RMA, and needs no registration.
    pub fn domain(&self, profile: Profile) -> Arc<Domain> {
        Arc::new(Domain::new(self.clone(), profile))
    }

    /// The virtual time since the network was made.
    pub fn now(&self) -> Duration {
        self.0.lock().now()
    }

    /// Lets `time` pass.
    pub fn advance(&self, time: Duration) {
        self.0.lock().advance(time);
    }

    /// Lets time pass until the next thing happens, but no more than `limit`. It says whether anything did.
    pub fn advance_to_next(&self, limit: Duration) -> bool {
        let mut world = self.0.lock();
        let end = world.now() + limit;
        let has_stepped = world.step(end);
        if !has_stepped {
            world.advance(limit);
        }
        has_stepped
    }

    /// While it is frozen, a poll takes no time and finds nothing. A test can then wait for something real, such as
    /// a socket, and the history does not depend on how long that takes.
    pub fn freeze(&self, frozen: bool) {
        self.0.lock().frozen = frozen;
    }

    /// How many ends of connections it has, open or not.
    pub fn connection_ends(&self) -> usize {
        self.0.lock().ends.len()
    }

    /// From now on, faults strike every domain at these rates.
    pub fn set_faults(&self, faults: Faults) {
        let mut world = self.0.lock();
        world.faults = faults;
        world.devices.iter_mut().for_each(|device| device.faults = faults);
    }

    /// Breaks one of the connections between two domains, if they have any, losing what was on its way.
    pub fn break_one_link(&self, one: &Domain, other: &Domain) {
        self.0.lock().break_one_link([one.id(), other.id()]);
    }

    /// Breaks every connection between two domains, losing what was on its way. New ones can be made.
    pub fn break_links(&self, one: &Domain, other: &Domain) {
        self.0.lock().break_links([one.id(), other.id()]);
    }

    /// Breaks those connections, and makes new ones fail until [`heal`](Self::heal).
    pub fn partition(&self, one: &Domain, other: &Domain) {
        let mut world = self.0.lock();
        world.partitions.extend([[one.id(), other.id()], [other.id(), one.id()]]);
        world.break_links([one.id(), other.id()]);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        self.0.lock().partitions.clear();
    }

    /// Each time so far that a post's own memory was not registered as it should have been when it was touched.
    /// A correct caller leaves this empty, whatever the faults.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("now", &self.now()).finish_non_exhaustive()
    }
}
