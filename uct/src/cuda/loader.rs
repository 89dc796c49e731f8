//! Finding the driver in the process, without loading it.
//!
//! The CUDA runtime loads the driver at its first call, which is often after `MPI_Init`. The dynamic linker adds each
//! library to the end of a list, so one load of the last entry's link tells whether any has come since the last look.
//! That entry's library is kept loaded, but only on a host that has a driver to wait for.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use libloading::os::unix::{Library, RTLD_LAZY};
use ucs::{Error, Result, Status};

use super::abi::{CUDA_ERROR_NO_DEVICE, Driver, result};

const NAME: &str = "libcuda.so.1";

static DRIVER: OnceLock<Driver> = OnceLock::new();
static ALWAYS: AtomicUsize = AtomicUsize::new(1);
static NEVER: AtomicUsize = AtomicUsize::new(0);
/// A word that is 0 for as long as the driver is not loaded. It is never freed.
static WATCHED: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::from_ref(&ALWAYS).cast_mut());

/// Whether the process may have loaded the driver. If not, all of its memory is the host's.
#[inline(always)]
pub fn may_be_loaded() -> bool {
    may_be_loaded_as_word() != 0
}

/// The same as a word that is 0 for no, which one instruction joins with another.
#[inline(always)]
pub fn may_be_loaded_as_word() -> usize {
    // SAFETY: the word is a static, or the link of a library that stays loaded.
    // Relaxed: whatever has given this thread a device pointer has ordered it after the driver's loading.
    unsafe { &*WATCHED.load(Ordering::Acquire) }.load(Ordering::Relaxed)
}

/// The driver, if the process has loaded it.
#[inline]
pub(super) fn loaded() -> Option<&'static Driver> {
    DRIVER.get().or_else(|| may_be_loaded().then(look)?)
}

/// The same, also if it has come from a place where the linker does not search.
#[cold]
pub(super) fn look() -> Option<&'static Driver> {
    // An application can load the driver from a place that only it knows, but not without the kernel's half.
    if DRIVER.get().is_none() && !is_installed() && !Path::new("/dev/nvidiactl").exists() {
        watch(&NEVER);
    } else if DRIVER.get().is_none() {
        // First, so that a driver that comes during this look is seen by the next.
        let link = last_link();
        match open_if_loaded(NAME.as_ref()) {
            Ok(library) => _ = DRIVER.get_or_init(|| Driver::new(library)),
            Err(_) => watch(link.unwrap_or(&ALWAYS)),
        }
    }
    // Last, in case another thread has found the driver meanwhile.
    DRIVER.get().inspect(|_| watch(&ALWAYS))
}

fn watch(word: &'static AtomicUsize) {
    // SeqCst: keeps the store before the last look at `DRIVER`, and pairs with the Acquire in `may_be_loaded_as_word`.
    WATCHED.swap(ptr::from_ref(word).cast_mut(), Ordering::SeqCst);
}

/// Whether the driver is loaded, or the linker would find it.
pub(super) fn is_installed() -> bool {
    // For a library that it finds and may not load, the linker has no message.
    matches!(open_if_loaded(NAME.as_ref()), Ok(_) | Err(libloading::Error::DlOpenUnknown))
}

/// Loads and initialises the driver, for an application that has asked for a GPU.
pub(super) fn initialise() -> Result<&'static Driver> {
    let missing = |why: String| Error::new(Status::Unsupported, why);
    let load = || {
        // SAFETY: loading the driver runs only its own initialisers.
        let library = unsafe { Library::new(NAME) }
            .map_err(|cause| missing(format!("the CUDA driver is not installed ({cause})")))?;
        let driver = DRIVER.get_or_init(|| Driver::new(library));
        watch(&ALWAYS);
        Ok::<_, Error>(driver)
    };
    let driver = DRIVER.get().map_or_else(load, Ok)?;
    // SAFETY: the second call writes a number.
    match unsafe { driver.cuInit(0).and_then(|()| result(|count| driver.cuDeviceGetCount(count))) } {
        Ok(1..) => Ok(driver),
        Err(failure) if failure.code != CUDA_ERROR_NO_DEVICE => {
            Err(missing(format!("the CUDA driver does not start: {failure}")))
        }
        _ => Err(missing("the CUDA driver finds no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)".into())),
    }
}

fn open_if_loaded(name: &OsStr) -> Result<Library, libloading::Error> {
    // SAFETY: nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }
}

/// The public start of the linker's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _address_name_and_dynamic: [usize; 3],
    next: AtomicUsize,
}

/// The link from the last library to the next one. That library stays loaded.
fn last_link() -> Option<&'static AtomicUsize> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, last: *mut c_void) -> c_int {
        // SAFETY: the linker gives a library's name, and the vector from below.
        unsafe { CStr::from_ptr((*library).dlpi_name).to_bytes().clone_into(&mut *last.cast::<Vec<u8>>()) };
        0
    }

    let (mut name, mut map) = (Vec::<u8>::new(), ptr::null::<LinkMap>());
    // SAFETY: the callback gets what it expects. The handle is never closed, so its entry is never freed.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let handle = open_if_loaded(OsStr::from_bytes(&name)).ok()?.into_raw();
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        map.as_ref().map(|map| &map.next)
    }
}
