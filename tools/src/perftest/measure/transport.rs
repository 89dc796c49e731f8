//! The lane of transport-level tests: one interface of `uct` and one endpoint.
//!
//! The interface is dropped before the memory that it was lent.
#![allow(unsafe_code)]

use ucp::Config;
use ucs::config::Table;
use ucs::mem::Span;
use ucs::sys::memfd::Mapping;
use ucs::{Error, Result, Status};
use uct::{
    Access, AnyIface, Atomic, Caps, Ep, EpId, Event, Features, Iface, IfaceParams, Key, Local, Md, Post,
    RegisterFlags, RegisterRequest, Registration, Remote, Resource, Token,
};

use super::buffer::{Buffer, Shape};
use super::driver::Role;
use super::lane::{Card, Lane, Route};
use super::stock::{Stock, Ticket};
use crate::console::{invalid, refuse};
use crate::perftest::catalog::Op;
use crate::perftest::cli::Layout;
use crate::perftest::spec::Spec;
use crate::values::transport_named;

pub struct TransportLane {
    iface: AnyIface,
    /// What we post on. A responder has none until the initiator has connected.
    endpoint: Option<EpId>,
    role: Role,
    stock: Stock,
    outbox: Memory,
    inbox: Memory,
    /// The address of the counterpart's inbox, and its key.
    target: (u64, Key),
    zero_copy: bool,
    header: usize,
}

struct Memory {
    registration: Registration,
    mapping: Mapping,
}

impl Memory {
    fn new(domain: &dyn Md, shape: &Shape, access: Access, spec: &Spec) -> Result<(Self, Buffer)> {
        let mapping = Mapping::anonymous(shape.len())?;
        let flags = if spec.on_demand { RegisterFlags::ON_DEMAND } else { RegisterFlags::empty() };
        // SAFETY: the mapping is new, and the lane keeps it for as long as the buffer and the registration.
        let (buffer, registration) = unsafe {
            (
                Buffer::new(shape, mapping.span()),
                domain.register(mapping.span(), RegisterRequest::new(access, flags))?,
            )
        };
        Ok((Self { registration, mapping }, buffer))
    }

    #[inline]
    fn local(&self, span: Span) -> Local<'static> {
        Local::new(span, self.registration.local_key.at(span.address() as u64).map(|(word, _)| word))
    }
}

impl TransportLane {
    /// A lane for each thread, all in one domain.
    pub fn open_all(config: &Config, spec: &Spec, role: Role) -> Result<Vec<Self>> {
        let transport = transport_named(spec.transport.as_deref().unwrap_or_default()).map_err(invalid)?;
        let mut options = config.transports.clone();
        options.tls = [transport].into_iter().collect();
        if let Some(device) = spec.device.as_ref().filter(|_| !transport.is_local()) {
            options.set("NET_DEVICES", device)?;
        }
        let unusable = || {
            let device = spec.device.as_ref().map_or("any device".to_owned(), |device| device.clone());
            invalid(format!(
                "{transport} cannot be used on {device}; `ucx_info -d` says what can, and why not"
            ))
        };
        let domain = uct::setup::discover(&options).map_err(|_| unusable())?.domains.remove(0);
        let resource = domain.resources().remove(0);
        (0..spec.threads).map(|_| Self::open(&*domain, &resource, config, spec, role)).collect()
    }

    fn open(domain: &dyn Md, resource: &Resource, config: &Config, spec: &Spec, role: Role) -> Result<Self> {
        let mut params = IfaceParams::default();
        (params.wakeup, params.peer_timeout) = (spec.wakeup, config.peer_timeout);
        let iface = domain.open_iface(resource, &params)?;
        let zero_copy = is_zero_copy(iface.caps(), spec)?;
        let local = Access::LOCAL_READ | Access::LOCAL_WRITE;
        let remote = match spec.test.op {
            Op::Put | Op::Get => Access::REMOTE_READ | Access::REMOTE_WRITE,
            op if op.is_atomic() => Access::REMOTE_ATOMIC,
            _ => Access::empty(),
        };
        let scattered = spec.send_layout == Some(Layout::ShortIov);
        let (outbox, sent) = Memory::new(domain, &Shape::new(spec, scattered), local, spec)?;
        let (inbox, received) = Memory::new(domain, &Shape::new(spec, false), local | remote, spec)?;
        let (stock, target) = (Stock::new(spec, sent, received), (0, Key::whole(0)));
        Ok(Self { iface, endpoint: None, role, stock, outbox, inbox, target, zero_copy, header: spec.header })
    }

    /// Books a post, and its end if that has come already. It says whether the post was taken.
    #[inline]
    fn track(&mut self, ticket: Ticket, post: Result<Post, Status>) -> Result<bool> {
        let post = post.map_err(|status| self.explain(status))?;
        if post != Post::Full {
            self.stock.begin(ticket);
        }
        if post == Post::Done {
            self.stock.end(ticket)?;
        }
        Ok(post != Post::Full)
    }

    #[cold]
    fn explain(&self, status: Status) -> Error {
        let Caps { transport, device, .. } = self.iface.caps();
        Error::from(status).context(format_args!("an operation on {transport}/{device} failed"))
    }
}

/// Whether `spec` uses registered memory on an interface like this, if it can run there at all.
fn is_zero_copy(caps: &Caps, spec: &Spec) -> Result<bool> {
    let (transport, size, name) = (caps.transport, spec.size(), spec.test.name);
    let (needs, what, copied, uncopied) = match spec.test.op {
        Op::Put | Op::Get => (Features::RMA, "put or get", caps.max_unregistered, caps.max_rma),
        op if op.is_atomic() => (Features::ATOMIC, "atomic operations", size, 0),
        _ => (Features::empty(), "messages", caps.max_send, caps.max_zcopy),
    };
    if !caps.features.contains(needs) {
        refuse!(
            "{transport} has no {what} of its own, which {name} needs; the ucp_* tests run on any transport"
        );
    }
    let zero_copy =
        spec.send_layout.map_or(size > copied && uncopied > copied, |layout| layout == Layout::Zcopy);
    let (how, limit) = if zero_copy { ("with -D zcopy", uncopied) } else { ("copied", copied) };
    if limit == 0 {
        refuse!("{transport} cannot do {name} {how}; leave out -D");
    } else if size > limit {
        refuse!("{transport} takes at most {limit} bytes in {name}, {how}, and -s asks for {size}");
    } else if zero_copy && spec.test.op.is_message() && spec.header > Caps::MAX_HEADER {
        refuse!("-H {} is more than the longest header, {} bytes", spec.header, Caps::MAX_HEADER);
    }
    Ok(zero_copy)
}

impl Lane for TransportLane {
    fn card(&self) -> Result<Card> {
        let mut key = (self.inbox.mapping.span().address() as u64).to_le_bytes().to_vec();
        self.inbox.registration.remote_key.pack(&mut key);
        Ok(Card { address: self.iface.address(), key })
    }

    fn connect(&mut self, card: &Card) -> Result<()> {
        let target = card
            .key
            .split_first_chunk()
            .and_then(|(address, mut key)| Some((u64::from_le_bytes(*address), Key::unpack(&mut key)?)));
        self.target = target.ok_or_else(|| invalid("the peer's key is damaged"))?;
        if self.role != Role::Responder {
            let Caps { transport, device, .. } = self.iface.caps().clone();
            let endpoint =
                self.iface.reach(&card.address).and_then(|_| self.iface.connect(&card.address, &[]));
            let unreachable =
                |error: Error| error.context(format_args!("{transport}/{device} cannot reach the peer"));
            self.endpoint = Some(endpoint.map_err(unreachable)?);
        }
        Ok(())
    }

    #[inline]
    fn stock(&mut self) -> &mut Stock {
        &mut self.stock
    }

    #[inline]
    fn start(&mut self, op: Op, sequence: u64) -> Result<bool> {
        let Some(endpoint) = self.endpoint else { return Ok(false) };
        let Self { stock, outbox, header, zero_copy, target: (base, key), .. } = self;
        let (ticket, mut ep) = (Ticket::of(op, sequence), self.iface.ep(endpoint));
        let (token, span) = (Token(ticket.0), stock.outbox.spans(sequence)[0]);
        let local = || if *zero_copy { outbox.local(span) } else { Local::new(span, None) };
        let remote = |offset: u64| {
            let address = base.wrapping_add(offset);
            Remote { address, key: key.at(address).map_or(0, |(word, _)| word) }
        };
        let post = match op {
            // SAFETY: the outbox outlives the interface, and we leave a slot alone while an operation uses it.
            // The counterpart's card has offered its inbox, which has the same shape as ours.
            Op::Put => unsafe { ep.put(local(), remote(stock.inbox.offset(sequence)), token) },
            // SAFETY: our buffer outlives the interface, and we leave a slot alone while an operation uses it. The peer
            // has offered its inbox, which has the same shape as ours.
            Op::Get => unsafe { ep.get(local(), remote(stock.inbox.offset(sequence)), token) },
            Op::Add | Op::FetchAdd => ep.atomic(Atomic::Add(1), remote(0), token),
            // Nobody else changes the word, so a swap knows what it replaces.
            Op::Swap | Op::CompareSwap => {
                ep.atomic(Atomic::CompareSwap { expected: sequence, new: sequence + 1 }, remote(0), token)
            }
            _ if *zero_copy => {
                let mut head = [0; Caps::MAX_HEADER];
                stock.outbox.read(sequence, &mut head[..*header]);
                let payload = outbox.local(span.slice(*header, span.len() - *header));
                // SAFETY: the outbox outlives the interface, and we leave a slot alone while an operation uses it.
                unsafe { ep.send_zcopy(&head[..*header], payload, token) }
            }
            _ => ep.send(stock.size, token, |room| {
                stock.outbox.read(sequence, room);
                room.len()
            }),
        };
        self.track(ticket, post)
    }

    fn flush(&mut self) -> Result<bool> {
        let Some(endpoint) = self.endpoint else { return Ok(false) };
        let post = self.iface.ep(endpoint).flush(Token(Ticket::FLUSH.0));
        self.track(Ticket::FLUSH, post)
    }

    /// A transport hands over messages unasked.
    #[inline]
    fn expect(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn progress(&mut self) -> Result<bool> {
        let mut busy = false;
        while let Some(event) = self.iface.poll() {
            busy = true;
            match event {
                Event::Message { ep, data, rest } => {
                    let (ticket, sequence, head) =
                        (self.stock.receive_ticket(), self.stock.awaited, data.len());
                    self.stock.check_len(head + rest)?;
                    if self.stock.verifies() {
                        self.stock.inbox.write(sequence, 0, data);
                    }
                    let post = if rest == 0 {
                        Ok(Post::Done)
                    } else {
                        let target = self.inbox.local(self.stock.inbox.spans(sequence)[0].slice(head, rest));
                        // SAFETY: the inbox outlives the interface, and the next message comes only after this.
                        unsafe { self.iface.ep(ep).receive_rest(target, Token(ticket.0)) }
                    };
                    self.track(ticket, post)?;
                }
                Event::Completed { token, result } => {
                    let (ticket, old) = (Ticket(token.0), result.map_err(|status| self.explain(status))?);
                    if let Some(sequence) = ticket.fetched() {
                        self.stock.outbox.write(sequence, 0, &old.to_le_bytes());
                    }
                    self.stock.end(ticket)?;
                }
                Event::Accepted { ep, .. } => _ = self.endpoint.get_or_insert(ep),
                Event::Ended { error, .. } => {
                    return Err(error.cloned().unwrap_or(Status::NotConnected.into()));
                }
                _ => {}
            }
        }
        Ok(busy)
    }

    fn sleep(&mut self) -> Result<()> {
        refuse!("transport-level tests do not sleep")
    }

    fn route(&self) -> Route {
        let Caps { transport, device, .. } = self.iface.caps();
        let protocol = if self.zero_copy { "zero-copy" } else { "copy" };
        Route {
            transport: transport.to_string(),
            device: device.clone(),
            protocol: protocol.into(),
            locked_calls: 0,
        }
    }
}
