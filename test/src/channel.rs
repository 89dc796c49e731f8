//! Values between a test and its child process, in order and whole.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uct::Transport;

use crate::wait::DEADLINE;

/// A value that can cross to another process.
pub trait Wire: Sized {
    /// Appends the value to `out`.
    fn put(&self, out: &mut Vec<u8>);

    /// Takes a value off the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Self;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Wire for $number {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_ne_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Self {
                let (value, rest) = bytes.split_first_chunk().expect("the type that was sent");
                *bytes = rest;
                Self::from_ne_bytes(*value)
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64, usize, i32, i64, f64);

macro_rules! tuples {
    ($(($($index:tt $name:ident),+))*) => {$(
        impl<$($name: Wire),+> Wire for ($($name,)+) {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$index.put(out);)+
            }

            fn take(bytes: &mut &[u8]) -> Self {
                ($($name::take(bytes),)+)
            }
        }
    )*};
}
tuples!((0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E));

impl Wire for () {
    fn put(&self, _: &mut Vec<u8>) {}

    fn take(_: &mut &[u8]) -> Self {}
}

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }

    fn take(bytes: &mut &[u8]) -> Self {
        u8::take(bytes) != 0
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Self {
        (0..usize::take(bytes)).map(|_| T::take(bytes)).collect()
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        self.as_bytes().to_vec().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        Self::from_utf8(Vec::take(bytes)).expect("the type that was sent")
    }
}

impl Wire for Transport {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let number = u8::take(bytes);
        *Self::REAL.iter().find(|&&real| real as u8 == number).expect("a transport that crosses processes")
    }
}

/// One end of the channel between a test and its child. Each call panics if the other process has gone.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl Channel {
    pub(crate) fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(DEADLINE)).expect("a socket");
        stream.set_write_timeout(Some(DEADLINE)).expect("a socket");
        Self(stream)
    }

    /// Sends `value`. Send `&()` to say no more than "go on".
    #[track_caller]
    pub fn send<T: Wire>(&mut self, value: &T) {
        let mut body = Vec::new();
        value.put(&mut body);
        let frame = [&body.len().to_ne_bytes()[..], &body].concat();
        self.0.write_all(&frame).expect("the other process of this test is alive");
    }

    /// Sleeps until the next value comes, for up to [`DEADLINE`].
    #[track_caller]
    pub fn recv<T: Wire>(&mut self) -> T {
        let len = usize::take(&mut &self.read(size_of::<usize>())[..]);
        let body = self.read(len);
        let mut rest = &body[..];
        let value = T::take(&mut rest);
        assert!(rest.is_empty(), "received another type than was sent");
        value
    }

    /// The next value, if it has come: for loops that must poll something else meanwhile.
    #[track_caller]
    pub fn try_recv<T: Wire>(&mut self) -> Option<T> {
        let ready = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default()));
        if ready == Ok(1) { Some(self.recv()) } else { None }
    }

    #[track_caller]
    fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        match self.0.read_exact(&mut bytes) {
            Ok(()) => bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                panic!("timed out waiting for the other process of this test")
            }
            Err(error) => panic!("the other process of this test has gone (see its output): {error}"),
        }
    }
}
