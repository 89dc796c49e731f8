//! A strict double of `libcuda.so.1`, written from NVIDIA's documentation of the driver API.
//!
//! Its device pointers fault when the host touches them, and a freed address is the next one given out. A copy on a stream
//! moves no byte until it has been asked about several times, or waited for. Calls insist on a current context. IPC works
//! across processes. What would corrupt memory on a GPU, such as freeing a buffer under a copy, aborts the process.
//!
//! | Setting | Effect |
//! |---|---|
//! | `CUDA_VISIBLE_DEVICES=` | No GPU. Otherwise there are two, of 1 GiB each |
//! | `CUDA_DOUBLE_FAIL=cuInit=803,...` | Those functions always fail with those codes |
//!
//! It has no kernels, graphs or timing, and a process's memory does not count against another's.
#![allow(non_snake_case, unsafe_code, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{env, process};

/// Exports each function. Its body gets the locked world, unless the call is made to fail or the driver is not initialised.
macro_rules! calls {
    ($(fn $name:ident($world:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let mut world = crate::world();
            let admitted = world.admit(stringify!($name));
            let run = |$world: &mut crate::World| {
                $body
                Ok(())
            };
            admitted.and_then(|()| run(&mut world)).map_or_else(|code| code as u32, |()| 0)
        }
    )*};
}

mod contexts;
mod ipc;
mod memory;
mod streams;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    Deinitialized = 4,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    MapFailed = 205,
    AlreadyMapped = 208,
    InvalidHandle = 400,
    NotReady = 600,
    IllegalAddress = 700,
    ContextIsDestroyed = 709,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    NotSupported = 801,
    DriverMismatch = 803,
}

const NAMES: [(Code, &CStr); 17] = [
    (Code::InvalidValue, c"CUDA_ERROR_INVALID_VALUE"),
    (Code::OutOfMemory, c"CUDA_ERROR_OUT_OF_MEMORY"),
    (Code::NotInitialized, c"CUDA_ERROR_NOT_INITIALIZED"),
    (Code::Deinitialized, c"CUDA_ERROR_DEINITIALIZED"),
    (Code::NoDevice, c"CUDA_ERROR_NO_DEVICE"),
    (Code::InvalidDevice, c"CUDA_ERROR_INVALID_DEVICE"),
    (Code::InvalidContext, c"CUDA_ERROR_INVALID_CONTEXT"),
    (Code::MapFailed, c"CUDA_ERROR_MAP_FAILED"),
    (Code::AlreadyMapped, c"CUDA_ERROR_ALREADY_MAPPED"),
    (Code::InvalidHandle, c"CUDA_ERROR_INVALID_HANDLE"),
    (Code::NotReady, c"CUDA_ERROR_NOT_READY"),
    (Code::IllegalAddress, c"CUDA_ERROR_ILLEGAL_ADDRESS"),
    (Code::ContextIsDestroyed, c"CUDA_ERROR_CONTEXT_IS_DESTROYED"),
    (Code::AlreadyRegistered, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"),
    (Code::NotRegistered, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"),
    (Code::NotSupported, c"CUDA_ERROR_NOT_SUPPORTED"),
    (Code::DriverMismatch, c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
];

type Outcome<T = ()> = Result<T, Code>;

fn named(number: u32) -> Option<(Code, &'static CStr)> {
    NAMES.into_iter().find(|&(code, _)| code as u32 == number)
}

fn require(holds: bool, code: Code) -> Outcome {
    if holds { Ok(()) } else { Err(code) }
}

/// Ends a process that has done what would corrupt a real one.
fn forbid(has_happened: bool, what: &str) {
    if has_happened {
        eprintln!("CUDA double: {what}");
        process::abort();
    }
}

#[derive(Default)]
struct World {
    /// The process that has initialised the driver. A forked child has not.
    initialiser: Option<u32>,
    last_number: u64,
    counts: HashMap<&'static str, u64>,
    /// For each function: how many calls work first, how many then fail, and with what.
    faults: HashMap<String, (u64, u64, Code)>,
    contexts: BTreeMap<usize, contexts::Context>,
    memory: memory::Memory,
    streams: streams::Streams,
}

fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| {
        let fault = |item: &str| {
            let (name, code) = item.split_once('=').expect("CUDA_DOUBLE_FAIL has items such as cuInit=803");
            let code = code.parse().ok().and_then(named).expect("a code that the double knows").0;
            (name.to_owned(), (0, u64::MAX, code))
        };
        let faults = env::var("CUDA_DOUBLE_FAIL").map(|list| list.split(',').map(fault).collect());
        World { faults: faults.unwrap_or_default(), ..World::default() }.into()
    });
    WORLD.lock().expect("a panic aborts")
}

impl World {
    fn admit(&mut self, name: &'static str) -> Outcome {
        self.count(name);
        match self.faults.get_mut(name) {
            Some((skip @ 1.., ..)) => *skip -= 1,
            Some((_, times @ 1.., code)) => {
                *times -= 1;
                return Err(*code);
            }
            _ => {}
        }
        let needs_nothing = matches!(name, "cuInit" | "cuGetErrorName" | "cuDriverGetVersion");
        require(needs_nothing || self.initialiser == Some(process::id()), Code::NotInitialized)
    }

    fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    /// One that has not been given out before, for an id or a handle.
    fn number(&mut self) -> u64 {
        self.last_number += 16;
        0x1000 + self.last_number
    }
}

calls! {
    fn cuGetErrorName(_world, code: u32, name: *mut *const c_char) {
        *name = named(code).ok_or(Code::InvalidValue)?.1.as_ptr();
    }

    fn cuDriverGetVersion(_world, version: *mut i32) {
        *version = 12090;
    }
}

/// How often the function `name` has been called, how many `copies to host`, `copies to device`, `copies between devices` or
/// `pageable copies` have been started, or how many there are now of `copies in flight`, `contexts`, `streams`, `events`,
/// `pinned ranges`, `buffers` or `open handles`.
#[unsafe(no_mangle)]
unsafe extern "C" fn double_count(name: *const c_char) -> u64 {
    let (world, name) = (world(), CStr::from_ptr(name).to_string_lossy());
    let contexts = (name == "contexts").then_some(world.contexts.len());
    let now = contexts.or(world.memory.count(&name)).or(world.streams.count(&name));
    now.map_or(world.counts.get(&*name).copied().unwrap_or(0), |count| count as u64)
}

/// After `skip` more calls of the function `name`, has so many `times` fail with `code`.
#[unsafe(no_mangle)]
unsafe extern "C" fn double_fail(name: *const c_char, skip: u64, times: u64, code: u32) {
    let code = named(code).expect("a code that the double knows").0;
    world().faults.insert(CStr::from_ptr(name).to_string_lossy().into_owned(), (skip, times, code));
}

/// While `is_held`, a copy ends only if its stream is waited for.
#[unsafe(no_mangle)]
extern "C" fn double_hold(is_held: bool) {
    world().streams.is_held = is_held;
}
