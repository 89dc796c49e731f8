//! The part of the CUDA driver's binary interface that we use, under its C names.
//!
//! A test has the C compiler check every signature, symbol version and constant here against NVIDIA's `cuda.h`.
#![allow(non_camel_case_types, non_snake_case, unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::{fmt, ptr};

use libloading::os::unix::Library;
use ucs::{Error, Status};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUcontext = *mut c_void;
pub type CUstream = *mut c_void;
pub type CUevent = *mut c_void;
type CUdevice_attribute = c_uint;
type CUpointer_attribute = c_uint;
type CUmemRangeHandleType = c_uint;
type CUstreamCaptureMode = c_uint;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CUipcMemHandle(pub [u8; CU_IPC_HANDLE_SIZE as usize]);

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: c_uint = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    CUDA_SUCCESS = 0, CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_DEINITIALIZED = 4, CUDA_ERROR_STUB_LIBRARY = 34, CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_NOT_FOUND = 500, CUDA_ERROR_NOT_READY = 600,

    CU_POINTER_ATTRIBUTE_CONTEXT = 1, CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 7, CU_POINTER_ATTRIBUTE_IS_MANAGED = 8, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11, CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17, CU_MEMORYTYPE_DEVICE = 2,

    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    CU_CTX_SYNC_MEMOPS = 0x80, CU_STREAM_NON_BLOCKING = 1, CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_EVENT_DISABLE_TIMING = 2, CU_MEM_ATTACH_GLOBAL = 1, CU_MEMHOSTREGISTER_PORTABLE = 1,
    CU_IPC_HANDLE_SIZE = 64, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The driver's functions. One that it is too old to have fails with `CUDA_ERROR_NOT_FOUND`.
        pub struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> CUresult>,)*
        }

        impl Driver {
            /// The library stays loaded from now on.
            pub fn new(library: Library) -> Self {
                // SAFETY: each type is that of the function's declaration in `cuda.h`.
                let driver = unsafe {
                    Self { $($name: library.get(stringify!($name).as_bytes()).ok().map(|it| *it),)* }
                };
                std::mem::forget(library);
                driver
            }

            $(
                /// # Safety
                /// As NVIDIA documents for the function.
                pub unsafe fn $name(&'static self, $($argument: $type),*) -> Result<(), Failure> {
                    // SAFETY: the caller keeps the function's rules.
                    match self.$name.map_or(CUDA_ERROR_NOT_FOUND, |call| unsafe { call($($argument),*) }) {
                        CUDA_SUCCESS => Ok(()),
                        code => Err(Failure { driver: self, call: stringify!($name), code }),
                    }
                }
            )*
        }

        #[cfg(test)]
        const FUNCTIONS: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($type)),*])),*];
    };
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuGetErrorName(code: CUresult, name: *mut *const c_char);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceTotalMem_v2(len: *mut usize, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxGetFlags(flags: *mut c_uint);
    fn cuCtxSetFlags(flags: c_uint);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    fn cuPointerGetAttributes(count: c_uint, which: *mut CUpointer_attribute, to: *mut *mut c_void, at: CUdeviceptr);
    fn cuPointerSetAttribute(value: *const c_void, attribute: CUpointer_attribute, at: CUdeviceptr);
    fn cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, at: CUdeviceptr);
    fn cuMemAlloc_v2(at: *mut CUdeviceptr, len: usize);
    fn cuMemAllocManaged(at: *mut CUdeviceptr, len: usize, flags: c_uint);
    fn cuMemFree_v2(at: CUdeviceptr);
    fn cuMemHostAlloc(at: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFreeHost(at: *mut c_void);
    fn cuMemHostRegister_v2(at: *mut c_void, len: usize, flags: c_uint);
    fn cuMemHostUnregister(at: *mut c_void);
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemsetD8Async(at: CUdeviceptr, byte: c_uchar, len: usize, stream: CUstream);
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, base: CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(base: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(base: CUdeviceptr);
    fn cuMemGetHandleForAddressRange(
        handle: *mut c_void, at: CUdeviceptr, len: usize, kind: CUmemRangeHandleType, flags: c_ulonglong
    );
}

impl Driver {
    /// Some attributes of the memory at `address`. Those of memory that the driver does not know are 0.
    pub fn attributes<const N: usize>(
        &'static self,
        address: usize,
        mut which: [c_uint; N],
    ) -> Result<[u64; N], Failure> {
        const { assert!(cfg!(target_endian = "little"), "a narrower value fills a word's low bytes") };
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: there is a place for each attribute, and none that we ask for is longer than a word.
        unsafe {
            self.cuPointerGetAttributes(N as c_uint, which.as_mut_ptr(), places.as_mut_ptr(), address as u64)
        }?;
        Ok(values)
    }
}

/// What a function writes through the pointer that `call` gives it.
pub fn result<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Failure>) -> Result<T, Failure> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// A call that the driver has refused.
#[derive(Clone, Copy)]
pub struct Failure {
    driver: &'static Driver,
    call: &'static str,
    pub code: CUresult,
}

impl Failure {
    pub fn status(self) -> Status {
        match self.code {
            CUDA_ERROR_OUT_OF_MEMORY => Status::NoMemory,
            CUDA_ERROR_INVALID_VALUE => Status::InvalidAddress,
            _ => Status::Io,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the call gives a string that lives as long as the driver, or fails.
        let name = result(|name| unsafe { self.driver.cuGetErrorName(self.code, name) })
            .map_or(c"an unknown error", |name| unsafe { CStr::from_ptr(name) });
        write!(f, "{} failed with {} ({})", self.call, name.to_string_lossy(), self.code)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.status(), failure.to_string()).with_vendor_code(failure.code)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;
    use std::process::{Command, Stdio};

    use super::*;

    fn in_c(rust: &str) -> String {
        match rust.split_once(' ') {
            Some(("*mut", target)) => format!("{} *", in_c(target)),
            Some((_, target)) => format!("{} const *", in_c(target)),
            None => match rust.strip_prefix("c_").unwrap_or(rust) {
                "uchar" => "unsigned char",
                "uint" => "unsigned",
                "ulonglong" => "unsigned long long",
                "usize" => "size_t",
                same => same,
            }
            .to_owned(),
        }
    }

    #[test]
    fn every_signature_and_constant_agrees_with_nvidias_header() {
        let mut claims: Vec<_> = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
        for (name, types) in FUNCTIONS {
            let types = Vec::from_iter(types.iter().map(|it| in_c(it))).join(", ");
            claims.push(format!("__builtin_types_compatible_p(__typeof__({name}), CUresult({types}))"));
            claims.push(format!("!__builtin_strcmp(SYMBOL({}), \"{name}\")", name.trim_end_matches("_v2")));
        }
        macro_rules! sizes {
            ($($type:ty),*) => { [$(format!("sizeof({}) == {}", stringify!($type), size_of::<$type>())),*] };
        }
        claims.extend(sizes!(CUresult, CUdevice, CUdeviceptr, CUcontext, CUstream, CUevent, CUipcMemHandle));
        claims.extend(sizes!(
            CUdevice_attribute,
            CUpointer_attribute,
            CUmemRangeHandleType,
            CUstreamCaptureMode
        ));
        let mut source = "#include <cuda.h>\n#define TEXT(x) #x\n#define SYMBOL(x) TEXT(x)\n".to_owned();
        claims.iter().for_each(|claim| source += &format!("_Static_assert({claim}, {claim:?});\n"));

        let folder = std::env::var_os("RUCX_CUDA_INCLUDE");
        let mut compiler = Command::new("cc");
        compiler
            .arg("-I")
            .arg(folder.expect("set RUCX_CUDA_INCLUDE to where cuda.h is, as contrib/test does"));
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
