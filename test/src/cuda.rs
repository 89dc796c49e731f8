//! The CUDA driver as an application uses it, and memory of each kind.
//!
//! The driver is the double, unless `RUCX_REAL_GPU` is set, as it is by `contrib/gpu-check`.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, ptr};

use libloading::Library;
use ucs::mem::Span;

/// The double's file.
pub fn double() -> PathBuf {
    env::current_exe().expect("the test binary").with_file_name("libcuda_double.so")
}

/// A folder under `scratch` that, in `LD_LIBRARY_PATH`, makes the double the host's driver.
pub fn install_double(scratch: &str) -> PathBuf {
    // Each profile has a double of its own, in `PROFILE/deps`.
    let profile = double().iter().nth_back(2).expect("a profile").to_owned();
    let folder = Path::new(scratch).join("cuda-doubles").join(profile);
    fs::create_dir_all(&folder).expect("a folder for tests");
    // Another test may have been first.
    _ = std::os::unix::fs::symlink(double(), folder.join("libcuda.so.1"));
    folder
}

/// The driver's function `name`. The first call loads the driver.
///
/// # Safety
/// `F` is its type.
pub unsafe fn function<F: Copy>(name: &str) -> F {
    static DRIVER: LazyLock<Library> = LazyLock::new(|| {
        let file = if env::var_os("RUCX_REAL_GPU").is_some() { "libcuda.so.1".into() } else { double() };
        // SAFETY: loading the driver runs only its own initialisers.
        unsafe { Library::new(file) }.unwrap_or_else(|error| panic!("there is no CUDA driver: {error}"))
    });
    // SAFETY: the caller gives the type.
    *unsafe { DRIVER.get(name.as_bytes()) }.unwrap_or_else(|error| panic!("{error}"))
}

/// Calls the driver, which has to succeed. Each argument has the exact type of its parameter.
#[macro_export]
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {{
        let call: unsafe extern "C" fn($($crate::cu!(@any $argument)),*) -> u32 =
            // SAFETY: the arguments have the types of the function's parameters.
            unsafe { $crate::cuda::function(stringify!($name)) };
        #[allow(clippy::macro_metavars_in_unsafe)]
        // SAFETY: the test keeps the function's rules.
        let code = unsafe { call($($argument),*) };
        assert_eq!(code, 0, stringify!($name));
    }};
    (@any $argument:expr) => { _ };
}

/// Has this thread use the first GPU, as the CUDA runtime would.
pub fn start() {
    let mut context = 0_usize;
    cu!(cuInit(0_u32));
    cu!(cuDevicePrimaryCtxRetain(&raw mut context, 0_i32));
    cu!(cuCtxSetCurrent(context));
}

/// One of the double's counts.
pub fn count(what: &str) -> u64 {
    let what = CString::new(what).expect("a name");
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(*const c_char) -> u64>("double_count")(what.as_ptr()) }
}

/// After `skip` more calls of the double's function `name`, has so many `times` fail with `code`.
pub fn fail(name: &str, skip: u64, times: u64, code: u32) {
    let name = CString::new(name).expect("a name");
    // SAFETY: that is its type.
    unsafe {
        function::<extern "C" fn(*const c_char, u64, u64, u32)>("double_fail")(
            name.as_ptr(),
            skip,
            times,
            code,
        )
    }
}

/// While `is_held`, the double's copies end only if their stream is waited for.
pub fn hold(is_held: bool) {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(bool)>("double_hold")(is_held) }
}

/// Where memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The heap.
    Host,
    /// The heap, registered with the driver.
    Pinned,
    /// `cuMemAlloc`.
    Device,
    /// `cuMemAllocManaged`.
    Managed,
    /// `cuMemAllocAsync`.
    Pooled,
    /// A run of virtual-memory mappings.
    Mapped,
}

/// Each virtual-memory mapping is so long.
const GRANULE: usize = 2 << 20;

/// An application's buffer.
#[derive(Debug)]
pub struct Memory {
    kind: Kind,
    /// At least one byte.
    whole: Span,
    len: usize,
    _heap: Vec<u8>,
}

impl Memory {
    /// `len` bytes in the calling thread's context.
    pub fn new(kind: Kind, len: usize) -> Self {
        let room = if kind == Kind::Mapped { len.max(1).next_multiple_of(GRANULE) } else { len.max(1) };
        let mut heap = vec![0; if let Kind::Host | Kind::Pinned = kind { room } else { 0 }];
        let mut start = heap.as_mut_ptr();
        match kind {
            Kind::Host => {}
            Kind::Pinned => cu!(cuMemHostRegister_v2(start, room, 0_u32)),
            Kind::Device => cu!(cuMemAlloc_v2(&raw mut start, room)),
            Kind::Managed => cu!(cuMemAllocManaged(&raw mut start, room, 1_u32)),
            Kind::Pooled => {
                cu!(cuMemAllocAsync(&raw mut start, room, 0_usize));
                cu!(cuStreamSynchronize(0_usize));
            }
            Kind::Mapped => {
                // Pinned memory on the first device, which may read and write it.
                let (properties, access) = ([1_u32, 0, 1, 0, 0, 0, 0, 0], [1_u32, 0, 3]);
                cu!(cuMemAddressReserve(&raw mut start, room, 0_usize, 0_usize, 0_u64));
                for offset in (0..room).step_by(GRANULE) {
                    let mut pages = 0_u64;
                    cu!(cuMemCreate(&raw mut pages, GRANULE, properties.as_ptr(), 0_u64));
                    cu!(cuMemMap(start.wrapping_add(offset), GRANULE, 0_usize, pages, 0_u64));
                    cu!(cuMemRelease(pages));
                }
                cu!(cuMemSetAccess(start, room, access.as_ptr(), 1_usize));
            }
        }
        Self { kind, whole: Span::new(start, room), len, _heap: heap }
    }

    /// The same, holding `bytes`.
    pub fn of(kind: Kind, bytes: &[u8]) -> Self {
        let memory = Self::new(kind, bytes.len());
        memory.write(bytes);
        memory
    }

    /// Its addresses.
    pub fn span(&self) -> Span {
        self.whole.slice(0, self.len)
    }

    /// Copies `bytes` to its front.
    pub fn write(&self, bytes: &[u8]) {
        self.copy(self.span().slice(0, bytes.len()), Span::of(bytes));
    }

    /// Its bytes as they are now. It waits for no copy of the library's.
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy(Span::of_mut(&mut bytes), self.span());
        bytes
    }

    fn copy(&self, to: Span, from: Span) {
        if self.kind == Kind::Host {
            // SAFETY: both are the host's, and equally long.
            unsafe { ptr::copy(from.as_ptr(), to.as_ptr(), from.len()) };
        } else if !from.is_empty() {
            cu!(cuMemcpy(to.as_ptr(), from.as_ptr(), from.len()));
            cu!(cuStreamSynchronize(0_usize));
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.kind {
            _ if std::thread::panicking() => {}
            Kind::Host => {}
            Kind::Pinned => cu!(cuMemHostUnregister(self.whole.as_ptr())),
            Kind::Device | Kind::Managed | Kind::Pooled => cu!(cuMemFree_v2(self.whole.as_ptr())),
            Kind::Mapped => {
                cu!(cuMemUnmap(self.whole.as_ptr(), self.whole.len()));
                cu!(cuMemAddressFree(self.whole.as_ptr(), self.whole.len()));
            }
        }
    }
}
