//! Devices, their contexts, and each thread's stack of those.
//!
//! A primary context has the same handle each time that it is made.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::{env, process, ptr};

use crate::{Code, Outcome, World, forbid, require};

const DEVICES: i32 = 2;
pub const CAPACITY: usize = 1 << 30;

pub struct Context {
    pub device: i32,
    flags: u32,
    references: u32,
}

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

fn check(device: i32) -> Outcome {
    require((0..DEVICES).contains(&device), Code::InvalidDevice)
}

fn primary(device: i32) -> Outcome<usize> {
    check(device).map(|()| 0x100 * (device as usize + 1))
}

unsafe fn write_text(text: &str, room: *mut c_char, len: i32) {
    let len = text.len().min(len as usize - 1);
    ptr::copy(text.as_ptr(), room.cast(), len);
    *room.add(len) = 0;
}

impl World {
    /// The handle of the calling thread's context.
    pub fn current(&self) -> Outcome<usize> {
        let handle = STACK.with_borrow(|stack| stack.last().copied()).ok_or(Code::InvalidContext)?;
        require(self.contexts.contains_key(&handle), Code::ContextIsDestroyed).map(|()| handle)
    }

    pub fn current_device(&self) -> Outcome<i32> {
        Ok(self.contexts[&self.current()?].device)
    }

    fn context(&mut self, handle: usize, device: i32) -> &mut Context {
        self.contexts.entry(handle).or_insert(Context { device, flags: 0, references: 0 })
    }

    fn destroy(&mut self, handle: usize) -> Outcome {
        self.contexts.remove(&handle).ok_or(Code::InvalidContext)?;
        self.streams.forget(handle);
        self.memory.forget(handle);
        Ok(())
    }
}

calls! {
    fn cuInit(world, flags: u32) {
        require(flags == 0, Code::InvalidValue)?;
        require(env::var_os("CUDA_VISIBLE_DEVICES").is_none_or(|list| !list.is_empty()), Code::NoDevice)?;
        require(*world.initialiser.get_or_insert(process::id()) == process::id(), Code::NotInitialized)?;
    }

    fn cuDeviceGetCount(_world, count: *mut i32) {
        *count = DEVICES;
    }

    fn cuDeviceGet(_world, device: *mut i32, ordinal: i32) {
        *device = check(ordinal).map(|()| ordinal)?;
    }

    fn cuDeviceGetName(_world, room: *mut c_char, len: i32, device: i32) {
        write_text(check(device).map(|()| "Test double")?, room, len);
    }

    fn cuDeviceGetPCIBusId(_world, room: *mut c_char, len: i32, device: i32) {
        write_text(&check(device).map(|()| format!("0000:{:02X}:00.0", 0xf0 + device))?, room, len);
    }

    fn cuDeviceTotalMem_v2(_world, len: *mut usize, device: i32) {
        *len = check(device).map(|()| CAPACITY)?;
    }

    fn cuDeviceGetAttribute(_world, value: *mut i32, attribute: u32, device: i32) {
        // Unified addressing, managed memory, virtual memory, pools, GPUDirect RDMA and dma-buf.
        *value = check(device).map(|()| matches!(attribute, 41 | 83 | 102 | 115 | 116 | 124).into())?;
    }

    fn cuDevicePrimaryCtxRetain(world, context: *mut usize, device: i32) {
        *context = primary(device)?;
        world.context(*context, device).references += 1;
    }

    fn cuDevicePrimaryCtxRelease_v2(world, device: i32) {
        let context = world.contexts.get_mut(&primary(device)?).ok_or(Code::InvalidContext)?;
        context.references -= 1;
        if context.references == 0 {
            world.destroy(primary(device)?)?;
        }
    }

    fn cuDevicePrimaryCtxReset_v2(world, device: i32) {
        _ = world.destroy(primary(device)?);
    }

    fn cuDevicePrimaryCtxGetState(world, device: i32, flags: *mut u32, is_active: *mut i32) {
        let context = world.contexts.get(&primary(device)?);
        (*flags, *is_active) = (context.map_or(0, |it| it.flags), context.is_some().into());
    }

    fn cuCtxCreate_v2(world, context: *mut usize, flags: u32, device: i32) {
        *context = check(device).map(|()| world.number() as usize)?;
        world.context(*context, device).flags = flags;
        STACK.with_borrow_mut(|stack| stack.push(*context));
    }

    fn cuCtxDestroy_v2(world, context: usize) {
        world.destroy(context)?;
        STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    }

    fn cuCtxPushCurrent_v2(world, context: usize) {
        forbid(!world.contexts.contains_key(&context), "a context that has been destroyed is made current");
        STACK.with_borrow_mut(|stack| stack.push(context));
    }

    fn cuCtxPopCurrent_v2(_world, context: *mut usize) {
        let top = STACK.with_borrow_mut(Vec::pop).ok_or(Code::InvalidContext)?;
        context.as_mut().into_iter().for_each(|context| *context = top);
    }

    fn cuCtxSetCurrent(_world, context: usize) {
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
    }

    fn cuCtxGetCurrent(_world, context: *mut usize) {
        *context = STACK.with_borrow(|stack| stack.last().copied()).unwrap_or(0);
    }

    fn cuCtxGetDevice(world, device: *mut i32) {
        *device = world.current_device()?;
    }

    fn cuCtxGetFlags(world, flags: *mut u32) {
        *flags = world.contexts[&world.current()?].flags;
    }

    fn cuCtxSetFlags(world, flags: u32) {
        let handle = world.current()?;
        world.contexts.entry(handle).and_modify(|context| context.flags = flags);
    }

    fn cuThreadExchangeStreamCaptureMode(_world, mode: *mut u32) {
        require(*mode <= 2, Code::InvalidValue)?;
        *mode = CAPTURE_MODE.replace(*mode);
    }
}
