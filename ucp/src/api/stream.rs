//! An endpoint's stream, behind the reading and writing traits.
//!
//! Those traits lend a buffer only for the length of a call, so the asynchronous ones go through buffers of the
//! stream's own. The operations on them belong to the stream, and outlive any future that reads or writes.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::{Endpoint, Mode, Received, Request, Result, Single};

/// The least and the most that is read ahead, and the most that is written behind.
const LEAST_READ: usize = 4 << 10;
const CHUNK: usize = 256 << 10;

/// The stream of an [`Endpoint`]. It is `Read` and `Write`, and `AsyncRead` and `AsyncWrite` both of `futures`
/// and, with the `tokio` feature, of tokio.
///
/// Shutting a stream down, or closing it as `futures` does, [ends its writing](Endpoint::stream_shutdown) and flushes
/// that, while reading goes on. Dropping it drops the endpoint, after what has been written. The peer reads either as
/// the end of the file. A stream that was cut off in any other way reads as an error.
///
/// # Cancel safety
/// Dropping a future that reads or writes loses no bytes.
#[derive(Debug)]
pub struct Stream<M: Mode = Single> {
    endpoint: Endpoint<M>,
    reading: Option<Request<Received<Vec<u8>>, M>>,
    input: Vec<u8>,
    unread: Range<usize>,
    writing: Option<Request<Vec<u8>, M>>,
    output: Vec<u8>,
    shutdown: Shutdown<M>,
}

/// How far the writing side has got in ending.
#[derive(Debug)]
enum Shutdown<M: Mode> {
    No,
    Ending(Request<(), M>),
    Flushing(Request<(), M>),
    Over(Result<()>),
}

impl<M: Mode> Stream<M> {
    pub(super) fn new(endpoint: Endpoint<M>) -> Self {
        let (input, output) = (Vec::new(), Vec::new());
        Self { endpoint, reading: None, input, unread: 0..0, writing: None, output, shutdown: Shutdown::No }
    }

    /// Its endpoint, for other kinds of operation.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Up to `most` bytes, which then count as read.
    fn poll_bytes(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<&[u8]>> {
        if self.unread.is_empty() && most > 0 {
            let request = self.reading.get_or_insert_with(|| {
                self.input.resize(self.input.len().max(most.clamp(LEAST_READ, CHUNK)), 0);
                self.endpoint.stream_receive(std::mem::take(&mut self.input))
            });
            let received = ready!(Pin::new(request).poll(cx));
            self.reading = None;
            self.keep(received?);
        }
        Poll::Ready(Ok(self.take(most)))
    }

    fn keep(&mut self, received: Received<Vec<u8>>) {
        (self.input, self.unread) = (received.buffer, 0..received.len);
    }

    fn take(&mut self, most: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        self.input.get(start..self.unread.start).unwrap_or_default()
    }

    fn poll_append(&mut self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        ready!(self.poll_written(cx))?;
        self.check_open()?;
        let mut chunk = std::mem::take(&mut self.output);
        chunk.clear();
        for part in parts {
            chunk.extend_from_slice(&part[..part.len().min(CHUNK - chunk.len())]);
        }
        let len = chunk.len();
        match self.endpoint.stream_send(chunk) {
            request if request.is_finished() => self.output = request.wait()?,
            request => self.writing = Some(request),
        }
        Poll::Ready(Ok(len))
    }

    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(request) = &mut self.writing {
            let written = ready!(Pin::new(request).poll(cx));
            self.writing = None;
            self.output = written?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_written(cx))?;
        loop {
            self.shutdown = match &mut self.shutdown {
                Shutdown::No => Shutdown::Ending(self.endpoint.stream_shutdown()),
                Shutdown::Ending(request) => match ready!(Pin::new(request).poll(cx)) {
                    Ok(()) => Shutdown::Flushing(self.endpoint.flush()),
                    failed => Shutdown::Over(failed),
                },
                Shutdown::Flushing(request) => Shutdown::Over(ready!(Pin::new(request).poll(cx))),
                // A peer that has closed the endpoint waits for no end.
                Shutdown::Over(Err(_)) if self.endpoint.info().is_some_and(|info| info.peer_closed) => {
                    Shutdown::Over(Ok(()))
                }
                Shutdown::Over(result) => return Poll::Ready(Ok(result.clone()?)),
            };
        }
    }

    fn check_open(&self) -> io::Result<()> {
        if !matches!(self.shutdown, Shutdown::No) {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the stream has been shut down"));
        }
        Ok(())
    }
}

impl<M: Mode> Unpin for Stream<M> {}

impl<M: Mode> Drop for Stream<M> {
    fn drop(&mut self) {
        if let Some(request) = self.writing.take() {
            _ = request.detach();
        }
    }
}

impl<M: Mode> io::Read for Stream<M> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(request) = self.reading.take() {
            self.keep(request.wait()?);
        } else if self.unread.is_empty() && !buffer.is_empty() {
            return Ok(self.endpoint.stream_receive_blocking(buffer)?);
        }
        self.take(buffer.len()).read(buffer)
    }
}

impl<M: Mode> io::Write for Stream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check_open()?;
        self.endpoint.stream_send_blocking(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(request) = self.writing.take() {
            self.output = request.wait()?;
        }
        Ok(())
    }
}

impl<M: Mode> futures_io::AsyncRead for Stream<M> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut bytes = ready!(self.get_mut().poll_bytes(cx, buffer.len()))?;
        Poll::Ready(io::Read::read(&mut bytes, buffer))
    }
}

impl<M: Mode> futures_io::AsyncWrite for Stream<M> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll_append(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_append(cx, parts)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_written(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_closed(cx)
    }
}

#[cfg(feature = "tokio")]
impl<M: Mode> tokio::io::AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll_bytes(cx, buffer.remaining()).map_ok(|bytes| buffer.put_slice(bytes))
    }
}

#[cfg(feature = "tokio")]
impl<M: Mode> tokio::io::AsyncWrite for Stream<M> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll_append(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_append(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_written(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_closed(cx)
    }
}
