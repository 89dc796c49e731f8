//! What the workers of one program share: settings, memory domains and mapped regions.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ucs::Result;
use ucs::sys::host;
use ucs::sys::memfd::Memfd;
use ucs::sys::topology::Topology;
use ucs::sys::visitors::Visitors;
use uct::cuda::Cuda;
use uct::{Md, MdCounters, Resource, Transport};

use super::ByAddress;
use super::flush_byte::FlushByte;
use super::region::Regions;
use super::shared::{Allocator, Location};
use crate::config::Config;

bitflags::bitflags! {
    /// Abilities that cost something, and so have to be asked for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u8 {
        /// Workers may sleep until there is work. It adds a memory fence to each shared-memory message.
        const WAKEUP = 1;
    }
}

/// The root object: it finds the transports, maps memory and makes workers. Clones share one context.
#[derive(Clone)]
#[doc(alias = "ucp_context_h")]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// Tells this context's keys from every other's.
    pub id: u64,
    pub config: Config,
    pub features: Features,
    pub expected_endpoints: usize,
    pub domains: Vec<Arc<dyn Md>>,
    /// For each transport with no resource, why.
    pub missing: Vec<(Transport, String)>,
    /// What workers choose cards by, instead of this host and their own threads.
    pub topology: Option<Topology>,
    pub regions: Regions,
    pub by_address: Arc<ByAddress>,
    /// A byte that peers read to flush their writes to regions with relaxed ordering.
    pub flush_byte: OnceLock<FlushByte>,
    pub cuda: Cuda,
    pub allocator: Allocator,
    /// Whether any peer may have a key to one of its regions.
    pub has_packed_key: AtomicBool,
    /// The peers that are attached to its regions. It is made for the first key that needs it.
    pub visitors: OnceLock<Option<(Visitors, Memfd)>>,
}

/// Makes a [`Context`].
#[derive(Default)]
#[must_use]
pub struct ContextBuilder {
    config: Option<Config>,
    features: Features,
    expected_endpoints: usize,
    domains: Option<Vec<Arc<dyn Md>>>,
    topology: Option<Topology>,
}

impl ContextBuilder {
    /// Uses these settings instead of [`Config::from_env`].
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Asks for `features`.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Says how many endpoints a worker will have, so that the first ones too start on a transport that scales.
    pub fn expected_endpoints(self, expected_endpoints: usize) -> Self {
        Self { expected_endpoints, ..self }
    }

    /// Uses these domains, such as those of a simulated network, instead of looking for any.
    #[cfg(feature = "sim")]
    pub fn domains(self, domains: Vec<Arc<dyn Md>>) -> Self {
        Self { domains: Some(domains), ..self }
    }

    /// Has workers choose their cards as they would on this made-up host.
    #[cfg(feature = "sim")]
    pub fn topology(self, topology: Topology) -> Self {
        Self { topology: Some(topology), ..self }
    }

    /// Opens the domains that the settings select.
    ///
    /// # Errors
    /// A bad setting, or no transport at all; the message says why each is missing.
    #[doc(alias = "ucp_init")]
    pub fn build(self) -> Result<Context> {
        let config = self.config.map_or_else(Config::from_env, Ok)?;
        let (domains, missing) = match self.domains {
            Some(domains) => (domains, Vec::new()),
            None => uct::setup::discover(&config.transports).map(|found| (found.domains, found.missing))?,
        };
        Ok(Context(Arc::new(Shared {
            id: random_id(),
            cuda: Cuda::new(&config.transports.tls),
            expected_endpoints: config.expected_endpoints.unwrap_or(self.expected_endpoints),
            config,
            features: self.features,
            by_address: ByAddress::new(domains.iter().any(|md| md.caches())).into(),
            domains,
            missing,
            topology: self.topology,
            regions: Regions::default(),
            flush_byte: OnceLock::new(),
            allocator: Allocator::default(),
            has_packed_key: false.into(),
            visitors: OnceLock::new(),
        })))
    }
}

impl Context {
    /// A context with the settings of [`Config::from_env`].
    ///
    /// # Errors
    /// As for [`ContextBuilder::build`].
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to describe a context.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// What it was asked for.
    pub fn features(&self) -> Features {
        self.0.features
    }

    /// Whether peers on this host may reach its regions by cross-memory attach.
    pub(super) fn allows_attach(&self) -> bool {
        self.0.domains.iter().any(|md| md.attr().allows_attach)
    }

    /// Where peers find its visitors.
    pub(super) fn visitors_location(&self) -> Option<Location> {
        let make = || {
            Visitors::new(self.0.id)
                .inspect_err(|error| ucs::debug!("peers will not attach to this context's regions: {error}"))
                .ok()
        };
        self.0.visitors.get_or_init(make).as_ref().map(|(_, file)| Location::of(file))
    }

    pub(crate) fn has_packed_key(&self) -> bool {
        self.0.has_packed_key.load(Ordering::Relaxed)
    }

    /// Each transport and device that workers open, after the position of its domain in [`domains`](Self::domains).
    pub fn resources(&self) -> Vec<(usize, Resource)> {
        let domains = self.0.domains.iter().enumerate();
        domains
            .flat_map(|(index, md)| md.resources().into_iter().map(move |resource| (index, resource)))
            .collect()
    }

    /// Whether any of its devices can run the atomic operations of a region that asks for that.
    pub fn has_device_atomics(&self) -> bool {
        self.0.domains.iter().any(|md| md.attr().has_atomics)
    }

    /// Each memory domain's name, and its totals of registrations and cache hits.
    pub fn domains(&self) -> Vec<(String, MdCounters)> {
        self.0.domains.iter().map(|md| (md.attr().name.clone(), md.counters())).collect()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("resources", &self.resources()).finish_non_exhaustive()
    }
}

/// A number that nobody can guess and nobody else has.
pub(crate) fn random_id() -> u64 {
    u64::from_ne_bytes(host::secret())
}
