//! A worker: where endpoints begin, tagged messages arrive, and progress is made.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake};
use std::time::Duration;

use ucs::Result;

use super::buffer::post::Post;
use super::shared::callbacks::Route;
use super::shared::state::State;
use super::shared::{self, Driving, Shared, Topic};
use super::{active, scope};
use crate::raw::Engine;
use crate::{
    ActiveMessage, AmId, CompletionQueue, ConnectOptions, Context, Driver, Endpoint, EndpointId, Fits, Inbox,
    Listener, Load, Message, MessageInfo, Mode, Operation, Owned, ReceiveBuffer, Received, Request, Resource,
    Scope, Single, TagPattern, Waker,
};

/// What a peer needs to [connect](Worker::connect) to a worker, as bytes. Whoever has it can, so it is a secret.
#[derive(Clone, PartialEq, Eq, Hash)]
#[doc(alias = "ucp_address_t")]
pub struct Address(Vec<u8>);

impl AsRef<[u8]> for Address {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Address> for Vec<u8> {
    fn from(address: Address) -> Self {
        address.0
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({} bytes)", self.0.len())
    }
}

/// An open interface on each transport, with the endpoints and operations that use them.
///
/// Posted work finishes by itself. Its requests end, and handlers run, while something makes progress: a blocking call,
/// an awaited [`Request`], a [`Driver`], or [`progress`](Self::progress). Clones share one worker, which is [shut down](Self::shut_down) with the last.
#[doc(alias = "ucp_worker_h")]
pub struct Worker<M: Mode = Single>(Shared<M>);

impl Worker {
    /// A worker for this thread alone.
    ///
    /// # Errors
    /// If no interface can be opened.
    #[doc(alias = "ucp_worker_create")]
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_mode(context, Single)
    }
}

/// Its life, and its peers.
impl<M: Mode> Worker<M> {
    /// A worker for the threads that the [`Mode`] allows, as in `Worker::with_mode(&context, Multi)`.
    ///
    /// # Errors
    /// If no interface can be opened.
    pub fn with_mode(context: &Context, _mode: M) -> Result<Self> {
        Ok(Self(Shared::new(Engine::new(context)?)?))
    }

    pub(super) fn shared(&self) -> &Shared<M> {
        &self.0
    }

    /// Its address on every transport.
    ///
    /// # Errors
    /// `ExceedsLimit` with so many devices that it would be over 4,096 bytes.
    #[doc(alias = "ucp_worker_get_address")]
    pub fn address(&self) -> Result<Address> {
        self.0.peek(|state| state.engine.address(false)).map(Address)
    }

    /// As [`address`](Self::address), without the transports that stay within the host.
    pub fn network_address(&self) -> Result<Address> {
        self.0.peek(|state| state.engine.address(true)).map(Address)
    }

    /// An endpoint to the worker with this [`Address`], on the best transport. It connects when it is first used, and
    /// does not wait for the peer.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged address; `Unreachable`, with the reason for each transport.
    #[doc(alias = "ucp_ep_create")]
    pub fn connect(&self, address: impl AsRef<[u8]>) -> Result<Endpoint<M>> {
        self.connect_with(address, ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(&self, address: impl AsRef<[u8]>, options: ConnectOptions) -> Result<Endpoint<M>> {
        let address = address.as_ref();
        let id = self.0.enter(|state| {
            state.closed().map_or_else(|| state.engine.connect_with(address, options.endpoint), Err)
        })?;
        Ok(Endpoint::owned(&self.0, id))
    }

    /// An endpoint to whichever worker accepts at the [`Listener`] on `server`. It takes operations at once,
    /// and they fail if nobody accepts.
    ///
    /// # Errors
    /// If no socket can be made.
    pub fn connect_socket(&self, server: SocketAddr) -> Result<Endpoint<M>> {
        self.connect_socket_with(server, ConnectOptions::new())
    }

    /// As [`connect_socket`](Self::connect_socket), with `options`.
    pub fn connect_socket_with(&self, server: SocketAddr, options: ConnectOptions) -> Result<Endpoint<M>> {
        let ConnectOptions { endpoint, client_id, local_address } = options;
        let id = self
            .0
            .enter(|state| state.engine.connect_socket_with(server, local_address, client_id, endpoint))?;
        Ok(Endpoint::owned(&self.0, id))
    }

    /// Listens for clients at `address`.
    ///
    /// # Errors
    /// `Busy` if the address is in use; `InvalidAddress` if it is not this host's.
    #[doc(alias = "ucp_listener_create")]
    pub fn listen(&self, address: SocketAddr) -> Result<Listener<M>> {
        Listener::new(&self.0, address)
    }

    /// The way back to the `sender` of a message that this worker has received.
    ///
    /// The handle does not own the endpoint: dropping it does nothing, and closing it only flushes. Unless this side
    /// has connected too, the endpoint goes when the peer closes it or dies, and its operations then fail.
    #[inline]
    pub fn reply_endpoint(&self, sender: EndpointId) -> Endpoint<M> {
        Endpoint::borrowed(&self.0, sender)
    }

    /// Closes every transport, fails every operation with `Canceled`, and drops the handlers.
    /// Sends that were over still arrive; [`flush`](Self::flush) first for those that were detached.
    #[doc(alias = "ucp_worker_destroy")]
    pub fn shut_down(&self) {
        self.0.shut_down();
    }
}

/// Receiving, and what spans its endpoints.
impl<M: Mode> Worker<M> {
    /// Receives the first message, from any endpoint, whose tag fits `tags`. Each sender's messages match in the
    /// order sent. One that is too long fills `buffer`, and fails this receive alone with `Truncated`.
    ///
    /// # Cancel safety
    /// If the request is dropped, its message is left for the next receive that fits. See [`Request`].
    #[doc(alias = "ucp_tag_recv_nbx")]
    #[inline(always)]
    pub fn receive<B>(&self, tags: impl Into<TagPattern>, buffer: B) -> Request<Received<B>, M>
    where
        B: ReceiveBuffer + Owned,
    {
        self.post(Operation::Receive).receive_tagged(buffer, tags.into())
    }

    /// As [`receive`](Self::receive), blocking, and so on any borrowed buffer.
    #[inline(always)]
    pub fn receive_blocking<B: ReceiveBuffer>(
        &self,
        tags: impl Into<TagPattern>,
        buffer: B,
    ) -> Result<Received<B>> {
        self.post(Operation::Receive).receive_blocking(buffer, tags.into())
    }

    /// The message that a receive would get now, if there is one. This makes no progress.
    #[doc(alias = "ucp_tag_probe_nb")]
    pub fn probe(&self, tags: impl Into<TagPattern>) -> Option<MessageInfo> {
        let TagPattern { tag, mask } = tags.into();
        self.0.peek(|state| state.engine.tag_probe(tag, mask, false)).map(MessageInfo::of)
    }

    /// As [`probe`](Self::probe), and keeps the message from every other receive.
    pub fn try_claim(&self, tags: impl Into<TagPattern>) -> Option<Message<M>> {
        let TagPattern { tag, mask } = tags.into();
        Some(Message::new(&self.0, self.0.peek(|state| state.engine.tag_probe(tag, mask, true))?))
    }

    /// Waits for a message to [claim](Self::try_claim), such as one of unknown length. This is cancel safe.
    ///
    /// # Errors
    /// `Canceled` once the worker has been shut down.
    pub async fn claim(&self, tags: impl Into<TagPattern>) -> Result<Message<M>> {
        let TagPattern { tag, mask } = tags.into();
        let claim = |state: &mut State<M>| {
            state.engine.tag_probe(tag, mask, true).map(Ok).or_else(|| state.closed().map(Err))
        };
        Ok(Message::new(&self.0, self.0.until(Topic::Traffic, claim).await?))
    }

    /// Has `handler` called with each active message for `id`, in place of any earlier one.
    ///
    /// Handlers run one at a time and in order, in whichever call makes progress; a panic unwinds out of that call.
    /// They may use the worker, but one that holds a clone keeps it open until [`shut_down`](Self::shut_down).
    ///
    /// # Errors
    /// `AlreadyExists` if `id` has an [inbox](Self::inbox).
    #[doc(alias = "ucp_worker_set_am_recv_handler")]
    pub fn on_active(
        &self,
        id: AmId,
        handler: impl FnMut(ActiveMessage<M>) + Fits<M> + 'static,
    ) -> Result<()> {
        active::set_route(&self.0, id, Route::handler(handler))
    }

    /// Collects the active messages for `id`, in place of any handler. Those for an id with neither are dropped.
    ///
    /// # Errors
    /// `AlreadyExists` if `id` has an inbox.
    pub fn inbox(&self, id: AmId) -> Result<Inbox<M>> {
        Inbox::new(&self.0, id)
    }

    /// Makes each endpoint's later operations, messages included, take effect after its earlier ones.
    #[doc(alias = "ucp_worker_fence")]
    #[inline]
    pub fn fence(&self) {
        self.0.enter(|state| state.engine.fence());
    }

    /// [Flushes](Endpoint::flush) every endpoint. That goes on if the request is dropped.
    #[doc(alias = "ucp_worker_flush_nbx")]
    pub fn flush(&self) -> Request<(), M> {
        self.post(Operation::Flush).bare(|engine, cookie| Ok(engine.flush_all(cookie)))
    }

    /// Runs `body`, which can [lend](Scope::lend) borrowed buffers to many operations at once, and then waits for
    /// those that were [detached](Request::detach). If `body` fails or panics, they are stopped instead, as at a
    /// [timeout](Self::set_timeout).
    ///
    /// ```
    /// # use ucp::Tag;
    /// # let context = ucp::Context::builder().config(ucp::Config::default().with("TLS", "self")?).build()?;
    /// # let worker = ucp::Worker::new(&context)?;
    /// # let endpoint = worker.connect(worker.address()?)?;
    /// let (ours, mut theirs) = ([1; 4096], [0; 4096]);
    /// worker.scope(|scope| {
    ///     for (from, to) in ours.chunks(1024).zip(theirs.chunks_mut(1024)) {
    ///         worker.receive(Tag(1), scope.lend(to)).detach()?;
    ///         endpoint.send(Tag(1), scope.lend(from)).detach()?;
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(ours, theirs);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `body`; else `TimedOut`; else the first among the detached operations.
    pub fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        scope::run(&self.0, body)
    }

    /// A new, empty completion queue.
    pub fn completion_queue(&self) -> CompletionQueue<M> {
        CompletionQueue::new(&self.0)
    }

    #[inline]
    fn post(&self, operation: Operation) -> Post<'_, M> {
        Post { shared: &self.0, operation, endpoint: EndpointId::NONE }
    }
}

/// Progress and sleep.
///
/// Whatever blocks spins for some microseconds, then yields the CPU, then sleeps. Without
/// [`Features::WAKEUP`](crate::Features::WAKEUP) nothing can wake it, so it takes naps of up to a millisecond.
impl<M: Mode> Worker<M> {
    /// Polls each transport once, runs the handlers that are due, and returns 0 if nothing happened.
    #[doc(alias = "ucp_worker_progress")]
    #[inline(always)]
    pub fn progress(&self) -> usize {
        self.0.progress()
    }

    /// Blocks until `done` is true. It is asked again after each event, and each use of the [waker](Self::waker).
    ///
    /// # Errors
    /// `TimedOut` after the [timeout](Self::set_timeout), or `Canceled` if the worker is shut down.
    #[inline]
    pub fn progress_until(&self, mut done: impl FnMut() -> bool) -> Result<()> {
        self.0.block_until(|| done().then_some(()))
    }

    /// Runs any future on this thread, and drives this worker meanwhile.
    #[inline]
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        self.run(None, future).expect("a wait with no timeout")
    }

    /// As [`block_on`](Self::block_on), for at most `timeout`. Pass `&mut request` to keep a request past that.
    ///
    /// # Errors
    /// `TimedOut`.
    pub fn block_on_timeout<F: IntoFuture>(&self, timeout: Duration, future: F) -> Result<F::Output> {
        self.run(Some(timeout), future).ok_or_else(|| shared::timed_out(Some(timeout)))
    }

    #[inline]
    fn run<F: IntoFuture>(&self, timeout: Option<Duration>, future: F) -> Option<F::Output> {
        let (_driving, mut future) = (Driving::new(&self.0), pin!(future.into_future()));
        self.0.block(timeout, |waker| match future.as_mut().poll(&mut task::Context::from_waker(waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        })
    }

    /// Limits how long each blocking call waits, apart from [`block_on`](Self::block_on). At first there is no limit.
    ///
    /// An operation that outlasts it is [cancelled](Request::cancel), and fails with `TimedOut`. Its buffer cannot
    /// be given back while the peer may still use it: if that lasts another second, the endpoint is broken.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.peek(|state| state.timeout = timeout);
    }

    /// What makes progress for this worker's futures and handlers on an executor, so that they need not spin.
    ///
    /// # Errors
    /// `Unsupported` without [`Features::WAKEUP`](crate::Features::WAKEUP), as for the next four.
    pub fn driver(&self) -> Result<Driver<M>> {
        Driver::new(&self.0)
    }

    /// The descriptor that becomes readable when the worker is [armed](Self::arm) and has something to do.
    #[doc(alias = "ucp_worker_get_efd")]
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.fd()
    }

    /// Prepares to sleep on [`fd`](Self::fd), as the last call before doing so. `false` means that there is work
    /// already: make progress, take what waits in completion queues, inboxes and listeners, and try again.
    #[doc(alias = "ucp_worker_arm")]
    pub fn arm(&self) -> Result<bool> {
        /// Lets another thread's use of the worker end the sleep.
        struct WakeWorker(Waker);

        impl Wake for WakeWorker {
            fn wake(self: Arc<Self>) {
                self.0.wake();
            }
        }

        let sleeper =
            M::THREADS.then(|| self.waker()).transpose()?.map(|waker| Arc::new(WakeWorker(waker)).into());
        self.0.arm(sleeper.as_ref(), true)
    }

    /// Sleeps until there may be progress to make, the [waker](Self::waker) is used, or `timeout` has passed. It
    /// returns at once if [`arm`](Self::arm) finds work.
    #[doc(alias = "ucp_worker_wait")]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            shared::readable([self.fd()?], timeout);
        }
        Ok(())
    }

    /// What any thread can end its sleep with.
    pub fn waker(&self) -> Result<Waker> {
        self.0.peek(|state| state.engine.waker())
    }
}

/// Queries.
impl<M: Mode> Worker<M> {
    /// Its context.
    pub fn context(&self) -> Context {
        self.0.peek(|state| state.engine.context().clone())
    }

    /// A random number that tells it from all other workers.
    pub fn id(&self) -> u64 {
        self.0.peek(|state| state.engine.id())
    }

    /// The longest [header](crate::Envelope::header) of an active message.
    pub fn max_active_header(&self) -> usize {
        self.0.peek(|state| state.engine.max_am_header())
    }

    /// How many operations, endpoints and waiting messages it holds.
    pub fn load(&self) -> Load {
        self.0.peek(|state| state.engine.load())
    }

    /// Each open interface's transport and device, and its named totals.
    pub fn transport_counters(&self) -> Vec<(Resource, Vec<(&'static str, u64)>)> {
        self.0.peek(|state| state.engine.transport_counters())
    }

    /// What it is waiting for, as text from which to tell why a job hangs.
    #[doc(alias = "ucp_worker_print_info")]
    pub fn dump(&self) -> String {
        self.0.peek(|state| state.engine.dump())
    }
}

impl<M: Mode> Clone for Worker<M> {
    fn clone(&self) -> Self {
        self.0.peek(|state| state.owners += 1);
        Self(self.0.clone())
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        let owners = self.0.enter(|state| {
            state.owners -= 1;
            state.owners
        });
        if owners == 0 {
            self.0.shut_down();
        }
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({:04x})", self.id() >> 48)
    }
}
