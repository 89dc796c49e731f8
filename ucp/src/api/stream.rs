//! An endpoint's stream, behind the reading and writing traits.
//!
//! Those traits lend a buffer only for the length of a call, so the asynchronous ones go through buffers of the
//! stream's own. The operations on them belong to the stream, and outlive any future that reads or writes.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::raw::CloseMode;
use crate::{Endpoint, Mode, Received, Request, Single};

/// The least and the most that is read ahead, and the most that is written behind.
const LEAST_READ: usize = 4 << 10;
const CHUNK: usize = 256 << 10;

/// The stream of an [`Endpoint`]. It is `Read` and `Write`, and `AsyncRead` and `AsyncWrite` both of `futures`
/// and, with the `tokio` feature, of tokio.
///
/// The end of the file is the peer's orderly close, and its death is an error. Closing, shutting down or dropping a
/// stream [closes](Endpoint::close) the endpoint in both directions, after what has been written.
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
    closing: Option<Request<(), M>>,
    is_closed: bool,
}

impl<M: Mode> Stream<M> {
    pub(super) fn new(endpoint: Endpoint<M>) -> Self {
        let (input, output) = (Vec::new(), Vec::new());
        Self {
            endpoint,
            reading: None,
            input,
            unread: 0..0,
            writing: None,
            output,
            closing: None,
            is_closed: false,
        }
    }

    /// Its endpoint, for other kinds of operation.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Up to `most` bytes, which then count as read.
    fn poll_bytes(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<&[u8]>> {
        if self.unread.is_empty() && most > 0 && !self.is_closed {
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
        if !std::mem::replace(&mut self.is_closed, true) {
            self.closing = Some(self.endpoint.end(CloseMode::Flush));
        }
        if let Some(request) = &mut self.closing {
            let closed = ready!(Pin::new(request).poll(cx));
            self.closing = None;
            closed?;
        }
        Poll::Ready(Ok(()))
    }

    fn check_open(&self) -> io::Result<()> {
        if self.is_closed {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the stream has been closed"));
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
        if let Some(request) = self.reading.take().filter(|_| !self.is_closed) {
            self.keep(request.wait()?);
        } else if self.unread.is_empty() && !buffer.is_empty() && !self.is_closed {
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
