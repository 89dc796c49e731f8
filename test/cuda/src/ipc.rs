//! Handles by which other processes and devices reach a buffer: each names its file.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::process;

use crate::memory::{Buffer, Kind, Pages};
use crate::{Code, require};

/// `CUipcMemHandle`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Handle {
    pid: u32,
    fd: i32,
    id: u64,
    address: usize,
    len: usize,
    _rest: [u8; 32],
}

fn open(pid: u32, fd: i32) -> Result<(File, String), Code> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{pid}/fd/{fd}"))
        .map_err(|_| Code::MapFailed)?;
    let name = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).map_err(|_| Code::MapFailed)?;
    Ok((file, name.to_string_lossy().into_owned()))
}

calls! {
    fn cuIpcGetMemHandle(world, handle: *mut Handle, address: usize) {
        world.current()?;
        let buffer = world.memory.buffers.get(&address).filter(|it| it.kind == Kind::Plain).ok_or(Code::InvalidValue)?;
        let fd = buffer.pages.as_ref().ok_or(Code::InvalidValue)?.file.as_raw_fd();
        handle.write_unaligned(Handle { pid: process::id(), fd, id: buffer.id, address, len: buffer.len, _rest: [0; 32] });
    }

    fn cuIpcOpenMemHandle_v2(world, address: *mut usize, handle: Handle, flags: u32) {
        let (context, device) = (world.current()?, world.current_device()?);
        require(flags == 1, Code::InvalidValue)?;
        require(handle.pid != process::id(), Code::InvalidContext)?;
        for (start, buffer) in world.memory.buffers.iter_mut().filter(|(_, it)| it.context == context) {
            let Kind::Opened { handle: open, references } = &mut buffer.kind else { continue };
            if *open == handle {
                (*address, *references) = (*start, *references + 1);
                return Ok(());
            }
            let overlaps = open.address < handle.address + handle.len && handle.address < open.address + open.len;
            require(open.pid != handle.pid || !overlaps, Code::AlreadyMapped)?;
        }
        let (file, name) = open(handle.pid, handle.fd)?;
        require(name.contains(&format!("cuda-double-{} ", handle.id)), Code::InvalidHandle)?;
        let (id, kind, pages) = (world.number(), Kind::Opened { handle, references: 1 }, Pages::of(file.into(), handle.len)?);
        *address = world.memory.add(Buffer { id, len: handle.len, kind, device, context, pages: Some(pages) })?;
    }

    fn cuIpcCloseMemHandle(world, address: usize) {
        let context = world.current()?;
        match world.memory.buffers.get_mut(&address).filter(|it| it.context == context).map(|it| &mut it.kind) {
            Some(Kind::Opened { references: 1, .. }) => world.free(address, |_| true)?,
            Some(Kind::Opened { references, .. }) => *references -= 1,
            _ => return Err(Code::InvalidValue),
        }
    }

    // The dma-buf is the buffer's file, at the position of `address`.
    fn cuMemGetHandleForAddressRange(world, fd: *mut i32, address: usize, len: usize, kind: u32, _flags: u64) {
        world.current()?;
        let page = rustix::param::page_size();
        let (start, buffer) = world.memory.buffer(address).ok_or(Code::InvalidValue)?;
        require(kind == 1 && (address | len).is_multiple_of(page), Code::InvalidValue)?;
        require(matches!(buffer.kind, Kind::Plain | Kind::Mapped { .. }), Code::InvalidValue)?;
        require(address + len <= start + buffer.len.next_multiple_of(page), Code::NotSupported)?;
        let (mut file, _) = open(process::id(), buffer.pages.as_ref().ok_or(Code::InvalidValue)?.file.as_raw_fd())?;
        file.seek(SeekFrom::Start((address - start) as u64)).map_err(|_| Code::InvalidValue)?;
        *fd = file.into_raw_fd();
    }
}
