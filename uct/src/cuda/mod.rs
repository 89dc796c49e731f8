//! CUDA memory, through the driver API.
//!
//! Nothing links to the driver, and nothing here loads it or makes a context unless the application asks for a GPU.
//! What is known of a buffer is kept under its buffer id, so one that is freed and allocated again is a new one.

mod abi;
mod allocation;
mod gpu;
mod ipc;
mod loader;
mod pinned;
mod survey;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use allocation::{Allocated, Allocation};
use gpu::Gpu;
use hashbrown::HashMap;
pub use ipc::{Export, Import};
pub use loader::{may_be_loaded, may_be_loaded_as_word};
use parking_lot::Mutex;
pub use survey::{GpuInfo, Survey, survey};
use ucs::sys::background::{Wait, Watch};
use ucs::sys::{exit, fork};
use ucs::{Error, Result, Status};

use crate::setup::Tls;

/// How often the caches let go of buffers that have been freed, and of peers' handles that are not in use.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// What one context knows of the process's CUDA memory.
pub struct Cuda {
    tls: Tls,
    caches: Arc<Mutex<Caches>>,
}

#[derive(Default)]
struct Caches {
    /// By buffer id.
    allocations: HashMap<u64, Arc<Allocation>>,
    handles: ipc::Handles,
    /// By their contexts' handles.
    gpus: HashMap<usize, Arc<Gpu>>,
    is_swept: bool,
}

impl Cuda {
    /// It loads no driver.
    pub fn new(tls: &Tls) -> Self {
        // As early as can be, since that can wait for the context's work. Most often no context is current, and it fails.
        if let Some(driver) = loader::look().filter(|_| tls.allows_cuda()) {
            _ = gpu::sync_memops(driver);
        }
        Self { tls: tls.clone(), caches: Arc::default() }
    }

    /// Whether buffers can be in CUDA memory. A driver that is installed and not loaded is taken to have a GPU.
    pub fn is_available(&self) -> bool {
        self.tls.allows_cuda()
            && match loader::look() {
                Some(_) => loader::initialise().is_ok(),
                None => loader::is_installed(),
            }
    }

    /// Refuses CUDA memory where there can be none.
    ///
    /// # Errors
    /// `Unsupported`, with what is missing.
    pub fn require(&self) -> Result<()> {
        self.check_allowed()?;
        loader::initialise().map(drop)
    }

    fn check_allowed(&self) -> Result<()> {
        let refusal = || format!("CUDA memory is left out by UCX_TLS={} (allow cuda there)", self.tls);
        self.tls.allows_cuda().then_some(()).ok_or_else(|| Error::new(Status::Unsupported, refusal()))
    }

    /// Has the caches swept for as long as they hold anything.
    fn keep_swept(&self) {
        if std::mem::replace(&mut self.caches.lock().is_swept, true) {
            return;
        }
        exit::watch();
        let (caches, next) = (Arc::downgrade(&self.caches), || Wait::until(Instant::now() + SWEEP_EVERY));
        match Watch::device_timer(next(), move || sweep(&caches).then(next)) {
            Ok(watch) => watch.detach(),
            Err(error) => {
                ucs::debug!("freed CUDA buffers stay in the caches for now: {error}");
                self.caches.lock().is_swept = false;
            }
        }
    }
}

/// Lets go of what is no longer needed, and says whether anything is left.
fn sweep(caches: &Weak<Mutex<Caches>>) -> bool {
    let Some(caches) = caches.upgrade().filter(|_| !exit::has_begun()) else { return false };
    // The driver is called with no lock held, since some of its calls wait for the GPU.
    let lock = || (fork::hold_off(), caches.lock());
    let mut stale: Vec<_> = lock().1.allocations.values().cloned().collect();
    stale.retain(|allocation| allocation.is_stale());
    let (no_fork, mut caches) = lock();
    stale.iter().for_each(|allocation| _ = caches.allocations.remove(&allocation.id()));
    let idle = caches.handles.take_idle();
    caches.is_swept = !caches.allocations.is_empty() || !caches.handles.is_empty();
    let is_swept = caches.is_swept;
    drop((caches, no_fork));
    drop((idle, stale));
    is_swept
}
